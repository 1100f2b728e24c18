//! Whether a change lets more clients reach a load balancer or an Ingress, or fewer.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::json::{ANNOTATIONS, Json};

const RANGES: &str = "spec.loadBalancerSourceRanges";

/// What a load balancer goes by where it has no [`RANGES`].
const RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

/// An empty list would admit all.
const NOBODY: &str = "0.0.0.0/32";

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
                || !are_within(&source_ranges(original), &source_ranges(copy))
        }
    };
    let is_relaxed = |(key, old): (&String, &Value)| {
        let new = &original.at(ANNOTATIONS)[key];
        may_restrict(key) && new != old && narrowed(key, new, copy).is_none_or(|it| it != *new)
    };
    is_spec_wider || copy.entries(ANNOTATIONS).any(is_relaxed)
}

/// As much of the `new` value of the annotation `key` as is known to admit no client that `copy`
/// does not.
pub(crate) fn narrowed(key: &str, new: &Value, copy: &Value) -> Option<String> {
    let new = new.as_str().filter(|_| may_restrict(key))?;
    if is_allow_list(key) {
        // A controller may know one list by several names.
        let lists = copy.entries(ANNOTATIONS).filter(|(key, _)| is_allow_list(key));
        let lists = Vec::from_iter(lists.map(|(_, list)| split(list.as_str().unwrap_or_default())));
        // A first list replaces the controller's own, if that has one.
        let admits_all = new.is_empty() || split(new).iter().any(|it| it.ends_with("/0"));
        if lists.iter().all(|old| are_within(&split(new), old)) {
            return (!admits_all).then(|| new.to_owned());
        }
        let first = Vec::from_iter(split(new).into_iter().map(str::to_owned));
        return Some(lists.iter().fold(first, |new, old| common(&new, old)).join(","));
    }
    let is_switch = SWITCHES.iter().any(|ending| key.ends_with(ending));
    let is_on = !OFF.iter().any(|word| new.eq_ignore_ascii_case(word));
    let is_first = copy.at(ANNOTATIONS)[key].is_null();
    (new.eq_ignore_ascii_case("internal") || (is_switch && is_first && is_on))
        .then(|| new.to_owned())
}

fn is_allow_list(key: &str) -> bool {
    ALLOWING.iter().any(|word| key.contains(word)) && !key.contains("deny")
}

/// Takes from the `copy` of a Service the ports, addresses and clients that `original` no longer has.
pub(crate) fn narrow_service(original: &Value, copy: &mut Value) -> bool {
    // A Service cannot lose its last port.
    let wanted = ports(original);
    let is_wanted = |port: &Value| wanted.contains(&port_key(port));
    if copy.items("spec.ports").iter().any(is_wanted) {
        copy.retain("spec.ports", is_wanted);
    }
    copy.retain("spec.externalIPs", |ip| original.items("spec.externalIPs").contains(ip));
    let lower = match (copy.text("spec.type"), original.text("spec.type")) {
        ("LoadBalancer", "LoadBalancer") => {
            let (new, old) = (source_ranges(original), source_ranges(copy));
            if !are_within(&old, &new) {
                let common = common(&new, &old);
                copy.set(RANGES, common);
            }
            return true;
        }
        ("LoadBalancer", "NodePort") => "NodePort",
        ("LoadBalancer" | "NodePort", "ClusterIP" | "ExternalName") => "ClusterIP",
        _ => return true,
    };
    // The API server clears the other fields that the new type lacks.
    copy.set("spec.type", lower);
    copy.set(RANGES, Value::Null);
    copy.put(ANNOTATIONS, RANGES_ANNOTATION, Value::Null);
    true
}

/// Gives the `copy` of a Service the selector of `original`, if that selects no more pods.
pub(crate) fn narrow_selector(original: &Value, copy: &mut Value) -> bool {
    let is_kept = |(key, value): (&String, &Value)| original.at("spec.selector")[key] == *value;
    if copy.has("spec.selector") && copy.entries("spec.selector").all(is_kept) {
        copy.copy_from(original, "spec.selector");
    }
    true
}

fn ports(service: &Value) -> BTreeSet<(Option<u64>, &str)> {
    service.items("spec.ports").iter().map(port_key).collect()
}

