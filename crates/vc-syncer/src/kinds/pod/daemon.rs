//! A DaemonSet's pod. The super cluster has no such DaemonSet, so it takes the copy for any other pod.

use anyhow::Result;
use serde_json::{Value, json};

use crate::conversion::node::UNSCHEDULABLE;
use crate::conversion::pod::is_daemon;
use crate::json::{ANNOTATIONS, Json};
use crate::plan::Input;

const TOLERATIONS: &str = "spec.tolerations";
const NODE_TERMS: &str =
    "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";

/// Without this, the autoscaler keeps the node, since the pod fits on no other.
const AUTOSCALER_MARK: &str = "cluster-autoscaler.kubernetes.io/daemonset-pod";

pub(super) fn mark(original: &Value, copy: &mut Value) {
    if is_daemon(original) {
        copy.put(ANNOTATIONS, AUTOSCALER_MARK, "true");
    }
}

/// Lets a new `copy` onto a cordoned node where its tenant's other pods still run. A drain evicts
/// its predecessor along with those, and a budget may keep them there for long.
pub(super) fn tolerate_cordon(input: &Input<'_>, original: &Value, copy: &mut Value) -> Result<()> {
    let has_toleration = copy.item(TOLERATIONS, "key", UNSCHEDULABLE).is_some();
    if is_daemon(original)
        && !has_toleration
        && let Some(toleration) = original.item(TOLERATIONS, "key", UNSCHEDULABLE)
        && let Some(node) = only_node(original)
        && input.caches.has_pods_on(node)?
    {
        let all = Vec::from_iter(copy.items(TOLERATIONS).iter().chain([toleration]).cloned());
        copy.set_items(TOLERATIONS, all);
    }
    Ok(())
}

/// The node that `pod` is pinned to, in the way of the DaemonSet controller.
fn only_node(pod: &Value) -> Option<&str> {
    let terms = pod.items(NODE_TERMS);
    let node = terms.first()?["matchFields"][0]["values"][0].as_str()?;
    let pin = json!([{"key": "metadata.name", "operator": "In", "values": [node]}]);
    terms.iter().all(|term| term["matchFields"] == pin).then_some(node)
}
