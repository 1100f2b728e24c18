//! The full name of a pod with a `subdomain`, which `hostname -f` reads from `/etc/hosts`.
//!
//! The kubelet would put the super Namespace in that name, and it writes its file anew for each
//! container. So an init container writes a corrected file, which the others mount.

use mc_core::Warning;
use serde_json::{Value, json};

use super::{PodContext, each_container};
use crate::conversion::unsupported;
use crate::json::Json;

/// The hosts file of a container.
pub const PATH: &str = "/etc/hosts";

/// The name of the init container, and of its volume.
pub(super) const NAME: &str = "vc-hosts";

/// Whether `original` has a full name. A pod on the host network has its node's.
pub fn has_full_name(original: &Value) -> bool {
    original.has("spec.subdomain") && original.at("spec.hostNetwork") != true
}

/// The kubelet's hosts file, with the pod's full `name` put before its short one.
pub fn with_full_name(hosts: &str, name: &str) -> String {
    let short = name.split('.').next().unwrap_or_default();
    let correct = |line: &str| match line.split_once('\t') {
        Some((ip, names)) if names == short => format!("{ip}\t{name}\t{short}\n"),
        _ => format!("{line}\n"),
    };
    hosts.lines().map(correct).collect()
}

pub(super) fn add_full_name(
    pod_context: &PodContext,
    original: &Value,
    copy: &mut Value,
) -> Result<(), Warning> {
    let conversion = pod_context.conversion;
    copy.clear("spec", &["subdomain"]);
    if !has_full_name(original) {
        return Ok(());
    }
    let Some(image) = &conversion.settings.hosts_image else { return Ok(()) };
    if original.at("spec.setHostnameAsFQDN") == true {
        return Err(unsupported(
            "setHostnameAsFQDN would give the pod a name of the super cluster; use `hostname -f`",
        ));
    }
    let short = original.at("spec.hostname").as_str().unwrap_or(original.name());
    let short = short[..short.floor_char_boundary(63)].trim_end_matches(['-', '.']);
    let domain = Some(&*conversion.tenant.cluster_domain).filter(|domain| !domain.is_empty());
    let (subdomain, namespace) = (original.text("spec.subdomain"), original.namespace());
    let name = format!("{short}.{subdomain}.{namespace}.svc.{}", domain.unwrap_or("cluster.local"));

    each_container(copy, |container| {
        if container.item("volumeMounts", "mountPath", PATH).is_none() {
            append(
                container,
                "volumeMounts",
                json!({"name": NAME, "mountPath": PATH, "subPath": "hosts"}),
            );
        }
    });
    append(copy, "spec.volumes", json!({"name": NAME, "emptyDir": {}}));
    let mut writer = json!({
        "name": NAME,
        "image": image,
        // vn-agent has brought the image to the node, and the pod has no credentials to pull it.
        "imagePullPolicy": "IfNotPresent",
        "command": ["/operator", "write-hosts", name, "/out/hosts"],
        "volumeMounts": [{"name": NAME, "mountPath": "/out"}],
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": 65532,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    // With the resources of one of its containers, the pod keeps its size and its QoS class.
    for field in ["requests.cpu", "requests.memory", "limits.cpu", "limits.memory"] {
        writer.copy_from(&original["spec"]["containers"][0], &format!("resources.{field}"));
    }
    copy.set_items("spec.initContainers", [&[writer], copy.items("spec.initContainers")].concat());
    Ok(())
}

fn append(object: &mut Value, list: &str, item: Value) {
    object.set_items(list, [object.items(list), &[item]].concat());
}
