//! Either cluster is wiped or restored, and only a deletion that was seen costs data.

use anyhow::{Context, Result};
use mc_e2e::programs::Program;
use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::vc_syncer::objects::{pod, service};
use mc_e2e::{Bed, run, until_eq};

use super::*;

const FINALIZERS: &str = "/metadata/finalizers";
const PROTECTION: &str = "kubernetes.io/pvc-protection";
const HELD_CLAIMS: &str = r#"mc_held_objects{kind="PersistentVolumeClaim"}"#;
const HELD_NAMESPACES: &str = r#"mc_held_objects{kind="Namespace"}"#;
const VC_UID: &str = "/metadata/annotations/tenancy.x-k8s.io~1vcuid";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_wiped_tenant_loses_nothing,
        a_restored_tenant_goes_on_and_its_later_claims_are_held,
        a_claim_that_is_deleted_goes_and_one_with_a_new_uid_is_adopted,
        a_super_cluster_restored_with_new_uids_is_adopted,
        namespaces_go_only_with_a_virtual_cluster_that_is_deleted_on_purpose,
    ]
}

/// Waits for a Warning in `namespace` that has `words`, and runs the command that it gives.
async fn do_as_told(cluster: &Cluster, namespace: &str, words: &str) -> Result<()> {
    cluster.await_warning(namespace, words).await?;
    let events = cluster.list(kinds::EVENT, namespace, "").await?;
    let note = events.iter().flat_map(|event| event["note"].as_str()).find(|it| it.contains(words));
    let command = note.and_then(|note| note.split('`').nth(1)).context("it has no command")?;
    let mut kubectl = cluster.tool(Program::Kubectl)?;
    kubectl.args(command.split(' ').skip(1));
    // No controller finishes a deletion here.
    kubectl.args(command.contains("delete").then_some("--wait=false"));
    run(&mut kubectl).await?.success().map(drop)
}

/// Makes a claim, and returns its copy.
async fn add_claim(super_cluster: &SuperCluster, blue: &Cluster, key: &str) -> Result<Value> {
    blue.apply(&claim(key, json!({}))).await?;
    super_cluster.await_object(CLAIM, &format!("blue-{key}")).await
}

/// The uids of the super cluster's objects of the kinds that cost most, unless they are terminating.
async fn census(super_cluster: &SuperCluster) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for kind in [kinds::NAMESPACE, CLAIM, kinds::POD, kinds::SERVICE] {
        let objects = super_cluster.list(kind, "", "").await?;
        let metadata = objects.iter().map(|object| &object["metadata"]);
        let alive = metadata.filter(|metadata| metadata["deletionTimestamp"].is_null());
        all.extend(alive.map(|metadata| json!([metadata["name"], metadata["uid"]])));
    }
    Ok(all)
}

async fn await_metric(operator: &Operator, series: &str, value: f64) -> Result<()> {
    until_eq(series, value, async || operator.metric(series).await).await
}

