//! A ConfigMap that is missing at startup may only be late, as in a restore. The defaults must not
//! replace the routes that were made from it.

use std::sync::Arc;

use mc_runtime::cache::Cached;

use super::status;
use crate::api::{Invalid, Status};
use crate::children::{CachedGateway, CachedRoute};
use crate::config::{Assumed, ClusterSettings, Istio, Network};
use crate::translate::{LOCAL_HTTPS_PORT, Translation};

/// Fails if the `assumed` defaults cannot have produced the Ingress's `status` or children.
pub(super) fn check(
    assumed: Assumed,
    translation: &Translation,
    status: &Status,
    routes: &[Arc<Cached<CachedRoute>>],
    gateways: &[Arc<Cached<CachedGateway>>],
) -> Result<(), Invalid> {
    let is_configured = |routes: &Arc<Cached<CachedRoute>>| {
        routes.has_export_to || !routes.gateways.iter().all(|name| translation.could_use(name))
    };
    let mut servers = gateways.iter().flat_map(|gateway| &gateway.servers);
    let name = if assumed.istio
        && (routes.iter().any(is_configured) || status::served(translation).leads_elsewhere(status))
    {
        Istio::NAME
    } else if assumed.network && servers.any(|it| it.port.number == i32::from(LOCAL_HTTPS_PORT)) {
        Network::NAME
    } else {
        return Ok(());
    };
    Err(missing(&translation.config.settings, name))
}

pub(super) fn missing(
    ClusterSettings { namespace, .. }: &ClusterSettings,
    missing: &str,
) -> Invalid {
    let problem = format!(
        "does not exist, and the routes were made under other settings than the defaults, so they \
         stay as they are; restore it, or for the defaults run: kubectl -n {namespace} create \
         configmap {missing}"
    );
    Invalid::new(format!("the ConfigMap {namespace}/{missing}"), problem)
}
