//! What a drain of the super cluster's nodes sees of tenants' pods.

use anyhow::Result;
use mc_e2e::vc_syncer::objects::pod;
use mc_e2e::vc_syncer::{NODE, SuperCluster};
use mc_e2e::{Bed, until_eq};

use super::*;

const BUDGET: Kind = Kind("policy/v1", "PodDisruptionBudget");

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS => a_budget_holds_until_the_drain_timeout_and_a_daemon_keeps_no_node, a_tenant_that_is_not_synced_cannot_hold_a_node, no_grace_period_outlasts_the_drain_timeout, a_pod_gets_its_hosts_file_while_its_tenant_is_not_synced]
}

fn owned_pod(key: &str, kind: &str, spec: Value) -> Value {
    let mut pod = pod(key, spec);
    pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": kind, "name": "owner", "uid": "1", "controller": true}]);
    pod
}

async fn a_budget_holds_until_the_drain_timeout_and_a_daemon_keeps_no_node(
    bed: &Bed,
) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let _operator = super_cluster.operator.start(&["--virtual-node-linger=1s"]).await?;
    let selector = json!({"matchLabels": {"app.kubernetes.io/name": "web"}});
    blue.apply(
        &BUDGET.object("default/web", json!({"spec": {"minAvailable": 1, "selector": selector}})),
    )
    .await?;
    blue.apply(&owned_pod("default/web", "ReplicaSet", json!({}))).await?;
    let copy = super_cluster.run_pod("blue-default/web", "10.244.0.7").await?;
    let metadata = &copy["metadata"];
    assert_eq!(metadata["ownerReferences"][0]["controller"], true);
    assert_eq!(metadata["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"], "true");
    blue.await_field(kinds::POD, "default/web", "/status/phase", "Running").await?;

    let tolerations = json!([{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]);
    blue.apply(&owned_pod("default/daemon", "DaemonSet", json!({"tolerations": tolerations})))
        .await?;
    super_cluster.run_pod("blue-default/daemon", "10.244.0.8").await?;
    blue.await_field(kinds::POD, "default/daemon", "/status/phase", "Running").await?;

    // The test plays the disruption controller and the node controller.
    super_cluster.await_object(BUDGET, "blue-default/web").await?;
    let status = json!({"observedGeneration": 1, "disruptionsAllowed": 0, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1});
    super_cluster.patch_status(BUDGET, "blue-default/web", status).await?;
    let evict = async || super_cluster.evict("blue-default/web").await;
    let refusal = format!("{:#}", evict().await.unwrap_err());
    assert!(refusal.contains("disruption budget"), "{refusal}");
    let taint = json!({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule", "timeAdded": "2020-01-01T00:00:00Z"});
    super_cluster.patch(kinds::NODE, NODE, json!({"spec": {"taints": [taint]}})).await?;
    eventually("the eviction", evict).await?;
    await_terminating(&blue, kinds::POD, "default/web").await?;

    super_cluster.delete_within(kinds::POD, "blue-default/web", 0).await?;
    until_eq("the virtual node", false, async || blue.has(kinds::NODE, NODE).await).await?;
    assert_eq!(events(&blue).await?, [Value::Null; 0]);
    Ok(())
}

async fn a_tenant_that_is_not_synced_cannot_hold_a_node(bed: &Bed) -> Result<()> {
    let (super_cluster, [mut blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    let key = "blue-default/daemon";
    blue.apply(&owned_pod("default/daemon", "DaemonSet", json!({}))).await?;
    super_cluster.run_pod(key, "10.244.0.8").await?;
    operator.stop().await?;
    let while_down = async {
        let _operator = super_cluster.operator.start(&["--drain-timeout=2s"]).await?;
        let now = k8s_openapi::jiff::Timestamp::now().to_string();
        let taint = json!({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule", "timeAdded": now});
        let label = "/metadata/labels/tenancy.x-k8s.io~1v1.drain-overdue";
        super_cluster.patch(kinds::NODE, NODE, json!({"spec": {"taints": [taint]}})).await?;
        super_cluster.await_field(kinds::POD, key, label, "true").await?;

        super_cluster.patch(kinds::NODE, NODE, json!({"spec": {"taints": null}})).await?;
        until_eq("no label", false, async || {
            Ok(super_cluster.get(kinds::POD, key).await?.pointer(label).is_some())
        })
        .await
    };
    blue.restart_api_server(while_down).await
}

async fn no_grace_period_outlasts_the_drain_timeout(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    let (key, copy) = ("default/slow", "blue-default/slow");
    blue.apply(&pod(key, json!({"terminationGracePeriodSeconds": 86_400}))).await?;
    let running = super_cluster.run_pod(copy, "10.244.0.8").await?;
    assert_eq!(running["spec"]["terminationGracePeriodSeconds"], 3600);
    blue.await_warning("default", "terminationGracePeriodSeconds above 3600").await?;

    blue.await_field(kinds::POD, key, "/status/phase", "Running").await?;
    blue.delete_within(kinds::POD, key, 100_000).await?;
    let grace = "/metadata/deletionGracePeriodSeconds";
    super_cluster.await_field(kinds::POD, copy, grace, 3600).await?;
    blue.await_field(kinds::POD, key, grace, 3600).await
}

async fn a_pod_gets_its_hosts_file_while_its_tenant_is_not_synced(bed: &Bed) -> Result<()> {
    let (super_cluster, [mut blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    let (key, spec) = ("blue-default/db-0", json!({"subdomain": "db"}));
    blue.apply(&owned_pod("default/db-0", "StatefulSet", spec)).await?;
    let copy = super_cluster.run_pod(key, "10.244.0.7").await?;
    assert!(!copy["spec"]["volumes"].to_string().contains("emptyDir"), "{copy}");
    let has_name = async |ip: &str| {
        until_eq("the hosts file", true, async || {
            let mut copy = super_cluster.get(kinds::POD, key).await?;
            let file = copy["metadata"]["annotations"]["tenancy.x-k8s.io/v1.hosts"].take();
            Ok(file.as_str().unwrap().contains(&format!("\n{ip}\tdb-0.db.default.svc.")))
        })
        .await
    };
    has_name("10.244.0.7").await?;

    operator.stop().await?;
    let while_down = async {
        let ip = "10.244.0.8";
        super_cluster
            .patch_status(kinds::POD, key, json!({"podIP": ip, "podIPs": [{"ip": ip}]}))
            .await?;
        let _operator = super_cluster.operator.start(&[]).await?;
        has_name(ip).await
    };
    blue.restart_api_server(while_down).await
}
