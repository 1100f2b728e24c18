//! Removes our finalizers and the Lease in a tenant, for `handback` and when its VirtualCluster goes.

use anyhow::{Result, ensure};
use mc_core::{ObjectKey, patch};
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Cached, Meta, Projection};
use mc_runtime::remote::Credentials;
use mc_runtime::writer::Change;
use serde::de::IgnoredAny;
use tracing::{error, info};

use super::identity::{self, Identity};
use super::lease::Lease;
use super::lifecycle;
use crate::api::Tenancy;
use crate::conversion::keys;
use crate::conversion::names::SYSTEM;
use crate::key::Kind;
use crate::syncer::Syncer;

#[derive(Clone, PartialEq)]
struct Finalizers(Vec<String>);

impl Projection for Finalizers {
    type Body = IgnoredAny;

    fn project(meta: Meta, _: IgnoredAny) -> Result<Self> {
        Ok(Self(meta.finalizers))
    }
}

/// The `handback` command. A tenant that cannot be reached does not hold up the others.
pub(crate) async fn hand_back(runtime: &mut Runtime, syncer: &Syncer) -> Result<()> {
    runtime.sync().await?;
    let (tenancies, mut failed) = (&syncer.tenants.tenancies, Vec::new());
    for key in tenancies.keys().iter().filter(|key| !key.namespace.is_empty()) {
        let tenancy = tenancies.get(key)?;
        let Some(tenancy) = tenancy.filter(|tenancy| syncer.options.selects(&tenancy.labels))
        else {
            continue;
        };
        if let Some(patch) = patch::without_finalizer(&tenancy.finalizers, keys::FINALIZER) {
            syncer.writer.apply(tenancies, Change::Patch(tenancy.target.clone(), patch)).await?;
        }
        if let Err(error) = release_tenant(syncer, &tenancy).await {
            error!(virtual_cluster = %key, "{error:#}");
            failed.push(key.to_string());
        }
    }
    ensure!(
        failed.is_empty(),
        "the claims of {} may still have our finalizer; run this again once that is mended",
        failed.join(", ")
    );
    if !syncer.writer.is_dry_run() {
        info!("handed back: no finalizer of ours is left");
    }
    Ok(())
}

/// It fails for any control plane but the one that `tenancy` has been synced with, and while another
/// syncer serves that.
pub(super) async fn release_tenant(syncer: &Syncer, tenancy: &Cached<Tenancy>) -> Result<()> {
    let key = &tenancy.tenant.key;
    let system = syncer.host.namespaces.get(&ObjectKey::new(key, SYSTEM))?;
    let Some(system) = system.filter(|system| system.owner == tenancy.target.key) else {
        return Ok(());
    };
    let reader = ObjectKey::cluster_scoped(key);
    let kubeconfig = lifecycle::kubeconfig(&syncer.tenants, &reader, tenancy).await?;
    let credentials = Credentials::read(&kubeconfig, syncer.policy.trust_kubeconfigs).await?;
    let remote = syncer.tenants.connector.connect_to(key, &credentials)?;
    ensure!(
        Identity::of(&remote).confirm().await? == system.uid,
        "its kubeconfig leads to another control plane than the one that was synced"
    );
    let lease = Lease::of(&remote);
    lease.hold(syncer, tenancy, &identity::of_super(syncer).await?, || {}).await?;
    let claims: Cache<Finalizers> = remote.reader(Kind::PersistentVolumeClaim.in_tenant());
    for claim in claims.fetch_in("").await? {
        if let Some(patch) = patch::without_finalizer(&claim.0, keys::FINALIZER) {
            syncer.writer.apply(&claims, Change::Patch(claim.target, patch)).await?;
        }
    }
    lease.delete(syncer).await
}
