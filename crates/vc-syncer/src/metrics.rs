//! Upstream's metrics, beside those that all operators have.

use std::sync::LazyLock;
use std::time::Duration;

use mc_runtime::{counter, gauge, histogram};
use prometheus::{HistogramVec, IntCounterVec, IntGaugeVec};

use crate::kinds::pod::POD;
use crate::plan::{Kind, Side};

type Operations = LazyLock<(IntCounterVec, HistogramVec)>;

static DOWN: Operations =
    LazyLock::new(|| operations("dws", "Writes to the super cluster", &["resource", "vc_name"]));
static UP: Operations = LazyLock::new(|| operations("uws", "Writes to tenants", &["resource"]));
static PODS: Operations = LazyLock::new(|| {
    operations("pod", "Writes for pods to the super cluster", &["operation_type"])
});

pub(crate) static HEALTH: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    gauge("syncer_virtual_cluster_health", "Tenants that are served, and that are not.", "status")
});

pub(crate) static MISMATCHES: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    gauge(
        "syncer_checker_missmatch_count",
        "Objects that are refused, or that wait.",
        "counter_name",
    )
});

static REMEDIES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counter(
        "syncer_checker_remedy_count",
        "Copies deleted for want of an original.",
        &["counter_name"],
    )
});

pub(crate) static SCANS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram(
        "syncer_checker_scan_duration_seconds",
        "Time to probe a tenant and queue its objects.",
        &["resource"],
    )
});

pub(crate) fn count_orphan(kind: Kind, side: Side) {
    let place = if side == Side::Super { "SuperControlPlane" } else { "Tenant" };
    REMEDIES.with_label_values(&[format!("DeletedOrphan{place}{}", kind.plural())]).inc();
}

pub(crate) fn count_write(
    tenant: &str,
    (side, kind): (Side, Kind),
    operation: &str,
    code: &str,
    time: Duration,
) {
    let count = |(counts, times): &(IntCounterVec, HistogramVec), labels: &[&str]| {
        counts.with_label_values(&[labels, &[code]].concat()).inc();
        times.with_label_values(labels).observe(time.as_secs_f64());
    };
    match side {
        Side::Tenant => count(&UP, &[kind.name]),
        Side::Super => count(&DOWN, &[kind.name, tenant]),
    }
    if (side, kind) == (Side::Super, &POD) {
        count(&PODS, &[operation]);
    }
}

/// Removes a tenant's series, which would otherwise pile up as tenants come and go.
pub(crate) fn forget(tenant: &str, kinds: impl Iterator<Item = Kind>) {
    for kind in kinds.map(|kind| kind.name) {
        let _ = DOWN.1.remove_label_values(&[kind, tenant]);
        for code in ["OK", "BadRequest", "Error"] {
            let _ = DOWN.0.remove_label_values(&[kind, tenant, code]);
        }
    }
}

fn operations(name: &str, help: &str, labels: &[&str]) -> (IntCounterVec, HistogramVec) {
    (
        counter(
            &format!("syncer_{name}_operations_total"),
            &format!("{help}."),
            &[labels, &["code"]].concat(),
        ),
        histogram(
            &format!("syncer_{name}_operations_duration_seconds"),
            &format!("{help}: their times."),
            labels,
        ),
    )
}
