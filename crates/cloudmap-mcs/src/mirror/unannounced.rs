//! Notices exports that no record announces, as when AWS's controller joins a service that we have
//! read already. The list of services is free, and counts each one's instances. Where it does not,
//! services are polled for as long as some cluster is known to keep no records.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mc_core::ObjectKey;
use tokio::time::Instant;

use super::pace::Freshness;

/// For how long discovery may still be catching up with a list.
pub(super) const LAG: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct Unannounced {
    /// Each service's count, and since when it has had that.
    counts: BTreeMap<ObjectKey, (i32, Instant)>,
    /// The services that some cluster exports without a record.
    unrecorded: BTreeSet<ObjectKey>,
}

impl Unannounced {
    /// Notes the `listed` count of a service whose last read had `read` instances. Returns whether to
    /// read it again.
    pub(super) fn note_count(
        &mut self,
        service: &ObjectKey,
        listed: i32,
        read: Option<usize>,
        now: Instant,
    ) -> bool {
        let entry = self.counts.entry(service.clone()).or_insert((listed, now));
        if entry.0 != listed {
            *entry = (listed, now);
        }
        read.is_some_and(|read| i32::try_from(read) != Ok(listed)) && now - entry.1 < LAG
    }

    /// Notes the `freshness` of a read, and returns the one by which to pace the next.
    pub(super) fn note_read(&mut self, service: &ObjectKey, freshness: Freshness) -> Freshness {
        match freshness {
            Freshness::Unrecorded => _ = self.unrecorded.insert(service.clone()),
            Freshness::InSync | Freshness::Empty => _ = self.unrecorded.remove(service),
            Freshness::Lagging => return freshness,
        }
        let is_blind = self.has_unrecorded() && !self.counts.contains_key(service);
        if is_blind { Freshness::Unrecorded } else { freshness }
    }

    /// Whether some cluster is known to keep no records.
    pub(super) fn has_unrecorded(&self) -> bool {
        !self.unrecorded.is_empty()
    }

    pub(super) fn forget(&mut self, is_gone: impl Fn(&ObjectKey) -> bool) {
        self.counts.retain(|service, _| !is_gone(service));
        self.unrecorded.retain(|service| !is_gone(service));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::key;

    #[test]
    fn a_count_that_stays_wrong_costs_only_a_few_reads() {
        let (mut unannounced, began) = (Unannounced::default(), Instant::now());
        for (second, listed, is_read) in
            [(0, 2, false), (4, 3, true), (8, 3, true), (24, 3, false), (28, 4, true)]
        {
            let now = began + Duration::from_secs(second);
            assert_eq!(unannounced.note_count(&key(), listed, Some(2), now), is_read, "{second}");
        }
    }

    #[test]
    fn without_counts_every_service_is_polled_while_one_has_no_record() {
        let (mut unannounced, other) = (Unannounced::default(), key().sibling("other"));
        for (of_other, expected) in
            [(Freshness::Unrecorded, Freshness::Unrecorded), (Freshness::Empty, Freshness::InSync)]
        {
            unannounced.note_read(&other, of_other);
            assert_eq!(unannounced.note_read(&key(), Freshness::InSync), expected);
        }
        unannounced.note_read(&other, Freshness::Unrecorded);
        unannounced.note_count(&key(), 1, None, Instant::now());
        assert_eq!(unannounced.note_read(&key(), Freshness::InSync), Freshness::InSync);
    }
}
