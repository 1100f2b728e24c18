//! The full name of a pod with a `subdomain`, which `hostname -f` reads from `/etc/hosts`.
//!
//! The kubelet would put the super Namespace in that name, and it writes its file anew for each
//! container. So the containers mount a corrected file, which an init container waits for or writes.
//!
//! The syncer writes that file into an annotation once the pod has its IPs. Such a file is read-only,
//! but an `emptyDir` would stop a plain `kubectl drain`.

use mc_core::Warning;
use serde_json::{Value, json};

use super::{CONTAINERS, PodContext, each_container};
use crate::conversion::{keys, unsupported};
use crate::json::{ANNOTATIONS, Json};
use crate::quantity::thousandths;

/// The hosts file of a container.
pub const PATH: &str = "/etc/hosts";

/// The name of the init container, and of its volume.
pub(super) const NAME: &str = "vc-hosts";

/// The syncer in its image.
const PROGRAM: &str = "/operator";

/// The most that the init container needs.
const SIZE: [(&str, &str); 2] = [("cpu", "50m"), ("memory", "32Mi")];

/// What the kubelet's hosts file begins with.
const WELL_KNOWN: &str = "\
127.0.0.1\tlocalhost
::1\tlocalhost ip6-localhost ip6-loopback
fe00::0\tip6-localnet
fe00::0\tip6-mcastprefix
fe00::1\tip6-allnodes
fe00::2\tip6-allrouters
";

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

/// Whether the syncer wrote `hosts` for a pod with these `ips`, which have commas between. A pod gets
/// other IPs when its node restarts.
pub fn is_for(hosts: &str, ips: &str) -> bool {
    hosts.starts_with(&heading(ips))
}

/// Whether `hosts`, a copy's annotation, is for other IPs than the copy's `status` has.
pub fn is_outdated(hosts: &str, status: &Value) -> bool {
    let ips = ips(status);
    !hosts.is_empty() && !ips.is_empty() && !is_for(hosts, &ips.join(","))
}

/// The hosts file for the IPs and the whole spec of `copy`.
pub fn file(copy: &Value) -> String {
    let waiter = copy.item("spec.initContainers", "name", NAME).unwrap_or(&Value::Null);
    let name = waiter["command"][2].as_str().unwrap_or_default();
    let (short, ips) = (name.split('.').next().unwrap_or_default(), ips(&copy["status"]));
    let own = ips.iter().map(|ip| format!("{ip}\t{name}\t{short}\n"));
    let aliases = copy.items("spec.hostAliases").iter().map(|alias| {
        let names = Vec::from_iter(alias.items("hostnames").iter().filter_map(Value::as_str));
        format!("{}\t{}\n", alias.text("ip"), names.join("\t"))
    });
    let entries = String::from_iter(own.chain(aliases));
    heading(&ips.join(",")) + WELL_KNOWN + &entries
}

fn heading(ips: &str) -> String {
    format!("# Written by vc-syncer for the IPs [{ips}].\n")
}

fn ips(status: &Value) -> Vec<&str> {
    status.items("podIPs").iter().map(|one| one.text("ip")).collect()
}

/// Whether `original` may edit the file, or has an `emptyDir` anyway.
fn takes_empty_dir(original: &Value) -> bool {
    let mut containers = CONTAINERS.iter().flat_map(|list| original.items(list));
    containers.any(|container| container.to_string().contains(PATH))
        || original.items("spec.volumes").iter().any(|volume| volume.has("emptyDir"))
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
    let mut init = json!({
        "name": NAME,
        "image": image,
        // vn-agent has brought the image to the node, and the pod has no credentials to pull it.
        "imagePullPolicy": "IfNotPresent",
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
    if takes_empty_dir(original) {
        append(copy, "spec.volumes", json!({"name": NAME, "emptyDir": {}}));
        init["command"] = json!([PROGRAM, "write-hosts", name, "/out/hosts"]);
    } else {
        let field = json!({"fieldPath": format!("metadata.annotations['{}']", keys::HOSTS)});
        let files = json!({"items": [{"path": "hosts", "fieldRef": field}]});
        append(copy, "spec.volumes", json!({"name": NAME, "downwardAPI": files}));
        copy.put(ANNOTATIONS, keys::HOSTS, heading(""));
        init["command"] = json!([PROGRAM, "await-hosts", name, "/out/hosts", "$(IPS)"]);
        init["env"] =
            json!([{"name": "IPS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}}]);
    }
    // With the resources of one of its containers, the pod keeps its QoS class and fits a LimitRange.
    for field in ["requests.cpu", "requests.memory", "limits.cpu", "limits.memory"] {
        init.copy_from(&original["spec"]["containers"][0], &format!("resources.{field}"));
    }
    copy.set_items("spec.initContainers", [&[init], copy.items("spec.initContainers")].concat());
    Ok(())
}

/// Cuts the init container of a new `copy` down to what it needs, and says whether it was larger. It
/// cannot be resized, so its node would reserve that much even after the pod is resized down.
pub fn shrink_init_container(copy: &mut Value) -> bool {
    let first = copy.items_mut("spec.initContainers").first_mut();
    let Some(init) = first.filter(|container| is_ours(container)) else { return false };
    let mut is_smaller = false;
    for amounts in ["resources.requests", "resources.limits"] {
        for (resource, most) in SIZE {
            if thousandths(init.at(amounts).text(resource)) > thousandths(most) {
                init.put(amounts, resource, most);
                is_smaller = true;
            }
        }
    }
    is_smaller
}

/// Whether `copy` has the init container, and so the full name.
pub fn is_mounted(copy: &Value) -> bool {
    copy.items("spec.initContainers").iter().any(is_ours)
}

fn is_ours(container: &Value) -> bool {
    container["name"] == NAME && container["command"][0] == PROGRAM
}

fn append(object: &mut Value, list: &str, item: Value) {
    object.set_items(list, [object.items(list), &[item]].concat());
}
