//! Leaders that are away or have lost their memory, restores with new uids, and others' labels.

use anyhow::{Context, Result};
use k8s_openapi::jiff::Timestamp;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::antrea_mc::{AntreaCluster, COMMON};
use mc_e2e::kubean_infomanifest::objects::crd;
use mc_e2e::{Bed, Kind, eventually, kinds, until_eq};
use serde_json::{Value, json};

use super::{POD_IP, await_settled, await_status, follow, pair};

const SET: &str = "kube-system/set";
const WEB: &str = "app/antrea-mc-web";
const HELD: &str = "/metadata/labels/v1.antrea-mc-member~1held";
const LABELS: &str = "enableStretchedNetworkPolicy=true";

/// A restart then need not wait for a lease that a backup has put back.
const ALONE: &[&str] = &["--leader-elect=false"];

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        imports_outlive_a_leader_that_is_restored_or_installed_anew,
        an_import_outlives_a_withdrawal_that_only_the_backup_had_missed,
        exports_that_go_with_their_crd_or_namespace_are_not_withdrawn,
        own_endpoints_are_followed_while_the_leader_is_away,
        restored_objects_are_adopted_and_keep_the_labels_of_others,
    ]
}

async fn add_policy_kinds(member: &AntreaCluster) -> Result<()> {
    for kind in [POLICY, TIER] {
        member.add_crd(&crd(kind, &json!({}))).await?;
    }
    member.apply(&TIER.object("application", json!({"spec": {"priority": 250}}))).await.map(drop)
}

async fn export_policy(leader: &AntreaCluster, policy: Value) -> Result<()> {
    let spec = json!({"kind": "AntreaClusterNetworkPolicy", "name": "iso", "clusterNetworkPolicy": policy});
    leader
        .apply(&RESOURCE_EXPORT.object(&format!("{COMMON}/iso"), json!({"spec": spec})))
        .await
        .map(drop)
}

/// Runs a Pod labelled `app` in `member`, and returns its LabelIdentity in `importer`.
async fn identity(member: &AntreaCluster, importer: &AntreaCluster, app: &str) -> Result<Value> {
    member.apply(&kinds::SERVICE_ACCOUNT.object("app/default", json!({}))).await?;
    member.apply(&pod(&format!("app/{app}"), &json!({"app": app}))).await?;
    eventually("the identity", async || {
        let all = importer.list(LABEL_IDENTITY, "", "").await?;
        all.into_iter()
            .find(|it| it["spec"].to_string().contains(&format!("app={app}")))
            .context("none")
    })
    .await
}

