//! Who this cluster is, according to its two ClusterProperties.

use std::str::FromStr;

use anyhow::{Context, bail};
use mc_core::ObjectKey;
use mc_core::api::{ClusterProperty, ClusterPropertySpec};
use mc_core::model::{Identity, InvalidValue};
use mc_runtime::cache::{Cache, Meta, Projection, Watch};
use mc_runtime::mcs::API_VERSIONS;
use mc_runtime::{Kind, Runtime};
use serde::Deserialize;

/// The Lease of AWS's controller. Sharing it keeps the two from writing at the same time.
pub(crate) const LEASE: &str = "aws-cloud-map-mcs-controller-for-k8s-lock";

const NAMES: [&str; 2] = [ClusterProperty::CLUSTER_ID, ClusterProperty::CLUSTERSET_ID];

#[derive(Clone)]
pub(crate) struct Properties(Cache<Property>);

#[derive(Clone, PartialEq, Deserialize)]
struct Property {
    spec: ClusterPropertySpec,
}

impl Properties {
    pub(crate) fn watch(runtime: &mut Runtime) -> Self {
        let kind = Kind::custom::<ClusterProperty>(API_VERSIONS);
        Self(runtime.cache(Watch::all("cluster-properties", kind)))
    }

    pub(crate) fn on_change(&self, enqueue: impl Fn() + Send + Sync + 'static) {
        self.0.on_change(move |_| enqueue());
    }

    /// Without an identity nothing is exported, imported or removed.
    pub(crate) fn identity(&self) -> anyhow::Result<Identity> {
        let missing: Vec<_> = NAMES
            .into_iter()
            .filter(|name| !self.0.has(&ObjectKey::cluster_scoped(*name)))
            .collect();
        if !missing.is_empty() {
            bail!(
                "this cluster has no identity, so nothing is synced: create the ClusterProperty {}, \
                 or set the chart's clusterId and clusterSetId",
                missing.join(" and ")
            );
        }
        Ok(Identity { cluster: self.value(NAMES[0])?, clusterset: self.value(NAMES[1])? })
    }

    fn value<T: FromStr<Err = InvalidValue>>(&self, name: &str) -> anyhow::Result<T> {
        let property = self.0.get(&ObjectKey::cluster_scoped(name))?;
        let value = property.as_ref().map_or("", |property| &property.spec.value).parse();
        value.with_context(|| format!("correct spec.value of the ClusterProperty {name}"))
    }
}

impl Projection for Property {
    type Body = Self;
    type Index = ObjectKey;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        Vec::from_iter(NAMES.contains(&meta.name.as_str()).then(|| meta.key()))
    }

    fn project(_: Meta, body: Self) -> anyhow::Result<Self> {
        Ok(body)
    }
}
