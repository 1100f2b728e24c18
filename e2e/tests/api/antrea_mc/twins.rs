//! Two clusters with one ID, and one cluster that only looks like two.

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::antrea_mc::{AntreaCluster, COMMON, SYSTEM};
use mc_e2e::{Bed, eventually, kinds, until_eq};
use serde_json::{Value, json};

use super::{POD_IP, await_settled, await_status, follow, pair};

const SET: &str = "kube-system/set";
const OF_EAST: &str = "antrea-multicluster/member-announce-from-east";
const EXPORT: &str = "antrea-multicluster/east-app-web-endpoints";
const ADDRESS: &str = "/spec/endpoints/subsets/0/addresses/0/ip";
const REFUSAL: &str = "another cluster has the ID east";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_copy_and_a_clone_harm_nothing_and_a_rebuilt_cluster_takes_over_when_told,
        upstreams_member_is_respected_and_a_restored_member_is_no_twin,
    ]
}

/// Exports `name`, which takes a heartbeat to import.
async fn export_and_import(east: &AntreaCluster, name: &str) -> Result<()> {
    east.export(&format!("app/{name}"), 80, &["10.1.0.1"]).await?;
    east.await_imported(name, &["10.1.0.1"]).await
}

async fn a_copy_and_a_clone_harm_nothing_and_a_rebuilt_cluster_takes_over_when_told(
    bed: &Bed,
) -> Result<()> {
    let (leader, east) = pair(bed, POD_IP).await?;
    let copy = leader.member_named("copy", "east", POD_IP).await?;
    let (_leading, first) =
        (leader.start_with_webhooks(&[]).await?, east.operator.start(&[]).await?);
    export_and_import(&east, "web").await?;
    let snapshot = east.snapshot().await?;
    export_and_import(&east, "db").await?;
    let clone = east.cloned_from("clone", &snapshot).await?;
    clone.apply(&slice("app/web", 0, &["10.3.0.1"])).await?;
    await_settled(&leader, &[]).await?;
    let exports = async || leader.list(RESOURCE_EXPORT, "", "").await;
    let (before, announce) = (exports().await?, leader.get(ANNOUNCE, OF_EAST).await?);

    let _copy = copy.operator.start(&[]).await?;
    let cloned = clone.operator.start(&["--leader-elect=false"]).await?;
    for twin in [&copy, &clone] {
        let reason = "/status/clusterStatuses/0/conditions/1/reason";
        until_eq("the twin's refusal", json!("DuplicateClusterID"), async || {
            assert_eq!(exports().await?, before);
            Ok(json!(twin.get(CLUSTER_SET, SET).await?.pointer(reason)))
        })
        .await?;
        twin.await_warning(SYSTEM, REFUSAL).await?;
    }
    east.await_warning(SYSTEM, "a second cluster is using the ID east").await?;
    await_status(&east, "a second cluster is using the ID east").await?;
    await_status(&leader, "two clusters are using the ID east").await?;
    let diff = copy.operator.run(&["diff"]).await?;
    assert!(diff.code == Some(2) && diff.stderr.contains(REFUSAL), "{diff:?}");

    clone.delete(CLUSTER_SET, SET).await?;
    cloned.await_log("the leader has nothing more of this cluster").await?;
    drop((cloned, clone));
    let live = leader.get(ANNOUNCE, OF_EAST).await?;
    assert_eq!(live["metadata"]["uid"], announce["metadata"]["uid"]);
    assert_eq!((&live["metadata"]["deletionTimestamp"], exports().await?), (&Value::Null, before));

    // A restart does not wait, whoever else is waiting.
    drop(first);
    let first = east.operator.start(&["--leader-elect=false"]).await?;
    east.apply(&slice("app/web", 0, &["10.1.0.2"])).await?;
    leader.await_field(RESOURCE_EXPORT, EXPORT, ADDRESS, "10.1.0.2").await?;
    assert_eq!(first.logged("not connected to the leader"), [""; 0]);

    first.stop().await?;
    let export = leader.get(RESOURCE_EXPORT, EXPORT).await?;
    copy.export("app/web", 80, &["10.4.0.1"]).await?;
    follow(&copy, &await_status(&copy, REFUSAL).await?).await?;
    leader.await_field(RESOURCE_EXPORT, EXPORT, ADDRESS, "10.4.0.1").await?;
    leader
        .await_field(RESOURCE_EXPORT, EXPORT, "/metadata/uid", export["metadata"]["uid"].clone())
        .await?;
    copy.await_field(
        CLUSTER_SET,
        SET,
        "/metadata/annotations/v1.antrea-mc-member~1take-over",
        Value::Null,
    )
    .await?;

    // Now it is the first that is the newcomer.
    let _first = east.operator.start(&["--leader-elect=false"]).await?;
    await_status(&east, REFUSAL).await?;
    leader.await_field(RESOURCE_EXPORT, EXPORT, ADDRESS, "10.4.0.1").await
}

