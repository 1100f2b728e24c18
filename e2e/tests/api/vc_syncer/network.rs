//! The NetworkPolicies in the super cluster: a tenant's own, and those that isolate it.

use anyhow::Result;
use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::vc_syncer::objects::{pod, service};
use mc_e2e::{Bed, until_eq};

use super::*;

const POLICY: Kind = Kind("networking.k8s.io/v1", "NetworkPolicy");
const HAS_POLICY: &str = "/metadata/labels/tenancy.x-k8s.io~1v1.has-policy";
const CLUSTER: &str = "tenancy.x-k8s.io/cluster";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_new_tenant_is_closed_to_others_and_its_own_policies_take_over,
        an_adopted_tenant_is_reported_and_stays_open_until_it_is_closed,
    ]
}

async fn await_policies(super_cluster: &Cluster, namespace: &str, expected: &str) -> Result<()> {
    until_eq("the policies", expected, async || {
        let all = super_cluster.list(POLICY, namespace, "").await?;
        let names = all.iter().filter_map(|policy| policy["metadata"]["name"].as_str());
        Ok(Vec::from_iter(names).join(" ").replace("vc-isolation-", ""))
    })
    .await
}

async fn a_new_tenant_is_closed_to_others_and_its_own_policies_take_over(bed: &Bed) -> Result<()> {
    let values = ["--set=extraSyncingResources={ingress}"];
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &values, ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    blue.apply(&pod("default/web", json!({}))).await?;
    super_cluster.await_object(kinds::POD, "blue-default/web").await?;
    assert_eq!(super_cluster.list(POLICY, "blue-default", "").await?.len(), 2);
    await_condition(&super_cluster, "blue", "NetworkIsolated", "True").await?;

    for (name, kind) in [("inner", "ClusterIP"), ("outer", "NodePort"), ("routed", "ClusterIP")] {
        let spec = json!({"type": kind, "selector": {"app": name}, "ports": [{"port": 80, "targetPort": "http"}]});
        blue.apply(&service(&format!("default/{name}"), spec)).await?;
    }
    let backend = json!({"service": {"name": "routed", "port": {"number": 80}}});
    blue.apply(&INGRESS.object("default/web", json!({"spec": {"defaultBackend": backend}})))
        .await?;
    await_policies(&super_cluster, "blue-default", "allow deny publish-outer publish-routed")
        .await?;
    let rule = json!({
        "ports": [{"port": "http", "protocol": "TCP"}],
        "from": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.244.0.0/16"]}}, {"ipBlock": {"cidr": "::/0"}}],
    });
    super_cluster
        .await_field(POLICY, "blue-default/vc-isolation-publish-routed", "/spec/ingress/0", rule)
        .await?;
    blue.delete(INGRESS, "default/web").await?;
    blue.delete(kinds::SERVICE, "default/outer").await?;
    super_cluster.delete(POLICY, "blue-default/vc-isolation-deny").await?;
    await_policies(&super_cluster, "blue-default", "allow deny").await?;

    let from = json!([{"namespaceSelector": {"matchLabels": {"tier": "front"}}}]);
    blue.apply(
        &POLICY.object(
            "default/own",
            json!({"spec": {"podSelector": {}, "ingress": [{"from": from}]}}),
        ),
    )
    .await?;
    super_cluster.await_field(kinds::POD, "blue-default/web", HAS_POLICY, "true").await?;
    let labels = json!({"tier": "front", CLUSTER: "green"});
    blue.apply(&kinds::NAMESPACE.object("front", json!({"metadata": {"labels": labels}}))).await?;
    let names = "/spec/ingress/0/from/0/namespaceSelector/matchExpressions/0/values";
    super_cluster.await_field(POLICY, "blue-default/own", names, json!(["blue-front"])).await?;
    let labels =
        super_cluster.await_object(kinds::NAMESPACE, "blue-front").await?["metadata"]["labels"]
            .take();
    assert_eq!((&labels[CLUSTER], &labels["tier"]), (&json!("blue"), &Value::Null));
    blue.await_warning("default", "--allow-namespace-metadata").await?;
    blue.delete(POLICY, "default/own").await?;
    super_cluster.await_field(kinds::POD, "blue-default/web", HAS_POLICY, Value::Null).await?;

    blue.apply(&POLICY.object("default/vc-isolation-deny", json!({"spec": {"podSelector": {}}})))
        .await?;
    blue.await_warning("default", "vc-isolation are reserved").await?;
    assert_eq!(operator.logged("ERROR"), [""; 0]);
    Ok(())
}

async fn an_adopted_tenant_is_reported_and_stays_open_until_it_is_closed(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&["--network-isolation=none"]).await?;
    await_condition(&super_cluster, "blue", "NetworkIsolated", "False").await?;
    operator.stop().await?;

    let operator = super_cluster.operator.start(&[]).await?;
    blue.add_namespace("later").await?;
    blue.apply(&ingress("later/web", "a.test")).await?;
    blue.await_warning("later", "Ingresses are not synced").await?;
    let request = json!({"name": "gpu", "exactly": {"deviceClassName": "gpu"}});
    let claim = Kind("resource.k8s.io/v1", "ResourceClaim");
    blue.apply(&claim.object("later/gpu", json!({"spec": {"devices": {"requests": [request]}}})))
        .await?;
    blue.await_warning("later", "resource claims are not synced").await?;
    super_cluster.await_object(kinds::NAMESPACE, "blue-later").await?;
    until_eq("the condition", true, async || {
        Ok(await_condition(&super_cluster, "blue", "NetworkIsolated", "False")
            .await?
            .contains("adopted"))
    })
    .await?;
    assert_eq!(super_cluster.list(POLICY, "", "").await?, [Value::Null; 0]);
    operator.stop().await?;

    let _operator = super_cluster.operator.start(&["--network-isolation=all"]).await?;
    await_policies(&super_cluster, "blue-later", "allow deny").await?;
    await_condition(&super_cluster, "blue", "NetworkIsolated", "True").await?;
    await_condition(&super_cluster, "blue", "Ready", "True").await?;
    super_cluster.patch(VC, "blue/blue", json!({"status": {"phase": "Error"}})).await?;
    await_condition(&super_cluster, "blue", "Ready", "False").await.map(drop)
}
