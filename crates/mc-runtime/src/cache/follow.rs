//! The task that keeps one cache current, and tells the world how that is going.

use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::Api;
use kube::runtime::watcher::{self, Event};
use tokio::time::{sleep, timeout};

use super::{Cache, Progress, Projection, RawObject};
use crate::backoff::Backoff;
use crate::connect::{explain, is_denied};
use crate::health::Health;
use crate::metrics;
use crate::problems::Problems;

const RETRY: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(8) };

/// A page is held whole while it is decoded, so small pages keep the peak memory low.
const PAGE_SIZE: u32 = 100;

/// kube puts no deadline on a list.
const PAGE_TIMEOUT: Duration = Duration::from_secs(65);

/// kube does not say when a watch has been opened again. One that has not failed for this
/// long is taken to work.
const QUIET: Duration = Duration::from_secs(2);

struct Follower<P> {
    cache: Cache<P>,
    health: Health,
    problems: Option<Problems>,
    /// How the cache is called in probes and logs.
    part: String,
    failures: u32,
}

impl<P: Projection> Cache<P> {
    /// Marks the process unready, and returns the task that will fill the cache.
    pub(crate) fn follow(
        &self,
        health: Health,
        problems: Option<Problems>,
    ) -> impl Future<Output = ()> + use<P> {
        let part = format!("{} cache", self.0.watch.name);
        health.set_unready(&part, "not listed yet");
        metrics::CACHE_SYNCED.with_label_values(&[self.0.watch.name]).set(0);
        Follower { cache: self.clone(), health, problems, part, failures: 0 }.run()
    }
}

impl<P: Projection> Follower<P> {
    async fn run(mut self) {
        // With the demand known beforehand, one list serves every key.
        if let Some(mut demand) = self.cache.0.watch.demand.clone() {
            let _ = demand.wait_for(|progress| *progress == Progress::Synced).await;
        }
        loop {
            self.cache.0.watch.kind.forget_discovery();
            match self.cache.served().await {
                Ok(served) => {
                    self.watch(Api::all_with(self.cache.0.client.clone(), &served.resource)).await;
                }
                Err(error) => self.fail(&error.to_string(), true).await,
            }
        }
    }

    /// Returns when it is best to start over from discovery.
    async fn watch(&mut self, api: Api<RawObject>) {
        let mut config = watcher::Config::default().page_size(PAGE_SIZE);
        config.label_selector.clone_from(&self.cache.0.watch.labels);
        config.field_selector.clone_from(&self.cache.0.watch.fields);
        let mut events = pin!(watcher::watcher(api, config));
        let mut listing = true;
        loop {
            let event =
                match timeout(if listing { PAGE_TIMEOUT } else { QUIET }, events.next()).await {
                    Ok(Some(event)) => event,
                    Err(_) if !listing => {
                        self.succeed();
                        let Some(event) = events.next().await else { return };
                        event
                    }
                    _ => return self.fail("the API server does not finish a list", false).await,
                };
            match event {
                Ok(event) => {
                    listing = matches!(event, Event::Init | Event::InitApply(_));
                    self.cache.update(|store| store.on_event(event));
                    if !listing {
                        self.succeed();
                    }
                }
                Err(error) => match cause(error) {
                    // Our version has expired. That is routine, and kube lists again.
                    kube::Error::Api(status) if status.code == 410 => sleep(RETRY.after(1)).await,
                    // The server says this for a moment after a CRD is installed.
                    kube::Error::Api(status) if status.code == 429 && self.failures < 4 => {
                        self.back_off().await;
                    }
                    // The CRD is gone, or no longer serves this version.
                    kube::Error::Api(status) if status.code == 404 => {
                        return sleep(RETRY.after(1)).await;
                    }
                    error => self.fail(&explain(&error), is_denied(&error)).await,
                },
            }
        }
    }

    fn succeed(&mut self) {
        self.failures = 0;
        if self.set_progress(Progress::Synced) {
            self.health.set_ready(&self.part);
            self.problems.iter().for_each(|problems| problems.clear(&self.part));
        }
    }

    /// An API server that is merely away leaves a synced process ready: only what
    /// `needs_a_person` takes that back.
    async fn fail(&mut self, problem: &str, needs_a_person: bool) {
        if needs_a_person || self.cache.0.store.lock().is_unlisted() {
            self.health.set_unready(&self.part, problem);
        }
        self.problems.iter().for_each(|problems| problems.report(&self.part, problem));
        self.set_progress(Progress::Failing(problem.to_owned()));
        self.back_off().await;
    }

    async fn back_off(&mut self) {
        self.failures = self.failures.saturating_add(1);
        sleep(RETRY.after(self.failures)).await;
    }

    /// Returns whether that was news.
    fn set_progress(&self, progress: Progress) -> bool {
        let shared = &self.cache.0;
        if *shared.progress.borrow() == progress {
            return false;
        }
        let synced = progress == Progress::Synced;
        metrics::CACHE_SYNCED.with_label_values(&[shared.watch.name]).set(synced.into());
        shared.progress.send_replace(progress);
        true
    }
}

fn cause(error: watcher::Error) -> kube::Error {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => error,
        watcher::Error::WatchError(status) => kube::Error::Api(status),
        other @ watcher::Error::NoResourceVersion => kube::Error::Service(other.into()),
    }
}
