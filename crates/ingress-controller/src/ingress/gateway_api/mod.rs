//! The Gateway API's part of a reconcile: grants, listeners, routes and their probes.

mod exposure;
mod https;
mod isolation;
mod routes;

use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, CacheError, Watch};

use self::exposure::Exposure;
use self::https::Https;
use super::serve::Reconciliation;
use super::status::{self, Outcome};
use super::turns::LARGE;
use super::{Controller, children_of, defaults};
use crate::api::{self, Class, Classes, HttpOption, Ingress, Invalid, Visibility};
use crate::children::{ChildReconciler, confirm, deletes};
use crate::config::{Assumed, Config, GatewayApi};
use crate::gateway_api::listeners::Listener;
use crate::gateway_api::{Attachments, CachedChild, Gateway, Translation};
use crate::probe::GatewayPods;
use crate::translate::Needs;

pub(super) struct Output {
    pub gateways: Cache<Gateway>,
    pub routes: ChildReconciler<CachedChild>,
    pub grants: ChildReconciler<CachedChild>,
    pub listener_sets: ChildReconciler<CachedChild>,
    exposure: Exposure,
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
            exposure: Exposure::default(),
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

    /// The local Gateway's listeners whose ports the external one has too.
    fn shared_listeners(&self) -> impl Iterator<Item = &Listener> {
        let is_shared = |port| self.external.listeners.iter().any(|it| it.port == port);
        self.local.listeners.iter().filter(move |it| is_shared(it.port))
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
        let references = self.references(Needs::of_gateway_api(ingress)).await?;
        let translation = Translation { ingress, config, references: &references };
        let mut gateways = self.gateways(config, |side| translation.has_rules(side))?;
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
        if let Some(outcome) = self.try_private_routes(&routes, &gateways).await? {
            return Ok(Some(outcome));
        }
        let outcome =
            self.converge_routes(&translation, routes, &gateways, served, was_reconciled).await?;
        if let (Some(release), Outcome::Served(_)) = (release, &outcome) {
            self.release(release).await?;
        }
        Ok(refusal.or(Some(outcome)))
    }

    /// Deletes the Ingress's cluster-local routes, and fails, if they can be reached from outside.
    /// It goes by the routes that exist, since the spec may be one that cannot be served.
    pub(super) async fn check_private_routes(&mut self) -> anyhow::Result<()> {
        let Controller { gateway_api, config, .. } = self.controller;
        let mut private = gateway_api.routes.cache.list(&children_of(&self.key))?;
        private.retain(|route| route.is_private());
        if !private.is_empty()
            && self.has_own_routes(Class::GatewayApi)?
            && let Some(config) = config.gateway_api()?
        {
            let gateways = self.gateways(&config, |_| false)?;
            self.check_apart(&gateways).await?;
            self.check_exposure(&private, &gateways).await?;
        }
        Ok(())
    }

    async fn delete_routes(
        &self,
        is_unwanted: impl Fn(&CachedChild) -> bool,
    ) -> anyhow::Result<()> {
        let reconciler = &self.controller.gateway_api.routes;
        let mut routes = reconciler.cache.list(&children_of(&self.key))?;
        routes.retain(|route| is_unwanted(route));
        reconciler.delete(deletes(&routes, &[])).await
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

    fn gateways<'a>(
        &self,
        config: &'a GatewayApi,
        is_needed: impl Fn(Visibility) -> bool,
    ) -> anyhow::Result<Gateways<'a>> {
        let find = |side| -> anyhow::Result<Gateway> {
            let key = &config.of(side).key;
            match self.controller.gateway_api.gateways.get(key)? {
                Some(gateway) => Ok(gateway.value.clone()),
                None if !is_needed(side) => Ok(Gateway::default()),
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
        let is_ready = self.stored.status.is_ready_at(self.stored.generation);
        if need_probing && is_ready && !self.is_marked_unready {
            self.is_marked_unready = true;
            self.report(&Outcome::Probing(None)).await?;
        }
        if create {
            confirm(self.controller.ingresses.of(&self.key), &self.stored.target).await?;
        }
        Ok(())
    }
}
