use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Cluster, Kind, kinds};

/// Stands in for the one thing that a cluster without nodes lacks: it gives the pods of one
/// namespace an address and a readiness. No container runs, and nothing dials the addresses.
pub struct Kubelet<'a> {
    cluster: &'a Cluster,
    namespace: &'a str,
    first_address: Ipv4Addr,
    /// By pod uid.
    addresses: HashMap<String, Ipv4Addr>,
}

impl<'a> Kubelet<'a> {
    /// The `nodeName` that pods must have.
    pub const NODE: &'static str = "node-1";

    /// A pod with this label is reported as not ready.
    pub const UNREADY_LABEL: &'static str = "unready";

    /// Registers the node. Pods get addresses from `first_address` on.
    pub async fn register(
        cluster: &'a Cluster,
        namespace: &'a str,
        first_address: Ipv4Addr,
    ) -> Result<Self> {
        cluster.apply(&Kind("v1", "Node").object(Self::NODE, json!({}))).await?;
        Ok(Self { cluster, namespace, first_address, addresses: HashMap::new() })
    }

    /// Reports on pods for as long as it is polled.
    pub async fn run(mut self) -> Result<()> {
        loop {
            for pod in self.cluster.list(kinds::POD, self.namespace, "").await? {
                // The pod may just have gone; if not, the next round tries again.
                let _ = self.report(&pod).await;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn report(&mut self, pod: &Value) -> Result<()> {
        let metadata = &pod["metadata"];
        let ready =
            if metadata["labels"][Self::UNREADY_LABEL].is_null() { "True" } else { "False" };
        if pod["spec"]["nodeName"] != Self::NODE
            || pod["status"]["conditions"][0]["status"] == ready
        {
            return Ok(());
        }
        let next =
            Ipv4Addr::from(self.first_address.to_bits() + u32::try_from(self.addresses.len())?);
        let address = self.addresses.entry(metadata["uid"].to_string()).or_insert(next).to_string();
        let status = json!({
            "phase": "Running",
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": ready}],
        });
        let key = format!("{}/{}", self.namespace, metadata["name"].as_str().unwrap_or_default());
        self.cluster.patch_status(kinds::POD, &key, status).await.map(drop)
    }
}
