//! Hosts that Istio refuses, and hosts or certificates' names that two Ingresses have.

use std::cell::Cell;
use std::collections::BTreeSet;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::ingress_controller::readiness;
use mc_e2e::{Bed, eventually, kinds, until_eq};
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_host_stays_with_the_namespace_that_had_it_first,
        diff_shows_an_ingress_that_would_lose_a_host,
        a_host_that_is_made_private_does_not_wait_for_a_certificate,
        nor_does_it_wait_for_a_config_istio_that_is_invalid_since_the_start,
        ready_needs_a_route_for_every_host_and_a_handshake_for_every_certificate,
        https_outlives_a_wildcard_secret_wherever_that_was,
        a_wildcard_certificate_is_replaced_with_no_gap,
        two_namespaces_are_each_served_with_their_own_wildcard_certificate,
    ]
}

fn public(host: &str, paths: &[Value]) -> Value {
    json!({"rules": [rule("ExternalIP", &[host], paths)]})
}

fn in_other_namespace(mut ingress: Value) -> Value {
    ingress["metadata"]["namespace"] = "other".into();
    ingress
}

async fn a_host_stays_with_the_namespace_that_had_it_first(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.add_namespace("other").await?;
    let older = |host| in_other_namespace(ingress("older", &public(host, &[path(GREEN)])));
    serving.serve(&older("older.test")).await?;
    let mut challenge = path(GREEN);
    challenge["path"] = "/.well-known/acme-challenge/token".into();
    serving.serve(&ingress("challenge", &public("web.test", &[challenge]))).await?;
    serving.serve(&ingress("web", &public("web.test", &[path(BLUE)]))).await?;
    let url = "http://web.test/.well-known/acme-challenge/token";
    assert_eq!(serving.gateway.public(url).await?, "green");

    serving.apply(&older("web.test")).await?;
    eventually("the refusal", async || {
        let refused = serving.get(kinds::INGRESS, "other/older").await?;
        let message = readiness(&refused).map(|ready| ready["message"].to_string());
        let names_holder =
            |it: &String| it.contains("the Ingress app/challenge has the host web.test");
        anyhow::ensure!(message.as_ref().is_some_and(names_holder), "{message:?}");
        Ok(())
    })
    .await?;
    assert_eq!(names(&serving, kinds::VIRTUAL_SERVICE, "other").await?, [""; 0]);
    serving.await_ready("web").await?;

    for name in ["challenge", "web"] {
        serving
            .serve(&ingress(name, &public(&format!("{name}.moved.test"), &[path(BLUE)])))
            .await?;
    }
    until_eq("the new holder", "green", async || serving.gateway.public("http://web.test/").await)
        .await
}

async fn diff_shows_an_ingress_that_would_lose_a_host(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.add_namespace("other").await?;
    serving.serve(&ingress("web", &public("web.test", &[path(BLUE)]))).await?;
    let later = |host| in_other_namespace(ingress("later", &public(host, &[path(GREEN)])));
    let mut status = serving.serve(&later("later.test")).await?["status"].take();
    serving.running.stop().await?;

    // net-istio serves both.
    status["observedGeneration"] =
        serving.apply(&later("web.test")).await?["metadata"]["generation"].take();
    serving.patch_status(kinds::INGRESS, "other/later", status).await?;
    let hosts = json!({"spec": {"hosts": ["web.test"]}});
    serving.patch(kinds::VIRTUAL_SERVICE, "other/later-ingress", hosts).await?;
    let diff = serving.operator.run(&["diff"]).await?;
    let shown = Vec::from_iter(diff.stdout.split_whitespace()).join(" ");
    assert!(diff.code == Some(1) && shown.contains("app/web has"), "{diff:?}");
    Ok(())
}

