//! PersistentVolumeClaims. Each side has its own binder.

use anyhow::{Result, bail};
use mc_core::ObjectKey;
use serde_json::Value;

use super::{Downward, Scene};
use crate::conversion::{Gate, Refusal, keys};
use crate::held::Objects;
use crate::isolation::verdict;
use crate::json::Json;
use crate::key::Kind;

const FLAG: &str = "--allow-volume-selection";

pub(super) struct Rule;

impl Downward for Rule {
    /// A backup may bring back a predecessor that was terminating, which must not take the copy along.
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

    fn create(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        if let Some(namespace) = original.at("spec.dataSourceRef.namespace").as_str() {
            copy.set("spec.dataSourceRef.namespace", scene.conversion.super_namespace(namespace));
        }
        if let Some(field) = reaches_out(scene, copy)? {
            bail!(Refusal::forbidden(format!(
                "{field} could reach storage that is not this cluster's; it needs the syncer's {FLAG}"
            )));
        }
        Ok(())
    }

    fn update(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        scene.conversion.copy_meta_down(original, copy);
        copy.follow(original, "spec.resources.requests.storage");
        if copy.has("spec.selector") && !scene.policy.allow_volume_selection {
            scene.refusals.push(verdict(true, "spec.selector", FLAG));
        }
        Ok(())
    }

    fn reflect(&self, scene: &Scene<'_>, copy: &Value, original: &mut Value) {
        if copy.has("status.capacity") {
            original.follow(copy, "status.capacity");
        }
        if scene.conversion.has(Gate::SyncTenantPVCStatusPhase)
            && original.text("status.phase") == "Bound"
            && copy.has("status.phase")
        {
            original.follow(copy, "status.phase");
        }
    }
}

/// The field with which a new `copy` could get somebody else's data.
fn reaches_out(scene: &Scene<'_>, copy: &Value) -> Result<Option<&'static str>> {
    if scene.policy.allow_volume_selection {
        return Ok(None);
    }
    let volumes = scene.host.of(Kind::PersistentVolume);
    let volume = volumes.find(&ObjectKey::cluster_scoped(copy.text("spec.volumeName")))?;
    let claimant = volume.as_ref().map_or("", |volume| volume.text("spec.claimRef.namespace"));
    for (field, namespace) in [
        ("spec.selector", ""),
        ("spec.volumeName", claimant),
        ("spec.dataSourceRef.namespace", copy.text("spec.dataSourceRef.namespace")),
    ] {
        if copy.has(field) && scene.own_namespace(namespace)?.is_none() {
            return Ok(Some(field));
        }
    }
    Ok(None)
}
