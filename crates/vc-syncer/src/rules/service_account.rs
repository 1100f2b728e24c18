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
        let allowed = &scene.policy.allow_service_account_annotations;
        for key in allowed.iter().filter(|key| !scene.conversion.is_opaque(key)) {
            copy.put(ANNOTATIONS, key, original.at(ANNOTATIONS)[key].clone());
        }
        for (key, value) in own_annotations(scene, original) {
            if allows(allowed, key) {
                copy.put(ANNOTATIONS, key, value.clone());
            } else if !HARMLESS.iter().any(|prefix| key.starts_with(prefix)) {
                let keeps = copy.at(ANNOTATIONS)[key] == *value;
                scene.refusals.push(verdict(
                    keeps,
                    &format!("the annotation {key}"),
                    "--allow-service-account-annotations",
                ));
            }
        }
        scene.conversion.mark_controlled(copy);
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
