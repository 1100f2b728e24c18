//! When an Ingress is Ready.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::{Bed, free_port, kinds};
use serde_json::json;

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        every_pod_of_every_gateway_must_serve_and_status_names_one_that_does_not,
        a_failed_generation_and_new_gateways_are_probed_afresh,
        the_lax_rule_asks_only_what_upstream_asks,
    ]
}

async fn every_pod_of_every_gateway_must_serve_and_status_names_one_that_does_not(
    bed: &Bed,
) -> Result<()> {
    let knative = Knative::start(bed, &[]).await?;
    knative.add_revision("blue").await?;
    let _operator = knative.operator.start(&["--probe-max-retry-delay-seconds=1"]).await?;
    knative.apply(&ingress("web", &route("web", BLUE))).await?;
    let waiting = knative
        .await_unready(
            "web",
            "Unknown",
            "Service istio-system/istio-ingressgateway has no ready pod",
        )
        .await?;
    let expected = "LoadBalancerReady Unknown Uninitialized, NetworkConfigured True, Ready Unknown Uninitialized";
    assert_eq!(conditions(&waiting), expected);

    // Only on the local side is there a pod that does not listen.
    let dead =
        loopback_slice("istio-system/knative-local-gateway", "dead", &[("http2", free_port()?)]);
    knative.apply(&dead).await?;
    let _first = knative.add_gateway_pod("first").await?;
    knative.await_unready("web", "Unknown", "pod istio-system/dead at 127.0.0.1:").await?;
    let status = knative.operator.run(&["status"]).await?.success()?;
    assert!(status.contains("asked for http://web.app/healthz: Connection refused"), "{status}");
    let unready =
        json!({"endpoints": [{"addresses": ["127.0.0.1"], "conditions": {"ready": false}}]});
    knative.patch(kinds::SLICE, "istio-system/knative-local-gateway-dead", unready).await?;
    knative.await_ready("web").await?;

    // With TLS alone there is only the Ingress's own Gateway to probe.
    let second = knative.add_gateway_pod("second").await?;
    second.set_lagging(true);
    knative.apply(&certificate("app/secure", &["secure.test"])?).await?;
    let mut only_path = path(BLUE);
    (only_path["path"], only_path["headers"]) = ("/api".into(), json!({"Tag": {"exact": "new"}}));
    let spec = json!({"rules": [rule("ExternalIP", &["secure.test"], &[only_path])], "tls": [tls("secure", &["secure.test"])]});
    knative.apply(&ingress("secure", &spec)).await?;
    let held = format!(
        "pod istio-system/second at {}, asked for https://secure.test/api/healthz",
        second.address(PUBLIC[1])
    );
    knative.await_unready("secure", "Unknown", &held).await?;
    second.set_lagging(false);
    knative.await_ready("secure").await.map(drop)
}

async fn a_failed_generation_and_new_gateways_are_probed_afresh(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.serve(&ingress("web", &route("web", BLUE))).await?;
    serving.gateway.set_lagging(true);
    let mut spec = route("web", GREEN);
    spec["rules"][0]["http"]["paths"][0]["splits"][0]["servicePort"] = "main".into();
    serving.apply(&ingress("web", &spec)).await?;
    let failed = serving.await_unready("web", "Unknown", "has no port named main").await?;
    assert_eq!(
        conditions(&failed),
        "LoadBalancerReady Unknown, NetworkConfigured Unknown, Ready Unknown ReconcileIngressFailed"
    );
    let ports = json!([{"name": "http", "port": 80}, {"name": "main", "port": 82}]);
    serving.patch(kinds::SERVICE, "app/green", json!({"spec": {"ports": ports}})).await?;
    serving.await_unready("web", "Unknown", "it still serves older routes").await?;
    serving.gateway.set_lagging(false);
    serving.serve(&ingress("web", &route("web", GREEN))).await?;

    let service = "istio-ingressgateway.istio-system.svc.cluster.local";
    serving.configure("config-istio", json!({"gateway.other": service})).await?;
    serving
        .await_unready("web", "Unknown", "the Gateway knative-serving/other does not exist")
        .await?;
    let spec =
        serving.get(kinds::GATEWAY, "knative-serving/knative-ingress-gateway").await?["spec"]
            .take();
    for (field, wrong) in [
        ("hosts", json!(["else.test"])),
        ("port", json!({"name": "http", "number": 81, "protocol": "HTTP"})),
    ] {
        let mut spec = spec.clone();
        spec["servers"][0][field] = wrong;
        serving
            .apply(&kinds::GATEWAY.object("knative-serving/other", json!({"spec": spec})))
            .await?;
        serving
            .await_unready("web", "Unknown", "no server of the Gateway knative-serving/other has")
            .await?;
        serving.delete(kinds::GATEWAY, "knative-serving/other").await?;
        serving.await_unready("web", "Unknown", "does not exist").await?;
    }
    serving.apply(&kinds::GATEWAY.object("knative-serving/other", json!({"spec": spec}))).await?;
    serving.await_ready("web").await?;
    assert_eq!(serving.gateway.public("http://web.app.test/").await?, "green");
    Ok(())
}

async fn the_lax_rule_asks_only_what_upstream_asks(bed: &Bed) -> Result<()> {
    let knative = Knative::start(bed, &["--set=probing=lax"]).await?;
    knative.add_revision("blue").await?;
    let _operator = knative.operator.start(&[]).await?;
    knative.serve(&ingress("podless", &route("podless", BLUE))).await?;

    let gateway = knative.add_gateway_pod("first").await?;
    gateway.set_lagging(true);
    let rules = [rule("ClusterLocal", &["inner.app.svc.cluster.local"], &[path(BLUE)])];
    knative.serve(&ingress("inner", &json!({"rules": rules}))).await?;
    knative.apply(&ingress("web", &route("web", BLUE))).await?;
    knative.await_unready("web", "Unknown", "it answers 404").await?;
    gateway.set_lagging(false);
    knative.await_ready("web").await.map(drop)
}
