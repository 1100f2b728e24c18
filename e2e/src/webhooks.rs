use anyhow::Result;
use serde_json::json;

use crate::{Cluster, Kind, eventually, kinds};

impl Cluster {
    /// Has the API server call a loopback `port` for the webhooks of `configurations`, and never
    /// the made-up address of their `service`.
    pub async fn redirect_webhooks(
        &self,
        service: &str,
        configurations: &[(Kind<'_>, &str)],
        port: u16,
    ) -> Result<()> {
        let spec = json!({"type": "ExternalName", "externalName": "localhost", "selector": null});
        self.patch(kinds::SERVICE, service, json!({"spec": spec})).await?;
        for &(kind, name) in configurations {
            eventually("the port to be set", async || {
                let mut live = self.get(kind, name).await?;
                for webhook in live["webhooks"].as_array_mut().into_iter().flatten() {
                    webhook["clientConfig"]["service"]["port"] = port.into();
                }
                self.patch(kind, name, live).await
            })
            .await?;
        }
        Ok(())
    }
}
