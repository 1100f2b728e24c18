//! Which StorageClass and VolumeAttributesClass the copy of a claim gets.
//!
//! A claim without a StorageClass binds any free volume that has none. So its copy is *restricted*:
//! it gets a selector for public volumes, which a volume that is reserved for it need not match.

use anyhow::{Result, ensure};
use mc_core::{ObjectKey, Warning};
use serde_json::{Value, json};

use super::claim::CLAIM;
use super::class::{ATTRIBUTES_CLASS, STORAGE_CLASS};
use super::volume::{VOLUME, claim_key};
use crate::conversion::{forbidden, keys, unsupported};
use crate::json::{ANNOTATIONS, Json};
use crate::plan::downward::RuleContext;
use crate::plan::{Input, Kind, Side};
use crate::policy::{allows, violation};

const FLAG: &str = "--allow-storage-classes";

const CLASS: &str = "spec.storageClassName";
pub(super) const ATTRIBUTES: &str = "spec.volumeAttributesClassName";

/// Kubernetes still reads this annotation, and prefers it to the field.
const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

/// Marks the side of a binding that no user chose, which a binder may therefore undo.
pub(super) const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";

const DEFAULT_ANNOTATIONS: [&str; 2] = [
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
];

/// The StorageClass of a claim or volume. `None` asks for the default class, and `""` for none.
pub(super) fn class_of(object: &Value) -> Option<&str> {
    object.at(ANNOTATIONS)[CLASS_ANNOTATION].as_str().or(object.at(CLASS).as_str())
}

/// Sets the classes of a new `copy`, or refuses them. `volume` is the tenant's own volume that the
/// claim names, whose classes it may name too.
pub(super) fn create(
    input: &Input<'_>,
    original: &Value,
    volume: Option<&Value>,
    copy: &mut Value,
) -> Result<()> {
    let (class, attributes) = (class_of(original), original.text(ATTRIBUTES));
    for (kind, name, of_volume) in [
        (&STORAGE_CLASS, class.unwrap_or_default(), volume.and_then(class_of)),
        (&ATTRIBUTES_CLASS, attributes, volume.map(|volume| volume.text(ATTRIBUTES))),
    ] {
        ensure!(of_volume == Some(name) || may_name(input, kind, name)?, refusal(kind, name));
    }
    copy.set(CLASS, class);
    if !is_bound(copy) && !may_bind_any_volume(input) && asks_for(input, original, "")? {
        copy.set("spec.selector", public_volumes());
    }
    Ok(())
}

/// Whether `claim` names `class`, or would get it by default in the super cluster.
pub(super) fn asks_for(input: &Input<'_>, claim: &Value, class: &str) -> Result<bool> {
    if let Some(named) = class_of(claim) {
        return Ok(named == class);
    }
    let mut defaults = Vec::new();
    for candidate in input.caches.each(Side::Super, &STORAGE_CLASS, None) {
        let candidate = candidate?;
        if DEFAULT_ANNOTATIONS.iter().any(|key| candidate.annotation(key) == "true") {
            defaults.push(candidate);
        }
    }
    Ok(defaults.iter().any(|it| it.name() == class) || (defaults.is_empty() && class.is_empty()))
}

/// Whether `copy` has the selector that [`create`] adds.
pub(super) fn is_restricted(original: &Value, copy: &Value) -> bool {
    !original.has("spec.selector") && *copy.at("spec.selector") == public_volumes()
}

/// Whether a restricted `copy` has to be replaced, since it can now have a class. A selector is
/// immutable, and no provisioner serves a claim that has one.
pub(super) fn needs_new_copy(input: &Input<'_>, original: &Value, copy: &Value) -> Result<bool> {
    if !is_restricted(original, copy) || is_bound(copy) || is_bound(original) {
        return Ok(false);
    }
    let is_due = match class_of(original) {
        Some("") => may_bind_any_volume(input),
        Some(class) => may_name(input, &STORAGE_CLASS, class)?,
        None => may_bind_any_volume(input) || !asks_for(input, original, "")?,
    };
    if !is_due {
        return Ok(false);
    }
    // Only a copy that has never had a volume is sure to have no data.
    for volume in input.caches.each(Side::Super, &VOLUME, None) {
        if claim_key(&volume?.json) == input.copy_key() {
            return Ok(false);
        }
    }
    let live = input.get_live(Side::Super, &CLAIM, &input.copy_key())?;
    Ok(live.is_some_and(|live| !is_bound(&live)))
}

/// Gives `copy` the classes that `original` has gained, and reports those that it may not have.
pub(super) fn update(
    context: &mut RuleContext<'_>,
    original: &Value,
    copy: &mut Value,
) -> Result<()> {
    let input = context.input;
    let warnings = [
        update_class(input, original, copy)?,
        update_attributes(input, original, copy)?,
        report_no_class(input, original, copy)?,
    ];
    context.warnings.extend(warnings.into_iter().flatten());
    Ok(())
}

