//! A client in `west` asks web servers that `east` exports in PodIP mode. No request may fail.

use anyhow::{Context, Result};
use serde_json::json;

use crate::ingress_controller::objects::file_of;
use crate::mcs_routing::Routing;
use crate::nodes::pod::PORT;
use crate::nodes::{NodeCluster, NodeEnv, Scenario};
use crate::{Step, eventually, kinds, until_eq};

const LEADER: &str = "antrea-mc-leader";
const MEMBER: &str = "antrea-mc-member";
const SYSTEM: &str = "mc-e2e-system";
const APP: &str = "mc-e2e";
const CRDS: &[&str] = &[
    "clustersets.multicluster.crd.antrea.io",
    "clusterinfoimports.multicluster.crd.antrea.io",
    "gateways.multicluster.crd.antrea.io",
    "labelidentities.multicluster.crd.antrea.io",
    "memberclusterannounces.multicluster.crd.antrea.io",
    "resourceexports.multicluster.crd.antrea.io",
    "resourceimports.multicluster.crd.antrea.io",
    "serviceexports.multicluster.x-k8s.io",
    "serviceimports.multicluster.x-k8s.io",
];

/// The node-tier scenario of both halves.
pub const SCENARIO: Scenario = Scenario {
    name: "antrea-mc",
    operators: &[LEADER, MEMBER],
    clusters: 3,
    namespaces: &[SYSTEM, APP],
    crds: CRDS,
    run: |env| Box::pin(run(env)),
};

