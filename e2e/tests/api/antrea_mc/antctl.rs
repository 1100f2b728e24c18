//! A ClusterSet that is managed with Antrea's own `antctl mc`.

use std::path::PathBuf;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::antrea_mc::{AntreaCluster, COMMON, SYSTEM};
use mc_e2e::{Bed, Cluster, ClusterOptions, Kind, Launcher, kinds, run};
use serde_json::json;

use super::pair;

const PEER: &str = "UPSTREAM_ANTCTL";
const ROLE: Kind = Kind("rbac.authorization.k8s.io/v1", "Role");

pub(super) fn all() -> Vec<Trial> {
    let mut all =
        crate::tests![crate::CLUSTERS => the_role_of_its_tokens_is_made_unless_antrea_has];
    all.extend(
        crate::tests![&[Launcher::BINARIES, PEER] => it_sets_up_shows_and_removes_a_cluster_set],
    );
    all
}

async fn the_role_of_its_tokens_is_made_unless_antrea_has(bed: &Bed) -> Result<()> {
    let key = &format!("{COMMON}/antrea-mc-member-cluster-role");
    let (leader, _east) = pair(bed, "").await?;
    let ours = leader.get(ROLE, &format!("{COMMON}/antrea-mc-leader-members")).await?;
    assert_eq!(leader.get(ROLE, key).await?["rules"], ours["rules"]);

    let taken_over = Cluster::start(bed, "taken-over", ClusterOptions::default()).await?;
    taken_over.add_namespace(COMMON).await?;
    let theirs = taken_over.apply(&ROLE.object(key, json!({}))).await?;
    assert_eq!(AntreaCluster::install_leader(taken_over, "").await?.get(ROLE, key).await?, theirs);
    Ok(())
}

async fn it_sets_up_shows_and_removes_a_cluster_set(bed: &Bed) -> Result<()> {
    let antctl = async |cluster: &Cluster, line: &str| {
        let mut command = bed.command(&PathBuf::from(std::env::var_os(PEER).unwrap()));
        command.env("KUBECONFIG", cluster.kubeconfig()).current_dir(bed.dir());
        run(command.arg("mc").args(line.split(' '))).await?.success()
    };
    let hub = Cluster::start(bed, "leader", ClusterOptions::default()).await?;
    let _tokens = hub.run_token_controller().await?;
    let leader = AntreaCluster::install(hub, "antrea-mc-leader", COMMON, &[]).await?;
    let east = Cluster::start(bed, "east", ClusterOptions::default()).await?;
    let east = AntreaCluster::install(
        east,
        "antrea-mc-member",
        SYSTEM,
        &["--set=leader.secret=east-token"],
    )
    .await?;
    let _operators = (leader.operator.start(&[]).await?, east.operator.start(&[]).await?);

    let on_leader = async |line: &str| antctl(&leader, &format!("{line} -n {COMMON}")).await;
    on_leader("init --clusterset set --clusterid hub -j join.yaml").await?;
    on_leader("create membertoken east-token --cluster-id east -o token.yaml").await?;
    let join = "join --clusterid east --config-file join.yaml --token-secret-file token.yaml";
    antctl(&east, &format!("{join} -n {SYSTEM}")).await?;
    east.add_namespace("app").await?;
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    east.await_object(kinds::IMPORT, "app/web").await?;
    leader.await_field(CLUSTER_SET, &format!("{COMMON}/set"), "/status/readyClusters", 1).await?;
    for (kind, shown) in [
        ("clusterset", "east"),
        ("resourceexport", "east-app-web-service"),
        ("resourceimport", "app-web-service"),
        ("membertoken", "east-token"),
        ("joinconfig", "leaderClusterID: hub"),
    ] {
        let table = on_leader(&format!("get {kind}")).await?;
        assert!(table.contains(shown), "{table}");
    }

    antctl(&east, &format!("leave --clusterset set -n {SYSTEM}")).await?;
    east.await_names(CLUSTER_SET, &[]).await?;
    leader.await_names(RESOURCE_EXPORT, &[]).await?;
    on_leader("delete membertoken east-token").await?;
    on_leader("destroy --clusterset set").await?;
    leader.await_names(CLUSTER_SET, &[]).await
}
