//! Both webhooks, called by a real API server.

use anyhow::{Context, Result, ensure};
use data_encoding::BASE64;
use libtest_mimic::Trial;
use mc_e2e::{Bed, Kind, Operator, eventually, free_port, kinds, until_eq};
use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) const SERVICE: &str = "knative-serving/net-istio-webhook";
pub(super) const SECRET: &str = "knative-serving/net-istio-webhook-certs";
pub(super) const CONFIGURATIONS: [(Kind, &str); 2] = [
    (kinds::MUTATING_WEBHOOKS, "webhook.istio.networking.internal.knative.dev"),
    (kinds::VALIDATING_WEBHOOKS, "config.webhook.istio.networking.internal.knative.dev"),
];

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_first_install_blocks_nothing_and_then_a_standby_serves_both,
        an_ageing_certificate_is_replaced_and_no_call_fails,
        callers_that_stall_block_no_write,
    ]
}

/// Has the API server call a loopback `port`, and never the Service's made-up address.
pub(super) async fn route_webhooks(knative: &Knative, port: u16) -> Result<()> {
    knative.redirect_webhooks(SERVICE, &CONFIGURATIONS, port).await
}

pub(super) async fn start_serving(knative: &Knative) -> Result<(Operator, u16)> {
    let port = free_port()?;
    Ok((
        knative.operator.start(&[&format!("--webhook-bind-address=127.0.0.1:{port}")]).await?,
        port,
    ))
}

/// Writes a Deployment with `labels`, and returns the labels of it and of its pods.
pub(super) async fn deploy(knative: &Knative, labels: &Value) -> Result<[Value; 2]> {
    let pod = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "web", "image": "web"}]}});
    let fields = json!({"metadata": {"labels": labels}, "spec": {"selector": {"matchLabels": {"app": "web"}}, "template": pod}});
    let mut made = knative.apply(&kinds::DEPLOYMENT.object("app/web", fields)).await?;
    knative.delete(kinds::DEPLOYMENT, "app/web").await?;
    Ok([made["metadata"]["labels"].take(), made["spec"]["template"]["metadata"]["labels"].take()])
}

/// Fails unless the mutating webhook is called, and answers.
pub(super) async fn call(knative: &Knative) -> Result<()> {
    let [labels, _] = deploy(knative, &json!({"serving.knative.dev/configuration": "web"})).await?;
    ensure!(labels["service.istio.io/canonical-name"] == "web", "it has {labels}");
    Ok(())
}

async fn a_first_install_blocks_nothing_and_then_a_standby_serves_both(bed: &Bed) -> Result<()> {
    // The install itself makes config-istio, which one of them guards.
    let knative = Knative::start(bed, &["--set=webhook.create=true,config.create=true"]).await?;
    let leader = knative.operator.start(&[]).await?;
    leader.await_leading().await?;
    let (standby, port) = start_serving(&knative).await?;
    route_webhooks(&knative, port).await?;
    let revision = json!({"serving.knative.dev/configuration": "config", "serving.knative.dev/service": "shop", "serving.knative.dev/revision": "shop-1"});
    assert_eq!(deploy(&knative, &revision).await?[1], json!({"app": "web"}));

    knative.apply(&loopback_slice(SERVICE, "standby", &[("https-webhook", port)])).await?;
    eventually("the webhook to be called", async || call(&knative).await).await?;
    let [own, of_pods] = deploy(&knative, &revision).await?;
    assert_eq!(
        of_pods,
        json!({"app": "web", "service.istio.io/canonical-name": "shop", "service.istio.io/canonical-revision": "shop-1"})
    );
    assert_eq!(
        [&own["service.istio.io/canonical-name"], &own["service.istio.io/canonical-revision"]],
        ["shop", "shop-1"]
    );
    assert_eq!(deploy(&knative, &json!({"other": "1"})).await?[0], json!({"other": "1"}));

    let refusal = eventually("a refusal", async || {
        let bad = json!({"gateway.a": "a.b.svc", "local-gateways": "[]"});
        knative.configure("config-istio", bad).await.err().context("it was let through")
    });
    let refusal = format!("{:#}", refusal.await?);
    assert!(
        refusal.contains("denied the request: data.gateway.a: cannot stand beside local-gateways"),
        "{refusal}"
    );
    knative.configure("config-istio", mesh_only()).await?;
    assert_eq!(standby.metric("mc_leader").await?, 0.0);
    assert_settled(&knative).await?;

    // Helm 4 writes config-istio at every upgrade, the one that mends a broken operator included.
    standby.stop().await?;
    let relabel = json!({"metadata": {"labels": {"app.kubernetes.io/version": "next"}}});
    knative.patch(kinds::CONFIG_MAP, "knative-serving/config-istio", relabel).await?;
    assert!(knative.configure("config-istio", json!({"export-to": "app"})).await.is_err());
    Ok(())
}

