//! Whether a change lets more clients reach a load balancer or an Ingress, or fewer.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::json::{ANNOTATIONS, Json};

const RANGES: &str = "spec.loadBalancerSourceRanges";

/// Words in the keys whose value lists the clients to admit.
const ALLOWING: [&str; 3] = ["allowlist", "source-range", "whitelist"];

/// Endings of the keys that turn a restriction on, unless their value is one of [`OFF`].
const SWITCHES: [&str; 5] = ["auth-secret", "auth-tls-secret", "auth-type", "auth-url", "internal"];
const OFF: [&str; 6] = ["", "0", "false", "no", "none", "off"];

/// Words in the keys without which a load balancer or an Ingress may be more public than asked.
const RESTRICTING: [&str; 18] = [
    "allowlist",
    "auth",
    "cert",
    "cidr",
    "class",
    "deny",
    "group",
    "internal",
    "load-balancer-type",
    "middleware",
    "pool",
    "private",
    "scheme",
    "snippet",
    "source-range",
    "subnet",
    "waf",
    "whitelist",
];

pub(super) fn may_restrict(key: &str) -> bool {
    RESTRICTING.iter().any(|word| key.contains(word))
}

/// Whether `original` may admit a client that its `copy` does not. That is `Null` for a new one.
pub(super) fn may_widen(kind: &str, original: &Value, copy: &Value) -> bool {
    let is_spec_wider = match kind {
        "Ingress" => {
            ["spec.rules", "spec.defaultBackend"].iter().any(|it| original.at(it) != copy.at(it))
        }
        _ if original.text("spec.type") != "LoadBalancer" => return false,
        _ => {
            copy.text("spec.type") != "LoadBalancer"
                || !ports(original).is_subset(&ports(copy))
                || !has_ranges_within(original, copy)
        }
    };
    let is_relaxed = |(key, old): (&String, &Value)| {
        let new = &original.at(ANNOTATIONS)[key];
        may_restrict(key) && new != old && !narrows(key, new, old)
    };
    is_spec_wider || copy.entries(ANNOTATIONS).any(is_relaxed)
}

/// Whether the annotation `key` is known to admit fewer clients as `new` than as `old`.
pub(crate) fn narrows(key: &str, new: &Value, old: &Value) -> bool {
    let Some(new) = new.as_str().filter(|_| !key.contains("deny")) else { return false };
    if ALLOWING.iter().any(|word| key.contains(word)) {
        return match old.as_str() {
            Some(old) => are_within(new.split(','), old.split(',')),
            // A first list replaces the controller's own, if that has one.
            None => !new.is_empty() && new.split(',').all(|it| !it.trim().ends_with("/0")),
        };
    }
    let is_switch = SWITCHES.iter().any(|ending| key.ends_with(ending));
    let is_off = OFF.iter().any(|word| new.eq_ignore_ascii_case(word));
    new.eq_ignore_ascii_case("internal") || (is_switch && old.is_null() && !is_off)
}

/// Takes from the `copy` of a Service what `original` no longer has, and adds nothing.
pub(crate) fn narrow_service(original: &Value, copy: &mut Value) {
    // A Service cannot lose its last port.
    let wanted = ports(original);
    let is_wanted = |port: &Value| wanted.contains(&port_key(port));
    if copy.items("spec.ports").iter().any(is_wanted) {
        copy.retain("spec.ports", is_wanted);
    }
    let is_kept = |(key, value): (&String, &Value)| original.at("spec.selector")[key] == *value;
    if copy.has("spec.selector") && copy.entries("spec.selector").all(is_kept) {
        copy.copy_from(original, "spec.selector");
    }
    let lower = match (copy.text("spec.type"), original.text("spec.type")) {
        ("LoadBalancer", "LoadBalancer") if has_ranges_within(original, copy) => {
            return copy.copy_from(original, RANGES);
        }
        ("LoadBalancer", "NodePort") => "NodePort",
        ("LoadBalancer" | "NodePort", "ClusterIP" | "ExternalName") => "ClusterIP",
        _ => return,
    };
    // The API server clears the other fields that the new type lacks.
    copy.set("spec.type", lower);
    copy.set(RANGES, Value::Null);
}

fn ports(service: &Value) -> BTreeSet<(Option<u64>, &str)> {
    service.items("spec.ports").iter().map(port_key).collect()
}

fn port_key(port: &Value) -> (Option<u64>, &str) {
    (port["port"].as_u64(), port.text("protocol"))
}

