//! The kubeconfig of a tenant's administrator.
//!
//! For a port-forward it has no key, but names this program as its credential plugin. That starts the
//! forwarding when a client needs it, so the file works with no second terminal.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::{Flags, output};
use serde_json::{Value, json};

use super::forward;
use super::tenant::{Tenant, progress};
use crate::api::{Expose, VirtualClusterInfo};
use crate::control_plane::{self, API_PORT};
use crate::conversion::names::API_SERVER;
use crate::json::Json;
use crate::kinds::node::NODE;
use crate::kinds::pod::POD;
use crate::kinds::service::SERVICE;

const PLUGIN_API: &str = "client.authentication.k8s.io/v1";

const NO_ADDRESS: &str = "The Service apiserver-svc has no external address yet.";

pub(super) async fn print(tenant: &Tenant<'_>, flags: &Flags) -> Result<()> {
    kubeconfig(tenant, flags).await.map(|text| output::print(&text))
}

/// Why the tenant cannot be reached as its spec says, if it cannot.
pub(super) async fn pending(
    tenant: &Tenant<'_>,
    found: &VirtualClusterInfo,
) -> Result<Option<String>> {
    let is_missing =
        expose(found) != Expose::PortForward && address(tenant, found).await?.is_none();
    Ok(is_missing.then(|| NO_ADDRESS.to_owned()))
}

pub(super) async fn kubeconfig(tenant: &Tenant<'_>, flags: &Flags) -> Result<String> {
    let found = tenant.get_hosted().await?;
    let pki = tenant.pki(&found.tenant.key).await?;
    let (address, user) = if expose(&found) == Expose::PortForward {
        let port = forward::free_port()?;
        (format!("127.0.0.1:{port}"), plugin(tenant, flags, port)?)
    } else {
        (address(tenant, &found).await?.context(NO_ADDRESS)?, pki.user("admin"))
    };
    let config =
        control_plane::kubeconfig(&found.tenant.key, &format!("https://{address}"), &pki, &user);
    Ok(format!("{config:#}\n"))
}

pub(super) async fn print_credential(tenant: &Tenant<'_>, flags: &Flags, port: u16) -> Result<()> {
    let found = tenant.get_hosted().await?;
    if tenant.fetch(&POD, &ObjectKey::new(&found.tenant.key, control_plane::POD)).await?.is_none() {
        bail!("the control plane of {} does not run: {}", tenant.key, progress(&found));
    }
    let pki = tenant.pki(&found.tenant.key).await?;
    forward::ensure_running(port, &arguments("forward", tenant, flags, port)?).await?;
    let status = json!({
        "clientCertificateData": pki.get("admin.crt"),
        "clientKeyData": pki.get("admin.key"),
        // A client that has been idle asks again before it finds the forwarding ended.
        "expirationTimestamp": Timestamp::now().checked_add(forward::IDLE_TIME / 2)?.to_string(),
    });
    output::print(&format!(
        "{}\n",
        json!({"apiVersion": PLUGIN_API, "kind": "ExecCredential", "status": status})
    ));
    Ok(())
}

fn expose(found: &VirtualClusterInfo) -> Expose {
    found.hosted.as_ref().and_then(|it| it.spec.expose).unwrap_or_default()
}

fn plugin(tenant: &Tenant<'_>, flags: &Flags, port: u16) -> Result<Value> {
    Ok(json!({"exec": {
        "apiVersion": PLUGIN_API,
        "command": std::env::current_exe()?.to_string_lossy(),
        "args": arguments("credential", tenant, flags, port)?,
        // The user's own value will name the tenant.
        "env": [{"name": "KUBECONFIG", "value": flags.cluster_for_child()?.0}],
        "interactiveMode": "Never",
        "installHint": "Run `vc-syncer tenant kubeconfig` on this machine for a new kubeconfig.",
    }}))
}

fn arguments(command: &str, tenant: &Tenant<'_>, flags: &Flags, port: u16) -> Result<Vec<String>> {
    let ObjectKey { namespace, name } = &tenant.key;
    let context = flags.cluster_for_child()?.1.map(|it| format!("--context={it}"));
    let words = ["tenant", command, name, &port.to_string(), &format!("--namespace={namespace}")];
    Ok(words.map(str::to_owned).into_iter().chain(context).collect())
}

/// The host and port of the load balancer, or of the node port on the control plane's node.
async fn address(tenant: &Tenant<'_>, found: &VirtualClusterInfo) -> Result<Option<String>> {
    let get = async |kind, key: ObjectKey| {
        anyhow::Ok(tenant.fetch(kind, &key).await?.map(|it| it.json).unwrap_or_default())
    };
    let service = get(&SERVICE, ObjectKey::new(&found.tenant.key, API_SERVER)).await?;
    if expose(found) == Expose::LoadBalancer {
        let mut hosts = service
            .items("status.loadBalancer.ingress")
            .iter()
            .flat_map(|it| [&it["hostname"], &it["ip"]]);
        return Ok(hosts.find_map(Value::as_str).map(|host| join(host, API_PORT.into())));
    }
    let pod = get(&POD, ObjectKey::new(&found.tenant.key, control_plane::POD)).await?;
    let (Some(node), Some(port)) =
        (pod["spec"]["nodeName"].as_str(), service["spec"]["ports"][0]["nodePort"].as_u64())
    else {
        return Ok(None);
    };
    let node = get(&NODE, ObjectKey::cluster_scoped(node)).await?;
    let host = ["ExternalIP", "InternalIP"]
        .iter()
        .find_map(|kind| node.item("status.addresses", "type", kind));
    Ok(host.map(|host| join(host.text("address"), port)))
}

fn join(host: &str, port: u64) -> String {
    match host.parse() {
        Ok(IpAddr::V6(_)) => format!("[{host}]:{port}"),
        _ => format!("{host}:{port}"),
    }
}
