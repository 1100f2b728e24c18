//! The leader's webhooks, with members' real tokens.

use std::path::Path;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::antrea_mc::{AntreaCluster, COMMON};
use mc_e2e::programs::Program;
use mc_e2e::{Bed, Output, Release, eventually, kinds, run, until_eq};
use serde_json::{Value, json};

use super::{await_status, follow};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_member_can_touch_only_its_own,
        members_stay_apart_through_an_uninstall_and_a_new_install,
        one_members_large_exports_keep_the_leader_within_its_charts_memory,
        old_tokens_work_and_only_a_member_that_is_silent_and_spare_is_removed,
    ]
}

fn export_of(member: &str) -> Value {
    let labels = json!({"sourceClusterID": member, "sourceKind": "Service", "sourceNamespace": "app", "sourceName": "web"});
    let spec = json!({"clusterID": member, "kind": "Service", "namespace": "app", "name": "web", "service": {"serviceSpec": {"ports": [{"port": 80}]}}});
    let metadata = json!({"labels": labels, "finalizers": ["resourceexport.antrea.io/finalizer"]});
    RESOURCE_EXPORT.object(
        &format!("{COMMON}/{member}-app-web-service"),
        json!({"metadata": metadata, "spec": spec}),
    )
}

fn endpoints_of(member: &str, name: &str, pods: u32, ports: u16) -> Value {
    let addresses = Value::from_iter(addresses(0, pods).iter().map(|ip| json!({"ip": ip})));
    let ports = (1..=ports).map(|port| json!({"name": format!("p{port}"), "port": port}));
    let subsets = json!([{"addresses": addresses, "ports": Value::from_iter(ports)}]);
    let labels = json!({"sourceClusterID": member, "sourceKind": "Endpoints", "sourceNamespace": "app", "sourceName": name});
    let spec = json!({"clusterID": member, "kind": "Endpoints", "namespace": "app", "name": name, "endpoints": {"subsets": subsets}});
    let metadata = json!({"labels": labels, "finalizers": ["resourceexport.antrea.io/finalizer"]});
    RESOURCE_EXPORT.object(
        &format!("{COMMON}/{member}-app-{name}-endpoints"),
        json!({"metadata": metadata, "spec": spec}),
    )
}

/// Runs `kubectl <verb> -f <object>` with the kubeconfig `who`.
async fn kubectl(leader: &AntreaCluster, who: &Path, verb: &str, object: &Value) -> Result<Output> {
    let file = who.with_file_name("object.json");
    std::fs::write(&file, object.to_string())?;
    let mut kubectl = leader.tool(Program::Kubectl)?;
    run(kubectl.env("KUBECONFIG", who).args(verb.split(' ')).arg("-f").arg(file)).await
}

fn announce_of(member: &str) -> Value {
    ANNOUNCE.object(
        &format!("{COMMON}/member-announce-from-{member}"),
        json!({"clusterID": member, "clusterSetID": "set", "leaderClusterID": "leader"}),
    )
}

fn with(mut object: Value, pointer: &str, value: impl Into<Value>) -> Value {
    *object.pointer_mut(pointer).unwrap() = value.into();
    object
}

