//! Other people's webhooks, policies, controllers and labels, and a second install.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::body::Body;
use axum::http::{Request, Response};
use data_encoding::BASE64;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use k8s_openapi::jiff::Timestamp;
use libtest_mimic::Trial;
use mc_e2e::ingress_controller::{LEASE, OPERATOR};
use mc_e2e::{Authority, Bed, Release, eventually, kinds, until_eq};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::fixtures::*;
use super::webhooks::CONFIGURATIONS;

const PATCHES: &str = r#"kind="VirtualService",result="ok",verb="patch"}"#;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        the_labels_and_annotations_of_others_stay_and_cause_no_writes,
        a_write_that_does_not_last_is_damped_and_reported,
        a_refused_write_stops_no_sweep_and_is_reported,
        a_second_install_changes_nothing_until_the_first_has_gone,
    ]
}

/// Registers a mutating webhook on loopback for the VirtualServices in `app`. It stamps the time
/// on each, and gives one named `pinned-mesh` other hosts. It ends when the result is dropped.
async fn start_webhook(knative: &Knative) -> Result<JoinSet<()>> {
    let authority = Authority::new("webhook")?;
    let issued = authority.issue("webhook", &["127.0.0.1"])?;
    let chain = vec![CertificateDer::from_pem_slice(issued.certificate.as_bytes())?];
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(issued.key.as_bytes())?)?;
    let (tls, listener) =
        (TlsAcceptor::from(Arc::new(config)), TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?);
    let url = format!("https://{}/", listener.local_addr()?);
    let mut server = JoinSet::new();
    server.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            let handshake = tls.accept(stream);
            connections.spawn(async {
                let stream = TokioIo::new(handshake.await?);
                anyhow::Ok(
                    http1::Builder::new().serve_connection(stream, service_fn(review)).await?,
                )
            });
        }
    });

    let webhook = json!({
        "name": "stamp.example.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"url": url, "caBundle": BASE64.encode(authority.pem().as_bytes())},
        "rules": [{"apiGroups": ["networking.istio.io"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["virtualservices"]}],
    });
    knative
        .apply(&kinds::MUTATING_WEBHOOKS.object("stamp", json!({"webhooks": [webhook]})))
        .await?;
    let trial = kinds::VIRTUAL_SERVICE.object("default/trial", json!({"spec": {"hosts": ["a"]}}));
    until_eq("the webhook", true, async || {
        Ok(knative.apply(&trial).await?["metadata"]["annotations"]["stamped-at"].is_string())
    })
    .await?;
    Ok(server)
}

async fn review(request: Request<Incoming>) -> Result<Response<Body>> {
    let review: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    let metadata = &review["request"]["object"]["metadata"];
    let mut annotations = metadata["annotations"].clone();
    annotations["stamped-at"] = Timestamp::now().to_string().into();
    let mut patch =
        vec![json!({"op": "add", "path": "/metadata/annotations", "value": annotations})];
    if metadata["name"] == "pinned-mesh" {
        patch.push(json!({"op": "add", "path": "/spec/hosts", "value": ["pinned.test"]}));
    }
    let patch = BASE64.encode(json!(patch).to_string().as_bytes());
    let response = json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
    let reply = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    Ok(Response::builder()
        .header("content-type", "application/json")
        .body(reply.to_string().into())?)
}

