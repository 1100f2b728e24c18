//! What Knative's conformance suite asks of routes, through the gateway that stands in for Istio.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use axum::http::{Method, Version};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use libtest_mimic::Trial;
use mc_e2e::ingress_controller::http::{self, Response};
use mc_e2e::{Bed, kinds, until_eq};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        routes_and_splits_carry_http2_grpc_and_websockets,
        headers_are_set_and_matched,
        requests_are_dispatched_by_host_path_and_percentage,
        a_503_is_not_retried_and_a_stall_not_cut_short,
        ready_means_live_and_updates_drop_nothing,
        private_hosts_are_served_only_inside,
    ]
}

/// An Ingress for the public host `<name>.test`.
fn public(name: &str, paths: &[Value]) -> Value {
    ingress(name, &json!({"rules": [rule("ExternalIP", &[&format!("{name}.test")], paths)]}))
}

fn with(mut path: Value, field: &str, value: impl Into<Value>) -> Value {
    path[field] = value.into();
    path
}

async fn ask(serving: &Serving, url: &str, headers: &[(&str, &str)]) -> Result<Response> {
    http::send(serving.gateway.address(PUBLIC[0]), http::get(url, headers)?).await
}

async fn routes_and_splits_carry_http2_grpc_and_websockets(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    for (name, shares) in [("plain", BLUE), ("split", &[("blue", 50), ("green", 50)])] {
        let mut on_http2 = with(path(shares), "path", "/h2");
        on_http2["splits"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|split| split["servicePort"] = 81.into());
        serving.serve(&public(name, &[on_http2, path(shares)])).await?;
        assert_eq!(
            ask(&serving, &format!("http://{name}.test/"), &[]).await?.headers()["seen-version"],
            "HTTP/1.1"
        );
        assert_eq!(
            ask(&serving, &format!("http://{name}.test/h2"), &[]).await?.headers()["seen-version"],
            "HTTP/2.0"
        );

        let (mut by_grpc, mut by_socket) = (BTreeSet::new(), BTreeSet::new());
        for _ in 0..30 {
            let mut call = http::get(
                &format!("http://{name}.test/h2/Ping"),
                &[("content-type", "application/grpc")],
            )?;
            (*call.method_mut(), *call.version_mut(), *call.body_mut()) =
                (Method::POST, Version::HTTP_2, "\0\0\0\0\x02hi".into());
            let reply = http::send(serving.gateway.address(PUBLIC[0]), call)
                .await?
                .into_body()
                .collect()
                .await?;
            by_grpc.insert(
                reply.trailers().context("no trailers")?["grpc-message"].to_str()?.to_owned(),
            );
            assert_eq!(reply.to_bytes(), "\0\0\0\0\x02hi");

            let upgrade = [("connection", "upgrade"), ("upgrade", "websocket")];
            let upgraded = ask(&serving, &format!("http://{name}.test/"), &upgrade).await?;
            let mut socket = BufReader::new(TokioIo::new(hyper::upgrade::on(upgraded).await?));
            socket.write_all(b"ping\n").await?;
            let mut lines = socket.lines();
            by_socket.extend(lines.next_line().await?);
            assert_eq!(lines.next_line().await?.as_deref(), Some("ping"));
        }
        let expected = BTreeSet::from_iter(shares.iter().map(|share| share.0.to_owned()));
        assert_eq!([&by_grpc, &by_socket], [&expected; 2]);
    }
    Ok(())
}

async fn headers_are_set_and_matched(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let tagged = with(path(GREEN), "headers", json!({"Knative-Serving-Tag": {"exact": "new"}}));
    let mut rest = with(path(BLUE), "appendHeaders", json!({"Before": "path"}));
    rest["splits"][0]["appendHeaders"] = json!({"After": "split"});
    serving.serve(&public("web", &[tagged, rest])).await?;
    let seen =
        ask(&serving, "http://web.test/", &[("before", "client"), ("after", "client")]).await?;
    let values = |name| Vec::from_iter(seen.headers().get_all(name));
    assert_eq!([values("seen-before"), values("seen-after")], [["path"], ["split"]]);
    for (tag, expected) in [("new", "green"), ("", "blue"), ("newer", "blue")] {
        assert_eq!(
            http::outcome(
                ask(&serving, "http://web.test/", &[("Knative-Serving-Tag", tag)]).await?
            )
            .await?,
            expected
        );
    }

    serving.serve(&public("probed", &[path(BLUE)])).await?;
    let spec = r#"{"rules":[{"hosts":["probed.test"],"visibility":"ExternalIP","http":{"paths":[{"splits":[{"serviceNamespace":"app","serviceName":"blue","servicePort":80,"percent":100}]}]}}]}"#;
    let hash = data_encoding::HEXLOWER.encode(&Sha256::digest(format!("{spec}appprobed")));
    for (sent, expected) in [("override", &*hash), ("other", "other")] {
        let probe = ask(
            &serving,
            "http://probed.test/",
            &[("K-Network-Probe", "probe"), ("K-Network-Hash", sent)],
        )
        .await?;
        assert_eq!(probe.headers()["k-network-hash"], expected);
    }
    Ok(())
}

