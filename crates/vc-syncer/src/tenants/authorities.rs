//! Publishes each tenant's CAs for vn-agent, which is not trusted with kubeconfigs.

use std::collections::BTreeMap;
use std::sync::Arc;

use mc_core::{ObjectKey, patch};
use mc_runtime::cache::{Meta, Projection};
use mc_runtime::queue::Next;
use mc_runtime::writer::Change;
use serde::Deserialize;
use serde_json::json;

use super::lifecycle::holder;
use crate::conversion::Refusal;
use crate::syncer::Syncer;

/// Its name ends in the version of its format.
pub(crate) const CONFIG_MAP: &str = "vn-agent-tenants-v1";

/// All tenants share the ConfigMap's megabyte.
const LARGEST: usize = 16_384;

/// PEM, by cluster key.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Authorities {
    pub data: BTreeMap<String, String>,
}

impl Projection for Authorities {
    type Body = Self;

    fn project(_: Meta, body: Self) -> anyhow::Result<Self> {
        Ok(body)
    }
}

/// Syncers that split the tenants share the ConfigMap, and each leaves the others' entries alone.
pub(super) async fn publish(syncer: Arc<Syncer>, key: ObjectKey) -> anyhow::Result<Next> {
    let tenants = &syncer.tenants;
    let live = tenants.published.get(&key)?;
    let held = live.as_ref().map(|live| live.data.clone()).unwrap_or_default();
    let mut wanted = BTreeMap::new();
    for (cluster, pem) in &held {
        if holder(&syncer, cluster)?.is_some_and(|tenancy| !tenancy.is_stopped()) {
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
                .warn(
                    &syncer,
                    &tenant.virtual_cluster,
                    &Refusal { reason: "BadKubeconfig", message },
                )
                .await;
        }
    }
    let Some(data) = patch::difference(&json!(held), &json!(wanted)) else {
        return Ok(Next::WhenWoken);
    };
    let change = match live {
        Some(live) => Change::Patch(live.target.clone(), json!({"data": data})),
        None => Change::Create(
            json!({"metadata": {"namespace": key.namespace, "name": key.name}, "data": data}),
        ),
    };
    syncer.writer.apply(&tenants.published, change).await?;
    Ok(Next::WhenWoken)
}
