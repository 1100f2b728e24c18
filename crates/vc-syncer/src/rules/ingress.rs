use anyhow::{Result, bail};
use serde_json::Value;

use super::{Downward, Scene};
use crate::conversion::Refusal;
use crate::held::Object;
use crate::isolation::hosts;
use crate::json::Json;
use crate::key::Kind;

pub(super) struct Rule;

impl Downward for Rule {
    fn create(&self, scene: &mut Scene<'_>, original: &Value, _: &mut Value) -> Result<()> {
        claim_hosts(scene, original, &Value::Null)
    }

    fn update(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        claim_hosts(scene, original, copy)?;
        scene.conversion.copy_meta_down(original, copy);
        let class = copy.at("spec.ingressClassName").clone();
        copy.follow(original, "spec");
        // The super cluster has filled in its default class.
        if !original.has("spec.ingressClassName") {
            copy.set("spec.ingressClassName", class);
        }
        Ok(())
    }

    fn reflect(&self, scene: &Scene<'_>, copy: &Value, original: &mut Value) {
        scene.conversion.copy_meta_up(copy, original);
        original.follow(copy, "status");
    }
}

/// Refuses hosts that the copy does not have yet, and somebody else's Ingress does.
fn claim_hosts(scene: &Scene<'_>, original: &Value, copy: &Value) -> Result<()> {
    let new = &hosts::of(original) - &hosts::of(copy);
    if new.is_empty() || scene.policy.allow_shared_ingress_hosts {
        return Ok(());
    }
    for other in scene.host.of(Kind::Ingress).all()? {
        if scene.own_namespace(&other.target.key.namespace)?.is_some() {
            continue;
        }
        let theirs = hosts::of(&Object::of(&other));
        if let Some(host) =
            new.iter().find(|host| theirs.iter().any(|their| hosts::overlap(host, their)))
        {
            let what = if host.is_empty() {
                "a rule without a host".to_owned()
            } else {
                format!("the host {host}")
            };
            bail!(Refusal::forbidden(format!(
                "{what} overlaps an Ingress of somebody else's in the super cluster; choose another host"
            )));
        }
    }
    Ok(())
}