async fn uids(half: &AntreaCluster, kinds: &[Kind<'_>]) -> Result<Vec<Value>> {
    let mut uids = Vec::new();
    for &kind in kinds {
        uids.extend(half.list(kind, "", "").await?.iter().map(|it| it["metadata"]["uid"].clone()));
    }
    Ok(uids)
}

async fn imports_outlive_a_leader_that_is_restored_or_installed_anew(bed: &Bed) -> Result<()> {
    let (mut leader, values) =
        (AntreaCluster::leader(bed, LABELS).await?, format!("{POD_IP},{LABELS}"));
    let (east, west) =
        tokio::try_join!(leader.member("east", &values), leader.member("west", &values))?;
    add_policy_kinds(&west).await?;
    let leading = leader.operator.start(ALONE).await?;
    let (exporting, importing) =
        (east.operator.start(ALONE).await?, west.operator.start(ALONE).await?);
    east.export("app/old", 80, &["10.1.9.1"]).await?;
    west.await_imported("old", &["10.1.9.1"]).await?;
    let snapshot = leader.snapshot().await?;
    let first = identity(&east, &west, "first").await?;
    east.add_gateway_node("a", "192.0.2.1").await?;
    export_policy(&leader, json!({"priority": 1})).await?;
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    west.await_imported("web", &["10.1.0.1"]).await?;
    let lost = [
        (kinds::SERVICE, WEB),
        (POLICY, "antrea-mc-iso"),
        (CLUSTER_INFO_IMPORT, "kube-system/east-clusterinfo"),
        (LABEL_IDENTITY, first["metadata"]["name"].as_str().unwrap()),
    ];
    for (kind, key) in lost.into_iter().chain([(kinds::IMPORT, "app/web")]) {
        west.await_object(kind, key).await?;
    }
    let lasting = [kinds::SERVICE, kinds::IMPORT, kinds::SLICE, CLUSTER_INFO_IMPORT];
    let before = uids(&west, &lasting).await?;

    // With east down, nothing that the backup lacks comes back by itself.
    exporting.stop().await?;
    leading.stop().await?;
    leader.cluster.restore(&snapshot).await?;
    let leading = leader.operator.start(ALONE).await?;
    for (kind, key) in lost {
        west.await_field(kind, key, HELD, "true").await?;
    }
    west.await_warning("app", "kubectl -n app delete service antrea-mc-web").await?;
    west.await_field(kinds::SERVICE, "app/antrea-mc-old", HELD, Value::Null).await?;
    assert_ne!(identity(&west, &west, "second").await?["spec"]["id"], first["spec"]["id"]);
    importing.stop().await?;
    let importing = west.operator.start(ALONE).await?;
    let await_held = async |count: f64| {
        until_eq("the held objects", count, async || importing.metric("mc_held_objects").await)
            .await
    };
    await_held(4.0).await?;
    // An unexported Service of the same name is not the cause.
    west.apply(&kinds::SERVICE.object("app/web", json!({"spec": {"ports": [{"port": 80}]}})))
        .await?;
    crate::mcs::await_broken(&west.operator, "app/web", "Hold", "delete service antrea-mc-web")
        .await?;
    west.delete(kinds::SERVICE, "app/web").await?;
    west.await_imported("web", &["10.1.0.1"]).await?;
    follow(&west, &await_status(&west, "ClusterNetworkPolicy antrea-mc-iso is held").await?)
        .await?;
    await_held(3.0).await?;
    let _exporting = east.operator.start(ALONE).await?;
    await_held(0.0).await?;
    assert_eq!(uids(&west, &lasting).await?, before);
    assert_eq!(identity(&east, &west, "first").await?["metadata"]["uid"], first["metadata"]["uid"]);

    // The CRDs go, as with upstream's manifest, and then the whole cluster does.
    west.export("app/web", 80, &["10.2.0.1"]).await?;
    for member in [&east, &west] {
        member.await_imported("web", &["10.1.0.1", "10.2.0.1"]).await?;
    }
    let before = [uids(&east, &lasting).await?, uids(&west, &lasting).await?];
    for plural in ["resourceimports", "resourceexports", "memberclusterannounces"] {
        leader.delete(kinds::CRD, &format!("{plural}.multicluster.crd.antrea.io")).await?;
    }
    west.await_field(CLUSTER_SET, SET, "/status/readyClusters", 0).await?;
    drop(leading);
    leader.cluster.wipe().await?;
    let leader = AntreaCluster::install_leader(leader.cluster, LABELS).await?;
    let _leading = leader.operator.start(ALONE).await?;
    let hand_token = async |member: &AntreaCluster| {
        let token = json!({"stringData": {"token": leader.token_of(&member.name).await?}});
        member.patch(kinds::SECRET, "kube-system/antrea-mc-leader-token", token).await
    };
    hand_token(&west).await?;
    west.await_field(kinds::SERVICE, "app/antrea-mc-old", HELD, "true").await?;
    // East's endpoint stays beside the import that west alone has brought back.
    west.apply(&slice("app/web", 0, &["10.2.0.2"])).await?;
    west.await_field(kinds::SERVICE, WEB, HELD, Value::Null).await?;
    west.await_imported("web", &["10.1.0.1", "10.2.0.2"]).await?;
    hand_token(&east).await?;
    await_held(0.0).await?;
    east.await_field(kinds::SERVICE, "app/antrea-mc-old", HELD, Value::Null).await?;
    assert_eq!([uids(&east, &lasting).await?, uids(&west, &lasting).await?], before);

    east.delete(kinds::EXPORT, "app/old").await?;
    west.await_absence(kinds::SERVICE, "app/antrea-mc-old").await
}

async fn an_import_outlives_a_withdrawal_that_only_the_backup_had_missed(bed: &Bed) -> Result<()> {
    let mut leader = AntreaCluster::leader(bed, "").await?;
    let (east, west) =
        tokio::try_join!(leader.member("east", POD_IP), leader.member("west", POD_IP))?;
    let leading = leader.operator.start(ALONE).await?;
    let (exporting, _importing) =
        (east.operator.start(ALONE).await?, west.operator.start(ALONE).await?);
    west.export("app/web", 80, &["10.2.0.1"]).await?;
    west.await_imported("web", &["10.2.0.1"]).await?;
    let snapshot = leader.snapshot().await?;
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    west.await_imported("web", &["10.1.0.1", "10.2.0.1"]).await?;
    west.delete(kinds::EXPORT, "app/web").await?;
    west.await_imported("web", &["10.1.0.1"]).await?;
    // A new import brings a heartbeat, by which west will know of the restore.
    east.export("app/new", 80, &["10.1.9.1"]).await?;
    west.await_imported("new", &["10.1.9.1"]).await?;
    let uid = west.get(kinds::SERVICE, WEB).await?["metadata"]["uid"].clone();

    // West withdraws again what the backup has of it, and east is not there to export.
    exporting.stop().await?;
    leading.stop().await?;
    leader.cluster.restore(&snapshot).await?;
    let _leading = leader.operator.start(ALONE).await?;
    west.await_field(kinds::SERVICE, WEB, HELD, "true").await?;
    let _exporting = east.operator.start(ALONE).await?;
    west.await_field(kinds::SERVICE, WEB, HELD, Value::Null).await?;
    west.await_imported("web", &["10.1.0.1"]).await?;
    assert_eq!(west.get(kinds::SERVICE, WEB).await?["metadata"]["uid"], uid);
    Ok(())
}

async fn exports_that_go_with_their_crd_or_namespace_are_not_withdrawn(bed: &Bed) -> Result<()> {
    const CRD: &str = "resourceexports.multicluster.crd.antrea.io";
    let leader = AntreaCluster::leader(bed, "").await?;
    let (east, west) =
        tokio::try_join!(leader.member("east", POD_IP), leader.member("west", POD_IP))?;
    let leading = leader.operator.start(ALONE).await?;
    let (exporting, _importing) =
        (east.operator.start(ALONE).await?, west.operator.start(ALONE).await?);
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    west.export("app/web", 80, &["10.2.0.1"]).await?;
    for member in [&east, &west] {
        member.await_imported("web", &["10.1.0.1", "10.2.0.1"]).await?;
    }
    let import = async || leader.get(RESOURCE_IMPORT, &format!("{COMMON}/app-web-endpoints")).await;
    let (before, mut crd) = (import().await?["spec"].take(), leader.get(kinds::CRD, CRD).await?);

    exporting.stop().await?;
    leader.delete(kinds::CRD, CRD).await?;
    leader.await_absence(kinds::CRD, CRD).await?;
    assert_eq!(import().await?["spec"], before);

    // West exports again at once, and east is still away.
    crd["metadata"] = json!({"name": CRD, "annotations": crd["metadata"]["annotations"]});
    let created = import().await?["metadata"]["creationTimestamp"].take();
    let created: Timestamp = serde_json::from_value(created)?;
    eventually("a later second", async || {
        (Timestamp::now().as_second() > created.as_second()).then_some(()).context("not yet")
    })
    .await?;
    leader.add_crd(&crd).await?;
    let export_of = |member: &str| format!("{COMMON}/{member}-app-web-endpoints");
    let outcome = "/status/conditions/0/type";
    leader.await_field(RESOURCE_EXPORT, &export_of("west"), outcome, "Succeeded").await?;
    assert_eq!(import().await?["spec"], before);
    let _exporting = east.operator.start(ALONE).await?;
    leader.await_field(RESOURCE_EXPORT, &export_of("east"), outcome, "Succeeded").await?;

    // No controller empties a Namespace here, so the test does.
    east.export("app/new", 80, &["10.1.9.1"]).await?;
    west.await_imported("new", &["10.1.9.1"]).await?;
    leader.delete(kinds::NAMESPACE, COMMON).await?;
    let export = format!("{COMMON}/east-app-new-endpoints");
    leader.delete(RESOURCE_EXPORT, &export).await?;
    leader.await_absence(RESOURCE_EXPORT, &export).await?;
    leading.await_log("the Namespace antrea-multicluster is being deleted").await?;
    leader.get(RESOURCE_IMPORT, &format!("{COMMON}/app-new-endpoints")).await.map(drop)
}

async fn own_endpoints_are_followed_while_the_leader_is_away(bed: &Bed) -> Result<()> {
    let mut leader = AntreaCluster::leader(bed, "").await?;
    let (east, west) =
        tokio::try_join!(leader.member("east", POD_IP), leader.member("west", POD_IP))?;
    let leading = leader.start_with_webhooks(ALONE).await?;
    let (member, _other) = (east.operator.start(ALONE).await?, west.operator.start(ALONE).await?);
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    west.export("app/web", 80, &["10.2.0.1"]).await?;
    east.await_imported("web", &["10.1.0.1", "10.2.0.1"]).await?;
    let roll_out = async |pod: &str| east.apply(&slice("app/web", 0, &[pod])).await;

    // First only its operator is down, whose webhooks then refuse every export.
    leading.stop().await?;
    roll_out("10.1.0.2").await?;
    east.await_imported("web", &["10.1.0.2", "10.2.0.1"]).await?;
    let meanwhile = async {
        roll_out("10.1.0.3").await?;
        east.await_imported("web", &["10.1.0.3", "10.2.0.1"]).await?;
        member.stop().await?;
        roll_out("10.1.0.4").await?;
        let _member = east.operator.start(ALONE).await?;
        east.await_imported("web", &["10.1.0.4", "10.2.0.1"]).await
    };
    leader.cluster.restart_api_server(meanwhile).await?;
    let _operators = (leader.start_with_webhooks(ALONE).await?, east.operator.start(ALONE).await?);
    for member in [&west, &east] {
        member.await_imported("web", &["10.1.0.4", "10.2.0.1"]).await?;
    }
    await_settled(&east, &["--endpoint-ip-type=PodIP"]).await
}

async fn restored_objects_are_adopted_and_keep_the_labels_of_others(bed: &Bed) -> Result<()> {
    let (leader, east) = pair(bed, POD_IP).await?;
    add_policy_kinds(&east).await?;
    let start =
        async || anyhow::Ok([leader.operator.start(&[]).await?, east.operator.start(&[]).await?]);
    let operators = start().await?;
    let settle = async || {
        await_settled(&leader, &[]).await?;
        await_settled(&east, &["--endpoint-ip-type=PodIP"]).await
    };
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    east.add_gateway_node("a", "192.0.2.1").await?;
    export_policy(&leader, json!({"priority": 1, "ingress": [{"action": "Drop"}]})).await?;
    east.await_imported("web", &["10.1.0.1"]).await?;
    east.await_object(POLICY, "antrea-mc-iso").await?;
    settle().await?;
    for operator in operators {
        operator.stop().await?;
    }

    let of_leader = [CLUSTER_SET, ANNOUNCE, RESOURCE_EXPORT, RESOURCE_IMPORT];
    let of_member =
        [CLUSTER_SET, GATEWAY, POLICY, kinds::SERVICE, kinds::SLICE, kinds::IMPORT, kinds::EXPORT];
    let sides = [(&leader, &of_leader[..]), (&east, &of_member[..])];
    let marks = json!({"theirs.test/mark": "kept"});
    let mut restored = Vec::new();
    for (half, kinds) in sides {
        let is_chosen = |object: &Value| {
            !["kubernetes", "antrea-mc-webhook-service"]
                .iter()
                .any(|name| object["metadata"]["name"] == *name)
        };
        half.recreate(kinds, is_chosen).await?;
        for &kind in kinds {
            for object in half.list(kind, "", "").await?.iter().filter(|object| is_chosen(object)) {
                let parts = ["namespace", "name"].map(|part| object["metadata"][part].as_str());
                let key = Vec::from_iter(parts.into_iter().flatten()).join("/");
                let patch = json!({"metadata": {"labels": marks, "annotations": marks}});
                restored.push((half, kind, key.clone(), half.patch(kind, &key, patch).await?));
            }
        }
    }
    let _operators = start().await?;
    settle().await?;
    let service = east.get(kinds::SERVICE, WEB).await?;
    let slices = east.list(kinds::SLICE, "app", "kubernetes.io/service-name=antrea-mc-web").await?;
    assert_eq!(slices[0]["metadata"]["ownerReferences"][0]["uid"], service["metadata"]["uid"]);

    // Each of them is written once more.
    let ports = json!([{"name": "http", "port": 81, "targetPort": 8080}]);
    east.patch(kinds::SERVICE, "app/web", json!({"spec": {"ports": ports}})).await?;
    east.patch(kinds::SLICE, "app/web-0", json!({"endpoints": [{"addresses": ["10.1.0.2"]}]}))
        .await?;
    east.add_gateway_node("a", "192.0.2.2").await?;
    let dropped = json!({"spec": {"clusterNetworkPolicy": {"ingress": null}}});
    leader.patch(RESOURCE_EXPORT, &format!("{COMMON}/iso"), dropped).await?;
    east.await_field(POLICY, "antrea-mc-iso", "/spec", json!({"priority": 1})).await?;
    east.await_field(kinds::IMPORT, "app/web", "/spec/ports/0/port", 81).await?;
    east.await_imported("web", &["10.1.0.2"]).await?;
    settle().await?;
    for (half, kind, key, old) in &restored {
        let kept = |object: &Value| {
            let metadata = &object["metadata"];
            json!([
                metadata["uid"],
                metadata["labels"]["theirs.test/mark"],
                metadata["annotations"]["theirs.test/mark"]
            ])
        };
        assert_eq!(kept(&half.get(*kind, key).await?), kept(old), "{} {key}", kind.1);
    }

    // A ClusterSet that goes with its CRD is no order to leave.
    let set_crd = "clustersets.multicluster.crd.antrea.io";
    east.delete(kinds::CRD, set_crd).await?;
    east.await_absence(kinds::CRD, set_crd).await?;
    east.await_field(kinds::SERVICE, WEB, "/metadata/uid", service["metadata"]["uid"].clone())
        .await?;
    assert!(east.has(GATEWAY, "kube-system/a").await?);
    assert!(leader.has(ANNOUNCE, &format!("{COMMON}/member-announce-from-east")).await?);
    Ok(())
}
