//! PersistentVolumes, which a tenant is shown once one is bound to the copy of its claim.

use anyhow::Result;
use mc_core::ObjectKey;
use serde_json::Value;

use super::{Scene, Upward};
use crate::conversion::{keys, upward};
use crate::held::Objects;
use crate::json::{ANNOTATIONS, Json};
use crate::key::Kind;

pub(super) struct Rule;

impl Upward for Rule {
    fn show(&self, scene: &Scene<'_>, source: &Value) -> Result<Option<Value>> {
        let bound = source.at("spec.claimRef");
        let Some(namespace) = scene.own_namespace(bound.text("namespace"))? else {
            return Ok(None);
        };
        let key = ObjectKey::new(bound.text("namespace"), bound.text("name"));
        let copy = scene
            .host
            .of(Kind::PersistentVolumeClaim)
            .find(&key)?
            .filter(|copy| copy.uid() == bound.text("uid"));
        let claim = scene
            .tenant
            .of(Kind::PersistentVolumeClaim)
            .find(&ObjectKey::new(namespace, key.name))?;
        let claim = claim
            .filter(|claim| copy.is_some_and(|copy| copy.annotation(keys::UID) == claim.uid()));
        Ok(claim.map(|claim| upward::virtual_volume(source, &claim)))
    }

    fn is_ours(&self, object: &Value) -> bool {
        !object.annotation(keys::UID).is_empty()
    }

    fn update(&self, wanted: &Value, view: &mut Value) {
        let held = view.at("spec.claimRef").clone();
        view.follow(wanted, "spec");
        // The tenant's binder adds to the reference, and only a new claim is a reason to replace it.
        if held["uid"] == *wanted.at("spec.claimRef.uid") {
            view.set("spec.claimRef", held);
        }
        view.put(ANNOTATIONS, keys::UID, wanted.annotation(keys::UID));
    }

    /// A retained volume outlasts its claim, and is still the tenant's.
    fn is_still_wanted(&self, scene: &Scene<'_>, source: Option<&Value>) -> Result<bool> {
        Ok(scene
            .own_namespace(source.map_or("", |source| source.text("spec.claimRef.namespace")))?
            .is_some())
    }
}
