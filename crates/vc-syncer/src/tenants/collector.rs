//! What becomes of a tenant's super Namespaces when its VirtualCluster goes, or returns with a new
//! uid. They are deleted only while our finalizer shows that the VirtualCluster is being deleted.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use mc_core::{ObjectKey, Warning};
use mc_runtime::Holds;
use mc_runtime::cache::Cached;
use mc_runtime::queue::{Action, Pending};
use mc_runtime::writer::Change;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tracing::{info, warn};

use super::lease::HeldByAnother;
use super::{Tenants, handback};
use crate::api::{self, VirtualClusterInfo, phase};
use crate::cluster::SuperNamespace;
use crate::conversion::keys;
use crate::conversion::names::SYSTEM;
use crate::json::Json;
use crate::object::Object;

type Namespaces = Vec<Arc<Cached<SuperNamespace>>>;

/// The Namespaces that are held because their VirtualCluster is gone, by its key, with the reasons.
pub(crate) struct Abandoned {
    by_owner: Mutex<BTreeMap<ObjectKey, Vec<(ObjectKey, String)>>>,
    holds: Holds,
}

/// Reconciles the Namespaces of the VirtualCluster `key`, which need not exist.
pub(super) async fn reconcile(tenants: Arc<Tenants>, key: ObjectKey) -> Result<Action> {
    let virtual_cluster = tenants.virtual_clusters.named(&key)?;
    let mut namespaces = tenants.super_cluster.namespaces_of(&key)?;
    // A create whose reply was lost may have made a control plane's Namespace that is not cached yet.
    if let Some(ending) = virtual_cluster.as_ref().filter(|it| it.is_terminating && it.is_hosted())
        && !namespaces.iter().any(|found| found.is_root)
    {
        let name = ObjectKey::cluster_scoped(&ending.tenant.key);
        let live = tenants.super_cluster.namespaces.fetch(&name).await?;
        namespaces.extend(live.filter(|found| found.owner == key).map(Arc::new));
    }
    namespaces.retain(|found| !found.is_terminating && !cluster_key(found).is_empty());
    let (own, mut others): (Namespaces, Namespaces) = namespaces.into_iter().partition(|found| {
        virtual_cluster
            .as_ref()
            .is_some_and(|virtual_cluster| virtual_cluster.target.uid == found.owner_uid)
    });
    match &virtual_cluster {
        // It is not ours and has no Namespaces here, so any finalizer is another syncer's.
        Some(virtual_cluster)
            if own.is_empty() && !tenants.options.selects(&virtual_cluster.labels) =>
        {
            others.clear()
        }
        Some(virtual_cluster) if virtual_cluster.is_terminating => {
            finalize(&tenants, virtual_cluster, &own).await?
        }
        Some(virtual_cluster) if !tenants.options.selects(&virtual_cluster.labels) => {
            others.clear()
        }
        Some(virtual_cluster) if let Some(change) = finalizer(virtual_cluster, true) => {
            // The change enqueues this key again.
            tenants.writer.apply(&tenants.virtual_clusters, change).await?;
            return Ok(Action::AwaitChange);
        }
        Some(virtual_cluster) => {
            if own.is_empty() && restore_status(&tenants, virtual_cluster, &others).await? {
                return Ok(Action::AwaitChange);
            }
            let is_its_own = |found: &mut Arc<_>| cluster_key(found) == virtual_cluster.tenant.key;
            let restored = Vec::from_iter(others.extract_if(.., is_its_own));
            adopt(&tenants, virtual_cluster, &restored).await?;
        }
        None => {}
    }
    others.retain(|found| !is_exempt(&tenants, found));
    tenants.abandoned.report(&tenants, key, &others).await;
    Ok(Action::AwaitChange)
}

async fn finalize(
    tenants: &Tenants,
    virtual_cluster: &Cached<VirtualClusterInfo>,
    namespaces: &Namespaces,
) -> Result<()> {
    let writer = &tenants.writer;
    let mut doomed = Vec::from_iter(namespaces.iter().filter(|found| !is_exempt(tenants, found)));
    if !doomed.is_empty() && is_deleted_on_purpose(tenants, virtual_cluster).await? {
        // A connected tenant would recreate the Namespaces.
        tenants.disconnect(&virtual_cluster.tenant.key);
        // The control plane is often deleted first. That must not leave its pods running.
        match handback::release_tenant(tenants, virtual_cluster).await {
            Ok(()) => {}
            // This super cluster may be a clone that shares the original's disks, so hold the
            // Namespaces.
            Err(error) if error.is::<HeldByAnother>() || virtual_cluster.standing_by.is_some() => {
                info!(
                    tenant = virtual_cluster.tenant.key,
                    "leaving its claims as they are, since another syncer has its Lease"
                );
                doomed.clear();
            }
            // Its claims end with its control plane.
            Err(_) if virtual_cluster.is_hosted() => {}
            Err(error) => warn!(
                virtual_cluster = %virtual_cluster.target.key,
                "if its control plane lives on, remove the finalizer {} from its claims: {error:#}",
                keys::FINALIZER
            ),
        }
        for found in doomed {
            let namespace = &found.target.key.name;
            info!(namespace, virtual_cluster = %found.owner, "deleting, with its VirtualCluster");
            writer
                .apply(&tenants.super_cluster.namespaces, Change::Delete(found.target.clone()))
                .await?;
        }
    }
    if let Some(change) = finalizer(virtual_cluster, false) {
        writer.apply(&tenants.virtual_clusters, change).await?;
    }
    Ok(())
}