/// Shows the tenant the default class that its claim has got, if that is public.
pub(super) fn back_populate(input: &Input<'_>, copy: &Value, original: &mut Value) {
    if class_of(original).is_none()
        && is_public(input, &STORAGE_CLASS, copy.text(CLASS)).is_ok_and(|is_public| is_public)
    {
        original.copy_from(copy, CLASS);
    }
}

fn update_class(input: &Input<'_>, original: &Value, copy: &mut Value) -> Result<Option<Warning>> {
    let Some(wanted) = class_of(original).filter(|class| !class.is_empty()) else {
        return Ok(None);
    };
    let is_allowed = may_name(input, &STORAGE_CLASS, wanted)?;
    Ok(match class_of(copy) {
        Some(class) if class == wanted => {
            (!is_allowed && !names_its_volume(copy)).then(|| kept(&STORAGE_CLASS, class))
        }
        _ if !is_allowed => Some(refusal(&STORAGE_CLASS, wanted)),
        Some(class) => Some(unsupported(format!(
            "it had got the StorageClass {class:?} in the super cluster already, and keeps that; create the claim again to get {wanted}"
        ))),
        None => {
            copy.set(CLASS, wanted);
            None
        }
    })
}

fn update_attributes(
    input: &Input<'_>,
    original: &Value,
    copy: &mut Value,
) -> Result<Option<Warning>> {
    let wanted = original.text(ATTRIBUTES);
    if wanted.is_empty() {
        // Kubernetes lets a class be removed only to cancel a change that has not been applied.
        if original.has("status.modifyVolumeStatus")
            && !copy.has("status.currentVolumeAttributesClassName")
        {
            copy.copy_from(original, ATTRIBUTES);
        }
        return Ok(None);
    }
    let is_allowed = may_name(input, &ATTRIBUTES_CLASS, wanted)?;
    if copy.text(ATTRIBUTES) == wanted {
        return Ok((!is_allowed).then(|| kept(&ATTRIBUTES_CLASS, wanted)));
    }
    // Going back to the class that is in effect cancels a change, and grants nothing.
    if !is_allowed && copy.text("status.currentVolumeAttributesClassName") != wanted {
        return Ok(Some(refusal(&ATTRIBUTES_CLASS, wanted)));
    }
    copy.set(ATTRIBUTES, wanted);
    Ok(None)
}

/// Reports a copy without a class that could bind any volume, or is being kept from one.
fn report_no_class(input: &Input<'_>, original: &Value, copy: &Value) -> Result<Option<Warning>> {
    let has_class = |object: &Value| class_of(object).is_some_and(|class| !class.is_empty());
    if has_class(copy) || is_bound(copy) || may_bind_any_volume(input) {
        return Ok(None);
    }
    if !is_restricted(original, copy) {
        let what = "its choice of any volume without a StorageClass";
        return Ok(Some(violation(true, what, "--allow-volume-selection")));
    }
    for volume in input.caches.each(Side::Super, &VOLUME, None) {
        let volume = volume?;
        if !has_class(&volume)
            && !volume.has("spec.claimRef")
            && volume.label(keys::PUBLIC) != "true"
        {
            return Ok(Some(forbidden(
                "without a StorageClass it gets only a volume that is public or reserved for it; name a public class, since any other volume needs the syncer's --allow-volume-selection",
            )));
        }
    }
    Ok(None)
}

fn may_name(input: &Input<'_>, kind: Kind, name: &str) -> Result<bool> {
    Ok(name.is_empty()
        || allows(&input.config.policy.allow_storage_classes, name)
        || is_public(input, kind, name)?)
}

fn may_bind_any_volume(input: &Input<'_>) -> bool {
    let policy = &input.config.policy;
    policy.allow_volume_selection || allows(&policy.allow_storage_classes, "")
}

fn is_public(input: &Input<'_>, kind: Kind, name: &str) -> Result<bool> {
    let class = input.caches.get(Side::Super, kind, &ObjectKey::cluster_scoped(name))?;
    Ok(class.is_some_and(|class| class.label(keys::PUBLIC) == "true"))
}

fn is_bound(claim: &Value) -> bool {
    !claim.text("spec.volumeName").is_empty()
}

/// Whether `copy` was made for an existing volume, so that its class has provided nothing.
fn names_its_volume(copy: &Value) -> bool {
    is_bound(copy) && copy.annotation(BOUND_BY_CONTROLLER).is_empty()
}

fn public_volumes() -> Value {
    json!({"matchLabels": {keys::PUBLIC: "true"}})
}

fn refusal(kind: Kind, name: &str) -> Warning {
    forbidden(format!(
        "the {kind} {name} is not public in the super cluster; name one that is, since any other needs the syncer's {FLAG}"
    ))
}

fn kept(kind: Kind, name: &str) -> Warning {
    violation(true, &format!("the {kind} {name}, which is not public,"), FLAG)
}
