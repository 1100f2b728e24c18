//! Ingresses with their own and with wildcard certificates come, change and go, behind a gateway.
//! So do a ClusterIngress and a ServerlessService.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::Knative;
use super::objects::{CLASS, certificate, ingress, path, route, rule, serverless_service, tls};
use crate::chaos::{Act, DisasterConfig, Network, Role, Scenario, ScenarioFactory, Step};
use crate::{Bed, kinds};

const READY: &str = r#""status":"True","type":"Ready""#;

/// The scenario that the fault driver runs.
pub const SCENARIO: ScenarioFactory =
    ScenarioFactory(|bed, network| Box::pin(prepare(bed, network)));

async fn prepare(bed: &Bed, _: &Arc<Network>) -> Result<Scenario> {
    let mut knative = Knative::start(bed, &[]).await?;
    let cluster_ingresses = knative.operator.run(&["crds"]).await?.success()?;
    knative.add_crd(&serde_saphyr::from_str(&cluster_ingresses)?).await?;
    knative.configure("config-network", json!({"enable-mesh-pod-addressability": "true"})).await?;
    knative.cluster.start_controllers().await?;
    let gateway = knative.add_gateway_pod("gateway").await?;
    for revision in ["blue", "green"] {
        knative.add_revision(revision).await?;
    }
    let theirs = json!({"spec": {"hosts": ["theirs.test"]}});
    for object in [
        kinds::VIRTUAL_SERVICE.object("app/theirs", theirs),
        certificate("istio-system/theirs", &["theirs.test"])?,
        certificate("app/own", &["web.app.test"])?,
        certificate("app/wild", &["*.app.test"])?,
    ] {
        knative.apply(&object).await?;
    }
    Ok(Scenario {
        clusters: vec![knative.cluster],
        cloud_map: None,
        observed: vec![vec![
            kinds::INGRESS,
            kinds::CLUSTER_INGRESS,
            kinds::VIRTUAL_SERVICE,
            kinds::DESTINATION_RULE,
            kinds::GATEWAY,
            kinds::SECRET,
        ]],
        roles: vec![Role {
            launcher: knative.operator,
            cluster: 0,
            args: vec!["--webhook-bind-address=0"],
        }],
        steps: steps(),
        churn: |name| {
            [
                Step::new("it comes", [serve(name, "blue", Some("wild"))]).has(ready(name)),
                Step::new("it goes", [delete(name)]).lacks(name),
            ]
        },
        normalize,
        react: |_, _| Vec::new(),
        risks: DisasterConfig { peak_step: "the other kinds come", ..DisasterConfig::default() },
        stand_ins: vec![Box::new((gateway, knative.revisions))],
    })
}

/// Removes what differs after a restore. A Secret's copy is named after the Secret's old uid.
fn normalize(object: &mut Value) {
    const UID_LENGTH: usize = 36;
    // That class's controller would rewrite the status after a restore, but none runs here.
    if object["metadata"]["annotations"][CLASS] == "another" {
        object["status"] = Value::Null;
    }
    // Only a restored copy or wildcard Gateway has this annotation.
    if object["metadata"]["annotations"]["v1.ingress-controller/adopted"].is_string() {
        object["metadata"].as_object_mut().map(|metadata| metadata.remove("annotations"));
    }
    for pointer in ["/metadata/name", "/spec/servers/0/tls/credentialName"] {
        if let Some(Value::String(name)) = object.pointer_mut(pointer)
            && name.starts_with("web-")
            && name.len() == "web-".len() + UID_LENGTH
        {
            *name = "web-<uid>".to_owned();
        }
    }
}

fn steps() -> Vec<Step> {
    let inner = rule("ClusterLocal", &["web.app.svc.cluster.local"], &[path(&[("green", 100)])]);
    let mut ceded = spec("shop", "blue", Some("wild"));
    ceded["metadata"]["annotations"][CLASS] = "another".into();
    let (wildcard, own_copy) = ("Gateway app/wildcard-", "Secret istio-system/web-");
    let rules = json!([{"hosts": ["old.test"], "http": {"paths": [path(&[("blue", 100)])]}}]);
    let private = |name: &str| {
        let status = json!({"privateServiceName": name});
        Act::Status(0, kinds::SERVERLESS_SERVICE, "app/pods".to_owned(), status)
    };
    let other_kinds = [
        Act::Apply(0, kinds::CLUSTER_INGRESS.object("old", json!({"spec": {"rules": rules}}))),
        Act::Apply(0, serverless_service("pods")),
        private("pods-one"),
    ];
    let rest = [
        Act::delete(0, kinds::CLUSTER_INGRESS, "old"),
        Act::delete(0, kinds::SERVERLESS_SERVICE, "app/pods"),
    ];
    vec![
        Step::new("the start", []).has("VirtualService app/theirs"),
        Step::new("one comes", [serve("blog", "blue", Some("wild"))])
            .has(ready("blog"))
            .has(wildcard),
        Step::new(
            "two more",
            [serve("web", "blue", Some("own")), serve("shop", "blue", Some("wild"))],
        )
        .has(ready("web"))
        .has(ready("shop"))
        .has(own_copy),
        Step::new("the other kinds come", other_kinds)
            .has(format!("ClusterIngress old {READY}"))
            .has("VirtualService app/pods-one")
            .has("DestinationRule app/pods-one"),
        Step::new(
            "one gets a new Revision",
            [serve("web", "green", Some("own")), private("pods-two")],
        )
        .has("DestinationRule app/pods-two")
        .lacks("app/pods-one")
        .has("VirtualService app/web-ingress green")
        .has(ready("web")),
        Step::new("one goes", [delete("blog")]).lacks("app/blog").has(wildcard),
        Step::new("comes anew", [serve("blog", "green", None)]).successor().has(ready("blog")),
        Step::new("one turns private", [Act::Apply(0, ingress("web", &json!({"rules": [inner]})))])
            .lacks(own_copy)
            .has(ready("web")),
        Step::new("one changes its class", [Act::Apply(0, ceded)])
            .lacks("VirtualService app/shop")
            .lacks("-wildcard"),
        Step::new("all go", ["blog", "web", "shop"].map(delete).into_iter().chain(rest))
            .lacks("Ingress app/")
            .lacks("old.test")
            .lacks("app/pods-"),
    ]
}

fn spec(name: &str, revision: &str, secret: Option<&str>) -> Value {
    let mut spec = route(name, &[(revision, 100)]);
    if let Some(secret) = secret {
        spec["tls"] = json!([tls(secret, &[&format!("{name}.app.test")])]);
    }
    ingress(name, &spec)
}

fn serve(name: &str, revision: &str, secret: Option<&str>) -> Act {
    Act::Apply(0, spec(name, revision, secret))
}

pub(super) fn delete(name: &str) -> Act {
    Act::delete(0, kinds::INGRESS, format!("app/{name}"))
}

pub(super) fn ready(name: &str) -> String {
    format!("Ingress app/{name} {READY}")
}
