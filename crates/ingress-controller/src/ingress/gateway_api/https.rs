//! An Ingress's grants and listeners.

use std::sync::Arc;

use mc_core::ObjectKey;
use mc_runtime::cache::{CacheError, Cached};
use mc_runtime::writer::Change;
use serde_json::Value;

use super::Output;
use crate::api::Visibility;
use crate::children::{Child, RoutesPlan};
use crate::gateway_api::listeners::{self, Listener, Refusal, TlsHost, Wanted};
use crate::gateway_api::{CachedChild, Gateway, LiveRoute, Translation};
use crate::ingress::serve::Reconciliation;
use crate::ingress::status::Outcome;
use crate::ingress::{Controller, children_of};

/// Whether an Ingress's TLS hosts have their listeners.
pub(super) enum Https {
    Served {
        /// Those that the Ingress's ListenerSets have.
        in_set: Vec<TlsHost>,
        release: Option<Release>,
    },
    Waiting(Outcome),
}

/// Lets go of listeners and grants that the Ingress no longer needs.
pub(super) struct Release {
    wanted: Wanted,
    sets: Vec<Child>,
    unused_grants: Vec<Change>,
}

impl Reconciliation<'_> {
    /// A grant is written before the listener that needs it, and deleted after.
    pub(super) async fn converge_https(
        &mut self,
        translation: &Translation<'_>,
        hosts: &[TlsHost],
        external: &mut Gateway,
        was_reconciled: bool,
    ) -> anyhow::Result<Https> {
        let Controller {
            gateway_api: Output { grants, listener_sets, .. },
            listeners: shared,
            writer,
            ..
        } = self.controller;
        let (owner, namespace) = (children_of(&self.key), self.key.namespace.clone());
        let sets = listener_sets.cache.list(&owner)?;
        let refusal = shared.refusal(&self.key);
        let may_use_set =
            external.allows_listener_sets && listener_sets.cache.availability().is_available();
        let uses_set = may_use_set && (!sets.is_empty() || refusal == Some(Refusal::Full));
        let (mut in_set, on_gateway): (Vec<_>, Vec<_>) =
            hosts.iter().cloned().partition(|host| uses_set && !external.serves(host, &namespace));

        // A host keeps its place in a ListenerSet until the routes that do without it are served.
        let (final_sets, needed) = (translation.listener_sets(&in_set, external), in_set.len());
        let mut held = Vec::new();
        if uses_set {
            let is_held =
                |host: &&TlsHost| sets.iter().any(|it| it.value.as_ref().has_host(&host.host));
            in_set.extend(on_gateway.iter().filter(is_held).cloned());
            held = [in_set.clone(), self.dropped_hosts(&sets, hosts).await?].concat();
        }
        let mut grants_plan =
            RoutesPlan::new(&grants.cache.list(&owner)?, translation.grants(hosts, &held));
        let sets_plan = RoutesPlan::new(&sets, translation.listener_sets(&held, external));
        let is_served = on_gateway.iter().all(|host| external.serves(host, &namespace));
        self.prepare(
            !is_served || !sets_plan.writes.is_empty(),
            was_reconciled && (grants_plan.creates_any() || sets_plan.creates_any()),
        )
        .await?;
        let unused_grants = std::mem::take(&mut grants_plan.deletes);
        grants.apply(grants_plan).await?;
        listener_sets.apply(sets_plan).await?;

        let wanted = Wanted {
            uid: if on_gateway.is_empty() { String::new() } else { self.stored.target.uid.clone() },
            hosts: on_gateway,
        };
        if !is_served {
            let mut next = external.clone();
            translation.add_listeners(&mut next, wanted.clone());
            if writer.is_dry_run() {
                *external = next;
            } else {
                self.attach_ahead(&wanted.hosts, external, &next).await?;
            }
        }
        let leaving = self.leaving_hosts(hosts)?;
        let may_route = is_served || writer.is_dry_run();
        let release = Release { wanted, sets: final_sets, unused_grants };
        if may_route && leaving.is_empty() && held.len() == needed {
            self.release(release).await?;
            return Ok(Https::Served { in_set, release: None });
        }
        let mut meanwhile = release.wanted.clone();
        if !leaving.is_empty() {
            meanwhile.uid.clone_from(&self.stored.target.uid);
            meanwhile.hosts.extend(leaving);
        }
        shared.set(&self.key, Some(meanwhile));
        if may_route {
            return Ok(Https::Served { in_set, release: Some(release) });
        }
        Ok(Https::Waiting(self.without_listener(&translation.config.of(Visibility::Public).key)))
    }

    /// The hosts that have lost TLS. They may be redirected until their new routes are served.
    fn leaving_hosts(&self, hosts: &[TlsHost]) -> Result<Vec<TlsHost>, CacheError> {
        let routes = self.controller.gateway_api.routes.cache.list(&children_of(&self.key))?;
        let mut leaving = self.controller.listeners.hosts(&self.key);
        leaving.retain(|TlsHost { host, .. }| {
            hosts.iter().all(|it| it.host != *host)
                && routes
                    .iter()
                    .any(|it| it.side == Visibility::Public && it.value.as_ref().has_host(host))
        });
        Ok(leaving)
    }

    /// Why `gateway` lacks a listener that the Ingress needs.
    fn without_listener(&self, gateway: &ObjectKey) -> Outcome {
        let shared = &self.controller.listeners;
        let refused =
            |reason: &str, message| Outcome::Refused { reason: reason.to_owned(), message };
        match shared.refusal(&self.key) {
            Some(Refusal::Taken { host, listener }) => refused(
                "ListenerConflict",
                format!(
                    "the listener {listener} of the Gateway {gateway} has {host}, with another certificate or not for this namespace; use the same Secret and allow the namespace, or remove that listener"
                ),
            ),
            Some(Refusal::Full) => refused(
                "TooManyListeners",
                format!(
                    "the Gateway {gateway} has all {} listeners that it may have; use a wildcard certificate, or allow ListenerSets in its spec.allowedListeners",
                    listeners::MOST
                ),
            ),
            None => Outcome::Probing(shared.rejection()),
        }
    }

    pub(super) async fn release(&self, release: Release) -> anyhow::Result<()> {
        let Output { grants, listener_sets, .. } = &self.controller.gateway_api;
        self.controller.listeners.set(&self.key, Some(release.wanted));
        let sets = listener_sets.cache.list(&children_of(&self.key))?;
        listener_sets.apply(RoutesPlan::new(&sets, release.sets)).await?;
        grants.delete(release.unused_grants).await
    }

    /// The hosts of the ListenerSets that are not among `hosts`. The cache lacks their certificates.
    async fn dropped_hosts(
        &self,
        sets: &[Arc<Cached<CachedChild>>],
        hosts: &[TlsHost],
    ) -> anyhow::Result<Vec<TlsHost>> {
        let cache = &self.controller.gateway_api.listener_sets.cache;
        let (names, mut dropped) = (Vec::from_iter(hosts.iter().map(|it| &it.host)), Vec::new());
        for set in sets.iter().filter(|set| !set.value.as_ref().has_only(&names)) {
            let live = cache.fetch_as::<Value>(&set.target.key).await?.unwrap_or_default();
            let listeners = live["spec"]["listeners"].as_array().into_iter().flatten();
            let all =
                listeners.filter_map(|it| Listener::read(it, &self.key.namespace).into_host());
            dropped.extend(all.filter(|it| !names.contains(&&it.host)));
        }
        Ok(dropped)
    }

    /// A redirected host's routes name its listener. If the host is to get another, they must name
    /// that too by the time it exists.
    async fn attach_ahead(
        &self,
        hosts: &[TlsHost],
        now: &Gateway,
        next: &Gateway,
    ) -> anyhow::Result<()> {
        let cache = &self.controller.gateway_api.routes.cache;
        for TlsHost { host, .. } in hosts {
            let [old, new] = [now, next].map(|gateway| gateway.https_listener(host));
            let Some((old, new)) = old.zip(new).filter(|(old, new)| old.name != new.name) else {
                continue;
            };
            let mut routes = cache.list(&children_of(&self.key))?;
            routes.retain(|route| route.value.as_ref().has_host(host));
            for route in routes {
                let Some(live) = cache.fetch_as::<LiveRoute>(&route.target.key).await? else {
                    continue;
                };
                if let Some(patch) = live.attach_beside(&old.name, &new.name) {
                    self.controller.writer.apply(cache, patch).await?;
                }
            }
        }
        Ok(())
    }
}
