//! PersistentVolumes, which a tenant is shown once one is bound to the copy of its claim.

use anyhow::Result;
use k8s_openapi::api::core::v1::PersistentVolume;
use mc_core::{ObjectKey, Warning};
use serde_json::Value;

use super::claim::CLAIM;
use super::retained;
use crate::conversion::upward::{virtual_class, virtual_volume};
use crate::conversion::{forbidden, keys};
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::plan::upward::{self, Upward};
use crate::plan::{Input, Kind, KindSpec, Lookup, Side};

const POLICY: &str = "spec.persistentVolumeReclaimPolicy";
const RETAIN: &str = "Retain";

/// The values of [`keys::RETAINED_BY`].
const TENANT: &str = "tenant";
const SUPER: &str = "super";

pub(crate) static VOLUME: KindSpec = KindSpec {
    metric_name: Some("PVs"),
    super_watch: |watch| watch,
    related,
    ..KindSpec::upward::<PersistentVolume>("volumes", |input, plan| {
        upward::plan(&Rule, input, plan)
    })
};

/// The claim that a view names may be waiting for the volume to be released.
fn related(caches: &dyn Lookup, _: Side, _: &ObjectKey, key: &ObjectKey) -> Vec<(Kind, ObjectKey)> {
    let view = caches.get(Side::Tenant, &VOLUME, key).ok().flatten();
    let bound = view.filter(|view| view.has("spec.claimRef.uid"));
    Vec::from_iter(bound.map(|view| (&CLAIM, claim_key(&view))))
}

pub(super) struct Rule;

impl Upward for Rule {
    fn desired(&self, input: &Input<'_>, source: &Value) -> Result<Option<Value>> {
        let desired = match tenants_claim(input, source)? {
            Some(claim) => {
                let mut desired = virtual_volume(source, &claim);
                // The claim may be gone already, and the tenant may have freed the volume.
                if let Some(view) = input.original()?.filter(|_| claim.is_terminating()) {
                    desired.copy_from(&view, "spec.claimRef");
                }
                Some(desired)
            }
            None => released_view(input, source)?,
        };
        Ok(desired.map(|mut view| {
            view.put(ANNOTATIONS, keys::RETAINED_BY, retained_by(source));
            view.put(ANNOTATIONS, keys::RETAINED_FOR, Value::Null);
            view
        }))
    }

    fn is_ours(&self, object: &Value) -> bool {
        !object.annotation(keys::UID).is_empty()
    }

    fn update(&self, desired: &Value, view: &mut Value) {
        let current = view.at("spec.claimRef").clone();
        view.copy_from(desired, "spec");
        // The tenant's binder adds fields to `claimRef`, so it is replaced only for a new claim.
        if current["uid"] == *desired.at("spec.claimRef.uid") {
            view.set("spec.claimRef", current);
        }
    }

    fn send_down(&self, input: &Input<'_>, view: &Value, source: &mut Value) -> Option<Warning> {
        let warning = send_policy_down(view, source);
        retained::record_owner(input, source);
        warning
    }

    fn is_still_wanted(
        &self,
        input: &Input<'_>,
        source: Option<&Value>,
        view: &Value,
    ) -> Result<bool> {
        // A retained volume outlasts its claim, and is still the tenant's.
        if let Some(source) = source
            && retained::is_tenants(input, source)?
        {
            return Ok(true);
        }
        // If the claim exists and its copy is missing or unbound, a restore may still be under way.
        let (bound, key) = (view.at("spec.claimRef"), claim_key(view));
        let claim = input.caches.get(Side::Tenant, &CLAIM, &key)?;
        let key = ObjectKey::new(input.conversion().super_namespace(&key.namespace), key.name);
        let copy = input.caches.get(Side::Super, &CLAIM, &key)?;
        Ok(claim.is_some_and(|claim| claim.uid() == bound.text("uid"))
            && copy.is_none_or(|copy| !matches!(copy.text("status.phase"), "Bound" | "Lost")))
    }
}

/// The tenant's claim whose copy `source` is bound to.
fn tenants_claim(input: &Input<'_>, source: &Value) -> Result<Option<Object>> {
    let key = claim_key(source);
    let Some(namespace) = input.caches.tenant_namespace(&key.namespace)? else { return Ok(None) };
    let copy = input.caches.get(Side::Super, &CLAIM, &key)?;
    let copy = copy.filter(|copy| copy.uid() == source.text("spec.claimRef.uid"));
    let claim = input.caches.get(Side::Tenant, &CLAIM, &ObjectKey::new(namespace, key.name))?;
    Ok(claim.filter(|claim| copy.is_some_and(|copy| copy.annotation(keys::UID) == claim.uid())))
}

