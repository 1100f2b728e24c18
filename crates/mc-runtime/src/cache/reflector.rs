//! The task that keeps one cache current, and reports its state to probes, logs and metrics.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::http::Request;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};

use super::source::Source;
use super::watcher::{Event, Events, RESTORED, Start, watcher};
use super::{CacheError, SyncStatus};
use crate::backoff::Backoff;
use crate::connect::{explain, in_time, is_denied, too_large};
use crate::health::Health;
use crate::metrics;
use crate::problems::Problems;

const RETRY: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(8) };

/// kube puts no deadline on a list.
const PAGE_TIMEOUT: Duration = Duration::from_secs(65);

/// A reopened watch may have no event for a long time, so one that has not failed for this long is
/// assumed to work.
const QUIET: Duration = Duration::from_secs(2);

/// How often an optional CRD or permission that is missing is looked for.
const LOOK_AGAIN: Duration = Duration::from_secs(5);

/// After this many failures in a row, about a minute, a 403 or a missing CRD is believed even
/// though the server is not ready.
const MAX_UNREADY_RETRIES: u32 = 12;

type OnEvent = Box<dyn Fn(Event) + Send + Sync>;

pub(super) struct Reflector {
    source: Arc<Source>,
    start: Start,
    on_event: OnEvent,
    health: Health,
    problems: Option<Problems>,
    /// The cache's name in probes and logs.
    part: String,
    failures: u32,
    was_synced: bool,
    /// Whether the next 403, or missing CRD, may count as there being no objects.
    believes_absence: bool,
    /// When the watch last could not be resumed.
    lost_at: Option<Instant>,
}

impl Reflector {
    /// Marks the process unready, and returns the task that will feed `on_event`.
    pub(super) fn start(
        source: Arc<Source>,
        start: Start,
        on_event: OnEvent,
        health: Health,
        problems: Option<Problems>,
    ) -> BoxFuture<'static, ()> {
        let owner = source.watch.owner.as_ref().map(|owner| format!(" of {owner}"));
        let part = format!("{} cache{}", source.watch.name, owner.unwrap_or_default());
        health.set_unready(&part, "not listed yet");
        report_synced(&source, false);
        let reflector = Self {
            source,
            start,
            on_event,
            health,
            problems,
            part,
            failures: 0,
            was_synced: false,
            believes_absence: false,
            lost_at: None,
        };
        reflector.run().boxed()
    }

    async fn run(mut self) {
        let source = Arc::clone(&self.source);
        loop {
            tokio::select! {
                // An event of the old watch would make the cache pass for synced again.
                biased;
                () = source.outdated.notified() => report_synced(&source, false),
                () = self.follow() => {}
            }
        }
    }

    async fn follow(&mut self) {
        let source = Arc::clone(&self.source);
        if source.watch.is_off {
            self.list_nothing();
            return std::future::pending().await;
        }
        if let Some(mut other) = source.watch.after.clone() {
            let _ = other.wait_for(|sync_status| *sync_status == SyncStatus::Synced).await;
        }
        loop {
            source.watch.kind.forget_discovery();
            match source.watch.kind.served(&source.client).await {
                Ok(Some(served)) => {
                    let requests = served.requests(&source.watch.namespace);
                    self.watch(watcher(Arc::clone(&source), requests, self.start)).await;
                }
                Ok(None) if source.watch.optional => self.treat_as_empty().await,
                Ok(None) => self.fail(&source.missing_crd().to_string(), true).await,
                Err(error) => {
                    let denied = is_denied(&error);
                    self.fail(&CacheError::from(error).to_string(), denied).await;
                }
            }
        }
    }

    /// Consumes `events`. Returns when the watch should restart from discovery.
    async fn watch(&mut self, mut events: Events) {
        let mut listing = true;
        loop {
            let event =
                match timeout(if listing { PAGE_TIMEOUT } else { QUIET }, events.next()).await {
                    Ok(Some(event)) => event,
                    Err(_) if !listing => {
                        self.believes_absence = false;
                        self.succeed();
                        let Some(event) = events.next().await else { return };
                        event
                    }
                    _ => return self.fail("the API server does not finish a list", false).await,
                };
            match event {
                Ok(Event::CaughtUp) => self.succeed(),
                Ok(event) => {
                    if matches!(event, Event::Init) {
                        metrics::CACHE_LISTS.with_label_values(&[&self.source.watch.name]).inc();
                    }
                    listing = matches!(event, Event::Init | Event::InitApply(_));
                    self.believes_absence &= !matches!(event, Event::Apply(_) | Event::Delete(_));
                    (self.on_event)(event);
                    if !listing {
                        self.source.availability.set(true);
                        self.succeed();
                    }
                }
                Err(error) => match error {
                    // A lost version is routine, so relist at once unless it keeps happening.
                    error if is_version_lost(&error) => {
                        let before = self.lost_at.replace(Instant::now());
                        if before.is_some_and(|at| at.elapsed() < RETRY.longest) {
                            sleep(RETRY.after(1)).await;
                        }
                        if !may_be_restored(&error) {
                            (self.on_event)(Event::Expired);
                        } else if let Some(relist) = &self.source.watch.relist {
                            relist.request();
                        }
                        return;
                    }
                    // The server answers 429 for a moment after a CRD is installed.
                    kube::Error::Api(status) if status.code == 429 && self.failures < 4 => {
                        self.back_off().await;
                    }
                    kube::Error::Api(status)
                        if status.code == 403 && self.source.watch.may_be_forbidden =>
                    {
                        return self.treat_as_empty().await;
                    }
                    // The CRD is gone, or no longer serves this version.
                    kube::Error::Api(status) if status.code == 404 => {
                        return sleep(RETRY.after(1)).await;
                    }
                    // A resumed watch would meet that event again, even once the object is gone.
                    error if too_large(&error).is_some() => {
                        return self.fail(&explain(&error), false).await;
                    }
                    error => self.fail(&explain(&error), is_denied(&error)).await,
                },
            }
        }
    }

    /// Treats a missing CRD or permission as an empty list, until it is time to look again.
    async fn treat_as_empty(&mut self) {
        // A starting API server refuses everybody and has no CRDs. So a 403 or a missing CRD is
        // believed only after `/readyz` has passed, or after `MAX_UNREADY_RETRIES` failures.
        if !self.believes_absence {
            self.believes_absence =
                self.is_server_ready().await || self.failures >= MAX_UNREADY_RETRIES;
            if !self.believes_absence {
                self.back_off().await;
            }
            return;
        }
        self.list_nothing();
        sleep(LOOK_AGAIN).await;
    }

    fn list_nothing(&mut self) {
        self.source.availability.set(false);
        self.source.may_lag.send_replace(false);
        self.source.objects.store(0, Ordering::Relaxed);
        [Event::Init, Event::InitDone].into_iter().for_each(&self.on_event);
        self.succeed();
    }

    async fn is_server_ready(&self) -> bool {
        let Ok(request) = Request::get("/readyz").body(Vec::new()) else { return false };
        in_time(self.source.client.request_text(request)).await.is_ok()
    }

    fn succeed(&mut self) {
        (self.failures, self.was_synced) = (0, true);
        let may_lag = *self.source.may_lag.borrow();
        if !may_lag && self.set_sync_status(SyncStatus::Synced) {
            self.health.set_ready(&self.part);
            self.problems.iter().for_each(|problems| problems.clear(&self.part));
        }
    }

    /// Reports `problem` and backs off. A cache that has synced before stays ready through an
    /// outage, and turns unready only if the problem `needs_a_person`.
    async fn fail(&mut self, problem: &str, needs_a_person: bool) {
        self.believes_absence = false;
        if needs_a_person || !self.was_synced {
            self.health.set_unready(&self.part, problem);
        }
        self.problems.iter().for_each(|problems| problems.report(&self.part, problem));
        self.set_sync_status(SyncStatus::Failing(problem.to_owned()));
        self.back_off().await;
    }

    async fn back_off(&mut self) {
        self.failures = self.failures.saturating_add(1);
        sleep(RETRY.after(self.failures)).await;
    }

    /// Returns whether the status changed.
    fn set_sync_status(&self, sync_status: SyncStatus) -> bool {
        let shared = &self.source;
        if *shared.sync_status.borrow() == sync_status {
            return false;
        }
        report_synced(shared, sync_status == SyncStatus::Synced);
        shared.sync_status.send_replace(sync_status);
        true
    }
}

