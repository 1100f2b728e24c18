//! What the installed ServiceImport CRD can hold. A field that it lacks would be pruned from
//! every write, so it is never written.

use std::collections::BTreeSet;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, Meta, Projection, Watch};
use mc_runtime::{Kind, Runtime};
use serde::Deserialize;
use serde_json::Value;

use crate::identity::API_VERSIONS;

const CRD: &str = "serviceimports.multicluster.x-k8s.io";

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Schema {
    /// `None` if `spec.ips` is unbounded, as in the CRD of AWS's controller.
    pub most_ips: Option<usize>,
    pub spec_fields: BTreeSet<String>,
    pub has_conditions: bool,
}

impl Schema {
    pub(super) fn watch(runtime: &mut Runtime) -> Cache<Self> {
        let crds = Watch::all("import-crd", Kind::built_in::<CustomResourceDefinition>());
        runtime.cache(crds.named(CRD))
    }

    pub(super) fn key() -> ObjectKey {
        ObjectKey::cluster_scoped(CRD)
    }

    /// Whether a write to this field of the spec would stay.
    pub(super) fn keeps(&self, field: &str) -> bool {
        matches!(field, "type" | "ips" | "ports") || self.spec_fields.contains(field)
    }
}

#[derive(Deserialize)]
pub(super) struct CrdBody {
    spec: CrdSpec,
}

#[derive(Deserialize)]
struct CrdSpec {
    versions: Vec<Value>,
}

impl Projection for Schema {
    type Body = CrdBody;
    type Index = ObjectKey;

    fn project(_: Meta, CrdBody { spec }: CrdBody) -> anyhow::Result<Self> {
        let served =
            |name: &&str| spec.versions.iter().find(|v| v["name"] == *name && v["served"] == true);
        let Some(version) = API_VERSIONS.iter().find_map(served) else {
            return Ok(Self::default());
        };
        let root = &version["schema"]["openAPIV3Schema"]["properties"];
        let fields = &root["spec"]["properties"];
        Ok(Self {
            most_ips: fields["ips"]["maxItems"].as_u64().and_then(|most| most.try_into().ok()),
            spec_fields: fields
                .as_object()
                .into_iter()
                .flatten()
                .map(|(name, _)| name.clone())
                .collect(),
            has_conditions: root["status"]["properties"]["conditions"].is_object(),
        })
    }
}