pub(super) fn finalizer(
    virtual_cluster: &Cached<VirtualClusterInfo>,
    is_wanted: bool,
) -> Option<Change> {
    Change::finalizer(
        &virtual_cluster.target,
        &virtual_cluster.finalizers,
        keys::FINALIZER,
        is_wanted,
    )
}

/// Whether the VirtualCluster is being deleted for its own sake, and not because its CRD is. The
/// CRD outlasts the last VirtualCluster, so it can still be read.
async fn is_deleted_on_purpose(
    tenants: &Tenants,
    virtual_cluster: &Cached<VirtualClusterInfo>,
) -> Result<bool> {
    let live = tenants.virtual_clusters.fetch(&virtual_cluster.target.key).await?;
    // The cache may be from before a restore.
    if live.is_some_and(|live| !live.is_terminating) {
        return Err(Pending("its VirtualCluster is back".to_owned()).into());
    }
    let crd = tenants.crd.fetch_as::<Value>(&ObjectKey::cluster_scoped(api::crd_name())).await?;
    Ok(crd.is_some_and(|crd| !crd.is_terminating()))
}

/// A restore drops the status, and with it the cluster key, which the Namespaces still have.
/// Returns whether it has written.
async fn restore_status(
    tenants: &Tenants,
    virtual_cluster: &Cached<VirtualClusterInfo>,
    namespaces: &Namespaces,
) -> Result<bool> {
    let systems = Vec::from_iter(namespaces.iter().filter(|found| found.namespace == SYSTEM));
    let ([system], false) = (&systems[..], virtual_cluster.has_cluster_namespace) else {
        return Ok(false);
    };
    let mut status = json!({"clusterNamespace": system.cluster});
    let is_unknown = virtual_cluster.phase.is_empty() && !virtual_cluster.is_hosted();
    status.set("phase", is_unknown.then_some(phase::RUNNING));
    info!(virtual_cluster = %virtual_cluster.target.key, tenant = system.cluster, "restoring its status");
    let change = Change::PatchStatus(virtual_cluster.target.clone(), status);
    tenants.writer.apply(&tenants.virtual_clusters, change).await.map(|_| true)
}

/// Points restored Namespaces at the VirtualCluster's new uid, given proof that it has their control
/// plane: the tenant is live, or the control plane's own Namespace was restored along with them.
async fn adopt(
    tenants: &Tenants,
    virtual_cluster: &Cached<VirtualClusterInfo>,
    namespaces: &Namespaces,
) -> Result<()> {
    let (uid, tenant) = (&virtual_cluster.target.uid, tenants.live(&virtual_cluster.tenant.key));
    let is_live = tenant.is_some_and(|tenant| tenant.config.virtual_cluster.uid == *uid);
    let root =
        namespaces.iter().find(|found| virtual_cluster.is_hosted() && has_control_plane(found));
    let mut proven = Vec::from_iter(
        namespaces
            .iter()
            .filter(|found| is_live || root.is_some_and(|root| root.owner_uid == found.owner_uid)),
    );
    // The proof must last until the others have been written.
    proven.sort_by_key(|found| found.is_root);
    for found in proven {
        let namespace = &found.target.key.name;
        info!(namespace, virtual_cluster = %found.owner, "adopting, since its VirtualCluster is back");
        let patch = json!({"metadata": {"annotations": {keys::VC_UID: uid}}});
        let change = Change::Patch(found.target.clone(), patch);
        tenants.writer.apply(&tenants.super_cluster.namespaces, change).await?;
    }
    Ok(())
}

/// A control plane's own Namespace has the cluster key as its name, and not in an annotation.
fn cluster_key(found: &Cached<SuperNamespace>) -> &str {
    if found.is_root { &found.target.key.name } else { &found.cluster }
}

fn has_control_plane(found: &Cached<SuperNamespace>) -> bool {
    !Object::of(found).label(keys::CONTROL_PLANE).is_empty()
}

fn is_exempt(tenants: &Tenants, found: &Cached<SuperNamespace>) -> bool {
    !has_control_plane(found) && tenants.options.settings().forbids_deleting(&Object::of(found))
}

impl Abandoned {
    pub(super) fn new() -> Self {
        Self { by_owner: Mutex::default(), holds: Holds::new("Namespace") }
    }

    pub(crate) fn all(&self) -> Vec<(ObjectKey, String)> {
        self.by_owner.lock().values().flatten().cloned().collect()
    }

    async fn report(&self, tenants: &Tenants, owner: ObjectKey, namespaces: &Namespaces) {
        let mut held = Vec::new();
        for found in namespaces {
            let key = &found.target.key;
            let why = format!(
                "its VirtualCluster {owner} is gone, and was not seen to be deleted while this syncer served it; restore that, or run `kubectl delete namespace {key}`"
            );
            if self.holds.set(key, true) && !tenants.writer.is_dry_run() {
                warn!(kind = "Namespace", object = %key, "not deleting: {why}");
            }
            tenants
                .writer
                .raise_event(
                    &tenants.super_cluster.namespaces,
                    &found.target,
                    &Warning::new(Holds::REASON, &why),
                )
                .await;
            held.push((key.clone(), why));
        }
        let mut by_owner = self.by_owner.lock();
        for (key, _) in by_owner.remove(&owner).unwrap_or_default() {
            self.holds.set(&key, namespaces.iter().any(|found| found.target.key == key));
        }
        if !held.is_empty() {
            by_owner.insert(owner, held);
        }
    }
}
