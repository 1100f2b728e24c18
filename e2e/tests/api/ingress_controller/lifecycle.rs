//! Ingresses that come, go, change class, clash or make no sense; and ClusterIngress.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::programs::Program;
use mc_e2e::{Bed, eventually, kinds, run, until_eq};
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_mesh_only_ingress_takes_three_writes_and_a_restart_none,
        other_classes_are_untouched_and_a_change_of_class_leaves_nothing,
        a_bad_ingress_fails_alone_keeps_its_routes_and_can_be_deleted,
        a_foreign_virtual_service_is_reported_and_a_lost_race_is_not,
        cluster_ingresses_are_served_once_their_crd_comes_and_without_the_other,
    ]
}

async fn a_mesh_only_ingress_takes_three_writes_and_a_restart_none(bed: &Bed) -> Result<()> {
    let knative = Knative::start(bed, &[]).await?;
    knative.configure("config-istio", mesh_only()).await?;
    knative.apply(&ingress("web", &route("web", BLUE))).await?;
    let before = everything(&knative).await?;
    let diff = knative.operator.run(&["diff"]).await?;
    assert!(
        diff.code == Some(1)
            && [FINALIZER, "web-mesh", "meshOnly"].iter().all(|word| diff.stdout.contains(word)),
        "{diff:?}"
    );
    assert_eq!(everything(&knative).await?, before);

    let operator = knative.operator.start(&[]).await?;
    let ready = knative.await_ready("web").await?;
    assert_eq!(conditions(&ready), "LoadBalancerReady True, NetworkConfigured True, Ready True");
    assert_eq!(ready["metadata"]["finalizers"], json!([FINALIZER]));
    for side in ["publicLoadBalancer", "privateLoadBalancer"] {
        assert_eq!(ready["status"][side], json!({"ingress": [{"meshOnly": true}]}));
    }
    await_pass(&operator, 2).await?;
    assert_eq!(operator.writes("").await?, 3.0);
    operator.stop().await?;
    let operator = knative.operator.start(&[]).await?;
    await_pass(&operator, 1).await?;
    assert_eq!(operator.writes("").await?, 0.0);

    let status: Value =
        serde_json::from_str(&knative.operator.run(&["status", "-o", "json"]).await?.success()?)?;
    let hosts = ["web.app.svc.cluster.local", "web.app.test"];
    let row = json!({"kind": "Ingress", "namespace": "app", "name": "web", "hosts": hosts, "ready": true, "problem": null});
    assert_eq!(status, json!({"version": 1, "problems": [], "ingresses": [row]}));
    Ok(())
}

async fn other_classes_are_untouched_and_a_change_of_class_leaves_nothing(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let mut others = Vec::new();
    for (name, annotations) in
        [("absent", json!({})), ("empty", json!({CLASS: ""})), ("other", json!({CLASS: "other"}))]
    {
        let mut theirs = ingress(name, &route(name, BLUE));
        theirs["metadata"]["annotations"] = annotations;
        theirs["metadata"]["finalizers"] = json!([FINALIZER]);
        others.push((format!("app/{name}"), serving.apply(&theirs).await?));
    }
    // That class's controller makes VirtualServices too.
    let owner = json!({"apiVersion": kinds::INGRESS.0, "kind": "Ingress", "name": "other", "uid": others[2].1["metadata"]["uid"], "controller": true});
    let metadata = json!({"annotations": {CLASS: "other"}, "ownerReferences": [owner]});
    serving
        .apply(
            &kinds::VIRTUAL_SERVICE.object(
                "app/other-mesh",
                json!({"metadata": metadata, "spec": {"hosts": ["other"]}}),
            ),
        )
        .await?;

    serving.apply(&certificate("app/cert", &["live.app.test", "down.app.test"])?).await?;
    serving.serve(&with_tls("live", "cert", "Enabled")).await?;
    serving.serve(&with_tls("down", "cert", "Enabled")).await?;
    let reclass = async |key| {
        serving
            .patch(kinds::INGRESS, key, json!({"metadata": {"annotations": {CLASS: "other"}}}))
            .await
    };
    reclass("app/live").await?;
    await_names(
        &serving,
        kinds::VIRTUAL_SERVICE,
        APP,
        &["down-ingress", "down-mesh", "other-mesh"],
    )
    .await?;
    assert_eq!(
        serving.get(kinds::INGRESS, "app/live").await?["metadata"]["finalizers"],
        Value::Null
    );
    let adopted = serving
        .patch(kinds::INGRESS, "app/live", json!({"metadata": {"finalizers": [FINALIZER]}}))
        .await?;
    others.push(("app/live".to_owned(), adopted));

    serving.running.stop().await?;
    reclass("app/down").await?;
    serving.delete(kinds::INGRESS, "app/down").await?;
    let _operator = serving.operator.start(&[]).await?;
    await_names(&serving, kinds::INGRESS, APP, &["absent", "empty", "live", "other"]).await?;
    // No garbage collector runs here, and the children go all the same.
    await_names(&serving, kinds::VIRTUAL_SERVICE, APP, &["other-mesh"]).await?;
    await_names(&serving, kinds::GATEWAY, APP, &[]).await?;
    await_names(&serving, kinds::SECRET, "istio-system", &[]).await?;
    for (key, before) in others {
        assert_eq!(serving.get(kinds::INGRESS, &key).await?, before);
    }
    Ok(())
}

