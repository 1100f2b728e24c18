//! Takes the hosts that an Ingress no longer has off its routes. One that has been made private must
//! not stay public until a mistake is mended, a certificate comes, or another controller is done.

use mc_runtime::cache::CacheError;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::serve::Reconciliation;
use super::turns::LARGE;
use super::{Controller, children_of};
use crate::api::{Class, Hosts, accessor_of};
use crate::gateway_api::LiveRoute;
use crate::translate::LiveRoutes;

#[derive(Deserialize)]
struct LiveIngress {
    spec: Option<Box<RawValue>>,
}

impl Reconciliation<'_> {
    pub(super) async fn withdraw_from_istio(&self) -> anyhow::Result<()> {
        let Some(hosts) = self.hosts_to_keep(Class::Istio).await? else { return Ok(()) };
        let Controller { virtual_services, writer, config, .. } = self.controller;
        let (cache, istio) = (&virtual_services.cache, config.istio()?);
        let external = istio.as_ref().map(|istio| istio.external());
        for routes in cache.list(&children_of(&self.key))? {
            if !routes.gateways.is_empty()
                && let Some(live) = cache.fetch_as::<LiveRoutes>(&routes.target.key).await?
                && let Some(change) =
                    live.withdrawal((&self.key.name, &hosts), external, &config.settings().domain)
            {
                writer.apply(cache, change).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn withdraw_from_gateway_api(&self) -> anyhow::Result<()> {
        let Some(wanted) = self.hosts_to_keep(Class::GatewayApi).await? else { return Ok(()) };
        let Controller { gateway_api, writer, .. } = self.controller;
        let cache = &gateway_api.routes.cache;
        for route in cache.list(&children_of(&self.key))?.into_iter().filter(|it| !it.is_trial) {
            if !route.value.as_ref().has_only(&Vec::from_iter(wanted.on(route.side)))
                && let Some(live) = cache.fetch_as::<LiveRoute>(&route.target.key).await?
                && let Some(change) = live.withdrawal(|host| wanted.keeps(route.side, host))
            {
                writer.apply(cache, change).await?;
            }
        }
        Ok(())
    }

    /// Whether the Ingress has routes of `class` that no other controller looks after.
    pub(super) fn has_own_routes(&self, class: Class) -> Result<bool, CacheError> {
        let is_ours = class != self.stored.class || self.controller.outputs.serves(class);
        Ok(is_ours && self.controller.has_routes(&self.key, class)?)
    }

    /// `None` if the routes of `class` are to be left as they are.
    async fn hosts_to_keep(&self, class: Class) -> Result<Option<Hosts>, CacheError> {
        let (stored, cached) = (&self.stored, self.stored.spec());
        let is_current = class == stored.class && stored.status.is_ready_at(stored.generation);
        let is_large = cached.is_none_or(|spec| spec.len() > LARGE);
        if is_current || !self.has_own_routes(class)? || (is_large && !self.ticket.take_turn()) {
            return Ok(None);
        }
        let live: Option<LiveIngress> = match cached {
            Some(_) => None,
            None => self.controller.ingresses.of(&self.key).fetch_as(&self.key).await?,
        };
        let spec = cached.or_else(|| Some(live.as_ref()?.spec.as_ref()?.get()));
        let hosts = spec.and_then(|spec| serde_json::from_str::<Hosts>(spec).ok());
        Ok(hosts.and_then(|hosts| hosts.completed(accessor_of(&self.key))))
    }
}
