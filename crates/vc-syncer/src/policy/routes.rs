//! The routes that an Ingress's copy has in common with its original.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::hosts;
use crate::json::Json;

/// Past this many routes, a copy loses only whole hosts.
const MOST_ROUTES: usize = 200;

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

    /// The route of the requests that match no other.
    fn default_of(ingress: &'a Value) -> Option<Self> {
        let backend = Some(ingress.at("spec.defaultBackend")).filter(|it| !it.is_null())?;
        Some(Self { host: "", path: "/", path_type: "Prefix", backend })
    }

    fn covers(&self, other: &Self) -> bool {
        self.has_host_of(other) && self.has_path_of(other)
    }

    /// Whether `fallback` may take the requests of this route, since `wanted` sends them there too.
    fn may_fall_to(&self, fallback: &Self, wanted: &[Self]) -> bool {
        let overlaps = |it: &&Self| fallback.covers(it) && (it.covers(self) || self.covers(it));
        wanted.iter().filter(overlaps).all(|it| it.backend == fallback.backend)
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
    let named = hosts::of(original);
    let is_named = |host: &Value| host.as_str().is_some_and(|host| named.contains(host));
    copy.retain("spec.tls", |tls| !tls.has("hosts") || tls.items("hosts").iter().any(is_named));
    copy.items_mut("spec.tls").iter_mut().for_each(|tls| tls.retain("hosts", is_named));

    let hosts = BTreeSet::from_iter(original.items("spec.rules").iter().map(|it| it.text("host")));
    let current = Route::all_of(copy);
    let kept = match current.len().max(Route::all_of(original).len()) {
        ..=MOST_ROUTES => common_routes(original, copy),
        _ => current.iter().copied().filter(|route| hosts.contains(route.host)).collect(),
    };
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

fn common_routes<'a>(original: &'a Value, copy: &'a Value) -> Vec<Route<'a>> {
    let (current, mut wanted) = (Route::all_of(copy), Route::all_of(original));
    let parts = |route: &Route<'a>| Vec::from_iter(wanted.iter().filter_map(|it| route.within(it)));
    let parts = Vec::from_iter(current.iter().map(parts));
    // Only a route that is kept whole can be broader than another of the copy.
    let whole = current.iter().zip(&parts).filter(|(route, parts)| parts.contains(route));
    let whole = Vec::from_iter(whole.map(|(route, _)| *route).chain(Route::default_of(copy)));
    wanted.extend(Route::default_of(original));
    let mut kept = Vec::new();
    for (route, parts) in current.iter().zip(&parts) {
        // Without it, its requests would reach a backend that neither version gives them to.
        let shields =
            |broader: &Route<'a>| broader.covers(route) && !route.may_fall_to(broader, &wanted);
        let stays = parts.contains(route) || whole.iter().any(shields);
        for part in if stays { std::slice::from_ref(route) } else { parts } {
            if !kept.contains(part) {
                kept.push(*part);
            }
        }
    }
    kept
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
            ("a.test / web, a.test /api web", "a.test /api web", "a.test /api web"),
            ("a.test / web, a.test /admin gate", "a.test / web", "a.test / web"),
        ] {
            let mut copy = ingress(current);
            let left = narrow_ingress(&ingress(wanted), &mut copy).then_some(copy);
            let expected = Some(expected).filter(|it| !it.is_empty()).map(ingress);
            assert_eq!(left, expected, "{current} to {wanted}");
        }
    }

    #[test]
    fn no_request_falls_to_a_backend_that_neither_version_gives_it_to() {
        let current = ingress("a.test / web, a.test /admin gate");
        for wanted in ["a.test / new", "a.test / web, a.test /admin/ new"] {
            let mut copy = current.clone();
            assert!(narrow_ingress(&ingress(wanted), &mut copy));
            assert_eq!(copy, current, "{wanted}");
        }
    }

    #[test]
    fn a_host_that_is_removed_is_no_longer_claimed() {
        let mut copy = ingress("a.test / web, b.test / web");
        copy.set("spec.tls", json!([{"hosts": ["a.test", "b.test"]}, {"hosts": ["b.test"]}]));
        narrow_ingress(&ingress("a.test / web"), &mut copy);
        assert_eq!(copy["spec"]["tls"], json!([{"hosts": ["a.test"]}]));
    }
}
