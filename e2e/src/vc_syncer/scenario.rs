//! Two tenants on a real node: parity, pods, identity, DNS, kubectl's streams, and cleaning up.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::hosted::Hosted;
use super::objects::service;
use super::{OPERATOR, drain, network_policy, parity};
use crate::nodes::pod::PORT;
use crate::nodes::{CONTROL_PLANE, NodeCluster, NodeEnv, SHELL, Scenario};
use crate::{Step, eventually, kinds, until_eq};

const SYSTEM: &str = "mc-e2e-system";
const RELEASE: &str = "mc-e2e";
const BLUE: &str = "mc-e2e-blue";
const GREEN: &str = "mc-e2e-green";
const BLUE_PARITY: &str = "mc-e2e-blue-mc-e2e-parity";
const CRD: &str = "virtualclusters.tenancy.x-k8s.io";

/// The node-tier scenario of vc-syncer.
pub const SCENARIO: Scenario = Scenario {
    name: OPERATOR,
    operators: &[OPERATOR, CONTROL_PLANE, SHELL],
    clusters: 1,
    namespaces: &[
        SYSTEM,
        BLUE,
        GREEN,
        "mc-e2e-blue-default",
        "mc-e2e-blue-kube-system",
        parity::NAMESPACE,
        BLUE_PARITY,
    ],
    crds: &[CRD],
    run: |env| Box::pin(run(env)),
};

async fn run(env: &NodeEnv) -> Result<()> {
    let super_cluster = &env.sites[0];
    claim(super_cluster).await?;

    let step = Step::begin("helm install --wait, and start two tenants' control planes as pods");
    env.helm(super_cluster, "install", OPERATOR, (SYSTEM, RELEASE), &[]).await?;
    let range = super_cluster
        .kubectl("get servicecidr kubernetes --output=jsonpath={.spec.cidrs[0]}")
        .await?;
    let engine = network_policy::start_engine(super_cluster, &range)?;
    let (blue, green) =
        tokio::try_join!(Hosted::start(env, BLUE, &range), Hosted::start(env, GREEN, &range))?;
    let (blue, green) = (&blue.site, &green.site);
    tokio::try_join!(
        blue.await_pods("kube-system", "coredns", 1),
        green.await_pods("kube-system", "coredns", 1)
    )?;
    step.end("each runs a stock CoreDNS");

    let step = Step::begin("Run the parity suite in blue, and directly on the super cluster");
    let count = parity::run(env, blue).await?;
    step.end(&format!("{count} behaviours are as expected on both sides"));
    if !env.behaviours.is_empty() {
        env.skip("all that --behaviours does not name".to_owned());
        return Ok(());
    }

    let step =
        Step::begin("Deploy a web server in blue, and a client that calls its Service by name");
    let web = service(
        "default/web",
        json!({"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": PORT}]}),
    );
    blue.apply(&[web, env.deployment("default/web", &["pod", "serve"], Some(PORT))]).await?;
    let servers = blue.await_pods("default", "web", 1).await?;
    let server = servers[0]["metadata"]["name"].as_str().context("a pod has no name")?;
    blue.apply(&[env.deployment("default/client", &["pod", "probe", "http://web"], None)]).await?;
    blue.await_pods("default", "client", 1).await?;
    blue.await_answers("default", &servers).await?;
    let attached = blue.spawn_kubectl("attach deployment/client")?;
    until_eq("an answer through attach", true, async || Ok(attached.stdout().contains(server)))
        .await?;
    step.end("`kubectl logs` and `attach` in blue show the answers");

    let step = Step::begin("Use the pod's token, through `kubectl exec` in blue");
    let whoami = format!("exec {server} -- /operator pod whoami");
    let at_home = blue.kubectl(&whoami).await?;
    ensure!(
        at_home.trim() == r#""system:serviceaccount:default:default""#,
        "blue takes it for {at_home}"
    );
    let super_ip = super_cluster
        .kubectl("-n default get service kubernetes --output=jsonpath={.spec.clusterIP}")
        .await?;
    let abroad = blue.kubectl(&format!("{whoami} https://{super_ip}")).await?;
    ensure!(abroad.trim() == "Unauthorized", "the super cluster takes it for {abroad}");
    step.end("blue's API server knows it, and the super cluster's does not");

    let step = Step::begin("`kubectl port-forward` in blue");
    let (_forwarding, port) = blue.forward("default", "deployment/web", PORT).await?;
    let answer = blue.get_forwarded(port).await?;
    ensure!(answer.trim() == server, "the answer is {answer}");
    step.end("the web server answers");

    let step = Step::begin("Look for it in green");
    let seen = green.kubectl("-n default get pods,services,events --output=name").await?;
    ensure!(!seen.contains("web") && !seen.contains("client"), "green sees {seen}");
    green.apply(&[env.deployment("default/client", &["pod", "probe", "http://web"], None)]).await?;
    let own = service(
        "default/own",
        json!({"selector": {"app": "own"}, "ports": [{"port": 80, "targetPort": PORT}]}),
    );
    green.apply(&[own, env.deployment("default/own", &["pod", "serve"], Some(PORT))]).await?;
    green.await_pods("default", "client", 1).await?;
    eventually("green's own Service", async || {
        green.kubectl("exec deployment/client -- /operator pod get http://own").await
    })
    .await?;
    let log = eventually("green's client", async || {
        Some(green.kubectl("logs deployment/client").await?)
            .filter(|log| !log.is_empty())
            .context("it has said nothing")
    })
    .await?;
    ensure!(log.lines().all(|line| line.starts_with("FAILED")), "green's client has got {log}");
    step.end("green has none of its objects, and resolves only its own names");

    match &engine {
        Some(_) => network_policy::run(env, blue, green).await?,
        None => env.skip(format!("NetworkPolicies, since {} is not set", network_policy::ENGINE)),
    }

    let step = Step::begin("Add a replica, delete the leader's pod, and replace the web server");
    let values = "--set=replicas=2";
    env.helm(super_cluster, "upgrade", OPERATOR, (SYSTEM, RELEASE), &[values, drain::TIMEOUT])
        .await?;
    super_cluster.delete_leader_pod(SYSTEM, "vc-syncer-leaderelection-lock").await?;
    blue.kubectl("rollout restart deployment/web").await?;
    let requests =
        blue.await_answers("default", &blue.await_pods("default", "web", 1).await?).await?;
    step.end(&format!("none of {requests} requests has failed"));

    drain::run(env, green).await?;

    let step = Step::begin("Delete blue's VirtualCluster");
    super_cluster.kubectl(&format!("-n {BLUE} delete virtualcluster {BLUE}")).await?;
    let homes = async |key: &str| {
        anyhow::Ok(
            super_cluster
                .kubectl("get namespaces --output=name")
                .await?
                .matches(&format!("/{key}-"))
                .count(),
        )
    };
    until_eq("its namespaces to go", 0, async || homes(BLUE).await).await?;
    ensure!(homes(GREEN).await? == 4, "green has lost a namespace");
    green.await_pods("default", "client", 1).await?;
    step.end("its namespaces and pods are gone, and green's are not");

    // `handback` runs in a pod, since green's kubeconfig works only inside the cluster.
    let step = Step::begin("Run handback in the pod of a dry run, and helm uninstall");
    env.helm(super_cluster, "upgrade", OPERATOR, (SYSTEM, RELEASE), &[values, "--set=dryRun=true"])
        .await?;
    let handback =
        format!("-n {SYSTEM} exec deployment/{RELEASE}-{OPERATOR} -- /operator handback");
    eventually("the last leader to have gone", async || super_cluster.kubectl(&handback).await)
        .await?;
    let tenancy = super_cluster.get(&format!("-n {GREEN} virtualcluster {GREEN}")).await?;
    ensure!(tenancy["metadata"]["finalizers"].is_null(), "a finalizer is left");
    super_cluster.uninstall(SYSTEM, RELEASE).await?;
    green.await_pods("default", "client", 1).await?;
    step.end("green's pods run on");
    Ok(())
}

