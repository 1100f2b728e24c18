//! What one reconcile of a key leaves for the next. Losing it costs a write or a wait, no more.

use std::time::{Duration, Instant};

use mc_runtime::cache::ObjectVersion;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct SyncState {
    /// Since when, and why, the object is not as its tenant has asked.
    pub blocked: Option<(Instant, String)>,
    pub has_failed: bool,
    pub is_deletion_held: bool,
    /// The version of a pod that has been sent its binding.
    pub bound: Option<ObjectVersion>,
    /// See [`Step::Pause`](super::Step::Pause).
    pub paused_until: Option<Instant>,
    /// Since when a virtual node has had no pod.
    pub idle_since: Option<Instant>,
}

impl SyncState {
    /// A failure that has lasted this long no longer counts as transient.
    pub(crate) const LASTING: Duration = Duration::from_secs(3);

    /// Whether the last create may have failed because its name is taken. The caches hold only our
    /// copies, so only a live read would show the other object.
    pub(crate) fn may_have_conflict(&self) -> bool {
        self.has_failed || self.blocked.is_some()
    }

    /// Whether the object is rejected, or has been failing for a while.
    pub(crate) fn is_stuck(&self, now: Instant) -> bool {
        let has_lasted = |since: Instant| now.saturating_duration_since(since) >= Self::LASTING;
        self.blocked.as_ref().is_some_and(|(since, _)| !self.has_failed || has_lasted(*since))
    }
}
