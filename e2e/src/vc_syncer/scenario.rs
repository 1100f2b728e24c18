//! Two tenants on a real node, from `tenant create` to `tenant delete`.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::hosted::{Hosted, SYSTEM, VOLUMES, reserve_volume};
use super::objects::service;
use super::{OPERATOR, drain, lifecycle, network_policy, parity, sharing};
use crate::nodes::pod::PORT;
use crate::nodes::{CONTROL_PLANE, NodeCluster, NodeEnv, SHELL, Scenario, TRAEFIK};
use crate::programs::Program;
use crate::{Launcher, Step, eventually, kinds, until_eq};

pub(super) const RELEASE: &str = "mc-e2e";
const BLUE: &str = "mc-e2e-blue";
const GREEN: &str = "mc-e2e-green";
const BLUE_PARITY: &str = "mc-e2e-blue-mc-e2e-parity";
pub(super) const CRD: &str = "virtualclusters.tenancy.x-k8s.io";

/// The node-tier scenario of vc-syncer.
pub const SCENARIO: Scenario = Scenario {
    name: OPERATOR,
    operators: &[OPERATOR, CONTROL_PLANE, SHELL, TRAEFIK],
    clusters: 1,
    namespaces: &[
        SYSTEM,
        BLUE,
        GREEN,
        "mc-e2e-blue-default",
        "mc-e2e-blue-kube-system",
        parity::NAMESPACE,
        BLUE_PARITY,
        "mc-e2e-green-default",
        sharing::NAMESPACE,
    ],
    crds: &[
        CRD,
        "httproutes.gateway.networking.k8s.io",
        "gatewayclasses.gateway.networking.k8s.io",
    ],
    run: |env| Box::pin(run(env)),
};

async fn run(env: &NodeEnv) -> Result<()> {
    let super_cluster = &env.sites[0];
    claim(super_cluster, &[BLUE, GREEN]).await?;

    let step = Step::begin("helm install --wait, and `tenant create` twice");
    let (images, shared) = (env.control_planes().await?, sharing::values(GREEN));
    let helm = async |verb, more: &[&str]| {
        let values = [&[&*images, &*shared], more].concat();
        env.helm(super_cluster, verb, OPERATOR, (SYSTEM, RELEASE), &values).await
    };
    let (_metrics_server, ..) = tokio::try_join!(
        sharing::start(env),
        helm("install", &[]),
        reserve_volume(env, BLUE, "etcd"),
        reserve_volume(env, GREEN, "etcd")
    )?;
    let range = super_cluster
        .kubectl("get servicecidr kubernetes --output=jsonpath={.spec.cidrs[0]}")
        .await?;
    let engine = network_policy::start_engine(super_cluster, &range)?;
    // Clients elsewhere may not reach a node.
    let expose = if super_cluster.runs_clients_on_node() { "--expose=NodePort" } else { "" };
    let older = format!("--version={}", Program::PreviousApiServer.version());
    let (blue, green) =
        &tokio::try_join!(Hosted::create(env, BLUE, expose), Hosted::create(env, GREEN, &older))?;
    step.end("each has a kubeconfig, and green's goes through a forwarded port");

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
    helm("upgrade", &[values, drain::TIMEOUT]).await?;
    super_cluster.delete_leader_pod(SYSTEM, "vc-syncer-leaderelection-lock").await?;
    blue.kubectl("rollout restart deployment/web").await?;
    let requests =
        blue.await_answers("default", &blue.await_pods("default", "web", 1).await?).await?;
    step.end(&format!("none of {requests} requests has failed"));

    drain::run(env, green).await?;
    sharing::run(env, green, blue).await?;
    lifecycle::run(env, green).await?;

    let step = Step::begin("`tenant delete` of blue");
    blue.run("snapshot", "blue.snapshot").await?;
    blue.run("delete", "--yes").await?;
    let homes = async |key: &str| {
        anyhow::Ok(
            super_cluster
                .kubectl("get namespaces --output=name")
                .await?
                .matches(&format!("/{key}"))
                .count(),
        )
    };
    ensure!(homes(BLUE).await? == 0, "blue has a namespace left");
    ensure!(homes(GREEN).await? == 5, "green has lost a namespace");
    green.await_pods("default", "client", 1).await?;
    step.end("its namespaces and pods are gone, and green's are not");

    let step = Step::begin("Create blue again, and restore its snapshot");
    reserve_volume(env, BLUE, "etcd").await?;
    let reborn = Hosted::create(env, BLUE, expose).await?;
    reborn.run("restore", "blue.snapshot --yes").await?;
    reborn.renew_kubeconfig().await?;
    let call = "exec deployment/client -- /operator pod get http://web";
    until_eq("its web server", true, async || Ok(reborn.kubectl(call).await?.starts_with("web-")))
        .await?;
    step.end("its client reaches its web server again");

    let step = Step::begin("`vc-syncer status`, outside the cluster");
    let mut status = super_cluster.client(&Launcher::binary(OPERATOR)?);
    let shown = crate::run(status.arg("status")).await?.success()?;
    ensure!(shown.matches("syncing").count() == 2, "it shows {shown}");
    step.end("it reaches both tenants");

    // `handback` runs in a pod, since green's kubeconfig works only inside the cluster.
    let step = Step::begin("Run handback in the pod of a dry run, and helm uninstall");
    helm("upgrade", &[values, "--set=dryRun=true"]).await?;
    let handback =
        format!("-n {SYSTEM} exec deployment/{RELEASE}-{OPERATOR} -- /operator handback");
    eventually("the last leader to have gone", async || super_cluster.kubectl(&handback).await)
        .await?;
    let tenancy = super_cluster.get(&format!("-n {SYSTEM} virtualcluster {GREEN}")).await?;
    ensure!(tenancy["metadata"]["finalizers"].is_null(), "a finalizer is left");
    super_cluster.uninstall(SYSTEM, RELEASE).await?;
    green.await_pods("default", "client", 1).await?;
    step.end("green's pods run on");
    Ok(())
}

/// Makes the release's namespace, and has all that comes with it and `tenants` removed in the end.
pub(super) async fn claim(super_cluster: &NodeCluster, tenants: &[&str]) -> Result<()> {
    super_cluster
        .clean_up_with(&format!("delete persistentvolumes --selector={VOLUMES} --wait=false"))?;
    let homes = tenants
        .iter()
        .map(|key| {
            ["", "-default", "-kube-system", "-kube-public", "-kube-node-lease"]
                .map(|name| format!("{key}{name}"))
                .join(" ")
        })
        .collect::<Vec<_>>()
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