/// No leader's operator runs at first, so nothing here depends on whose that is.
async fn upstreams_member_is_respected_and_a_restored_member_is_no_twin(bed: &Bed) -> Result<()> {
    let (leader, mut east) = pair(bed, POD_IP).await?;
    let ids = json!({"clusterID": "east", "clusterSetID": "set", "leaderClusterID": "leader"});
    leader.apply(&ANNOUNCE.object(OF_EAST, ids)).await?;
    let labels = json!({"sourceClusterID": "east", "sourceKind": "Service"});
    let spec = json!({"clusterID": "east", "kind": "Service", "namespace": "app", "name": "old", "service": {"serviceSpec": {"ports": [{"port": 80}]}}});
    let theirs = format!("{COMMON}/east-app-old-service");
    leader
        .apply(
            &RESOURCE_EXPORT.object(&theirs, json!({"metadata": {"labels": labels}, "spec": spec})),
        )
        .await?;
    let member = east.operator.start(&[]).await?;
    eventually("the refusal", async || {
        // Upstream's member moves only this.
        let stamp =
            json!({"metadata": {"annotations": {"touch-ts": format!("{:.0}", Timestamp::now())}}});
        leader.patch(ANNOUNCE, OF_EAST, stamp).await?;
        assert!(leader.has(RESOURCE_EXPORT, &theirs).await?, "the newcomer deleted an export");
        ensure!(!member.logged(REFUSAL).is_empty());
        Ok(())
    })
    .await?;

    // The leader may merely have lost the other's announce, so the ID is free only when we say so.
    leader.delete(RESOURCE_EXPORT, &theirs).await?;
    leader.delete(ANNOUNCE, OF_EAST).await?;
    let diff = east.operator.run(&["diff"]).await?;
    assert!(diff.code == Some(2) && diff.stderr.contains(REFUSAL), "{diff:?}");
    follow(&east, &await_status(&east, REFUSAL).await?).await?;
    let _leading = leader.operator.start(&[]).await?;
    export_and_import(&east, "web").await?;

    let snapshot = east.snapshot().await?;
    export_and_import(&east, "db").await?;
    let [export, service] = [
        leader.get(RESOURCE_EXPORT, EXPORT).await?,
        east.get(kinds::SERVICE, "app/antrea-mc-web").await?,
    ];
    member.stop().await?;
    east.cluster.restore(&snapshot).await?;
    let member = east.operator.start(&["--leader-elect=false"]).await?;
    east.apply(&slice("app/web", 0, &["10.1.0.2"])).await?;
    leader.await_field(RESOURCE_EXPORT, EXPORT, ADDRESS, "10.1.0.2").await?;
    assert_eq!(member.logged(REFUSAL), [""; 0]);
    assert_eq!(
        leader.get(RESOURCE_EXPORT, EXPORT).await?["metadata"]["uid"],
        export["metadata"]["uid"]
    );
    assert_eq!(east.get(kinds::SERVICE, "app/antrea-mc-web").await?, service);
    Ok(())
}
