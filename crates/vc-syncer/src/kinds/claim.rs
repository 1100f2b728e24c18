//! PersistentVolumeClaims. Each side has its own binder.
//! A copy is deleted only when the syncer has [witnessed](super::finalizer) its claim's deletion.

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use mc_core::ObjectKey;
use mc_runtime::writer::Change;
use serde_json::Value;

use super::finalizer::{is_deleted, with_finalizer};
use super::namespace::NAMESPACE;
use super::volume::{self, VOLUME};
use super::{claim_class, retained};
use crate::conversion::{Gate, forbidden, keys};
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::plan::downward::{self, Downward, RuleContext};
use crate::plan::{
    Input, Kind, KindSpec, Lookup, NamespaceState, Plan, Side, Step, rejected, upward,
};
use crate::policy::violation;

const FLAG: &str = "--allow-volume-selection";

/// What the super cluster's resizer and kubelets write. The tenant's binder writes the rest.
const STATUS_FIELDS: [&str; 4] = [
    "status.allocatedResources",
    "status.allocatedResourceStatuses",
    "status.currentVolumeAttributesClassName",
    "status.modifyVolumeStatus",
];
const CONDITIONS: [&str; 6] = [
    "Resizing",
    "FileSystemResizePending",
    "ControllerResizeError",
    "NodeResizeError",
    "ModifyingVolume",
    "ModifyVolumeError",
];

pub(crate) static CLAIM: KindSpec = KindSpec {
    metric_name: Some("PVCs"),
    // Somebody may strip a terminating claim of its finalizers before a reconcile sees it.
    keeps_last_seen: |side, _| side == Side::Tenant,
    related,
    is_dependency: true,
    ..KindSpec::downward::<PersistentVolumeClaim>("claims", plan)
};

fn related(
    caches: &dyn Lookup,
    side: Side,
    copy: &ObjectKey,
    key: &ObjectKey,
) -> Vec<(Kind, ObjectKey)> {
    let mut related = Vec::new();
    if side == Side::Tenant {
        return related;
    }
    // The deletion of a super Namespace waits for the last claim in it.
    let namespace = ObjectKey::cluster_scoped(&key.namespace);
    if !caches.has(Side::Tenant, &NAMESPACE, &namespace) {
        related.push((&NAMESPACE, namespace));
    }
    if let Ok(Some(copy)) = caches.get(side, &CLAIM, copy)
        && copy.has("spec.volumeName")
    {
        related.push((&VOLUME, ObjectKey::cluster_scoped(copy.text("spec.volumeName"))));
    }
    related
}

/// Marks the copy as deleted, removes the finalizer, and deletes the copy. These are one sequence,
/// since each step needs the one before it.
fn plan(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    // A tenant that rejects the finalizer still gets its storage.
    if let Some(rejection) = input.rejections.first() {
        plan.end_sequence(Err(rejected(Side::Tenant, rejection)))?;
    }
    let mut original = input.original()?;
    let is_terminating = original.as_ref().is_some_and(|original| original.is_terminating());
    let is_owned = input.namespace != NamespaceState::NotOwned;
    let mut copy = input.caches.get(Side::Super, &CLAIM, &input.copy_key())?;
    // A create whose reply was lost may have made a copy that is not cached yet.
    if copy.is_none() && is_terminating {
        copy = input.get_live(Side::Super, &CLAIM, &input.copy_key())?;
    }
    let seen = input.last_seen.map(|claim| claim.uid());
    if let Some(copy) = copy.as_mut().filter(|copy| is_owned && input.is_a_copy(copy)) {
        let is_deleted = is_deleted(original.as_deref(), seen, copy);
        let mut marked = copy.json.clone();
        marked.put(ANNOTATIONS, keys::DELETED, is_deleted.then_some("true"));
        plan.converge(input, (Side::Super, &CLAIM), copy, marked)?;
        // An administrator may delete a held copy at any time, so settle its policy too.
        if (is_deleted || original.is_none()) && !copy.is_terminating() {
            settle_reclaim_policy(input, plan, copy, is_deleted)?;
        }
    }
    seen.inspect(|uid| plan.push(Step::ForgetLastSeen((*uid).to_owned())));

    if let Some(claim) = original.as_mut().filter(|_| input.rejections.is_empty())
        && let Some(desired) = with_finalizer(claim, is_owned)
    {
        plan.attempt(|plan| plan.converge(input, (Side::Tenant, &CLAIM), claim, desired))?;
        // The claim's removal enqueues this key again.
        if is_terminating {
            return Ok(());
        }
    }
    if let Some(claim) = original.as_ref().filter(|claim| !claim.is_terminating())
        && input.namespace == NamespaceState::Active
    {
        match &mut copy {
            None => {
                retained::await_binding(input, plan, claim)?;
                retained::hand_over(input, plan, claim, None)?;
            }
            Some(copy) if is_live_copy_of(input, claim, copy) => {
                retained::hand_over(input, plan, claim, Some(copy))?;
                if claim_class::needs_new_copy(input, claim, copy)? {
                    // Its removal enqueues this key again.
                    plan.write(Side::Super, &CLAIM, Change::Delete(copy.target.clone()));
                    return Ok(());
                }
            }
            Some(_) => {}
        }
    }
    downward::plan_for(&Rule, input, plan, original, Vec::from_iter(copy))
}

