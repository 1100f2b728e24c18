//! TLS, own and wildcard Gateways, and the copies of Secrets.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::{Bed, kinds, until_eq};
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        https_works_and_each_ingress_chooses_what_http_gets,
        a_missing_or_bad_certificate_fails_its_ingress_alone_and_routes_stay,
        exactly_the_unused_copies_and_gateways_are_deleted,
        own_gateways_are_watched_and_nothing_foreign_is_overwritten,
    ]
}

async fn https_works_and_each_ingress_chooses_what_http_gets(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    for (name, option, over_http) in
        [("open", "Enabled", "blue"), ("moved", "Redirected", "301"), ("closed", "", "404")]
    {
        let host = format!("{name}.app.test");
        let secret = serving.apply(&certificate(&format!("app/{name}"), &[&host])?).await?;
        serving.serve(&with_tls(name, name, option)).await?;
        assert_eq!(
            serving.gateway.secure(PUBLIC[1], &secret, &format!("https://{host}/")).await?,
            "blue"
        );
        assert_eq!(serving.gateway.public(&format!("http://{host}/")).await?, over_http);
    }

    let renewed = serving.apply(&certificate("app/open", &["open.app.test"])?).await?;
    let ask = async || serving.gateway.secure(PUBLIC[1], &renewed, "https://open.app.test/").await;
    until_eq("the renewed certificate", "blue", ask).await?;

    let host = "inner.app.svc.cluster.local";
    let secret = serving.apply(&certificate("app/inner", &[host])?).await?;
    serving.configure("config-network", json!({"cluster-local-domain-tls": "Enabled"})).await?;
    serving.serve(&ingress("inner", &json!({"rules": [rule("ClusterLocal", &[host], &[path(GREEN)])], "tls": [tls("inner", &[host])]}))).await?;
    let url = format!("https://{host}/");
    until_eq("cluster-local TLS", "green", async || {
        serving.gateway.secure(LOCAL[1], &secret, &url).await
    })
    .await?;
    // The gateway hangs up on a name that none of the port's servers has.
    let public = serving.gateway.secure(PUBLIC[1], &secret, &url).await.unwrap_err();
    let cause = public.downcast_ref().map(std::io::Error::kind);
    assert_eq!(cause, Some(std::io::ErrorKind::UnexpectedEof), "{public:#}");
    serving.await_ready("inner").await?;
    assert_settled(&serving).await?;

    serving.configure("config-istio", mesh_only()).await?;
    await_names(
        &serving,
        kinds::VIRTUAL_SERVICE,
        APP,
        &["closed-mesh", "inner-mesh", "moved-mesh", "open-mesh"],
    )
    .await?;
    await_names(&serving, kinds::GATEWAY, APP, &[]).await?;
    await_names(&serving, kinds::SECRET, COPIES, &[]).await
}

async fn a_missing_or_bad_certificate_fails_its_ingress_alone_and_routes_stay(
    bed: &Bed,
) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    serving.apply(&with_tls("web", "web", "Enabled")).await?;
    serving
        .await_unready("web", "Unknown", "spec.tls[0]: the Secret app/web does not exist")
        .await?;
    serving.await_warning(APP, "the Secret app/web does not exist").await?;
    // With no error there is no retry, so only the tracker can bring it back.
    assert_eq!(serving.running.metric("mc_reconcile_errors_total").await?, 0.0);
    let good = certificate("app/web", &["web.app.test"])?;
    let copy = copy_name("web", &serving.apply(&good).await?);
    serving.await_ready("web").await?;

    let mut mismatched = certificate("app/web", &["web.app.test"])?;
    mismatched["data"]["tls.crt"] = good["data"]["tls.crt"].clone();
    serving.apply(&mismatched).await?;
    serving
        .await_unready("web", "Unknown", "has a tls.key that does not belong to its tls.crt")
        .await?;
    serving.serve(&ingress("other", &route("other", GREEN))).await?;
    serving.delete(kinds::SECRET, "app/web").await?;
    serving.await_unready("web", "Unknown", "does not exist").await?;
    let before = everything(&serving).await?;
    let mut logs = serving.running.log();
    serving.restart().await?;
    await_pass(&serving.running, 2).await?;
    assert_eq!(everything(&serving).await?, before);
    assert_eq!(serving.gateway.secure(PUBLIC[1], &good, "https://web.app.test/").await?, "blue");

    // Made again, it has another uid, and its copy is renewed under the name that it has.
    serving.running.stop().await?;
    let again = serving.apply(&certificate("app/web", &["web.app.test"])?).await?;
    let diff = serving.operator.run(&["diff"]).await?;
    assert!(diff.code == Some(1) && diff.stdout.contains(&copy), "{diff:?}");
    logs += &(diff.stdout + &diff.stderr);
    for secret in [&good, &again] {
        assert!(!logs.contains(&secret["data"]["tls.key"].as_str().unwrap()[60..100]), "{logs}");
    }
    let _running = serving.operator.start(&[]).await?;
    serving.await_ready("web").await?;
    serving
        .await_field(kinds::SECRET, &format!("{COPIES}/{copy}"), "/data", again["data"].clone())
        .await?;
    await_names(&serving, kinds::SECRET, COPIES, &[&copy]).await
}

