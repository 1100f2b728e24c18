//! A chart, installed for real. With no node to run its pod, a [`Launcher`] runs the binary
//! as that pod would be run: with its arguments and its service account's token.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kube::api::PostParams;
use serde_json::{Value, json};

use crate::programs::{Program, find};
use crate::{Bed, Cluster, Launcher, Output, documents, kinds, run};

/// The folder of `operator`'s chart.
pub fn chart(operator: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("charts").join(operator)
}

/// The CRDs of `operator`'s chart.
pub fn crds_of(operator: &str) -> Result<Vec<Value>> {
    let files = std::fs::read_dir(chart(operator).join("files/crds"))?;
    files.map(|file| Ok(documents(&file?.path())?.remove(0))).collect()
}

/// Runs `helm template` on `operator`'s chart. `args` begin with the release's name.
pub async fn helm_template(bed: &Bed, operator: &str, args: &[&str]) -> Result<Output> {
    run(bed.command(&find(Program::Helm)?).arg("template").args(args).arg(chart(operator))).await
}

/// What to install.
#[derive(Clone, Copy, Debug)]
pub struct Release<'a> {
    /// The name of the binary, the chart and the release.
    pub operator: &'a str,
    /// The namespace, which is created if need be.
    pub namespace: &'a str,
    /// More arguments for Helm, such as `--set=replicas=2`.
    pub helm_args: &'a [&'a str],
}

impl Release<'_> {
    /// Runs `helm install`.
    pub async fn install(&self, cluster: &Cluster) -> Result<Launcher> {
        self.install_as(cluster, self.operator).await
    }

    /// Runs `helm install` with `release` as the release's name.
    pub async fn install_as(&self, cluster: &Cluster, release: &str) -> Result<Launcher> {
        let Self { operator, namespace, helm_args } = *self;
        let mut helm = cluster.tool(Program::Helm)?;
        helm.args(["install", release]).arg(chart(operator));
        helm.args(["--namespace", namespace, "--create-namespace"]).args(helm_args);
        run(&mut helm).await?.success().context("helm install failed")?;
        let name =
            if release == operator { release.to_owned() } else { format!("{release}-{operator}") };
        let deployment = cluster.get(kinds::DEPLOYMENT, &format!("{namespace}/{name}")).await?;
        launcher(cluster, operator, &deployment).await
    }
}

/// Runs `program` as the pods of `workload` would be run.
pub(crate) async fn launcher(
    cluster: &Cluster,
    program: &str,
    workload: &Value,
) -> Result<Launcher> {
    let namespace = workload["metadata"]["namespace"].as_str().unwrap_or_default();
    let pod = &workload["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    let account = pod["serviceAccountName"].as_str().context("the pod has no account")?;
    let token = token(cluster, namespace, account).await?;

    let mut launcher = Launcher::new(&cluster.bed, &cluster.name, program)?;
    launcher.args = serde_json::from_value(container["args"].clone())?;
    launcher.env("KUBECONFIG", cluster.kubeconfig_for(account, &token)?);
    for variable in container["env"].as_array().into_iter().flatten() {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("metadata.namespace") => Some(namespace),
            Some("status.podIP") => Some("127.0.0.1"),
            _ => variable["value"].as_str(),
        };
        if let Some((name, value)) = variable["name"].as_str().zip(value) {
            launcher.env(name, value);
        }
    }
    let mut ports = container["ports"].as_array().into_iter().flatten();
    launcher.has_webhooks = ports.any(|port| port["name"].to_string().contains("webhook"));
    launcher.token = token;
    Ok(launcher)
}

/// A new token of a ServiceAccount.
pub async fn token(cluster: &Cluster, namespace: &str, account: &str) -> Result<String> {
    // Long enough for a demo that is left running.
    let body = json!({"spec": {"expirationSeconds": 7 * 24 * 3600}}).to_string().into_bytes();
    let requests = kinds::SERVICE_ACCOUNT.requests(Some(namespace));
    let request = requests.create_subresource("token", account, &PostParams::default(), body)?;
    let reply: Value = cluster.client.request(request).await?;
    Ok(reply["status"]["token"].as_str().context("no token was issued")?.to_owned())
}