async fn a_bad_ingress_fails_alone_keeps_its_routes_and_can_be_deleted(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.serve(&ingress("web", &route("web", BLUE))).await?;
    let mut mistyped_cors = ingress("web", &route("web", GREEN));
    mistyped_cors["metadata"]["annotations"]["cors.v1.ingress-controller/allow-origins"] =
        "a.test".into();
    for (bad, words) in [
        (
            ingress("web", &json!({"rules": [{"hosts": ["web.app.test"]}]})),
            "spec.rules[0]: missing field `http`",
        ),
        (
            ingress("web", &json!({"httpOption": "Enabled"})),
            "spec.rules: there must be at least one",
        ),
        (
            ingress("web", &route("web", &[("green", 101)])),
            "splits[0].percent: must be from 0 to 100",
        ),
        (mistyped_cors, "allow-origins: expected origins such as"),
    ] {
        serving.apply(&bad).await?;
        serving.await_unready("web", "Unknown", words).await?;
        serving.await_warning(APP, words).await?;
        assert_eq!(serving.gateway.public("http://web.app.test/").await?, "blue");
    }
    serving.serve(&ingress("other", &route("other", GREEN))).await?;
    assert_settled(&serving).await?;

    // An old release of Knative has left servers in the shared Gateway.
    let shared = "knative-serving/knative-ingress-gateway";
    let mut servers = serving.get(kinds::GATEWAY, shared).await?["spec"]["servers"].take();
    let old = |name| json!({"hosts": ["old.test"], "port": {"name": name, "number": 443, "protocol": "HTTPS"}, "tls": {"mode": "SIMPLE", "credentialName": "old"}});
    servers = json!([servers[0], old("app/other:0"), old("app/web:0")]);
    serving.patch(kinds::GATEWAY, shared, json!({"spec": {"servers": servers}})).await?;
    serving.serve(&ingress("other", &route("other", BLUE))).await?;
    serving.delete(kinds::INGRESS, "app/web").await?;
    await_names(&serving, kinds::INGRESS, APP, &["other"]).await?;
    assert_eq!(
        serving.get(kinds::GATEWAY, shared).await?["spec"]["servers"],
        json!([servers[0], servers[1]])
    );
    Ok(())
}

async fn a_foreign_virtual_service_is_reported_and_a_lost_race_is_not(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let theirs = serving
        .apply(
            &kinds::VIRTUAL_SERVICE.object("app/web-mesh", json!({"spec": {"hosts": ["theirs"]}})),
        )
        .await?;
    serving.apply(&ingress("web", &route("web", BLUE))).await?;
    let refused = serving.await_unready("web", "False", "Ingress reconciliation failed").await?;
    let expected = "LoadBalancerReady False ReconcileVirtualServiceFailed, NetworkConfigured False NotOwned, Ready False ReconcileIngressFailed";
    assert_eq!(conditions(&refused), expected);
    assert_eq!(
        refused["status"]["conditions"][1]["message"],
        r#"There is an existing VirtualService "web-mesh" that we do not own."#
    );
    assert_eq!(serving.get(kinds::VIRTUAL_SERVICE, "app/web-mesh").await?, theirs);
    serving.delete(kinds::VIRTUAL_SERVICE, "app/web-mesh").await?;
    let ready = serving.await_ready("web").await?;

    let right = serving.get(kinds::VIRTUAL_SERVICE, "app/web-mesh").await?["spec"].take();

    // Someone keeps editing a VirtualService, until one of the repairs has met a conflict.
    let conflicts = r#"kind="VirtualService",result="error",verb="patch"}"#;
    // The repairs take turns, since the same one again and again would be paused.
    let mut edits =
        [json!({"exportTo": ["."]}), json!({"hosts": ["edited.test"]})].into_iter().cycle();
    let race = async || {
        let key = "app/web-mesh";
        serving.patch(kinds::VIRTUAL_SERVICE, key, json!({"spec": edits.next()})).await?;
        for number in 0..20 {
            let label = json!({"metadata": {"labels": {"edit": number.to_string()}}});
            serving.patch(kinds::VIRTUAL_SERVICE, key, label).await?;
        }
        serving.await_field(kinds::VIRTUAL_SERVICE, key, "/spec", right.clone()).await?;
        Ok(serving.running.writes(conflicts).await? > 0.0)
    };
    until_eq("a conflict", true, race).await?;
    assert_eq!(serving.get(kinds::INGRESS, "app/web").await?, ready);
    Ok(())
}

