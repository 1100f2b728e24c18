//! What `/readyz` answers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The parts that are not ready, each with its reason.
#[derive(Clone, Default)]
pub(crate) struct Health(Arc<Mutex<BTreeMap<String, Unready>>>);

struct Unready {
    reason: String,
    until: Option<Instant>,
}

impl Health {
    pub(crate) fn set_unready(&self, part: &str, reason: &str) {
        self.0.lock().insert(part.to_owned(), Unready { reason: reason.to_owned(), until: None });
    }

    /// Marks `part` unready for `time` only, since it may never be retried and seen to recover.
    pub(crate) fn set_unready_for(&self, part: &str, reason: &str, time: Duration) {
        let until = Some(Instant::now() + time);
        self.0.lock().insert(part.to_owned(), Unready { reason: reason.to_owned(), until });
    }

    pub(crate) fn set_ready(&self, part: &str) {
        self.0.lock().remove(part);
    }

    /// A line for each part that is not ready; empty when all are.
    pub(crate) fn complaints(&self) -> String {
        let mut parts = self.0.lock();
        parts.retain(|_, unready| unready.until.is_none_or(|until| Instant::now() < until));
        parts.iter().map(|(part, unready)| format!("{part}: {}\n", unready.reason)).collect()
    }
}
