//! Another member's ClusterInfo, from which the Antrea agent builds its tunnel.

use antrea_mc_api::exchange::{ExchangeResource, Payload, ResourceKind};
use mc_core::ObjectKey;
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::json;

use super::{Kind, Step, malformed};
use crate::watched::Cluster;

const KIND: Kind = Kind::ClusterInfoImport;

/// `key` is that of the ClusterInfoImport.
pub(in crate::import) fn plan(
    key: &ObjectKey,
    import: Option<&ExchangeResource>,
    current: Option<&Cached<Cluster>>,
) -> Vec<Step> {
    let Some(import) = import else { return Vec::from_iter(current.map(|it| KIND.delete(it))) };
    let Ok(Payload::ClusterInfo(info)) = &import.payload else {
        return malformed(ResourceKind::ClusterInfo, &import.payload);
    };
    match current {
        Some(current) if current.info == **info => Vec::new(),
        Some(current) => {
            let patch = json!({"spec": info.merge_patch()});
            vec![Step::Write(KIND, Change::Patch(current.target.clone(), patch))]
        }
        None => {
            let metadata = json!({"namespace": key.namespace, "name": key.name});
            let object = json!({"kind": "ClusterInfoImport", "metadata": metadata, "spec": info});
            vec![Step::AwaitHeartbeat, Step::Write(KIND, Change::Create(object))]
        }
    }
}