/// Sets the synced gauge, except for caches of many clusters, which would share one series.
fn report_synced(source: &Source, synced: bool) {
    if source.watch.owner.is_none() {
        metrics::CACHE_SYNCED.with_label_values(&[&source.watch.name]).set(synced.into());
    }
}

/// Removes the gauge, so that a dropped cache of a remote cluster does not look stale.
impl Drop for Reflector {
    fn drop(&mut self) {
        let _ = metrics::CACHE_SYNCED.remove_label_values(&[&self.source.watch.name]);
    }
}

/// Whether our resource version is too old, or may predate a restore; see [`watcher()`].
fn is_version_lost(error: &kube::Error) -> bool {
    may_be_restored(error) || matches!(error, kube::Error::Api(status) if status.code == 410)
}

fn may_be_restored(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status)
        if status.reason == RESTORED
            || status.message.contains("Too large resource version"))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use axum::http::Response;
    use k8s_openapi::api::core::v1::ConfigMap;
    use kube::Client;
    use kube::client::Body;
    use serde_json::json;

    use super::*;
    use crate::Kind;
    use crate::cache::Watch;

    /// In which second a watch that is always refused first counts as empty, on a server that is
    /// ready from the second `ready_at`.
    async fn empty_after(ready_at: u64) -> u64 {
        let began = Instant::now();
        let answer = move |request: Request<Body>| async move {
            let is_ready = request.uri() == "/readyz" && began.elapsed().as_secs() >= ready_at;
            let code = if is_ready { 200 } else { 403 };
            let body = Body::from(json!({"kind": "Status", "code": code}).to_string().into_bytes());
            Ok::<_, Infallible>(Response::builder().status(code).body(body).unwrap())
        };
        let watch = Watch::of(Kind::built_in::<ConfigMap>()).if_permitted();
        let source = Arc::new(Source::new(Client::new(tower::service_fn(answer), ""), watch));
        let mut sync_status = source.sync_status.subscribe();
        let ignore = Box::new(drop);
        tokio::spawn(Reflector::start(source, Start::WithList, ignore, Health::default(), None));
        sync_status.wait_for(|sync_status| *sync_status == SyncStatus::Synced).await.unwrap();
        began.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_counts_as_empty_only_from_a_server_that_is_ready() {
        assert_eq!(empty_after(0).await, 0);
        assert!((10..=18).contains(&empty_after(10).await));
        assert!((45..=65).contains(&empty_after(u64::MAX).await));
    }
}
