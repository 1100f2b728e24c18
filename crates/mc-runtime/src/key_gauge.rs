use std::collections::HashSet;
use std::hash::Hash;

use mc_core::ObjectKey;
use parking_lot::Mutex;
use prometheus::IntGauge;

/// Counts the keys that are in some state. Several may share a gauge, which then shows their sum.
pub struct KeyGauge<K = ObjectKey> {
    keys: Mutex<HashSet<K>>,
    pub(crate) gauge: IntGauge,
}

impl<K: Clone + Eq + Hash> KeyGauge<K> {
    pub(crate) fn new(gauge: IntGauge) -> Self {
        Self { keys: Mutex::default(), gauge }
    }

    /// Records whether `key` counts. Returns whether that changed.
    pub fn set(&self, key: &K, counts: bool) -> bool {
        let mut keys = self.keys.lock();
        let has_changed = if counts { keys.insert(key.clone()) } else { keys.remove(key) };
        if has_changed {
            self.gauge.add(if counts { 1 } else { -1 });
        }
        has_changed
    }
}

impl<K> Drop for KeyGauge<K> {
    fn drop(&mut self) {
        self.gauge.sub(self.keys.get_mut().len().try_into().unwrap_or(i64::MAX));
    }
}
