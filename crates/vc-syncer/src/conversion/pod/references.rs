//! Rewrites a pod's references to objects whose copies have another name.

use std::collections::BTreeSet;

use mc_core::Warning;
use serde_json::{Value, json};

use super::{CONTAINERS, PodContext, each_container, each_source};
use crate::conversion::names::super_config_map;
use crate::json::Json;

/// Where a volume, a variable and an `envFrom` name a Secret. A projection calls it `name`.
const SECRETS: [&str; 4] =
    ["secret.secretName", "secret.name", "valueFrom.secretKeyRef.name", "secretRef.name"];
const CONFIG_MAPS: [&str; 3] =
    ["configMap.name", "valueFrom.configMapKeyRef.name", "configMapRef.name"];

/// The Secrets that a pod mounts or takes variables from.
pub fn secrets_named(original: &Value) -> BTreeSet<String> {
    named(original, &SECRETS)
}

/// The ConfigMaps that a pod mounts or takes variables from.
pub fn config_maps_named(original: &Value) -> BTreeSet<String> {
    named(original, &CONFIG_MAPS)
}

fn named(original: &Value, paths: &[&str]) -> BTreeSet<String> {
    let volumes = original.items("spec.volumes").iter();
    let sources =
        volumes.flat_map(|volume| volume.items("projected.sources").iter().chain([volume]));
    let containers = CONTAINERS.iter().flat_map(|list| original.items(list));
    let variables = containers.flat_map(|it| it.items("env").iter().chain(it.items("envFrom")));
    let names = sources
        .chain(variables)
        .flat_map(|it| paths.iter().filter_map(|path| it.at(path).as_str()));
    names.map(str::to_owned).collect()
}

pub(super) fn rename(
    pod_context: &PodContext,
    original: &Value,
    copy: &mut Value,
) -> Result<(), Warning> {
    let legacy = &pod_context.legacy_secrets;
    each_name(copy, &CONFIG_MAPS, |name| Some(super_config_map(name).to_owned()));
    each_name(copy, &SECRETS, |name| legacy.get(name).cloned());

    // Old clusters named the volume after the Secret.
    let renamed = |name: &str| {
        let volume = original.item("spec.volumes", "name", name)?;
        legacy.get(name).filter(|_| volume.text("secret.secretName") == name).cloned()
    };
    let rename = |named: &mut Value| {
        if let Some(name) = renamed(named.text("name")) {
            named.set("name", name);
        }
    };
    each_container(copy, |container| {
        container.items_mut("volumeMounts").iter_mut().for_each(rename)
    });
    for volume in copy.items_mut("spec.volumes") {
        // The tenant's controller creates this claim. The claim's copy would block the one that the
        // super cluster's controller creates, so the pod mounts the copy by name.
        if volume.has("ephemeral") {
            let claim = format!("{}-{}", original.name(), volume.text("name"));
            *volume =
                json!({"name": volume["name"], "persistentVolumeClaim": {"claimName": claim}});
        }
        rename(volume);
    }
    Ok(())
}

fn each_name(pod: &mut Value, paths: &[&str], mut rename: impl FnMut(&str) -> Option<String>) {
    let mut visit = |holder: &mut Value| {
        for path in paths {
            if let Some(name) = holder.at(path).as_str().and_then(&mut rename) {
                holder.set(path, name);
            }
        }
    };
    each_source(pod, &mut visit);
    each_container(pod, |container| {
        container.items_mut("env").iter_mut().for_each(&mut visit);
        container.items_mut("envFrom").iter_mut().for_each(&mut visit);
    });
}
