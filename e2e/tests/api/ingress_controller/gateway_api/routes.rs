//! Routing, and when an Ingress is Ready.

use anyhow::Context;
use axum::http::{Method, Version};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use mc_e2e::ingress_controller::{http, readiness};
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        traefik_carries_splits_headers_paths_grpc_and_websockets,
        private_hosts_stay_inside_and_a_mapping_leads_to_one,
        a_move_to_a_new_revision_drops_no_request,
        a_move_that_drops_a_host_or_tls_too_waits_on_the_old_revision,
        ready_waits_for_every_pod_and_gives_the_gateways_own_reason,
        a_gateway_is_probed_at_its_address_and_with_the_proxy_protocol,
    ]
}

fn with(mut path: Value, field: &str, value: impl Into<Value>) -> Value {
    path[field] = value.into();
    path
}

async fn traefik_carries_splits_headers_paths_grpc_and_websockets(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let traefik = &serving.traefik;
    let mut on_http2 = with(path(GREEN), "path", "/h2");
    on_http2["splits"][0]["servicePort"] = "http2".into();
    let mut rest = with(path(BLUE), "appendHeaders", json!({"Before": "path"}));
    rest["splits"][0]["appendHeaders"] = json!({"After": "split"});
    let mut paths = vec![
        with(path(GREEN), "headers", json!({"Knative-Serving-Tag": {"exact": "new"}})),
        with(path(&[("blue", 50), ("green", 50)]), "path", "/split"),
        on_http2,
    ];
    // These make it more than one HTTPRoute can hold.
    paths.extend((0..8).map(|number| with(path(GREEN), "path", format!("/{number}"))));
    // Traefik has one set of headers for each Service. Serving gives a Revision only one, too.
    paths[1]["splits"][0]["appendHeaders"] = rest["splits"][0]["appendHeaders"].clone();
    paths.push(rest);
    serving.serve(&public("web", &paths)).await?;
    assert_eq!(names(&serving, ROUTE, APP).await?, ["web.test", "web.test-2"]);

    let ask = async |path: &str, headers| {
        traefik.send(http::get(&format!("http://web.test{path}"), headers)?).await
    };
    let seen = ask("/", &[("before", "client")]).await?;
    assert_eq!([&seen.headers()["seen-before"], &seen.headers()["seen-after"]], ["path", "split"]);
    assert_eq!(http::outcome(ask("/", &[("Knative-Serving-Tag", "new")]).await?).await?, "green");
    for (path, expected) in [("/0/a", "green"), ("/7", "green"), ("/8", "blue"), ("/flaky", "503")]
    {
        assert_eq!(http::outcome(ask(path, &[]).await?).await?, expected, "{path}");
    }
    let mut split = BTreeSet::new();
    for _ in 0..30 {
        split.insert(traefik.public("http://web.test/split").await?);
    }
    assert_eq!(Vec::from_iter(split), ["blue", "green"]);

    let mut call = http::get(
        "http://web.test/h2/Ping",
        &[("content-type", "application/grpc"), ("te", "trailers")],
    )?;
    (*call.method_mut(), *call.version_mut()) = (Method::POST, Version::HTTP_2);
    let reply = traefik.send(call).await?.into_body().collect().await?;
    assert_eq!(reply.trailers().context("no trailers")?["grpc-message"], "green");
    let upgraded = ask("/", &[("connection", "upgrade"), ("upgrade", "websocket")]).await?;
    let mut lines = BufReader::new(TokioIo::new(hyper::upgrade::on(upgraded).await?)).lines();
    assert_eq!(lines.next_line().await?.as_deref(), Some("blue"));
    assert_settled(&serving).await?;

    let mut shared = public("web", &[path(BLUE)]);
    shared["metadata"]["annotations"]["cors.v1.ingress-controller/allow-origins"] =
        "https://a.test".into();
    serving.serve(&shared).await?;
    serving.await_warning(APP, "add HTTPRouteCORS to supported-features").await?;
    await_names(&serving, ROUTE, APP, &["web.test"]).await?;
    let features = "supported-features: [HTTPRouteCORS, HTTPRouteRequestTimeout]";
    serving.configure("config-gateway", traefik.ports.config("edge", features)).await?;
    let origins = "/spec/rules/1/filters/0/cors/allowOrigins";
    serving.await_field(ROUTE, "app/web.test", origins, json!(["https://a.test"])).await?;
    serving.await_field(ROUTE, "app/web.test", "/spec/rules/1/timeouts/request", "0s").await
}

