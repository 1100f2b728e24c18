//! Both classes in one operator.

use mc_e2e::ingress_controller::gateway_api::add_crds;
use mc_e2e::ingress_controller::objects;
use rustix::process::Signal;

use super::super::fixtures::{COPIES, SYSTEM};
use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_class_is_served_once_its_crds_come_and_old_routes_stay_until_the_new_are_ready,
    ]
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
