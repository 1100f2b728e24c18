use std::collections::BTreeMap;
use std::ops::Deref;

use anyhow::{Result, ensure};
use mc_e2e::ingress_controller::gateway::Gateway;
pub(super) use mc_e2e::ingress_controller::gateway::{LOCAL, PUBLIC};
pub(super) use mc_e2e::ingress_controller::objects::*;
pub(super) use mc_e2e::ingress_controller::{APP, Knative, SYSTEM};
use mc_e2e::{Bed, Kind, Operator, eventually, kinds, until_eq};
use serde_json::{Value, json};

pub(super) const FINALIZER: &str = "ingresses.networking.internal.knative.dev";
pub(super) const COPIES: &str = "istio-system";

/// What the Secret `app/wild` becomes.
pub(super) const WILDCARD_COPY: &str = "app--wild-wildcard";
pub(super) const WILDCARD_GATEWAY: &str = "wildcard-25ef0f47";

pub(super) const BLUE: &[(&str, u8)] = &[("blue", 100)];
pub(super) const GREEN: &[(&str, u8)] = &[("green", 100)];

/// A cluster with the Revisions `blue` and `green`, the gateway pod `first`, and the operator.
pub(super) struct Serving {
    pub knative: Knative,
    pub gateway: Gateway,
    pub running: Operator,
}

impl Serving {
    pub(super) async fn start(bed: &Bed) -> Result<Self> {
        let knative = Knative::start(bed, &[]).await?;
        tokio::try_join!(knative.add_revision("blue"), knative.add_revision("green"))?;
        let gateway = knative.add_gateway_pod("first").await?;
        let running = knative.operator.start(&[]).await?;
        Ok(Self { knative, gateway, running })
    }

    pub(super) async fn restart(&mut self) -> Result<()> {
        self.running.stop().await?;
        self.running = self.operator.start(&[]).await?;
        Ok(())
    }
}

impl Deref for Serving {
    type Target = Knative;

    fn deref(&self) -> &Knative {
        &self.knative
    }
}

pub(super) fn mesh_only() -> Value {
    json!({"external-gateways": "[]", "local-gateways": "[]"})
}

/// A Route's Ingress for `blue`, whose public host has the certificate in `secret`.
pub(super) fn with_tls(name: &str, secret: &str, http_option: &str) -> Value {
    let mut spec = route(name, BLUE);
    (spec["tls"], spec["httpOption"]) =
        (json!([tls(secret, &[&format!("{name}.app.test")])]), http_option.into());
    ingress(name, &spec)
}

pub(super) fn copy_name(ingress: &str, secret: &Value) -> String {
    format!("{ingress}-{}", secret["metadata"]["uid"].as_str().unwrap())
}

/// Serves one of each kind of child: `web` has its own certificate, `starred` has a wildcard, and
/// the ServerlessService `pods` has its two. Returns the two Secrets.
pub(super) async fn serve_every_kind(knative: &Knative) -> Result<[Value; 2]> {
    knative.configure("config-network", json!({"enable-mesh-pod-addressability": "true"})).await?;
    let own = knative.apply(&certificate("app/own", &["web.app.test"])?).await?;
    let wild = knative.apply(&certificate("app/wild", &["*.app.test"])?).await?;
    knative.apply(&serverless_service("pods")).await?;
    name_private_service(knative).await?;
    knative.serve(&with_tls("web", "own", "Enabled")).await?;
    knative.serve(&with_tls("starred", "wild", "")).await?;
    knative.await_object(kinds::VIRTUAL_SERVICE, "app/pods").await?;
    Ok([own, wild])
}

/// Gives the ServerlessService `pods` its status, as Serving would.
pub(super) async fn name_private_service(knative: &Knative) -> Result<()> {
    let status = json!({"privateServiceName": "pods"});
    knative.patch_status(kinds::SERVERLESS_SERVICE, "app/pods", status).await.map(drop)
}

pub(super) async fn names(
    knative: &Knative,
    kind: Kind<'_>,
    namespace: &str,
) -> Result<Vec<String>> {
    let objects = knative.list(kind, namespace, "").await?;
    Ok(objects
        .iter()
        .filter_map(|object| Some(object["metadata"]["name"].as_str()?.to_owned()))
        .collect())
}

pub(super) async fn await_names(
    knative: &Knative,
    kind: Kind<'_>,
    namespace: &str,
    expected: &[&str],
) -> Result<()> {
    until_eq(&format!("each {} in {namespace}", kind.1), expected, async || {
        names(knative, kind, namespace).await
    })
    .await
}

/// Every Ingress in `app` and every child, by kind and key.
pub(super) async fn everything(knative: &Knative) -> Result<BTreeMap<String, Value>> {
    let in_app = [kinds::INGRESS, kinds::VIRTUAL_SERVICE, kinds::GATEWAY, kinds::DESTINATION_RULE]
        .map(|kind| (kind, APP));
    let mut all = BTreeMap::new();
    for (kind, namespace) in in_app.into_iter().chain([(kinds::SECRET, "istio-system")]) {
        for object in knative.list(kind, namespace, "").await? {
            all.insert(
                format!("{} {namespace}/{}", kind.1, object["metadata"]["name"].as_str().unwrap()),
                object,
            );
        }
    }
    Ok(all)
}

/// Checks that a new pass over everything would write nothing.
pub(super) async fn assert_settled(knative: &Knative) -> Result<()> {
    assert_eq!(knative.operator.run(&["diff"]).await?.success()?, "");
    Ok(())
}

/// Waits until `operator` has run as many Ingresses, and then a sweep.
pub(super) async fn await_pass(operator: &Operator, ingresses: u32) -> Result<()> {
    eventually("a pass", async || {
        let runs = async |queue| {
            operator.metric(&format!("mc_reconciles_total{{queue=\"{queue}\"}}")).await
        };
        ensure!(runs("ingress").await? >= ingresses.into() && runs("sweep").await? > 0.0);
        Ok(())
    })
    .await
}

/// Each condition's status and reason, in the order in which they stand.
pub(super) fn conditions(ingress: &Value) -> String {
    let brief = |it: &Value| {
        Vec::from_iter(["type", "status", "reason"].iter().flat_map(|field| it[field].as_str()))
            .join(" ")
    };
    Vec::from_iter(ingress["status"]["conditions"].as_array().into_iter().flatten().map(brief))
        .join(", ")
}

/// [`everything`] but the Ingresses.
pub(super) async fn children(knative: &Knative) -> Result<BTreeMap<String, Value>> {
    let mut all = everything(knative).await?;
    all.retain(|key, _| !key.starts_with("Ingress "));
    Ok(all)
}