async fn the_labels_and_annotations_of_others_stay_and_cause_no_writes(bed: &Bed) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    let _webhook = start_webhook(&serving).await?;
    serve_every_kind(&serving).await?;
    assert_eq!(serving.running.writes(PATCHES).await?, 0.0);

    let theirs = json!({"metadata": {"labels": {"team": "a"}, "annotations": {"note": "b"}}});
    for key in children(&serving).await?.keys() {
        let (name, key) = key.split_once(' ').unwrap();
        let all = [kinds::VIRTUAL_SERVICE, kinds::GATEWAY, kinds::DESTINATION_RULE, kinds::SECRET];
        let kind = all.into_iter().find(|kind| kind.1 == name).unwrap();
        serving.patch(kind, key, theirs.clone()).await?;
    }
    assert_settled(&serving).await?;

    // A key of the Ingress's comes and, with a restart between, goes.
    let set_keys = async |knative: &Knative, value: Value| {
        let keys = json!({"labels": {"serving.knative.dev/route": value}, "annotations": {"passed-on": value}});
        knative.patch(kinds::INGRESS, "app/web", json!({"metadata": keys})).await?;
        for pointer in
            ["/metadata/labels/serving.knative.dev~1route", "/metadata/annotations/passed-on"]
        {
            for key in ["app/web-mesh", "app/web-ingress"] {
                knative.await_field(kinds::VIRTUAL_SERVICE, key, pointer, value.clone()).await?;
            }
        }
        anyhow::Ok(())
    };
    set_keys(&serving, "web".into()).await?;
    serving.restart().await?;
    set_keys(&serving, Value::Null).await?;
    await_pass(&serving.running, 3).await?;
    assert_eq!(serving.running.writes(PATCHES).await?, 2.0);

    // Every child is written: the certificates are renewed, and the specs are mended.
    let renewed = serving.apply(&certificate("app/own", &["web.app.test"])?).await?;
    serving.apply(&certificate("app/wild", &["*.app.test", "*.more.test"])?).await?;
    serving.patch(kinds::DESTINATION_RULE, "app/pods", json!({"spec": {"host": "edited"}})).await?;
    serving.serve(&with_tls("web", "own", "Redirected")).await?;
    let copy = format!("{COPIES}/{}", copy_name("web", &renewed));
    serving.await_field(kinds::SECRET, &copy, "/data", renewed["data"].clone()).await?;
    eventually("the writes", async || serving.operator.run(&["diff"]).await?.success()).await?;
    let children = children(&serving).await?;
    assert_eq!(children.len(), 10);
    for (key, child) in children {
        let metadata = &child["metadata"];
        assert_eq!(
            [&metadata["labels"]["team"], &metadata["annotations"]["note"]],
            ["a", "b"],
            "{key}"
        );
    }
    Ok(())
}

async fn a_write_that_does_not_last_is_damped_and_reported(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let _webhook = start_webhook(&serving).await?;
    let damped = async || serving.running.metric("mc_damped_writes_total").await;

    // The webhook undoes each write, and its stamp makes a new version of each.
    serving.serve(&ingress("pinned", &route("pinned", BLUE))).await?;
    serving.await_warning(APP, "look for a mutating admission webhook").await?;
    await_pass(&serving.running, 3).await?;
    assert_eq!(serving.running.writes(PATCHES).await?, 1.0);
    assert!(damped().await? > 0.0);

    // Another controller undoes each write to a Gateway.
    serving.apply(&certificate("app/own", &["web.app.test"])?).await?;
    serving.serve(&with_tls("web", "own", "Enabled")).await?;
    let gateway = "app/web-3797421420";
    let mut revisions = [GREEN, BLUE].into_iter().cycle();
    let fight = async || {
        serving
            .patch(kinds::GATEWAY, gateway, json!({"spec": {"selector": {"theirs": "1"}}}))
            .await?;
        let paused = r#"mc_damped_writes_total{kind="Gateway"}"#;
        ensure!(serving.running.metric(paused).await? > 0.0, "no write has been paused");

        // The Ingress's other writes go on.
        let (mut moved, shares) = (with_tls("web", "own", "Enabled"), revisions.next().unwrap());
        moved["spec"]["rules"] = route("web", shares)["rules"].take();
        serving.apply(&moved).await?;
        let (pointer, host) = (
            "/spec/http/0/route/0/destination/host",
            format!("{}.app.svc.cluster.local", shares[0].0),
        );
        serving.await_field(kinds::VIRTUAL_SERVICE, "app/web-ingress", pointer, host).await?;
        let selector = serving.get(kinds::GATEWAY, gateway).await?["spec"]["selector"].take();
        ensure!(selector["theirs"] == "1", "the pause has run out");
        Ok(())
    };
    eventually("new routes during a pause", fight).await?;
    serving.await_warning(APP, "something keeps undoing our writes to it").await?;

    // Once it stops, the write is sent after all.
    serving.await_field(kinds::GATEWAY, gateway, "/spec/selector/theirs", Value::Null).await?;
    serving.await_ready("web").await.map(drop)
}

