//! The leader's webhooks, with members' real tokens.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::antrea_mc::{COMMON, Half};
use mc_e2e::programs::Program;
use mc_e2e::{Bed, kinds, run};
use serde_json::{Value, json};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS => a_member_can_touch_only_its_own]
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
    let leader = Half::leader(bed, "").await?;
    let _operator = leader.start_guarded(&[]).await?;
    let (east, west) = (
        leader.kubeconfig_for("east", &leader.token_of("east").await?)?,
        leader.kubeconfig_for("west", &leader.token_of("west").await?)?,
    );
    // `expected` is empty for what must be allowed.
    let check = async |who: &std::path::Path, verb: &str, object: Value, expected: &str| {
        let mut kubectl = leader.tool(Program::Kubectl)?;
        kubectl
            .env("KUBECONFIG", who)
            .args(verb.split(' '))
            .arg("-f")
            .arg(bed.write("object.json", object.to_string())?);
        let done = run(&mut kubectl).await?;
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
