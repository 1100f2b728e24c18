//! Our announce on one connection to the leader, and the last heartbeat that got through to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use antrea_mc_api::{TOUCHED, TWIN_SAW};
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, CacheError, Cached, Meta, Projection};
use serde::de::IgnoredAny;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::claim::{Announce, CLAIM, Receipt};

/// For how long after a heartbeat we may write exports. Another cluster can take our place only
/// after a longer silence.
const EXPORT_VALIDITY: Duration = Duration::from_secs(25);

/// How long an import waits for a heartbeat before it goes on without one.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct HeartbeatState {
    pub(crate) announces: Cache<Announce>,
    key: ObjectKey,
    /// The last heartbeat that got through. It is cleared when the connection's caches can no
    /// longer be trusted to match the leader.
    last: watch::Sender<Option<Heartbeat>>,
    is_requested: AtomicBool,
    enqueue_membership: Box<dyn Fn() + Send + Sync>,
}

#[derive(Clone)]
pub(crate) struct Heartbeat {
    pub receipt: Receipt,
    pub process: String,
    /// The announce's resourceVersion after this heartbeat.
    pub version: u64,
    pub sent: Instant,
}

impl HeartbeatState {
    pub(crate) fn new(
        announces: Cache<Announce>,
        key: ObjectKey,
        enqueue_membership: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let (last, is_requested) = Default::default();
        Self {
            announces,
            key,
            last,
            is_requested,
            enqueue_membership: Box::new(enqueue_membership),
        }
    }

    pub(crate) fn announce(&self) -> Option<Arc<Cached<Announce>>> {
        self.announces.get(&self.key).ok()?
    }

    pub(crate) async fn fetch_announce(&self) -> Result<Option<Cached<Announce>>, CacheError> {
        self.announces.fetch(&self.key).await
    }

    /// Whether the announce is there, and no other cluster can have taken it.
    pub(crate) fn is_accepted(&self) -> bool {
        self.last.borrow().as_ref().zip(self.announce()).is_some_and(|(ours, announce)| {
            announce.current_claim().is_none_or(|claim| claim.process == ours.process)
                && !announce.is_deleting
                && ours.sent.elapsed() < EXPORT_VALIDITY
        })
    }

    /// Fails if the leader lacks a heartbeat that it has taken on this connection.
    pub(crate) async fn verify(self: Arc<Self>) -> Result<(), String> {
        self.compare().await
    }

    /// Asks the leader whether it still has our last heartbeat, and so all that came before it.
    pub(crate) async fn is_remembered(&self) -> bool {
        let has_beaten = || self.last.borrow().is_some();
        // Check again afterwards: the connection may have been retired during the read.
        has_beaten() && self.compare().await.is_ok() && has_beaten()
    }

    async fn compare(&self) -> Result<(), String> {
        let Some(last) = self.last.borrow().clone() else { return Ok(()) };
        let live = self.fetch_announce().await.map_err(|error| error.to_string())?;
        if live.is_some_and(|live| !live.is_deleting && last.receipt.is_honoured_by(&live)) {
            return Ok(());
        }
        self.request();
        Err("the leader no longer has this member's last heartbeat".to_owned())
    }

    /// Waits briefly for a heartbeat that the leader has stored after all of `objects`.
    pub(crate) async fn await_one_after<P>(&self, objects: &[Arc<Cached<P>>]) {
        let versions = objects.iter().flat_map(|object| object.target.resource_version.parse());
        let newest: u64 = versions.max().unwrap_or(0);
        let mut heartbeats = self.last.subscribe();
        let wait = async {
            while heartbeats.borrow_and_update().as_ref().is_some_and(|it| it.version < newest) {
                self.request();
                let _ = heartbeats.changed().await;
            }
        };
        let _ = timeout(HEARTBEAT_TIMEOUT, wait).await;
    }

    /// Requests that the next heartbeat be sent now.
    pub(crate) fn request(&self) {
        self.is_requested.store(true, Ordering::Relaxed);
        (self.enqueue_membership)();
    }

    pub(crate) fn has_request(&self) -> bool {
        self.is_requested.load(Ordering::Relaxed)
    }

    pub(crate) fn take_request(&self) -> bool {
        self.is_requested.swap(false, Ordering::Relaxed)
    }

    pub(crate) fn note(&self, heartbeat: Option<Heartbeat>) {
        self.last.send_replace(heartbeat);
    }

    /// Stops reconciles in flight from taking a missing import on this connection for a withdrawal.
    pub(crate) fn retire(&self) {
        self.note(None);
    }
}

impl Projection for Announce {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn project(meta: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        let annotation = |name| meta.annotations.get(name).cloned();
        Ok(Self {
            uid: meta.uid.clone(),
            is_deleting: meta.deletion_timestamp.is_some(),
            touched: annotation(TOUCHED).unwrap_or_default(),
            claim: annotation(CLAIM).and_then(|text| serde_json::from_str(&text).ok()),
            twin_saw: annotation(TWIN_SAW),
        })
    }
}
