//! The ConfigMaps as they change, and what they switch on.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::{Bed, kinds, until_eq};
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_bad_config_map_leaves_the_last_good_one_in_force,
        selectors_export_to_and_cors_reach_the_routes,
        pod_addressability_makes_and_removes_the_objects_of_serverless_services,
        without_istio_it_is_unready_until_istio_comes,
    ]
}

async fn a_bad_config_map_leaves_the_last_good_one_in_force(bed: &Bed) -> Result<()> {
    let knative = Knative::start(bed, &[]).await?;
    knative.configure("config-istio", mesh_only()).await?;
    let leader = knative.operator.start(&[]).await?;
    knative.serve(&ingress("a", &route("a", BLUE))).await?;
    let standby = knative.operator.start(&[]).await?;

    knative.configure("config-istio", json!({"local-gateways": "- name: inner"})).await?;
    knative.configure("config-network", json!({"cluster-local-domain-tls": "yes"})).await?;
    knative.await_warning(SYSTEM, "data.local-gateways: entry 1: namespace must be").await?;
    knative
        .await_warning(SYSTEM, "data.cluster-local-domain-tls: expected enabled or disabled")
        .await?;
    knative.serve(&ingress("b", &route("b", BLUE))).await?;
    leader.stop().await?;
    knative.serve(&ingress("c", &route("c", BLUE))).await?;
    assert_eq!(names(&knative, kinds::VIRTUAL_SERVICE, APP).await?, ["a-mesh", "b-mesh", "c-mesh"]);
    let status = knative.operator.run(&["status"]).await?.success()?;
    assert!(status.starts_with("knative-serving/config-istio: data.local-gateways"), "{status}");
    assert_eq!(knative.operator.run(&["diff"]).await?.code, Some(2));

    // A process that has never seen a good one must not fall back on the defaults.
    standby.stop().await?;
    let operator = knative.operator.start(&[]).await?;
    knative.apply(&ingress("d", &route("d", BLUE))).await?;
    knative.delete(kinds::INGRESS, "app/c").await?;
    await_names(&knative, kinds::INGRESS, APP, &["a", "b", "d"]).await?;
    await_pass(&operator, 4).await?;
    assert_eq!(names(&knative, kinds::VIRTUAL_SERVICE, APP).await?, ["a-mesh", "b-mesh", "c-mesh"]);
    knative.configure("config-istio", mesh_only()).await?;
    knative.configure("config-network", json!({"cluster-local-domain-tls": "disabled"})).await?;
    knative.await_ready("d").await.map(drop)
}

async fn selectors_export_to_and_cors_reach_the_routes(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let spec =
        serving.get(kinds::GATEWAY, "knative-serving/knative-ingress-gateway").await?["spec"]
            .take();
    serving.apply(&kinds::GATEWAY.object("istio-system/gold", json!({"spec": spec}))).await?;
    let gateways = "
- {name: knative-ingress-gateway, namespace: knative-serving, service: istio-ingressgateway.istio-system.svc}
- name: gold
  namespace: istio-system
  service: istio-ingressgateway.istio-system.svc.
  labelSelector: {matchLabels: {tier: gold}}";
    serving.serve(&ingress("web", &route("web", BLUE))).await?;
    serving
        .configure("config-istio", json!({"external-gateways": gateways, "export-to": "."}))
        .await?;
    let routes = async |pointer| {
        Ok(serving
            .get(kinds::VIRTUAL_SERVICE, "app/web-ingress")
            .await?
            .pointer(pointer)
            .cloned()
            .unwrap_or_default())
    };
    until_eq("exportTo", json!([".", "istio-system"]), async || routes("/spec/exportTo").await)
        .await?;

    let cors = json!({"cors.v1.ingress-controller/allow-origins": "https://a.test", "cors.v1.ingress-controller/max-age": "1h"});
    serving
        .patch(
            kinds::INGRESS,
            "app/web",
            json!({"metadata": {"labels": {"tier": "gold"}, "annotations": cors}}),
        )
        .await?;
    let expected = json!(["istio-system/gold", "knative-serving/knative-local-gateway"]);
    until_eq("the gateways", expected, async || routes("/spec/gateways").await).await?;
    let policy = json!({"allowOrigins": [{"exact": "https://a.test"}], "maxAge": "3600s"});
    assert_eq!(
        [routes("/spec/http/1/corsPolicy").await?, routes("/spec/http/3/corsPolicy").await?],
        [Value::Null, policy]
    );
    let ready = serving.await_ready("web").await?;
    assert_eq!(
        ready["status"]["publicLoadBalancer"]["ingress"],
        json!([{"domainInternal": "istio-ingressgateway.istio-system.svc."}])
    );
    assert_eq!(serving.gateway.public("http://web.app.test/").await?, "blue");
    assert_settled(&serving).await
}

