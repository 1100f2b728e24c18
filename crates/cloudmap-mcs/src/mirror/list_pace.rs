//! When to list the account's namespaces and services again. All clusters share the account's rate
//! limits, so the lists are quick only while they are likely to show something new.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Mirror;
use super::lists::List;

/// Polling at this pace takes half of the rate limit of ListNamespaces, and leaves the rest
/// to exports.
pub(super) const SHORTEST_LIST_INTERVAL: Duration = Duration::from_secs(4);

/// For how long a list stays quick after a sign of news, since it may lag behind that sign.
const QUICK_TIME: Duration = Duration::from_secs(30);

/// When each list last had a sign of news.
#[derive(Default)]
pub(super) struct Signs {
    namespaces: Mutex<Option<Instant>>,
    account: Mutex<Option<Instant>>,
}

fn is_recent(sign: Option<Instant>) -> bool {
    sign.is_some_and(|at| at.elapsed() < QUICK_TIME)
}

impl Mirror {
    /// Call it when Cloud Map may have gained or lost a namespace.
    pub(super) fn expect_other_namespaces(&self) {
        if !is_recent(self.signs.namespaces.lock().replace(Instant::now())) {
            self.polls.enqueue(List::Namespaces);
        }
    }

    /// Call it when Cloud Map may have gained or lost a service.
    pub(super) fn expect_other_services(&self) {
        if !is_recent(self.signs.account.lock().replace(Instant::now())) {
            self.polls.enqueue(List::Account);
        }
    }

    pub(super) fn namespaces_interval(&self) -> Duration {
        self.interval(*self.signs.namespaces.lock(), self.cloud_map.namespaces_interval())
    }

    pub(super) fn account_interval(&self) -> Duration {
        self.interval(*self.signs.account.lock(), self.cloud_map.account_interval())
    }

    fn interval(&self, sign: Option<Instant>, at_rest: Duration) -> Duration {
        // AWS's controller gives no sign of its new exports.
        let is_quick = is_recent(sign) || self.state.lock().1.unannounced.has_unrecorded();
        self.pace.poll_interval.max(if is_quick { Duration::ZERO } else { at_rest })
    }
}
