//! What a pod's copy tells the super cluster's drains, autoscaler and NetworkPolicies.

use anyhow::Result;
use mc_core::{ObjectKey, Warning};
use serde_json::{Value, json};

use super::daemon;
use crate::conversion::keys;
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::kinds::namespace::NAMESPACE;
use crate::kinds::network_policy;
use crate::plan::{Input, Side};
use crate::policy::metadata::SAFE_TO_EVICT;

pub(super) const OWNERS: &str = "metadata.ownerReferences";

/// Finishes the metadata of `copy`, and returns what there is to report. `current` is the copy as
/// it is, or `Null`.
pub(super) fn apply(
    input: &Input<'_>,
    original: &Value,
    current: &Value,
    copy: &mut Value,
) -> Result<Vec<Warning>> {
    let reports = input.apply_metadata_policy(original, current, copy)?;
    if original.items(OWNERS).iter().any(|owner| owner["controller"] == true) {
        add_controller(input, copy)?;
        daemon::mark(original, copy);
        if copy.annotation(SAFE_TO_EVICT).is_empty() {
            copy.put(
                ANNOTATIONS,
                SAFE_TO_EVICT,
                is_safe_to_evict(original, current).then_some("true"),
            );
        }
    } else {
        copy.retain(OWNERS, |owner| owner["kind"] != "Namespace");
    }
    let has_policy = network_policy::limits_ingress(input, copy)?;
    copy.put(LABELS, keys::HAS_POLICY, has_policy.then_some("true"));
    Ok(reports)
}

/// The autoscaler spares a pod whose controller it does not know, or that has data on the node. Only
/// a new pod's volumes are cached, so this is decided once.
fn is_safe_to_evict(original: &Value, current: &Value) -> bool {
    let is_on_disk =
        |volume: &Value| volume.has("emptyDir") && volume.text("emptyDir.medium") != "Memory";
    match current {
        Value::Null => !original.items("spec.volumes").iter().any(is_on_disk),
        current => current.annotation(SAFE_TO_EVICT) == "true",
    }
}

/// `kubectl drain` spares a pod that nothing would replace. Its real controller is in the tenant, so
/// its Namespace stands in: that one never goes before the pod should.
fn add_controller(input: &Input<'_>, copy: &mut Value) -> Result<()> {
    if !copy.has(OWNERS)
        && let Some(namespace) = input.caches.get(
            Side::Super,
            &NAMESPACE,
            &ObjectKey::cluster_scoped(copy.namespace()),
        )?
    {
        let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": namespace.name(), "uid": namespace.uid(), "controller": true});
        copy.set_items(OWNERS, [owner]);
    }
    Ok(())
}
