//! The Gateway API's part of a reconcile: grants, listeners, routes and their probes.

use std::collections::BTreeSet;
use std::sync::Arc;

use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, CacheError, Cached, Watch};

use super::serve::Reconciliation;
use super::status::{self, Outcome, Served};
use super::turns::LARGE;
use super::{Controller, children_of, defaults};
use crate::api::{self, Class, Classes, HttpOption, Ingress, Invalid, Visibility};
use crate::children::{Child, ChildReconciler, RoutesPlan, confirm, deletes};
use crate::config::{Assumed, Config, GatewayApi};
use crate::gateway_api::listeners::{self, Refusal, TlsHost, Wanted};
use crate::gateway_api::{Attachments, CachedChild, Gateway, Route, Translation, Verdict};
use crate::probe::{GatewayPods, ProbeStatus};
use crate::translate::{Needs, json_size};

pub(super) struct Output {
    pub gateways: Cache<Gateway>,
    pub routes: ChildReconciler<CachedChild>,
    pub grants: ChildReconciler<CachedChild>,
    pub listener_sets: ChildReconciler<CachedChild>,
}

/// The external Gateway and the local one, as the cache has them.
struct Gateways<'a> {
    config: &'a GatewayApi,
    external: Gateway,
    local: Gateway,
}

/// Whether an Ingress's TLS hosts have their listeners.
enum Https {
    /// They have, and these in the Ingress's ListenerSet.
    Served(Vec<TlsHost>),
    Waiting(Outcome),
}

impl Output {
    pub(super) fn watch(runtime: &mut Runtime, classes: &Classes) -> Self {
        let watch = |cache, kind| -> Watch {
            classes.watch(Class::GatewayApi, api::gateway_api(cache, kind))
        };
        Self {
            gateways: runtime.cache(watch("shared-gateways", "Gateway")),
            routes: ChildReconciler::new(runtime, watch("httproutes", "HTTPRoute")),
            grants: ChildReconciler::new(runtime, watch("referencegrants", "ReferenceGrant")),
            listener_sets: ChildReconciler::new(
                runtime,
                watch("listenersets", "ListenerSet").optional(),
            ),
        }
    }

    pub(super) fn children(&self) -> [&ChildReconciler<CachedChild>; 3] {
        [&self.listener_sets, &self.grants, &self.routes]
    }
}

impl Gateways<'_> {
    fn of(&self, side: Visibility) -> &Gateway {
        if side == Visibility::ClusterLocal { &self.local } else { &self.external }
    }
}

