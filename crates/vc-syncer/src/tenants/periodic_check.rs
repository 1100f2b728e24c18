//! The periodic check of a tenant. It only enqueues: a reconcile compares, and writes what differs.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use tokio::time::Instant;

use crate::cluster::Caches;
use crate::kinds::pod::POD;
use crate::kinds::service_account::SERVICE_ACCOUNT;
use crate::plan::{Lookup, Side, SyncState};
use crate::router::Router;

/// How many keys become due together. Fewer would wake the process more often.
const AT_ONCE: usize = 20;

/// How many checks in a row leave out the pods that wait for nothing. Pods are most of the keys, and
/// each change to one enqueues it.
const SKIPS: u8 = 9;

pub(super) struct PeriodicCheck {
    /// When it last began.
    pub at: Instant,
    skips_left: u8,
}

impl PeriodicCheck {
    pub(super) fn new() -> Self {
        Self { at: Instant::now(), skips_left: SKIPS }
    }

    /// Spreads the keys over half an interval, or changes would have to wait behind them.
    pub(super) fn repeat(&mut self, router: &Router, caches: Caches<'_>) {
        let Caches { super_cluster, tenant } = caches;
        let interval = tenant.config.check_interval;
        let has_all_pods = self.skips_left == 0;
        self.skips_left = self.skips_left.checked_sub(1).unwrap_or(SKIPS);
        let soon = Timestamp::now().saturating_add(2 * interval).unwrap_or(Timestamp::MAX);
        let accounts = account_uids(caches);
        let waits = |pod: &ObjectKey| {
            super_cluster.has_token_due(&tenant.config.copy_key(&POD, pod), soon, &accounts)
                || caches.state(&POD, pod) != SyncState::default()
        };
        let mut keys = router.all(caches);
        keys.sort_unstable();
        keys.dedup();
        keys.retain(|(kind, key)| *kind != &POD || has_all_pods || waits(key));

        let batches = u32::try_from(keys.len().div_ceil(AT_ONCE)).unwrap_or(u32::MAX);
        let step = interval / 2 / batches.max(1);
        // Tenants that connected together are checked together.
        let mut at = Instant::now() + step.mul_f64(fastrand::f64());
        for (number, (kind, key)) in (1..).zip(keys) {
            if let Some((queue, key)) = router.route(tenant, kind, key) {
                queue.enqueue_at(key, at);
            }
            if number % AT_ONCE == 0 {
                at += step;
            }
        }
    }
}

fn account_uids(caches: Caches<'_>) -> BTreeSet<String> {
    let accounts = caches.of(Side::Tenant, &SERVICE_ACCOUNT).into_iter();
    let versions =
        accounts.flat_map(|it| it.names(None).into_iter().filter_map(|key| it.version(&key)));
    versions.map(|version| version.uid).collect()
}
