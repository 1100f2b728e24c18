//! Antrea's kinds, and objects as its users make them.
#![expect(missing_docs, reason = "each constant is the kind of its name")]

use serde_json::{Value, json};

use crate::{Kind, kinds};

const V1ALPHA1: &str = "multicluster.crd.antrea.io/v1alpha1";

pub const ANNOUNCE: Kind = Kind(V1ALPHA1, "MemberClusterAnnounce");
pub const CLUSTER_INFO_IMPORT: Kind = Kind(V1ALPHA1, "ClusterInfoImport");
pub const CLUSTER_SET: Kind = Kind("multicluster.crd.antrea.io/v1alpha2", "ClusterSet");
pub const ENDPOINTS: Kind = Kind("v1", "Endpoints");
pub const GATEWAY: Kind = Kind(V1ALPHA1, "Gateway");
pub const LABEL_IDENTITY: Kind = Kind(V1ALPHA1, "LabelIdentity");
pub const NODE: Kind = Kind("v1", "Node");
pub const POLICY: Kind = Kind("crd.antrea.io/v1beta1", "ClusterNetworkPolicy");
pub const RESOURCE_EXPORT: Kind = Kind(V1ALPHA1, "ResourceExport");
pub const RESOURCE_IMPORT: Kind = Kind(V1ALPHA1, "ResourceImport");
pub const TIER: Kind = Kind("crd.antrea.io/v1beta1", "Tier");

/// The slice `number` of the Service `key`. Its endpoints do not say whether they are ready.
pub fn slice(key: &str, number: u32, pods: &[impl AsRef<str>]) -> Value {
    let fields = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": key.rsplit('/').next()}},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 8080}],
        "endpoints": Value::from_iter(pods.iter().map(|ip| json!({"addresses": [ip.as_ref()]}))),
    });
    kinds::SLICE.object(&format!("{key}-{number}"), fields)
}

/// The addresses of the pods `first..first + count`.
pub fn addresses(first: u32, count: u32) -> Vec<String> {
    (first..first + count)
        .map(|number| std::net::Ipv4Addr::from_bits(0x0a64_6464 + number).to_string())
        .collect()
}

/// A Pod that is never run. Its Namespace needs the ServiceAccount `default`.
pub fn pod(key: &str, labels: &Value) -> Value {
    kinds::POD.object(key, json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "none"}]}}))
}
