//! The work queue. A key is queued once however often it is enqueued, is never reconciled twice at
//! a time, and is retried with backoff until it succeeds.

mod schedule;
#[cfg(test)]
mod tests;
mod workers;

use std::fmt::{self, Display};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use mc_core::ObjectKey;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use self::schedule::{Place, Schedule};
pub(crate) use self::workers::Workers;
pub use crate::error::{Pending, is_transient};
use crate::metrics;

/// Names a piece of work. It need not be a Kubernetes object.
pub trait Key: Clone + Eq + Hash + Display + Send + Sync + 'static {
    /// The key's fairness group. Groups take turns, so a busy one cannot starve the others.
    fn group(&self) -> &str {
        ""
    }
}

/// Namespaces take turns.
impl Key for ObjectKey {
    fn group(&self) -> &str {
        &self.namespace
    }
}

/// The key of a queue that has only one piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Singleton;

impl Key for Singleton {}

impl Display for Singleton {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("all")
    }
}

/// When to reconcile a key again after a success, unless it is enqueued sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Only when it is enqueued.
    AwaitChange,
    /// After this long. A one-pass command does not wait for it.
    Requeue(Duration),
}

/// A handle on a work queue; see [`Runtime::queue`](crate::Runtime::queue).
pub struct Queue<K>(Arc<Shared<K>>);

struct Shared<K> {
    name: &'static str,
    schedule: Mutex<Schedule<K>>,
    enqueued: Notify,
    /// The runtime's count of due and running keys.
    busy: watch::Sender<usize>,
}

impl<K> Clone for Queue<K> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<K: Key> Queue<K> {
    pub(crate) fn new(name: &'static str, busy: watch::Sender<usize>) -> Self {
        // Alerts need a counter to exist before it first moves.
        metrics::RECONCILES.with_label_values(&[name]);
        metrics::RECONCILE_ERRORS.with_label_values(&[name]);
        let schedule = Mutex::new(Schedule::new());
        Self(Arc::new(Shared { name, schedule, enqueued: Notify::new(), busy }))
    }

    /// Reconciles at most `limit` keys of one group at a time, so that a group whose reconciles
    /// hang cannot take every worker.
    pub fn with_group_limit(self, limit: usize) -> Self {
        self.0.schedule.lock().group_limit = limit.max(1);
        self
    }

    /// Makes `key` due now, even if it is backing off. If it is being reconciled, it becomes due
    /// when that reconcile ends.
    pub fn enqueue(&self, key: K) {
        self.update(|schedule| schedule.enqueue(key, Place::Last, Instant::now()));
        self.0.enqueued.notify_one();
    }

    /// Like `enqueue`, but ahead of the others of its group, unless it is due already. It is for
    /// finishing work that is under way before more is begun.
    pub fn enqueue_first(&self, key: K) {
        self.update(|schedule| schedule.enqueue(key, Place::First, Instant::now()));
        self.0.enqueued.notify_one();
    }

    /// Makes `key` due at `at`, or leaves it due sooner. A one-pass command does not wait for it.
    pub fn enqueue_at(&self, key: K, at: Instant) {
        self.update(|schedule| schedule.enqueue_at(key, at));
        self.0.enqueued.notify_one();
    }

    /// [`Queue::enqueue`] as a function to give to [`Cache::on_change`](crate::cache::Cache::on_change).
    pub fn enqueuer(&self) -> impl Fn(&K) + Clone + Send + Sync + use<K> {
        let queue = self.clone();
        move |key| queue.enqueue(key.clone())
    }

    fn update<T>(&self, change: impl FnOnce(&mut Schedule<K>) -> T) -> T {
        let mut schedule = self.0.schedule.lock();
        let before = schedule.due + schedule.running;
        let result = change(&mut schedule);
        let after = schedule.due + schedule.running;
        if after != before {
            self.0.busy.send_modify(|busy| *busy = *busy + after - before);
        }
        let depth = schedule.due.try_into().unwrap_or(i64::MAX);
        metrics::QUEUE_DEPTH.with_label_values(&[self.0.name]).set(depth);
        result
    }
}
