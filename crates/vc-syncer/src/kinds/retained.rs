//! Lets a tenant claim its retained volume again.
//!
//! The tenant edits the `claimRef` of its view, and its own binder binds the view to a claim. The
//! source's `claimRef` then moves from the old copy straight to the new one. It is never cleared,
//! so nobody else can claim the volume in between.

use std::cmp::Reverse;

use anyhow::{Result, bail, ensure};
use mc_core::{ObjectKey, Warning};
use serde_json::{Value, json};

use super::claim::CLAIM;
use super::claim_class::{self, ATTRIBUTES, BOUND_BY_CONTROLLER, class_of};
use super::volume::{VOLUME, claim_key, is_retained};
use crate::conversion::keys;
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::plan::{Input, Plan, Side, Waiting};
use crate::quantity::thousandths;

const VOLUME_NAME: &str = "spec.volumeName";

/// A class that retains its volumes can leave a tenant with hundreds of released ones.
const MOST_LIVE_READS: usize = 8;

/// Records whose data a retained `source` has. Its `claimRef` alone does not say: the Namespace may
/// be deleted, and another tenant may then get that name.
pub(super) fn record_owner(input: &Input<'_>, source: &mut Value) {
    let owner = format!("{} {}", input.config.virtual_cluster.key, claim_key(source));
    source.put(ANNOTATIONS, keys::RETAINED_FOR, is_retained(source).then_some(owner));
}

/// Whether the record on `source` names this tenant. A record lapses when an administrator gives
/// the volume to another claim.
fn is_recorded_owner(input: &Input<'_>, source: &Value) -> Option<bool> {
    let (owner, claim) = source.annotation(keys::RETAINED_FOR).split_once(' ')?;
    (claim == claim_key(source).to_string())
        .then(|| owner == input.config.virtual_cluster.key.to_string())
}

/// Whether `source` is bound to, reserved for or released by a claim of this tenant.
pub(super) fn is_tenants(input: &Input<'_>, source: &Value) -> Result<bool> {
    match is_recorded_owner(input, source) {
        Some(is_owner) => Ok(is_owner),
        None => Ok(input.caches.tenant_namespace(&claim_key(source).namespace)?.is_some()),
    }
}

/// Whether `view` gives the tenant a say over `source`. A tenant can forge a view, so without a
/// record the view must have a uid that only the syncer could have told it.
pub(super) fn belongs_to_view(input: &Input<'_>, source: &Value, view: &Value) -> Result<bool> {
    let uid = view.annotation(keys::UID);
    let is_known = is_recorded_owner(input, source).is_some() || uid == source.uid();
    Ok(!uid.is_empty() && is_known && is_tenants(input, source)?)
}

/// The super cluster's volume that `claim` names, if it is the tenant's.
pub(super) fn named_by(input: &Input<'_>, claim: &Value) -> Result<Option<Object>> {
    let key = ObjectKey::cluster_scoped(claim.text(VOLUME_NAME));
    let Some(source) = input.caches.get(Side::Super, &VOLUME, &key)? else { return Ok(None) };
    Ok(is_tenants(input, &source)?.then_some(source))
}

/// Holds back the copy of a new `claim` that fits a volume which the tenant has freed, until the
/// tenant's binder has bound the two. A copy that names no volume would get a new, empty one.
pub(super) fn await_binding(input: &Input<'_>, plan: &mut Plan, claim: &Value) -> Result<()> {
    let mut free = Vec::new();
    for view in unused_views(input, claim)? {
        let uid = view.text("spec.claimRef.uid");
        if claim_key(&view) == *input.key && (uid.is_empty() || uid == claim.uid()) {
            bail!(awaits_binder(&view));
        }
        if !view.has("spec.claimRef") && is_selected(input, &view, claim)? {
            free.push(view);
        }
    }
    let capacity = |view: &Object| thousandths(view.text("spec.capacity.storage"));
    let Some(mut view) = free.into_iter().min_by_key(capacity) else { return Ok(()) };
    // The binder does not know a default class that is not public. It also leaves the choice for a
    // `WaitForFirstConsumer` claim to a scheduler, and a tenant has none.
    if class_of(claim).is_none() || claim.text(VOLUME_NAME).is_empty() {
        let mut reserved = view.json.clone();
        reserved.set("spec.claimRef", reference_to(input.key, Some(claim.uid())));
        reserved.put(ANNOTATIONS, BOUND_BY_CONTROLLER, "yes");
        plan.converge(input, (Side::Tenant, &VOLUME), &mut view, reserved)?;
    }
    bail!(awaits_binder(&view))
}

/// The views of retained volumes that no other claim uses, and that `claim` could be bound to.
fn unused_views(input: &Input<'_>, claim: &Value) -> Result<Vec<Object>> {
    let (named, mut views) = (claim.text(VOLUME_NAME), Vec::new());
    if claim.text("status.phase") == "Bound" {
        return Ok(views);
    }
    for view in input.caches.each(Side::Tenant, &VOLUME, None) {
        let view = view?;
        let user = claim_key(&view);
        let is_in_use = match view.text("status.phase") {
            // It is still on its way to its first claim.
            "Pending" => true,
            "Bound" => user != *input.key && input.caches.has(Side::Tenant, &CLAIM, &user),
            _ => false,
        };
        if !is_in_use
            && (named.is_empty() || named == view.name())
            && can_hold(&view, claim)
            && let Some(source) = input.caches.get(Side::Super, &VOLUME, &view.target.key)?
            && is_retained(&source)
            && belongs_to_view(input, &source, &view)?
        {
            views.push(view);
        }
    }
    // The tenant may have edited a view just before it created the claim.
    views.sort_by_key(|view| Reverse(view.text("status.lastPhaseTransitionTime").to_owned()));
    for view in views.iter_mut().take(MOST_LIVE_READS) {
        if let Some(live) = input.get_live(Side::Tenant, &VOLUME, &view.target.key)? {
            *view = live;
        }
    }
    Ok(views)
}