impl Reconciliation<'_> {
    /// `None` if the Ingress must wait for its turn, or for a valid `config-gateway`.
    pub(super) async fn converge_gateway_api(
        &mut self,
        ingress: &Ingress,
        all_config: &Config,
        assumed: Assumed,
    ) -> anyhow::Result<Option<Outcome>> {
        let Some(config) = all_config.gateway_api.as_deref() else { return Ok(None) };
        let was_reconciled = self.controller.claims.contains(&self.key);
        self.claim(None);
        self.withdraw(|route| {
            let mut hosts = ingress.rules(route.side).flat_map(|rule| &rule.hosts);
            !hosts.any(|host| route.as_ref().has_host(host))
        })
        .await?;
        let references = self.references(Needs::of_gateway_api(ingress)).await?;
        let translation = Translation { ingress, config, references: &references };
        let mut gateways = self.gateways(&translation)?;
        if translation.has_rules(Visibility::ClusterLocal) {
            self.check_apart(&gateways).await?;
        }
        let served = status::served_by_gateways(all_config, config, |side| {
            gateways.of(side).address.clone()
        });
        let has_routes = self.controller.has_routes(&self.key, Class::GatewayApi)?;
        if assumed.gateway_api && has_routes && served.leads_elsewhere(&self.stored.status) {
            return Err(defaults::missing(&all_config.settings, GatewayApi::NAME).into());
        }
        let mut tls_hosts = translation.tls_hosts()?;
        let https =
            self.converge_https(&translation, &tls_hosts, &mut gateways.external, was_reconciled);
        let (in_set, refusal) = match https.await? {
            Https::Served(in_set) => (in_set, None),
            // Plain HTTP and the cluster-local hosts need no listener.
            Https::Waiting(refusal @ Outcome::Refused { .. })
                if ingress.spec.http_option != HttpOption::Redirected =>
            {
                tls_hosts.clear();
                (Vec::new(), Some(refusal))
            }
            Https::Waiting(outcome) => return Ok(Some(outcome)),
        };
        let attachments =
            Attachments { external: &gateways.external, tls_hosts: &tls_hosts, in_set: &in_set };
        let warnings = translation.warnings(all_config.network.cluster_local_tls);
        for warning in warnings.into_iter().chain(translation.unredirected(&attachments)) {
            let Controller { writer, ingresses, .. } = self.controller;
            writer.warn(ingresses.of(&self.key), &self.stored.target, &warning).await;
        }
        let routes = translation.routes(&attachments, |name, spare| self.is_free(name, spare))?;
        let size: usize = routes.iter().map(|route| json_size(&route.child.body)).sum();
        if size > LARGE && !self.ticket.take_turn() {
            return Ok(None);
        }
        let outcome =
            self.converge_routes(&translation, routes, &gateways, served, was_reconciled).await?;
        Ok(refusal.or(Some(outcome)))
    }

    /// Deletes routes at once. A host that is no longer public must not wait for a certificate or a
    /// backend that may never come.
    async fn withdraw(&self, is_unwanted: impl Fn(&CachedChild) -> bool) -> anyhow::Result<()> {
        let reconciler = &self.controller.gateway_api.routes;
        let mut routes = reconciler.cache.list(&children_of(&self.key))?;
        routes.retain(|route| is_unwanted(route));
        reconciler.delete(deletes(&routes, &[])).await
    }

    /// Fails if requests from outside would reach a listener of the local Gateway.
    async fn check_apart(&mut self, gateways: &Gateways<'_>) -> anyhow::Result<()> {
        let is_shared = |port: &u16| gateways.external.listeners.iter().any(|it| it.port == *port);
        for port in gateways.local.listeners.iter().map(|it| it.port).filter(is_shared) {
            let external = self.pods(gateways, Visibility::Public).await?;
            let local = self.pods(gateways, Visibility::ClusterLocal).await?;
            if let Some(address) = local.shared_address(&external, port) {
                self.withdraw(|route| route.side == Visibility::ClusterLocal).await?;
                let problem = format!(
                    "listens at {address} as the external Gateway does, which makes cluster-local \
                     hosts public; give it another port"
                );
                return Err(
                    Invalid::new(format!("the Gateway {}", local.configured.key), problem).into()
                );
            }
        }
        Ok(())
    }

    async fn pods<'a>(
        &mut self,
        gateways: &'a Gateways<'_>,
        side: Visibility,
    ) -> Result<GatewayPods<'a>, CacheError> {
        let (configured, gateway) = (gateways.config.of(side), gateways.of(side));
        let mut pods = GatewayPods { configured, gateway, service: None, slices: Vec::new() };
        if let Some(key) = &configured.service {
            self.reads.services.insert(key.clone());
            self.reads.slices.insert(key.clone());
            pods.service = self.controller.services.get(&self.key, key).await?;
            pods.slices = self.controller.slices.list(&self.key, key).await?;
        }
        Ok(pods)
    }

    fn gateways<'a>(&self, translation: &Translation<'a>) -> anyhow::Result<Gateways<'a>> {
        let config = translation.config;
        let find = |side| -> anyhow::Result<Gateway> {
            let key = &config.of(side).key;
            match self.controller.gateway_api.gateways.get(key)? {
                Some(gateway) => Ok(gateway.value.clone()),
                None if !translation.has_rules(side) => Ok(Gateway::default()),
                None => {
                    let problem = format!(
                        "does not exist; create it, or name another in {}",
                        GatewayApi::NAME
                    );
                    Err(Invalid::new(format!("the Gateway {key}"), problem).into())
                }
            }
        };
        let (external, local) = (find(Visibility::Public)?, find(Visibility::ClusterLocal)?);
        Ok(Gateways { config, external, local })
    }

    /// Whether to call a route `name`, and not `spare`: no other Ingress has that name, and ours does
    /// not have the spare one.
    fn is_free(&self, name: &str, spare: &str) -> bool {
        let cache = &self.controller.gateway_api.routes.cache;
        let ours = cache.list(&children_of(&self.key)).unwrap_or_default();
        let is_ours = |name| ours.iter().any(|route| route.target.key.name == name);
        let exists = cache.named(&self.key.sibling(name)).is_ok_and(|route| route.is_some());
        is_ours(name) || !exists && !is_ours(spare)
    }

    /// A grant is written before the listener that needs it, and deleted after.
    async fn converge_https(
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
        let (in_set, on_gateway): (Vec<_>, Vec<_>) =
            hosts.iter().cloned().partition(|host| uses_set && !external.serves(host, &namespace));

        let mut grants_plan =
            RoutesPlan::new(&grants.cache.list(&owner)?, translation.grants(hosts, &in_set));
        let sets_plan =
            RoutesPlan::new(&sets, Vec::from_iter(translation.listener_set(&in_set, external)));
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
        if !is_served && writer.is_dry_run() {
            translation.add_listeners(external, wanted.clone());
        }
        shared.set(&self.key, Some(wanted));
        if is_served || writer.is_dry_run() {
            grants.delete(unused_grants).await?;
            return Ok(Https::Served(in_set));
        }
        let gateway = &translation.config.of(Visibility::Public).key;
        let refused =
            |reason: &str, message| Outcome::Refused { reason: reason.to_owned(), message };
        Ok(Https::Waiting(match shared.refusal(&self.key) {
            Some(Refusal::Taken { host, listener }) => refused(
                "ListenerConflict",
                format!(
                    "the listener {listener} of the Gateway {gateway} has another certificate for {host}; use the same Secret, or remove that listener"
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
        }))
    }

    /// What must come before writes that `need_probing`, and before those that `create` a child again.
    async fn prepare(&mut self, need_probing: bool, create: bool) -> anyhow::Result<()> {
        if need_probing && self.stored.status.is_ready_at(self.stored.generation) {
            self.report(&Outcome::Probing(None)).await?;
        }
        if create {
            confirm(self.controller.ingresses.of(&self.key), &self.stored.target).await?;
        }
        Ok(())
    }

    async fn converge_routes(
        &mut self,
        translation: &Translation<'_>,
        desired: Vec<Route<'_>>,
        gateways: &Gateways<'_>,
        served: Served,
        was_reconciled: bool,
    ) -> anyhow::Result<Outcome> {
        let (reconciler, is_dry_run) =
            (&self.controller.gateway_api.routes, self.controller.writer.is_dry_run());
        let (warm, live): (Vec<_>, Vec<_>) = reconciler
            .cache
            .list(&children_of(&self.key))?
            .into_iter()
            .partition(|route| route.is_warm_up);
        let live_of = |route: &Route| live.iter().find(|it| it.target.key == route.child.key);
        let has_spec = |route: &Route| {
            live_of(route).is_some_and(|it| it.value.as_ref().has_spec_of(&route.child))
        };
        let needs_probing = !desired.iter().all(has_spec)
            || !warm.is_empty()
            || !served.matches(&self.stored.status)
            || self.is_changing_class()?;
        let creates = desired.iter().any(|route| live_of(route).is_none());
        let warm_ups =
            desired.iter().filter_map(|route| translation.warm_up(route, live_of(route)?));
        let warm_ups = Vec::from_iter(warm_ups.filter(|_| !is_dry_run));
        self.prepare(needs_probing, was_reconciled && (creates || !warm_ups.is_empty())).await?;

        if !warm_ups.is_empty() {
            self.write_routes(true, warm_ups.iter().map(|route| route.child.clone())).await?;
            if let Some(outcome) = self.await_routes(&warm_ups, gateways).await? {
                return Ok(outcome);
            }
        }
        // No probe shows that a route has gone, so the hash is written only after that.
        let is_desired = |it: &Arc<Cached<CachedChild>>| {
            desired.iter().any(|route| route.child.key == it.target.key)
        };
        if !is_dry_run && !live.iter().all(is_desired) {
            self.write_routes(false, desired.iter().map(Route::unfinished)).await?;
        }
        self.write_routes(false, desired.iter().map(|route| route.child.clone())).await?;
        let is_ready = self.stored.status.is_ready_at(self.stored.generation);
        let waiting = if is_ready {
            self.refusal(&desired)?
        } else {
            self.await_routes(&desired, gateways).await?
        };
        if let Some(outcome) = waiting {
            return Ok(outcome);
        }
        self.withdraw(|route| route.is_warm_up).await?;
        if is_ready {
            self.controller.prober.forget(&self.key);
        }
        Ok(Outcome::Served(served))
    }

    /// Leaves the Ingress with just the `desired` ones of its warm-up routes, or of its others.
    async fn write_routes(
        &self,
        are_warm_ups: bool,
        desired: impl Iterator<Item = Child>,
    ) -> anyhow::Result<()> {
        let mut current = self.controller.gateway_api.routes.cache.list(&children_of(&self.key))?;
        current.retain(|route| route.is_warm_up == are_warm_ups);
        let mut plan = RoutesPlan::new(&current, desired.collect());
        // A path that moves to a new route must be there before it leaves the old one.
        plan.writes.sort_by_key(|write| write.exists);
        self.controller.gateway_api.routes.apply(plan).await
    }

    fn verdicts<'a>(
        &self,
        routes: &'a [Route],
    ) -> Result<Vec<(&'a ObjectKey, Verdict)>, CacheError> {
        let verdict = |Route { child, .. }: &'a Route| {
            let cached = self.controller.gateway_api.routes.cache.named(&child.key)?;
            Ok((&child.key, cached.map_or(Verdict::Pending, |cached| cached.verdict.clone())))
        };
        routes.iter().map(verdict).collect()
    }

    /// The gateway's own words, if it has refused one of `routes`.
    fn refusal(&self, routes: &[Route]) -> Result<Option<Outcome>, CacheError> {
        Ok(self.verdicts(routes)?.into_iter().find_map(|(key, verdict)| {
            let Verdict::Refused { reason, message } = verdict else { return None };
            let message = format!("the HTTPRoute {} has {message}", key.name);
            Some(Outcome::Refused { reason: reason.into(), message })
        }))
    }

    /// Why not every gateway pod serves `routes` yet, if that is so.
    async fn await_routes(
        &mut self,
        routes: &[Route<'_>],
        gateways: &Gateways<'_>,
    ) -> anyhow::Result<Option<Outcome>> {
        let Controller { prober, strictness, writer, .. } = self.controller;
        let is_pending =
            self.verdicts(routes)?.iter().any(|(_, verdict)| *verdict == Verdict::Pending);
        let pending =
            Outcome::Probing(Some("no gateway has accepted its HTTPRoutes yet".to_owned()));
        if let Some(outcome) =
            self.refusal(routes)?.or((is_pending || writer.is_dry_run()).then_some(pending))
        {
            prober.forget(&self.key);
            return Ok(Some(outcome));
        }
        let mut targets = BTreeSet::new();
        for route in routes {
            let pods = self.pods(gateways, route.side).await?;
            for request in &route.requests {
                match pods.targets(request, *strictness) {
                    Ok(more) => targets.extend(more),
                    Err(obstacle) => {
                        prober.forget(&self.key);
                        return Ok(Some(Outcome::Probing(Some(obstacle))));
                    }
                }
            }
        }
        Ok(match prober.probe(&self.key, targets) {
            ProbeStatus::Waiting(why) => Some(Outcome::Probing(why)),
            ProbeStatus::Passed => None,
        })
    }
}
