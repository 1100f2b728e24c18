//! Both classes in one operator.

use anyhow::Context;
use mc_e2e::eventually;
use mc_e2e::ingress_controller::gateway_api::add_crds;
use mc_e2e::ingress_controller::{LEASE, objects};
use rustix::process::Signal;

use super::super::fixtures::{COPIES, SYSTEM};
use super::super::webhooks::start_serving;
use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_class_is_served_once_its_crds_come_and_old_routes_stay_until_the_new_are_ready,
        one_replica_serves_the_class_whose_lease_is_free_and_later_the_other,
        an_invalid_config_gateway_is_refused_with_either_class_first,
    ]
}

async fn one_replica_serves_the_class_whose_lease_is_free_and_later_the_other(
    bed: &Bed,
) -> Result<()> {
    let knative = Knative::start(bed, &["--set=gatewayApi.enabled=true"]).await?;
    knative.add_revision("blue").await?;
    add_crds(&knative).await?;
    let _istio = knative.add_gateway_pod("first").await?;
    let _traefik = knative.add_traefik(knative.add_gateways().await?, 1, &[]).await?;
    let lease = format!("{SYSTEM}/{LEASE}");
    let holder = "net-istio-controller_0c9a8d74-9cb7-44dd-b98e-09fd62def2f4";
    let spec = json!({"spec": {"holderIdentity": holder, "leaseDurationSeconds": 3600}});
    knative.apply(&kinds::LEASE.object(&lease, spec)).await?;
    let theirs = knative.apply(&objects::ingress("theirs", &route("theirs", BLUE))).await?;

    let leader = knative.operator.start(&[]).await?;
    knative.serve(&public("ours", &[path(BLUE)])).await?;
    let standby = knative.operator.start(&[]).await?;
    standby.await_log("standing by").await?;
    assert_eq!(knative.get(kinds::INGRESS, "app/theirs").await?, theirs);
    assert_eq!(names(&knative, kinds::LEASE, SYSTEM).await?.len(), 2);

    // An Ingress that goes to that class keeps its routes until it has new ones.
    knative.apply(&objects::ingress("ours", &public("ours", &[path(BLUE)])["spec"])).await?;
    knative.serve(&public("later", &[path(BLUE)])).await?;
    assert_eq!(names(&knative, ROUTE, APP).await?, ["later.test", "ours.test"]);

    // But it does not keep a host that it has made private.
    let mut hidden = public("hidden", &[path(BLUE)]);
    knative.serve(&hidden).await?;
    hidden["spec"]["rules"][0]["visibility"] = "ClusterLocal".into();
    knative.apply(&objects::ingress("hidden", &hidden["spec"])).await?;
    await_names(&knative, ROUTE, APP, &["later.test", "ours.test"]).await?;

    knative.patch(kinds::LEASE, &lease, json!({"spec": {"holderIdentity": ""}})).await?;
    knative.await_ready("theirs").await?;
    await_names(&knative, ROUTE, APP, &["later.test"]).await?;
    assert_eq!([leader.metric("mc_leader").await?, standby.metric("mc_leader").await?], [1.0, 0.0]);
    Ok(())
}

async fn an_invalid_config_gateway_is_refused_with_either_class_first(bed: &Bed) -> Result<()> {
    let values = ["--set=webhook.create=true,gatewayApi.enabled=true"];
    for class in ["gateway-api", "istio"] {
        let knative = match class {
            "istio" => Knative::start(bed, &values).await?,
            _ => Knative::without_istio(bed, &values).await?,
        };
        let (_operator, port) = start_serving(&knative).await?;
        let service = format!("{SYSTEM}/net-{class}-webhook");
        let name = format!("config.webhook.{class}.networking.internal.knative.dev");
        knative.redirect_webhooks(&service, &[(kinds::VALIDATING_WEBHOOKS, &name)], port).await?;
        knative
            .apply(&objects::loopback_slice(&service, "pod", &[("https-webhook", port)]))
            .await?;

        let labels = json!({"app.kubernetes.io/name": "knative-serving", "app.kubernetes.io/component": "net-gateway-api"});
        let configure = async |entries: &str| {
            let map = json!({"metadata": {"labels": labels}, "data": {"local-gateways": entries}});
            knative.apply(&kinds::CONFIG_MAP.object("knative-serving/config-gateway", map)).await
        };
        let refusal = eventually("a refusal", async || {
            configure("[{class: a, gateway: b/c}]").await?;
            configure("[{class: a}]").await.err().context("it was let through")
        });
        let refusal = format!("{:#}", refusal.await?);
        assert!(refusal.contains("denied the request: data.local-gateways"), "{refusal}");
    }
    Ok(())
}

