use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::{Instant, timeout};

use super::WriteError;
use crate::connect::CALL_TIMEOUT;
use crate::metrics;

/// How long a shutdown waits for writes in flight.
const DRAIN: Duration = Duration::from_millis(750);

/// Whether this process may write. Every write asks, since a process that was paused can
/// wake up in the middle of a reconcile, long after its lease has passed to another.
#[derive(Default)]
pub(crate) struct WriteGate {
    deadline: Mutex<Deadline>,
    /// Each write holds a read lock, so taking the write lock waits for the writes in flight.
    in_flight: RwLock<()>,
}

#[derive(Clone, Copy, Default)]
enum Deadline {
    #[default]
    Never,
    Until(Instant),
    Always,
}

impl WriteGate {
    pub(crate) fn allow(&self) {
        self.set(Deadline::Always);
    }

    pub(crate) fn allow_until(&self, end: Instant) {
        self.set(Deadline::Until(end));
    }

    /// When writing must stop, if it is allowed now and has a deadline.
    pub(crate) fn end(&self) -> Option<Instant> {
        match *self.deadline.lock() {
            Deadline::Until(end) if Instant::now() < end => Some(end),
            _ => None,
        }
    }

    /// Refuses further writes, and gives those in flight a moment to land.
    pub(crate) async fn revoke(&self) {
        self.set(Deadline::Never);
        let _ = timeout(DRAIN, self.in_flight.write()).await;
    }

    /// Runs `write` if it is allowed, for no longer than a call may take.
    pub(super) async fn guard<T>(&self, write: impl Future<Output = T>) -> Result<T, WriteError> {
        let _in_flight = self.in_flight.read().await;
        let always = matches!(*self.deadline.lock(), Deadline::Always);
        if !always && self.end().is_none() {
            return Err(WriteError::NotLeader);
        }
        under_deadline(write).await
    }

    fn set(&self, deadline: Deadline) {
        *self.deadline.lock() = deadline;
        metrics::LEADER.set(i64::from(!matches!(deadline, Deadline::Never)));
    }
}

pub(super) async fn under_deadline<T>(write: impl Future<Output = T>) -> Result<T, WriteError> {
    timeout(CALL_TIMEOUT, write).await.map_err(|_| WriteError::TimedOut)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn writes_pass_only_during_the_term() {
        let gate = WriteGate::default();
        let write = async || gate.guard(async {}).await;
        assert!(matches!(write().await, Err(WriteError::NotLeader)));

        gate.allow_until(Instant::now() + Duration::from_secs(10));
        assert!(write().await.is_ok());
        tokio::time::advance(Duration::from_secs(10)).await;
        assert!(matches!(write().await, Err(WriteError::NotLeader)));

        gate.allow();
        assert!(write().await.is_ok());
        gate.revoke().await;
        assert!(matches!(write().await, Err(WriteError::NotLeader)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_that_hangs_is_cut_off() {
        let gate = WriteGate::default();
        gate.allow();
        let outcome = gate.guard(std::future::pending::<()>()).await;
        assert!(matches!(outcome, Err(WriteError::TimedOut)));
    }
}
