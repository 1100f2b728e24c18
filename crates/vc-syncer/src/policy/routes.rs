//! The routes that an Ingress's copy has in common with its original.

use std::collections::{BTreeMap, BTreeSet};
use std::slice;

use serde_json::{Value, json};

use crate::json::Json;

/// Past this many pairs of routes, only those with the same host and path are compared.
const MOST_PAIRS: usize = 10_000;

#[derive(Clone, Copy, PartialEq)]
struct Route<'a> {
    host: &'a str,
    path: &'a str,
    path_type: &'a str,
    backend: &'a Value,
}

impl<'a> Route<'a> {
    fn all_of(ingress: &'a Value) -> Vec<Self> {
        let of_rule = |rule: &'a Value| {
            rule.items("http.paths").iter().map(|path| Self {
                host: rule.text("host"),
                path: path.text("path"),
                path_type: path.text("pathType"),
                backend: &path["backend"],
            })
        };
        ingress.items("spec.rules").iter().flat_map(of_rule).collect()
    }

    fn has_host_of(&self, other: &Self) -> bool {
        let parent = other.host.split_once('.').map(|(_, parent)| parent);
        self.host == other.host
            || self.host.is_empty()
            || self.host.strip_prefix("*.").is_some_and(|it| Some(it) == parent)
    }

    fn has_path_of(&self, other: &Self) -> bool {
        let below = other.path.strip_prefix(self.path.trim_end_matches('/'));
        match self.path_type {
            "Prefix" => below.is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
            "Exact" => self.path == other.path && other.path_type == "Exact",
            _ => self.path == other.path,
        }
    }

    /// The part of it that `wanted` still serves. Only the same host and path may have changed their
    /// backend, and they keep the old one.
    fn within(self, wanted: &Self) -> Option<Self> {
        let path = match wanted.has_path_of(&self) {
            true => self,
            false => Some(*wanted).filter(|it| self.has_path_of(it))?,
        };
        let is_same = (self.host, self.path) == (wanted.host, wanted.path);
        // It never gets a narrower host, which may be somebody else's.
        let is_served = wanted.has_host_of(&self) && (is_same || self.backend == wanted.backend);
        is_served.then_some(Self { path: path.path, path_type: path.path_type, ..self })
    }
}

/// Takes from the `copy` of an Ingress what `original` no longer serves, and adds nothing. Returns
/// whether any route is left.
pub(crate) fn narrow_ingress(original: &Value, copy: &mut Value) -> bool {
    if !original.has("spec.defaultBackend") {
        copy.clear("spec", &["defaultBackend"]);
    }
    let (current, wanted, mut kept) = (Route::all_of(copy), Route::all_of(original), Vec::new());
    let by_name = BTreeMap::from_iter(wanted.iter().map(|it| ((it.host, it.path), it)));
    let compares_all = current.len().saturating_mul(wanted.len()) <= MOST_PAIRS;
    for route in &current {
        let namesake = by_name.get(&(route.host, route.path)).map(|it| slice::from_ref(*it));
        let candidates = if compares_all { &wanted } else { namesake.unwrap_or_default() };
        let parts = Vec::from_iter(candidates.iter().filter_map(|it| route.within(it)));
        kept.extend(if parts.contains(route) { vec![*route] } else { parts });
    }
    let rule = |routes: &[Route<'_>]| {
        let paths = routes.iter().map(|it| {
            let path = Some(it.path).filter(|path| !path.is_empty());
            json!({"path": path, "pathType": it.path_type, "backend": it.backend})
        });
        let mut rule = json!({"http": {"paths": Value::from_iter(paths)}});
        rule.set("host", Some(routes[0].host).filter(|host| !host.is_empty()));
        rule
    };
    // A rule without paths leads its host to the default backend.
    let hosts = BTreeSet::from_iter(original.items("spec.rules").iter().map(|it| it.text("host")));
    let is_named = |rule: &Value| hosts.contains(rule.text("host"));
    let bare = Vec::from_iter(copy.items("spec.rules").iter().filter(|rule| !rule.has("http")));
    if kept != current || !bare.iter().all(|rule| is_named(rule)) {
        let rules = kept.chunk_by(|one, next| one.host == next.host).map(rule);
        let rules =
            Vec::from_iter(rules.chain(bare.into_iter().filter(|it| is_named(it)).cloned()));
        // With no rule left, the default backend would get every host.
        if rules.is_empty() {
            return false;
        }
        copy.set_items("spec.rules", rules);
    }
    copy.has("spec.defaultBackend") || copy.has("spec.rules")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each route is a host, a path and a backend. A path that ends in `$` is exact.
    fn ingress(routes: &str) -> Value {
        let rule = |route: &str| {
            let [host, path, backend] = Vec::from_iter(route.split(' '))[..] else {
                panic!("{route}")
            };
            let kind = if path.ends_with('$') { "Exact" } else { "Prefix" };
            let path = json!({"path": path.trim_end_matches('$'), "pathType": kind, "backend": {"service": {"name": backend}}});
            json!({"host": host, "http": {"paths": [path]}})
        };
        json!({"spec": {"rules": Value::from_iter(routes.split(", ").map(rule))}})
    }

    #[test]
    fn a_copy_keeps_just_the_requests_that_its_original_still_serves() {
        for (current, wanted, expected) in [
            ("a.test / web, b.test / web", "a.test / web, c.test / web", "a.test / web"),
            ("a.test /api web", "a.test / web", "a.test /api web"),
            ("a.test / web", "a.test /api web", "a.test /api web"),
            ("a.test /api web", "a.test /api$ web", "a.test /api$ web"),
            ("a.test /api web", "a.test /api new", "a.test /api web"),
            ("a.test / web", "*.test / web", "a.test / web"),
            ("*.test / web", "a.test / web", ""),
            ("a.test /admin admin", "a.test / web", ""),
            ("a.test /apis web", "a.test /api web", ""),
            ("a.b.test / web", "*.test / web", ""),
        ] {
            let mut copy = ingress(current);
            let left = narrow_ingress(&ingress(wanted), &mut copy).then_some(copy);
            let expected = Some(expected).filter(|it| !it.is_empty()).map(ingress);
            assert_eq!(left, expected, "{current} to {wanted}");
        }
    }
}
