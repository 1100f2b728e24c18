//! A Service of the super cluster, under a name in a tenant. That name is a headless Service whose
//! address is the other's IP, since kube-proxy would not pass a connection on from one IP to another.

use mc_core::ObjectKey;
use serde_json::{Value, json};

use crate::conversion::keys;
use crate::conversion::service::cluster_ip;
use crate::json::Json;

/// The tenant's Service `key` for `source`.
pub(crate) fn service(key: &ObjectKey, source: &Value) -> Value {
    let mut spec = match source.at("spec.externalName") {
        Value::Null => json!({"type": "ClusterIP", "clusterIP": "None"}),
        name => json!({"type": "ExternalName", "externalName": name}),
    };
    spec.set_items("ports", ports(source));
    json!({"metadata": metadata(key), "spec": spec})
}

/// The Endpoints of that Service. A `source` that is headless itself is reached at its `own`.
pub(crate) fn endpoints(key: &ObjectKey, source: &Value, own: &Value) -> Value {
    let subset = |subset: &Value| {
        let addresses = subset.items("addresses").iter().map(|it| pick(it, &["ip", "hostname"]));
        let subset = json!({"addresses": Value::from_iter(addresses), "ports": subset["ports"]});
        Some(subset).filter(|it| !it.items("addresses").is_empty())
    };
    let mut endpoints = json!({"metadata": metadata(key)});
    match cluster_ip(source) {
        Some(ip) => {
            endpoints.set("subsets", json!([{"addresses": [{"ip": ip}], "ports": ports(source)}]))
        }
        None => endpoints.set_items("subsets", own.items("subsets").iter().filter_map(subset)),
    }
    endpoints
}

fn ports(source: &Value) -> Vec<Value> {
    let ports = source.items("spec.ports").iter();
    ports.map(|port| pick(port, &["name", "port", "protocol", "appProtocol"])).collect()
}

fn pick(object: &Value, fields: &[&str]) -> Value {
    let mut picked = json!({});
    fields.iter().for_each(|field| picked.copy_from(object, field));
    picked
}

fn metadata(key: &ObjectKey) -> Value {
    json!({"namespace": key.namespace, "name": key.name, "labels": {keys::SHARED: "true"}})
}
