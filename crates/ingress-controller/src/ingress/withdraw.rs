//! Takes the hosts that an Ingress no longer has off its routes. One that has been made private must
//! not stay public until a certificate or a backend comes.

use mc_runtime::writer::Change;

use super::serve::Reconciliation;
use super::{Controller, children_of};
use crate::api::Ingress;
use crate::config::Config;
use crate::gateway_api::LiveRoute;
use crate::translate::{LiveRoutes, Translation};

impl Reconciliation<'_> {
    pub(super) async fn withdraw_from_istio(
        &self,
        ingress: &Ingress,
        config: &Config,
    ) -> anyhow::Result<()> {
        let Controller { virtual_services, writer, .. } = self.controller;
        let cache = &virtual_services.cache;
        for routes in cache.list(&children_of(&self.key))? {
            if !routes.gateways.is_empty()
                && let Some(live) = cache.fetch_as::<LiveRoutes>(&routes.target.key).await?
                && let Some(change) = Translation::new(ingress, config).withdrawal(&live)
            {
                writer.apply(cache, change).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn withdraw_from_gateway_api(&self, ingress: &Ingress) -> anyhow::Result<()> {
        let Controller { gateway_api, writer, .. } = self.controller;
        let cache = &gateway_api.routes.cache;
        for route in cache.list(&children_of(&self.key))?.into_iter().filter(|it| !it.is_trial) {
            let kept = Vec::from_iter(ingress.rules(route.side).flat_map(|rule| &rule.hosts));
            let hosts = route.value.as_ref();
            if !kept.iter().any(|host| hosts.has_host(host)) {
                writer.apply(cache, Change::delete(&route)).await?;
            } else if !hosts.has_only(&kept)
                && let Some(live) = cache.fetch_as::<LiveRoute>(&route.target.key).await?
                && let Some(patch) = live.keep_hosts(&kept)
            {
                writer.apply(cache, patch).await?;
            }
        }
        Ok(())
    }
}
