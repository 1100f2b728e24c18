//! Asks the external Gateway's pods for a cluster-local host. Some gateways, such as Traefik, serve
//! the listeners of every Gateway on every pod, so no comparison of objects shows that both are apart.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use mc_core::ObjectKey;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Gateways;
use crate::api::{Invalid, Visibility};
use crate::gateway_api::{CachedChild, Request, Route};
use crate::ingress::serve::Reconciliation;
use crate::ingress::status::Outcome;
use crate::ingress::{Controller, children_of};
use crate::probe::ProbeTarget;

/// How long the external pods may lag behind the local ones. A new route waits this long.
const LAG: Duration = Duration::from_secs(3);

/// For how long they are asked again, and how often.
const FOLLOW_UP: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(1);

/// The pause after an answer that is unclear, or bad.
const LONG_PAUSE: Duration = Duration::from_secs(10);

/// The latest finding that the external pods do not serve a cluster-local host. It holds for all
/// Ingresses.
#[derive(Default)]
pub(super) struct Exposure(Mutex<Option<Finding>>);

struct Finding {
    addresses: BTreeSet<String>,
    since: Instant,
    /// The Ingress that follows it up.
    by: ObjectKey,
}

impl Exposure {
    /// The age of the finding for these `addresses`, and whether `ingress` must ask them.
    fn state(&self, addresses: &BTreeSet<String>, ingress: &ObjectKey) -> (Duration, bool) {
        match self.0.lock().as_ref().filter(|finding| finding.addresses == *addresses) {
            Some(it) => (it.since.elapsed(), it.by == *ingress && it.since.elapsed() < FOLLOW_UP),
            None => (Duration::ZERO, true),
        }
    }

    fn record(&self, addresses: BTreeSet<String>, ingress: &ObjectKey) {
        let mut finding = self.0.lock();
        if finding.as_ref().is_none_or(|finding| finding.addresses != addresses) {
            *finding = Some(Finding { addresses, since: Instant::now(), by: ingress.clone() });
        }
    }
}

impl Reconciliation<'_> {
    /// Fails if the external pods serve a cluster-local route. Returns an outcome while the Ingress's
    /// first such route must wait for that to be known.
    pub(super) async fn check_exposure(
        &mut self,
        routes: &[Route<'_>],
        gateways: &Gateways<'_>,
    ) -> anyhow::Result<Option<Outcome>> {
        let Controller { gateway_api, writer, .. } = self.controller;
        let mut private = routes.iter().filter(|route| route.side == Visibility::ClusterLocal);
        let Some((route, request)) = private.find_map(|it| Some((it, it.requests.last()?))) else {
            return Ok(None);
        };
        if writer.is_dry_run() || gateways.shared_listeners().next().is_none() {
            return Ok(None);
        }
        let live = gateway_api.routes.cache.list(&children_of(&self.key))?;
        let trial = (!live.iter().any(|it| it.is_private()))
            .then(|| route.trial(request, &self.stored.target.uid));
        let request = trial.iter().flat_map(|it| &it.requests).next().unwrap_or(request);
        let outside = self.outside_targets(request, gateways).await?;
        let addresses = BTreeSet::from_iter(outside.iter().map(|it| it.address.clone()));

        let (age, must_ask) = gateway_api.exposure.state(&addresses, &self.key);
        if must_ask {
            if let Some(trial) = &trial {
                self.prepare(false, !live.iter().any(|it| it.is_trial)).await?;
                self.write_routes(true, [trial.child.clone()].into_iter()).await?;
            }
            // That the external pods lack a route says something only if the local ones have it.
            let is_served = self.is_served_inside(request, gateways).await?;
            self.refuse_if_served(&outside).await?;
            if !is_served {
                self.come_back_after(LONG_PAUSE);
                let Some(trial) = trial else { return Ok(None) };
                let waiting = self.await_routes(&[trial], gateways).await?;
                return Ok(waiting.or(Some(Outcome::Probing(None))));
            }
            gateway_api.exposure.record(addresses, &self.key);
        }
        let must_wait = trial.is_some() && age < LAG;
        if must_ask || must_wait {
            self.come_back_after(PAUSE);
        }
        Ok(must_wait.then_some(Outcome::Probing(None)))
    }

    async fn outside_targets(
        &mut self,
        request: &Request,
        gateways: &Gateways<'_>,
    ) -> anyhow::Result<Vec<ProbeTarget>> {
        let (pods, strictness) =
            (self.pods(gateways, Visibility::Public).await?, self.controller.strictness);
        let ask = |it| pods.targets_on(it, request, strictness).unwrap_or_default();
        Ok(gateways.shared_listeners().map(|it| (it.is_https(), it.port)).flat_map(ask).collect())
    }

    async fn is_served_inside(
        &mut self,
        request: &Request,
        gateways: &Gateways<'_>,
    ) -> anyhow::Result<bool> {
        let pods = self.pods(gateways, Visibility::ClusterLocal).await?;
        let targets = pods.targets(request, self.controller.strictness).unwrap_or_default();
        Ok(join_all(targets.iter().map(ProbeTarget::passes)).await.contains(&true))
    }

    async fn refuse_if_served(&self, outside: &[ProbeTarget]) -> anyhow::Result<()> {
        let answers = join_all(outside.iter().map(ProbeTarget::has_route)).await;
        if !answers.contains(&true) {
            return Ok(());
        }
        if self.controller.gateway_api.exposure.0.lock().take().is_some() {
            self.controller.enqueue_all();
        }
        self.delete_routes(CachedChild::is_private).await?;
        self.come_back_after(LONG_PAUSE);
        let problem = "serves the local Gateway's routes too, which makes cluster-local hosts \
                       public; give the two different ports";
        Err(Invalid::new("the external Gateway", problem).into())
    }

    fn come_back_after(&self, pause: Duration) {
        self.controller.queue.enqueue_at(self.key.clone(), Instant::now() + pause);
    }
}
