//! Whether a kubeconfig leads where it should. Syncing with the wrong control plane would delete
//! its pods, or the copies of the right one's. Each is known by the uid of its `kube-system`.

use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use mc_core::ObjectKey;
use mc_runtime::cache::Cache;
use mc_runtime::remote::Remote;
use serde_json::Value;

use super::Tenant;
use crate::conversion::names::SYSTEM;
use crate::conversion::{Refusal, keys};
use crate::held::Held;
use crate::json::Json;
use crate::key::Kind;
use crate::syncer::Syncer;

/// The control plane that first answered on a connection.
pub(crate) struct Identity {
    namespaces: Cache<Held>,
    uid: OnceLock<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("another control plane than before answers at its address")]
pub(super) struct Replaced;

impl Identity {
    pub(super) fn of(remote: &Remote) -> Self {
        Self { namespaces: remote.reader(Kind::Namespace.in_tenant()), uid: OnceLock::new() }
    }

    /// Asks the API server who it is, and fails if the answer has changed.
    pub(crate) async fn confirm(&self) -> Result<&str> {
        let system = self.namespaces.fetch_as::<Value>(&ObjectKey::cluster_scoped(SYSTEM)).await?;
        let system = system.context("it has no kube-system yet")?;
        let known = self.uid.get_or_init(|| system.uid().to_owned());
        ensure!(known == system.uid(), Replaced);
        Ok(known)
    }
}

/// The identity of the super cluster. While that is away the last one stands, so that virtual nodes
/// keep their leases.
pub(super) async fn of_super(syncer: &Syncer) -> Result<String> {
    let system = ObjectKey::cluster_scoped(SYSTEM);
    let read = syncer.host.namespaces.fetch_as::<Value>(&system).await;
    let mut known = syncer.tenants.super_identity.lock();
    match read {
        Ok(Some(system)) => Ok(known.insert(system.uid().to_owned()).clone()),
        Ok(None) => bail!("the super cluster has no kube-system yet"),
        Err(error) => known.clone().ok_or(error).context("cannot identify the super cluster"),
    }
}

/// Whether the control plane `identity` may be synced as `tenant`, which is not live yet. It awaits
/// nothing unless it fails, so two keys cannot both be first.
pub(super) async fn check(syncer: &Syncer, tenant: &Tenant, identity: &str) -> Result<()> {
    let twice = |key: &str| {
        format!(
            "its control plane, or a clone of it, is attached under the cluster key {key} already; correct its kubeconfig or status.clusterNamespace"
        )
    };
    let is_the_same = |other: &Tenant| other.identity.uid.get().is_some_and(|uid| uid == identity);
    if let Some(other) = syncer.tenants.all_live().iter().find(|other| is_the_same(other)) {
        let message = format!(
            "the VirtualCluster {} leads to its control plane too, or to a clone of it, and is not synced",
            tenant.virtual_cluster.key
        );
        let twin = Refusal { reason: "DuplicateTenant", message };
        syncer.tenants.warn(syncer, &other.virtual_cluster, &twin).await;
        bail!(twice(&other.key));
    }
    let homes = syncer.host.namespaces.all()?;
    for home in homes.iter().filter(|home| home.namespace == SYSTEM && !home.is_terminating) {
        match (home.belongs_to(tenant), home.uid == identity) {
            (false, true) if *home.cluster != *tenant.key => bail!(twice(&home.cluster)),
            (true, false) => bail!(
                "its kubeconfig leads to another control plane than before, so nothing is synced or deleted; restore the earlier one, correct the kubeconfig, or accept this one with `kubectl annotate --overwrite namespace {} {}={identity}`",
                home.target.key,
                keys::UID
            ),
            _ => {}
        }
    }
    Ok(())
}
