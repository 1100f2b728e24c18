//! Witnesses the deletion of a tenant's claim. A claim can also vanish since its cluster has been
//! restored, so its copy is deleted only if it has [`keys::DELETED`]. Our finalizer keeps the claim
//! until its copy has that mark, however long the syncer is away.

use anyhow::Result;
use mc_core::ObjectKey;
use serde_json::Value;

use crate::conversion::keys;
use crate::held::{Object, Objects};
use crate::json::{ANNOTATIONS, Json};
use crate::key::Kind;
use crate::rules::Downward;
use crate::run::{Run, Side, Standing};
use crate::tenants::Tenant;
use crate::{down, up};

const CLAIM: Kind = Kind::PersistentVolumeClaim;
const FINALIZERS: &str = "metadata.finalizers";

/// [`down::sync`] for a claim, with the finalizer and the mark around it.
pub(crate) async fn sync(run: &mut Run<'_>, rule: &dyn Downward) -> Result<()> {
    let (tenant, key, copies) = (run.tenant, &run.key.object, run.syncer.host.of(CLAIM));
    let (original, seen) = (run.original(tenant.of(CLAIM))?, tenant.notes.deleted_claim(key));
    let is_foreign = run.standing().await? == Standing::Foreign;
    let mut copy = copies.find(&run.copy_key())?;
    // A create that got no answer may have made one.
    if copy.is_none() && original.as_ref().is_some_and(|original| original.is_terminating()) {
        copy = copies.find_live(&run.copy_key()).await?;
    }
    if let Some(mut copy) = copy.filter(|copy| !is_foreign && down::is_a_copy(run, copy)) {
        let is_deleted = is_deleted(original.as_deref(), seen.as_deref(), &copy);
        let mut marked = copy.json.clone();
        marked.put(ANNOTATIONS, keys::DELETED, is_deleted.then_some("true"));
        run.converge(Side::Super, copies, &mut copy, marked).await?;
        if is_deleted && !copy.is_terminating() {
            settle_reclaim_policy(run, &copy).await?;
        }
    }
    seen.inspect(|uid| tenant.notes.forget_deleted_claim(key, uid));

    let guarded = match original {
        Some(original) => guard(run, original, is_foreign).await,
        None => Ok(()),
    };
    // A tenant that refuses the finalizer still gets its storage.
    if guarded.as_ref().is_err_and(|error| run.refusal(error).is_none()) {
        return guarded;
    }
    down::sync(run, rule).await.and(guarded)
}

/// Whoever strips a terminating claim of its finalizers may be quicker than a run.
pub(crate) fn note_deletion(tenant: &Tenant, key: &ObjectKey) {
    if let Ok(Some(claim)) = tenant.of(CLAIM).find(key)
        && claim.is_terminating()
    {
        tenant.notes.set_deleted_claim(key, claim.uid());
    }
}

/// Whether the tenant has deleted what `copy` was made for. `seen` is the uid of a claim that was
/// seen terminating.
fn is_deleted(original: Option<&Value>, seen: Option<&str>, copy: &Value) -> bool {
    let stamp = copy.annotation(keys::UID);
    match original {
        // A restore can undo a deletion.
        Some(original) if original.uid() == stamp => original.is_terminating(),
        _ => seen == Some(stamp) || !copy.annotation(keys::DELETED).is_empty(),
    }
}

/// A tenant may set `Retain` just before it deletes the claim, and its volumes' watch may lag.
async fn settle_reclaim_policy(run: &mut Run<'_>, copy: &Object) -> Result<()> {
    let key = ObjectKey::cluster_scoped(copy.text("spec.volumeName"));
    let volume = run.syncer.host.of(Kind::PersistentVolume).find(&key)?;
    match volume.filter(|volume| volume.text("spec.claimRef.uid") == copy.uid()) {
        Some(mut volume) => up::send_down(run, Kind::PersistentVolume, &mut volume).await,
        None => Ok(()),
    }
}

/// Gives `claim` our finalizer for as long as it lives and can have a copy.
async fn guard(run: &mut Run<'_>, mut claim: Object, is_foreign: bool) -> Result<()> {
    let (mut wanted, ours) = (claim.json.clone(), Value::from(keys::FINALIZER));
    if claim.is_terminating() {
        wanted.retain(FINALIZERS, |finalizer| *finalizer != ours);
    } else if !is_foreign && !claim.items(FINALIZERS).contains(&ours) {
        wanted.set_items(FINALIZERS, claim.items(FINALIZERS).iter().cloned().chain([ours]));
    }
    run.converge(Side::Tenant, run.tenant.of(CLAIM), &mut claim, wanted).await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_deletion_that_was_seen_counts() {
        let claim = |uid: &str| Some(json!({"metadata": {"uid": uid}}));
        let terminating =
            |uid: &str| Some(json!({"metadata": {"uid": uid, "deletionTimestamp": "now"}}));
        for (what, original, seen, mark, expected) in [
            ("it lives", claim("1"), None, None, false),
            ("it has vanished", None, None, None, false),
            ("it is back with a new uid", claim("2"), None, None, false),
            ("another of its name was deleted", None, Some("2"), None, false),
            ("a backup has its predecessor terminating", terminating("0"), None, None, false),
            ("it is terminating", terminating("1"), None, None, true),
            ("it was forced out", None, Some("1"), None, true),
            ("it has gone since", None, None, Some("true"), true),
            ("it has a successor", claim("2"), None, Some("true"), true),
            ("a restore has undone that", claim("1"), Some("1"), Some("true"), false),
        ] {
            let copy = json!({"metadata": {"annotations": {keys::UID: "1", keys::DELETED: mark}}});
            assert_eq!(is_deleted(original.as_ref(), seen, &copy), expected, "{what}");
        }
    }
}
