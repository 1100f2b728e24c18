//! Keeps this cluster's heartbeat in Cloud Map, and reads those of the other clusters.

mod silence;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use mc_core::model::{ClusterId, Identity};
use mc_runtime::queue::{Action, Queue};
use mc_runtime::{KeyGauge, Runtime, mcs};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

pub(crate) use self::silence::Livenesses;
use self::silence::{BEATS_PER_TIMEOUT, Listener};
use crate::cloudmap::{CloudMap, Error, InstanceChange, or_empty};
use crate::context::Context;
use crate::format::Heartbeat;
use crate::rounds::Job;

/// A restart or a failover of an operator can take about this long.
const SHORTEST_SAFE_TIMEOUT: Duration = Duration::from_secs(30);

/// The clusters' liveness, shared with the importer. `None` until the first attempt to read it.
#[derive(Clone)]
pub(crate) struct SharedLivenesses(Arc<Mutex<Option<Livenesses>>>);

impl SharedLivenesses {
    pub(crate) fn get(&self) -> Option<Livenesses> {
        self.0.lock().clone()
    }
}

struct HeartbeatController {
    context: Arc<Context>,
    /// Has its own rate limits. A beat that waited behind a burst of endpoint writes would be so
    /// late that this cluster looked dead.
    cloud_map: CloudMap,
    /// The identity of our last heartbeat.
    last_identity: Mutex<Option<Identity>>,
    /// `None` if heartbeats are off in this cluster.
    timeout: Option<Duration>,
    dry_run: bool,
    queue: Queue<Job>,
    listener: Mutex<Listener>,
    livenesses: SharedLivenesses,
    silent: KeyGauge<ClusterId>,
    /// Whether Cloud Map has refused the last round.
    is_refused: AtomicBool,
    /// How many writes have succeeded since the last refusal.
    beats_in_a_row: AtomicU32,
}

pub(crate) fn set_up(
    runtime: &mut Runtime,
    context: &Arc<Context>,
    timeout: Option<Duration>,
) -> SharedLivenesses {
    if timeout.is_some_and(|timeout| timeout < SHORTEST_SAFE_TIMEOUT) {
        warn!("with --heartbeat-timeout under 30s, a mere restart can look like a cluster's death");
    }
    let livenesses =
        SharedLivenesses(Arc::new(Mutex::new(timeout.is_none().then(Livenesses::default))));
    let queue = runtime.queue("heartbeat");
    queue.enqueue(Job::Tick);
    context.id_ownership.on_change({
        let queue = queue.clone();
        move || queue.enqueue(Job::Round)
    });
    let heart = HeartbeatController {
        context: Arc::clone(context),
        cloud_map: context.cloud_map.with_own_limits(),
        last_identity: Mutex::default(),
        timeout,
        dry_run: runtime.writer().is_dry_run(),
        queue: queue.clone(),
        listener: Mutex::default(),
        livenesses: livenesses.clone(),
        silent: mcs::silent_peers(),
        is_refused: false.into(),
        beats_in_a_row: 0.into(),
    };
    runtime.work(&queue, 2, Arc::new(heart), HeartbeatController::run);
    livenesses
}

impl HeartbeatController {
    async fn run(self: Arc<Self>, job: Job) -> anyhow::Result<Action> {
        if job == Job::Tick {
            self.queue.enqueue(Job::Round);
            let interval = self.timeout.map(|timeout| timeout / BEATS_PER_TIMEOUT);
            return Ok(interval.map_or(Action::AwaitChange, Action::Requeue));
        }
        let identity = self.context.properties.identity()?;
        // The heartbeat under this id may be another cluster's.
        let holds_id = self.context.id_ownership.check(&identity).is_ok();
        let outcome = match self.timeout {
            Some(timeout) => self.round(identity, timeout, holds_id).await,
            None if holds_id => {
                let withdrawn = self.withdraw(&identity).await;
                self.tell_exporters(&withdrawn);
                withdrawn
            }
            None => Ok(()),
        };
        match outcome {
            // Heartbeats are on by default, so a role that lacks the right is no error.
            Err(error) if error.is_refusal() => {
                if !self.is_refused.swap(true, Ordering::Relaxed) && self.timeout.is_some() {
                    warn!("this cluster keeps no heartbeat, and drops no dead cluster: {error}");
                }
            }
            outcome => {
                outcome?;
                self.is_refused.fetch_and(!holds_id, Ordering::Relaxed);
            }
        }
        Ok(Action::AwaitChange)
    }