fn is_live_copy_of(input: &Input<'_>, claim: &Value, copy: &Value) -> bool {
    input.is_a_copy(copy) && copy.annotation(keys::UID) == claim.uid() && !copy.is_terminating()
}

/// Sends the tenant's reclaim policy down before the copy is deleted. A tenant may set `Retain`
/// just before it deletes the claim, and the watch of its volumes may lag. For a held copy the
/// policy may become `Retain` but never `Delete`, since the tenant's volume may be from an older
/// backup.
fn settle_reclaim_policy(
    input: &Input<'_>,
    plan: &mut Plan,
    copy: &Object,
    is_deleted: bool,
) -> Result<()> {
    let key = ObjectKey::cluster_scoped(copy.text("spec.volumeName"));
    let volume = input.caches.get(Side::Super, &VOLUME, &key)?;
    let volume = volume.filter(|volume| volume.text("spec.claimRef.uid") == copy.uid());
    match volume.filter(|volume| is_deleted || !volume::is_retained(volume)) {
        Some(mut volume) => upward::send_down(&volume::Rule, input, plan, &VOLUME, &mut volume),
        None => Ok(()),
    }
}

struct Rule;

impl Downward for Rule {
    /// A restore may bring back an earlier, terminating claim, which must not delete the copy.
    fn survives_new_uid(&self, original: &Value, copy: &Value) -> bool {
        copy.annotation(keys::DELETED).is_empty() && !original.is_terminating()
    }

    fn reason_to_hold(&self, copy: &Value) -> Option<String> {
        copy.annotation(keys::DELETED).is_empty().then(|| format!(
            "its tenant no longer has this claim, and was not seen to delete it; have the tenant create it again, or run `kubectl -n {} delete pvc {}` in the super cluster, which deletes its data",
            copy.namespace(),
            copy.name()
        ))
    }

    fn create(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        if let Some(namespace) = original.at("spec.dataSourceRef.namespace").as_str() {
            copy.set("spec.dataSourceRef.namespace", context.conversion.super_namespace(namespace));
        }
        let volume = retained::named_by(context.input, original)?;
        if volume.is_some() {
            // The tenant's binder has applied the selector already.
            copy.clear("spec", &["selector"]);
        }
        if let Some(field) = forbidden_volume_field(context, copy, volume.is_some())? {
            bail!(forbidden(format!(
                "{field} could reach storage that is not this cluster's; it needs the syncer's {FLAG}"
            )));
        }
        claim_class::create(context.input, original, volume.as_deref(), copy)
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        context.conversion.copy_meta_down(original, copy);
        copy.copy_from(original, "spec.resources.requests.storage");
        let selects = copy.has("spec.selector") && !claim_class::is_restricted(original, copy);
        if selects && !context.policy.allow_volume_selection {
            context.warnings.push(violation(true, "spec.selector", FLAG));
        }
        claim_class::update(context, original, copy)
    }

    fn back_populate(
        &self,
        context: &RuleContext<'_>,
        copy: &Value,
        original: &mut Value,
    ) -> Result<()> {
        if copy.has("status.capacity") {
            original.copy_from(copy, "status.capacity");
        }
        claim_class::back_populate(context.input, copy, original);
        STATUS_FIELDS.iter().for_each(|field| original.copy_from(copy, field));
        copy_conditions_up(context, copy, original);
        if context.conversion.has(Gate::SyncTenantPVCStatusPhase)
            && original.text("status.phase") == "Bound"
            && copy.has("status.phase")
        {
            original.copy_from(copy, "status.phase");
        }
        Ok(())
    }
}

fn copy_conditions_up(context: &RuleContext<'_>, copy: &Value, original: &mut Value) {
    let is_supers = |condition: &&Value| CONDITIONS.contains(&condition.text("type"));
    let mut supers =
        Vec::from_iter(copy.items("status.conditions").iter().filter(is_supers).cloned());
    for condition in supers.iter_mut().filter(|condition| condition.has("message")) {
        let message = condition.text("message");
        condition.set("message", context.conversion.tenant_message(message, original.namespace()));
    }
    let (shown, own): (Vec<_>, Vec<_>) =
        original.items("status.conditions").iter().partition(is_supers);
    if !shown.into_iter().eq(&supers) {
        let conditions = Vec::from_iter(own.into_iter().cloned().chain(supers));
        original.set_items("status.conditions", conditions);
    }
}

/// The field with which a new `copy` could get somebody else's data.
fn forbidden_volume_field(
    context: &RuleContext<'_>,
    copy: &Value,
    names_own_volume: bool,
) -> Result<Option<&'static str>> {
    const SOURCE: &str = "spec.dataSourceRef.namespace";
    if context.policy.allow_volume_selection {
        return Ok(None);
    }
    let has_foreign_source =
        copy.has(SOURCE) && context.input.caches.tenant_namespace(copy.text(SOURCE))?.is_none();
    let fields = [
        ("spec.selector", copy.has("spec.selector")),
        ("spec.volumeName", !copy.text("spec.volumeName").is_empty() && !names_own_volume),
        (SOURCE, has_foreign_source),
    ];
    Ok(fields.into_iter().find_map(|(field, is_forbidden)| is_forbidden.then_some(field)))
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