/// Gives the copy of `claim` the volume that the tenant has bound the claim to, or reports why it
/// cannot. If there is no `copy` yet, the volume is reserved for it.
pub(super) fn hand_over(
    input: &Input<'_>,
    plan: &mut Plan,
    claim: &Value,
    copy: Option<&mut Object>,
) -> Result<()> {
    let name = claim.text(VOLUME_NAME);
    let of_copy = |field| copy.as_ref().map(|copy| copy.text(field));
    let (current, uid) = (of_copy(VOLUME_NAME).unwrap_or_default(), of_copy("metadata.uid"));
    if name.is_empty() || (name == current && of_copy("status.phase") == Some("Bound")) {
        return Ok(());
    }
    let source = input.get_live(Side::Super, &VOLUME, &ObjectKey::cluster_scoped(name))?;
    // The super cluster's binder needs no help with a volume that is reserved for the copy.
    let is_reserved = |source: &Object| {
        let reserved_for = source.text("spec.claimRef.uid");
        claim_key(source) == input.copy_key()
            && (reserved_for.is_empty() || Some(reserved_for) == uid)
    };
    if let Some(source) = source.as_ref().filter(|source| is_reserved(source)) {
        return if copy.is_none() { await_reservation(source) } else { Ok(()) };
    }
    let is_open = current.is_empty() || current == name;
    let source = source.filter(|it| is_open && is_retained(it) && !it.is_terminating());
    let mut source = match source {
        Some(source) if is_tenants(input, &source)? => source,
        _ => {
            if claim.text("status.phase") == "Bound" && copy.is_some() {
                plan.report(vec![failed_binding(name)]);
            }
            return Ok(());
        }
    };
    if !is_freed_for(input, &source, claim)? {
        return Ok(());
    }
    let mut moved = source.json.clone();
    moved.set("spec.claimRef", reference_to(&input.copy_key(), uid));
    // With this mark, the binder would free the volume for all if the copy were bound elsewhere.
    moved.put(ANNOTATIONS, BOUND_BY_CONTROLLER, Value::Null);
    record_owner(input, &mut moved);
    let Some(copy) = copy else {
        plan.converge(input, (Side::Super, &VOLUME), &mut source, moved)?;
        return await_reservation(&source);
    };
    let mut named = copy.json.clone();
    named.set(VOLUME_NAME, name);
    plan.converge(input, (Side::Super, &CLAIM), copy, named)?;
    plan.converge(input, (Side::Super, &VOLUME), &mut source, moved)
}

/// A copy that comes before the binder has seen its reservation waits for the binder's next resync.
fn await_reservation(source: &Value) -> Result<()> {
    let is_unseen = source.text("status.phase") == "Released";
    ensure!(!is_unseen, Waiting(format!("{} is being reserved for it", source.name())));
    Ok(())
}

/// Whether the claim of `source` is gone, and its view is bound to `claim`.
fn is_freed_for(input: &Input<'_>, source: &Object, claim: &Value) -> Result<bool> {
    let view = input.get_live(Side::Tenant, &VOLUME, &source.target.key)?;
    let Some(view) = view.filter(|view| view.text("spec.claimRef.uid") == claim.uid()) else {
        return Ok(false);
    };
    if !belongs_to_view(input, source, &view)? {
        return Ok(false);
    }
    // A `claimRef` without a uid stands for any claim of that name.
    let uid = source.text("spec.claimRef.uid");
    let previous = input.get_live(Side::Super, &CLAIM, &claim_key(source))?;
    Ok(previous.is_none_or(|previous| !uid.is_empty() && previous.uid() != uid))
}

/// What a binder requires even of a volume that is reserved for `claim`.
fn can_hold(volume: &Value, claim: &Value) -> bool {
    let (capacity, modes) =
        (volume.text("spec.capacity.storage"), volume.items("spec.accessModes"));
    !volume.is_terminating()
        && thousandths(capacity) >= thousandths(claim.text("spec.resources.requests.storage"))
        && claim.items("spec.accessModes").iter().all(|mode| modes.contains(mode))
        && ["spec.volumeMode", ATTRIBUTES]
            .iter()
            .all(|field| volume.text(field) == claim.text(field))
}

/// What it requires of a free volume besides. A claim with a selector is left to the binder, and
/// is refused a copy until then.
fn is_selected(input: &Input<'_>, volume: &Value, claim: &Value) -> Result<bool> {
    let class = class_of(volume).unwrap_or_default();
    Ok(!claim.has("spec.selector") && claim_class::asks_for(input, claim, class)?)
}

fn reference_to(claim: &ObjectKey, uid: Option<&str>) -> Value {
    let ObjectKey { namespace, name } = claim;
    let mut reference =
        json!({"apiVersion": "v1", "kind": CLAIM.name, "namespace": namespace, "name": name});
    reference.set("uid", uid);
    reference
}

fn failed_binding(volume: &str) -> Warning {
    let message = format!(
        "pods do not get the volume {volume}, since the super cluster cannot bind this claim to it; create the claim again, with a public StorageClass or a retained volume of this cluster in {VOLUME_NAME}"
    );
    Warning::new("FailedBinding", message)
}

fn awaits_binder(view: &Value) -> Waiting {
    Waiting(format!("this cluster's controller manager has yet to bind it to {}", view.name()))
}
