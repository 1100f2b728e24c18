//! Our recent writes to Cloud Map, kept until its lagging reads show them.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use mc_core::ObjectKey;
use mc_core::model::Identity;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::format::{Audience, Instance, InstanceId, Instances};

/// A write that reads still do not show after this long has been undone by somebody else.
const MEMORY: Duration = Duration::from_secs(90);

/// If reads still show an instance this long after an unawaited deregistration, it may have failed.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Expectations(Mutex<HashMap<ObjectKey, BTreeMap<InstanceId, Write>>>);

struct Write {
    at: Instant,
    /// `None` for a deregistration.
    outcome: Option<Box<Instance>>,
    /// The instance's owner, if this is a deregistration that was not awaited.
    unconfirmed: Option<Identity>,
}

fn record_in_doubt(owner: &Identity) -> Instance {
    Instance::InDoubt(owner.clone(), Audience::OnlyUs)
}

impl Expectations {
    pub(super) fn note(&self, key: &ObjectKey, id: &InstanceId, outcome: Option<Instance>) {
        let write = Write { at: Instant::now(), outcome: outcome.map(Box::new), unconfirmed: None };
        self.0.lock().entry(key.clone()).or_default().insert(id.clone(), write);
    }

    /// Notes a deregistration that Cloud Map has accepted, and that may yet fail.
    pub(super) fn note_unconfirmed(&self, key: &ObjectKey, id: &InstanceId, owner: &Identity) {
        let write = Write { at: Instant::now(), outcome: None, unconfirmed: Some(owner.clone()) };
        self.0.lock().entry(key.clone()).or_default().insert(id.clone(), write);
    }

    /// Marks each unawaited deregistration as in doubt, so that it is repeated and awaited.
    pub(super) fn invalidate_unconfirmed(&self, key: &ObjectKey) {
        for write in self.0.lock().get_mut(key).into_iter().flat_map(BTreeMap::values_mut) {
            if let Some(owner) = write.unconfirmed.take() {
                write.outcome = Some(Box::new(record_in_doubt(&owner)));
            }
        }
    }

    /// Forgets the writes that are old, or that discovery, the slowest of reads, now `shows`.
    pub(super) fn settle(&self, key: &ObjectKey, shows: Option<&Instances>) {
        let mut expectations = self.0.lock();
        let Some(writes) = expectations.get_mut(key) else { return };
        writes.retain(|id, write| {
            // A read that lacks a record may predate its registration, so it proves no removal. If
            // we then trusted a later read that has the record, we would not register it when its
            // id is wanted again.
            let provable = write.outcome.is_some() || !id.is_record();
            let shown =
                provable && shows.is_some_and(|shows| shows.get(id) == write.outcome.as_deref());
            !shown && write.at.elapsed() < MEMORY
        });
        if writes.is_empty() {
            expectations.remove(key);
        }
    }

    /// `read`, as it will be once it has caught up with our writes.
    pub(super) fn correct(&self, key: &ObjectKey, mut read: Instances) -> Instances {
        for (id, write) in self.0.lock().get(key).into_iter().flatten() {
            let overdue = write.at.elapsed() >= GRACE && read.contains_key(id);
            let invalidate = write.unconfirmed.as_ref().filter(|_| overdue).map(record_in_doubt);
            match write.outcome.as_deref().cloned().or(invalidate) {
                Some(instance) => read.insert(id.clone(), instance),
                None => read.remove(id),
            };
        }
        read
    }

    /// How long until a write for `key` is forgotten or overdue.
    pub(super) fn next_expiry(&self, key: &ObjectKey) -> Option<Duration> {
        let left = |write: &Write| {
            let grace = write.unconfirmed.as_ref().and(GRACE.checked_sub(write.at.elapsed()));
            grace.unwrap_or(MEMORY.saturating_sub(write.at.elapsed()))
        };
        self.0.lock().get(key)?.values().map(left).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::*;

    #[test]
    fn a_lagging_read_is_corrected_until_it_catches_up() {
        let [new, old] = ["10.0.0.1", "10.0.0.2"].map(|ip| endpoint_instance(endpoint("east", ip)));
        let (lagging, caught_up) = (Instances::from([old.clone()]), Instances::from([new.clone()]));
        let expectations = Expectations::default();
        expectations.note(&key(), &new.0, Some(new.1));
        expectations.note(&key(), &old.0, None);

        for unhelpful in [None, Some(&lagging)] {
            expectations.settle(&key(), unhelpful);
            assert_eq!(expectations.correct(&key(), lagging.clone()), caught_up);
        }
        expectations.settle(&key(), Some(&caught_up));
        assert_eq!(expectations.next_expiry(&key()), None);
        assert_eq!(expectations.correct(&key(), lagging.clone()), lagging);
    }

    #[test]
    fn a_record_that_came_and_went_is_not_believed_when_it_shows_late() {
        let (expectations, record) =
            (Expectations::default(), record_instance(record("east", &[])));
        expectations.note(&key(), &record.0, None);
        expectations.settle(&key(), Some(&Instances::new()));
        assert_eq!(expectations.correct(&key(), [record].into()), Instances::new());
    }
}
