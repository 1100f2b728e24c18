//! Another member's ClusterInfo, from which the Antrea agent builds its tunnel.

use antrea_mc_api::exchange::{Payload, ResourceKind};
use mc_runtime::writer::Change;
use serde_json::json;

use super::Reconciliation;
use crate::export::cluster_info::patch_for;

impl Reconciliation<'_> {
    pub(super) async fn cluster(&self, name: &str) -> anyhow::Result<()> {
        let clusters = &self.member.imported.clusters;
        let is_own = self
            .leader
            .as_ref()
            .is_some_and(|leader| name == format!("{}-clusterinfo", leader.route.cluster));
        let Some(import) = self.import(ResourceKind::ClusterInfo).filter(|_| !is_own) else {
            return self.remove(clusters, |_| true).await;
        };
        let info = match &import.payload {
            Ok(Payload::ClusterInfo(info)) => info,
            other => {
                return self.skip(import, other.as_ref().err().map_or("", String::as_str)).await;
            }
        };
        let change = match clusters.get(&self.key)? {
            Some(live) if live.info == **info => return Ok(()),
            Some(live) => {
                Change::Patch(live.target.clone(), json!({"spec": patch_for(json!(info))}))
            }
            None => Change::Create(
                json!({"kind": "ClusterInfoImport", "metadata": {"namespace": self.member.namespace, "name": name}, "spec": info}),
            ),
        };
        if matches!(change, Change::Create(_)) {
            self.await_heartbeat().await;
        }
        self.write(clusters, change).await
    }
}