async fn a_class_is_served_once_its_crds_come_and_old_routes_stay_until_the_new_are_ready(
    bed: &Bed,
) -> Result<()> {
    let knative = Knative::start(bed, &["--set=gatewayApi.enabled=true"]).await?;
    knative.add_revision("blue").await?;
    let istio = knative.add_gateway_pod("first").await?;
    let operator = knative.operator.start(&["--probe-max-retry-delay-seconds=1"]).await?;
    let secret = knative.apply(&certificate("app/web", &["web.app.test"])?).await?;
    let of_gateway_api = with_tls("web", "web", "Enabled");
    let of_istio = objects::ingress("web", &of_gateway_api["spec"]);
    knative.serve(&of_istio).await?;
    let leases = async || anyhow::Ok(names(&knative, kinds::LEASE, SYSTEM).await?.len());
    assert_eq!((operator.probe("/readyz").await?.0, leases().await?), (200, 2));

    add_crds(&knative).await?;
    let traefik = knative.add_traefik(knative.add_gateways().await?, 1, &[]).await?;
    knative.serve(&public("new", &[path(BLUE)])).await?;
    assert_eq!(leases().await?, 3);

    let url = "http://web.app.test/";
    traefik.process.signal(Signal::STOP)?;
    knative.apply(&of_gateway_api).await?;
    knative.await_unready("web", "Unknown", "no gateway has accepted").await?;
    assert_eq!(istio.public(url).await?, "blue");
    traefik.process.signal(Signal::CONT)?;
    let ready = knative.await_ready("web").await?;
    let address = &ready["status"]["publicLoadBalancer"]["ingress"][0]["domainInternal"];
    assert_eq!(address, "external.edge.svc.cluster.local");
    assert_eq!(traefik.secure(&secret, "https://web.app.test/").await?, "blue");
    for (kind, namespace) in
        [(kinds::VIRTUAL_SERVICE, APP), (kinds::GATEWAY, APP), (kinds::SECRET, COPIES)]
    {
        await_names(&knative, kind, namespace, &[]).await?;
    }

    until_eq("Istio to have no route", "404", async || istio.public(url).await).await?;
    istio.set_lagging(true);
    knative.apply(&of_istio).await?;
    knative.await_unready("web", "Unknown", "pod istio-system/first").await?;
    assert_eq!(traefik.public(url).await?, "blue");
    istio.set_lagging(false);
    knative.await_ready("web").await?;
    await_names(&knative, ROUTE, APP, &["new.test"]).await?;
    await_names(&knative, GRANT, APP, &[]).await?;
    await_listeners(&knative, &[]).await?;
    assert_settled(&knative).await?;

    // An older Ingress does not take a host by changing its class.
    knative.add_namespace("other").await?;
    let mut holder = public("holder", &[path(BLUE)]);
    holder["metadata"]["namespace"] = "other".into();
    holder["spec"]["rules"][0]["hosts"] = json!(["web.app.test"]);
    knative.apply(&holder).await?;
    knative.await_object(ROUTE, "other/web.app.test").await?;
    knative.apply(&of_gateway_api).await?;
    knative.await_unready("web", "Unknown", "other/holder has the host").await.map(drop)
}
