//! Publishes each tenant's CAs for vn-agent, which is not trusted with kubeconfigs.

use std::collections::BTreeMap;
use std::sync::Arc;

use mc_core::{ObjectKey, Warning, patch};
use mc_runtime::queue::Action;
use mc_runtime::writer::Change;
use serde_json::json;

use super::Tenants;
use super::lifecycle::holder;

/// The most bytes of CAs for one tenant, since all tenants share the ConfigMap's megabyte.
const LARGEST: usize = 16_384;

/// Syncers that split the tenants share the ConfigMap, and each leaves the others' entries alone.
pub(super) async fn publish(tenants: Arc<Tenants>, key: ObjectKey) -> anyhow::Result<Action> {
    let live = tenants.published.get(&key)?;
    let current = live.as_ref().map(|live| live.data.clone()).unwrap_or_default();
    let mut wanted = BTreeMap::new();
    for (cluster, pem) in &current {
        if holder(&tenants, cluster)?.is_some_and(|virtual_cluster| !virtual_cluster.is_stopped()) {
            wanted.insert(cluster.clone(), pem.clone());
        }
    }
    for tenant in tenants.all_live() {
        if tenant.authorities.len() <= LARGEST {
            wanted.insert(tenant.key.to_string(), tenant.authorities.clone());
        } else {
            wanted.remove(&*tenant.key);
            let message = format!(
                "vn-agent will refuse it, since its kubeconfig has over {LARGEST} bytes of CAs; keep only its own"
            );
            tenants
                .warn(&tenant.config.virtual_cluster, &Warning { reason: "BadKubeconfig", message })
                .await;
        }
    }
    let Some(data) = patch::difference(&json!(current), &json!(wanted)) else {
        return Ok(Action::AwaitChange);
    };
    let change = match live {
        Some(live) => Change::Patch(live.target.clone(), json!({"data": data})),
        None => Change::Create(
            json!({"metadata": {"namespace": key.namespace, "name": key.name}, "data": data}),
        ),
    };
    tenants.writer.apply(&tenants.published, change).await?;
    Ok(Action::AwaitChange)
}
