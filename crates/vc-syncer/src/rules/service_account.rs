//! The super cluster admits no pod whose ServiceAccount it lacks. Only the name matters there.

use anyhow::Result;
use serde_json::Value;

use super::{Downward, Scene};
use crate::isolation::{allows, verdict};
use crate::json::{ANNOTATIONS, Json};

/// Tools put these on everything. They are left out without a word.
const HARMLESS: [&str; 2] = ["meta.helm.sh/", "helm.sh/"];

pub(super) struct Rule;

impl Downward for Rule {
    fn create(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        copy.clear("", &["secrets"]);
        for (key, _) in own_annotations(scene, original) {
            copy.put(ANNOTATIONS, key, Value::Null);
        }
        self.update(scene, original, copy)
    }

    fn update(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        let (allowed, held) = (&scene.policy.allow_service_account_annotations, copy.clone());
        scene.conversion.copy_meta_down(original, copy);
        for (key, value) in own_annotations(scene, original) {
            if allows(allowed, key) {
                continue;
            }
            let kept = &held.at(ANNOTATIONS)[key];
            copy.put(ANNOTATIONS, key, kept.clone());
            if !HARMLESS.iter().any(|prefix| key.starts_with(prefix)) {
                scene.refusals.push(verdict(
                    kept == value,
                    &format!("the annotation {key}"),
                    "--allow-service-account-annotations",
                ));
            }
        }
        Ok(())
    }

    fn adopt(&self, _: &Scene<'_>, occupant: &mut Value) -> bool {
        self.expects_occupant(occupant)
    }

    fn expects_occupant(&self, original: &Value) -> bool {
        original.name() == "default"
    }
}

fn own_annotations<'a>(scene: &Scene<'_>, original: &'a Value) -> Vec<(&'a String, &'a Value)> {
    let conversion = scene.conversion;
    original
        .entries(ANNOTATIONS)
        .filter(|(key, _)| !conversion.is_opaque(key) && !conversion.is_transparent(key))
        .collect()
}
