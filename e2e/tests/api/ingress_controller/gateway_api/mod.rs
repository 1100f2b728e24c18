//! The Gateway API's class, on a real Traefik. "The adapter" is net-gateway-api, which it replaces.

mod classes;
mod isolation;
mod listeners;
mod routes;
mod takeover;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Deref;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::ingress_controller::gateway_api::{EXTERNAL, GATEWAY, GRANT, ROUTE, Traefik, ingress};
use mc_e2e::{Bed, Operator, kinds, until_eq};
use serde_json::{Value, json};

use super::fixtures::{
    APP, BLUE, GREEN, Knative, assert_settled, await_names, certificate, names, path, route, rule,
    tls,
};

pub(super) fn all() -> Vec<Trial> {
    [routes::all, isolation::all, listeners::all, classes::all, takeover::all]
        .into_iter()
        .flat_map(|tests| tests())
        .collect()
}

/// A cluster without Istio, with the Revisions `blue` and `green`, a Traefik pod and the operator.
struct Serving {
    knative: Knative,
    traefik: Traefik,
    running: Operator,
}

impl Serving {
    async fn start(bed: &Bed) -> Result<Self> {
        let (knative, traefik) = without_operator(bed).await?;
        let running = knative.operator.start(&["--probe-max-retry-delay-seconds=1"]).await?;
        Ok(Self { knative, traefik, running })
    }
}

impl Deref for Serving {
    type Target = Knative;

    fn deref(&self) -> &Knative {
        &self.knative
    }
}

async fn without_operator(bed: &Bed) -> Result<(Knative, Traefik)> {
    let knative = Knative::without_istio(bed, &[]).await?;
    tokio::try_join!(knative.add_revision("blue"), knative.add_revision("green"))?;
    let traefik = knative.add_traefik(knative.add_gateways().await?, 1, &[]).await?;
    Ok((knative, traefik))
}

/// An Ingress for the public host `<name>.test`.
fn public(name: &str, paths: &[Value]) -> Value {
    ingress(name, &json!({"rules": [rule("ExternalIP", &[&format!("{name}.test")], paths)]}))
}

/// A Route's Ingress for `blue`, whose public host has the certificate in `secret`.
fn with_tls(name: &str, secret: &str, http_option: &str) -> Value {
    let mut spec = route(name, BLUE);
    spec["tls"] = json!([tls(secret, &[&format!("{name}.app.test")])]);
    spec["httpOption"] = http_option.into();
    ingress(name, &spec)
}

/// The different answers that `ask` gets while `work` goes on.
async fn answers_during(
    work: impl Future<Output = Result<()>>,
    ask: impl AsyncFn() -> Result<String>,
) -> Result<Vec<String>> {
    let is_done = Cell::new(false);
    let keep_asking = async {
        let mut answers = BTreeSet::from([ask().await?]);
        while !is_done.get() {
            answers.insert(ask().await?);
        }
        Ok(Vec::from_iter(answers))
    };
    Ok(tokio::try_join!(async { work.await.map(|()| is_done.set(true)) }, keep_asking)?.1)
}

/// Waits until the external Gateway's HTTPS listeners are for just these hosts.
async fn await_listeners(knative: &Knative, expected: &[&str]) -> Result<()> {
    until_eq("the listeners", expected, async || {
        let gateway = knative.get(GATEWAY, EXTERNAL).await?;
        let listeners = gateway["spec"]["listeners"].as_array().into_iter().flatten();
        let hosts =
            listeners.filter_map(|listener| Some(listener["hostname"].as_str()?.to_owned()));
        Ok(Vec::from_iter(BTreeSet::from_iter(hosts)))
    })
    .await
}
