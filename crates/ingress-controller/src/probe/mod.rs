//! Asks each gateway pod whether it has an Ingress's routes yet. Nothing else shows that.

mod gateway_api;
mod request;
mod targets;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use http::Response;
use mc_core::ObjectKey;
use mc_runtime::queue::Queue;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};

pub(crate) use self::gateway_api::GatewayPods;
pub(crate) use self::targets::{ProbeInput, ProbeTarget, Slice, Strictness};
use crate::api::HASH_HEADER;

const FIRST_PAUSE: Duration = Duration::from_millis(50);

/// A failure within this time only means that the gateway is catching up, so it is not reported.
const GRACE: Duration = Duration::from_secs(2);

/// How many connections may be open at once.
const CONNECTIONS: usize = 64;

static PROBES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    mc_runtime::counter("mc_ingress_probes_total", "Probes of gateway pods.", &["result"])
});

#[derive(PartialEq)]
pub(crate) enum ProbeStatus {
    Passed,
    /// The text names the failing pod and its error, once a failure has outlasted `GRACE`.
    Waiting(Option<String>),
}

pub(crate) struct Prober(Arc<Shared>);

struct Shared {
    queue: Queue<ObjectKey>,
    longest_pause: Duration,
    connections: Semaphore,
    /// Each Ingress's, in the order of their targets.
    probes: Mutex<HashMap<ObjectKey, Vec<Probe>>>,
}

/// The task that probes one target until it passes. Dropping this ends it.
struct Probe {
    target: Arc<ProbeTarget>,
    task: AbortHandle,
    /// Its latest result. `None` until it has passed, or has failed after `GRACE`.
    finding: Option<Result<(), String>>,
}

impl Prober {
    pub(crate) fn new(queue: Queue<ObjectKey>, longest_pause: Duration) -> Self {
        let (connections, probes) = (Semaphore::new(CONNECTIONS), Mutex::default());
        Self(Arc::new(Shared { queue, longest_pause, connections, probes }))
    }

    /// Probes exactly `targets` for `ingress`, and returns the result so far. The Ingress is
    /// enqueued whenever that changes. A new target is first asked after `head_start`.
    pub(crate) fn probe(
        &self,
        ingress: &ObjectKey,
        targets: BTreeSet<ProbeTarget>,
        head_start: Duration,
    ) -> ProbeStatus {
        let mut all = self.0.probes.lock();
        let mut old = all.remove(ingress).unwrap_or_default().into_iter().peekable();
        let mut probes = Vec::with_capacity(targets.len());
        for target in targets {
            while old.next_if(|probe| *probe.target < target).is_some() {}
            let resumed = old.next_if(|probe| *probe.target == target);
            probes.push(resumed.unwrap_or_else(|| self.start(ingress, target.into(), head_start)));
        }
        let status = status(&probes);
        if !probes.is_empty() {
            all.insert(ingress.clone(), probes);
        }
        status
    }

    pub(crate) fn forget(&self, ingress: &ObjectKey) {
        self.0.probes.lock().remove(ingress);
    }

    /// Whether one probe passes.
    pub(crate) async fn passes(&self, target: &ProbeTarget) -> bool {
        self.0.check(target).await.is_ok()
    }

    /// Whether the answer to one probe has the hash, which only our route can have given it.
    pub(crate) async fn has_route(&self, target: &ProbeTarget) -> bool {
        let response = self.0.send(target).await;
        response.is_ok_and(|it| it.headers().get(HASH_HEADER).is_some_and(|it| *it == target.hash))
    }

    fn start(&self, ingress: &ObjectKey, target: Arc<ProbeTarget>, head_start: Duration) -> Probe {
        let run = Arc::clone(&self.0).run(ingress.clone(), Arc::clone(&target), head_start);
        Probe { target, task: tokio::spawn(run).abort_handle(), finding: None }
    }
}

fn status(probes: &[Probe]) -> ProbeStatus {
    if probes.iter().all(|probe| probe.finding == Some(Ok(()))) {
        return ProbeStatus::Passed;
    }
    ProbeStatus::Waiting(probes.iter().find_map(|probe| probe.finding.clone()?.err()))
}

impl Shared {
    async fn send(&self, target: &ProbeTarget) -> anyhow::Result<Response<()>> {
        let _connection = self.connections.acquire().await;
        // Boxed, so that a waiting task is small.
        Box::pin(request::send(target)).await
    }

    async fn check(&self, target: &ProbeTarget) -> Result<(), String> {
        let response = self.send(target).await;
        let result = response.and_then(|it| request::check(&it, &target.hash, target.strictness));
        PROBES.with_label_values(&[if result.is_ok() { "ok" } else { "error" }]).inc();
        result.map_err(|error| format!("{target}: {error}"))
    }

    async fn run(
        self: Arc<Self>,
        ingress: ObjectKey,
        target: Arc<ProbeTarget>,
        head_start: Duration,
    ) {
        let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
        sleep(head_start).await;
        loop {
            let result = self.check(&target).await;
            let passed = result.is_ok();
            if passed || began.elapsed() > GRACE {
                self.record(&ingress, &target, result);
            }
            if passed {
                return;
            }
            sleep(pause).await;
            pause = self.longest_pause.min(pause * 2);
        }
    }

    fn record(&self, ingress: &ObjectKey, target: &Arc<ProbeTarget>, result: Result<(), String>) {
        let mut all = self.probes.lock();
        let Some(probes) = all.get_mut(ingress) else { return };
        let Ok(at) = probes.binary_search_by(|probe| probe.target.cmp(target)) else { return };
        let before = status(probes);
        probes[at].finding = Some(result);
        if status(probes) != before {
            self.queue.enqueue_first(ingress.clone());
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.task.abort();
    }
}
