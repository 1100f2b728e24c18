//! Which classes are served now: those whose CRDs exist and may be read.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mc_runtime::cache::Availability;
use parking_lot::Mutex;

use crate::api::Class;

pub(super) struct Outputs {
    /// The kinds that each class needs.
    kinds: Vec<(Class, Availability)>,
    first: Class,
    /// How long a leader goes on without a Lease that it asks for. `None` without an election.
    renew_deadline: Option<Duration>,
    /// From when each class's Leases are sure to be ours, if we lead.
    leased_from: Mutex<HashMap<Class, Instant>>,
}

impl Outputs {
    pub(super) fn new(
        kinds: Vec<(Class, Availability)>,
        first: Class,
        renew_deadline: Option<Duration>,
    ) -> Self {
        Self { kinds, first, renew_deadline, leased_from: Mutex::default() }
    }

    pub(super) fn serves(&self, class: Class) -> bool {
        self.kinds.iter().all(|(of, kind)| *of != class || kind.is_available())
    }

    pub(super) fn on_change(&self, enqueue: impl Fn() + Clone + Send + Sync + 'static) {
        self.kinds.iter().for_each(|(_, kind)| kind.on_change(enqueue.clone()));
    }

    /// The classes whose Leases to hold. The elector asks before each attempt.
    pub(super) fn to_lease(&self) -> Vec<Class> {
        let mut classes =
            Vec::from_iter(Class::ALL.into_iter().filter(|class| self.serves(*class)));
        if classes.is_empty() {
            classes.push(self.first);
        }
        let mut leased_from = self.leased_from.lock();
        let wait = self.renew_deadline.filter(|_| !leased_from.is_empty()).unwrap_or_default();
        for class in &classes {
            leased_from.entry(*class).or_insert(Instant::now() + wait);
        }
        classes
    }

    /// How long to leave alone a class whose CRDs came after we began to lead. If another controller
    /// has its Lease, we have stopped leading by then.
    pub(super) fn wait_for_lease(&self, class: Class) -> Option<Duration> {
        let deadline = self.renew_deadline?;
        let from = self.leased_from.lock().get(&class).copied();
        from.map_or(Some(deadline), |from| from.checked_duration_since(Instant::now()))
    }
}
