//! Ingresses of the Gateway API's class come, change and go, behind a real Traefik.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Knative;
use super::chaos::{delete, ready};
use super::gateway_api::{GATEWAY, GRANT, ROUTE, Traefik, ingress};
use super::objects::{certificate, route, tls};
use crate::chaos::{Act, DisasterConfig, Network, Role, Scenario, ScenarioFactory, Step};
use crate::{Bed, kinds};

/// The scenario that the fault driver runs with `--gateway-api`.
pub const SCENARIO: ScenarioFactory =
    ScenarioFactory(|bed, network| Box::pin(prepare(bed, network)));

const WILD: Option<&str> = Some("certs/wild");
const OWN: Option<&str> = Some("app/own");

async fn prepare(bed: &Bed, _: &Arc<Network>) -> Result<Scenario> {
    let mut knative = Knative::without_istio(bed, &[]).await?;
    knative.cluster.start_controllers().await?;
    knative.add_namespace("certs").await?;
    for revision in ["blue", "green"] {
        knative.add_revision(revision).await?;
    }
    let traefik = knative.add_traefik(knative.add_gateways().await?, 1, &[]).await?;
    knative.apply(&certificate("app/own", &["web.app.test"])?).await?;
    knative.apply(&certificate("certs/wild", &["*.app.test"])?).await?;
    Ok(Scenario {
        clusters: vec![knative.cluster],
        cloud_map: None,
        observed: vec![vec![kinds::INGRESS, ROUTE, GRANT, GATEWAY]],
        roles: vec![Role {
            launcher: knative.operator,
            cluster: 0,
            args: vec!["--webhook-bind-address=0", "--probe-max-retry-delay-seconds=1"],
        }],
        steps: steps(),
        churn: |name| {
            [
                Step::new("it comes", [serve(name, "blue", WILD)]).has(ready(name)),
                Step::new("it goes", [delete(name)]).lacks(name),
            ]
        },
        normalize,
        react: |_, _| Vec::new(),
        risks: DisasterConfig {
            peak_step: "two more",
            after_restore: Some(|scenario| Box::pin(restart_traefik(scenario))),
            ..DisasterConfig::default()
        },
        stand_ins: vec![Box::new(traefik), Box::new(knative.revisions)],
    })
}

async fn restart_traefik(scenario: &mut Scenario) -> Result<()> {
    let traefik = scenario.stand_ins[0].downcast_mut::<Traefik>().context("no Traefik")?;
    traefik.restart(&scenario.clusters[0]).await
}

/// Removes what Traefik writes, and the order of the listeners. One that is named after an
/// Ingress's uid keeps that name in a restore.
fn normalize(object: &mut Value) {
    if object["kind"] != kinds::INGRESS.1 {
        object["status"] = Value::Null;
    }
    for (list, field) in [("/spec/listeners", "name"), ("/spec/parentRefs", "sectionName")] {
        let Some(Value::Array(items)) = object.pointer_mut(list) else { continue };
        for item in items.iter_mut() {
            if item[field].as_str().is_some_and(|name| name.starts_with("kni-")) {
                item[field] = "kni".into();
            }
        }
        items.sort_by_key(ToString::to_string);
    }
}

fn steps() -> Vec<Step> {
    let [wildcard, own] = ["*", "web"].map(|it| format!("Gateway edge/external {it}.app.test"));
    vec![
        Step::new("the start", []).has("Gateway edge/external"),
        Step::new("one comes", [serve("blog", "blue", WILD)]).has(ready("blog")).has(&wildcard),
        Step::new("two more", [serve("web", "blue", OWN), serve("shop", "blue", WILD)])
            .has(ready("web"))
            .has(ready("shop"))
            .has(&own),
        Step::new("one gets a new Revision", [serve("web", "green", OWN)])
            .has("HTTPRoute app/web.app.test green")
            .has(ready("web"))
            .lacks("HTTPRoute -next"),
        Step::new("one goes", [delete("blog")]).lacks("app/blog").has(&wildcard),
        Step::new("comes anew", [serve("blog", "green", None)]).successor().has(ready("blog")),
        Step::new("one drops TLS", [serve("shop", "blue", None)])
            .has(ready("shop"))
            .lacks("ReferenceGrant certs/")
            .lacks(&wildcard),
        Step::new("all go", ["blog", "web", "shop"].map(delete)).lacks("app/").lacks(&own),
    ]
}

/// With a `secret`, it redirects to HTTPS.
fn serve(name: &str, revision: &str, secret: Option<&str>) -> Act {
    let mut spec = route(name, &[(revision, 100)]);
    if let Some((namespace, secret)) = secret.and_then(|key| key.split_once('/')) {
        spec["tls"] = json!([tls(secret, &[&format!("{name}.app.test")])]);
        spec["tls"][0]["secretNamespace"] = namespace.into();
        spec["httpOption"] = "Redirected".into();
    }
    Act::Apply(0, ingress(name, &spec))
}