fn port_key(port: &Value) -> (Option<u64>, &str) {
    (port["port"].as_u64(), port.text("protocol"))
}

fn source_ranges(service: &Value) -> Vec<&str> {
    match service.items(RANGES) {
        [] => split(service.annotation(RANGES_ANNOTATION)),
        ranges => ranges.iter().filter_map(Value::as_str).collect(),
    }
}

fn split(list: &str) -> Vec<&str> {
    list.split(',').map(str::trim).filter(|range| !range.is_empty()).collect()
}

fn parse(range: &impl AsRef<str>) -> Option<IpNet> {
    let text = range.as_ref().trim();
    text.parse::<IpNet>().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

/// Tells whether a range lies within one of `ranges`.
fn covered_by(ranges: &[impl AsRef<str>]) -> impl Fn(&IpNet) -> bool {
    // These are sorted, and do not overlap.
    let merged = IpNet::aggregate(&ranges.iter().filter_map(parse).collect());
    move |range| {
        let before = &merged[..merged.partition_point(|it| it.network() <= range.network())];
        before.last().is_some_and(|it| it.contains(range))
    }
}

/// Whether the CIDRs `new` admit only clients that `old` do. An empty list admits all.
fn are_within(new: &[&str], old: &[&str]) -> bool {
    let is_covered = covered_by(old);
    old.is_empty()
        || (!new.is_empty() && new.iter().all(|it| parse(it).is_some_and(|it| is_covered(&it))))
}

/// The CIDRs of the clients that both lists admit.
fn common(new: &[impl AsRef<str>], old: &[&str]) -> Vec<String> {
    let (is_new, is_old) = (covered_by(new), covered_by(old));
    let within_old = new.iter().filter_map(parse).filter(|it| old.is_empty() || is_old(it));
    let within_new = old.iter().filter_map(parse).filter(|it| new.is_empty() || is_new(it));
    match &IpNet::aggregate(&within_old.chain(within_new).collect())[..] {
        [] => vec![NOBODY.to_owned()],
        ranges => ranges.iter().map(IpNet::to_string).collect(),
    }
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
            let copy =
                json!({"metadata": {"annotations": Value::from_iter(old.map(|it| (key, it)))}});
            let is_whole = new.is_some() && narrowed(key, &json!(new), &copy).as_deref() == new;
            assert_eq!(is_whole, expected, "{key} {old:?} {new:?}");
        }
    }

    #[test]
    fn an_allow_list_keeps_only_what_both_versions_admit_under_any_name() {
        let old = json!({"nginx/whitelist-source-range": "10.0.0.0/8,192.0.2.0/24"});
        let copy = json!({"metadata": {"annotations": old}});
        for key in ["nginx/whitelist-source-range", "nginx/allowlist-source-range"] {
            for (new, expected) in [
                ("10.0.0.0/8,198.51.100.0/24", "10.0.0.0/8"),
                ("192.0.0.0/8", "192.0.2.0/24"),
                ("198.51.100.0/24", NOBODY),
            ] {
                assert_eq!(narrowed(key, &json!(new), &copy).unwrap(), expected, "{key} {new}");
            }
        }
    }

    #[test]
    fn a_load_balancers_annotation_counts_as_its_source_ranges() {
        let metadata = json!({"annotations": {RANGES_ANNOTATION: "10.0.0.0/8"}});
        let limited = json!({"metadata": metadata, "spec": {"type": "LoadBalancer"}});
        let mut open = limited.clone();
        open.set(RANGES, ["0.0.0.0/0"]);
        assert!(may_widen("Service", &open, &limited));
        let mut copy = limited.clone();
        narrow_service(&open, &mut copy);
        assert_eq!(copy, limited);
        narrow_service(&json!({"spec": {"type": "ClusterIP"}}), &mut copy);
        assert_eq!(copy, json!({"metadata": {"annotations": {}}, "spec": {"type": "ClusterIP"}}));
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
                json!({"loadBalancerSourceRanges": ["10.1.0.0/16", "192.0.2.0/24"]}),
                json!({"loadBalancerSourceRanges": ["10.1.0.0/16"]}),
                true,
            ),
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
            narrow_selector(&original, &mut copy);
            assert_eq!(copy, edit(&expected), "{change}");
        }
    }
}
