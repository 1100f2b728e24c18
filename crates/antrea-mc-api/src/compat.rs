//! Support for ClusterSets from before Antrea 1.13.

use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Meta, Projection};
use serde::Deserialize;

/// The object that held a cluster's ID before the ClusterSet had `spec.clusterID`.
#[derive(Clone, PartialEq, Deserialize)]
pub(crate) struct ClusterClaim {
    #[serde(rename = "value")]
    pub id: String,
}

impl ClusterClaim {
    pub(crate) fn watch(runtime: &mut Runtime) -> Cache<Self> {
        let watch = crate::watch("ClusterClaim").namespace(runtime.namespace());
        runtime.cache(watch.named("id.k8s.io").optional())
    }
}

impl Projection for ClusterClaim {
    type Body = Self;
    type Index = ObjectKey;

    fn project(_: Meta, claim: Self) -> anyhow::Result<Self> {
        Ok(claim)
    }
}
