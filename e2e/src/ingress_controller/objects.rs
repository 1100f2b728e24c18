//! Objects as Knative, Istio and their users make them.

use anyhow::Result;
use data_encoding::BASE64;
use serde_json::{Value, json};

use super::{APP, OPERATOR};
use crate::{Kind, documents, kinds, upstream};

/// The annotation that chooses an Ingress's controller.
pub const CLASS: &str = "networking.knative.dev/ingress.class";

/// Each kind that needs a CRD, and the file of upstream's.
const CUSTOM: [(Kind, &str); 5] = [
    (kinds::INGRESS, "crd-ingress.yaml"),
    (kinds::SERVERLESS_SERVICE, "crd-serverlessservice.yaml"),
    (kinds::VIRTUAL_SERVICE, "crd-istio-virtualservice.yaml"),
    (kinds::GATEWAY, "crd-istio-gateway.yaml"),
    (kinds::DESTINATION_RULE, "crd-istio-destinationrule.yaml"),
];

/// Knative's and Istio's CRDs: upstream's files if `UPSTREAM_DATA` is set, or else schemaless ones.
pub fn crds() -> Result<Vec<Value>> {
    let crd = |(kind, file): (Kind, &str)| match upstream::file(OPERATOR, file) {
        Ok(path) => Ok(documents(&path)?.remove(0)),
        Err(_) => Ok(schemaless(kind)),
    };
    CUSTOM.into_iter().map(crd).collect()
}

/// A CRD of `kind` that takes anything.
pub fn schemaless(kind: Kind) -> Value {
    let resource = kind.resource();
    let ready = json!({"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"});
    let version = json!({
        "name": resource.version,
        "served": true,
        "storage": true,
        "subresources": {"status": {}},
        "additionalPrinterColumns": Vec::from_iter(resource.group.contains("knative").then_some(ready)),
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
    });
    let names = json!({"kind": resource.kind, "plural": resource.plural});
    let spec = json!({"group": resource.group, "scope": "Namespaced", "names": names, "versions": [version]});
    kinds::CRD.object(&format!("{}.{}", resource.plural, resource.group), json!({"spec": spec}))
}

/// The Service that Istio installs for its gateway pods.
pub fn gateway_service(namespace: &str) -> Value {
    let labels = json!({"istio": "ingressgateway"});
    let ports = json!([{"name": "http2", "port": 80, "targetPort": 8080}, {"name": "https", "port": 443, "targetPort": 8443}]);
    let fields =
        json!({"metadata": {"labels": labels}, "spec": {"selector": labels, "ports": ports}});
    kinds::SERVICE.object(&format!("{namespace}/istio-ingressgateway"), fields)
}

/// A slice of the Service `key` with one pod, on loopback. Only the type FQDN allows that address.
pub fn loopback_slice(key: &str, pod: &str, ports: &[(&str, u16)]) -> Value {
    let fields = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": key.rsplit('/').next()}},
        "addressType": "FQDN",
        "endpoints": [{"addresses": ["127.0.0.1"], "conditions": {"ready": true}, "targetRef": {"kind": "Pod", "name": pod}}],
        "ports": Vec::from_iter(ports.iter().map(|(name, port)| json!({"name": name, "port": port}))),
    });
    kinds::SLICE.object(&format!("{key}-{pod}"), fields)
}

/// The Ingress `app/<name>` of Istio's class.
pub fn ingress(name: &str, spec: &Value) -> Value {
    let metadata = json!({"annotations": {CLASS: "istio.ingress.networking.knative.dev"}});
    kinds::INGRESS.object(&format!("{APP}/{name}"), json!({"metadata": metadata, "spec": spec}))
}

/// The ServerlessService `app/<name>`, with no status.
pub fn serverless_service(name: &str) -> Value {
    let spec = json!({"protocolType": "http1", "objectRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}});
    kinds::SERVERLESS_SERVICE.object(&format!("app/{name}"), json!({"spec": spec}))
}

/// The spec that Serving gives a Route: the public host `<name>.app.test`, and a cluster-local one.
pub fn route(name: &str, shares: &[(&str, u8)]) -> Value {
    let (public, local) = (format!("{name}.{APP}.test"), format!("{name}.{APP}.svc.cluster.local"));
    let paths = [path(shares)];
    json!({"httpOption": "Enabled", "rules": [rule("ClusterLocal", &[&local], &paths), rule("ExternalIP", &[&public], &paths)]})
}

/// A rule of an Ingress.
pub fn rule(visibility: &str, hosts: &[&str], paths: &[Value]) -> Value {
    json!({"visibility": visibility, "hosts": hosts, "http": {"paths": paths}})
}

/// A path that gives each of some Services in `app` a percentage.
pub fn path(shares: &[(&str, u8)]) -> Value {
    let split = |&(name, percent): &(&str, u8)| json!({"serviceNamespace": APP, "serviceName": name, "servicePort": 80, "percent": percent});
    json!({"splits": Vec::from_iter(shares.iter().map(split))})
}

/// An entry of `spec.tls` for a Secret in `app`.
pub fn tls(secret: &str, hosts: &[&str]) -> Value {
    json!({"hosts": hosts, "secretNamespace": APP, "secretName": secret})
}

/// The Secret `key`, with a new self-signed certificate.
pub fn certificate(key: &str, names: &[&str]) -> Result<Value> {
    let made = rcgen::generate_simple_self_signed(Vec::from_iter(
        names.iter().map(|&name| name.to_owned()),
    ))?;
    let [certificate, private] = [made.cert.pem(), made.signing_key.serialize_pem()]
        .map(|pem| BASE64.encode(pem.as_bytes()));
    Ok(kinds::SECRET.object(
        key,
        json!({"type": "kubernetes.io/tls", "data": {"tls.crt": certificate, "tls.key": private}}),
    ))
}

/// One file of a Secret.
pub fn file_of(secret: &Value, name: &str) -> Result<Vec<u8>> {
    Ok(BASE64.decode(secret["data"][name].as_str().unwrap_or_default().as_bytes())?)
}