async fn a_refused_write_stops_no_sweep_and_is_reported(bed: &Bed) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    serving.knative.cluster.start_controllers().await?;
    let secret = serving.apply(&certificate("app/own", &["web.app.test"])?).await?;
    for name in ["guarded", "stuck", "web", "webshop"] {
        serving.serve(&with_tls(name, "own", "Enabled")).await?;
    }
    let copies = ["guarded", "stuck", "web", "webshop"].map(|name| copy_name(name, &secret));
    let copies = copies.each_ref().map(String::as_str);

    // One cannot get its finalizer, one cannot lose it, and the copy of one cannot be deleted.
    let rules = json!([
        {"apiGroups": ["networking.internal.knative.dev"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["ingresses"], "resourceNames": ["refused", "stuck"]},
        {"apiGroups": [""], "apiVersions": ["*"], "operations": ["DELETE"], "resources": ["secrets"], "resourceNames": [copies[0]]},
    ]);
    let edit = async || serving.patch(kinds::INGRESS, "app/stuck", json!({})).await;
    crate::admit_only(&serving, (&rules, "false"), edit).await?;
    serving.apply(&ingress("refused", &route("refused", BLUE))).await?;
    for name in ["guarded", "stuck"] {
        serving.delete(kinds::INGRESS, &format!("app/{name}")).await?;
    }
    serving.restart().await?;

    serving.delete(kinds::INGRESS, "app/web").await?;
    await_names(&serving, kinds::SECRET, COPIES, &[copies[0], copies[1], copies[3]]).await?;
    let refused = serving.await_unready("refused", "Unknown", "cannot add the finalizer").await?;
    assert!(refused["status"].to_string().contains("it is frozen"), "{refused}");
    serving.await_warning(APP, "cannot patch Ingress app/stuck").await?;

    // Nor does a ConfigMap that has been bad since the start stop it.
    serving.configure("config-network", json!({"cluster-local-domain-tls": "yes"})).await?;
    serving.restart().await?;
    serving.delete(kinds::INGRESS, "app/webshop").await?;
    await_names(&serving, kinds::SECRET, COPIES, &copies[..2]).await?;

    serving.configure("config-network", json!({})).await?;
    serving.delete(crate::POLICY_BINDING, "frozen").await?;
    serving.await_ready("refused").await?;
    await_names(&serving, kinds::SECRET, COPIES, &[]).await
}

async fn a_second_install_changes_nothing_until_the_first_has_gone(bed: &Bed) -> Result<()> {
    let knative = Knative::start(bed, &["--set=webhook.create=true,probing=lax"]).await?;
    let first = knative.operator.start(&[]).await?;
    serve_every_kind(&knative).await?;
    let state = async || {
        let mut state = everything(&knative).await?;
        for (kind, name) in CONFIGURATIONS {
            state.insert(name.to_owned(), knative.get(kind, name).await?);
        }
        anyhow::Ok(state)
    };
    let before = state().await?;

    // Its settings would delete the public routes, the Gateways and the ServerlessService's objects.
    let helm_args = &["--set=clusterDomain=cluster.local"];
    let release = Release { operator: OPERATOR, namespace: "second", helm_args };
    let launcher = release.install_as(&knative, "second").await?;
    for (key, data) in [("second/config-istio", mesh_only()), ("second/config-network", json!({}))]
    {
        knative.apply(&kinds::CONFIG_MAP.object(key, json!({"data": data}))).await?;
    }
    let second = launcher.start(&[]).await?;
    until_eq("its runs", true, async || {
        let runs =
            async |queue| second.metric(&format!("mc_reconciles_total{{queue=\"{queue}\"}}")).await;
        Ok(runs("ingress").await? >= 4.0 && runs("serverlessservice").await? >= 2.0)
    })
    .await?;
    assert_eq!(state().await?, before);
    let release_it = format!("kubectl -n {SYSTEM} delete lease {LEASE}");
    knative.await_warning("second", &release_it).await?;
    knative.await_warning(SYSTEM, "a second install runs in the namespace second").await?;
    assert!(launcher.run(&["status"]).await?.success()?.contains(&release_it));
    knative.serve(&ingress("more", &route("more", BLUE))).await?;

    // A restart of the first is no chance for the second.
    first.stop().await?;
    assert!(launcher.run(&["diff"]).await?.stderr.contains(&release_it));
    knative.delete(kinds::LEASE, &format!("{SYSTEM}/{LEASE}")).await?;
    await_names(&knative, kinds::VIRTUAL_SERVICE, APP, &["more-mesh", "starred-mesh", "web-mesh"])
        .await
}
