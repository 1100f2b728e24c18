use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Downward, Scene};
use crate::conversion::Refusal;
use crate::conversion::names::TENANT_ROOT_CA;
use crate::json::Json;

pub(super) struct Rule;

impl Downward for Rule {
    fn wants(&self, _: &Scene<'_>, original: &Value) -> Result<bool> {
        ensure!(
            original.name() != TENANT_ROOT_CA,
            Refusal::forbidden("this name is reserved for the copy of kube-root-ca.crt")
        );
        Ok(true)
    }

    fn update(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        scene.conversion.copy_meta_down(original, copy);
        ["data", "binaryData", "immutable"].iter().for_each(|field| copy.follow(original, field));
        Ok(())
    }
}
