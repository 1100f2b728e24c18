//! The metrics that all operators share. Label values come from small closed sets.

use std::sync::LazyLock;

use prometheus::core::Collector;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts};

pub(crate) static RECONCILES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counter("mc_reconciles_total", "Reconciles of a key.", &["queue"]));

pub(crate) static RECONCILE_ERRORS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counter("mc_reconcile_errors_total", "Reconciles that failed.", &["queue"]));

pub(crate) static RECONCILE_DURATION: LazyLock<HistogramVec> =
    LazyLock::new(|| seconds("mc_reconcile_duration_seconds", "Time that a reconcile took."));

pub(crate) static QUEUE_DEPTH: LazyLock<IntGaugeVec> =
    LazyLock::new(|| gauge("mc_queue_depth", "Keys that are due and not yet running.", "queue"));

pub(crate) static QUEUE_WAIT: LazyLock<HistogramVec> =
    LazyLock::new(|| seconds("mc_queue_wait_seconds", "Time from being due to running."));

pub(crate) static WRITES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counter("mc_writes_total", "Writes sent, leases aside.", &["kind", "verb", "result"])
});

pub(crate) static DAMPED_WRITES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counter("mc_damped_writes_total", "Writes not sent again, since they do not last.", &["kind"])
});

pub(crate) static HELD_OBJECTS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    gauge("mc_held_objects", "Objects that are kept until an administrator releases them.", "kind")
});

pub(crate) static CACHE_OBJECTS: LazyLock<IntGaugeVec> =
    LazyLock::new(|| gauge("mc_cache_objects", "Objects held in a cache.", "cache"));

pub(crate) static CACHE_LISTS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counter("mc_cache_lists_total", "Lists begun to fill a cache.", &["cache"]));

pub(crate) static CACHE_SYNCED: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    gauge("mc_cache_synced", "1 while a cache is listed and its watch works.", "cache")
});

pub(crate) static LEADER: LazyLock<IntGauge> =
    LazyLock::new(|| register(IntGauge::new("mc_leader", "1 while this process may write.")));

/// A counter that `/metrics` serves. Call it once per name, from a `static`.
///
/// # Panics
///
/// If the name is illegal or taken.
pub fn counter(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    register(IntCounterVec::new(Opts::new(name, help), labels))
}

/// [`counter`] for a gauge.
///
/// # Panics
///
/// If the name is illegal or taken.
pub fn gauge(name: &str, help: &str, label: &str) -> IntGaugeVec {
    register(IntGaugeVec::new(Opts::new(name, help), &[label]))
}

fn seconds(name: &str, help: &str) -> HistogramVec {
    histogram(name, help, &["queue"])
}

/// [`counter`] for a histogram of seconds.
///
/// # Panics
///
/// If the name is illegal or taken.
pub fn histogram(name: &str, help: &str, labels: &[&str]) -> HistogramVec {
    let buckets = vec![0.001, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0];
    register(HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets), labels))
}

pub(crate) fn register<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("metric names and labels are legal");
    prometheus::register(Box::new(metric.clone())).expect("each metric is defined once");
    metric
}

/// Everything in Prometheus' text format; on Linux, the process's memory and CPU too.
pub(crate) fn render() -> String {
    prometheus::TextEncoder::new().encode_to_string(&prometheus::gather()).unwrap_or_default()
}
