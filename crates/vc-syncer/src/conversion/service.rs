//! Services. Each cluster allocates its own IPs and node ports.

use std::net::IpAddr;

use serde_json::Value;

use super::{Conversion, Gate, keys};
use crate::json::{ANNOTATIONS, Json};

/// The IP of a Service, unless it is headless or has none.
pub fn cluster_ip(service: &Value) -> Option<&str> {
    Some(service.text("spec.clusterIP")).filter(|ip| !["", "None"].contains(ip))
}

/// A Service's IPs, one for each of its families.
pub fn ips_of(service: &Value) -> impl Iterator<Item = IpAddr> {
    service.items("spec.clusterIPs").iter().filter_map(|ip| ip.as_str()?.parse().ok())
}

/// The one of `ports` that has the number and the protocol of `port`.
pub fn same_port<'a>(ports: &'a [Value], port: &Value) -> Option<&'a Value> {
    ports.iter().find(|it| it["port"] == port["port"] && it["protocol"] == port["protocol"])
}

/// Clears from a new `copy` what the tenant's cluster has allocated.
pub fn prepare(copy: &mut Value) {
    if let Some(ip) = cluster_ip(copy).map(str::to_owned) {
        copy.put(ANNOTATIONS, keys::TENANT_IP, ip);
        copy.clear("spec", &["clusterIP", "clusterIPs"]);
    }
    // A family that the super cluster lacks is refused even where it is only preferred.
    copy.clear("spec", &["ipFamilies", "healthCheckNodePort"]);
    copy.items_mut("spec.ports").iter_mut().for_each(|port| port.clear("", &["nodePort"]));
}

/// Gives `copy` the spec of `original`, and keeps what the super cluster has allocated for as
/// long as the Service's type has a use for it.
pub fn update(original: &Value, copy: &mut Value) {
    let current = copy.clone();
    copy.copy_from(original, "spec");
    prepare(copy);
    let kind = original.text("spec.type");
    if kind != "ExternalName" && current.has("spec.clusterIP") {
        for field in ["spec.clusterIP", "spec.clusterIPs", "spec.ipFamilies", "spec.ipFamilyPolicy"]
        {
            copy.copy_from(&current, field);
        }
    }
    // The API server drops this field from such a Service in replies, but not in watch events.
    if kind == "ExternalName" {
        copy.copy_from(&current, "spec.internalTrafficPolicy");
    }
    // A webhook of the super cluster may have chosen the class, which cannot change.
    if kind == "LoadBalancer" && !original.has("spec.loadBalancerClass") {
        copy.copy_from(&current, "spec.loadBalancerClass");
    }
    if original.has("spec.healthCheckNodePort") {
        copy.copy_from(&current, "spec.healthCheckNodePort");
    }
    if matches!(kind, "NodePort" | "LoadBalancer") {
        for port in copy.items_mut("spec.ports") {
            if let Some(old) = same_port(current.items("spec.ports"), port) {
                port.copy_from(old, "nodePort");
            }
        }
    }
    let ip = cluster_ip(copy).map(str::to_owned);
    copy.put(ANNOTATIONS, keys::SUPER_IP, ip);
}

/// Gives `original` the status and the IP of its `copy`.
pub fn back_populate(conversion: &Conversion, copy: &Value, original: &mut Value) {
    // The API server rejects a load balancer status on any other type of Service.
    if original.at("spec.type") == copy.at("spec.type") {
        original.copy_from(copy, "status");
    }
    if let Some(ip) = cluster_ip(copy) {
        original.put(ANNOTATIONS, keys::SUPER_IP, ip);
        if conversion.has(Gate::VServiceExternalIP) && !original.has("spec.externalIPs") {
            original.set("spec.externalIPs", [ip]);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn updated(original: &Value, copy: &Value) -> Value {
        let mut copy = json!({"spec": copy});
        update(&json!({"spec": original}), &mut copy);
        copy["spec"].take()
    }

    #[test]
    fn a_headless_service_stays_headless() {
        let mut copy = json!({"spec": {"clusterIP": "None", "clusterIPs": ["None"], "ipFamilies": ["IPv6"], "ipFamilyPolicy": "PreferDualStack"}});
        prepare(&mut copy);
        assert_eq!(
            copy,
            json!({"spec": {"clusterIP": "None", "clusterIPs": ["None"], "ipFamilyPolicy": "PreferDualStack"}})
        );
    }

    #[test]
    fn node_ports_follow_their_port_and_not_its_position() {
        let port = |port: u16, node: Option<u16>| {
            let mut port = json!({"port": port, "protocol": "TCP"});
            port.set("nodePort", node);
            port
        };
        let original = json!({"type": "NodePort", "clusterIP": "10.0.0.1", "ports": [port(1, Some(30001)), port(80, Some(30002))]});
        let copy =
            json!({"type": "NodePort", "clusterIP": "10.9.0.1", "ports": [port(80, Some(32000))]});
        assert_eq!(
            updated(&original, &copy),
            json!({"type": "NodePort", "clusterIP": "10.9.0.1", "ports": [port(1, None), port(80, Some(32000))]})
        );
    }

    #[test]
    fn an_external_name_is_not_patched_for_a_field_that_the_server_drops() {
        let replied = json!({"type": "ExternalName", "externalName": "a.test"});
        let mut watched = replied.clone();
        watched["internalTrafficPolicy"] = "Cluster".into();
        assert_eq!(updated(&watched, &replied), replied);
        assert_eq!(updated(&replied, &watched), watched);
    }

    #[test]
    fn a_class_that_the_super_cluster_has_chosen_stays() {
        let chosen = json!({"type": "LoadBalancer", "loadBalancerClass": "service.k8s.aws/nlb"});
        assert_eq!(updated(&json!({"type": "LoadBalancer"}), &chosen), chosen);
        assert_eq!(updated(&json!({"type": "NodePort"}), &chosen), json!({"type": "NodePort"}));
    }

    #[test]
    fn another_type_gives_up_what_it_cannot_have() {
        let copy = json!({"type": "LoadBalancer", "clusterIP": "10.9.0.1", "healthCheckNodePort": 1, "ports": [{"port": 80, "nodePort": 2}]});
        let alias =
            json!({"type": "ExternalName", "externalName": "a.test", "ports": [{"port": 80}]});
        assert_eq!(updated(&alias, &copy), alias);
    }
}