async fn a_member_can_touch_only_its_own(bed: &Bed) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    let _operator = leader.start_with_webhooks(&["--member-quota=1"]).await?;
    let (east, west) = (
        leader.kubeconfig_for("east", &leader.token_of("east").await?)?,
        leader.kubeconfig_for("west", &leader.token_of("west").await?)?,
    );
    // `expected` is empty for what must be allowed.
    let check = async |who: &Path, verb: &str, object: Value, expected: &str| {
        let done = kubectl(&leader, who, verb, &object).await?;
        assert!(
            (done.code == Some(0)) == expected.is_empty() && done.stderr.contains(expected),
            "{verb} {object}: {done:?}"
        );
        anyhow::Ok(())
    };
    check(&west, "create", export_of("west"), "").await?;
    check(&west, "create", announce_of("west"), "").await?;
    let patch = |patch: Value| format!("patch --type=merge -p={patch}");
    let own = || export_of("east");
    for (verb, object, expected) in [
        ("delete".to_owned(), export_of("west"), "not its own"),
        (patch(json!({"spec": {"clusterID": "east"}})), export_of("west"), "not its own"),
        ("create".to_owned(), export_of("north"), "spec.clusterID must be east"),
        (
            "create".to_owned(),
            with(own(), "/metadata/name", "west-app-api-service"),
            "must be named east-app-web-service",
        ),
        (
            "create".to_owned(),
            with(own(), "/metadata/labels/sourceClusterID", "west"),
            "the label sourceClusterID=east",
        ),
        (
            "create".to_owned(),
            with(own(), "/metadata/labels/sourceName", "api"),
            "the label sourceName=web",
        ),
        (
            "create".to_owned(),
            with(own(), "/metadata/finalizers", json!([])),
            "must have the finalizer",
        ),
        (
            "create".to_owned(),
            with(own(), "/spec/kind", "AntreaClusterNetworkPolicy"),
            "may not export that kind",
        ),
        ("create".to_owned(), with(own(), "/spec/service", json!({})), "lacks the Service's ports"),
        ("create".to_owned(), endpoints_of("east", "web", 9000, 1), "more than 1 MiB of memory"),
        ("create".to_owned(), endpoints_of("east", "web", 500, 500), "more than 200000"),
        ("create".to_owned(), own(), ""),
        (patch(json!({"metadata": {"finalizers": null}})), own(), "must have the finalizer"),
        (patch(json!({"spec": {"name": "api"}})), own(), "cannot change"),
        ("delete".to_owned(), own(), ""),
        ("delete".to_owned(), announce_of("west"), "may speak for west"),
        ("create".to_owned(), announce_of("north"), "may speak for north"),
        (
            "create".to_owned(),
            with(announce_of("east"), "/clusterSetID", "other"),
            "the ClusterSet here is set",
        ),
        (
            "create".to_owned(),
            with(announce_of("east"), "/metadata/name", "other"),
            "must be named",
        ),
        ("create".to_owned(), announce_of("east"), ""),
        (patch(json!({"leaderClusterID": "other"})), announce_of("east"), "IDs cannot change"),
        ("delete".to_owned(), announce_of("east"), ""),
    ] {
        check(&east, &verb, object, expected).await?;
    }
    let tied =
        json!({"metadata": {"annotations": {"multicluster.antrea.io/cluster-id": "east-1"}}});
    leader.apply(&kinds::SERVICE_ACCOUNT.object(&format!("{COMMON}/other"), tied)).await?;
    check(&east, "create", announce_of("east"), "could have the same names").await?;

    let set = leader.get(CLUSTER_SET, &format!("{COMMON}/set")).await?;
    let admin = leader.kubeconfig();
    check(admin, "delete", set.clone(), "it still has members: west").await?;
    check(
        admin,
        &patch(json!({"spec": {"clusterID": "other"}})),
        set.clone(),
        "spec.clusterID cannot change",
    )
    .await?;
    check(
        admin,
        "create",
        CLUSTER_SET.object(&format!("{COMMON}/second"), json!({"spec": set["spec"]})),
        "already",
    )
    .await?;
    check(admin, "delete", announce_of("west"), "").await?;
    leader.await_names(RESOURCE_EXPORT, &[]).await
}

async fn members_stay_apart_through_an_uninstall_and_a_new_install(bed: &Bed) -> Result<()> {
    let mut leader = AntreaCluster::leader(bed, "").await?;
    let operator = leader.start_with_webhooks(&[]).await?;
    let east = leader.kubeconfig_for("east", &leader.token_of("east").await?)?;
    let theirs = leader.apply(&export_of("west")).await?;
    let is_refused = async |leader: &AntreaCluster, words: &str| {
        let done = kubectl(leader, &east, "delete --wait=false", &export_of("west")).await?;
        assert!(done.code == Some(1) && done.stderr.contains(words), "{done:?}");
        anyhow::Ok(())
    };
    let uninstall = async |leader: &AntreaCluster| {
        let args = ["uninstall", "antrea-mc-leader", "--namespace", COMMON];
        run(leader.tool(Program::Helm)?.args(args)).await?.success()
    };
    operator.stop().await?;
    uninstall(&leader).await?;
    is_refused(&leader, "failed calling webhook").await?;

    // Helm adopts this Service, so the API server never dials a made-up address.
    let release = json!({"meta.helm.sh/release-name": "antrea-mc-leader", "meta.helm.sh/release-namespace": COMMON});
    let metadata =
        json!({"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": release});
    let spec = json!({"type": "ExternalName", "externalName": "localhost"});
    let service = format!("{COMMON}/antrea-mc-webhook-service");
    leader
        .apply(&kinds::SERVICE.object(&service, json!({"metadata": metadata, "spec": spec})))
        .await?;
    let helm_args = &["--set=clusterSet.name=set,clusterSet.clusterID=leader,members={east,west}"];
    let release = Release { operator: "antrea-mc-leader", namespace: COMMON, helm_args };
    leader.operator = release.install(&leader).await?;
    is_refused(&leader, "failed calling webhook").await?;
    let operator = leader.start_with_webhooks(&[]).await?;
    is_refused(&leader, "not its own").await?;

    // The docs' way to remove it for good.
    operator.stop().await?;
    uninstall(&leader).await?;
    let ours = "app.kubernetes.io/instance=antrea-mc-leader";
    follow(&leader, &format!("kubectl -n {COMMON} delete roles,rolebindings --selector {ours}"))
        .await?;
    let (_, webhooks) = &leader.configurations()[0];
    follow(&leader, &format!("kubectl delete validatingwebhookconfiguration {webhooks}")).await?;
    is_refused(&leader, "is forbidden").await?;
    let live = leader.get(RESOURCE_EXPORT, &format!("{COMMON}/west-app-web-service")).await?;
    assert_eq!(live["metadata"]["uid"], theirs["metadata"]["uid"]);
    assert_eq!(live["metadata"]["deletionTimestamp"], Value::Null);
    Ok(())
}