async fn private_hosts_stay_inside_and_a_mapping_leads_to_one(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let (traefik, host) = (&serving.traefik, "web.app.svc.cluster.local");
    let ready = serving.serve(&ingress("web", &route("web", BLUE))).await?;
    let address = &ready["status"]["privateLoadBalancer"]["ingress"];
    assert_eq!(*address, json!([{"domainInternal": "local.edge.svc.cluster.local"}]));
    let url = format!("http://{host}/");
    assert_eq!([traefik.local(&url).await?, traefik.public(&url).await?], ["blue", "404"]);

    serving.add_backend("web", traefik.ports.local).await?;
    serving.serve(&public("vanity", &[with(path(&[("web", 100)]), "rewriteHost", host)])).await?;
    let mapped = traefik.send(http::get("http://vanity.test/", &[])?).await?;
    assert_eq!(mapped.headers()["seen-host"], host);

    // A second Ingress of the namespace may add a path to a host, and one of another may not.
    let mut second = public("vanity", &[with(path(GREEN), "path", "/challenge")]);
    second["metadata"]["name"] = "challenge".into();
    serving.serve(&second).await?;
    assert_eq!(traefik.public("http://vanity.test/challenge").await?, "green");
    second["metadata"]["namespace"] = "edge".into();
    serving.apply(&second).await?;
    serving.await_warning("edge", "has the host vanity.test").await?;
    assert_eq!(names(&serving, ROUTE, "edge").await?, [""; 0]);
    assert_settled(&serving).await?;

    // A host is withdrawn at once, even if the rest of the change has to wait.
    let mut private = route("web", &[("missing", 100)]);
    private["rules"][1]["visibility"] = "ClusterLocal".into();
    serving.apply(&ingress("web", &private)).await?;
    until_eq("no public route", "404", async || traefik.public("http://web.app.test/").await)
        .await?;
    assert_eq!(traefik.local(&url).await?, "blue");

    // So is one of a rule's hosts, while the other stays.
    let rule_for = |side, hosts| rule(side, hosts, &[path(BLUE)]);
    let both = json!({"rules": [rule_for("ExternalIP", &["a.test", "b.test"])]});
    serving.serve(&ingress("two", &both)).await?;
    let rules = [rule_for("ExternalIP", &["b.test"]), rule_for("ClusterLocal", &["a.test"])];
    let stuck = json!({"rules": rules, "tls": [tls("missing", &["b.test"])]});
    serving.apply(&ingress("two", &stuck)).await?;
    until_eq("one host less", "404", async || traefik.public("http://a.test/").await).await?;
    assert_eq!(traefik.public("http://b.test/").await?, "blue");

    // Each side has a Service of its own, but they lead to one port of one pod.
    let mut listeners = serving.get(GATEWAY, EXTERNAL).await?["spec"]["listeners"].take();
    let ports = json!({"ports": [{"name": "http", "port": traefik.ports.public}]});
    serving.patch(kinds::SLICE, "edge/local-traefik-1", ports).await?;
    serving.patch(GATEWAY, "edge/local", json!({"spec": {"listeners": listeners.take()}})).await?;
    serving.await_unready("web", "Unknown", "which makes cluster-local hosts public").await?;
    until_eq("no private route", "404", async || traefik.public(&url).await).await?;

    // Nor does it come back while that cannot be seen.
    serving.delete(kinds::SERVICE, "edge/local").await?;
    serving.await_unready("web", "Unknown", "may have the same pods").await?;
    assert!(!names(&serving, ROUTE, APP).await?.iter().any(|name| name == host));
    Ok(())
}

async fn a_move_to_a_new_revision_drops_no_request(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let ask = async || serving.traefik.public("http://web.test/").await;
    let mut blue = path(BLUE);
    blue["splits"][0]["appendHeaders"] = json!({"Knative-Serving-Revision": "blue"});
    serving.serve(&public("web", &[blue.clone()])).await?;
    let update = async {
        // The old Revision serves for as long as the gateway does not know the new one.
        serving.apply(&public("web", &[path(&[("late", 100)])])).await?;
        serving.await_unready("web", "Unknown", "ResolvedRefs=False, BackendNotFound").await?;
        assert_eq!(ask().await?, "blue");
        // The activator needs it. Traefik takes a Service's headers from any of its routes.
        let next = serving.get(ROUTE, "app/web.test-next").await?;
        let set = next.pointer("/spec/rules/1/backendRefs/0/filters/0/requestHeaderModifier/set/0");
        assert_eq!(set, Some(&json!({"name": "Knative-Serving-Revision", "value": "blue"})));
        let seen = serving.traefik.send(http::get("http://web.test/", &[])?).await?;
        assert_eq!(seen.headers()["seen-knative-serving-revision"], "blue");
        serving.add_revision("late").await?;
        serving.await_ready("web").await?;
        assert_eq!(ask().await?, "late");
        for shares in [GREEN, BLUE].into_iter().cycle().take(6) {
            serving.serve(&public("web", &[path(shares)])).await?;
            assert_eq!(ask().await?, shares[0].0);
        }
        Ok(())
    };
    // A route whose backend has never existed can be mended.
    serving.apply(&public("typo", &[path(&[("bleu", 100)])])).await?;
    serving.await_unready("typo", "Unknown", "BackendNotFound").await?;
    serving.serve(&public("typo", &[blue])).await?;
    assert_eq!(answers_during(update, ask).await?, ["blue", "green", "late"]);
    assert_eq!(names(&serving, ROUTE, APP).await?, ["typo.test", "web.test"]);
    Ok(())
}