async fn claim(super_cluster: &NodeCluster) -> Result<()> {
    let homes = [BLUE, GREEN]
        .map(|key| {
            ["", "-default", "-kube-system", "-kube-public", "-kube-node-lease"]
                .map(|name| format!("{key}{name}"))
                .join(" ")
        })
        .join(" ");
    let suite = parity::NAMESPACE;
    super_cluster.clean_up_with(&format!(
        "delete namespaces {homes} {suite} {BLUE_PARITY} --ignore-not-found --wait=false"
    ))?;
    super_cluster.clean_up_with(&format!(
        "delete mutatingwebhookconfiguration {suite} --ignore-not-found"
    ))?;
    super_cluster.clean_up_with(&format!(
        "delete persistentvolumes,storageclasses --selector={suite} --wait=false"
    ))?;
    super_cluster.clean_up_with(&format!("delete clusterroles,clusterrolebindings {RELEASE}-{OPERATOR} {RELEASE}-{OPERATOR}-vn-agent --ignore-not-found"))?;
    super_cluster
        .clean_up_with(&format!("delete namespace {SYSTEM} --ignore-not-found --wait=false"))?;
    // Clean-up runs in reverse, so the CRD goes first, while the syncer can still remove
    // finalizers.
    super_cluster.clean_up_with(&format!("delete crds {CRD} --ignore-not-found --timeout=60s"))?;
    super_cluster.apply(&[kinds::NAMESPACE.object(SYSTEM, json!({}))]).await
}