async fn a_wiped_tenant_loses_nothing(bed: &Bed) -> Result<()> {
    let (super_cluster, [mut blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    blue.apply(&pod("default/web", json!({}))).await?;
    super_cluster.await_object(kinds::POD, "blue-default/web").await?;
    add_claim(&super_cluster, &blue, "default/data").await?;
    super_cluster.await_settled(&[]).await?;
    let before = census(&super_cluster).await?;

    blue.wipe().await?;
    super_cluster.await_warning("blue", "another control plane than before, so nothing is").await?;
    let status = super_cluster.operator.run(&["status"]).await?.success()?;
    assert!(status.contains("another control plane than before"), "{status}");
    assert_eq!(census(&super_cluster).await?, before);

    do_as_told(&super_cluster, "blue", "accept this one").await?;
    super_cluster.await_absence(kinds::POD, "blue-default/web").await?;
    await_metric(&operator, HELD_CLAIMS, 1.0).await?;
    assert!(!is_terminating(&super_cluster, CLAIM, "blue-default/data").await?);
    assert!(!is_terminating(&super_cluster, kinds::NAMESPACE, "blue-default").await?);
    Ok(())
}

async fn a_restored_tenant_goes_on_and_its_later_claims_are_held(bed: &Bed) -> Result<()> {
    let (super_cluster, [mut blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    add_claim(&super_cluster, &blue, "default/old").await?;
    let snapshot = blue.snapshot().await?;
    for name in ["app", "empty"] {
        blue.add_namespace(name).await?;
    }
    add_claim(&super_cluster, &blue, "app/data").await?;
    let later = add_claim(&super_cluster, &blue, "default/later").await?;
    super_cluster.await_object(kinds::NAMESPACE, "blue-empty").await?;

    blue.restore(&snapshot).await?;
    blue.apply(&pod("default/web", json!({}))).await?;
    super_cluster.await_object(kinds::POD, "blue-default/web").await?;
    await_terminating(&super_cluster, kinds::NAMESPACE, "blue-empty").await?;
    await_metric(&operator, HELD_CLAIMS, 2.0).await?;
    await_metric(&operator, HELD_NAMESPACES, 1.0).await?;
    super_cluster.await_warning("default", "kubectl delete namespace blue-app").await?;
    operator.await_log("not deleting: its tenant no longer has this claim").await?;
    let status = super_cluster.operator.run(&["status"]).await?.success()?;
    assert!(status.contains("kubectl -n blue-app delete pvc data"), "{status}");
    assert!(!is_terminating(&super_cluster, CLAIM, "blue-app/data").await?);
    assert!(!is_terminating(&super_cluster, kinds::NAMESPACE, "blue-app").await?);

    let again = blue.apply(&claim("default/later", json!({}))).await?;
    super_cluster
        .await_field(CLAIM, "blue-default/later", ORIGINAL_UID, json!(again.pointer(UID)))
        .await?;
    super_cluster.await_field(CLAIM, "blue-default/later", UID, json!(later.pointer(UID))).await?;
    do_as_told(&super_cluster, "blue-app", "not seen to delete it").await?;
    await_terminating(&super_cluster, kinds::NAMESPACE, "blue-app").await?;
    await_metric(&operator, "mc_held_objects", 0.0).await?;
    assert!(!is_terminating(&super_cluster, CLAIM, "blue-default/old").await?);
    Ok(())
}

async fn a_claim_that_is_deleted_goes_and_one_with_a_new_uid_is_adopted(bed: &Bed) -> Result<()> {
    let (super_cluster, [mut blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    for name in ["app", "back"] {
        blue.add_namespace(name).await?;
    }
    for key in ["default/now", "default/later", "default/unguarded", "app/data", "back/data"] {
        add_claim(&super_cluster, &blue, key).await?;
    }
    blue.apply(&service("back/web", json!({}))).await?;
    super_cluster.await_object(kinds::SERVICE, "blue-back/web").await?;
    // This plays the controller of that finalizer.
    let unprotect = async |blue: &Cluster, key| {
        let finalizers = blue.get(CLAIM, key).await?["metadata"]["finalizers"].take();
        let rest = finalizers.as_array().into_iter().flatten().filter(|name| *name != PROTECTION);
        let rest = Vec::from_iter(rest);
        blue.patch(CLAIM, key, json!({"metadata": {"finalizers": rest}})).await
    };
    blue.delete(CLAIM, "default/now").await?;
    blue.await_field(CLAIM, "default/now", FINALIZERS, json!([PROTECTION])).await?;
    await_checks(&operator, 2.0).await?;
    assert!(
        !is_terminating(&super_cluster, CLAIM, "blue-default/now").await?,
        "a pod may still use it"
    );
    unprotect(&blue, "default/now").await?;
    await_terminating(&super_cluster, CLAIM, "blue-default/now").await?;
    operator.stop().await?;

    let before = census(&super_cluster).await?;
    let is_restored = |object: &Value| {
        ["name", "namespace"].iter().any(|field| object["metadata"][field] == "back")
    };
    blue.recreate(&[kinds::NAMESPACE, CLAIM, kinds::SERVICE], is_restored).await?;
    // As upstream leaves a claim.
    blue.patch(CLAIM, "default/unguarded", json!({"metadata": {"finalizers": null}})).await?;
    for key in ["default/later", "app/data"] {
        unprotect(&blue, key).await?;
    }
    blue.delete(CLAIM, "default/later").await?;
    blue.delete(kinds::NAMESPACE, "app").await?;
    blue.start_controllers().await?;
    await_terminating(&blue, CLAIM, "app/data").await?;

    let operator = super_cluster.operator.start(&[]).await?;
    await_terminating(&super_cluster, CLAIM, "blue-default/later").await?;
    await_terminating(&super_cluster, CLAIM, "blue-app/data").await?;
    await_terminating(&super_cluster, kinds::NAMESPACE, "blue-app").await?;
    blue.await_field(CLAIM, "default/unguarded", FINALIZERS, json!([FINALIZER])).await?;
    for (kind, key) in
        [(kinds::NAMESPACE, "back"), (CLAIM, "back/data"), (kinds::SERVICE, "back/web")]
    {
        let uid = json!(blue.get(kind, key).await?.pointer(UID));
        super_cluster.await_field(kind, &format!("blue-{key}"), ORIGINAL_UID, uid).await?;
    }
    let after = census(&super_cluster).await?;
    let is_the_rest =
        after.len() == before.len() - 3 && after.iter().all(|one| before.contains(one));
    assert!(is_the_rest, "{before:?} became {after:?}");
    assert_eq!(operator.logged("not deleting"), [""; 0]);

    let refused = super_cluster.operator.run(&["handback"]).await?;
    assert!(refused.stderr.contains("stop it first"), "{refused:?}");
    operator.stop().await?;
    let planned = super_cluster.operator.run(&["handback", "--dry-run"]).await?.success()?;
    assert!(planned.contains(FINALIZER), "{planned}");
    blue.await_field(CLAIM, "default/unguarded", FINALIZERS, json!([FINALIZER])).await?;
    super_cluster.operator.run(&["handback", "--namespace", "vc-manager"]).await?.success()?;
    blue.await_field(CLAIM, "default/unguarded", FINALIZERS, Value::Null).await?;
    blue.await_field(CLAIM, "back/data", FINALIZERS, json!([PROTECTION])).await?;
    assert!(!blue.has(kinds::LEASE, TENANT_LEASE).await?);
    super_cluster.await_field(VC, "blue/blue", FINALIZERS, Value::Null).await
}

async fn a_super_cluster_restored_with_new_uids_is_adopted(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let mut backup = super_cluster.get(VC, "blue/blue").await?;
    let stamps = json!({"tenancy.x-k8s.io/vcrootns": "true", "tenancy.x-k8s.io/vcname": "blue", "tenancy.x-k8s.io/vcnamespace": "blue", "tenancy.x-k8s.io/vcuid": backup.pointer(UID)});
    super_cluster
        .patch(kinds::NAMESPACE, "blue", json!({"metadata": {"annotations": stamps}}))
        .await?;
    let operator = super_cluster.operator.start(&[]).await?;
    blue.apply(&pod("default/web", json!({}))).await?;
    super_cluster.run_pod("blue-default/web", "10.244.0.7").await?;
    let copy = add_claim(&super_cluster, &blue, "default/data").await?;
    let reference = json!({"namespace": "blue-default", "name": "data", "uid": copy.pointer(UID)});
    super_cluster.apply(&volume("pv-1", &reference)).await?;
    blue.await_object(VOLUME, "pv-1").await?;
    blue.await_field(kinds::POD, "default/web", "/status/phase", "Running").await?;
    operator.stop().await?;

    // The VirtualCluster comes last, and the syncer runs before it is there.
    let is_blues = |object: &Value| object["metadata"].to_string().contains("blue");
    let restored = [kinds::NAMESPACE, VOLUME, CLAIM, kinds::SECRET, kinds::POD, kinds::SERVICE];
    super_cluster.recreate(&restored, is_blues).await?;
    super_cluster.patch(VC, "blue/blue", json!({"metadata": {"finalizers": null}})).await?;
    super_cluster.delete(VC, "blue/blue").await?;
    let before = census(&super_cluster).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    await_metric(&operator, HELD_NAMESPACES, 5.0).await?;
    let await_adoption = async |operator: &Operator, before: &[Value]| {
        let uid = json!(super_cluster.get(VC, "blue/blue").await?.pointer(UID));
        for name in ["blue", "blue-default"] {
            super_cluster.await_field(kinds::NAMESPACE, name, VC_UID, uid.clone()).await?;
        }
        await_metric(operator, HELD_NAMESPACES, 0.0).await?;
        blue.apply(&config_map("default/probe", &uid.to_string())).await?;
        super_cluster
            .await_field(kinds::CONFIG_MAP, "blue-default/probe", "/data/value", uid.to_string())
            .await?;
        await_rest(operator).await?;
        assert_eq!(census(&super_cluster).await?, before);
        assert!(!is_terminating(&blue, kinds::POD, "default/web").await?);
        assert!(!is_terminating(&blue, VOLUME, "pv-1").await?);
        anyhow::Ok(())
    };
    super_cluster.apply(&VC.object("blue/blue", json!({"spec": backup["spec"].take()}))).await?;
    await_adoption(&operator, &before).await?;
    for field in ["/status/phase", "/status/clusterNamespace"] {
        super_cluster.await_field(VC, "blue/blue", field, json!(backup.pointer(field))).await?;
    }
    operator.stop().await?;

    // It comes first, with its finalizer.
    super_cluster.recreate(&[VC], is_blues).await?;
    super_cluster.recreate(&[kinds::NAMESPACE, kinds::POD, CLAIM, VOLUME], is_blues).await?;
    let before = census(&super_cluster).await?;
    await_adoption(&super_cluster.operator.start(OFTEN).await?, &before).await
}

async fn namespaces_go_only_with_a_virtual_cluster_that_is_deleted_on_purpose(
    bed: &Bed,
) -> Result<()> {
    let gates =
        "--set=featureGates.SuperClusterLabelling=true,featureGates.SuperClusterLabelFilter=true";
    let (super_cluster, [blue, _green]) =
        SuperCluster::with_tenants(bed, &[gates], ["blue", "green"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    add_claim(&super_cluster, &blue, "default/data").await?;
    for name in ["blue-kube-public", "blue-kube-system", "green-default", "green-kube-public"] {
        super_cluster.await_object(kinds::NAMESPACE, name).await?;
    }
    operator.stop().await?;

    let uncontrolled = json!({"metadata": {"labels": {"tenancy.x-k8s.io/controlled": null}}});
    super_cluster.patch(kinds::NAMESPACE, "blue-kube-public", uncontrolled).await?;
    super_cluster.delete(VC, "blue/blue").await?;
    let operator = super_cluster.operator.start(&[]).await?;
    super_cluster.await_absence(VC, "blue/blue").await?;
    await_terminating(&super_cluster, kinds::NAMESPACE, "blue-default").await?;
    assert!(!is_terminating(&super_cluster, kinds::NAMESPACE, "blue-kube-public").await?);
    blue.await_field(CLAIM, "default/data", FINALIZERS, json!([PROTECTION])).await?;

    super_cluster.delete(kinds::CRD, "virtualclusters.tenancy.x-k8s.io").await?;
    super_cluster.await_absence(kinds::CRD, "virtualclusters.tenancy.x-k8s.io").await?;
    await_metric(&operator, HELD_NAMESPACES, 4.0).await?;
    assert!(!is_terminating(&super_cluster, kinds::NAMESPACE, "green-default").await?);
    do_as_told(&super_cluster, "default", "kubectl delete namespace green-kube-public").await?;
    await_metric(&operator, HELD_NAMESPACES, 3.0).await
}
