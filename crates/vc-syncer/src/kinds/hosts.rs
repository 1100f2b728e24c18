//! The first Ingress or route to name a host owns it. One proxy may serve both kinds.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use k8s_openapi::api::networking::v1::Ingress;
use mc_core::ObjectKey;
use serde_json::Value;

use super::custom::route;
use super::ingress::INGRESS;
use crate::conversion::forbidden;
use crate::json::Json;
use crate::plan::downward::RuleContext;
use crate::plan::{Input, Kind, KindSpec, Side};
use crate::policy::hosts;

/// The super cluster's Ingresses, where routes are synced and Ingresses are not.
pub(crate) static OTHER_INGRESSES: KindSpec = KindSpec::looked_up::<Ingress>("other-ingresses");

/// The super cluster's Gateways, where routes are synced.
pub(crate) static GATEWAYS: KindSpec = KindSpec {
    crd: Some("gateways.gateway.networking.k8s.io"),
    super_watch: |watch| watch.optional(),
    ..KindSpec::looked_up::<Ingress>("gateways")
};

/// Refuses the hosts of `original` that its `copy` does not have yet, and somebody else does.
pub(super) fn claim(context: &mut RuleContext<'_>, original: &Value, copy: &Value) -> Result<()> {
    let input = context.input;
    let new = &named(input.kind, original) - &named(input.kind, copy);
    if new.is_empty() || context.policy.allow_shared_ingress_hosts {
        return Ok(());
    }
    for kind in [&INGRESS, &OTHER_INGRESSES].into_iter().chain(route::kinds(input)) {
        for key in input.caches.names(Side::Super, kind, None) {
            if input.caches.tenant_namespace(&key.namespace)?.is_some() {
                continue;
            }
            let Some(other) = input.caches.get(Side::Super, kind, &key)? else { continue };
            let theirs = &named(kind, &other) | &inherited(input, &other)?;
            let is_taken = |host: &&String| theirs.iter().any(|their| hosts::overlap(host, their));
            let what = match new.iter().find(is_taken) {
                Some(host) if host.is_empty() => "a rule without a host".to_owned(),
                Some(host) => format!("the host {host}"),
                None => continue,
            };
            let owner = if kind.crd.is_some() { "a route" } else { "an Ingress" };
            bail!(forbidden(format!(
                "{what} overlaps {owner} of somebody else's in the super cluster; choose another host"
            )));
        }
    }
    context.reserved_hosts = new;
    Ok(())
}

fn named(kind: Kind, object: &Value) -> BTreeSet<String> {
    if route::is_route(kind.name) { hosts::of_route(object) } else { hosts::of(object) }
}

/// The hosts that a route which names none has from its listeners. Under a wildcard such a route only
/// takes what is left over, as a redirect to HTTPS does.
fn inherited(input: &Input<'_>, route: &Value) -> Result<BTreeSet<String>> {
    let mut hosts = BTreeSet::new();
    for parent in route.items(route::PARENTS).iter().filter(|_| !route.has(route::HOSTS)) {
        let namespace = parent["namespace"].as_str().unwrap_or(route.namespace());
        let key = ObjectKey::new(namespace, parent.text("name"));
        let gateway = input.caches.get(Side::Super, &GATEWAYS, &key)?;
        let listeners = gateway.iter().flat_map(|it| it.items("spec.listeners"));
        let own = listeners
            .filter(|it| !parent.has("sectionName") || parent["sectionName"] == it["name"]);
        let exact = own.filter_map(|it| it["hostname"].as_str()).filter(|it| !it.starts_with('*'));
        hosts.extend(exact.map(str::to_owned));
    }
    Ok(hosts)
}
