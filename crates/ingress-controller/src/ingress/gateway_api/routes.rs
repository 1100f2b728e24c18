//! Writes an Ingress's HTTPRoutes, and waits until the gateway serves them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use mc_runtime::cache::{CacheError, Cached};

use super::Gateways;
use crate::children::{Child, RoutesPlan};
use crate::gateway_api::{CachedChild, Route, Translation, Verdict};
use crate::ingress::serve::Reconciliation;
use crate::ingress::status::{Outcome, Served};
use crate::ingress::{Controller, children_of};
use crate::probe::ProbeStatus;

/// The delay before the first probe. It is short, since the gateway has accepted the routes by then.
const HEAD_START: Duration = Duration::from_millis(50);

impl Reconciliation<'_> {
    pub(super) async fn converge_routes(
        &mut self,
        translation: &Translation<'_>,
        mut desired: Vec<Route<'_>>,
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
        let is_written =
            |route: &Route| live_of(route).is_some_and(|it| it.value.as_ref().is(&route.child));
        let are_written = live.len() == desired.len() && desired.iter().all(is_written);
        let needs_probing = !are_written && !desired.iter().all(has_spec)
            || !warm.is_empty()
            || !served.matches(&self.stored.status)
            || self.is_changing_class()?;
        let creates = desired.iter().any(|route| live_of(route).is_none());
        let mut warm_ups = Vec::new();
        for route in desired.iter().filter(|_| !is_dry_run && !are_written) {
            // A route is named after a host, so it may take the place of one with another name.
            let has_its_traffic = |it: &&Arc<Cached<CachedChild>>| {
                it.side == route.side
                    && !it.backends.is_empty()
                    && route.hosts.iter().any(|host| it.value.as_ref().has_host(host))
            };
            if let Some(old) = live_of(route).or_else(|| live.iter().find(has_its_traffic))
                && let Some(mut warm_up) = translation.warm_up(route, old)
                && let Some(live) = reconciler.cache.fetch_as(&old.target.key).await?
            {
                warm_up.keep_backends_of(&live);
                warm_ups.push(warm_up);
            }
        }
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
        if !are_written {
            self.write_routes(false, desired.iter_mut().map(Route::take_child)).await?;
        }
        let is_ready = self.stored.status.is_ready_at(self.stored.generation);
        let waiting = if is_ready {
            self.unaccepted(&desired)?.filter(|it| matches!(it, Outcome::Refused { .. }))
        } else {
            self.await_routes(&desired, gateways).await?
        };
        if let Some(outcome) = waiting {
            return Ok(outcome);
        }
        self.delete_routes(|route| route.is_warm_up).await?;
        if is_ready {
            self.controller.prober.forget(&self.key);
        }
        Ok(Outcome::Served(served))
    }

    /// Leaves the Ingress with just the `desired` ones of its warm-up routes, or of its others.
    pub(super) async fn write_routes(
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

    /// Why the gateway has not accepted all of `routes`: its own words, if it has refused one.
    fn unaccepted(&self, routes: &[Route]) -> Result<Option<Outcome>, CacheError> {
        let mut pending = None;
        for Route { child, .. } in routes {
            let cached = self.controller.gateway_api.routes.cache.named(&child.key)?;
            match cached.as_ref().map_or(&Verdict::Pending, |cached| &cached.verdict) {
                Verdict::Accepted => {}
                Verdict::Pending => pending = Some(not_accepted_yet()),
                Verdict::Refused { reason, message } => {
                    let message = format!("the HTTPRoute {} has {message}", child.key.name);
                    return Ok(Some(Outcome::Refused { reason: reason.to_string(), message }));
                }
            }
        }
        Ok(pending)
    }

    /// Why not every gateway pod serves `routes` yet, if that is so.
    pub(super) async fn await_routes(
        &mut self,
        routes: &[Route<'_>],
        gateways: &Gateways<'_>,
    ) -> anyhow::Result<Option<Outcome>> {
        let Controller { prober, strictness, writer, .. } = self.controller;
        if let Some(outcome) =
            self.unaccepted(routes)?.or(writer.is_dry_run().then(not_accepted_yet))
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
        Ok(match prober.probe(&self.key, targets, HEAD_START) {
            ProbeStatus::Waiting(why) => Some(Outcome::Probing(why)),
            ProbeStatus::Passed => None,
        })
    }
}

fn not_accepted_yet() -> Outcome {
    Outcome::Probing(Some("no gateway has accepted its HTTPRoutes yet".to_owned()))
}
