//! Keeps cluster-local routes off the local Gateway if it has a pod and a port of the external one.

use super::Gateways;
use crate::api::{Invalid, Status, Visibility};
use crate::gateway_api::CachedChild;
use crate::ingress::children_of;
use crate::ingress::serve::Reconciliation;

impl Reconciliation<'_> {
    /// Fails if requests from outside would reach a listener of the local Gateway. While that cannot
    /// be told, this returns why, and no route is written.
    pub(super) async fn check_apart(
        &mut self,
        gateways: &Gateways<'_>,
    ) -> anyhow::Result<Option<String>> {
        let is_local = |route: &CachedChild| route.side == Visibility::ClusterLocal;
        let mut unknown = None;
        for port in gateways.shared_listeners().map(|it| it.port) {
            let external = self.pods(gateways, Visibility::Public).await?;
            let local = self.pods(gateways, Visibility::ClusterLocal).await?;
            match local.shared_address(&external, port) {
                Ok(None) => {}
                Ok(Some(address)) => {
                    self.delete_routes(is_local).await?;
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

        // Pods and addresses come and go, so routes stay if the two sides were last seen apart.
        let has_service = [Visibility::Public, Visibility::ClusterLocal]
            .map(|side| gateways.config.of(side).service.is_some());
        if has_service[0] != has_service[1] || !names_two_gateways(&self.stored.status) {
            self.delete_routes(is_local).await?;
        }
        let routes = self.controller.gateway_api.routes.cache.list(&children_of(&self.key))?;
        let is_excused = has_service == [true; 2] && routes.iter().any(|it| it.is_private());
        Ok((!is_excused).then(|| {
            format!("both Gateways have one port, and may have the same pods: {obstacle}")
        }))
    }
}

fn names_two_gateways(status: &Status) -> bool {
    let both = status.public_load_balancer.as_ref().zip(status.private_load_balancer.as_ref());
    both.is_some_and(|(public, private)| public != private)
}
