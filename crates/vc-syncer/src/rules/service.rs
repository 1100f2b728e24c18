use anyhow::Result;
use serde_json::Value;

use super::{Downward, Scene};
use crate::conversion::{Gate, keys, service};
use crate::isolation::verdict;
use crate::json::Json;

const FLAG: &str = "--allow-external-ips";

pub(super) struct Rule;

impl Downward for Rule {
    /// The type that it has between two IPs is not for the copy.
    fn wants(&self, _: &Scene<'_>, original: &Value) -> Result<bool> {
        Ok(original.annotation(keys::MIRRORING).is_empty())
    }

    /// The copy holds addresses, so it is replaced only for what an update cannot change.
    fn survives_new_uid(&self, original: &Value, copy: &Value) -> bool {
        let is_headless = |service: &Value| service.text("spec.clusterIP") == "None";
        let is_alike = |field: &&str| original.at(field) == copy.at(field);
        is_headless(original) == is_headless(copy)
            && ["spec.ipFamilyPolicy", "spec.loadBalancerClass"].iter().all(is_alike)
    }

    fn create(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        service::prepare(copy);
        // Under the gate, that is our own doing.
        copy.retain("spec.externalIPs", |ip| ip != original.annotation(keys::SUPER_IP));
        keep_from_capturing(scene, &Value::Null, copy);
        Ok(())
    }

    fn update(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        let held = copy.clone();
        scene.conversion.copy_meta_down(original, copy);
        service::update(original, copy);
        if scene.conversion.has(Gate::VServiceExternalIP) {
            copy.follow(&held, "spec.externalIPs");
        }
        keep_from_capturing(scene, &held, copy);
        Ok(())
    }

    fn reflect(&self, scene: &Scene<'_>, copy: &Value, original: &mut Value) {
        scene.conversion.copy_meta_up(copy, original);
        service::reflect(scene.conversion, copy, original);
    }
}

/// With an external IP, a Service takes all traffic of the cluster's pods to that address.
fn keep_from_capturing(scene: &mut Scene<'_>, held: &Value, copy: &mut Value) {
    if !scene.policy.allow_external_ips {
        drop_external_ips(scene, held, copy);
    }
    if copy.text("spec.type") == "ClusterIP" && !copy.has("spec.externalIPs") {
        copy.clear("spec", &["externalTrafficPolicy"]);
    }
}

fn drop_external_ips(scene: &mut Scene<'_>, held: &Value, copy: &mut Value) {
    copy.retain("spec.externalIPs", |ip| {
        let keeps = held.items("spec.externalIPs").contains(ip);
        scene.refusals.push(verdict(keeps, &format!("the external IP {ip}"), FLAG));
        keeps
    });
    if let Some(ip) = copy.at("spec.loadBalancerIP").as_str() {
        scene.refusals.push(verdict(
            ip == held.text("spec.loadBalancerIP"),
            &format!("the loadBalancerIP {ip}"),
            FLAG,
        ));
        copy.follow(held, "spec.loadBalancerIP");
    }
}
