//! Whether a kubeconfig leads where it should. Syncing with the wrong control plane would delete
//! its pods, or the copies of the right one's.

use anyhow::{Context, Result, bail};
use mc_core::{ObjectKey, Warning};
use serde_json::Value;

use super::Tenants;
use crate::cluster::Tenant;
use crate::conversion::keys;
use crate::conversion::names::SYSTEM;
use crate::json::Json;

/// The identity of the super cluster. While that is unreachable the last known one is used, so that
/// virtual nodes keep their leases.
pub(super) async fn of_super(tenants: &Tenants) -> Result<String> {
    let system = ObjectKey::cluster_scoped(SYSTEM);
    let read = tenants.super_cluster.namespaces.fetch_as::<Value>(&system).await;
    let mut known = tenants.super_identity.lock();
    match read {
        Ok(Some(system)) => Ok(known.insert(system.uid().to_owned()).clone()),
        Ok(None) => bail!("the super cluster has no kube-system yet"),
        Err(error) => known.clone().ok_or(error).context("cannot identify the super cluster"),
    }
}

/// Checks that the control plane `identity` may be synced as `tenant`, which is not live yet. It
/// awaits nothing unless it fails, so two cluster keys cannot both pass for one control plane.
pub(super) async fn check(tenants: &Tenants, tenant: &Tenant, identity: &str) -> Result<()> {
    let twice = |key: &str| {
        format!(
            "its control plane, or a clone of it, is attached under the cluster key {key} already; correct its kubeconfig or status.clusterNamespace"
        )
    };
    let is_the_same = |other: &Tenant| other.identity.known() == Some(identity);
    if let Some(other) = tenants.all_live().iter().find(|other| is_the_same(other)) {
        let message = format!(
            "the VirtualCluster {} leads to its control plane too, or to a clone of it, and is not synced",
            tenant.config.virtual_cluster.key
        );
        let twin = Warning { reason: "DuplicateTenant", message };
        tenants.warn(&other.config.virtual_cluster, &twin).await;
        bail!(twice(&other.key));
    }
    let namespaces = tenants.super_cluster.namespaces.all()?;
    for found in
        namespaces.iter().filter(|found| found.namespace == SYSTEM && !found.is_terminating)
    {
        match (found.belongs_to(&tenant.config), found.uid == identity) {
            (false, true) if *found.cluster != *tenant.key => bail!(twice(&found.cluster)),
            (true, false) => bail!(
                "its kubeconfig leads to another control plane than before, so nothing is synced or deleted; restore the earlier one, correct the kubeconfig, or accept this one with `kubectl annotate --overwrite namespace {} {}={identity}`",
                found.target.key,
                keys::UID
            ),
            _ => {}
        }
    }
    Ok(())
}
