//! What a container is told of its cluster and of itself.

use std::collections::BTreeMap;

use mc_core::Warning;
use serde_json::{Value, json};

use super::{PodContext, each_container, each_source};
use crate::conversion::keys;
use crate::conversion::service::cluster_ip;
use crate::json::Json;

/// The fields of a pod that differ in its copy, and the annotations that have the original's.
const FIELDS: [(&str, &str); 2] =
    [("metadata.namespace", keys::NAMESPACE), ("metadata.uid", keys::UID)];

/// Points the name `kubernetes`, and its variables, at the tenant's API server. The kubelet adds the
/// variables for the other Services, from their copies.
pub(super) fn add_api_server(
    pod_context: &PodContext,
    original: &Value,
    copy: &mut Value,
) -> Result<(), Warning> {
    let PodContext { conversion, control_plane, from_sources, .. } = pod_context;
    let domain = Some(&conversion.tenant.cluster_domain).filter(|domain| !domain.is_empty());
    let mut names =
        ["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(str::to_owned).to_vec();
    names.extend(domain.map(|domain| format!("kubernetes.default.svc.{domain}")));
    let alias = cluster_ip(control_plane).map(|ip| json!({"ip": ip, "hostnames": names}));
    copy.set_items(
        "spec.hostAliases",
        original.items("spec.hostAliases").iter().cloned().chain(alias),
    );

    let mut variables = BTreeMap::new();
    describe("kubernetes", control_plane, &mut variables);
    // The API server's certificate has this name, and not the IP of its Service's copy.
    variables.insert("KUBERNETES_SERVICE_HOST".to_owned(), "kubernetes".to_owned());
    variables.entry("KUBERNETES_SERVICE_PORT".to_owned()).or_insert("443".to_owned());

    // Our variables come first, since `$(NAME)` expands only those defined before it.
    each_container(copy, |container| {
        let unset = variables.iter().filter(|(name, _)| {
            container.item("env", "name", name).is_none()
                && !from_sources.contains(&(container.text("name").to_owned(), (*name).clone()))
        });
        let ours = unset.map(|(name, value)| json!({"name": name, "value": value}));
        let all = Vec::from_iter(ours.chain(container.items("env").iter().cloned()));
        container.set("env", all);
    });
    Ok(())
}

/// Makes the downward API give the original's namespace and uid.
pub(super) fn resolve_fields(
    _: &PodContext,
    original: &Value,
    copy: &mut Value,
) -> Result<(), Warning> {
    let differing = |path: &str| FIELDS.into_iter().find(|(field, _)| *field == path);
    each_container(copy, |container| {
        for variable in container.items_mut("env") {
            if let Some((field, _)) = differing(variable.text("valueFrom.fieldRef.fieldPath")) {
                *variable = json!({"name": variable["name"], "value": original.at(field)});
            }
        }
    });
    each_source(copy, |source| {
        for item in source.items_mut("downwardAPI.items") {
            if let Some((_, annotation)) = differing(item.text("fieldRef.fieldPath")) {
                item.set("fieldRef.fieldPath", format!("metadata.annotations['{annotation}']"));
            }
        }
    });
    Ok(())
}

/// The variables that a kubelet would make for `service`.
fn describe(name: &str, service: &Value, variables: &mut BTreeMap<String, String>) {
    let Some(ip) = cluster_ip(service) else { return };
    let shout = |name: &str| name.to_uppercase().replace('-', "_");
    let (prefix, host) =
        (shout(name), if ip.contains(':') { format!("[{ip}]") } else { ip.to_owned() });
    let mut set = |suffix: &str, value: &str| {
        variables.insert(format!("{prefix}_{suffix}"), value.to_owned())
    };
    set("SERVICE_HOST", ip);
    for (position, port) in service.items("spec.ports").iter().enumerate() {
        let (number, protocol) =
            (port["port"].to_string(), port["protocol"].as_str().unwrap_or("TCP"));
        let scheme = protocol.to_lowercase();
        let (url, stem) =
            (format!("{scheme}://{host}:{number}"), format!("PORT_{number}_{protocol}"));
        if position == 0 {
            set("SERVICE_PORT", &number);
            set("PORT", &url);
        }
        if let Some(name) = port["name"].as_str() {
            set(&format!("SERVICE_PORT_{}", shout(name)), &number);
        }
        for (suffix, value) in [("", &*url), ("_PROTO", &scheme), ("_PORT", &number), ("_ADDR", ip)]
        {
            set(&format!("{stem}{suffix}"), value);
        }
    }
}
