//! The end of a pod, whichever side begins it. The tenant's pod is always the last to go.

use anyhow::Result;
use mc_runtime::writer::Change;
use serde_json::Value;

use super::POD;
use crate::conversion::pod::{DEFAULT_GRACE_PERIOD, has_ended};
use crate::conversion::{keys, pod};
use crate::json::Json;
use crate::object::Object;
use crate::plan::{Input, Plan, Side, Step};

/// Whether it is too late to create a pod's copy: the pod is terminating, or has been bound. A pod
/// that was created with a `nodeName` does not count as bound.
pub(super) fn is_bound_or_terminating(original: &Value) -> bool {
    let scheduled = original.item("status.conditions", "type", "PodScheduled");
    original.is_terminating()
        || (original.has("spec.nodeName")
            && scheduled.is_some_and(|scheduled| scheduled["status"] == "True"))
}

/// Propagates a deletion to the other side. If both are terminating, the shorter grace period wins.
pub(super) fn propagate(input: &Input<'_>, plan: &mut Plan, original: &Object, copy: &Object) {
    match (grace_period(original), grace_period(copy)) {
        (Some(ours), theirs) if theirs.is_none_or(|theirs| ours < theirs) => {
            delete(plan, Side::Super, copy, ours.min(input.config.policy.longest_grace_period()))
        }
        (Some(ours), Some(theirs)) if theirs < ours => delete(plan, Side::Tenant, original, theirs),
        _ => evict(plan, original),
    }
}

/// Deletes a tenant's pod with its own grace period.
pub(super) fn evict(plan: &mut Plan, original: &Object) {
    if !original.is_terminating() {
        let own = seconds(original, "spec.terminationGracePeriodSeconds");
        delete(plan, Side::Tenant, original, own.unwrap_or(DEFAULT_GRACE_PERIOD));
    }
}

/// Finishes a pod whose copy is gone, as a kubelet would. The pod never gets a second copy, since
/// its containers might then run twice.
pub(super) fn remove(input: &Input<'_>, plan: &mut Plan, mut original: Object) -> Result<()> {
    let mut desired = original.json.clone();
    if let Some(last) = input.last_seen.filter(|last| last.annotation(keys::UID) == original.uid())
    {
        desired.set("status", pod::virtual_status(&original, last, false));
    }
    // A Job keeps its finalizer on a pod until that has ended.
    if !has_ended(&desired) && original.has("metadata.finalizers") {
        desired.set("status.phase", "Failed");
    }
    // A status that is rejected must not keep the pod for ever.
    if input.rejections.is_empty() {
        plan.attempt(|plan| plan.converge(input, (Side::Tenant, &POD), &mut original, desired))?;
    }
    if grace_period(&original) != Some(0) {
        delete(plan, Side::Tenant, &original, 0);
    }
    forget_last_status(input, plan);
    Ok(())
}

pub(super) fn forget_last_status(input: &Input<'_>, plan: &mut Plan) {
    if let Some(last) = input.last_seen {
        plan.push(Step::ForgetLastSeen(last.uid().to_owned()));
    }
}

fn delete(plan: &mut Plan, side: Side, pod: &Object, grace_period: u32) {
    plan.write(side, &POD, Change::DeleteWithGracePeriod(pod.target.clone(), grace_period));
}

/// The deletion grace period, or `None` unless the pod is terminating.
fn grace_period(pod: &Value) -> Option<u32> {
    pod.is_terminating().then(|| seconds(pod, "metadata.deletionGracePeriodSeconds").unwrap_or(0))
}

fn seconds(pod: &Value, path: &str) -> Option<u32> {
    pod.at(path).as_u64().map(|seconds| seconds.try_into().unwrap_or(u32::MAX))
}