async fn a_host_that_is_made_private_does_not_wait_for_a_certificate(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let (gateway, paths) = (&serving.gateway, [path(BLUE)]);
    let mut spec = route("web", BLUE);
    spec["rules"][1]["hosts"] = json!(["stays.test", "gone.test", "private.test"]);
    serving.serve(&ingress("web", &spec)).await?;

    let rules = [
        spec["rules"][0].take(),
        rule("ExternalIP", &["stays.test"], &paths),
        rule("ClusterLocal", &["private.test"], &paths),
    ];
    let stuck =
        json!({"httpOption": "Enabled", "rules": rules, "tls": [tls("late", &["stays.test"])]});
    serving.apply(&ingress("web", &stuck)).await?;
    serving.await_unready("web", "Unknown", "the Secret app/late does not exist").await?;
    for url in ["http://gone.test/", "http://private.test/"] {
        until_eq(url, "404", async || gateway.public(url).await).await?;
    }
    assert_eq!(gateway.public("http://stays.test/").await?, "blue");
    assert_eq!(gateway.local("http://web.app/").await?, "blue");

    serving.apply(&certificate("app/late", &["stays.test"])?).await?;
    serving.await_ready("web").await?;
    assert_eq!(gateway.local("http://private.test/").await?, "blue");

    // Nor does it wait for a mistake outside the rules to be mended.
    let rules = [rule("ClusterLocal", &["stays.test"], &paths)];
    serving.apply(&ingress("web", &json!({"rules": rules, "httpOption": "Bogus"}))).await?;
    serving.await_unready("web", "Unknown", "spec.httpOption").await?;
    until_eq("no public host", "404", async || gateway.public("http://stays.test/").await).await?;

    // Or for one in the rules, or for a spec that is too large to be cached.
    for (field, value, words) in [
        ("splits", json!([]), "splits"),
        ("appendHeaders", json!({"a": "b".repeat(300 << 10)}), "is larger than"),
    ] {
        let mut spec = route("web", BLUE);
        serving.serve(&ingress("web", &spec)).await?;
        spec["rules"][1]["visibility"] = "ClusterLocal".into();
        spec["rules"][1]["http"]["paths"][0][field] = value;
        serving.apply(&ingress("web", &spec)).await?;
        serving.await_unready("web", "Unknown", words).await?;
        until_eq(words, "404", async || gateway.public("http://web.app.test/").await).await?;
        assert_eq!(gateway.local("http://web.app/").await?, "blue");
    }

    // A host that may only be misspelt stays.
    serving.serve(&ingress("web", &route("web", BLUE))).await?;
    let (before, mut spec) = (children(&serving).await?, route("web", BLUE));
    (spec["rules"][1]["hosts"], spec["httpOption"]) = (json!(["web.app.test."]), "Bogus".into());
    serving.apply(&ingress("web", &spec)).await?;
    serving.await_unready("web", "Unknown", "spec.httpOption").await?;
    assert_eq!(children(&serving).await?, before);
    Ok(())
}

async fn nor_does_it_wait_for_a_config_istio_that_is_invalid_since_the_start(
    bed: &Bed,
) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    let mut spec = route("web", BLUE);
    spec["rules"][1]["hosts"] = json!(["stays.test", "private.test"]);
    serving.serve(&ingress("web", &spec)).await?;
    serving.configure("config-istio", json!({"external-gateways": "{"})).await?;
    serving.restart().await?;

    let paths = [path(BLUE)];
    let rules = [
        spec["rules"][0].take(),
        rule("ExternalIP", &["stays.test"], &paths),
        rule("ClusterLocal", &["private.test"], &paths),
    ];
    serving.apply(&ingress("web", &json!({"rules": rules}))).await?;
    let gateway = &serving.gateway;
    until_eq("no public host", "404", async || gateway.public("http://private.test/").await)
        .await?;
    assert_eq!(gateway.public("http://stays.test/").await?, "blue");
    assert_eq!(gateway.local("http://web.app/").await?, "blue");
    Ok(())
}

async fn https_outlives_a_wildcard_secret_wherever_that_was(bed: &Bed) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    serving.knative.cluster.start_controllers().await?;
    for (name, namespace) in [("apart", APP), ("beside", COPIES)] {
        let (key, host) = (format!("{namespace}/wild"), format!("a.{name}.test"));
        let secret = serving.apply(&certificate(&key, &[&format!("*.{name}.test")])?).await?;
        let mut spec = public(&host, &[path(BLUE)]);
        spec["tls"] =
            json!([{"hosts": [host], "secretNamespace": namespace, "secretName": "wild"}]);
        serving.serve(&ingress(name, &spec)).await?;
        serving.delete(kinds::SECRET, &key).await?;
        serving.await_unready(name, "Unknown", "does not exist").await?;
        serving.restart().await?;
        await_pass(&serving.running, 1).await?;
        let url = format!("https://{host}/");
        assert_eq!(serving.gateway.secure(PUBLIC[1], &secret, &url).await?, "blue");
    }
    Ok(())
}