async fn requests_are_dispatched_by_host_path_and_percentage(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.add_revision("idle").await?;
    let shares = path(&[("blue", 70), ("idle", 0), ("green", 30)]);
    let paths = [
        with(path(GREEN), "path", "/a/b"),
        with(path(BLUE), "path", "/a"),
        with(shares.clone(), "path", "/split"),
        path(GREEN),
    ];
    let rules = [
        rule("ExternalIP", &["a.test", "b.test"], &[path(BLUE)]),
        rule("ExternalIP", &["a.test.au"], &[path(GREEN)]),
        rule("ExternalIP", &["paths.test"], &paths),
        rule("ExternalIP", &["split.test"], &[shares]),
    ];
    serving.serve(&ingress("web", &json!({"rules": rules}))).await?;
    for (url, expected) in [
        ("a.test", "blue"),
        ("a.test:80", "blue"),
        ("b.test", "blue"),
        ("a.test.au", "green"),
        ("c.test", "404"),
        ("paths.test/a/b/c", "green"),
        ("paths.test/a/c", "blue"),
        ("paths.test/other", "green"),
    ] {
        assert_eq!(serving.gateway.public(&format!("http://{url}")).await?, expected, "{url}");
    }
    for url in ["http://split.test/", "http://paths.test/split"] {
        let mut answers = BTreeMap::<_, u32>::new();
        for _ in 0..600 {
            *answers.entry(serving.gateway.public(url).await?).or_default() += 1;
        }
        // Ten points are over five standard deviations.
        assert!(
            answers.keys().eq(["blue", "green"]) && answers["blue"].abs_diff(420) <= 60,
            "{answers:?}"
        );
    }
    Ok(())
}

async fn a_503_is_not_retried_and_a_stall_not_cut_short(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.serve(&public("web", &[path(BLUE)])).await?;
    assert_eq!(serving.gateway.public("http://web.test/flaky").await?, "503");
    assert_eq!(serving.gateway.public("http://web.test/flaky").await?, "blue");
    assert_eq!(serving.gateway.public("http://web.test/slow").await?, "blue");

    // The gateway does retry on a route that asks for it.
    let mut spec = serving.get(kinds::VIRTUAL_SERVICE, "app/web-ingress").await?["spec"].take();
    spec["http"] =
        json!([{"route": spec["http"][1]["route"], "retries": {"attempts": 1, "retryOn": "503"}}]);
    spec["hosts"] = json!(["theirs.test"]);
    serving.apply(&kinds::VIRTUAL_SERVICE.object("app/theirs", json!({"spec": spec}))).await?;
    until_eq("their route", "blue", async || serving.gateway.public("http://theirs.test/").await)
        .await?;
    assert_eq!(serving.gateway.public("http://theirs.test/flaky").await?, "blue");
    Ok(())
}

async fn ready_means_live_and_updates_drop_nothing(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.serve(&public("web", &[path(BLUE)])).await?;
    let is_done = Cell::new(false);
    let update = async {
        for (number, shares) in [GREEN, BLUE].into_iter().cycle().take(20).enumerate() {
            serving
                .serve(&public(
                    "web",
                    &[with(path(shares), "appendHeaders", json!({"Update": number.to_string()}))],
                ))
                .await?;
            let answer = ask(&serving, "http://web.test/", &[]).await?;
            assert_eq!(answer.headers()["seen-update"], number.to_string());
            assert_eq!(http::outcome(answer).await?, shares[0].0);
        }
        is_done.set(true);
        anyhow::Ok(())
    };
    let keep_asking = async {
        let mut answers = BTreeSet::new();
        while !is_done.get() {
            answers.insert(serving.gateway.public("http://web.test/").await?);
        }
        Ok(answers)
    };
    let ((), answers) = tokio::try_join!(update, keep_asking)?;
    assert_eq!(Vec::from_iter(answers), ["blue", "green"]);
    Ok(())
}

async fn private_hosts_are_served_only_inside(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let host = "inner.app.svc.cluster.local";
    let paths = [
        with(path(GREEN), "path", "/green"),
        with(path(&[("blue", 50), ("green", 50)]), "path", "/split"),
        path(BLUE),
    ];
    let rules = [
        rule("ClusterLocal", &[host], &paths),
        rule("ExternalIP", &["inner.app.test"], &[path(GREEN)]),
    ];
    let ready = serving.serve(&ingress("inner", &json!({"rules": rules}))).await?;
    let balancer = |service| json!({"ingress": [{"domainInternal": format!("{service}.istio-system.svc.cluster.local")}]});
    assert_eq!(ready["status"]["publicLoadBalancer"], balancer("istio-ingressgateway"));
    assert_eq!(ready["status"]["privateLoadBalancer"], balancer("knative-local-gateway"));
    let mut split = BTreeSet::new();
    for form in [host, "inner.app.svc", "inner.app", "inner.app:80"] {
        for (path, expected) in [("/", "blue"), ("/green", "green")] {
            assert_eq!(serving.gateway.local(&format!("http://{form}{path}")).await?, expected);
            assert_eq!(serving.gateway.public(&format!("http://{form}{path}")).await?, "404");
        }
        for _ in 0..8 {
            split.insert(serving.gateway.local(&format!("http://{form}/split")).await?);
        }
    }
    assert_eq!(Vec::from_iter(split), ["blue", "green"]);

    // A DomainMapping leads back to the local gateway, under the private host.
    serving.add_backend("inner", serving.gateway.address(LOCAL[0]).port()).await?;
    serving.serve(&public("vanity", &[with(path(&[("inner", 100)]), "rewriteHost", host)])).await?;
    assert_eq!(ask(&serving, "http://vanity.test/", &[]).await?.headers()["seen-host"], host);

    // Without a local gateway, private hosts must not fall to the public one.
    serving.configure("config-istio", json!({"local-gateways": "[]"})).await?;
    until_eq("the local routes to go", "404", async || {
        serving.gateway.local(&format!("http://{host}/")).await
    })
    .await?;
    assert_eq!(serving.gateway.public(&format!("http://{host}/")).await?, "404");
    assert_eq!(serving.gateway.public("http://inner.app.test/").await?, "green");
    Ok(())
}