async fn exactly_the_unused_copies_and_gateways_are_deleted(bed: &Bed) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    serving.knative.cluster.start_controllers().await?;
    let wild = serving.apply(&certificate("app/wild", &["*.app.test"])?).await?;
    let both = serving.apply(&certificate("app/both", &["c.app.test", "d.app.test"])?).await?;
    for (name, secret) in [("a", "wild"), ("b", "wild"), ("c", "both"), ("d", "both")] {
        serving.serve(&with_tls(name, secret, "")).await?;
    }
    let (of_c, of_d) = (copy_name("c", &both), copy_name("d", &both));
    let mut backup = serving.get(kinds::SECRET, &format!("{COPIES}/{of_c}")).await?;
    backup["metadata"] = json!({"labels": backup["metadata"]["labels"]});
    serving.apply(&kinds::SECRET.object(&format!("{COPIES}/backup"), backup)).await?;
    await_names(&serving, kinds::SECRET, COPIES, &[WILDCARD_COPY, "backup", &of_c, &of_d]).await?;
    let before = everything(&serving).await?;

    serving.delete(kinds::INGRESS, "app/a").await?;
    serving.delete(kinds::INGRESS, "app/c").await?;
    await_names(&serving, kinds::SECRET, COPIES, &[WILDCARD_COPY, "backup", &of_d]).await?;
    await_names(&serving, kinds::GATEWAY, APP, &["d-3797421420", WILDCARD_GATEWAY]).await?;
    await_names(
        &serving,
        kinds::VIRTUAL_SERVICE,
        APP,
        &["b-ingress", "b-mesh", "d-ingress", "d-mesh"],
    )
    .await?;
    for (key, object) in everything(&serving).await? {
        assert_eq!(object, before[&key], "{key} was touched");
    }
    assert_eq!(serving.gateway.secure(PUBLIC[1], &wild, "https://b.app.test/").await?, "blue");

    let mut spec = serving.get(kinds::VIRTUAL_SERVICE, "app/b-ingress").await?["spec"].take();
    spec = json!({"hosts": ["theirs.app.test"], "gateways": [WILDCARD_GATEWAY], "http": [{"route": spec["http"][0]["route"]}]});
    serving.apply(&kinds::VIRTUAL_SERVICE.object("app/theirs", json!({"spec": spec}))).await?;
    for name in ["b", "d"] {
        serving.serve(&ingress(name, &route(name, GREEN))).await?;
    }
    await_names(&serving, kinds::SECRET, COPIES, &[WILDCARD_COPY, "backup"]).await?;
    assert_eq!(names(&serving, kinds::GATEWAY, APP).await?, [WILDCARD_GATEWAY]);
    serving.delete(kinds::VIRTUAL_SERVICE, "app/theirs").await?;
    await_names(&serving, kinds::GATEWAY, APP, &[]).await?;
    await_names(&serving, kinds::SECRET, COPIES, &["backup"]).await?;
    assert_eq!(serving.running.metric(r#"mc_cache_objects{cache="secrets"}"#).await?, 0.0);
    Ok(())
}

async fn own_gateways_are_watched_and_nothing_foreign_is_overwritten(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let secret = serving.apply(&certificate("app/web", &["web.app.test"])?).await?;
    serving.apply(&certificate("app/wild", &["*.app.test"])?).await?;
    serving.apply(&certificate("app/unrelated", &["unrelated.test"])?).await?;
    let (copy, own) = (format!("{COPIES}/{}", copy_name("web", &secret)), "app/web-3797421420");
    let theirs = serving.apply(&certificate(&copy, &["theirs.test"])?).await?;
    let server = json!({"hosts": ["theirs.test"], "port": {"name": "http", "number": 80, "protocol": "HTTP"}});
    let gateway =
        serving.apply(&kinds::GATEWAY.object(own, json!({"spec": {"servers": [server]}}))).await?;

    serving.apply(&with_tls("web", "web", "Redirected")).await?;
    serving.await_unready("web", "False", "There is an existing Secret").await?;
    assert_eq!(serving.get(kinds::SECRET, &copy).await?, theirs);
    serving.delete(kinds::SECRET, &copy).await?;
    serving
        .await_unready("web", "False", r#"There is an existing Gateway "web-3797421420""#)
        .await?;
    assert_eq!(serving.get(kinds::GATEWAY, own).await?, gateway);
    serving.delete(kinds::GATEWAY, own).await?;
    serving.await_ready("web").await?;
    serving.serve(&with_tls("starred", "wild", "")).await?;
    assert_eq!(serving.running.metric(r#"mc_cache_objects{cache="secrets"}"#).await?, 2.0);

    let (shared, shared_copy) =
        (format!("app/{WILDCARD_GATEWAY}"), format!("{COPIES}/{WILDCARD_COPY}"));
    let tampered = [
        (kinds::GATEWAY, own, "spec", json!({"servers": [server]})),
        (kinds::GATEWAY, &shared, "spec", json!({"servers": [server]})),
        (kinds::SECRET, &copy, "data", theirs["data"].clone()),
        (kinds::SECRET, &shared_copy, "data", theirs["data"].clone()),
        (kinds::VIRTUAL_SERVICE, "app/web-ingress", "spec", json!({"hosts": ["theirs.test"]})),
    ];
    for (kind, key, field, wrong) in tampered {
        let now = async || Ok(serving.get(kind, key).await?[field].take());
        let right: Value = now().await?;
        serving.patch(kind, key, json!({field: wrong})).await?;
        until_eq("the repair", right.clone(), now).await?;
        serving.delete(kind, key).await?;
        until_eq("its return", right, now).await?;
    }

    serving.await_ready("web").await?;
    serving
        .patch(
            kinds::SERVICE,
            "istio-system/istio-ingressgateway",
            json!({"spec": {"selector": {"tier": "new"}}}),
        )
        .await?;
    until_eq("the selector", "new", async || {
        Ok(serving.get(kinds::GATEWAY, own).await?["spec"]["selector"]["tier"].take())
    })
    .await?;
    // The one pod there is lacks the new label.
    serving.await_unready("web", "Unknown", "Waiting for load balancer").await.map(drop)
}