async fn run(env: &NodeEnv) -> Result<()> {
    let (leader, east, west) = (&env.sites[0], &env.sites[1], &env.sites[2]);
    for site in &env.sites {
        claim(site, site.name == leader.name).await?;
    }
    let step = Step::begin("helm install --wait: the leader, and then each member with its token");
    install(env, leader, LEADER, "--set=clusterSet.clusterID=leader,members={east,west}").await?;
    for (site, id) in [(east, "east"), (west, "west")] {
        install(env, site, MEMBER, &values_of(leader, id).await?).await?;
    }
    let ready = async || {
        Ok(leader.get(&format!("-n {SYSTEM} clusterset e2e")).await?["status"]["readyClusters"]
            .take())
    };
    until_eq("both members", 2, ready).await?;
    step.end("the leader sees both");

    let step = Step::begin("Export two web servers from east, and ask for them in west");
    let key = &format!("{APP}/web");
    let mut web = env.deployment(key, &["pod", "serve"], Some(PORT));
    web["spec"]["replicas"] = 2.into();
    // A pod must keep serving until its removal has reached the client's cluster.
    web["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 5.into();
    let spec = json!({"selector": {"app": "web"}, "ports": [{"name": "http", "port": 80, "targetPort": PORT}]});
    east.apply(&[
        web,
        kinds::SERVICE.object(key, json!({"spec": spec})),
        kinds::EXPORT.object(key, json!({})),
    ])
    .await?;
    let service = eventually("the import", async || {
        west.get(&format!("-n {APP} service antrea-mc-web")).await
    })
    .await?;
    let url = format!("http://{}/", service["spec"]["clusterIP"].as_str().context("it has no IP")?);
    west.apply(&[env.deployment(&format!("{APP}/client"), &["pod", "probe", &url], None)]).await?;
    west.await_pods(APP, "client", 1).await?;
    let answers = async || west.await_answers(APP, &east.await_pods(APP, "web", 2).await?).await;
    answers().await?;
    step.end(&format!("both answer at {url}"));

    let operator = &format!("-n {SYSTEM} deployment/{APP}-{MEMBER}");
    let step = Step::begin("Run diff in east's pod, without the operator's flags");
    let diff = format!("exec {operator} -- /operator diff");
    until_eq("an empty diff", "", async || east.kubectl(&diff).await).await?;
    step.end("it finds no change");
    Routing { env, east, west, namespace: APP, operator }.run().await?;

    let step = Step::begin("Make east's Node its gateway");
    east.kubectl("annotate nodes --all multicluster.antrea.io/gateway=true").await?;
    eventually("east's ClusterInfo", async || {
        west.get(&format!("-n {SYSTEM} clusterinfoimport east-clusterinfo")).await
    })
    .await?;
    east.kubectl("annotate nodes --all multicluster.antrea.io/gateway-").await?;
    step.end("west has its ClusterInfo");

    let step = Step::begin(
        "Delete the working pod of the leader and of west, and restart the web servers",
    );
    tokio::try_join!(
        leader.delete_leader_pod(SYSTEM, LEADER),
        west.delete_leader_pod(SYSTEM, MEMBER)
    )?;
    east.kubectl(&format!("-n {APP} rollout restart deployment/web")).await?;
    answers().await?;
    step.end("only the new ones answer");

    let step = Step::begin("helm uninstall, everywhere");
    tokio::try_join!(
        east.uninstall(SYSTEM, APP),
        west.uninstall(SYSTEM, APP),
        leader.uninstall(SYSTEM, APP)
    )?;
    step.end(&format!("the import still works; none of {} requests has failed", answers().await?));
    Ok(())
}

async fn claim(site: &NodeCluster, is_leader: bool) -> Result<()> {
    let unheld = json!({"metadata": {"finalizers": null}});
    let held = "clusterset/e2e memberclusterannounce/member-announce-from-east memberclusterannounce/member-announce-from-west \
                resourceexport/east-mc-e2e-web-service resourceexport/east-mc-e2e-web-endpoints \
                resourceexport/east-mc-e2e-near-service resourceexport/east-mc-e2e-near-endpoints \
                resourceexport/west-mc-e2e-near-service resourceexport/west-mc-e2e-near-endpoints";
    // The clean-up commands run in reverse order.
    for line in [
        format!("delete crds {} --ignore-not-found --timeout=60s", CRDS.join(" ")),
        format!("delete namespaces {SYSTEM} {APP} --ignore-not-found --wait=false"),
        format!(
            "-n {SYSTEM} patch {} --type=merge --patch={unheld}",
            if is_leader { held } else { "clusterset/e2e" }
        ),
        format!(
            "delete clusterroles,clusterrolebindings,validatingwebhookconfigurations,mutatingwebhookconfigurations --selector=app.kubernetes.io/instance={APP}"
        ),
    ] {
        site.clean_up_with(&line)?;
    }
    let restricted =
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    site.apply(&[
        kinds::NAMESPACE.object(SYSTEM, restricted),
        kinds::NAMESPACE.object(APP, json!({})),
    ])
    .await
}

async fn install(env: &NodeEnv, site: &NodeCluster, operator: &str, values: &str) -> Result<()> {
    let values = ["--set=clusterSet.name=e2e", values];
    env.helm(site, "install", operator, (SYSTEM, APP), &values).await
}

/// Helm's argument with which the member `id` joins.
async fn values_of(leader: &NodeCluster, id: &str) -> Result<String> {
    let secret = eventually("the token", async || {
        let secret = leader.get(&format!("-n {SYSTEM} secret antrea-mc-member-{id}")).await?;
        secret["data"].get("token").context("it has none")?;
        Ok(secret)
    });
    let (secret, slice) = (secret.await?, leader.get("-n default endpointslice kubernetes").await?);
    let server = format!(
        "https://{}:{}",
        slice["endpoints"][0]["addresses"][0].as_str().context("no address")?,
        slice["ports"][0]["port"]
    );
    let [token, ca] =
        ["token", "ca.crt"].map(|name| anyhow::Ok(String::from_utf8(file_of(&secret, name)?)?));
    let leader = json!({"clusterID": "leader", "server": server, "namespace": SYSTEM, "secret": "leader", "token": token?, "ca": ca?});
    Ok(format!(r#"--set-json=leader={leader},clusterSet.clusterID="{id}",endpointIPType="PodIP""#))
}