    async fn round(
        &self,
        identity: Identity,
        timeout: Duration,
        holds_id: bool,
    ) -> Result<(), Error> {
        let heard = self.listen(&identity, timeout).await;
        if heard.as_ref().is_err_and(Error::is_refusal) {
            self.listener.lock().give_up();
        }
        self.tell_importers();
        if !holds_id {
            self.listener.lock().interrupt();
            return heard;
        }
        let beat = self.beat(&identity, timeout).await;
        self.tell_exporters(&beat);
        if beat.as_ref().is_err_and(Error::is_refusal) {
            // An earlier heartbeat would raise the other clusters' alerts. This may be refused too.
            let _ = self.withdraw(&identity).await;
        }
        heard.and(beat).inspect_err(|_| self.listener.lock().interrupt())?;
        let former = self.last_identity.lock().clone().filter(|last| *last != identity);
        if let Some(former) = former {
            self.withdraw(&former).await?;
        }
        *self.last_identity.lock() = Some(identity);
        Ok(())
    }

    async fn listen(&self, identity: &Identity, timeout: Duration) -> Result<(), Error> {
        let (cloud_map, service) = (&self.cloud_map, Heartbeat::service());
        let found = match cloud_map.find_namespace(&service.namespace, Instant::now()).await? {
            Some(namespace) => or_empty(cloud_map.discover(&namespace, &service.name, &[]).await)?,
            None => Default::default(),
        };
        let beats = found.instances.iter().filter_map(|(_, found)| Heartbeat::read(found).ok());
        let clocks = (Instant::now(), Timestamp::now().as_millisecond());
        self.listener.lock().hear(identity, timeout, beats.collect(), clocks);
        Ok(())
    }

    async fn beat(&self, identity: &Identity, timeout: Duration) -> Result<(), Error> {
        // A dry run skips the beat. Each one is a change, so `diff` would never be clean.
        if self.dry_run {
            return Ok(());
        }
        let cloud_map = &self.cloud_map;
        let service =
            &cloud_map.ensure_service(&Heartbeat::service(), &identity.clusterset).await?;
        let (owner, at) = (identity.clone(), Timestamp::now().as_millisecond());
        let (id, new) = (&Heartbeat::id(identity), Some(&Heartbeat { owner, at, timeout }));
        cloud_map.change(&InstanceChange { service, id, old: None, new }).await
    }

    /// Removes a heartbeat left by an earlier process or identity, which would make it look dead.
    async fn withdraw(&self, identity: &Identity) -> Result<(), Error> {
        let (cloud_map, id) = (&self.cloud_map, &Heartbeat::id(identity));
        let found = cloud_map.find_service(&Heartbeat::service(), Instant::now()).await?;
        let Some(service) = &found else { return Ok(()) };
        let listed = or_empty(cloud_map.list_instances(service).await)?;
        match listed.iter().find(|(listed, _)| listed == id) {
            Some(beat) => cloud_map.deregister(service, beat).await,
            None => Ok(()),
        }
    }

    /// An old heartbeat that we may not touch would look like our death, so the records disown it.
    fn tell_exporters(&self, write: &Result<(), Error>) {
        if self.dry_run || write.as_ref().is_err_and(|error| !error.is_refusal()) {
            return;
        }
        let is_refused = write.is_err();
        // Importers read the records sooner than the heartbeats, so they get a timeout to catch up.
        if is_refused {
            self.beats_in_a_row.store(0, Ordering::Relaxed);
        } else if self.beats_in_a_row.fetch_add(1, Ordering::Relaxed) < BEATS_PER_TIMEOUT {
            return;
        }
        if self.context.is_heartbeat_refused.lock().replace(is_refused) != Some(is_refused) {
            self.context.mirror.enqueue_all();
        }
    }

    fn tell_importers(&self) {
        let now = self.listener.lock().livenesses();
        let before = self.livenesses.0.lock().replace(now.clone());
        if before.as_ref() == Some(&now) {
            return;
        }
        let before = before.unwrap_or_default();
        let (before, now) = (before.stopped(), now.stopped());
        for cluster in now.iter().filter(|cluster| !before.contains(cluster)) {
            self.silent.set(cluster, true);
            warn!(%cluster, "its heartbeat has stopped, so its endpoints may be dropped; if it is gone for good, run `leave` for it");
        }
        for cluster in before.iter().filter(|cluster| !now.contains(cluster)) {
            self.silent.set(cluster, false);
            info!(%cluster, "its heartbeat is no longer silent");
        }
        self.context.mirror.enqueue_all();
    }
}