fn has_ranges_within(original: &Value, copy: &Value) -> bool {
    let [new, old] = [original, copy].map(|it| it.items(RANGES).iter().filter_map(Value::as_str));
    are_within(new, old)
}

/// Whether the CIDRs `new` admit only clients that `old` do. An empty list admits all.
fn are_within<'a>(new: impl Iterator<Item = &'a str>, old: impl Iterator<Item = &'a str>) -> bool {
    let parse = |text: &str| {
        let text = text.trim();
        text.parse::<IpNet>().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
    };
    let (new, old) = (Vec::from_iter(new.map(parse)), Vec::from_iter(old.map(parse)));
    // These are sorted, and do not overlap.
    let merged = IpNet::aggregate(&old.iter().flatten().copied().collect());
    let is_covered = |new: &IpNet| {
        let before = &merged[..merged.partition_point(|old| old.network() <= new.network())];
        before.last().is_some_and(|old| old.contains(new))
    };
    old.is_empty() || (!new.is_empty() && new.iter().all(|it| it.as_ref().is_some_and(is_covered)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_is_known_to_admit_fewer_clients_narrows() {
        let (allow, internal) = ("nginx/whitelist-source-range", "aws-load-balancer-internal");
        for (key, old, new, expected) in [
            (allow, None, Some("10.0.0.0/8"), true),
            (allow, Some("10.0.0.0/8"), Some("10.1.0.0/16, 10.2.0.1"), true),
            (allow, Some("fd00::/8,192.0.2.1,10.0.0.0/8"), Some("192.0.2.1,fd00::1"), true),
            (allow, Some("0.0.0.0/0,::/0"), Some("10.0.0.0/8"), true),
            (allow, Some("10.0.0.0/8"), Some("0.0.0.0/0"), false),
            (allow, Some("10.0.0.0/8"), Some(""), false),
            (allow, Some("10.0.0.0/8"), None, false),
            ("nginx/denylist-source-range", Some("10.0.0.0/8"), Some("10.0.0.1"), false),
            (allow, None, Some("10.0.0.0/8, 0.0.0.0/0"), false),
            (allow, None, Some(""), false),
            ("nginx/auth-url", None, Some("https://a.test"), true),
            ("nginx/auth-tls-verify-client", None, Some("optional"), false),
            ("nginx/enable-global-auth", None, Some("False"), false),
            ("alb/auth-type", None, Some("none"), false),
            (internal, None, Some("true"), true),
            (internal, None, Some("false"), false),
            ("aws-load-balancer-scheme", Some("internet-facing"), Some("internal"), true),
            ("aws-load-balancer-scheme", None, Some("internet-facing"), false),
            ("nginx/auth-url", Some("https://a.test"), Some("https://b.test"), false),
        ] {
            assert_eq!(narrows(key, &json!(new), &json!(old)), expected, "{key} {old:?} {new:?}");
        }
    }

    #[test]
    fn a_service_loses_what_its_original_lacks_and_gains_nothing() {
        let edit = |change: &Value| {
            let mut service = json!({"spec": {
                "type": "LoadBalancer", "ports": [{"port": 1}, {"port": 2}], "selector": {"a": "b"},
                "loadBalancerSourceRanges": ["10.0.0.0/8"],
            }});
            json_patch::merge(&mut service["spec"], change);
            service
        };
        let same = |change: Value| (change.clone(), change, false);
        let (none, internal) =
            (json!({}), json!({"type": "ClusterIP", "loadBalancerSourceRanges": null}));
        for (change, expected, widens) in [
            same(json!({"loadBalancerSourceRanges": ["10.1.0.0/16"]})),
            same(json!({"selector": {"c": "d"}})),
            (json!({"selector": {"a": "c"}}), none.clone(), false),
            (json!({"loadBalancerSourceRanges": null}), none.clone(), true),
            (json!({"ports": [{"port": 3}]}), none, true),
            (
                json!({"ports": [{"port": 1}], "loadBalancerSourceRanges": ["0.0.0.0/0"]}),
                json!({"ports": [{"port": 1}]}),
                true,
            ),
            (json!({"type": "ExternalName", "ports": null, "selector": null}), internal, false),
        ] {
            let (original, mut copy) = (edit(&change), edit(&json!({})));
            assert_eq!(may_widen("Service", &original, &copy), widens, "{change}");
            narrow_service(&original, &mut copy);
            assert_eq!(copy, edit(&expected), "{change}");
        }
    }
}
