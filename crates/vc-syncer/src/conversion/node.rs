//! Virtual nodes: what a tenant sees of a node that runs its pods.

use serde_json::{Value, json};

use super::keys;
use crate::json::{Json, LABELS};

const USUAL_LABELS: [&str; 3] =
    ["kubernetes.io/os", "kubernetes.io/arch", "kubernetes.io/hostname"];
pub(crate) const UNSCHEDULABLE: &str = "node.kubernetes.io/unschedulable";
const NOT_READY: &str = "node.kubernetes.io/not-ready";

/// What a virtual node shows besides the default fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VirtualNodeConfig {
    /// The keys of more labels.
    pub labels: Vec<String>,
    /// The keys of taints.
    pub taints: Vec<String>,
    /// vn-agent's port, which passes for the kubelet's.
    pub agent_port: u16,
}

/// Whether a node's kubelet says that it is ready.
pub fn is_ready(node: &Value) -> bool {
    readiness(node) == "True"
}

impl VirtualNodeConfig {
    /// Makes `virtual_node` follow `real`. With an `agent_address`, that is its only address.
    /// Labels and taints that the tenant has added stay.
    pub fn update(&self, real: &Value, agent_address: Option<&str>, virtual_node: &mut Value) {
        virtual_node.copy_from(real, "metadata.name");
        virtual_node.put(LABELS, keys::VIRTUAL_NODE, "true");
        for key in USUAL_LABELS.into_iter().chain(self.labels.iter().map(String::as_str)) {
            virtual_node.put(LABELS, key, real.at(LABELS)[key].clone());
        }
        virtual_node.set("spec.unschedulable", true);
        self.update_taints(real, virtual_node);

        for field in ["status.capacity", "status.allocatable", "status.nodeInfo"] {
            virtual_node.copy_from(real, field);
        }
        virtual_node.set("status.daemonEndpoints.kubeletEndpoint.Port", self.agent_port);
        // Hostnames are left out: the tenant's API server would try one first, and may not be able
        // to resolve it.
        let addresses =
            real.items("status.addresses").iter().filter(|address| address["type"] != "Hostname");
        match agent_address {
            Some(address) => virtual_node
                .set("status.addresses", [json!({"type": "InternalIP", "address": address})]),
            None => virtual_node.set_items("status.addresses", addresses.cloned()),
        }
        // The lease of an unready node is not renewed, so the tenant's node controller sets
        // Unknown. If we overwrote that, it would only set it again.
        let is_given_up = !is_ready(real) && readiness(virtual_node) == "Unknown";
        if !is_given_up && conditions(real) != conditions(virtual_node) {
            virtual_node.copy_from(real, "status.conditions");
        }
    }

    fn update_taints(&self, real: &Value, virtual_node: &mut Value) {
        let is_shown = |taint: &Value| self.taints.iter().any(|key| key == taint.text("key"));
        let shown = Vec::from_iter(
            real.items("spec.taints")
                .iter()
                .filter(|taint| is_shown(taint) && taint["key"] != UNSCHEDULABLE),
        );
        virtual_node.retain("spec.taints", |taint| {
            !is_shown(taint) || taint["key"] == UNSCHEDULABLE || shown.contains(&taint)
        });
        // The API server gives every new node this taint, and a tenant may run no node controller to
        // take it off.
        if is_ready(real) {
            virtual_node.retain("spec.taints", |taint| taint["key"] != NOT_READY);
        }
        let mut taints = virtual_node.items("spec.taints").to_vec();
        if virtual_node.item("spec.taints", "key", UNSCHEDULABLE).is_none() {
            taints.push(json!({"key": UNSCHEDULABLE, "effect": "NoSchedule"}));
        }
        let missing =
            Vec::from_iter(shown.into_iter().filter(|taint| !taints.contains(taint)).cloned());
        virtual_node.set_items("spec.taints", taints.into_iter().chain(missing));
    }
}

fn readiness(node: &Value) -> &str {
    node.item("status.conditions", "type", "Ready").map_or("", |ready| ready.text("status"))
}

/// A node's conditions without their heartbeat times, for which there is the lease.
fn conditions(node: &Value) -> Vec<Value> {
    let mut conditions = node.items("status.conditions").to_vec();
    conditions.iter_mut().for_each(|condition| condition.clear("", &["lastHeartbeatTime"]));
    conditions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_virtual_node_shows_only_what_is_listed_and_a_heartbeat_changes_nothing() {
        let virtual_nodes = VirtualNodeConfig {
            labels: vec!["zone".into()],
            taints: vec!["gpu".into()],
            agent_port: 10550,
        };
        let gpu = json!({"key": "gpu", "effect": "NoSchedule"});
        let real = |beat: &str| {
            json!({
                "metadata": {"name": "n", "labels": {"zone": "a", "rack": "7", "kubernetes.io/os": "linux"}},
                "spec": {"taints": [gpu, {"key": "private"}]},
                "status": {
                    "addresses": [{"type": "Hostname", "address": "n"}, {"type": "InternalIP", "address": "10.0.0.1"}],
                    "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": beat}],
                },
            })
        };
        let mut node = json!({"spec": {"taints": [{"key": "tenants"}, {"key": NOT_READY}]}});
        virtual_nodes.update(&real("1"), None, &mut node);
        assert_eq!(
            node.at(LABELS),
            &json!({"zone": "a", "kubernetes.io/os": "linux", keys::VIRTUAL_NODE: "true"})
        );
        assert_eq!(
            node.at("spec.taints"),
            &json!([{"key": "tenants"}, {"key": UNSCHEDULABLE, "effect": "NoSchedule"}, gpu])
        );
        assert_eq!(
            node.at("status.addresses"),
            &json!([{"type": "InternalIP", "address": "10.0.0.1"}])
        );

        let before = node.clone();
        virtual_nodes.update(&real("2"), None, &mut node);
        assert_eq!(node, before);

        node.set("spec.taints", [json!({"key": NOT_READY})]);
        virtual_nodes.update(&json!({}), None, &mut node);
        assert!(node.item("spec.taints", "key", NOT_READY).is_some());
    }
}