async fn a_move_that_drops_a_host_or_tls_too_waits_on_the_old_revision(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let (traefik, late) = (&serving.traefik, &[("late", 100)]);
    let for_hosts = |hosts, shares| {
        ingress("two", &json!({"rules": [rule("ExternalIP", hosts, &[path(shares)])]}))
    };
    let secret = serving.apply(&certificate("app/own", &["web.app.test"])?).await?;
    serving.serve(&for_hosts(&["a.test", "b.test"], BLUE)).await?;
    serving.serve(&with_tls("web", "own", "Redirected")).await?;

    serving.apply(&for_hosts(&["a.test"], late)).await?;
    serving.apply(&ingress("web", &route("web", late))).await?;
    for name in ["two", "web"] {
        serving.await_unready(name, "Unknown", "-next has ResolvedRefs=False").await?;
    }
    until_eq("one host less", "404", async || traefik.public("http://b.test/").await).await?;
    assert_eq!(traefik.public("http://a.test/").await?, "blue");
    assert_eq!(traefik.secure(&secret, "https://web.app.test/").await?, "blue");

    serving.add_revision("late").await?;
    for (name, url) in [("two", "http://a.test/"), ("web", "http://web.app.test/")] {
        serving.await_ready(name).await?;
        assert_eq!(traefik.public(url).await?, "late");
    }
    await_listeners(&serving, &[]).await?;
    await_names(&serving, GRANT, APP, &[]).await
}

async fn ready_waits_for_every_pod_and_gives_the_gateways_own_reason(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let second = serving.add_traefik(serving.traefik.ports, 2, &[]).await?;
    second.process.signal(Signal::STOP)?;
    serving.apply(&public("web", &[path(BLUE)])).await?;
    serving.await_unready("web", "Unknown", "pod edge/traefik-2 at 127.0.0.2:").await?;
    second.process.signal(Signal::CONT)?;
    serving.await_ready("web").await?;
    assert_eq!(second.public("http://web.test/").await?, "blue");

    let mut listeners = serving.get(GATEWAY, EXTERNAL).await?["spec"]["listeners"].take();
    for (from, status, words) in
        [("Same", "Unknown", "the HTTPRoute web.test has Accepted=False"), ("All", "True", "")]
    {
        listeners[0]["allowedRoutes"]["namespaces"]["from"] = from.into();
        serving.patch(GATEWAY, EXTERNAL, json!({"spec": {"listeners": listeners}})).await?;
        let seen = serving.await_unready("web", status, words).await?;
        let reason = readiness(&seen).context("no condition")?["reason"].as_str();
        assert_eq!(reason, (from == "Same").then_some("NotAllowedByListeners"));
    }
    serving.delete(GATEWAY, EXTERNAL).await?;
    serving.await_unready("web", "Unknown", "the Gateway edge/external: does not exist").await?;
    let status = serving.operator.run(&["status"]).await?.success()?;
    assert!(status.contains("name another in config-gateway"), "{status}");
    Ok(())
}

async fn a_gateway_is_probed_at_its_address_and_with_the_proxy_protocol(bed: &Bed) -> Result<()> {
    let knative = Knative::without_istio(bed, &[]).await?;
    knative.add_revision("blue").await?;
    let flags = [
        "--providers.kubernetesgateway.statusaddress.ip=127.0.0.1",
        "--entrypoints.public.proxyprotocol.insecure",
    ];
    let _traefik = knative.add_traefik(knative.add_gateways().await?, 1, &flags).await?;
    let entry = "[{class: traefik, gateway: edge/external, proxy-protocol-enabled: true}]";
    let local = "[{class: traefik, gateway: edge/local, proxy-protocol-enabled: true}]";
    knative
        .configure("config-gateway", json!({"external-gateways": entry, "local-gateways": local}))
        .await?;
    let _operator = knative.operator.start(&[]).await?;
    let ready = knative.serve(&public("web", &[path(BLUE)])).await?;
    assert_eq!(ready["status"]["publicLoadBalancer"]["ingress"], json!([{"ip": "127.0.0.1"}]));

    // The local entry point does not expect that header.
    knative.apply(&ingress("inner", &route("inner", BLUE))).await?;
    knative
        .await_unready("inner", "Unknown", "the Gateway edge/local at 127.0.0.1:")
        .await
        .map(drop)
}
