//! The routes of the Gateway API. Their parents are Gateways of the super cluster, and they claim
//! their hosts as Ingresses do.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::references;
use crate::conversion::forbidden;
use crate::json::Json;
use crate::kinds::{hosts, isolation};
use crate::plan::downward::RuleContext;
use crate::plan::{Input, Kind, KindSpec};
use crate::policy::kept_against_policy;

pub(crate) const PARENTS: &str = "spec.parentRefs";
pub(crate) const HOSTS: &str = "spec.hostnames";

const GROUP: &str = "gateway.networking.k8s.io";

pub(crate) fn is_route(crd: &str) -> bool {
    crd.strip_suffix(GROUP).is_some_and(|plural| plural.ends_with("routes."))
}

pub(crate) fn kinds<'a>(input: &Input<'a>) -> impl Iterator<Item = Kind> + use<'a> {
    input.config.custom_kinds.iter().copied().filter(|kind| is_route(kind.name))
}

pub(super) fn kind(usual: &KindSpec) -> KindSpec {
    // All routes are watched, and listed before any is synced, since one that is no copy owns hosts too.
    KindSpec { super_watch: |watch| watch.optional(), related: isolation::for_backends, ..*usual }
}

/// The names of the Services in its own namespace that `route` leads to.
pub(crate) fn backends(route: &Value) -> Vec<String> {
    let all = route.items("spec.rules").iter().flat_map(|rule| rule.items("backendRefs"));
    let local = all.filter(|it| !it.has("namespace") || it.text("namespace") == route.namespace());
    local.map(|it| it.text("name").to_owned()).collect()
}

/// Refuses the parents, backends and hosts that `original` may not have. What its `copy` has already
/// may stay.
pub(super) fn check(context: &mut RuleContext<'_>, original: &Value, copy: &Value) -> Result<()> {
    let shared = &context.input.config.sharing.gateways;
    for parent in original.items(PARENTS) {
        let name = format!(
            "{}/{}",
            parent["namespace"].as_str().unwrap_or(original.namespace()),
            parent.text("name")
        );
        let is_shared = parent["group"] == GROUP
            && parent["kind"] == "Gateway"
            && parent.has("namespace")
            && shared.contains(&name);
        if !is_shared && copy.items(PARENTS).contains(parent) {
            let why = format!("its parent {name} stays, but is no longer shared with this cluster");
            context.warnings.push(kept_against_policy(why));
            continue;
        }
        ensure!(
            is_shared,
            forbidden(format!(
                "its parent {name} is not among the Gateways that are shared with this cluster, by namespace and name: [{}]",
                shared.join(", ")
            ))
        );
    }
    // Another kind may be a gateway's own dashboard, or a service of another provider.
    references::visit(&mut original["spec"].clone(), &mut |field, value| {
        let backends = match field {
            "backendRefs" => value.items(""),
            "backendRef" => std::slice::from_ref(value),
            _ => &[],
        };
        let is_service =
            |it: &Value| it.text("group").is_empty() && ["", "Service"].contains(&it.text("kind"));
        ensure!(
            backends.iter().all(is_service),
            forbidden("each of its backends must be a Service")
        );
        Ok(())
    })?;
    ensure!(
        !original.items(HOSTS).is_empty() || context.policy.allow_shared_ingress_hosts,
        forbidden("without hostnames it would take all that its listeners have; name some")
    );
    hosts::claim(context, original, copy)
}

/// Takes from `copy` the hosts, parents and matches that `original` no longer has. Returns whether it
/// still serves anything.
pub(super) fn narrow(original: &Value, copy: &mut Value) -> bool {
    let matches = |rule: &Value| rule["matches"].clone();
    let wanted = Vec::from_iter(original.items("spec.rules").iter().map(matches));
    let is_kept = |rule: &Value| wanted.contains(&matches(rule));
    // Rules go only if the others are unchanged, or a request could fall to a backend not meant for it.
    let rest = Vec::from_iter(copy.items("spec.rules").iter().filter(|it| is_kept(it)).cloned());
    if rest.is_empty() || rest == original.items("spec.rules") {
        copy.retain("spec.rules", is_kept);
    }
    for list in [HOSTS, PARENTS] {
        copy.retain(list, |item| original.items(list).contains(item));
    }
    [HOSTS, PARENTS, "spec.rules"].iter().all(|list| copy.has(list))
}
