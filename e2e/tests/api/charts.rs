//! What every chart does about CRDs, with no flag.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::CLUSTER_SET;
use mc_e2e::programs::Program;
use mc_e2e::{
    Bed, Cluster, ClusterOptions, Kind, Release, chart, crds_of, eventually, helm_template, kinds,
    run,
};
use serde_json::{Value, json};

/// Each chart that has CRDs, with values that make it use one.
const CHARTS: [(&str, &str); 4] = [
    ("cloudmap-mcs", "clusterId=east,clusterSetId=set"),
    ("antrea-mc-leader", "clusterSet.name=set,clusterSet.clusterID=hub"),
    (
        "antrea-mc-member",
        "clusterSet.name=set,clusterSet.clusterID=east,leader.clusterID=hub,leader.server=https://127.0.0.1:1",
    ),
    ("vc-syncer", "replicas=1"),
];

pub(crate) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        missing_crds_are_made_and_nothing_changes_them_later,
        crds_that_kubectl_has_made_are_left_alone,
        the_first_upgrade_loses_no_change,
        a_client_side_upgrade_after_an_outage_loses_no_change,
        a_join_that_has_failed_can_be_repeated,
        a_template_has_the_crds_and_no_hook,
    ]
}

async fn helm(cluster: &Cluster, verb: &str, (name, values): (&str, &str)) -> Result<()> {
    let mut helm = cluster.tool(Program::Helm)?;
    helm.args([verb, name, "--namespace", name]);
    if verb != "uninstall" {
        helm.arg(chart(name)).args(["--create-namespace", "--set", values]);
    }
    run(&mut helm).await?.success().map(drop)
}

/// A CRD's uid and generation change if it is replaced or its spec is.
async fn crds_in(cluster: &Cluster) -> Result<Vec<Value>> {
    let state = |crd: &Value| json!(["name", "uid", "generation"].map(|key| &crd["metadata"][key]));
    Ok(cluster.list(kinds::CRD, "", "").await?.iter().map(state).collect())
}

async fn missing_crds_are_made_and_nothing_changes_them_later(bed: &Bed) -> Result<()> {
    let cluster = Cluster::start(bed, "east", ClusterOptions::default()).await?;
    for (name, values) in CHARTS {
        helm(&cluster, "install", (name, values)).await?;
        for crd in crds_of(name)? {
            let name = crd["metadata"]["name"].as_str().unwrap();
            let edit = json!({"spec": {"names": {"categories": ["theirs"]}}});
            cluster.patch(kinds::CRD, name, edit).await?;
        }
    }
    let (crds, id) = (crds_in(&cluster).await?, "cluster.clusterset.k8s.io");
    let uids = async || {
        let sets = cluster.list(CLUSTER_SET, "", "").await?;
        let all = sets.into_iter().chain([cluster.get(kinds::CLUSTER_PROPERTY, id).await?]);
        anyhow::Ok(Vec::from_iter(all.map(|mut object| object["metadata"]["uid"].take())))
    };
    let before = uids().await?;
    assert_eq!(before.len(), 3);

    for verb in ["upgrade", "uninstall", "install"] {
        for chart in CHARTS {
            helm(&cluster, verb, chart).await?;
        }
        assert_eq!((&crds_in(&cluster).await?, &uids().await?), (&crds, &before), "{verb}");
    }
    helm(&cluster, "upgrade", ("cloudmap-mcs", "clusterId=west,clusterSetId=set")).await?;
    assert_eq!(cluster.get(kinds::CLUSTER_PROPERTY, id).await?["spec"]["value"], "west");
    Ok(())
}

async fn crds_that_kubectl_has_made_are_left_alone(bed: &Bed) -> Result<()> {
    let cluster = Cluster::start(bed, "east", ClusterOptions::default()).await?;
    for (name, _) in CHARTS {
        for mut crd in crds_of(name)? {
            crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] = "old".into();
            let file = bed.write("crd.json", crd.to_string())?;
            run(cluster.tool(Program::Kubectl)?.args(["apply", "-f"]).arg(file))
                .await?
                .success()?;
        }
    }
    let wait = ["wait", "--for=condition=established", "crds", "--all"];
    run(cluster.tool(Program::Kubectl)?.args(wait)).await?.success()?;
    let theirs = crds_in(&cluster).await?;
    for chart in CHARTS {
        helm(&cluster, "install", chart).await?;
    }
    assert_eq!(crds_in(&cluster).await?, theirs);
    Ok(())
}

/// The flag, if any is needed, with which Helm applies client-side. Later upgrades keep to that.
async fn client_side(cluster: &Cluster) -> Result<Option<&'static str>> {
    let version =
        run(cluster.tool(Program::Helm)?.args(["version", "--short"])).await?.success()?;
    Ok((!version.starts_with("v3.")).then_some("--server-side=false"))
}

