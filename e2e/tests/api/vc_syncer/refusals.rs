//! An update that is refused keeps nothing open that its tenant has closed.

use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::vc_syncer::objects::{pod, service};
use mc_e2e::{Bed, until_eq};

use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_service_over_its_quota_is_still_narrowed,
        an_ingress_with_a_taken_host_still_loses_the_old_ones,
        a_pod_with_a_refused_image_still_gets_its_labels,
    ]
}

async fn a_service_over_its_quota_is_still_narrowed(bed: &Bed) -> Result<()> {
    let values = [r#"--set-json=isolation.quota={"services.nodeports": 2}"#];
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &values, ["blue"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let ports = |numbers: &[u16]| {
        Value::from_iter(numbers.iter().map(|it| json!({"name": format!("p{it}"), "port": it})))
    };
    let (key, copy) = ("default/lb", "blue-default/lb");
    blue.apply(&service(key, json!({"type": "LoadBalancer", "ports": ports(&[1, 2])}))).await?;
    super_cluster.await_object(kinds::SERVICE, copy).await?;

    let internal = json!({"service.beta.kubernetes.io/aws-load-balancer-internal": "true"});
    let spec = json!({"ports": ports(&[1, 3, 4]), "loadBalancerSourceRanges": ["10.0.0.0/8"]});
    blue.patch(kinds::SERVICE, key, json!({"metadata": {"annotations": internal}, "spec": spec}))
        .await?;
    blue.await_warning("default", "services.nodeports").await?;
    let path = "/metadata/annotations/service.beta.kubernetes.io~1aws-load-balancer-internal";
    super_cluster.await_field(kinds::SERVICE, copy, path, "true").await?;
    let spec = super_cluster.get(kinds::SERVICE, copy).await?["spec"].take();
    assert_eq!(spec["loadBalancerSourceRanges"], json!(["10.0.0.0/8"]));
    assert_eq!((&spec["ports"][0]["port"], &spec["ports"][1]), (&json!(1), &Value::Null));
    await_rest(&operator).await?;

    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["services"]}]);
    let add = json!({"spec": {"ports": ports(&[443, 3])}});
    let edit =
        async || super_cluster.patch(kinds::SERVICE, "default/kubernetes", add.clone()).await;
    crate::admit_only(&super_cluster, (&rules, "object.spec.ports.all(it, it.port != 3)"), edit)
        .await?;
    let spec = json!({"type": "ClusterIP", "loadBalancerSourceRanges": null});
    blue.patch(kinds::SERVICE, key, json!({"spec": spec})).await?;
    super_cluster.await_field(kinds::SERVICE, copy, "/spec/type", "ClusterIP").await
}

async fn an_ingress_with_a_taken_host_still_loses_the_old_ones(bed: &Bed) -> Result<()> {
    let values = ["--set=extraSyncingResources={ingress}"];
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &values, ["blue"]).await?;
    super_cluster.apply(&ingress("default/theirs", "taken.test")).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let (key, copy) = ("default/shop", "blue-default/shop");
    let with_hosts = |hosts: &[&str]| {
        let backend = json!({"service": {"name": "web", "port": {"number": 80}}});
        let http = json!({"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]});
        let rules = Value::from_iter(hosts.iter().map(|host| json!({"host": host, "http": http})));
        INGRESS.object(key, json!({"spec": {"rules": rules}}))
    };
    let hosts = async || {
        let rules = super_cluster.get(INGRESS, copy).await?["spec"]["rules"].take();
        Ok(Value::from_iter(rules.as_array().into_iter().flatten().map(|it| it["host"].clone())))
    };
    blue.apply(&with_hosts(&["a.test", "b.test"])).await?;
    until_eq("both hosts", json!(["a.test", "b.test"]), hosts).await?;

    let mut refused = with_hosts(&["a.test", "taken.test"]);
    refused["metadata"]["annotations"] = json!({"allowlist": "10.0.0.0/8"});
    blue.apply(&refused).await?;
    blue.await_warning("default", "the host taken.test overlaps").await?;
    super_cluster
        .await_field(INGRESS, copy, "/metadata/annotations/allowlist", "10.0.0.0/8")
        .await?;
    assert_eq!(hosts().await?, json!(["a.test"]));
    await_rest(&operator).await?;

    // It does not trade that restriction for one that it cannot have.
    let mut traded = with_hosts(&["a.test"]);
    traded["metadata"]["annotations"] =
        json!({"nginx.ingress.kubernetes.io/auth-tls-secret": "a/b"});
    blue.apply(&traded).await?;
    blue.await_warning("default", "it might be open to anybody").await?;
    await_rest(&operator).await?;
    assert_eq!(
        super_cluster.get(INGRESS, copy).await?["metadata"]["annotations"]["allowlist"],
        "10.0.0.0/8"
    );

    blue.apply(&with_hosts(&["taken.test"])).await?;
    super_cluster.await_absence(INGRESS, copy).await
}

async fn a_pod_with_a_refused_image_still_gets_its_labels(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    let (key, copy) = ("default/web", "blue-default/web");
    let with_image = |image| pod(key, json!({"containers": [{"name": "main", "image": image}]}));
    blue.apply(&with_image("good")).await?;
    super_cluster.await_object(kinds::POD, copy).await?;
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["pods"]}]);
    let rule = "object.spec.containers[0].image != 'bad' && !('bad' in object.metadata.labels)";
    let mut refused = with_image("bad");
    let create = async || {
        let mut pod = refused.clone();
        pod["metadata"] = json!({"namespace": "blue-default", "name": "forbidden"});
        super_cluster.apply(&pod).await
    };
    crate::admit_only(&super_cluster, (&rules, rule), create).await?;

    refused["metadata"]["labels"] = json!({"quarantined": "true", "bad": "too"});
    blue.apply(&refused).await?;
    blue.await_warning("default", "it is frozen").await?;
    super_cluster.await_field(kinds::POD, copy, "/metadata/labels/quarantined", "true").await?;
    let labels = super_cluster.get(kinds::POD, copy).await?["metadata"]["labels"].take();
    assert!(labels["app.kubernetes.io/name"].is_null() && labels["bad"].is_null(), "{labels}");
    Ok(())
}