async fn cluster_ingresses_are_served_once_their_crd_comes_and_without_the_other(
    bed: &Bed,
) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    let crd = bed.write("crd.yaml", serving.operator.run(&["crds"]).await?.success()?)?;
    run(serving.tool(Program::Kubectl)?.args(["apply", "--server-side", "-f"]).arg(crd))
        .await?
        .success()?;
    serving.delete(kinds::CRD, "ingresses.networking.internal.knative.dev").await?;

    let secret = serving.apply(&certificate("app/web", &["web.test"])?).await?;
    let mut versioned = path(GREEN);
    (versioned["path"], versioned["timeout"]) = ("/v[0-9]+/.*|/slow".into(), "1s".into());
    let rules = json!([{"hosts": ["web.test"], "http": {"paths": [versioned, path(BLUE)]}}]);
    let web = kinds::CLUSTER_INGRESS.object(
        "web",
        json!({"spec": {"generation": 1, "rules": rules, "tls": [tls("web", &["web.test"])]}}),
    );
    eventually("the CRD", async || serving.apply(&web).await).await?;
    let ready = serving.serve(&web).await?;
    assert_eq!(
        ready["metadata"]["finalizers"],
        json!(["clusteringresses.networking.internal.knative.dev"])
    );
    assert_eq!(ready["status"]["loadBalancer"], ready["status"]["publicLoadBalancer"]);
    for (path, expected) in
        [("/v2/a", "green"), ("/x/v2/a", "blue"), ("/flaky", "blue"), ("/slow", "504")]
    {
        assert_eq!(
            serving.gateway.secure(PUBLIC[1], &secret, &format!("https://web.test{path}")).await?,
            expected
        );
    }

    let rules =
        json!([{"hosts": ["inner.app.svc.cluster.local"], "http": {"paths": [path(BLUE)]}}]);
    let ready = serving
        .serve(
            &kinds::CLUSTER_INGRESS
                .object("inner", json!({"spec": {"visibility": "ClusterLocal", "rules": rules}})),
        )
        .await?;
    assert_eq!(ready["status"]["loadBalancer"], ready["status"]["privateLoadBalancer"]);
    assert_eq!(
        [
            serving.gateway.local("http://inner.app/").await?,
            serving.gateway.public("http://inner.app/").await?
        ],
        ["blue", "404"]
    );
    assert_eq!(
        names(&serving, kinds::VIRTUAL_SERVICE, SYSTEM).await?,
        ["inner", "inner-mesh", "web"]
    );
    serving.restart().await?;
    assert_settled(&serving).await?;

    // Ready needs a probe, even where no path takes every request.
    let only_at = |regex: &str| {
        let mut only = path(BLUE);
        only["path"] = regex.into();
        let rules = json!([{"hosts": ["web.test"], "http": {"paths": [only]}}]);
        kinds::CLUSTER_INGRESS.object("web", json!({"spec": {"rules": rules}}))
    };
    for (regex, words) in [("v1", "none can be probed"), ("/v[0-9]+/.*", "http://web.test/v9/")] {
        serving.gateway.set_lagging(true);
        serving.apply(&only_at(regex)).await?;
        eventually(words, async || {
            let status = serving.get(kinds::CLUSTER_INGRESS, "web").await?["status"].to_string();
            anyhow::ensure!(status.contains(words), "{status}");
            Ok(())
        })
        .await?;
    }
    serving.gateway.set_lagging(false);
    serving.serve(&only_at("/v[0-9]+/.*")).await?;

    serving.knative.cluster.start_controllers().await?;
    serving.delete(kinds::CLUSTER_INGRESS, "web").await?;
    await_names(&serving, kinds::VIRTUAL_SERVICE, SYSTEM, &["inner", "inner-mesh"]).await?;
    await_names(&serving, kinds::SECRET, "istio-system", &[]).await
}
