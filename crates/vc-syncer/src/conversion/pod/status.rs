//! A pod's status is the super cluster's, but for the conditions of the tenant's readiness gates.

use serde_json::{Value, json};

use super::hosts;
use crate::json::Json;

const CONDITIONS: &str = "status.conditions";
const EPHEMERAL: &str = "status.ephemeralContainerStatuses";
const REFUSED: &str = "RefusedBySuperCluster";
const OBSERVED: &str = "observedGeneration";

/// Built-in conditions. A readiness gate can name one, but the tenant may not write it.
const BUILT_IN: [&str; 8] = [
    "PodScheduled",
    "Initialized",
    "PodReadyToStartContainers",
    "ContainersReady",
    "Ready",
    "PodResizePending",
    "PodResizeInProgress",
    "DisruptionTarget",
];

/// Whether all containers of `pod` have ended for good.
pub fn has_ended(pod: &Value) -> bool {
    matches!(pod.text("status.phase"), "Succeeded" | "Failed")
}

/// Gives `copy` the conditions that the readiness gates of `original` name. None is removed.
pub fn gate_conditions(original: &Value, copy: &mut Value) {
    let mut all = copy.items(CONDITIONS).to_vec();
    for ours in original.items(CONDITIONS).iter().filter(|ours| is_gate(original, ours)) {
        let mut ours = ours.clone();
        ours.clear("", &[OBSERVED]);
        match all.iter_mut().find(|theirs| theirs["type"] == ours["type"]) {
            Some(theirs) => *theirs = ours,
            None => all.push(ours),
        }
    }
    copy.set_items(CONDITIONS, all);
}

/// The desired status of `original`. `is_sent` says that `copy` has the original's latest spec.
pub fn virtual_status(original: &Value, copy: &Value, is_sent: bool) -> Value {
    let (mut status, current) = (copy["status"].clone(), &original["status"]);
    // The super cluster's defaults may give the copy another QoS class, and the field is immutable.
    status.copy_from(current, "qosClass");
    for (statuses, containers) in [
        ("initContainerStatuses", "spec.initContainers"),
        ("containerStatuses", "spec.containers"),
        ("ephemeralContainerStatuses", "spec.ephemeralContainers"),
    ] {
        status
            .retain(statuses, |one| original.item(containers, "name", one.text("name")).is_some());
        for one in status.items_mut(statuses) {
            one.retain("volumeMounts", |mount| mount["name"] != hosts::NAME);
        }
    }
    let ephemeral = status.items("ephemeralContainerStatuses").iter().chain(refusals(original));
    status.set_items("ephemeralContainerStatuses", Vec::from_iter(ephemeral.cloned()));

    // Each side counts its own generations.
    let translate = |observer: &mut Value, before: Option<&Value>| {
        let is_current = is_sent
            && observer.has(OBSERVED)
            && observer[OBSERVED] == *copy.at("metadata.generation");
        let generation = if is_current {
            Some(original.at("metadata.generation"))
        } else {
            before.map(|before| &before[OBSERVED])
        };
        observer.set(OBSERVED, generation.cloned());
    };
    translate(&mut status, Some(current));
    status.retain("conditions", |theirs| !is_gate(copy, theirs) && !is_gate(original, theirs));
    let mut conditions = Vec::from_iter(status.items_mut("conditions").iter_mut().map(Value::take));
    for condition in &mut conditions {
        translate(condition, original.item(CONDITIONS, "type", condition.text("type")));
    }
    // An eviction through the tenant's API server sets this condition only there. Jobs read it.
    let is_evicted_there = |ours: &Value| {
        ours["type"] == "DisruptionTarget"
            && copy.item(CONDITIONS, "type", "DisruptionTarget").is_none()
    };
    let before = original.items(CONDITIONS);
    conditions.extend(
        before.iter().filter(|ours| is_gate(original, ours) || is_evicted_there(ours)).cloned(),
    );
    let is_only_reordered = conditions != before
        && conditions.len() == before.len()
        && conditions.iter().all(|one| before.contains(one));
    // Each side's binding has set this condition, at another time. That is not worth a write.
    let is_same = is_only_reordered || (is_only_bound(&conditions) && is_only_bound(before));
    status.set_items("conditions", if is_same { before.to_vec() } else { conditions });
    status
}

fn is_only_bound(conditions: &[Value]) -> bool {
    matches!(conditions, [only] if only["type"] == "PodScheduled" && only["status"] == "True")
}

/// Shows an ephemeral `container` of `original` as ended, since it can never be removed. It is then
/// no longer sent to the super cluster.
pub fn refuse_ephemeral_container(container: &Value, why: &str, original: &mut Value) {
    let refusal = json!({
        "name": container["name"],
        "image": container["image"],
        "imageID": "",
        "ready": false,
        "restartCount": 0,
        "state": {"terminated": {"exitCode": 128, "reason": REFUSED, "message": why}},
    });
    original.set_items(EPHEMERAL, [original.items(EPHEMERAL), &[refusal]].concat());
}

pub(super) fn refusals(original: &Value) -> impl Iterator<Item = &Value> {
    original.items(EPHEMERAL).iter().filter(|it| it.text("state.terminated.reason") == REFUSED)
}

fn is_gate(pod: &Value, condition: &Value) -> bool {
    let kind = condition.text("type");
    !BUILT_IN.contains(&kind) && pod.item("spec.readinessGates", "conditionType", kind).is_some()
}
