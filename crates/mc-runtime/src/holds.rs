use std::hash::Hash;

use mc_core::ObjectKey;

use crate::{KeyGauge, metrics};

/// The objects of one kind whose deletion is held back: they look orphaned, but nobody was seen to
/// delete what they were made for. They are counted in `mc_held_objects`.
pub struct Holds<K = ObjectKey>(KeyGauge<K>);

impl Holds {
    /// The reason of the Event that says how to release such an object.
    pub const REASON: &str = "DeletionHeld";
}

impl<K: Clone + Eq + Hash> Holds<K> {
    /// `kind` labels the metric.
    pub fn new(kind: &str) -> Self {
        Self(KeyGauge::new(metrics::HELD_OBJECTS.with_label_values(&[kind])))
    }

    /// Records whether the object `key` is held. Returns whether that changed.
    pub fn set(&self, key: &K, is_held: bool) -> bool {
        self.0.set(key, is_held)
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
        assert_eq!(one.0.gauge.get(), 2);
        drop(other);
        assert_eq!([one.set(&key, false), one.set(&key, false)], [true, false]);
        assert_eq!(one.0.gauge.get(), 0);
    }
}
