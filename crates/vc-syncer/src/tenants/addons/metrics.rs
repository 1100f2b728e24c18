//! Registers this process as a tenant's metrics API. Each new leader does so anew.

use anyhow::{Context, Result, ensure};
use mc_core::ObjectKey;
use mc_runtime::remote::Remote;

use super::{apply, fetch, reader, remove};
use crate::conversion::names::SYSTEM;
use crate::json::Json;
use crate::kinds::service::SERVICE;
use crate::plan::{Lookup, Side};
use crate::sharing::metrics::{self, API_SERVICE, READER};
use crate::tenants::Tenants;
use crate::tenants::connection::Connection;
use crate::tenants::metrics_api::FrontProxy;

pub(super) async fn register(tenants: &Tenants, tenant: &Connection) -> Result<()> {
    if !tenant.config.sharing.metrics {
        let is_registered =
            tenants.caches(tenant).has(Side::Tenant, &SERVICE, &metrics::service_key(&tenant.key));
        return if is_registered {
            unregister(tenants, &tenant.remote, &tenant.key).await
        } else {
            Ok(())
        };
    }
    // The objects are about this process, so a dry run does not show them as changes.
    if tenants.writer.is_dry_run() {
        return Ok(());
    }
    let api = tenants
        .metrics_api
        .as_ref()
        .context("metrics need the syncer's pod to have an IPv4 address in POD_IP")?;
    let key = ObjectKey::new(SYSTEM, "extension-apiserver-authentication");
    let config_map = fetch(&reader(&tenant.remote, "ConfigMap")?, &key).await?;
    let front_proxy = config_map.and_then(|it| FrontProxy::read(&it));
    *tenant.addons.front_proxy.lock() = Some(front_proxy.context(
        "metrics need its API server to have --requestheader-client-ca-file and --proxy-client-cert-file",
    )?);

    let mut last = None;
    for manifest in metrics::manifests(&tenant.key, api.address, &api.ca_bundle) {
        last = apply(tenants, &tenant.remote, manifest, &[]).await?;
    }
    let available = last.as_ref().and_then(|it| it.item("status.conditions", "type", "Available"));
    ensure!(
        available.is_some_and(|it| it["status"] == "True"),
        "its API server has not reached the syncer for metrics: {}",
        available.map_or("it has yet to try", |it| it.text("message"))
    );
    let has_source = api.source.is_served().await.is_ok_and(|is_served| is_served);
    ensure!(has_source, "the super cluster has no metrics-server that answers");
    Ok(())
}

/// An APIService that nobody answers would keep the tenant's namespaces from being deleted. The
/// Service goes last, since it shows that there is something to remove.
pub(in crate::tenants) async fn unregister(
    tenants: &Tenants,
    remote: &Remote,
    cluster_key: &str,
) -> Result<()> {
    remove(tenants, remote, "APIService", &ObjectKey::cluster_scoped(API_SERVICE)).await?;
    remove(tenants, remote, "ClusterRole", &ObjectKey::cluster_scoped(READER)).await?;
    remove(tenants, remote, "Service", &metrics::service_key(cluster_key)).await
}
