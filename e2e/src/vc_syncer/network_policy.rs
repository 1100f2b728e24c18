//! NetworkPolicies, shown with packets. The nodes enforce none, so kube-router does.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::objects::service;
use crate::nodes::pod::PORT;
use crate::nodes::{NodeCluster, NodeEnv};
use crate::{Kind, Process, Step, eventually};

/// The variable that names kube-router's binary. That needs `ipset` on `PATH`.
pub(super) const ENGINE: &str = "KUBE_ROUTER";

const POLICY: Kind = Kind("networking.k8s.io/v1", "NetworkPolicy");

/// Starts kube-router's firewall, if [`ENGINE`] is set. `range` is the cluster's Service range.
pub(super) fn start_engine(cluster: &NodeCluster, range: &str) -> Result<Option<Process>> {
    let Some(binary) = std::env::var_os(ENGINE) else { return Ok(None) };
    let mut engine = cluster.on_node(binary)?;
    engine.args(["--run-router=false", "--run-service-proxy=false", "--run-firewall"]);
    engine.args(["--hostname-override", &cluster.name, "--service-cluster-ip-range", range]);
    engine.arg("--kubeconfig").arg(cluster.kubeconfig());
    cluster.bed().spawn("kube-router", &mut engine).map(Some)
}

/// Each tenant must have the Deployment `client`.
pub(super) async fn run(env: &NodeEnv, blue: &NodeCluster, green: &NodeCluster) -> Result<()> {
    let step = Step::begin("Call a server of blue's, with kube-router enforcing NetworkPolicies");
    let ports = json!([{"port": 80, "targetPort": PORT}]);
    let spec = json!({"selector": {"app": "guarded"}, "ports": ports});
    let server = env.deployment("default/guarded", &["pod", "serve"], Some(PORT));
    blue.apply(&[service("default/guarded", spec), server]).await?;
    let pod = blue.await_pods("default", "guarded", 1).await?.remove(0);
    await_answer(blue, "http://guarded").await?;
    let guarded = blue.get("-n default service guarded").await?;
    let url = |host: &Value, port: &Value| {
        anyhow::Ok(format!("http://{}:{port}", host.as_str().context("an IP is missing")?))
    };
    let pod_ip = url(&pod["status"]["podIP"], &PORT.into())?;
    await_refusal(green, &pod_ip).await?;
    await_refusal(green, &url(&guarded["spec"]["clusterIP"], &80.into())?).await?;
    await_answer(blue, &pod_ip).await?;
    step.end("it answers blue, and not green");

    let step = Step::begin("Give blue a NetworkPolicy, and change it");
    let allow = async |peer: Value| {
        let spec = json!({"podSelector": {"matchLabels": {"app": "guarded"}}, "ingress": [{"from": [peer]}]});
        blue.apply(&[POLICY.object("default/guarded", json!({"spec": spec}))]).await
    };
    allow(json!({"podSelector": {"matchLabels": {"app": "absent"}}})).await?;
    await_refusal(blue, &pod_ip).await?;
    allow(json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "client"}}}))
        .await?;
    await_answer(blue, &pod_ip).await?;
    refusal(green, &pod_ip).await?;
    step.end("it takes effect, and its \"every namespace\" means only blue's");

    let step = Step::begin("Delete that policy, and give the server a node port");
    blue.kubectl("delete networkpolicy guarded").await?;
    blue.kubectl(r#"patch service guarded --patch={"spec":{"type":"NodePort"}}"#).await?;
    eventually("the node port to answer", async || {
        let port = &blue.get("service guarded").await?["spec"]["ports"][0]["nodePort"];
        is_answer(&env.sites[0].get_from_outside(&url(&pod["status"]["hostIP"], port)?).await?)
    })
    .await?;
    step.end("it answers a caller outside the cluster");
    Ok(())
}

async fn call(tenant: &NodeCluster, url: &str) -> Result<String> {
    tenant.kubectl(&format!("exec deployment/client -- /operator pod get {url}")).await
}

fn is_answer(body: &str) -> Result<()> {
    ensure!(body.starts_with("guarded-"), "the answer is {body}");
    Ok(())
}

async fn await_answer(tenant: &NodeCluster, url: &str) -> Result<()> {
    eventually(&format!("{url} to answer {}", tenant.name), async || {
        is_answer(&call(tenant, url).await?)
    })
    .await
}

/// kube-router rejects what a policy denies. Any other error, such as kubectl's, proves nothing.
async fn refusal(tenant: &NodeCluster, url: &str) -> Result<()> {
    let outcome = call(tenant, url).await.unwrap_or_else(|error| format!("{error:#}"));
    ensure!(outcome.contains("Connection refused"), "{} gets {outcome}", tenant.name);
    Ok(())
}

async fn await_refusal(tenant: &NodeCluster, url: &str) -> Result<()> {
    eventually(&format!("{url} to refuse {}", tenant.name), async || refusal(tenant, url).await)
        .await
}
