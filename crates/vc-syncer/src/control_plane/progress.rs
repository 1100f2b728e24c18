//! Says what a control plane is waiting for.

use serde_json::Value;

use crate::json::Json;

pub(crate) fn is_ready(pod: &Value) -> bool {
    let condition = pod.item("status.conditions", "type", "Ready");
    condition.is_some_and(|it| it["status"] == "True") && !pod.is_terminating()
}

/// Whether the pod of `stateful_set` is ready, and was made from its present template.
pub(super) fn is_rolled_out(stateful_set: &Value) -> bool {
    let status = &stateful_set["status"];
    status["observedGeneration"] == *stateful_set.at("metadata.generation")
        && status["currentRevision"] == status["updateRevision"]
        && ["updatedReplicas", "readyReplicas"].iter().all(|count| status[count] == 1)
}

pub(super) fn of_control_plane(claim: Option<&Value>, pod: Option<&Value>) -> String {
    let is_scheduled = pod.is_some_and(|pod| pod.has("spec.nodeName"));
    match (claim, pod) {
        (Some(claim), _) if !is_scheduled && !claim.has("spec.storageClassName") && !claim.has("spec.volumeName") => {
            "The claim etcd waits for a volume, and there is no default StorageClass; mark one, or name a storageClassName.".to_owned()
        }
        (Some(claim), Some(pod)) if !is_scheduled && !claim.has("spec.volumeName") => {
            format!("The claim etcd waits for a volume of the class {}. {}", claim.text("spec.storageClassName"), of_pod(pod))
        }
        (_, Some(pod)) => of_pod(pod),
        _ => "Its pod is being created; if that lasts, the Events of its StatefulSet say why.".to_owned(),
    }
}

/// What keeps `pod` from being ready.
pub(super) fn of_pod(pod: &Value) -> String {
    let scheduled = pod.item("status.conditions", "type", "PodScheduled");
    if let Some(why) = scheduled.filter(|it| it["status"] == "False") {
        return format!("The pod {} waits for a node: {}", pod.name(), why.text("message"));
    }
    let all = [pod.items("status.initContainerStatuses"), pod.items("status.containerStatuses")];
    let mut all = all.into_iter().flatten();
    let Some(status) = all.find(|it| it["ready"] != true).filter(|_| !pod.is_terminating()) else {
        return format!(
            "The pod {} is {}.",
            pod.name(),
            if pod.is_terminating() { "stopping" } else { "starting" }
        );
    };
    let (name, last_words) = (status.text("name"), status.text("lastState.terminated.message"));
    match (status.text("state.waiting.message"), last_words.trim().lines().next_back()) {
        (_, Some(line)) => format!("{name} has failed: {line}"),
        ("", None) => format!("{name} is starting."),
        (why, None) => format!("{name} cannot start: {why}"),
    }
}
