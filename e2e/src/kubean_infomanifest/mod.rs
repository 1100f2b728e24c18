//! A cluster as kubean-infomanifest finds it.

pub mod bench;
pub mod chaos;
pub mod demo;
pub mod objects;
pub mod scenario;

use std::ops::Deref;

use anyhow::Result;
use serde_json::Value;

use self::objects::Generation;
use crate::{Bed, Cluster, ClusterOptions, Kind, Launcher, Release, kinds};

/// The binary, the chart and the Lease.
pub const OPERATOR: &str = "kubean-infomanifest";

/// Kubean's namespace.
pub const SYSTEM: &str = "kubean-system";

/// The name of today's global manifest.
pub const GLOBAL: &str = "manifest-global";

/// A cluster with Kubean's CRDs and the chart.
pub struct Kubean {
    /// The cluster, also reached by dereferencing.
    pub cluster: Cluster,
    /// Runs kubean-infomanifest.
    pub operator: Launcher,
}

impl Kubean {
    /// Starts a cluster with the CRDs of `generations`, and installs the chart with `helm_args`.
    pub async fn start(bed: &Bed, generations: &[Generation], helm_args: &[&str]) -> Result<Self> {
        let cluster = Cluster::start(bed, "site", ClusterOptions::default()).await?;
        let operator =
            Release { operator: OPERATOR, namespace: SYSTEM, helm_args }.install(&cluster).await?;
        let kubean = Self { cluster, operator };
        for &generation in generations {
            kubean.install(generation).await?;
        }
        Ok(kubean)
    }

    /// Installs one generation's CRDs.
    pub async fn install(&self, generation: Generation) -> Result<()> {
        for crd in generation.crds()? {
            self.add_crd(&crd).await?;
        }
        Ok(())
    }

    /// Creates or updates each of `objects`, in order.
    pub async fn apply_all(&self, objects: &[Value]) -> Result<()> {
        for object in objects {
            self.apply(object).await?;
        }
        Ok(())
    }

    /// Sets the `localService` of the ConfigMap in Kubean's namespace.
    pub async fn set_mirrors(&self, yaml: &str) -> Result<()> {
        self.apply(&objects::mirrors(SYSTEM, yaml)).await.map(drop)
    }

    /// Waits until the Manifest `name` has `expected` at a JSON `pointer`; null for nothing.
    pub async fn await_field(
        &self,
        name: &str,
        pointer: &str,
        expected: impl Into<Value>,
    ) -> Result<()> {
        self.await_field_of(kinds::MANIFEST, name, pointer, expected).await
    }

    /// Like `await_field`, for any kind.
    pub async fn await_field_of(
        &self,
        kind: Kind<'_>,
        name: &str,
        pointer: &str,
        expected: impl Into<Value>,
    ) -> Result<()> {
        self.cluster.await_field(kind, name, pointer, expected).await
    }
}

impl Deref for Kubean {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