async fn callers_that_stall_block_no_write(bed: &Bed) -> Result<()> {
    let knative = Knative::start(bed, &["--set=webhook.create=true"]).await?;
    let (_operator, port) = start_serving(&knative).await?;
    route_webhooks(&knative, port).await?;
    knative.apply(&loopback_slice(SERVICE, "pod", &[("https-webhook", port)])).await?;
    eventually("the webhook to be called", async || call(&knative).await).await?;

    let secret = knative.get(kinds::SECRET, SECRET).await?;
    let ca = BASE64.decode(secret["data"]["ca-cert.pem"].as_str().context("no CA")?.as_bytes())?;
    let server = ("net-istio-webhook.knative-serving.svc", &*ca);
    let stall = |_| crate::https::stall(port, server, "/defaulting", 160 << 10);
    let stalled = futures::future::try_join_all((0..32).map(stall)).await?;
    assert!(stalled.iter().all(|(code, _)| code == "100"));
    call(&knative).await
}

async fn an_ageing_certificate_is_replaced_and_no_call_fails(bed: &Bed) -> Result<()> {
    let knative = Knative::start(bed, &["--set=webhook.create=true"]).await?;
    let (key, mut params) = (
        KeyPair::generate()?,
        CertificateParams::new(["net-istio-webhook.knative-serving.svc".to_owned()])?,
    );
    (params.not_before, params.not_after) = (date_time_ymd(1950, 1, 1), date_time_ymd(2050, 1, 1));
    let old = params.self_signed(&key)?.pem();
    let files =
        json!({"server-key.pem": key.serialize_pem(), "server-cert.pem": old, "ca-cert.pem": old});
    knative.apply(&kinds::SECRET.object(SECRET, json!({"stringData": files}))).await?;

    let port = free_port()?;
    route_webhooks(&knative, port).await?;
    knative.apply(&loopback_slice(SERVICE, "pod", &[("https-webhook", port)])).await?;
    let address = format!("--webhook-bind-address=127.0.0.1:{port}");
    let operator = knative.operator.start(&[&address]).await?;
    eventually("the webhook to be called", async || call(&knative).await).await?;
    let is_replaced = async || {
        call(&knative).await.unwrap();
        Ok(file_of(&knative.get(kinds::SECRET, SECRET).await?, "server-cert.pem")?
            != old.as_bytes())
    };
    until_eq("a new certificate", true, is_replaced).await?;
    for (kind, name) in CONFIGURATIONS {
        let bundle =
            knative.get(kind, name).await?["webhooks"][0]["clientConfig"]["caBundle"].take();
        let bundle = String::from_utf8(BASE64.decode(bundle.as_str().unwrap().as_bytes())?)?;
        assert!(bundle.contains(&old), "pods that still have the old one must stay trusted");
    }

    // A new process has no connection to reuse, so the new certificate has to be trusted.
    operator.stop().await?;
    let operator = knative.operator.start(&[&address, "--webhook-shutdown-delay=1h"]).await?;
    call(&knative).await?;
    operator.await_leading().await?;
    operator.signal(rustix::process::Signal::TERM)?;
    until_eq("the lease to be given up", 0.0, async || operator.metric("mc_leader").await).await?;
    call(&knative).await
}
