//! Asks each gateway pod whether it has an Ingress's routes yet. Nothing else shows that.

mod gateway_api;
mod request;
mod targets;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use mc_core::ObjectKey;
use mc_runtime::queue::Queue;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};

pub(crate) use self::gateway_api::GatewayPods;
use self::targets::ProbeTarget;
pub(crate) use self::targets::{ProbeInput, Slice, Strictness};

const FIRST_PAUSE: Duration = Duration::from_millis(50);

/// A failure within this time only means that the gateway is catching up, so it is not reported.
const GRACE: Duration = Duration::from_secs(2);

/// How many connections may be open at once.
const CONNECTIONS: usize = 64;

static PROBES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    mc_runtime::counter("mc_ingress_probes_total", "Probes of gateway pods.", &["result"])
});

pub(crate) enum ProbeStatus {
    Passed,
    /// The text names the failing pod and its error, once a failure has outlasted `GRACE`.
    Waiting(Option<String>),
}

pub(crate) struct Prober {
    shared: Arc<Shared>,
    probes: Mutex<HashMap<ObjectKey, BTreeMap<ProbeTarget, Probe>>>,
}

struct Shared {
    queue: Queue<ObjectKey>,
    longest_pause: Duration,
    connections: Semaphore,
}

/// The task that probes one target until it passes. Dropping this ends it.
struct Probe {
    task: AbortHandle,
    finding: Arc<Mutex<Finding>>,
}

/// A probe's latest result. `None` until it has passed, or has failed after `GRACE`.
type Finding = Option<Result<(), String>>;

impl Prober {
    pub(crate) fn new(queue: Queue<ObjectKey>, longest_pause: Duration) -> Self {
        let shared = Shared { queue, longest_pause, connections: Semaphore::new(CONNECTIONS) };
        Self { shared: Arc::new(shared), probes: Mutex::default() }
    }

    /// Probes exactly `targets` for `ingress`, and returns the result so far. The Ingress is
    /// enqueued whenever a target's result changes. A new target is first asked after `head_start`.
    pub(crate) fn probe(
        &self,
        ingress: &ObjectKey,
        targets: BTreeSet<ProbeTarget>,
        head_start: Duration,
    ) -> ProbeStatus {
        let mut all = self.probes.lock();
        let mut old = all.remove(ingress).unwrap_or_default();
        let resume = |target: ProbeTarget| {
            let probe =
                old.remove(&target).unwrap_or_else(|| self.start(ingress, &target, head_start));
            (target, probe)
        };
        let probes: BTreeMap<_, _> = targets.into_iter().map(resume).collect();
        let findings: Vec<_> = probes.values().map(|probe| probe.finding.lock().clone()).collect();
        if !probes.is_empty() {
            all.insert(ingress.clone(), probes);
        }
        if findings.iter().all(|finding| *finding == Some(Ok(()))) {
            return ProbeStatus::Passed;
        }
        ProbeStatus::Waiting(findings.into_iter().flatten().find_map(Result::err))
    }

    pub(crate) fn forget(&self, ingress: &ObjectKey) {
        self.probes.lock().remove(ingress);
    }

    fn start(&self, ingress: &ObjectKey, target: &ProbeTarget, head_start: Duration) -> Probe {
        let finding = Arc::default();
        let run = Arc::clone(&self.shared).run(
            ingress.clone(),
            target.clone(),
            head_start,
            Arc::clone(&finding),
        );
        Probe { task: tokio::spawn(run).abort_handle(), finding }
    }
}

impl Shared {
    async fn run(
        self: Arc<Self>,
        ingress: ObjectKey,
        target: ProbeTarget,
        head_start: Duration,
        finding: Arc<Mutex<Finding>>,
    ) {
        let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
        sleep(head_start).await;
        loop {
            let connection = self.connections.acquire().await;
            // Boxed, so that a waiting task is small.
            let result = Box::pin(request::send(&target))
                .await
                .map_err(|error| format!("{target}: {error}"));
            drop(connection);
            let passed = result.is_ok();
            PROBES.with_label_values(&[if passed { "ok" } else { "error" }]).inc();
            if (passed || began.elapsed() > GRACE)
                && finding.lock().replace(result.clone()) != Some(result)
            {
                self.queue.enqueue(ingress.clone());
            }
            if passed {
                return;
            }
            sleep(pause).await;
            pause = self.longest_pause.min(pause * 2);
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.task.abort();
    }
}
