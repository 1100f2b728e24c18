//! Joining, leaving, tokens and silence.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::antrea_mc::{AntreaCluster, COMMON};
use mc_e2e::programs::Program;
use mc_e2e::{Bed, Kind, chart, helm_template, kinds, run, until_eq};
use serde_json::json;

use super::{POD_IP, await_status, pair};

const SET: &str = "kube-system/set";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_member_changes_its_token_leaves_without_the_leader_and_joins_again,
        a_silent_member_is_not_ready_and_in_the_end_removed,
        the_chart_refuses_a_leader_ca_that_is_none,
        a_member_that_has_left_stays_out_at_an_upgrade,
        a_member_reads_no_secret_but_its_token,
        an_upgrade_of_a_member_does_not_wait_for_its_leader,
        both_charts_have_two_replicas_and_a_disruption_budget,
    ]
}

async fn a_member_that_has_left_stays_out_at_an_upgrade(bed: &Bed) -> Result<()> {
    let (_leader, east) = pair(bed, "").await?;
    let is_member_after_upgrade = async || {
        upgrade(&east, "--set=logFormat=json").await?;
        east.has(CLUSTER_SET, SET).await
    };
    assert!(is_member_after_upgrade().await?);
    east.delete(CLUSTER_SET, SET).await?;
    assert!(!is_member_after_upgrade().await? && !is_member_after_upgrade().await?);
    east.delete(kinds::CONFIG_MAP, "kube-system/antrea-mc-member-joined").await?;
    assert!(is_member_after_upgrade().await?);
    Ok(())
}

async fn an_upgrade_of_a_member_does_not_wait_for_its_leader(bed: &Bed) -> Result<()> {
    let (_leader, east) = pair(bed, "").await?;
    let uid = async || anyhow::Ok(east.get(CLUSTER_SET, SET).await?["metadata"]["uid"].take());
    let before = uid().await?;
    upgrade(&east, "--set=replicas=1").await?;
    let down = json!({"type": "Ready", "status": "False", "message": "Disconnected from leader"});
    east.patch_status(CLUSTER_SET, SET, json!({"conditions": [down]})).await?;
    mark_rolled_out(&east, "kube-system/antrea-mc-member").await?;
    upgrade(&east, "--wait --timeout=20s").await?;
    assert_eq!(uid().await?, before);
    let joined = "kube-system/antrea-mc-member-joined";
    let record = async || anyhow::Ok(east.get(kinds::CONFIG_MAP, joined).await?["data"].take());
    let during_outage = record().await?;

    upgrade(&east, "--set=leader.server=https://127.0.0.1:1").await?;
    east.await_field(CLUSTER_SET, SET, "/spec/leaders/0/server", "https://127.0.0.1:1").await?;
    assert_eq!(uid().await?, before);

    // The next upgrade goes by this record to tell whether it must adopt the ClusterSet.
    let rollback = ["rollback", "antrea-mc-member", "--namespace=kube-system"];
    run(east.tool(Program::Helm)?.args(rollback)).await?.success()?;
    assert_eq!(record().await?, during_outage);
    Ok(())
}

/// There are no nodes. Helm 4 reads the Deployment's status, and Helm 3 its ReplicaSet's.
async fn mark_rolled_out(member: &AntreaCluster, key: &str) -> Result<()> {
    let deployment = member.get(kinds::DEPLOYMENT, key).await?;
    let (metadata, spec) = (&deployment["metadata"], &deployment["spec"]);
    let conditions = [("Available", ""), ("Progressing", "NewReplicaSetAvailable")]
        .map(|(kind, reason)| json!({"type": kind, "status": "True", "reason": reason}));
    let mut status =
        json!({"observedGeneration": metadata["generation"], "conditions": conditions});
    for count in ["replicas", "updatedReplicas", "readyReplicas", "availableReplicas"] {
        status[count] = 1.into();
    }
    member.patch_status(kinds::DEPLOYMENT, key, status).await?;

    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": metadata["name"], "uid": metadata["uid"], "controller": true});
    let fields = json!({
        "metadata": {"labels": spec["selector"]["matchLabels"], "ownerReferences": [owner]},
        "spec": {"selector": spec["selector"], "template": spec["template"]},
    });
    let replica_set = Kind("apps/v1", "ReplicaSet");
    member.apply(&replica_set.object(key, fields)).await?;
    let status = json!({"observedGeneration": 1, "replicas": 1, "readyReplicas": 1});
    member.patch_status(replica_set, key, status).await.map(drop)
}

