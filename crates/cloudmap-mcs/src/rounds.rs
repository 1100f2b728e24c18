//! The keys of a queue whose work comes in rounds, as heartbeats and claims do.

use std::fmt;

use mc_runtime::queue::Key;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Job {
    /// Enqueues the round on time, so that a failed one does not back off past its deadline.
    Tick,
    Round,
}

impl Key for Job {}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tick => "timer",
            Self::Round => "round",
        })
    }
}
