//! Whether a kubeconfig leads where it should. Syncing with the wrong control plane would delete
//! its pods, or the copies of the right one's. Each is known by the uid of its `kube-system`.

use anyhow::{Context, Result, bail, ensure};
use mc_core::ObjectKey;
use serde_json::Value;

use super::Tenant;
use crate::json::Json;
use crate::syncer::Syncer;

const SYSTEM: &str = "kube-system";

/// For a tenant that is listed, and not yet live.
pub(super) async fn check(syncer: &Syncer, tenant: &Tenant) -> Result<()> {
    let (system, homes) = (ObjectKey::cluster_scoped(SYSTEM), &syncer.host.namespaces);
    let of = |tenant: &Tenant| Some(tenant.namespaces.get(&system).ok()??.target.uid.clone());
    let identity = of(tenant).context("it has no kube-system yet")?;
    let supers = homes.fetch_as::<Value>(&system).await?;
    ensure!(
        supers.is_none_or(|supers| supers.uid() != identity),
        "its kubeconfig leads to the super cluster itself; give it that of the tenant's control plane"
    );

    // Nothing is awaited from here on, so two keys cannot both be first.
    let twice = |key: &str| {
        format!(
            "its control plane is attached under the cluster key {key} already; correct its kubeconfig or status.clusterNamespace"
        )
    };
    if let Some(other) =
        syncer.tenants.all_live().iter().find(|other| of(other).as_ref() == Some(&identity))
    {
        bail!(twice(&other.key));
    }
    for home in homes.all()?.iter().filter(|home| home.namespace == SYSTEM && !home.is_terminating)
    {
        match (home.belongs_to(tenant), home.uid == identity) {
            (false, true) if *home.cluster != *tenant.key => bail!(twice(&home.cluster)),
            (true, false) => bail!(
                "its kubeconfig leads to another control plane than before; correct it, or delete the Namespace {} to have all copies replaced",
                home.target.key
            ),
            _ => {}
        }
    }
    Ok(())
}
