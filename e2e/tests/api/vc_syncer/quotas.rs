//! The quota of a whole tenant.

use anyhow::Result;
use futures::future::try_join_all;
use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::vc_syncer::objects::{pod, service};
use mc_e2e::{Bed, until_eq};

use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS => a_quota_spans_namespaces_and_can_be_one_tenants_own]
}

async fn a_quota_spans_namespaces_and_can_be_one_tenants_own(bed: &Bed) -> Result<()> {
    let own = json!({"blue/blue": {"quota": {
        "namespaces": 5, "requests.cpu": 0.3, "requests.storage": "1Gi", "services.loadbalancers": 1, "services.nodeports": 2,
    }}});
    let values = ["--set=isolation.quota.pods=0", &format!("--set-json=tenantIsolation={own}")];
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &values, ["blue"]).await?;
    let _operator = super_cluster.operator.start(OFTEN).await?;
    blue.add_namespace("more").await?;
    blue.apply(&kinds::SERVICE_ACCOUNT.object("more/default", json!({}))).await?;
    super_cluster.await_object(kinds::SERVICE_ACCOUNT, "blue-more/default").await?;
    super_cluster.await_settled(&[]).await?;

    let keys = Vec::from_iter((0..8).map(|n| format!("{}/p{n}", ["default", "more"][n % 2])));
    let containers = json!({"containers": [{"name": "main", "image": "a", "resources": {"requests": {"cpu": "100m"}}}]});
    let pods = Vec::from_iter(keys.iter().map(|key| pod(key, containers.clone())));
    try_join_all(pods.iter().map(|pod| blue.apply(pod))).await?;
    blue.add_namespace("too-many").await?;
    for namespace in ["default", "more"] {
        blue.apply(&claim(&format!("{namespace}/data"), json!({}))).await?;
        blue.apply(&service(&format!("{namespace}/lb"), json!({"type": "LoadBalancer"}))).await?;
    }
    let ports =
        json!([{"name": "a", "port": 1}, {"name": "b", "port": 2}, {"name": "c", "port": 3}]);
    blue.apply(&service("default/edited", json!({"ports": ports}))).await?;
    super_cluster.await_object(kinds::SERVICE, "blue-default/edited").await?;
    blue.patch(kinds::SERVICE, "default/edited", json!({"spec": {"type": "NodePort"}})).await?;

    let refusals = async || {
        let events = blue.list(kinds::EVENT, "", "").await?;
        let refused = events.iter().filter(|event| event["reason"] == "ExceededQuota");
        let mut kinds = Vec::from_iter(refused.filter_map(|it| it["regarding"]["kind"].as_str()));
        kinds.sort_unstable();
        Ok(kinds.join(" "))
    };
    let expected = "Namespace PersistentVolumeClaim Pod Pod Pod Pod Pod Service Service";
    until_eq("the refusals", expected, refusals).await?;
    let copies = async || super_cluster.list(kinds::POD, "", "").await;
    until_eq("the copies", 3, async || Ok(copies().await?.len())).await?;
    super_cluster
        .await_field(kinds::SERVICE, "blue-default/edited", "/spec/type", "ClusterIP")
        .await?;

    let metadata = copies().await?.remove(0)["metadata"].take();
    let key = format!(
        "{}/{}",
        metadata["namespace"].as_str().unwrap(),
        metadata["name"].as_str().unwrap()
    );
    super_cluster.patch_status(kinds::POD, &key, json!({"phase": "Succeeded"})).await?;
    until_eq("the room that an ended pod leaves", 4, async || Ok(copies().await?.len())).await
}
