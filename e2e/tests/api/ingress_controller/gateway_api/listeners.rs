//! TLS: listeners, grants, and a Gateway that is full.

use mc_e2e::ingress_controller::gateway_api::LISTENER_SET;
use mc_e2e::ingress_controller::http;

use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        an_invalid_ingress_keeps_its_own_wildcard_listener_and_no_other,
        listeners_and_grants_come_with_tls_and_go_with_their_last_user,
        a_full_gateway_says_so_or_takes_a_listener_set,
        a_redirected_route_names_its_next_listener_before_that_exists,
    ]
}

async fn listeners_and_grants_come_with_tls_and_go_with_their_last_user(bed: &Bed) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    serving.add_namespace("certs").await?;
    let own = serving.apply(&certificate("app/own", &["web.app.test"])?).await?;
    let wild = serving.apply(&certificate("certs/wild", &["*.app.test"])?).await?;
    serving.serve(&with_tls("web", "own", "Redirected")).await?;
    for name in ["a", "b"] {
        let mut starred = with_tls(name, "wild", "Enabled");
        starred["spec"]["tls"][0]["secretNamespace"] = "certs".into();
        serving.serve(&starred).await?;
    }
    let traefik = &serving.traefik;
    for (name, secret, over_http) in
        [("web", &own, "301"), ("a", &wild, "blue"), ("b", &wild, "blue")]
    {
        assert_eq!(traefik.secure(secret, &format!("https://{name}.app.test/")).await?, "blue");
        assert_eq!(traefik.public(&format!("http://{name}.app.test/")).await?, over_http);
    }
    let moved = traefik.send(http::get("http://web.app.test/a?b", &[])?).await?;
    assert_eq!(moved.headers()["location"], "https://web.app.test/a?b");
    await_listeners(&serving, &["*.app.test", "web.app.test"]).await?;
    assert_settled(&serving).await?;

    // A new process leaves the listener of an Ingress that it cannot translate.
    serving.running.stop().await?;
    serving.apply(&with_tls("web", "next", "Redirected")).await?;
    serving.delete(kinds::INGRESS, "app/a").await?;
    serving.running = serving.operator.start(&[]).await?;
    serving.await_unready("web", "Unknown", "the Secret app/next does not exist").await?;
    serving.await_absence(kinds::INGRESS, "app/a").await?;
    assert_eq!(names(&serving, GRANT, "certs").await?.len(), 1);
    let traefik = &serving.traefik;
    assert_eq!(traefik.secure(&own, "https://web.app.test/").await?, "blue");
    assert_eq!(traefik.secure(&wild, "https://b.app.test/").await?, "blue");

    let next = serving.apply(&certificate("app/next", &["web.app.test"])?).await?;
    until_eq("the new certificate", "blue", async || {
        traefik.secure(&next, "https://web.app.test/").await
    })
    .await?;
    await_names(&serving, GRANT, APP, &["web-next-edge"]).await?;
    serving.delete(kinds::INGRESS, "app/b").await?;
    await_listeners(&serving, &["web.app.test"]).await?;
    await_names(&serving, GRANT, "certs", &[]).await?;
    serving.serve(&ingress("web", &route("web", BLUE))).await?;
    assert_eq!(traefik.public("http://web.app.test/").await?, "blue");
    await_listeners(&serving, &[]).await?;
    await_names(&serving, GRANT, APP, &[]).await
}

