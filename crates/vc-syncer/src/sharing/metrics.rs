//! The resource metrics API as a tenant sees it, and the objects that lead its API server there.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use data_encoding::BASE64;
use mc_core::ObjectKey;
use serde_json::{Value, json};

use crate::conversion::keys;
use crate::conversion::names::{self, SYSTEM};
use crate::json::{Json, LABELS};
use crate::quantity;

pub(crate) const GROUP: &str = "metrics.k8s.io";
pub(crate) const VERSION: &str = "v1beta1";
pub(crate) const API_SERVICE: &str = "v1beta1.metrics.k8s.io";
/// The ClusterRole that lets those who may view pods read their metrics.
pub(crate) const READER: &str = "vc-syncer:metrics-reader";

/// The Service that the APIService names. An API server sends that name in its TLS handshake, which
/// is how the syncer tells which tenant's CA to check the caller against.
pub(crate) fn service_key(cluster_key: &str) -> ObjectKey {
    ObjectKey::new(SYSTEM, format!("vc-metrics-{}", &names::sha256(cluster_key)[..16]))
}

/// The manifests for a syncer that serves at `ip` and `port`, each after its kind.
pub(crate) fn manifests(
    cluster_key: &str,
    (ip, port): (Ipv4Addr, u16),
    ca: &str,
) -> [(&'static str, Value); 3] {
    let (service, labels) = (service_key(cluster_key), json!({keys::SHARED: "true"}));
    let name = json!({"namespace": service.namespace, "name": service.name, "labels": labels});
    let spec = json!({
        "group": GROUP,
        "version": VERSION,
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
        "service": {"namespace": service.namespace, "name": service.name, "port": port},
        "caBundle": BASE64.encode(ca.as_bytes()),
    });
    let mut role = json!({
        "metadata": {"name": READER, "labels": labels},
        "rules": [{"apiGroups": [GROUP], "resources": ["pods", "nodes"], "verbs": ["get", "list"]}],
    });
    role.put(LABELS, "rbac.authorization.k8s.io/aggregate-to-view", "true");
    [
        (
            "Service",
            json!({"metadata": name, "spec": {"type": "ExternalName", "externalName": ip}}),
        ),
        ("ClusterRole", role),
        ("APIService", json!({"metadata": {"name": API_SERVICE, "labels": labels}, "spec": spec})),
    ]
}

pub(crate) fn discovery() -> Value {
    let resource = |name: &str, kind: &str| json!({"name": name, "singularName": "", "kind": kind, "namespaced": name == "pods", "verbs": ["get", "list"]});
    let resources = [resource("nodes", "NodeMetrics"), resource("pods", "PodMetrics")];
    json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": format!("{GROUP}/{VERSION}"), "resources": resources})
}

/// The tenant's PodMetrics for those of a copy. `labels` are the original's.
pub(crate) fn of_pod(source: &Value, namespace: &str, labels: &Value) -> Value {
    let mut metrics = sample(source, "PodMetrics", source.name(), labels);
    metrics.set("metadata.namespace", namespace);
    metrics.copy_from(source, "containers");
    metrics
}

/// The NodeMetrics of a virtual node: what the tenant's own `pods` use there, of which there are some.
pub(crate) fn of_node(node: &Value, pods: &[Value]) -> Value {
    let mut metrics =
        sample(pods.first().unwrap_or(&Value::Null), "NodeMetrics", node.name(), node.at(LABELS));
    let containers = pods.iter().flat_map(|pod| pod.items("containers"));
    let total = |resource: &str| {
        let amounts = containers.clone().map(|it| it["usage"].text(resource));
        format!("{}m", amounts.filter_map(quantity::thousandths).fold(0, u128::saturating_add))
    };
    metrics.set("usage", json!(BTreeMap::from(["cpu", "memory"].map(|it| (it, total(it))))));
    metrics
}

pub(crate) fn list(kind: &str, items: &[Value]) -> Value {
    json!({"kind": format!("{kind}List"), "apiVersion": format!("{GROUP}/{VERSION}"), "metadata": {}, "items": items})
}

fn sample(source: &Value, kind: &str, name: &str, labels: &Value) -> Value {
    let mut sample = json!({"kind": kind, "apiVersion": format!("{GROUP}/{VERSION}"), "metadata": {"name": name}});
    sample.set(LABELS, labels.clone());
    ["metadata.creationTimestamp", "timestamp", "window"]
        .iter()
        .for_each(|it| sample.copy_from(source, it));
    sample
}
