//! The Gateway API's part of a reconcile: grants, listeners, routes and their probes.

mod https;
mod routes;

use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, CacheError, Watch};

use self::https::Https;
use super::serve::Reconciliation;
use super::status::{self, Outcome};
use super::turns::LARGE;
use super::{Controller, children_of, defaults};
use crate::api::{self, Class, Classes, HttpOption, Ingress, Invalid, Visibility};
use crate::children::{ChildReconciler, confirm, deletes};
use crate::config::{Assumed, Config, GatewayApi};
use crate::gateway_api::{Attachments, CachedChild, Gateway, LiveRoute, Translation};
use crate::probe::GatewayPods;
use crate::translate::Needs;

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
        self.withdraw_hosts(ingress).await?;
        let references = self.references(Needs::of_gateway_api(ingress)).await?;
        let translation = Translation { ingress, config, references: &references };
        let mut gateways = self.gateways(&translation)?;
        if translation.has_rules(Visibility::ClusterLocal)
            && let Some(obstacle) = self.check_apart(&gateways).await?
        {
            return Ok(Some(Outcome::Probing(Some(obstacle))));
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
        let (in_set, release, refusal) = match https.await? {
            Https::Served { in_set, release } => (in_set, release, None),
            // Plain HTTP and the cluster-local hosts need no listener.
            Https::Waiting(refusal @ Outcome::Refused { .. })
                if ingress.spec.http_option != HttpOption::Redirected =>
            {
                tls_hosts.clear();
                (Vec::new(), None, Some(refusal))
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
        let size: usize = routes.iter().map(|route| route.size).sum();
        if size > LARGE && !self.ticket.take_turn() {
            return Ok(None);
        }
        let outcome =
            self.converge_routes(&translation, routes, &gateways, served, was_reconciled).await?;
        if let (Some(release), Outcome::Served(_)) = (release, &outcome) {
            self.release(release).await?;
        }
        Ok(refusal.or(Some(outcome)))
    }

    /// Takes the hosts that have gone off the routes. One that is no longer public must not wait for a
    /// certificate or a backend that may never come.
    async fn withdraw_hosts(&self, ingress: &Ingress) -> anyhow::Result<()> {
        let hosts = |side| ingress.rules(side).flat_map(|rule| &rule.hosts);
        self.withdraw(|route| !hosts(route.side).any(|host| route.as_ref().has_host(host))).await?;
        let cache = &self.controller.gateway_api.routes.cache;
        for route in cache.list(&children_of(&self.key))? {
            let kept = Vec::from_iter(hosts(route.side));
            if !route.value.as_ref().has_only(&kept)
                && let Some(live) = cache.fetch_as::<LiveRoute>(&route.target.key).await?
                && let Some(patch) = live.keep_hosts(&kept)
            {
                self.controller.writer.apply(cache, patch).await?;
            }
        }
        Ok(())
    }

    /// Deletes routes at once.
    async fn withdraw(&self, is_unwanted: impl Fn(&CachedChild) -> bool) -> anyhow::Result<()> {
        let reconciler = &self.controller.gateway_api.routes;
        let mut routes = reconciler.cache.list(&children_of(&self.key))?;
        routes.retain(|route| is_unwanted(route));
        reconciler.delete(deletes(&routes, &[])).await
    }

    /// Fails if requests from outside would reach a listener of the local Gateway. While that cannot
    /// be told, this returns why, and no route is written.
    async fn check_apart(&mut self, gateways: &Gateways<'_>) -> anyhow::Result<Option<String>> {
        let is_local = |route: &CachedChild| route.side == Visibility::ClusterLocal;
        let is_shared = |port: &u16| gateways.external.listeners.iter().any(|it| it.port == *port);
        let mut unknown = None;
        for port in gateways.local.listeners.iter().map(|it| it.port).filter(is_shared) {
            let external = self.pods(gateways, Visibility::Public).await?;
            let local = self.pods(gateways, Visibility::ClusterLocal).await?;
            match local.shared_address(&external, port) {
                Ok(None) => {}
                Ok(Some(address)) => {
                    self.withdraw(is_local).await?;
                    let problem = format!(
                        "listens at {address} as the external Gateway does, which makes cluster-local \
                         hosts public; give it another port"
                    );
                    let subject = format!("the Gateway {}", local.configured.key);
                    return Err(Invalid::new(subject, problem).into());
                }
                Err(obstacle) => unknown = Some(obstacle),
            }
        }
        let Some(obstacle) = unknown else { return Ok(None) };
        let routes = self.controller.gateway_api.routes.cache.list(&children_of(&self.key))?;
        // Pods come and go, and routes that were found safe need not wait for them.
        let sides = [Visibility::Public, Visibility::ClusterLocal];
        let is_excused = routes.iter().any(|route| is_local(route))
            && sides.iter().all(|side| gateways.config.of(*side).service.is_some());
        Ok((!is_excused).then(|| {
            format!("both Gateways have one port, and may have the same pods: {obstacle}")
        }))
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
}
