//! Restricts a pod's volumes, tolerations, runtime class, priority class and grace period.

use mc_core::Warning;
use serde_json::Value;

use super::{Policy, allows, kept_against_policy, violation};
use crate::conversion::forbidden;
use crate::conversion::pod::is_daemon;
use crate::json::Json;

const GRACE_PERIOD: &str = "spec.terminationGracePeriodSeconds";

/// Every API server gives these to every pod.
const USUAL_TOLERATIONS: [&str; 2] =
    ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// The DaemonSet controller adds these. They are dropped without a warning, as nobody asked for them.
const DAEMON_TOLERATIONS: [&str; 5] = [
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/memory-pressure",
    "node.kubernetes.io/network-unavailable",
    "node.kubernetes.io/pid-pressure",
    "node.kubernetes.io/unschedulable",
];

/// The fields of a volume that reach no foreign storage. Pod Security decides on `hostPath`.
const OWN_VOLUMES: [&str; 10] = [
    "name",
    "configMap",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "hostPath",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];

/// Takes out of `original` what its `copy` may not get, and returns what there is to report.
///
/// # Errors
///
/// Fails if a new pod has a volume or a runtime class that is not allowed.
pub(crate) fn apply(
    policy: &Policy,
    is_public: impl Fn(&str) -> bool,
    original: &mut Value,
    copy: Option<&Value>,
) -> Result<Vec<Warning>, Warning> {
    if copy.is_none() {
        original
            .items("spec.volumes")
            .iter()
            .try_for_each(|volume| check_volume(policy, volume))?;
    }
    let mut reports = Vec::new();
    let runtime = original.text("spec.runtimeClassName");
    if !runtime.is_empty() && !allows(&policy.allow_runtime_classes, runtime) {
        let (what, flag) = (format!("the runtimeClassName {runtime}"), "--allow-runtime-classes");
        // Dropping the class might run the pod in a weaker sandbox than it asked for, so reject it.
        copy.ok_or_else(|| forbidden(format!("{what} needs the syncer's {flag}")))?;
        reports.push(violation(true, &what, flag));
    }

    let priority = original.text("spec.priorityClassName").to_owned();
    if !priority.is_empty()
        && !is_public(&priority)
        && !allows(&policy.allow_priority_classes, &priority)
    {
        let keeps = copy.is_some_and(|copy| copy.text("spec.priorityClassName") == priority);
        reports.push(violation(
            keeps,
            &format!("the priorityClassName {priority}, which is not public,"),
            "--allow-priority-classes",
        ));
        original.clear("spec", &["priorityClassName"]);
    }

    reports.extend(limit_grace_period(policy, original, copy));

    let is_daemon = is_daemon(original);
    original.retain("spec.tolerations", |toleration| {
        let key = toleration.text("key");
        let is_allowed = USUAL_TOLERATIONS.contains(&key) || allows(&policy.allow_tolerations, key);
        if !(is_allowed || (is_daemon && DAEMON_TOLERATIONS.contains(&key))) {
            let keeps =
                copy.is_some_and(|copy| copy.items("spec.tolerations").contains(toleration));
            let what =
                format!("the toleration of {}", if key.is_empty() { "every taint" } else { key });
            reports.push(violation(keeps, &what, "--allow-tolerations"));
        }
        is_allowed
    });
    Ok(reports)
}

/// A kubelet does not shorten a grace period that has begun, so a drain can be bounded only in advance.
fn limit_grace_period(
    policy: &Policy,
    original: &mut Value,
    copy: Option<&Value>,
) -> Option<Warning> {
    let longest = policy.longest_grace_period();
    let is_too_long = |pod: &Value| pod.at(GRACE_PERIOD).as_u64() > Some(longest.into());
    if !is_too_long(original) {
        return None;
    }
    if copy.is_none() {
        original.set(GRACE_PERIOD, longest);
    }
    let what = format!("terminationGracePeriodSeconds above {longest}, the drain timeout,");
    Some(match copy.is_some_and(is_too_long) {
        true => kept_against_policy(format!("{what} stays until the pod is replaced")),
        false => forbidden(format!("{what} is cut to that")),
    })
}

fn check_volume(policy: &Policy, volume: &Value) -> Result<(), Warning> {
    let (name, driver) = (volume.text("name"), volume.text("csi.driver"));
    let is_allowed = |source: &str| {
        OWN_VOLUMES.contains(&source)
            || allows(&policy.allow_volume_types, source)
            || (source == "csi" && allows(&policy.allow_csi_drivers, driver))
    };
    let (what, flag) = match volume.entries("").find(|(source, _)| !is_allowed(source)) {
        None => return Ok(()),
        Some((source, _)) if source == "csi" => {
            (format!("the driver {driver}"), "--allow-csi-drivers")
        }
        Some((source, _)) => (format!("the type {source}"), "--allow-volume-types"),
    };
    Err(forbidden(format!(
        "the volume {name} could reach storage that is not this cluster's; {what} needs the syncer's {flag}"
    )))
}
