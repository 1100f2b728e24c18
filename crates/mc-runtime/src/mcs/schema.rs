use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use mc_core::ObjectKey;
use mc_core::import::Schema;
use serde::Deserialize;
use serde_json::Value;

use super::API_VERSIONS;
use crate::cache::{Cache, Meta, Projection, Watch};
use crate::queue::Pending;
use crate::{Kind, Runtime};

const CRD: &str = "serviceimports.multicluster.x-k8s.io";

/// Follows the installed ServiceImport CRD.
pub struct ImportSchema(Cache<Installed>);

#[derive(Clone, PartialEq)]
struct Installed(Schema);

#[derive(Deserialize)]
struct Body {
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    versions: Vec<Value>,
}

impl ImportSchema {
    /// Watches the CRD.
    pub fn watch(runtime: &mut Runtime) -> Self {
        let crds = Watch::all("import-crd", Kind::built_in::<CustomResourceDefinition>());
        Self(runtime.cache(crds.named(CRD)))
    }

    /// Calls `enqueue` when the schema changes.
    pub fn on_change(&self, enqueue: impl Fn() + Send + Sync + 'static) {
        self.0.on_change(move |_| enqueue());
    }

    /// The current schema.
    ///
    /// # Errors
    ///
    /// While the CRD is missing.
    pub fn get(&self) -> anyhow::Result<Schema> {
        let installed = self.0.get(&ObjectKey::cluster_scoped(CRD))?;
        let missing = || Pending("the ServiceImport CRD is not installed".into());
        Ok(installed.ok_or_else(missing)?.0.clone())
    }
}

impl Projection for Installed {
    type Body = Body;
    type Index = ObjectKey;

    fn project(_: Meta, Body { spec }: Body) -> anyhow::Result<Self> {
        let served =
            |name: &&str| spec.versions.iter().find(|v| v["name"] == *name && v["served"] == true);
        Ok(Self(API_VERSIONS.iter().find_map(served).map(Schema::of).unwrap_or_default()))
    }
}