async fn pod_addressability_makes_and_removes_the_objects_of_serverless_services(
    bed: &Bed,
) -> Result<()> {
    let knative = Knative::start(bed, &[]).await?;
    let _operator = knative.operator.start(&[]).await?;
    knative.apply(&serverless_service("blue")).await?;
    let name = async |name: &str| {
        knative
            .patch_status(
                kinds::SERVERLESS_SERVICE,
                "app/blue",
                json!({"privateServiceName": name}),
            )
            .await
    };
    let await_both = async |names| {
        await_names(&knative, kinds::VIRTUAL_SERVICE, APP, names).await?;
        await_names(&knative, kinds::DESTINATION_RULE, APP, names).await
    };
    name("blue-private").await?;
    assert_settled(&knative).await?;

    knative.configure("config-network", json!({"enable-mesh-pod-addressability": "true"})).await?;
    await_both(&["blue-private"]).await?;
    let host = "blue-private.app.svc.cluster.local";
    let rule = knative.get(kinds::DESTINATION_RULE, "app/blue-private").await?;
    let subset =
        |name, policy| json!({"name": name, "trafficPolicy": {"loadBalancer": {"simple": policy}}});
    assert_eq!(
        rule["spec"],
        json!({"host": host, "subsets": [subset("normal", "LEAST_REQUEST"), subset("direct", "PASSTHROUGH")]})
    );
    assert_eq!(rule["metadata"]["ownerReferences"][0]["kind"], "ServerlessService");
    let http = json!([
        {"match": [{"headers": {"K-Passthrough-Lb": {"exact": "true"}}}], "route": [{"destination": {"host": host, "subset": "direct"}}]},
        {"route": [{"destination": {"host": host, "subset": "normal"}}]},
    ]);
    assert_eq!(
        knative.get(kinds::VIRTUAL_SERVICE, "app/blue-private").await?["spec"],
        json!({"hosts": [host], "http": http})
    );

    knative.delete(kinds::DESTINATION_RULE, "app/blue-private").await?;
    await_both(&["blue-private"]).await?;
    name("renamed").await?;
    await_both(&["renamed"]).await?;
    knative.configure("config-network", json!({"enable-mesh-pod-addressability": "false"})).await?;
    await_both(&[]).await
}

async fn without_istio_it_is_unready_until_istio_comes(bed: &Bed) -> Result<()> {
    let knative = Knative::start(bed, &[]).await?;
    knative.configure("config-istio", mesh_only()).await?;
    let name = "virtualservices.networking.istio.io";
    knative.delete(kinds::CRD, name).await?;
    until_eq("the CRD to go", false, async || knative.has(kinds::CRD, name).await).await?;
    let operator = knative.operator.spawn(&["--kube-api-qps=50"])?;
    operator.await_log(&format!("the CRD {name} is not installed; install Istio")).await?;
    assert_eq!(operator.probe("/readyz").await?.0, 503);
    assert_eq!(operator.logged("--kube-api-qps").len(), 1);

    for crd in crds()? {
        knative.add_crd(&crd).await?;
    }
    knative.serve(&ingress("web", &route("web", BLUE))).await?;
    assert_eq!(operator.probe("/readyz").await?.0, 200);
    Ok(())
}
