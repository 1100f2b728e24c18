use std::collections::HashSet;
use std::hash::Hash;

use mc_core::ObjectKey;
use parking_lot::Mutex;
use prometheus::IntGauge;

use crate::metrics;

/// The objects of one kind whose deletion is held back: they look orphaned, but nobody was seen to
/// delete what they were made for. They are counted in `mc_held_objects`.
pub struct Holds<K = ObjectKey> {
    keys: Mutex<HashSet<K>>,
    /// All `Holds` of one kind share this gauge, which shows their sum.
    gauge: IntGauge,
}

impl Holds {
    /// The reason of the Event that says how to release such an object.
    pub const REASON: &str = "DeletionHeld";
}

impl<K: Clone + Eq + Hash> Holds<K> {
    /// `kind` labels the metric.
    pub fn new(kind: &str) -> Self {
        Self { keys: Mutex::default(), gauge: metrics::HELD_OBJECTS.with_label_values(&[kind]) }
    }

    /// Records whether the object `key` is held. Returns whether that changed.
    pub fn set(&self, key: &K, is_held: bool) -> bool {
        let mut keys = self.keys.lock();
        let should_log = if is_held { keys.insert(key.clone()) } else { keys.remove(key) };
        if should_log {
            self.gauge.add(if is_held { 1 } else { -1 });
        }
        should_log
    }
}

impl<K> Drop for Holds<K> {
    fn drop(&mut self) {
        self.gauge.sub(self.keys.get_mut().len().try_into().unwrap_or(i64::MAX));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_object_counts_once_and_only_while_it_is_held() {
        let (one, other) = (Holds::new("Test"), Holds::new("Test"));
        let key = ObjectKey::new("a", "b");
        assert_eq!(
            [one.set(&key, true), one.set(&key, true), other.set(&key, true)],
            [true, false, true]
        );
        assert_eq!(one.gauge.get(), 2);
        drop(other);
        assert_eq!([one.set(&key, false), one.set(&key, false)], [true, false]);
        assert_eq!(one.gauge.get(), 0);
    }
}
