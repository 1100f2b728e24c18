//! Restricts a pod's tolerations, runtime class and priority class.

use mc_core::Warning;
use serde_json::Value;

use super::{Policy, allows, violation};
use crate::conversion::forbidden;
use crate::json::Json;

/// Every API server gives these to every pod.
const USUAL_TOLERATIONS: [&str; 2] =
    ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// Takes out of `original` what its `copy` may not get, and returns what there is to report.
///
/// # Errors
///
/// Fails if a new pod names a runtime class that is not allowed.
pub(crate) fn apply(
    policy: &Policy,
    is_public: impl Fn(&str) -> bool,
    original: &mut Value,
    copy: Option<&Value>,
) -> Result<Vec<Warning>, Warning> {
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

    original.retain("spec.tolerations", |toleration| {
        let key = toleration.text("key");
        let is_allowed = USUAL_TOLERATIONS.contains(&key) || allows(&policy.allow_tolerations, key);
        if !is_allowed {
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