/// The view of a retained volume whose claim is gone. Its `claimRef` is the tenant's to edit, and
/// a view that the tenant has deleted stays deleted.
fn released_view(input: &Input<'_>, source: &Value) -> Result<Option<Value>> {
    if !is_released(source) || !is_retained(source) {
        return Ok(None);
    }
    let Some(view) = input.original()? else { return Ok(None) };
    Ok(retained::belongs_to_view(input, source, &view)?.then(|| {
        let mut desired = virtual_class(source);
        desired.put(ANNOTATIONS, keys::UID, source.uid());
        desired.copy_from(&view, "spec.claimRef");
        // The tenant's `Delete` goes down once the volume is bound again.
        if retained_by(source) == Some(TENANT) && view.annotation(keys::RETAINED_BY) == TENANT {
            desired.copy_from(&view, POLICY);
        }
        desired
    }))
}

/// A tenant can set `Retain`, and undo that. The view's annotation tells a tenant's edit from a
/// view that is merely stale, or is from an older backup.
fn send_policy_down(view: &Value, source: &mut Value) -> Option<Warning> {
    let (asked, shown) = (view.text(POLICY), view.annotation(keys::RETAINED_BY));
    // `Delete` destroys a released volume at once, so the tenant must see it as released too.
    let is_being_reused =
        is_released(source) && !(is_released(view) && view.has("spec.claimRef.uid"));
    match (asked, retained_by(source), shown) {
        (RETAIN, None, _) if shown != SUPER => {
            source.set(POLICY, RETAIN);
            source.put(ANNOTATIONS, keys::RETAINED_BY, TENANT);
        }
        ("Delete", Some(TENANT), TENANT) if !is_being_reused => {
            source.set(POLICY, asked);
            source.put(ANNOTATIONS, keys::RETAINED_BY, Value::Null);
        }
        (_, Some(SUPER), SUPER) if asked != RETAIN => {
            let why = "its reclaim policy stays Retain, which the super cluster has chosen; only an administrator there can change it";
            return Some(forbidden(why));
        }
        _ => {}
    }
    None
}

/// The claim in the `claimRef` of `volume`.
pub(super) fn claim_key(volume: &Value) -> ObjectKey {
    ObjectKey::new(volume.text("spec.claimRef.namespace"), volume.text("spec.claimRef.name"))
}

fn is_released(volume: &Value) -> bool {
    volume.text("status.phase") == "Released"
}

pub(super) fn is_retained(source: &Value) -> bool {
    source.text(POLICY) == RETAIN
}

fn retained_by(source: &Value) -> Option<&'static str> {
    let is_tenants = source.annotation(keys::RETAINED_BY) == TENANT;
    is_retained(source).then_some(if is_tenants { TENANT } else { SUPER })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn volume((policy, retained_by): (&str, Option<&str>)) -> Value {
        let mut volume = json!({"metadata": {"annotations": {}}});
        volume.set(POLICY, policy);
        volume.put(ANNOTATIONS, keys::RETAINED_BY, retained_by);
        volume
    }

    #[test]
    fn a_tenant_can_choose_retain_and_undo_only_its_own_choice() {
        let (delete, retain) = (("Delete", None), (RETAIN, None));
        let tenants = (RETAIN, Some(TENANT));
        for (what, view, source, expected, is_refused) in [
            ("it sets Retain", retain, delete, tenants, false),
            ("the super cluster is from an older backup", tenants, delete, tenants, false),
            ("it takes that back", ("Delete", Some(TENANT)), tenants, delete, false),
            ("the tenant is from an older backup", delete, tenants, tenants, false),
            ("an administrator sets Retain", delete, retain, retain, false),
            ("an administrator takes that back", (RETAIN, Some(SUPER)), delete, delete, false),
            ("it undoes an administrator's", ("Delete", Some(SUPER)), retain, retain, true),
            ("it claims that as its own", ("Delete", Some(TENANT)), retain, retain, false),
        ] {
            let mut source = volume(source);
            let warning = send_policy_down(&volume(view), &mut source);
            assert_eq!((source, warning.is_some()), (volume(expected), is_refused), "{what}");
        }
    }
}
