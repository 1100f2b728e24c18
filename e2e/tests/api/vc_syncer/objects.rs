//! The kinds that need only a rule, down and up.

use anyhow::Result;
use mc_e2e::kubean_infomanifest::objects::crd;
use mc_e2e::programs::Program;
use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::vc_syncer::objects::pod;
use mc_e2e::{Bed, run, until_eq};

use super::*;

const OLD_EVENT: Kind = Kind("v1", "Event");

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        copies_follow_their_originals_and_a_restart_rewrites_none,
        what_changed_while_it_was_stopped_is_mended,
        public_classes_and_crds_go_up_and_a_tenants_own_stay,
        a_claim_goes_down_and_its_volume_and_events_come_up,
        retain_goes_down_before_the_claim_goes,
        an_unpublished_crd_stays_while_it_has_objects,
    ]
}

async fn copies_follow_their_originals_and_a_restart_rewrites_none(bed: &Bed) -> Result<()> {
    let values = ["--set=isolation.allowNamespaceMetadata={team}"];
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &values, ["blue"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    for name in ["a", "kube-root-ca.crt"] {
        blue.apply(&config_map(&format!("default/{name}"), name)).await?;
    }
    super_cluster
        .await_field(
            kinds::CONFIG_MAP,
            "blue-default/tenant-kube-root-ca.crt",
            "/data/value",
            "kube-root-ca.crt",
        )
        .await?;
    super_cluster.await_field(kinds::CONFIG_MAP, "blue-default/a", "/data/value", "a").await?;
    let edit = json!({"metadata": {"labels": {"new": "yes"}}, "data": {"value": null}, "binaryData": {"raw": "AA=="}});
    blue.patch(kinds::CONFIG_MAP, "default/a", edit).await?;
    super_cluster
        .await_field(kinds::CONFIG_MAP, "blue-default/a", "/binaryData/raw", "AA==")
        .await?;
    let copy = super_cluster.get(kinds::CONFIG_MAP, "blue-default/a").await?;
    assert_eq!((&copy["data"], &copy["metadata"]["labels"]["new"]), (&Value::Null, &json!("yes")));

    blue.apply(
        &kinds::SECRET.object("default/plain", json!({"stringData": {"password": "hunter2"}})),
    )
    .await?;
    super_cluster.await_object(kinds::SECRET, "blue-default/plain").await?;
    let drift = json!({"metadata": {"labels": {"stray": "x", "tenancy.x-k8s.io/vcname": null}}, "data": {"password": "eA=="}});
    super_cluster.patch(kinds::SECRET, "blue-default/plain", drift).await?;
    super_cluster
        .await_field(kinds::SECRET, "blue-default/plain", "/data/password", "aHVudGVyMg==")
        .await?;
    super_cluster
        .await_field(kinds::SECRET, "blue-default/plain", "/metadata/labels/stray", "x")
        .await?;

    let metadata = json!({"annotations": {"kubernetes.io/service-account.name": "default"}});
    blue.apply(&kinds::SECRET.object("default/old", json!({"metadata": metadata, "type": "kubernetes.io/service-account-token", "data": {"token": "eA=="}}))).await?;
    blue.apply(&pod(
        "default/web",
        json!({"volumes": [{"name": "v", "secret": {"secretName": "old"}}]}),
    ))
    .await?;
    let mounted = super_cluster.await_object(kinds::POD, "blue-default/web").await?["spec"]["volumes"][0]["secret"]["secretName"].take();
    let legacy = format!("blue-default/{}", mounted.as_str().unwrap());
    assert!(legacy.starts_with("blue-default/default-token-"), "{legacy}");
    super_cluster.await_field(kinds::SECRET, &legacy, "/type", "Opaque").await?;
    blue.patch(kinds::SECRET, "default/old", json!({"data": {"token": "eQ=="}})).await?;
    super_cluster.await_field(kinds::SECRET, &legacy, "/data/token", "eQ==").await?;

    blue.patch(kinds::NAMESPACE, "default", json!({"metadata": {"labels": {"team": "a"}}})).await?;
    super_cluster
        .await_field(kinds::NAMESPACE, "blue-default", "/metadata/labels/team", "a")
        .await?;
    await_rest(&operator).await?;
    operator.stop().await?;
    super_cluster.await_settled(&["--allow-namespace-metadata=team"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    await_checks(&operator, 3.0).await?;
    // Each process has its own certificate, which it gives the tenant once.
    let renewal =
        r#"mc_writes_total{kind="MutatingWebhookConfiguration",result="ok",verb="patch"} 1"#;
    assert_eq!(writes(&operator).await?, [renewal]);

    blue.delete(kinds::SECRET, "default/old").await?;
    super_cluster.await_absence(kinds::SECRET, &legacy).await?;
    assert_eq!(operator.logged("ERROR"), [""; 0]);
    Ok(())
}

async fn what_changed_while_it_was_stopped_is_mended(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    blue.add_namespace("brief").await?;
    for name in ["gone", "reborn", "lost"] {
        blue.apply(&config_map(&format!("default/{name}"), "old")).await?;
    }
    super_cluster.await_settled(&[]).await?;
    operator.stop().await?;

    let first = super_cluster.get(kinds::CONFIG_MAP, "blue-default/reborn").await?;
    blue.delete(kinds::CONFIG_MAP, "default/gone").await?;
    blue.delete(kinds::CONFIG_MAP, "default/reborn").await?;
    let reborn = blue.apply(&config_map("default/reborn", "new")).await?;
    super_cluster.delete(kinds::CONFIG_MAP, "blue-default/lost").await?;
    blue.delete(kinds::NAMESPACE, "brief").await?;
    blue.apply(&kinds::SECRET.object("default/new", json!({"stringData": {"key": "hunter2"}})))
        .await?;
    let diff = super_cluster.operator.run(&["diff"]).await?;
    assert!(
        diff.code == Some(1) && diff.stdout.contains("planned Secret blue-default/new"),
        "{diff:?}"
    );
    assert!(
        !diff.stdout.contains("aHVudGVyMg")
            && !super_cluster.has(kinds::SECRET, "blue-default/new").await?
    );

    let _operator = super_cluster.operator.start(&[]).await?;
    super_cluster.await_absence(kinds::CONFIG_MAP, "blue-default/gone").await?;
    super_cluster
        .await_field(
            kinds::CONFIG_MAP,
            "blue-default/reborn",
            ORIGINAL_UID,
            reborn["metadata"]["uid"].clone(),
        )
        .await?;
    assert_ne!(
        super_cluster.get(kinds::CONFIG_MAP, "blue-default/reborn").await?.pointer(UID),
        first.pointer(UID)
    );
    super_cluster.await_object(kinds::CONFIG_MAP, "blue-default/lost").await?;

    // Its pods end gracefully, so the copy stays until the tenant's Namespace is gone.
    assert!(!is_terminating(&super_cluster, kinds::NAMESPACE, "blue-brief").await?);
    let mut blue = blue;
    blue.start_controllers().await?;
    await_terminating(&super_cluster, kinds::NAMESPACE, "blue-brief").await
}

async fn public_classes_and_crds_go_up_and_a_tenants_own_stay(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(
        bed,
        &["--set=extraSyncingResources={priorityclass,crd}"],
        ["blue"],
    )
    .await?;
    let class = |name, provisioner, public| {
        STORAGE_CLASS.object(
            name,
            json!({"metadata": {"labels": {PUBLIC: public}}, "provisioner": provisioner}),
        )
    };
    for (name, public) in [("fast", "true"), ("private", "false"), ("clash", "true")] {
        super_cluster.apply(&class(name, "super.test", public)).await?;
    }
    for name in ["own", "clash"] {
        blue.apply(&class(name, "tenant.test", "false")).await?;
    }
    super_cluster
        .apply(
            &PRIORITY_CLASS
                .object("high", json!({"metadata": {"labels": {PUBLIC: "true"}}, "value": 10})),
        )
        .await?;
    let mut widgets = crd(Kind("shop.test/v1", "Widget"), &json!({}));
    widgets["metadata"]["labels"] = json!({PUBLIC: "true"});
    super_cluster.add_crd(&widgets).await?;

    let operator = super_cluster.operator.start(OFTEN).await?;
    blue.await_field(STORAGE_CLASS, "fast", "/provisioner", "super.test").await?;
    blue.await_field(PRIORITY_CLASS, "high", "/value", 10).await?;
    blue.await_object(kinds::CRD, "widgets.shop.test").await?;
    blue.await_warning("default", "hides one of this name").await?;
    super_cluster.patch(STORAGE_CLASS, "fast", json!({"allowVolumeExpansion": true})).await?;
    blue.await_field(STORAGE_CLASS, "fast", "/allowVolumeExpansion", true).await?;
    await_rest(&operator).await?;
    operator.stop().await?;

    super_cluster.delete(STORAGE_CLASS, "fast").await?;
    super_cluster.apply(&class("fast", "other.test", "true")).await?;
    super_cluster.patch(PRIORITY_CLASS, "high", json!({"metadata": {"labels": null}})).await?;
    // One that is too deep to be read must not look unpublished.
    let before = blue.get(kinds::CRD, "widgets.shop.test").await?;
    let nest = |schema, _| json!({"type": "object", "properties": {"a": schema}});
    widgets["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
        (0..70).fold(json!({"type": "string"}), nest);
    let mut kubectl = super_cluster.tool(Program::Kubectl)?;
    kubectl.args(["patch", "crd", "widgets.shop.test", "--type=merge", "--patch"]);
    run(kubectl.arg(json!({"spec": widgets["spec"]}).to_string())).await?.success()?;

    let operator = super_cluster.operator.start(&[]).await?;
    operator.await_log("widgets.shop.test: it is nested 128 levels deep").await?;
    assert_eq!(blue.get(kinds::CRD, "widgets.shop.test").await?, before);
    blue.await_field(STORAGE_CLASS, "fast", "/provisioner", "other.test").await?;
    blue.await_absence(PRIORITY_CLASS, "high").await?;
    let classes = blue.list(STORAGE_CLASS, "", "").await?;
    let classes = Value::from_iter(
        classes.iter().map(|class| json!([class["metadata"]["name"], class["provisioner"]])),
    );
    assert_eq!(
        classes,
        json!([["clash", "tenant.test"], ["fast", "other.test"], ["own", "tenant.test"]])
    );
    Ok(())
}

async fn a_claim_goes_down_and_its_volume_and_events_come_up(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    blue.apply(&volume("own", &Value::Null)).await?;
    super_cluster
        .apply(&volume("foreign", &json!({"namespace": "default", "name": "data"})))
        .await?;
    let original = blue.apply(&claim("default/data", json!({}))).await?;
    let copy = super_cluster.await_object(CLAIM, "blue-default/data").await?;
    let reference = json!({"kind": "PersistentVolumeClaim", "namespace": "blue-default", "name": "data", "uid": copy["metadata"]["uid"]});

    let event = json!({"involvedObject": reference, "reason": "Provisioning", "message": "for blue-default/data", "count": 1});
    super_cluster.apply(&OLD_EVENT.object("blue-default/data.1", event)).await?;
    blue.await_field(OLD_EVENT, "default/data.1", "/message", "for default/data").await?;
    blue.await_field(
        OLD_EVENT,
        "default/data.1",
        "/involvedObject/uid",
        original["metadata"]["uid"].clone(),
    )
    .await?;
    super_cluster.patch(OLD_EVENT, "blue-default/data.1", json!({"count": 2})).await?;
    blue.await_field(OLD_EVENT, "default/data.1", "/count", 2).await?;

    super_cluster.apply(&volume("pv-1", &reference)).await?;
    super_cluster
        .patch(CLAIM, "blue-default/data", json!({"spec": {"volumeName": "pv-1"}}))
        .await?;
    super_cluster
        .patch_status(
            CLAIM,
            "blue-default/data",
            json!({"phase": "Bound", "capacity": {"storage": "2Gi"}}),
        )
        .await?;
    blue.await_field(VOLUME, "pv-1", "/spec/claimRef/uid", original["metadata"]["uid"].clone())
        .await?;
    blue.await_field(CLAIM, "default/data", "/status/capacity/storage", "2Gi").await?;
    await_rest(&operator).await?;

    super_cluster.delete(VOLUME, "pv-1").await?;
    super_cluster.patch(VOLUME, "pv-1", json!({"metadata": {"finalizers": null}})).await?;
    await_terminating(&blue, VOLUME, "pv-1").await?;
    assert!(!is_terminating(&blue, VOLUME, "own").await?);
    until_eq("the volumes", 2, async || Ok(blue.list(VOLUME, "", "").await?.len())).await
}

async fn retain_goes_down_before_the_claim_goes(bed: &Bed) -> Result<()> {
    const POLICY: &str = "/spec/persistentVolumeReclaimPolicy";
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    blue.apply(&claim("default/data", json!({}))).await?;
    let copy = super_cluster.await_object(CLAIM, "blue-default/data").await?;
    let reference = json!({"namespace": "blue-default", "name": "data", "uid": copy.pointer(UID)});
    super_cluster.apply(&volume("pv-1", &reference)).await?;
    super_cluster
        .patch(CLAIM, "blue-default/data", json!({"spec": {"volumeName": "pv-1"}}))
        .await?;
    blue.await_field(VOLUME, "pv-1", POLICY, "Retain").await?;
    let set = async |cluster: &Cluster, policy: &str| {
        let patch = json!({"spec": {"persistentVolumeReclaimPolicy": policy}});
        cluster.patch(VOLUME, "pv-1", patch).await
    };
    set(&super_cluster, "Delete").await?;
    blue.await_field(VOLUME, "pv-1", POLICY, "Delete").await?;
    for policy in ["Retain", "Delete"] {
        set(&blue, policy).await?;
        super_cluster.await_field(VOLUME, "pv-1", POLICY, policy).await?;
        super_cluster.await_settled(&[]).await?;
    }

    set(&super_cluster, "Retain").await?;
    blue.await_field(VOLUME, "pv-1", POLICY, "Retain").await?;
    set(&blue, "Delete").await?;
    blue.await_warning("default", "its reclaim policy stays Retain").await?;
    blue.await_field(VOLUME, "pv-1", POLICY, "Retain").await?;
    set(&super_cluster, "Delete").await?;
    blue.await_field(VOLUME, "pv-1", POLICY, "Delete").await?;
    operator.stop().await?;

    set(&blue, "Retain").await?;
    blue.patch(CLAIM, "default/data", json!({"metadata": {"finalizers": [FINALIZER]}})).await?;
    blue.delete(CLAIM, "default/data").await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    await_terminating(&super_cluster, CLAIM, "blue-default/data").await?;
    assert_eq!(super_cluster.get(VOLUME, "pv-1").await?.pointer(POLICY), Some(&json!("Retain")));
    Ok(())
}

async fn an_unpublished_crd_stays_while_it_has_objects(bed: &Bed) -> Result<()> {
    const WIDGET: Kind = Kind("shop.test/v1", "Widget");
    const NAME: &str = "widgets.shop.test";
    let (super_cluster, [blue]) =
        SuperCluster::with_tenants(bed, &["--set=extraSyncingResources={crd}"], ["blue"]).await?;
    let mut widgets = crd(WIDGET, &json!({}));
    widgets["metadata"]["labels"] = json!({PUBLIC: "true"});
    super_cluster.add_crd(&widgets).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    eventually("a Widget", async || blue.apply(&WIDGET.object("one", json!({}))).await).await?;

    super_cluster.patch(kinds::CRD, NAME, json!({"metadata": {"labels": null}})).await?;
    blue.await_warning("default", "no longer published").await?;
    await_checks(&operator, 2.0).await?;
    assert!(blue.has(WIDGET, "one").await? && !is_terminating(&blue, kinds::CRD, NAME).await?);
    assert_eq!(operator.metric(r#"mc_held_objects{kind="CustomResourceDefinition"}"#).await?, 1.0);
    blue.delete(WIDGET, "one").await?;
    blue.await_absence(kinds::CRD, NAME).await
}