async fn a_member_reads_no_secret_but_its_token(bed: &Bed) -> Result<()> {
    let (_leader, east) = pair(bed, "").await?;
    let data = east.get(kinds::SECRET, "kube-system/antrea-mc-leader-token").await?["data"].take();
    east.apply(&kinds::SECRET.object("kube-system/other", json!({"data": data}))).await?;
    for what in ["secrets", "secret/other"] {
        let mut kubectl = east.tool(Program::Kubectl)?;
        kubectl.env("KUBECONFIG", &east.operator.variables["KUBECONFIG"]);
        let refusal = run(kubectl.args(["get", "-n", "kube-system", what])).await?;
        assert!(refusal.stderr.contains("Forbidden"), "{refusal:?}");
    }

    // A ClusterSet that the chart has not made, as in a takeover, may name any Secret.
    upgrade(&east, "--set=clusterSet.name=").await?;
    let mut leaders = east.get(CLUSTER_SET, SET).await?["spec"]["leaders"].take();
    leaders[0]["secret"] = "other".into();
    east.patch(CLUSTER_SET, SET, json!({"spec": {"leaders": leaders}})).await?;
    let _member = east.operator.start(&[]).await?;
    await_status(&east, "the chart allows that with leader.secret=other").await?;
    upgrade(&east, "--set=clusterSet.name=").await?;
    east.await_field(CLUSTER_SET, SET, "/status/conditions/0/status", "True").await
}

async fn upgrade(member: &AntreaCluster, flags: &str) -> Result<()> {
    let mut helm = member.tool(Program::Helm)?;
    helm.args(["upgrade", "antrea-mc-member", "--namespace=kube-system", "--reuse-values"]);
    run(helm.args(flags.split(' ')).arg(chart("antrea-mc-member"))).await?.success().map(drop)
}

async fn both_charts_have_two_replicas_and_a_disruption_budget(bed: &Bed) -> Result<()> {
    for chart in ["antrea-mc-member", "antrea-mc-leader"] {
        let yaml = helm_template(bed, chart, &[chart]).await?.success()?;
        assert!(
            yaml.contains("replicas: 2") && yaml.contains("kind: PodDisruptionBudget"),
            "{yaml}"
        );
    }
    Ok(())
}

async fn the_chart_refuses_a_leader_ca_that_is_none(bed: &Bed) -> Result<()> {
    let args = ["member", "--set=leader.token=a", "--set=leader.ca=<no value>"];
    let refusal = helm_template(bed, "antrea-mc-member", &args).await?;
    assert!(
        refusal.code == Some(1) && refusal.stderr.contains("leader.ca is no PEM certificate"),
        "{refusal:?}"
    );
    Ok(())
}

async fn a_member_changes_its_token_leaves_without_the_leader_and_joins_again(
    bed: &Bed,
) -> Result<()> {
    let (mut leader, east) = pair(bed, POD_IP).await?;
    // On a busy machine the restart of its API server would cost it a lease.
    let _leading = leader.operator.start(&["--leader-elect=false"]).await?;
    let member = east.operator.start(&[]).await?;
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    east.add_gateway_node("a", "192.0.2.1").await?;
    east.await_imported("web", &["10.1.0.1"]).await?;
    leader
        .await_field(
            CLUSTER_SET,
            &format!("{COMMON}/set"),
            "/status/clusterStatuses/0/conditions/0/reason",
            "Connected",
        )
        .await?;

    let set_token = async |token: String| {
        east.patch(
            kinds::SECRET,
            "kube-system/antrea-mc-leader-token",
            json!({"stringData": {"token": token}}),
        )
        .await
    };
    set_token("revoked".to_owned()).await?;
    east.await_field(CLUSTER_SET, SET, "/status/conditions/0/message", "Disconnected from leader")
        .await?;
    assert_eq!(member.probe("/readyz").await?.0, 200);
    east.apply(&slice("app/web", 0, &["10.1.0.2"])).await?;
    east.await_imported("web", &["10.1.0.2"]).await?;
    let (import, address) =
        ("antrea-multicluster/app-web-endpoints", "/spec/endpoints/subsets/0/addresses/0/ip");
    leader.await_field(RESOURCE_IMPORT, import, address, "10.1.0.1").await?;
    let token = leader.token_of("east").await?;
    set_token(format!("{token}\n")).await?;
    leader.await_field(RESOURCE_IMPORT, import, address, "10.1.0.2").await?;
    assert!(!member.log().contains(&token));

    // In a Namespace without a ClusterSet, a second one deletes nothing.
    let mut astray = east.operator.clone();
    astray.env("KUBECONFIG", east.kubeconfig()).env("POD_NAMESPACE", "app");
    assert_eq!(astray.run(&["diff", "--webhook-bind-address=0"]).await?.success()?, "");

    let spec = east.get(CLUSTER_SET, SET).await?["spec"].take();
    let meanwhile = async {
        east.delete(CLUSTER_SET, SET).await?;
        east.await_names(CLUSTER_SET, &[]).await?;
        assert_eq!(east.get(kinds::EXPORT, "app/web").await?["status"]["conditions"], json!([]));
        assert!(
            !east.has(kinds::SERVICE, "app/antrea-mc-web").await?
                && !east.has(GATEWAY, "kube-system/a").await?
        );
        Ok(())
    };
    leader.cluster.restart_api_server(meanwhile).await?;
    leader.await_names(ANNOUNCE, &[]).await?;
    leader.await_names(RESOURCE_EXPORT, &[]).await?;
    east.apply(&CLUSTER_SET.object(SET, json!({"spec": spec}))).await?;
    east.await_imported("web", &["10.1.0.2"]).await?;

    // Removed by the leader, it comes back by itself.
    let old = leader.get(RESOURCE_EXPORT, "antrea-multicluster/east-app-web-service").await?;
    leader.delete(ANNOUNCE, "antrea-multicluster/member-announce-from-east").await?;
    let is_new = async || {
        Ok(
            leader.get(RESOURCE_EXPORT, "antrea-multicluster/east-app-web-service").await?["metadata"]
                ["uid"]
                != old["metadata"]["uid"],
        )
    };
    until_eq("a new export", true, is_new).await?;
    east.await_imported("web", &["10.1.0.2"]).await
}

