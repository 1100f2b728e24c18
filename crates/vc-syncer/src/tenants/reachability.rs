//! Whether a tenant's API server reaches the webhook. It tells nobody of a call that has failed, so
//! when none has arrived lately, the syncer provokes one with a dry run.

use std::time::{Duration, Instant};

use mc_runtime::cache::Cache;
use mc_runtime::queue::Action;
use mc_runtime::remote::Remote;
use parking_lot::Mutex;
use serde_json::json;
use tracing::debug;

use crate::kinds::service::SERVICE;
use crate::object::CachedObject;
use crate::plan::Side;

/// An API server needs a moment to load a new webhook configuration.
const PAUSE: Duration = Duration::from_secs(2);

/// How many calls in a row must fail to arrive.
const MISSES: u8 = 3;

/// How long a call counts as proof.
const PROOF: Duration = Duration::from_secs(600);

pub(super) struct Reachability {
    services: Cache<CachedObject>,
    calls: Mutex<Calls>,
}

#[derive(Clone, Copy, PartialEq)]
enum Calls {
    NoneYet,
    Missed(u8),
    Arrived(Instant),
}

impl Reachability {
    pub(super) fn of(remote: &Remote) -> Self {
        Self {
            services: remote.reader(SERVICE.watch(Side::Tenant)),
            calls: Mutex::new(Calls::NoneYet),
        }
    }

    pub(super) fn note_call(&self) {
        *self.calls.lock() = Calls::Arrived(Instant::now());
    }

    /// `None` while it is not known.
    pub(super) fn is_reached(&self) -> Option<bool> {
        match *self.calls.lock() {
            Calls::Arrived(_) => Some(true),
            Calls::Missed(MISSES..) => Some(false),
            Calls::NoneYet | Calls::Missed(_) => None,
        }
    }

    /// Says when to check again.
    pub(super) async fn check(&self) -> Action {
        let before = *self.calls.lock();
        let misses = match before {
            Calls::Arrived(at) if at.elapsed() < PROOF => return Action::AwaitChange,
            Calls::NoneYet => 0,
            _ if !self.provoke_call().await => return Action::AwaitChange,
            Calls::Arrived(_) => 1,
            Calls::Missed(misses) => misses.saturating_add(1),
        };
        let mut calls = self.calls.lock();
        if *calls == before {
            *calls = Calls::Missed(misses);
        }
        if misses < MISSES { Action::Requeue(PAUSE) } else { Action::AwaitChange }
    }

    async fn provoke_call(&self) -> bool {
        let service = json!({
            "metadata": {"generateName": "vc-webhook-check-"},
            "spec": {"ports": [{"port": 80}]},
        });
        let outcome = self.services.dry_run_create("default", &service).await;
        outcome.inspect_err(|error| debug!("cannot check the webhook: {error}")).is_ok()
    }
}
