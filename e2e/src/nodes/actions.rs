//! The steps that the scenarios share.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::NodeCluster;
use crate::{eventually, until_eq};

impl NodeCluster {
    /// Waits until a Deployment is rolled out and its old pods are gone. Returns its `count` pods.
    pub async fn await_pods(
        &self,
        namespace: &str,
        name: &str,
        count: usize,
    ) -> Result<Vec<Value>> {
        self.kubectl(&format!("-n {namespace} rollout status deployment/{name} --timeout=2m"))
            .await?;
        eventually(&format!("{count} pod(s) of {name}"), async || {
            let pods =
                self.get(&format!("-n {namespace} pods --selector=app={name}")).await?["items"]
                    .take();
            let pods: Vec<Value> = serde_json::from_value(pods)?;
            ensure!(pods.len() == count, "there are {}", pods.len());
            Ok(pods)
        })
        .await
    }

    /// The lines that the Deployment `client` has logged since its first answer.
    pub(crate) async fn answers(&self, namespace: &str, client: &str) -> Result<Vec<String>> {
        let log =
            self.kubectl(&format!("-n {namespace} logs deployment/{client} --tail=-1")).await?;
        Ok(log.lines().skip_while(|line| line.starts_with("FAILED")).map(str::to_owned).collect())
    }

    /// Waits until the Deployment `client` gets its answers from exactly `pods`. Returns how many
    /// requests it has made since its first answer, and fails if any of those has failed.
    pub async fn await_answers(&self, namespace: &str, pods: &[Value]) -> Result<usize> {
        const SAMPLE: usize = 40;
        let pods: BTreeSet<_> =
            pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str()).collect();
        let answers = async || self.answers(namespace, "client").await;
        let earlier = answers().await?.len();
        let answers = eventually("answers from every web server", async || {
            let answers = answers().await?;
            ensure!(answers.len() >= earlier + SAMPLE, "there are too few answers");
            let latest: BTreeSet<_> =
                answers.iter().rev().take(SAMPLE).map(String::as_str).collect();
            ensure!(latest == pods, "they come from {latest:?}, not from {pods:?}");
            Ok(answers)
        })
        .await?;
        let failed: Vec<_> = answers.iter().filter(|line| line.starts_with("FAILED")).collect();
        ensure!(
            failed.is_empty(),
            "{} request(s) failed, the first with {}",
            failed.len(),
            failed[0]
        );
        Ok(answers.len())
    }

    /// Deletes the pod that holds `lease`, and waits until another does.
    pub async fn delete_leader_pod(&self, namespace: &str, lease: &str) -> Result<()> {
        let leader = async || {
            let lease = self.get(&format!("-n {namespace} lease {lease}")).await?;
            let pod = lease["spec"]["holderIdentity"].as_str().and_then(|id| id.split_once('_'));
            Ok::<_, anyhow::Error>(pod.context("nobody leads")?.0.to_owned())
        };
        // After an upgrade the lease may be between two pods.
        let old = eventually("a leader", async || {
            let old = leader().await?;
            self.kubectl(&format!("-n {namespace} delete pod {old}")).await.map(|_| old)
        })
        .await?;
        until_eq("another leader", true, async || Ok(leader().await? != old)).await
    }

    /// Uninstalls the one release in `namespace`, none of whose pods may have restarted.
    pub async fn uninstall(&self, namespace: &str, release: &str) -> Result<()> {
        let pods = self.get(&format!("-n {namespace} pods")).await?;
        for pod in pods["items"].as_array().into_iter().flatten() {
            let restarts = &pod["status"]["containerStatuses"][0]["restartCount"];
            ensure!(*restarts == 0, "{} has restarted", pod["metadata"]["name"]);
        }
        self.helm(["uninstall", release, "--namespace", namespace, "--wait"]).await?;
        let pods = async || self.kubectl(&format!("-n {namespace} get pods --output=name")).await;
        until_eq("its pods to go", "", pods).await
    }
}
