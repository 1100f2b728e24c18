//! NetworkPolicies. A selector of namespaces must not reach beyond the tenant.

use serde_json::{Value, json};

use super::selector::{matches, without_label};
use super::{Conversion, keys};
use crate::json::Json;

/// The spec of the copy of `original`. `namespaces` are the tenant's.
pub fn spec(conversion: &Conversion, original: &Value, namespaces: &[Value]) -> Value {
    let mut spec = original["spec"].clone();
    for (rules, peers) in [("ingress", "from"), ("egress", "to")] {
        let peers = spec.items_mut(rules).iter_mut().flat_map(|rule| rule.items_mut(peers));
        peers.filter(|peer| peer.has("namespaceSelector")).for_each(|peer| {
            confine(conversion, namespaces, peer);
        });
    }
    spec
}

/// Whether `policy` limits what `pod` accepts.
pub fn limits_ingress(policy: &Value, pod: &Value) -> bool {
    policy.items("spec.policyTypes").contains(&"Ingress".into())
        && matches(policy.at("spec.podSelector"), pod)
}

/// Whether an ingress rule admits every address.
pub fn admits_anybody(rule: &Value) -> bool {
    rule.items("from").is_empty() || rule.items("from").iter().any(is_everywhere)
}

/// Whether a peer is a whole address family.
pub fn is_everywhere(peer: &Value) -> bool {
    peer.text("ipBlock.cidr").ends_with("/0") && !peer.has("ipBlock.except")
}

/// Whether one pod could have the labels that both `policy` and `service` select.
pub fn may_select_pods_of(policy: &Value, service: &Value) -> bool {
    let theirs = service.at("spec.selector");
    let mut ours = policy.entries("spec.podSelector.matchLabels");
    ours.all(|(key, value)| theirs[key].is_null() || theirs[key] == *value)
}

/// The ports of `rule` that `published` may have too. A name and a number may be the same port.
pub fn common_ports(rule: &Value, published: &Value) -> Vec<Value> {
    let mut common = Vec::new();
    for theirs in published.items("ports") {
        if rule.items("ports").is_empty() {
            common.push(theirs.clone());
        }
        for ours in rule.items("ports").iter().filter(|it| it["protocol"] == theirs["protocol"]) {
            let (first, port) = (&ours["port"], &theirs["port"]);
            let last = ours["endPort"].as_u64();
            let is_within =
                first.as_u64() <= port.as_u64() && port.is_u64() && port.as_u64() <= last;
            if first.is_null() || first == port || is_within {
                common.push(theirs.clone());
            } else if first.is_string() != port.is_string() {
                common.push(ours.clone());
            }
        }
    }
    common
}

/// Super Namespaces lack the tenant's labels, so the chosen ones are named.
fn confine(conversion: &Conversion, namespaces: &[Value], peer: &mut Value) {
    let mut selector = json!({"matchLabels": {keys::CLUSTER: conversion.tenant.key}});
    if peer.entries("namespaceSelector").next().is_some() {
        let chosen = namespaces.iter().filter(|it| matches(&peer["namespaceSelector"], it));
        let names = Vec::from_iter(chosen.map(|it| conversion.super_namespace(it.name())));
        if names.is_empty() {
            // This matches nothing. Dropping the peer could leave a rule that allows everything.
            selector = without_label(&selector, keys::CLUSTER);
        } else {
            let named =
                json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": names});
            selector.set_items("matchExpressions", [named]);
        }
    }
    peer.set("namespaceSelector", selector);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::conversion;

    #[test]
    fn a_peer_reaches_only_the_chosen_namespaces_of_its_tenant() {
        let labelled =
            |name: &str, labels: Value| json!({"metadata": {"name": name, "labels": labels}});
        let own = [labelled("web", json!({"tier": "front"})), labelled("db", json!({}))];
        let all = [("team", "team-web"), ("team", "team-db"), ("other", "other-web")].map(|(key, name)| {
            labelled(name, json!({keys::CLUSTER: key, "kubernetes.io/metadata.name": name, "tier": "front"}))
        });
        for (selector, expected) in [
            (json!({}), vec!["team-web", "team-db"]),
            (json!({"matchLabels": {"tier": "front"}}), vec!["team-web"]),
            (json!({"matchLabels": {keys::CLUSTER: "other"}}), vec![]),
        ] {
            let peers = json!([{"namespaceSelector": selector}]);
            let original =
                json!({"spec": {"ingress": [{"from": peers}], "egress": [{"to": peers}]}});
            let spec = spec(&conversion(), &original, &own);
            for peer in [&spec["ingress"][0]["from"][0], &spec["egress"][0]["to"][0]] {
                let reached = all.iter().filter(|it| matches(&peer["namespaceSelector"], it));
                assert_eq!(Vec::from_iter(reached.map(Json::name)), expected, "{selector}");
            }
        }
    }
}