async fn ready_needs_a_route_for_every_host_and_a_handshake_for_every_certificate(
    bed: &Bed,
) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.apply(&ingress("numeric", &public("app.123", &[path(BLUE)]))).await?;
    serving.await_unready("numeric", "Unknown", "Istio takes no host that ends as app.123").await?;

    let mut starred = ingress("starred", &public("*.star.test", &[path(BLUE)]));
    starred["metadata"]["annotations"]["argocd.argoproj.io/tracking-id"] = "shop".into();
    serving.serve(&starred).await?;
    for (host, expected) in
        [("a.star.test", "blue"), ("a.b.star.test:80", "blue"), ("star.test", "404")]
    {
        assert_eq!(serving.gateway.public(&format!("http://{host}/")).await?, expected);
    }
    let routes = serving.get(kinds::VIRTUAL_SERVICE, "app/starred-ingress").await?;
    assert_eq!(
        routes["metadata"]["annotations"],
        json!({CLASS: starred["metadata"]["annotations"][CLASS]})
    );

    // The operator cannot judge a key that it cannot read, and the gateway cannot serve this one.
    serving.apply(&certificate("app/first", &["first.test"])?).await?;
    let mut second = certificate("app/second", &["second.test"])?;
    let key = "-----BEGIN RSA PRIVATE KEY-----\nAAAA\n-----END RSA PRIVATE KEY-----\n";
    second["data"]["tls.key"] = data_encoding::BASE64.encode(key.as_bytes()).into();
    serving.apply(&second).await?;
    let spec = json!({
        "rules": [rule("ExternalIP", &["first.test", "second.test"], &[path(BLUE)])],
        "tls": [tls("first", &["first.test"]), tls("second", &["second.test"])],
    });
    serving.apply(&ingress("both", &spec)).await?;
    serving.await_unready("both", "Unknown", "asked for https://second.test/").await?;
    serving.apply(&certificate("app/second", &["second.test"])?).await?;
    serving.await_ready("both").await.map(drop)
}

async fn a_wildcard_certificate_is_replaced_with_no_gap(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let old = serving.apply(&certificate("app/old", &["*.app.test"])?).await?;
    let new = serving.apply(&certificate("app/new", &["*.app.test"])?).await?;
    for name in ["v1", "v2"] {
        serving.serve(&with_tls(name, "old", "")).await?;
    }
    let ask = async |secret, name| {
        serving.gateway.secure(PUBLIC[1], secret, &format!("https://{name}.app.test/")).await
    };
    let is_done = Cell::new(false);
    let replace = async {
        serving.serve(&with_tls("v1", "new", "")).await?;
        assert_eq!([ask(&new, "v1").await?, ask(&old, "v2").await?], ["blue", "blue"]);
        serving.serve(&with_tls("v2", "new", "")).await?;
        await_names(&serving, kinds::SECRET, COPIES, &["app--new-wildcard"]).await?;
        until_eq("one Gateway, for the wildcard", [json!(["*.app.test"])], async || {
            let gateways = serving.list(kinds::GATEWAY, APP, "").await?;
            Ok(Vec::from_iter(gateways.iter().map(|it| it["spec"]["servers"][0]["hosts"].clone())))
        })
        .await?;
        is_done.set(true);
        anyhow::Ok(())
    };
    let keep_asking = async {
        let mut answers = BTreeSet::new();
        while !is_done.get() {
            for name in ["v1", "v2"] {
                // A host only ever moves from the old certificate to the new one.
                answers.insert(match ask(&old, name).await {
                    Err(_) => ask(&new, name).await?,
                    Ok(answer) => answer,
                });
            }
        }
        Ok(answers)
    };
    let ((), answers) = tokio::try_join!(replace, keep_asking)?;
    assert_eq!(Vec::from_iter(answers), ["blue"]);
    eventually("nothing left to do", async || {
        let diff = serving.operator.run(&["diff"]).await?;
        anyhow::ensure!(diff.code == Some(0), "{diff:?}");
        Ok(())
    })
    .await
}

async fn two_namespaces_are_each_served_with_their_own_wildcard_certificate(
    bed: &Bed,
) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    serving.knative.cluster.start_controllers().await?;
    serving.add_namespace("other").await?;
    let first = serving.apply(&certificate("app/wild", &["*.app.test"])?).await?;
    let second = serving.apply(&certificate("other/wild", &["*.app.test"])?).await?;
    serving.serve(&with_tls("first", "wild", "")).await?;
    for name in ["second", "third"] {
        let mut later = in_other_namespace(with_tls(name, "wild", ""));
        later["spec"]["tls"][0]["secretNamespace"] = "other".into();
        serving.serve(&later).await?;
    }
    for (name, secret) in [("first", &first), ("second", &second), ("third", &second)] {
        let url = format!("https://{name}.app.test/");
        assert_eq!(serving.gateway.secure(PUBLIC[1], secret, &url).await?, "blue");
    }
    assert_settled(&serving).await?;

    serving.delete(kinds::INGRESS, "other/third").await?;
    let (gateway, hosts) = (format!("other/{WILDCARD_GATEWAY}"), "/spec/servers/0/hosts");
    serving.await_field(kinds::GATEWAY, &gateway, hosts, json!(["second.app.test"])).await?;
    serving.serve(&ingress("first", &route("first", BLUE))).await?;
    serving.await_field(kinds::GATEWAY, &gateway, hosts, json!(["*.app.test"])).await
}
