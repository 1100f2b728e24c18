//! Hosts, their short forms, and how a route matches them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

pub(super) type Hosts<'a> = BTreeSet<&'a str>;

/// Each host, and the short forms that a pod's DNS search path expands to it. Names that end in a
/// number are dropped: they could be addresses, and Istio refuses them.
pub(crate) fn expand<'a>(hosts: impl IntoIterator<Item = &'a String>, domain: &str) -> Hosts<'a> {
    let forms = |host: &'a String| {
        [Some(host.as_str()), without_domain(host, domain), in_cluster(host, domain)]
    };
    let has_top_level = |host: &&str| {
        let last = host.rsplit('.').next().unwrap_or_default();
        last.len() <= 63 && !last.bytes().all(|byte| byte.is_ascii_digit())
    };
    hosts.into_iter().flat_map(forms).flatten().filter(has_top_level).collect()
}

/// One of `hosts` that Istio refuses, unless it is only the short form of another.
pub(super) fn unroutable<'a>(hosts: &'a [String], domain: &str) -> Option<&'a String> {
    let routed = expand(hosts, domain);
    let is_short_form = |short: &str| hosts.iter().any(|it| in_cluster(it, domain) == Some(short));
    hosts.iter().find(|host| !routed.contains(host.as_str()) && !is_short_form(host))
}

/// Whether `pattern`, which may begin with `*`, matches `host`.
pub(crate) fn covers(pattern: &str, host: &str) -> bool {
    pattern.strip_prefix('*').map_or(pattern == host, |end| host.ends_with(end))
}

/// `name.namespace`, if `host` is that of a Service.
pub(crate) fn in_cluster<'a>(host: &'a str, domain: &str) -> Option<&'a str> {
    without_domain(host, domain)?.strip_suffix(".svc")
}

fn without_domain<'a>(host: &'a str, domain: &str) -> Option<&'a str> {
    host.strip_suffix(domain)?.strip_suffix('.')
}

/// The `authority` matches for the hosts that a rule `lists`, whose forms are `own`.
///
/// A prefix covers the short forms and any port in one match. Where it would also capture a
/// host that is `off_limits`, each form is matched by itself instead.
pub(super) fn authorities(
    lists: &Hosts,
    own: &Hosts,
    off_limits: &Hosts,
    domain: &str,
) -> Vec<Value> {
    let mut prefixes = Hosts::new();
    for host in lists {
        let short = in_cluster(host, domain).unwrap_or(host);
        if !prefixes.iter().any(|prefix| short.starts_with(prefix)) {
            prefixes.insert(short);
        }
    }
    let mut matches = Vec::new();
    for prefix in prefixes {
        if let Some(end) = prefix.strip_prefix('*') {
            matches.push(json!({"regex": format!("[^:]+{}(:[0-9]+)?", end.replace('.', r"\."))}));
        } else if off_limits.difference(own).any(|other| other.starts_with(prefix)) {
            for host in own.iter().filter(|host| host.starts_with(prefix)) {
                matches.extend([json!({"exact": host}), json!({"prefix": format!("{host}:")})]);
            }
        } else {
            matches.push(json!({"prefix": prefix}));
        }
    }
    matches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_expanded_to_its_short_forms() {
        let check = |host: &str, expected: &[&str]| {
            assert_eq!(Vec::from_iter(expand(&[host.to_owned()], "cluster.local")), expected);
        };
        check("a.b.svc.cluster.local", &["a.b", "a.b.svc", "a.b.svc.cluster.local"]);
        check(
            "service.1234.svc.cluster.local",
            &["service.1234.svc", "service.1234.svc.cluster.local"],
        );
        check("a.mycluster.local", &["a.mycluster.local"]);
        check("10.0.0.1", &[]);
        check(&format!("a.{}", "b".repeat(64)), &[]);
    }
}
