//! Wildcard certificates with the same names. Of the servers that have one host on one port, Istio
//! keeps only the oldest. So a later Gateway lists its Ingresses' hosts in place of the names that
//! are taken, and routes use both Gateways: a browser may send a request over either connection.

use std::collections::BTreeSet;

use mc_core::ObjectKey;

use super::{References, covers};
use crate::referents::Service;

pub(super) struct Share {
    /// The hosts of our Gateway.
    pub hosts: Vec<String>,
    /// The other Gateways that may get the Ingress's requests.
    pub overlapping: Vec<ObjectKey>,
    /// The one that gets them, if ours has none of the Ingress's hosts.
    pub served_by: Option<ObjectKey>,
}

/// What the Gateway `key` of `secret` may serve, for an Ingress with these TLS `hosts`.
pub(super) fn share(
    key: &ObjectKey,
    secret: &ObjectKey,
    dns_names: &[String],
    hosts: &[&String],
    service: &Service,
    references: &References,
) -> Share {
    let ours = references.wildcard_gateways.get(key);
    let selector = Vec::from_iter(service.selector.clone());
    let others = Vec::from_iter(references.wildcard_gateways.values().filter(|other| {
        let is_relevant = |host| dns_names.contains(host) || hosts.contains(&host);
        other.target.key != *key && other.selector == selector && other.hosts().any(is_relevant)
    }));
    let is_taken = |host: &String| {
        let ours = ours.filter(|ours| ours.hosts().any(|it| it == host));
        let mut holders = others.iter().filter(|other| other.hosts().any(|it| it == host));
        holders.any(|other| {
            ours.is_none_or(|ours| (other.created, &other.target.key) < (ours.created, key))
        })
    };
    let mut kept = Vec::from_iter(dns_names.iter().filter(|name| !is_taken(name)).cloned());
    if kept.len() < dns_names.len() {
        // Each Ingress adds its own hosts, once its routes use this Gateway.
        let is_used =
            |host: &&String| references.tls_hosts.contains(&(secret.clone(), (*host).clone()));
        let listed = ours.iter().flat_map(|ours| ours.hosts()).filter(is_used);
        let wanted = BTreeSet::from_iter(listed.chain(hosts.iter().copied()));
        let is_missing =
            |host: &&String| !is_taken(host) && !kept.iter().any(|it| covers(it, host));
        kept.extend(Vec::from_iter(wanted.into_iter().filter(is_missing).cloned()));
    }
    if kept.is_empty() {
        // Istio ignores it now, and takes it the moment that the other goes.
        kept = dns_names.to_vec();
    }
    let has_a_host = |pattern: &String| hosts.iter().any(|host| covers(pattern, host));
    let served_by = others.iter().find(|other| other.hosts().any(has_a_host));
    Share {
        served_by: served_by
            .filter(|_| !kept.iter().any(has_a_host))
            .map(|it| it.target.key.clone()),
        overlapping: others.iter().map(|other| other.target.key.clone()).collect(),
        hosts: kept,
    }
}