async fn a_full_gateway_says_so_or_takes_a_listener_set(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let hosts = Vec::from_iter((0..63).map(|number| format!("h{number}.test")));
    let hosts = Vec::from_iter(hosts.iter().map(String::as_str));
    let many = serving.apply(&certificate("app/many", &hosts)?).await?;
    let spec =
        json!({"rules": [rule("ExternalIP", &hosts, &[path(BLUE)])], "tls": [tls("many", &hosts)]});
    serving.serve(&ingress("many", &spec)).await?;
    assert_eq!(serving.traefik.secure(&many, "https://h62.test/").await?, "blue");

    serving.apply(&certificate("app/late", &["late.app.test"])?).await?;
    serving.apply(&with_tls("late", "late", "Enabled")).await?;
    serving.await_unready("late", "Unknown", "has all 64 listeners that it may have").await?;
    serving.await_ready("many").await?;
    until_eq("plain HTTP", "blue", async || serving.traefik.public("http://late.app.test/").await)
        .await?;

    // Traefik does not watch ListenerSets, so only the objects are checked.
    let allowed = json!({"spec": {"allowedListeners": {"namespaces": {"from": "All"}}}});
    serving.patch(GATEWAY, EXTERNAL, allowed).await?;
    serving
        .await_field(LISTENER_SET, "app/late", "/spec/listeners/0/hostname", "late.app.test")
        .await?;
    serving
        .await_field(ROUTE, "app/late.app.test", "/spec/parentRefs/1/kind", "ListenerSet")
        .await?;

    // One set holds no more than a Gateway.
    let hosts = Vec::from_iter((0..65).map(|number| format!("m{number}.test")));
    let hosts = Vec::from_iter(hosts.iter().map(String::as_str));
    serving.apply(&certificate("app/more", &hosts)?).await?;
    let for_hosts = |shares| json!({"rules": [rule("ExternalIP", &hosts, &[path(shares)])]});
    let mut spec = for_hosts(BLUE);
    spec["tls"] = json!([tls("more", &hosts)]);
    serving.apply(&ingress("more", &spec)).await?;
    let sets = ["late", "more", "more-listeners-2"];
    await_names(&serving, LISTENER_SET, APP, &sets).await?;
    serving.await_field(ROUTE, "app/m9.test", "/spec/parentRefs/1/name", sets[2]).await?;

    // The sets stay until the routes that do without them are served.
    serving.apply(&ingress("more", &for_hosts(&[("next", 100)]))).await?;
    serving.await_unready("more", "Unknown", "-next has ResolvedRefs=False").await?;
    assert_eq!(names(&serving, LISTENER_SET, APP).await?, sets);
    serving.add_revision("next").await?;
    await_names(&serving, LISTENER_SET, APP, &["late"]).await?;
    serving.await_ready("more").await?;

    serving.patch(GATEWAY, EXTERNAL, json!({"spec": {"allowedListeners": null}})).await?;
    serving.delete(kinds::INGRESS, "app/many").await?;
    serving.await_ready("late").await?;
    await_listeners(&serving, &["late.app.test"]).await?;
    await_names(&serving, LISTENER_SET, APP, &[]).await
}

/// Traefik would serve the host all the same, but a gateway that isolates its listeners would not.
async fn a_redirected_route_names_its_next_listener_before_that_exists(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.apply(&certificate("app/wild", &["*.app.test"])?).await?;
    let own = serving.apply(&certificate("app/own", &["web.app.test"])?).await?;
    for name in ["web", "shop"] {
        serving.serve(&with_tls(name, "wild", "Redirected")).await?;
    }
    let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["gateways"]}]);
    let edit = async || serving.patch(GATEWAY, "edge/local", json!({})).await;
    crate::admit_only(&serving, (&rules, "false"), edit).await?;

    let sections = async || {
        let route = serving.get(ROUTE, "app/web.app.test").await?;
        let parents = route["spec"]["parentRefs"].as_array().into_iter().flatten();
        anyhow::Ok(Vec::from_iter(parents.map(|parent| parent["sectionName"].clone())))
    };
    let shared = sections().await?;
    serving.apply(&with_tls("web", "own", "Redirected")).await?;
    serving.await_unready("web", "Unknown", "frozen").await?;
    let both = sections().await?;

    serving.delete(crate::POLICY_BINDING, "frozen").await?;
    serving.await_ready("web").await?;
    assert_eq!(both, [shared, sections().await?].concat());
    assert_eq!(serving.traefik.secure(&own, "https://web.app.test/").await?, "blue");
    Ok(())
}

async fn an_invalid_ingress_keeps_its_own_wildcard_listener_and_no_other(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.apply(&certificate("app/own", &["*.app.test"])?).await?;
    let mut web = with_tls("web", "own", "Enabled");
    serving.serve(&web).await?;
    serving.running.stop().await?;
    web["spec"]["httpOption"] = "Bogus".into();
    serving.apply(&web).await?;
    let _operator = serving.operator.start(&[]).await?;
    serving.await_unready("web", "Unknown", "spec.httpOption").await?;

    serving.apply(&certificate("app/other", &["*.test"])?).await?;
    let mut other = public("other", &[path(BLUE)]);
    other["spec"]["tls"] = json!([tls("other", &["other.test"])]);
    serving.serve(&other).await?;
    await_listeners(&serving, &["*.app.test", "*.test"]).await?;
    serving.delete(kinds::INGRESS, "app/other").await?;
    await_listeners(&serving, &["*.app.test"]).await
}
