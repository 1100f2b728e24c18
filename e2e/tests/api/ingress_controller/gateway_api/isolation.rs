//! Two Gateways that come to have one port.

use super::*;

const LOCAL: &str = "edge/local";
const HOST: &str = "web.app.svc.cluster.local";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_private_route_goes_when_only_its_listener_moves_to_the_public_port,
        a_private_route_goes_if_the_gateways_cannot_be_compared,
        a_private_route_is_refused_if_other_pods_serve_it_too,
        a_private_route_outlasts_the_pods_of_gateways_that_were_apart,
        an_invalid_ingress_loses_its_private_route_too,
        a_private_route_goes_while_another_cannot_be_withdrawn,
    ]
}

async fn share_the_port(knative: &Knative) -> Result<()> {
    let listeners = knative.get(GATEWAY, EXTERNAL).await?["spec"]["listeners"].take();
    knative.patch(GATEWAY, LOCAL, json!({"spec": {"listeners": listeners}})).await.map(drop)
}

async fn await_no_leak(serving: &Serving, words: &str) -> Result<()> {
    serving.await_unready("web", "Unknown", words).await?;
    assert!(!serving.has(ROUTE, &format!("app/{HOST}")).await?);
    let url = format!("http://{HOST}/");
    until_eq("no private route", "404", async || serving.traefik.public(&url).await).await
}

async fn a_private_route_goes_when_only_its_listener_moves_to_the_public_port(
    bed: &Bed,
) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.serve(&ingress("web", &route("web", BLUE))).await?;
    share_the_port(&serving).await?;
    await_no_leak(&serving, "which makes cluster-local hosts public").await
}

async fn a_private_route_goes_while_another_cannot_be_withdrawn(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let mut spec = route("web", BLUE);
    serving.serve(&ingress("web", &spec)).await?;
    let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE", "DELETE"], "resources": ["httproutes"], "resourceNames": ["web.app.test"]}]);
    let edit = async || serving.patch(ROUTE, "app/web.app.test", json!({})).await;
    crate::admit_only(&serving, (&rules, "false"), edit).await?;
    spec["rules"][1]["hosts"] = json!(["other.test"]);
    serving.apply(&ingress("web", &spec)).await?;
    serving.await_unready("web", "Unknown", "it is frozen").await?;

    share_the_port(&serving).await?;
    await_names(&serving, ROUTE, APP, &["web.app.test"]).await
}

async fn a_private_route_goes_if_the_gateways_cannot_be_compared(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.serve(&ingress("web", &route("web", BLUE))).await?;
    let mut config = serving.traefik.ports.config("edge", "");
    config["local-gateways"] = format!("[{{class: traefik, gateway: {LOCAL}}}]").into();
    serving.configure("config-gateway", config).await?;
    share_the_port(&serving).await?;
    await_no_leak(&serving, "may have the same pods").await
}

/// Gives each Gateway's Service one pod of its own, on the public port.
async fn separate_the_pods(knative: &Knative, port: u16, external: &str) -> Result<()> {
    let endpoints = json!({"endpoints": [{"addresses": [external]}]});
    knative.patch(kinds::SLICE, "edge/external-traefik-1", endpoints).await?;
    let public_port = json!({"ports": [{"name": "http", "port": port}]});
    knative.patch(kinds::SLICE, "edge/local-traefik-1", public_port).await?;
    share_the_port(knative).await
}

async fn a_private_route_is_refused_if_other_pods_serve_it_too(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let (ports, words) = (serving.traefik.ports, "serves the local Gateway's routes too");
    let second = serving.add_traefik(ports, 2, &[]).await?;
    for slice in ["edge/external-traefik-2", "edge/local-traefik-2"] {
        serving.delete(kinds::SLICE, slice).await?;
    }
    serving.serve(&ingress("web", &route("web", BLUE))).await?;
    separate_the_pods(&serving, ports.public, "127.0.0.2").await?;
    await_no_leak(&serving, words).await?;

    let create = async {
        serving.apply(&ingress("new", &route("new", BLUE))).await?;
        serving.await_unready("new", "Unknown", words).await.map(drop)
    };
    let ask = async || second.public("http://new.app.svc.cluster.local/").await;
    assert_eq!(answers_during(create, ask).await?, ["404"]);
    Ok(())
}

async fn an_invalid_ingress_loses_its_private_route_too(bed: &Bed) -> Result<()> {
    for has_own_pods in [false, true] {
        let serving = Serving::start(bed).await?;
        let ports = serving.traefik.ports;
        let mut spec = route("web", BLUE);
        serving.serve(&ingress("web", &spec)).await?;
        spec["httpOption"] = "Bogus".into();
        serving.apply(&ingress("web", &spec)).await?;
        serving.await_unready("web", "Unknown", "spec.httpOption").await?;

        let _second = serving.add_traefik(ports, 2, &[]).await?;
        for slice in ["edge/external-traefik-2", "edge/local-traefik-2"] {
            serving.delete(kinds::SLICE, slice).await?;
        }
        match has_own_pods {
            true => separate_the_pods(&serving, ports.public, "127.0.0.2").await?,
            false => share_the_port(&serving).await?,
        }
        await_names(&serving, ROUTE, APP, &["web.app.test"]).await?;
    }
    Ok(())
}

async fn a_private_route_outlasts_the_pods_of_gateways_that_were_apart(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    // Nothing listens there.
    separate_the_pods(&serving, serving.traefik.ports.public, "127.0.0.3").await?;
    let mut web = ingress("web", &json!({"rules": [rule("ClusterLocal", &[HOST], &[path(BLUE)])]}));
    serving.serve(&web).await?;
    assert_eq!(names(&serving, ROUTE, APP).await?, [HOST]);
    let key = &format!("app/{HOST}");
    let before = serving.get(ROUTE, key).await?;

    serving.running.stop().await?;
    serving.delete(kinds::SLICE, "edge/external-traefik-1").await?;
    web["metadata"]["annotations"]["seen"] = "yes".into();
    serving.apply(&web).await?;
    let _operator = serving.operator.start(&[]).await?;
    serving.await_field(ROUTE, key, "/metadata/annotations/seen", "yes").await?;
    assert_eq!(serving.get(ROUTE, key).await?["metadata"]["uid"], before["metadata"]["uid"]);
    Ok(())
}
