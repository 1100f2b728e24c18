//! What becomes of a tenant's super Namespaces when its VirtualCluster goes, or returns with a new
//! uid. They are deleted only while our finalizer shows that the VirtualCluster is being deleted.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use mc_core::{ObjectKey, patch};
use mc_runtime::Holds;
use mc_runtime::cache::Cached;
use mc_runtime::queue::{Next, NotYet};
use mc_runtime::writer::Change;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tracing::{info, warn};

use super::handback;
use super::lease::HeldByAnother;
use crate::api::{self, Tenancy};
use crate::conversion::keys;
use crate::conversion::names::SYSTEM;
use crate::held::Object;
use crate::json::Json;
use crate::namespaces::{self, Home};
use crate::syncer::Syncer;

type Homes = Vec<Arc<Cached<Home>>>;

/// The Namespaces that are held for want of their VirtualCluster, by its key, each with the reason.
pub(crate) struct Abandoned {
    by_owner: Mutex<BTreeMap<ObjectKey, Vec<(ObjectKey, String)>>>,
    holds: Holds,
}

/// `key` is that of a VirtualCluster, which need not exist.
pub(super) async fn reconcile(syncer: Arc<Syncer>, key: ObjectKey) -> Result<Next> {
    let tenancy = syncer.tenants.tenancies.get(&key)?;
    let mut homes = syncer.host.namespaces.list(&namespaces::owned_by(&key))?;
    homes.retain(|home| !home.is_terminating && !cluster_key(home).is_empty());
    let (own, mut others): (Homes, Homes) = homes.into_iter().partition(|home| {
        tenancy.as_ref().is_some_and(|tenancy| tenancy.target.uid == home.owner_uid)
    });
    match &tenancy {
        // The finalizer is then that of another super cluster's syncer.
        Some(tenancy) if own.is_empty() && !syncer.options.selects(&tenancy.labels) => {
            others.clear()
        }
        Some(tenancy) if tenancy.is_terminating => finalize(&syncer, tenancy, &own).await?,
        Some(tenancy) if !syncer.options.selects(&tenancy.labels) => others.clear(),
        Some(tenancy) if !tenancy.finalizers.iter().any(|name| name == keys::FINALIZER) => {
            let finalizers = [&tenancy.finalizers[..], &[keys::FINALIZER.to_owned()]].concat();
            let patch = json!({"metadata": {"finalizers": finalizers}});
            let change = Change::Patch(tenancy.target.clone(), patch);
            // The change wakes this key again.
            syncer.writer.apply(&syncer.tenants.tenancies, change).await?;
            return Ok(Next::WhenWoken);
        }
        Some(tenancy) => {
            if own.is_empty() && restore_status(&syncer, tenancy, &others).await? {
                return Ok(Next::WhenWoken);
            }
            let is_its_own = |home: &mut Arc<_>| cluster_key(home) == tenancy.tenant.key;
            let restored = Vec::from_iter(others.extract_if(.., is_its_own));
            adopt(&syncer, tenancy, &restored).await?;
        }
        None => {}
    }
    others.retain(|home| !is_exempt(&syncer, home));
    syncer.tenants.abandoned.report(&syncer, key, &others).await;
    Ok(Next::WhenWoken)
}

async fn finalize(syncer: &Syncer, tenancy: &Cached<Tenancy>, homes: &Homes) -> Result<()> {
    let (tenants, writer) = (&syncer.tenants, &syncer.writer);
    let mut doomed = Vec::from_iter(homes.iter().filter(|home| !is_exempt(syncer, home)));
    if !doomed.is_empty() && is_deleted_on_purpose(syncer, tenancy).await? {
        // It would make the Namespaces anew.
        tenants.disconnect(&tenancy.tenant.key);
        // The control plane often goes first, and must not keep its pods running.
        match handback::release_tenant(syncer, tenancy).await {
            Ok(()) => {}
            // A clone's volumes are the original's disks, so its Namespaces are held.
            Err(error) if error.is::<HeldByAnother>() || tenancy.standing_by.is_some() => {
                info!(
                    tenant = tenancy.tenant.key,
                    "leaving its claims as they are, since another syncer has its Lease"
                );
                doomed.clear();
            }
            Err(error) => warn!(
                virtual_cluster = %tenancy.target.key,
                "if its control plane lives on, remove the finalizer {} from its claims: {error:#}",
                keys::FINALIZER
            ),
        }
        for home in doomed {
            let namespace = &home.target.key.name;
            info!(namespace, virtual_cluster = %home.owner, "deleting, with its VirtualCluster");
            writer.apply(&syncer.host.namespaces, Change::Delete(home.target.clone())).await?;
        }
    }
    if let Some(patch) = patch::without_finalizer(&tenancy.finalizers, keys::FINALIZER) {
        writer.apply(&tenants.tenancies, Change::Patch(tenancy.target.clone(), patch)).await?;
    }
    Ok(())
}

