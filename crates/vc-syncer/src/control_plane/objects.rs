//! The manifests of a control plane in the super cluster.

use data_encoding::BASE64;
use serde_json::{Value, json};

use super::pki::Pki;
use super::pod::{API_PORT, Pod};
use super::{CLAIM, PKI, STATEFUL_SET, Settings};
use crate::api::{ControlPlane, Expose, KUBECONFIG};
use crate::conversion::names::API_SERVER;
use crate::conversion::{VirtualCluster, keys};
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::manifest;
use crate::policy::ENFORCE;
use crate::policy::metadata::SAFE_TO_EVICT;

/// It has the annotations of vc-manager's, and so is deleted with its VirtualCluster.
pub(super) fn namespace(tenant: &VirtualCluster) -> Value {
    let labels = json!({keys::CONTROL_PLANE: "true", ENFORCE: "restricted"});
    let annotations = json!({
        keys::ROOT_NAMESPACE: "true",
        keys::VC_NAMESPACE: tenant.namespace,
        keys::VC_NAME: tenant.name,
        keys::VC_UID: tenant.uid,
    });
    json!({"metadata": {"name": tenant.key, "labels": labels, "annotations": annotations}})
}

pub(super) fn pki(cluster_key: &str, pki: &Pki) -> Value {
    object(cluster_key, PKI, "data", pki.data())
}

pub(super) fn admin_kubeconfig(cluster_key: &str, pki: &Pki) -> Value {
    let server = format!("https://{API_SERVER}.{cluster_key}.svc:{API_PORT}");
    let text = kubeconfig(cluster_key, &server, pki, &pki.user("admin")).to_string();
    object(cluster_key, KUBECONFIG, "data", json!({KUBECONFIG: BASE64.encode(text.as_bytes())}))
}

/// A kubeconfig for any address that leads to the API server.
pub(crate) fn kubeconfig(name: &str, server: &str, pki: &Pki, user: &Value) -> Value {
    let cluster = json!({
        "server": server,
        "tls-server-name": "kubernetes",
        "certificate-authority-data": pki.base64("ca.crt"),
    });
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
    })
}

pub(super) fn claim(cluster_key: &str, spec: &ControlPlane, settings: &Settings) -> Value {
    let size = spec.storage.as_ref().unwrap_or(&settings.storage);
    let class = spec.storage_class_name.as_ref().unwrap_or(&settings.storage_class_name);
    let mut spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    spec.set("storageClassName", Some(&**class).filter(|class| !class.is_empty()));
    object(cluster_key, CLAIM, "spec", spec)
}

pub(super) fn service(cluster_key: &str, spec: &ControlPlane) -> Value {
    let kind = match spec.expose.unwrap_or_default() {
        Expose::PortForward => "ClusterIP",
        Expose::NodePort => "NodePort",
        Expose::LoadBalancer => "LoadBalancer",
    };
    let ports = json!([{"name": "https", "port": API_PORT}]);
    let fields = json!({"type": kind, "selector": selector(), "ports": ports});
    let mut service = object(cluster_key, API_SERVER, "spec", fields);
    service.set(ANNOTATIONS, json!(spec.service_annotations));
    service
}

pub(super) fn stateful_set(cluster_key: &str, pod: &Pod<'_>, pki: &Pki, replicas: u8) -> Value {
    // Not every program reloads its certificates, so new ones restart the pod.
    let annotations = json!({keys::MANIFEST: manifest::hash(&pki.data()), SAFE_TO_EVICT: "true"});
    let mut template =
        json!({"metadata": {"labels": selector(), "annotations": annotations}, "spec": pod.spec()});
    // An API server calls whatever its tenant names, so other tenants' policies must keep it out.
    template.put(LABELS, keys::CLUSTER, cluster_key);
    let spec = json!({
        "replicas": replicas,
        "serviceName": API_SERVER,
        // Otherwise a pod that never became ready would not be replaced.
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": selector()},
        "template": template,
    });
    let mut set = object(cluster_key, STATEFUL_SET, "spec", spec);
    set.put(ANNOTATIONS, keys::VERSIONS, (!pod.has_only_etcd).then(|| pod.versions.write()));
    set
}

fn selector() -> Value {
    json!({keys::CONTROL_PLANE: "true"})
}

fn object(namespace: &str, name: &str, field: &str, value: Value) -> Value {
    let mut object =
        json!({"metadata": {"namespace": namespace, "name": name, "labels": selector()}});
    object.set(field, value);
    object
}
