//! A VirtualService as the API server has it, for taking hosts off one that cannot be rewritten.

use std::collections::BTreeSet;

use mc_core::ObjectKey;
use mc_runtime::cache::Meta;
use mc_runtime::writer::Change;
use serde::Deserialize;
use serde_json::json;

use super::expand;
use crate::api::{Hosts, Visibility};
use crate::config::Gateway;
use crate::names;

#[derive(Deserialize)]
pub(crate) struct LiveRoutes {
    metadata: Meta,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    hosts: Vec<String>,
    http: Vec<Route>,
}

#[derive(Deserialize)]
struct Route {
    #[serde(default, rename = "match")]
    matches: Vec<Match>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Match {
    authority: Authority,
    gateways: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Authority {
    exact: Option<String>,
    prefix: Option<String>,
    regex: Option<String>,
}

impl Authority {
    fn is_for(&self, host: &str) -> bool {
        self.exact.as_deref() == Some(host)
            || self.prefix.as_ref().is_some_and(|prefix| host.starts_with(prefix))
            || self.regex.is_some() && host.starts_with('*')
    }
}

impl LiveRoutes {
    /// The change that takes off the hosts that are gone from the Ingress, or are public here and
    /// private there. While the `external` gateways are unknown, any may be one that serves no name
    /// in the cluster's `domain`.
    pub(crate) fn withdrawal(
        &self,
        (ingress, hosts): (&str, &Hosts),
        external: Option<&[Gateway]>,
        domain: &str,
    ) -> Option<Change> {
        let Self { metadata, spec } = self;
        let [public, private] = [Visibility::Public, Visibility::ClusterLocal]
            .map(|side| expand(hosts.on(side), domain));
        let matches = spec.http.iter().flat_map(|route| &route.matches);
        let local = self.gateways_of(&format!(".svc.{domain}"));
        let is_public = |gateway: &String| match external {
            Some(external) => is_external(gateway, ingress, external),
            None => !local.contains(gateway),
        };
        let is_outside = |it: &&Match| it.gateways.iter().any(is_public);
        let outside = Vec::from_iter(matches.filter(is_outside));
        let kept = Vec::from_iter(spec.hosts.iter().filter(|host| {
            let is_named = private.contains(host.as_str());
            let side = match outside.iter().any(|it| it.authority.is_for(host)) {
                true => Visibility::Public,
                false => Visibility::ClusterLocal,
            };
            public.contains(host.as_str())
                || if is_named {
                    side == Visibility::ClusterLocal
                } else {
                    hosts.may_mean(side, host)
                }
        }));
        match kept.len() {
            all if all == spec.hosts.len() => None,
            0 => Some(Change::Delete(metadata.target())),
            _ => Some(Change::Patch(metadata.target(), json!({"spec": {"hosts": kept}}))),
        }
    }

    /// The gateways that route a host which ends in `suffix`.
    fn gateways_of(&self, suffix: &str) -> BTreeSet<&String> {
        let hosts = Vec::from_iter(self.spec.hosts.iter().filter(|host| host.ends_with(suffix)));
        let matches = self.spec.http.iter().flat_map(|route| &route.matches);
        let matches = matches.filter(|it| hosts.iter().any(|host| it.authority.is_for(host)));
        matches.flat_map(|it| &it.gateways).collect()
    }
}

/// Whether the Gateway that a VirtualService of `ingress` calls `reference` is known to be public.
fn is_external(reference: &str, ingress: &str, external: &[Gateway]) -> bool {
    let (namespace, name) = reference.split_once('/').unwrap_or_default();
    let key = ObjectKey::new(namespace, name);
    names::is_wildcard_gateway(name)
        || external.iter().any(|gateway| {
            gateway.key == key || name == names::own_gateway(ingress, &gateway.service, false)
        })
}
