//! The hosts of an Ingress or a route.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::json::Json;

/// The hosts that `ingress` serves or has a certificate for. The empty one stands for all
/// requests that no other Ingress takes.
pub(crate) fn of(ingress: &Value) -> BTreeSet<String> {
    let ruled = ingress.items("spec.rules").iter().map(|rule| rule.text("host"));
    let certified = ingress
        .items("spec.tls")
        .iter()
        .flat_map(|tls| tls.items("hosts"))
        .filter_map(Value::as_str);
    let is_a_catch_all = ingress.has("spec.defaultBackend") && !ingress.has("spec.rules");
    ruled.chain(certified).chain(is_a_catch_all.then_some("")).map(str::to_owned).collect()
}

/// The hosts that a route of the Gateway API names. Its rules have none.
pub(crate) fn of_route(route: &Value) -> BTreeSet<String> {
    route.items("spec.hostnames").iter().filter_map(Value::as_str).map(str::to_owned).collect()
}

/// Whether one request could match both. An exact host would take it from a wildcard.
pub(crate) fn overlap(one: &str, other: &str) -> bool {
    let covers = |wildcard: &str, host: &str| {
        wildcard.strip_prefix('*').is_some_and(|suffix| host.ends_with(suffix))
    };
    one == other || covers(one, other) || covers(other, one)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_overlaps_the_hosts_under_it() {
        assert!(
            overlap("a.shop.test", "*.shop.test")
                && overlap("*.test", "*.shop.test")
                && overlap("", "")
        );
        assert!(
            !overlap("shop.test", "*.shop.test")
                && !overlap("myshop.test", "*.shop.test")
                && !overlap("", "a.test")
        );
    }
}