async fn a_silent_member_is_not_ready_and_in_the_end_removed(bed: &Bed) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    let (then, a_day) = ("2020-01-01T00:00:00Z", 24 * 3600);
    let counted = json!({"after": then, "seconds": a_day}).to_string();
    let long_silent = json!({"touch-ts": then, "v1.antrea-mc-leader/silence": counted});
    for (id, annotations) in [("dead", long_silent), ("new", json!({}))] {
        let fields = json!({"metadata": {"annotations": annotations}, "clusterID": id, "clusterSetID": "set", "leaderClusterID": "leader"});
        leader
            .apply(&ANNOUNCE.object(&format!("{COMMON}/member-announce-from-{id}"), fields))
            .await?;
        let spec = json!({"clusterID": id, "kind": "Service", "namespace": "app", "name": id, "service": {"serviceSpec": {"ports": [{"port": 80}]}}});
        leader.apply(&RESOURCE_EXPORT.object(&format!("{COMMON}/{id}"), json!({"metadata": {"finalizers": ["resourceexport.finalizers.antrea.io"]}, "spec": spec}))).await?;
    }
    let operator = leader.operator.start(&["--member-timeout=6s"]).await?;
    let set = format!("{COMMON}/set");
    leader
        .await_field(CLUSTER_SET, &set, "/status/conditions/1/message", "not ready: dead")
        .await?;
    leader.await_field(CLUSTER_SET, &set, "/status/conditions/0/status", "True").await?;
    leader.await_names(ANNOUNCE, &["member-announce-from-new"]).await?;
    let late = json!({"spec": {"clusterID": "dead", "kind": "Service"}});
    leader.apply(&RESOURCE_EXPORT.object(&format!("{COMMON}/late"), late)).await?;
    leader.await_names(RESOURCE_EXPORT, &["new"]).await?;
    leader.await_field(CLUSTER_SET, &set, "/status/conditions/1/message", "not ready: new").await?;
    leader.await_names(RESOURCE_IMPORT, &["app-new-service"]).await?;
    // Its own clock may be far off.
    leader
        .patch(
            ANNOUNCE,
            &format!("{COMMON}/member-announce-from-new"),
            json!({"metadata": {"annotations": {"touch-ts": "2020-01-01T00:00:00Z"}}}),
        )
        .await?;
    leader.await_field(CLUSTER_SET, &set, "/status/readyClusters", 1).await?;

    // As a backup has them, heartbeats are old. The leader has seen only one of these stay away.
    operator.stop().await?;
    let metadata =
        json!({"annotations": {"touch-ts": then, "v1.antrea-mc-leader/silence": counted}});
    let fields = json!({"metadata": metadata, "clusterID": "witness"});
    let _operator = leader.operator.start(&["--member-timeout=1s"]).await?;
    leader.await_field(CLUSTER_SET, &set, "/status/readyClusters", 0).await?;
    leader
        .apply(&ANNOUNCE.object(&format!("{COMMON}/member-announce-from-witness"), fields))
        .await?;
    leader.await_names(ANNOUNCE, &["member-announce-from-new"]).await?;
    leader.await_names(RESOURCE_EXPORT, &["new"]).await
}