/// Deleting the CRD deletes every VirtualCluster, and the CRD outlasts the last of them.
async fn is_deleted_on_purpose(syncer: &Syncer, tenancy: &Cached<Tenancy>) -> Result<bool> {
    let tenants = &syncer.tenants;
    let live = tenants.tenancies.fetch(&tenancy.target.key).await?;
    // The cache may be from before a restore.
    if live.is_some_and(|live| !live.is_terminating) {
        return Err(NotYet("its VirtualCluster is back".to_owned()).into());
    }
    let crd = tenants.crd.fetch_as::<Value>(&ObjectKey::cluster_scoped(api::crd_name())).await?;
    Ok(crd.is_some_and(|crd| !crd.is_terminating()))
}

/// A restore drops the status, and with it the cluster key, which the Namespaces still have.
/// Returns whether it has written.
async fn restore_status(syncer: &Syncer, tenancy: &Cached<Tenancy>, homes: &Homes) -> Result<bool> {
    let systems = Vec::from_iter(homes.iter().filter(|home| home.namespace == SYSTEM));
    let ([system], false) = (&systems[..], tenancy.has_cluster_namespace) else { return Ok(false) };
    let mut status = json!({"clusterNamespace": system.cluster});
    status.set("phase", tenancy.phase.is_empty().then_some("Running"));
    info!(virtual_cluster = %tenancy.target.key, tenant = system.cluster, "restoring its status");
    let change = Change::PatchStatus(tenancy.target.clone(), status);
    syncer.writer.apply(&syncer.tenants.tenancies, change).await.map(|_| true)
}

/// Only a tenant that is live has shown that it is the control plane of these Namespaces.
async fn adopt(syncer: &Syncer, tenancy: &Cached<Tenancy>, homes: &Homes) -> Result<()> {
    let (uid, tenant) = (&tenancy.target.uid, syncer.tenants.live(&tenancy.tenant.key));
    if tenant.is_none_or(|tenant| tenant.virtual_cluster.uid != *uid) {
        return Ok(());
    }
    for home in homes {
        let namespace = &home.target.key.name;
        info!(namespace, virtual_cluster = %home.owner, "adopting, since its VirtualCluster is back");
        let patch = json!({"metadata": {"annotations": {keys::VC_UID: uid}}});
        let change = Change::Patch(home.target.clone(), patch);
        syncer.writer.apply(&syncer.host.namespaces, change).await?;
    }
    Ok(())
}

/// A control plane's own Namespace has the key as its name, and not as a stamp.
fn cluster_key(home: &Cached<Home>) -> &str {
    if home.is_root { &home.target.key.name } else { &home.cluster }
}

fn is_exempt(syncer: &Syncer, home: &Cached<Home>) -> bool {
    syncer.options.settings().spares(&Object::of(home))
}

impl Abandoned {
    pub(super) fn new() -> Self {
        Self { by_owner: Mutex::default(), holds: Holds::new("Namespace") }
    }

    pub(crate) fn all(&self) -> Vec<(ObjectKey, String)> {
        self.by_owner.lock().values().flatten().cloned().collect()
    }

    async fn report(&self, syncer: &Syncer, owner: ObjectKey, homes: &Homes) {
        let mut held = Vec::new();
        for home in homes {
            let key = &home.target.key;
            let why = format!(
                "its VirtualCluster {owner} is gone, and was not seen to be deleted while this syncer served it; restore that, or run `kubectl delete namespace {key}`"
            );
            if self.holds.set(key, true) && !syncer.writer.is_dry_run() {
                warn!(kind = "Namespace", object = %key, "not deleting: {why}");
            }
            syncer.writer.warn(&syncer.host.namespaces, &home.target, Holds::REASON, &why).await;
            held.push((key.clone(), why));
        }
        let mut by_owner = self.by_owner.lock();
        for (key, _) in by_owner.remove(&owner).unwrap_or_default() {
            self.holds.set(&key, homes.iter().any(|home| home.target.key == key));
        }
        if !held.is_empty() {
            by_owner.insert(owner, held);
        }
    }
}
