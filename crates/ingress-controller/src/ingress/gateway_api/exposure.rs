//! Asks the external Gateway's pods for a cluster-local host. Some gateways, such as Traefik, serve
//! the listeners of every Gateway on every pod, so no comparison of objects shows that both are apart.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mc_core::ObjectKey;
use mc_runtime::cache::{CacheError, Cached};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Gateways, Output};
use crate::api::{Invalid, Visibility};
use crate::gateway_api::{CachedChild, LiveRoute, Request, Route};
use crate::ingress::serve::Reconciliation;
use crate::ingress::status::Outcome;
use crate::ingress::{Controller, children_of};

/// How long the external pods may lag behind the local ones. A new route waits this long.
const LAG: Duration = Duration::from_secs(3);

/// For how long they are asked again, and how often.
const FOLLOW_UP: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(1);

/// The pause after an answer that is unclear, or bad.
const LONG_PAUSE: Duration = Duration::from_secs(10);

/// The latest finding on whether the external pods serve cluster-local hosts. It holds for all
/// Ingresses.
#[derive(Default)]
pub(super) struct Exposure(Mutex<Option<Finding>>);

struct Finding {
    addresses: Addresses,
    is_exposed: bool,
    since: Instant,
    /// The Ingress that follows it up.
    by: ObjectKey,
}

/// Those of the external pods, on the ports that both Gateways have.
type Addresses = BTreeSet<String>;

/// What a finding means for one Ingress.
struct State {
    is_exposed: bool,
    /// For how long the pods have been seen not to serve such hosts.
    apart_for: Duration,
    must_ask: bool,
}

impl Exposure {
    fn state(&self, addresses: &Addresses, ingress: &ObjectKey) -> State {
        match self.0.lock().as_ref().filter(|finding| finding.addresses == *addresses) {
            Some(Finding { is_exposed: false, since, by, .. }) => State {
                is_exposed: false,
                apart_for: since.elapsed(),
                must_ask: by == ingress && since.elapsed() < FOLLOW_UP,
            },
            found => {
                State { is_exposed: found.is_some(), apart_for: Duration::ZERO, must_ask: true }
            }
        }
    }

    /// Returns whether that is news.
    fn record(&self, addresses: Addresses, is_exposed: bool, ingress: &ObjectKey) -> bool {
        let mut finding = self.0.lock();
        let is_news = finding
            .as_ref()
            .is_none_or(|it| it.addresses != addresses || it.is_exposed != is_exposed);
        if is_news {
            *finding =
                Some(Finding { addresses, is_exposed, since: Instant::now(), by: ingress.clone() });
        }
        is_news
    }
}

impl Reconciliation<'_> {
    /// Fails if the external pods serve the `private` routes that the Ingress has, or any other's.
    pub(super) async fn check_exposure(
        &mut self,
        private: &[Arc<Cached<CachedChild>>],
        gateways: &Gateways<'_>,
    ) -> anyhow::Result<()> {
        let Some(addresses) = self.outside_addresses(gateways).await? else { return Ok(()) };
        let Output { exposure, routes, .. } = &self.controller.gateway_api;
        let state = exposure.state(&addresses, &self.key);
        if state.is_exposed {
            return self.refuse().await;
        }
        for route in private.iter().filter(|route| state.must_ask && !route.is_warm_up) {
            let live = routes.cache.fetch_as::<LiveRoute>(&route.target.key).await?;
            if let Some(request) = live.and_then(|live| live.request()) {
                return self.ask(&request, addresses, gateways).await.map(drop);
            }
        }
        Ok(())
    }

    /// Returns an outcome while the Ingress's first cluster-local route must wait for the finding.
    pub(super) async fn try_private_routes(
        &mut self,
        routes: &[Route<'_>],
        gateways: &Gateways<'_>,
    ) -> anyhow::Result<Option<Outcome>> {
        let gateway_api = &self.controller.gateway_api;
        let live = gateway_api.routes.cache.list(&children_of(&self.key))?;
        let mut private = routes.iter().filter(|route| route.side == Visibility::ClusterLocal);
        let first = private.find_map(|it| Some((it, it.requests.last()?)));
        let Some((route, request)) = first.filter(|_| !live.iter().any(|it| it.is_private()))
        else {
            return Ok(None);
        };
        let Some(addresses) = self.outside_addresses(gateways).await? else { return Ok(None) };
        let state = gateway_api.exposure.state(&addresses, &self.key);
        if state.must_ask {
            let (trial, request) = route.trial(request, &self.stored.target.uid);
            self.prepare(false, !live.iter().any(|it| it.is_trial)).await?;
            self.write_routes(true, [trial.child.clone()].into_iter()).await?;
            if !self.ask(&request, addresses, gateways).await? {
                let waiting = self.await_routes(&[trial], gateways).await?;
                return Ok(waiting.or(Some(Outcome::Probing(None))));
            }
        }
        let must_wait = state.apart_for < LAG;
        if must_wait {
            self.come_back_after(PAUSE);
        }
        Ok(must_wait.then_some(Outcome::Probing(None)))
    }

    /// `None` if there is nothing to ask.
    async fn outside_addresses(
        &mut self,
        gateways: &Gateways<'_>,
    ) -> Result<Option<Addresses>, CacheError> {
        if self.controller.writer.is_dry_run() || gateways.shared_listeners().next().is_none() {
            return Ok(None);
        }
        let pods = self.pods(gateways, Visibility::Public).await?;
        let all = gateways.shared_listeners().flat_map(|it| pods.addresses(it.is_https(), it.port));
        Ok(Some(all.flatten().map(|(_, address)| address).collect()))
    }

    /// Sends `request` to both sides, records the finding, and returns whether there is one.
    async fn ask(
        &mut self,
        request: &Request,
        addresses: Addresses,
        gateways: &Gateways<'_>,
    ) -> anyhow::Result<bool> {
        let Controller { gateway_api, prober, strictness, .. } = self.controller;
        // That the external pods lack a route says something only if the local ones have it.
        let local = self.pods(gateways, Visibility::ClusterLocal).await?;
        let inside = local.targets(request, *strictness).unwrap_or_default();
        let is_served = join_all(inside.iter().map(|it| prober.passes(it))).await.contains(&true);

        let external = self.pods(gateways, Visibility::Public).await?;
        let listeners = gateways.shared_listeners().map(|it| (it.is_https(), it.port));
        let outside = listeners.flat_map(|it| external.targets_on(it, request, *strictness));
        let outside = Vec::from_iter(outside.flatten());
        if join_all(outside.iter().map(|it| prober.has_route(it))).await.contains(&true) {
            if gateway_api.exposure.record(addresses, true, &self.key) {
                self.controller.enqueue_all();
            }
            return self.refuse().await;
        }
        if is_served {
            gateway_api.exposure.record(addresses, false, &self.key);
        }
        self.come_back_after(if is_served { PAUSE } else { LONG_PAUSE });
        Ok(is_served)
    }

    async fn refuse<T>(&self) -> anyhow::Result<T> {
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
