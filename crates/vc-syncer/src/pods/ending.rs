//! The end of a pod, whichever side begins it. The tenant's pod is always the last to go.

use anyhow::Result;
use mc_core::ObjectKey;
use mc_runtime::queue::Next;
use mc_runtime::writer::Change;
use serde_json::Value;

use crate::conversion::{keys, pod};
use crate::held::Object;
use crate::json::Json;
use crate::run::{Run, Side};
use crate::syncer::Syncer;
use crate::tenants::Tenant;

/// Whether a pod is past getting a copy: it is terminating, or has been bound. One that was
/// created with a `nodeName` has not.
pub(super) fn has_run(original: &Value) -> bool {
    let scheduled = original.item("status.conditions", "type", "PodScheduled");
    original.is_terminating()
        || (original.has("spec.nodeName")
            && scheduled.is_some_and(|scheduled| scheduled["status"] == "True"))
}

pub(super) fn has_ended(pod: &Value) -> bool {
    matches!(pod.text("status.phase"), "Succeeded" | "Failed")
}

/// A kubelet deletes a pod right after its last status, which may be before a run has seen that.
pub(crate) fn note_ending(
    syncer: &Syncer,
    tenant: &Tenant,
    copy: &ObjectKey,
    original: &ObjectKey,
) {
    if let Ok(Some(copy)) = syncer.host.pods.get(copy)
        && copy.is_terminating
        && let Some(copy) = Some(Object::of(&copy)).filter(|copy| has_ended(copy))
    {
        tenant.notes.set_ending(original, Some(copy));
    }
}

/// Passes a deletion on to the other side, and afterwards the shorter grace period.
pub(super) async fn follow(run: &Run<'_>, original: &Object, copy: &Object) -> Result<()> {
    let (originals, copies) = (&run.tenant.pods, &run.syncer.host.pods);
    match (grace(original), grace(copy)) {
        (Some(ours), theirs) if theirs.is_none_or(|theirs| ours < theirs) => run
            .write(Side::Super, copies, Change::DeleteWithin(copy.target.clone(), ours))
            .await
            .map(drop),
        (Some(ours), Some(theirs)) if theirs < ours => run
            .write(Side::Tenant, originals, Change::DeleteWithin(original.target.clone(), theirs))
            .await
            .map(drop),
        _ => evict(run, original).await,
    }
}

/// Deletes a tenant's pod with its own grace period.
pub(super) async fn evict(run: &Run<'_>, original: &Object) -> Result<()> {
    if !original.is_terminating() {
        let grace = seconds(original, "spec.terminationGracePeriodSeconds").unwrap_or(30);
        run.write(
            Side::Tenant,
            &run.tenant.pods,
            Change::DeleteWithin(original.target.clone(), grace),
        )
        .await?;
    }
    Ok(())
}

/// Does a kubelet's part for a pod whose copy is gone. It never gets another: its containers
/// might then run twice.
pub(super) async fn remove(run: &mut Run<'_>, mut original: Object) -> Result<Next> {
    let (tenant, key) = (run.tenant, &run.key.object);
    let mut wanted = original.json.clone();
    if let Some(last) =
        tenant.notes.ending(key).filter(|last| last.annotation(keys::UID) == original.uid())
    {
        wanted.set("status", pod::virtual_status(&original, &last, false));
    }
    // A Job keeps its finalizer on a pod until that has ended.
    if !has_ended(&wanted) && original.has("metadata.finalizers") {
        wanted.set("status.phase", "Failed");
    }
    let told = run.converge(Side::Tenant, &tenant.pods, &mut original, wanted).await;
    // A status that is refused must not keep the pod for ever.
    told.or_else(|error| if run.refusal(&error).is_some() { Ok(()) } else { Err(error) })?;
    if grace(&original) != Some(0) {
        run.write(Side::Tenant, &tenant.pods, Change::DeleteWithin(original.target, 0)).await?;
    }
    tenant.notes.set_ending(key, None);
    Ok(Next::WhenWoken)
}

/// `None` unless it is terminating.
fn grace(pod: &Value) -> Option<u32> {
    pod.is_terminating().then(|| seconds(pod, "metadata.deletionGracePeriodSeconds").unwrap_or(0))
}

fn seconds(pod: &Value, path: &str) -> Option<u32> {
    pod.at(path).as_u64().map(|seconds| seconds.try_into().unwrap_or(u32::MAX))
}
