//! Upstream's webhooks, under the same names, so that its webhook configurations reach us.

use kube::core::DynamicObject;
use kube::core::admission::AdmissionResponse;
use mc_runtime::webhook::{Hook, Request, Webhooks};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{Class, Strings};
use crate::config::{ClusterSettings, GatewayApi, Istio, Settings};

const EXAMPLE: &str = "_example";

pub(crate) fn all(class: Class, settings: ClusterSettings) -> Webhooks {
    let (stem, service, secret) = match class {
        Class::Istio => ("istio", "net-istio-webhook", "net-istio-webhook-certs"),
        Class::GatewayApi => {
            ("gateway-api", "net-gateway-api-webhook", "net-gateway-api-webhook-certs")
        }
    };
    let name = format!("webhook.{stem}.networking.internal.knative.dev");
    let on_writes = |group: &str, resource: &str| {
        json!([{
            "operations": ["CREATE", "UPDATE"],
            "apiGroups": [group],
            "apiVersions": ["v1"],
            "resources": [resource],
            "scope": "Namespaced",
        }])
    };
    let validation = Hook {
        configuration: format!("config.{name}"),
        name: format!("config.{name}"),
        mutating: false,
        path: "/config-validation".to_owned(),
        rules: on_writes("", "configmaps"),
        review: Box::new(move |request| check_config(request, &settings)),
    };
    let defaulting = Hook {
        configuration: name.clone(),
        name: name.clone(),
        mutating: true,
        path: "/defaulting".to_owned(),
        rules: on_writes("apps", "deployments"),
        review: Box::new(label_deployment),
    };
    let hooks = [validation].into_iter().chain(Some(defaulting).filter(|_| class == Class::Istio));
    Webhooks { service, secret, keeps_other_cas: false, hooks: hooks.collect() }
}

fn check_config(request: &Request, settings: &ClusterSettings) -> AdmissionResponse {
    let mut response = AdmissionResponse::from(request);
    let data = |map: &DynamicObject| Strings::deserialize(&map.data["data"]).unwrap_or_default();
    let Some(new) = request.object.as_ref().map(data) else { return response };
    let mistake = match &*request.name {
        Istio::NAME => Istio::parse(&new, settings).err(),
        GatewayApi::NAME => GatewayApi::parse(&new, settings).err(),
        _ => return response,
    };
    let old = request.old_object.as_ref().map(data);
    if old.as_ref().is_some_and(|old| old.get(EXAMPLE) != new.get(EXAMPLE))
        && new.contains_key(EXAMPLE)
    {
        response.warnings = Some(vec![format!(
            "{EXAMPLE} has no effect; settings go beside it, directly under data"
        )]);
    }
    match mistake {
        None => response,
        Some(mistake) => response.deny(mistake),
    }
}

/// Adds Istio's two canonical labels to a Deployment. Istio's telemetry groups pods by them.
fn label_deployment(request: &Request) -> AdmissionResponse {
    let response = AdmissionResponse::from(request);
    let Some(deployment) = &request.object else { return response };
    let before = json!(deployment);
    let label =
        |name: &str| before["metadata"]["labels"][format!("serving.knative.dev/{name}")].as_str();
    let labels = [
        ("service.istio.io/canonical-name", label("service").or(label("configuration"))),
        ("service.istio.io/canonical-revision", label("revision")),
    ];
    let labels =
        labels.into_iter().filter(|(_, value)| value.is_some_and(|value| !value.is_empty()));
    let metadata = json!({"labels": Value::from_iter(labels)});
    let mut after = before.clone();
    json_patch::merge(
        &mut after,
        &json!({"metadata": metadata, "spec": {"template": {"metadata": metadata}}}),
    );
    response.clone().with_patch(json_patch::diff(&before, &after)).unwrap_or(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    use kube::core::admission::AdmissionReview;

    use crate::fixtures::settings;

    #[test]
    fn fuzz_a_review() {
        let kind = json!({"group": "", "version": "v1", "kind": "Any", "resource": "any"});
        let object = json!({
            "apiVersion": "v1", "kind": "Any",
            "metadata": {"name": Istio::NAME, "labels": {"serving.knative.dev/service": "web", "serving.knative.dev/revision": "web-1"}},
            "data": {EXAMPLE: "", "local-gateways": "[{name: a, namespace: n, service: a.n.svc}]"},
            "spec": {"template": {"metadata": {"labels": {}}}},
        });
        let request = json!({"uid": "1", "kind": kind, "resource": kind, "name": Istio::NAME, "operation": "UPDATE", "userInfo": {}, "object": object, "oldObject": object});
        let sample = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        let hooks = all(Class::Istio, settings()).hooks;
        mc_fuzz::json(&[sample], |review| {
            let review = AdmissionReview::<DynamicObject>::deserialize(review).ok();
            let Some(request) = review.and_then(|review| review.request) else { return false };
            let [checked, labelled] = [0, 1].map(|hook| (hooks[hook].review)(&request));
            assert!(labelled.allowed && checked.uid == request.uid);
            checked.allowed
        });
    }
}