/// Runs the kubectl commands that a chart's `refusal` gives.
pub(crate) async fn follow_advice(cluster: &Cluster, refusal: anyhow::Error) -> Result<()> {
    let advice = format!("{refusal:#}").replace('\'', "");
    let (_, commands) = advice.split_once("Helm again: ").context(refusal)?;
    for command in commands.split(" && ") {
        let args = command.split_whitespace().skip(1);
        run(cluster.tool(Program::Kubectl)?.args(args)).await?.success()?;
    }
    Ok(())
}

async fn the_first_upgrade_loses_no_change(bed: &Bed) -> Result<()> {
    for (name, is_client_side) in [("east", false), ("west", true)] {
        let cluster = Cluster::start(bed, name, ClusterOptions::default()).await?;
        let (operator, values) = CHARTS[0];
        let flag = client_side(&cluster).await?;
        let mut helm_args = vec!["--set", values];
        helm_args.extend(flag.filter(|_| is_client_side));
        Release { operator, namespace: operator, helm_args: &helm_args }.install(&cluster).await?;
        let corrected = (operator, "clusterId=east,clusterSetId=corrected");
        // A client-side apply cannot do it alone.
        if let Err(refusal) = helm(&cluster, "upgrade", corrected).await {
            assert!(is_client_side || flag.is_none(), "{refusal:#}");
            follow_advice(&cluster, refusal).await?;
            helm(&cluster, "upgrade", corrected).await?;
        }
        let id = async || cluster.get(kinds::CLUSTER_PROPERTY, "clusterset.k8s.io").await;
        assert_eq!(id().await?["spec"]["value"], "corrected", "{name}");
        helm(&cluster, "upgrade", CHARTS[0]).await?;
        assert_eq!(id().await?["spec"]["value"], "set", "{name}");
    }
    Ok(())
}

async fn a_client_side_upgrade_after_an_outage_loses_no_change(bed: &Bed) -> Result<()> {
    let cluster = Cluster::start(bed, "east", ClusterOptions::default()).await?;
    let ((operator, values), key) = (CHARTS[2], "antrea-mc-member/set");
    helm(&cluster, "install", CHARTS[2]).await?;
    let mut switch = cluster.tool(Program::Helm)?;
    switch.args(["upgrade", operator, "--namespace", operator]).args(client_side(&cluster).await?);
    run(switch.arg(chart(operator))).await?.success()?;
    let down = json!({"type": "Ready", "status": "False"});
    cluster.patch_status(CLUSTER_SET, key, json!({"conditions": [down]})).await?;
    helm(&cluster, "upgrade", CHARTS[2]).await?;
    let moved = "https://127.0.0.1:2";
    helm(&cluster, "upgrade", (operator, &format!("{values},leader.server={moved}"))).await?;
    assert_eq!(cluster.get(CLUSTER_SET, key).await?["spec"]["leaders"][0]["server"], moved);
    Ok(())
}

async fn a_join_that_has_failed_can_be_repeated(bed: &Bed) -> Result<()> {
    let (cluster, (name, values)) =
        (Cluster::start(bed, "east", ClusterOptions::default()).await?, CHARTS[2]);
    helm(&cluster, "install", (name, "replicas=2")).await?;
    let (key, none) =
        ("antrea-mc-member/full", json!({"count/clustersets.multicluster.crd.antrea.io": "0"}));
    let quota = Kind("v1", "ResourceQuota");
    cluster.apply(&quota.object(key, json!({"spec": {"hard": none}}))).await?;
    cluster.patch_status(quota, key, json!({"hard": none, "used": none})).await?;
    let refusal = helm(&cluster, "upgrade", (name, values)).await.unwrap_err();
    assert!(refusal.to_string().contains("quota"), "{refusal}");
    cluster.delete(quota, key).await?;
    eventually("the upgrade", async || helm(&cluster, "upgrade", (name, values)).await).await?;
    cluster.get(CLUSTER_SET, "antrea-mc-member/set").await.map(drop)
}

async fn a_template_has_the_crds_and_no_hook(bed: &Bed) -> Result<()> {
    for (name, values) in CHARTS {
        for (more, expected) in [("", crds_of(name)?.len()), (",createCRDs=false", 0)] {
            let args = [name, "--set", &format!("{values}{more}")];
            let yaml = helm_template(bed, name, &args).await?.success()?;
            assert_eq!(
                yaml.matches("\nkind: CustomResourceDefinition").count(),
                expected,
                "{name}"
            );
            assert!(!yaml.contains("helm.sh/hook:"), "{name}");
        }
    }
    Ok(())
}
