//! What can change in a pod that exists. What the super cluster has injected is left alone.

use mc_core::Warning;
use serde_json::{Value, json};

use super::{PodContext, env, references, status};
use crate::conversion::{Conversion, keys, names};
use crate::json::{ANNOTATIONS, Json, LABELS};

const EPHEMERAL: &str = "spec.ephemeralContainers";

/// Gives `copy` the metadata, images, deadline, tolerations and scheduling gates of `original`.
pub fn update(conversion: &Conversion, original: &Value, copy: &mut Value) {
    conversion.copy_meta_down(original, copy);
    copy.put(LABELS, keys::CLUSTER, &*conversion.tenant.key);
    each_pair(original, copy, |ours, theirs| theirs.copy_from(ours, "image"));
    if may_be_resized(original, copy) {
        copy.put(ANNOTATIONS, keys::RESOURCES, Value::Null);
    }

    // Kubernetes only lets the deadline be set or shortened.
    let deadline = |pod: &Value| pod.at("spec.activeDeadlineSeconds").as_u64().unwrap_or(u64::MAX);
    if deadline(original) < deadline(copy) {
        copy.copy_from(original, "spec.activeDeadlineSeconds");
    }
    add_tolerations(original, copy);
    if copy.has("spec.schedulingGates") {
        follow_gates(original, copy);
    }
}

/// Gives the containers of `copy` the requests and limits that those of `original` name. Any
/// other is the super cluster's default.
pub fn resize(original: &Value, copy: &mut Value) {
    if !may_be_resized(original, copy) {
        return;
    }
    each_pair(original, copy, |ours, theirs| {
        for amounts in ["resources.requests", "resources.limits"] {
            for (resource, amount) in ours.entries(amounts) {
                theirs.put(amounts, resource, amount.clone());
            }
        }
    });
}

/// Whether the tenant may have changed the pod's resources. Until it has, what the super cluster's
/// admission set is left alone. An adopted copy has no hash, so any change of the spec counts.
fn may_be_resized(original: &Value, copy: &Value) -> bool {
    original.at("metadata.generation").as_u64() > Some(1)
        && copy.annotation(keys::RESOURCES) != resources_hash(original)
}

pub(super) fn resources_hash(original: &Value) -> String {
    let containers = ["spec.initContainers", "spec.containers"].map(|list| original.items(list));
    let resources =
        containers.into_iter().flatten().map(|container| container["resources"].to_string());
    names::sha256(&String::from_iter(resources))[..16].to_owned()
}

/// The first ephemeral container that only `original` has, unless it has been refused.
pub fn missing_ephemeral_container<'a>(original: &'a Value, copy: &Value) -> Option<&'a Value> {
    original.items(EPHEMERAL).iter().find(|ours| {
        let name = ours.text("name");
        copy.item(EPHEMERAL, "name", name).is_none()
            && !status::refusals(original).any(|refusal| refusal["name"] == name)
    })
}

/// Adds to `copy` the [`missing_ephemeral_container`] of `original`.
///
/// # Errors
///
/// As for [`convert`](super::convert).
pub fn add_ephemeral_container(
    pod_context: &PodContext,
    original: &Value,
    copy: &mut Value,
) -> Result<(), Warning> {
    let missing = Value::from_iter(missing_ephemeral_container(original, copy).cloned());
    let mut added = json!({"spec": {"ephemeralContainers": missing}});
    for step in [references::rename, env::add_api_server, env::resolve_fields] {
        step(pod_context, original, &mut added)?;
    }
    copy.set_items(EPHEMERAL, [copy.items(EPHEMERAL), added.items(EPHEMERAL)].concat());
    Ok(())
}

/// Calls `edit` with each container of `original` and the container of the same name in `copy`.
fn each_pair(original: &Value, copy: &mut Value, edit: impl Fn(&Value, &mut Value)) {
    for list in ["spec.initContainers", "spec.containers"] {
        for theirs in copy.items_mut(list) {
            if let Some(ours) = original.item(list, "name", theirs.text("name")) {
                edit(ours, theirs);
            }
        }
    }
}

/// Kubernetes lets no toleration be removed, and only `tolerationSeconds` change.
fn add_tolerations(original: &Value, copy: &mut Value) {
    let wanted = original.items("spec.tolerations");
    if wanted == copy.items("spec.tolerations") {
        return;
    }
    let mut all = copy.items("spec.tolerations").to_vec();
    for ours in wanted {
        let is_outdated = |theirs: &Value| {
            !wanted.contains(theirs)
                && ["key", "operator", "value", "effect"]
                    .iter()
                    .all(|field| ours[field] == theirs[field])
        };
        match all.iter().position(is_outdated) {
            _ if all.contains(ours) => {}
            Some(position) => all[position] = ours.clone(),
            None => all.push(ours.clone()),
        }
    }
    copy.set_items("spec.tolerations", all);
}

/// While a pod has scheduling gates, its node selector and node affinity can be narrowed.
fn follow_gates(original: &Value, copy: &mut Value) {
    for (key, value) in original.entries("spec.nodeSelector") {
        copy.put("spec.nodeSelector", key, value.clone());
    }
    if original.has("spec.affinity.nodeAffinity") {
        copy.copy_from(original, "spec.affinity.nodeAffinity");
    }
    let tenants = copy.annotation(keys::GATES).to_owned();
    copy.retain("spec.schedulingGates", |gate| {
        original.items("spec.schedulingGates").contains(gate)
            || !tenants.split(',').any(|name| name == gate.text("name"))
    });
}
