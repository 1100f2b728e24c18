use std::hash::Hash;
use std::sync::LazyLock;

use prometheus::IntGauge;

use crate::KeyGauge;
use crate::metrics::register;

type Gauge = LazyLock<IntGauge>;

/// Counts the ServiceExports that are not `Ready`.
pub fn unready_exports() -> KeyGauge {
    static GAUGE: Gauge = Gauge::new(|| {
        register(IntGauge::new("mc_unready_exports", "ServiceExports that are not Ready."))
    });
    KeyGauge::new(GAUGE.clone())
}

/// Counts the imports that have no ready endpoint.
pub fn empty_imports() -> KeyGauge {
    static GAUGE: Gauge = Gauge::new(|| {
        register(IntGauge::new("mc_empty_imports", "Imports without a ready endpoint."))
    });
    KeyGauge::new(GAUGE.clone())
}

/// Counts the clusters whose heartbeat has stopped.
pub fn silent_peers<K: Clone + Eq + Hash>() -> KeyGauge<K> {
    static GAUGE: Gauge = Gauge::new(|| {
        register(IntGauge::new("mc_silent_peers", "Clusters whose heartbeat has stopped."))
    });
    KeyGauge::new(GAUGE.clone())
}