async fn old_tokens_work_and_only_a_member_that_is_silent_and_spare_is_removed(
    bed: &Bed,
) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    // As before Antrea 2.7, east's account is tied to no member.
    let untied = json!({"metadata": {"annotations": {"multicluster.antrea.io/cluster-id": null}}});
    leader
        .patch(kinds::SERVICE_ACCOUNT, &format!("{COMMON}/antrea-mc-member-east"), untied)
        .await?;
    for member in ["east", "refused", "silent", "sole"] {
        leader.apply(&announce_of(member)).await?;
    }
    for (member, name) in [("east", "web"), ("silent", "web"), ("sole", "web"), ("sole", "db")] {
        leader.apply(&endpoints_of(member, name, 1, 1)).await?;
    }
    let flags = ["--member-timeout=4s", "--remove-member-after=16s"];
    let operator = leader.start_with_webhooks(&flags).await?;
    let (shared, wrong) = (
        leader.kubeconfig_for("east", &leader.token_of("east").await?)?,
        leader.kubeconfig_for("west", &leader.token_of("west").await?)?,
    );
    let beat = async |who, member| {
        let stamp = json!({"touch-ts": k8s_openapi::jiff::Timestamp::now()});
        let verb = format!("patch --type=merge -p={}", json!({"metadata": {"annotations": stamp}}));
        kubectl(&leader, who, &verb, &announce_of(member)).await
    };
    eventually("the silent members' end", async || {
        beat(&shared, "east").await?.success().unwrap();
        let refusal = beat(&wrong, "refused").await?;
        assert!(refusal.stderr.contains("may speak for refused"), "{refusal:?}");
        for (kind, name) in
            [(ANNOUNCE, "member-announce-from-silent"), (RESOURCE_EXPORT, "sole-app-web-endpoints")]
        {
            ensure!(!leader.has(kind, &format!("{COMMON}/{name}")).await?, "{name} is there");
        }
        Ok(())
    })
    .await?;
    let left = ["east", "refused", "sole"].map(|member| format!("member-announce-from-{member}"));
    leader.await_names(ANNOUNCE, &left.each_ref().map(String::as_str)).await?;
    leader
        .await_names(RESOURCE_EXPORT, &["east-app-web-endpoints", "sole-app-db-endpoints"])
        .await?;
    assert_eq!(operator.metric("mc_held_objects").await?, 1.0);
    for words in
        ["no ServiceAccount is tied to the member east", "heartbeats of refused are refused"]
    {
        leader.await_warning(COMMON, words).await?;
        await_status(&leader, words).await?;
    }
    leader.await_warning(COMMON, "the member sole has long been silent").await?;
    follow(&leader, &await_status(&leader, "the member sole has long been silent").await?).await?;
    leader.await_absence(RESOURCE_EXPORT, &format!("{COMMON}/sole-app-db-endpoints")).await?;

    // The old token cannot remove a member that has its own. An old member exports as it did.
    kubectl(&leader, &wrong, "create", &announce_of("west")).await?.success()?;
    let refusal = kubectl(&leader, &shared, "delete", &announce_of("west")).await?;
    assert!(refusal.stderr.contains("may speak for west"), "{refusal:?}");
    let info = json!({"clusterID": "west", "serviceCIDR": "10.97.0.0/16", "gatewayInfos": [{"gatewayIP": "192.0.2.1"}]});
    let spec =
        json!({"clusterID": "west", "kind": "ClusterInfo", "name": "west", "clusterInfo": info});
    let metadata = json!({"finalizers": ["resourceexport.finalizers.antrea.io"]});
    let unlabelled = RESOURCE_EXPORT
        .object(&format!("{COMMON}/west-clusterinfo"), json!({"metadata": metadata, "spec": spec}));
    kubectl(&leader, &wrong, "create", &unlabelled).await?.success().map(drop)
}

async fn one_members_large_exports_keep_the_leader_within_its_charts_memory(
    bed: &Bed,
) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    for name in (0..16).map(|number| format!("web{number}")) {
        let service = export_of("east").to_string().replace("web", &name);
        leader.apply(&serde_json::from_str(&service)?).await?;
        let endpoints = endpoints_of("east", &name, 15_000, 1);
        kubectl(&leader, leader.kubeconfig(), "create --validate=false", &endpoints)
            .await?
            .success()?;
    }
    let operator = leader.operator.start(&[]).await?;
    let made = r#"kind="ResourceImport",result="ok",verb="create"}"#;
    for count in (4..=32).step_by(4) {
        until_eq("the imports", true, async || Ok(operator.writes(made).await? >= count.into()))
            .await?;
    }
    let peak = operator.peak_memory()?;
    println!("the leader took {peak} MiB");
    ensure!(peak < 256.0, "the leader took {peak} MiB");
    Ok(())
}
