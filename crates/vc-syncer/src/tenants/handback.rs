//! Removes our finalizers, webhook and Lease from a tenant, for `handback` and when its
//! VirtualCluster goes.

use anyhow::{Result, ensure};
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Cached, IndexKey, Meta, Projection};
use mc_runtime::remote::Credentials;
use mc_runtime::writer::Change;
use serde::de::IgnoredAny;
use tracing::{error, info};

use super::lease::Lease;
use super::webhook::Registration;
use super::{Tenants, addons, collector, conditions, identity, lifecycle};
use crate::api::{ClusterKey, VirtualClusterInfo};
use crate::cluster::NamespaceKey;
use crate::cluster::identity::Identity;
use crate::conversion::keys;
use crate::conversion::names::SYSTEM;
use crate::kinds::claim::CLAIM;
use crate::plan::Side;

#[derive(Clone, PartialEq)]
struct Finalizers(Vec<String>);

impl Projection for Finalizers {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn project(meta: Meta, _: IgnoredAny) -> Result<Self> {
        Ok(Self(meta.finalizers))
    }
}

/// The `handback` command. A tenant that cannot be reached does not hold up the others.
pub(crate) async fn hand_back(runtime: &mut Runtime, tenants: &Tenants) -> Result<()> {
    runtime.sync().await?;
    let (virtual_clusters, mut failed) = (&tenants.virtual_clusters, Vec::new());
    for key in virtual_clusters.keys().iter().filter_map(IndexKey::as_name) {
        let virtual_cluster = virtual_clusters.named(key)?;
        let Some(virtual_cluster) = virtual_cluster
            .filter(|virtual_cluster| tenants.options.selects(&virtual_cluster.labels))
        else {
            continue;
        };
        let mut latest = (*virtual_cluster).clone();
        if let Some(change) = conditions::removal(&latest) {
            latest = tenants.writer.apply(virtual_clusters, change).await?.unwrap_or(latest);
        }
        if let Some(change) = collector::finalizer(&latest, false) {
            tenants.writer.apply(virtual_clusters, change).await?;
        }
        if let Err(error) = release_tenant(tenants, &virtual_cluster).await {
            error!(virtual_cluster = %key, "{error:#}");
            failed.push(key.to_string());
        }
    }
    ensure!(
        failed.is_empty(),
        "the claims of {} may still have our finalizer; run this again once that is mended",
        failed.join(", ")
    );
    if !tenants.writer.is_dry_run() {
        info!("handed back: no finalizer of ours is left");
    }
    Ok(())
}

/// Removes our finalizers from a tenant's objects, and deletes our webhook, metrics API and Lease there.
/// Fails if
/// the control plane is not the one that `virtual_cluster` was synced with, or another syncer
/// serves it.
pub(super) async fn release_tenant(
    tenants: &Tenants,
    virtual_cluster: &Cached<VirtualClusterInfo>,
) -> Result<()> {
    let key = &virtual_cluster.tenant.key;
    let system = tenants.super_cluster.namespaces.get(&NamespaceKey::in_tenant(key, SYSTEM))?;
    let Some(system) = system.filter(|system| system.owner == virtual_cluster.target.key) else {
        return Ok(());
    };
    let reader = ClusterKey(key.clone());
    let kubeconfig = lifecycle::kubeconfig(tenants, &reader, virtual_cluster).await?;
    let policy = tenants.policies.of(&virtual_cluster.target.key);
    let credentials = Credentials::read(&kubeconfig, policy.trust_kubeconfigs).await?;
    let remote = tenants.connector.connect_to(key, &credentials)?;
    ensure!(
        Identity::of(&remote).confirm().await? == system.uid,
        "its kubeconfig leads to another control plane than the one that was synced"
    );
    let lease = Lease::of(&remote);
    lease.hold(tenants, virtual_cluster, &identity::of_super(tenants).await?, || {}).await?;
    for &kind in [&CLAIM].iter().chain(tenants.options.custom_kinds()) {
        let objects: Cache<Finalizers> = remote.reader(kind.watch(Side::Tenant));
        if !objects.is_served().await? {
            continue;
        }
        for object in objects.fetch_in("").await? {
            if let Some(change) =
                Change::finalizer(&object.target, &object.0, keys::FINALIZER, false)
            {
                tenants.writer.apply(&objects, change).await?;
            }
        }
    }
    addons::unregister_metrics(tenants, &remote, key).await?;
    Registration::of(&remote).set(tenants, None).await?;
    lease.delete(tenants).await
}
