//! What the control plane of a VirtualCluster with `spec.controlPlane` is made of. Nothing here makes
//! a call.
//!
//! ```text
//! Namespace <key> ─┬─ StatefulSet control-plane: etcd, kube-apiserver, kube-controller-manager
//!                  ├─ PersistentVolumeClaim etcd
//!                  ├─ Service apiserver-svc
//!                  └─ Secrets control-plane-pki and admin-kubeconfig
//! the tenant itself ── CoreDNS
//! ```

pub(crate) mod dns;
mod objects;
pub(crate) mod pki;
pub(crate) mod plan;
mod pod;
mod progress;
#[cfg(test)]
mod tests;
pub(crate) mod versions;

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::objects::kubeconfig;
pub(crate) use self::pod::{API_PORT, ETCD_PORT};
pub(crate) use self::progress::is_ready;

pub(crate) const STATEFUL_SET: &str = "control-plane";
pub(crate) const POD: &str = "control-plane-0";
pub(crate) const PKI: &str = "control-plane-pki";
const CLAIM: &str = "etcd";

/// The chart's `controlPlanes`, which explains each field.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Settings {
    registry: String,
    version: String,
    etcd_version: String,
    #[serde(rename = "coreDNSVersion")]
    core_dns_version: String,
    storage_class_name: String,
    storage: String,
    api_server_args: Vec<String>,
    resources: BTreeMap<String, Value>,
    node_selector: BTreeMap<String, String>,
    tolerations: Vec<Value>,
    priority_class_name: String,
}

impl Default for Settings {
    fn default() -> Self {
        let resources = |name: &str, cpu: &str, memory: &str, limit: &str| {
            let requests = json!({"cpu": cpu, "memory": memory});
            (name.to_owned(), json!({"requests": requests, "limits": {"memory": limit}}))
        };
        Self {
            registry: "registry.k8s.io".to_owned(),
            version: "v1.34.3".to_owned(),
            etcd_version: "3.6.5-0".to_owned(),
            core_dns_version: "v1.12.1".to_owned(),
            storage_class_name: String::new(),
            storage: "4Gi".to_owned(),
            api_server_args: Vec::new(),
            resources: BTreeMap::from([
                resources("etcd", "20m", "64Mi", "1Gi"),
                resources("kube-apiserver", "50m", "256Mi", "2Gi"),
                resources("kube-controller-manager", "20m", "64Mi", "1Gi"),
            ]),
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            priority_class_name: String::new(),
        }
    }
}

impl FromStr for Settings {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(text)
    }
}

impl Settings {
    fn image(&self, name: &str, tag: &str) -> String {
        format!("{}/{name}:{tag}", self.registry.trim_end_matches('/'))
    }
}

/// The security context of a container that meets the Pod Security level `restricted`. The official
/// kube-apiserver and CoreDNS have a file capability, and the kernel starts neither without it.
fn restricted() -> Value {
    json!({
        "runAsNonRoot": true,
        "runAsUser": 65532,
        "runAsGroup": 65532,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}
