//! What this cluster's Lease tells of earlier leaders. A process that was seen to renew it ran
//! here, and one that has released it has ended. Neither is a twin, so a rollout or a failover
//! need not wait for an answer that cannot come.

use std::collections::VecDeque;
use std::sync::Arc;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, Meta, Projection, Watch};
use mc_runtime::queue::Next;
use mc_runtime::{Kind, Runtime};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::identity::LEASE;

/// How many terms are remembered.
const MEMORY: usize = 8;

pub(super) struct Terms {
    key: ObjectKey,
    leases: Cache<Term>,
    seen: Mutex<Seen>,
}

/// One process's time as the leader.
#[derive(Clone, PartialEq)]
struct Term {
    /// When it began, in Unix microseconds.
    id: String,
    renewed_at: Option<i64>,
    is_released: bool,
}

#[derive(Default)]
struct Seen {
    last: Option<Term>,
    local: VecDeque<String>,
}

impl Terms {
    pub(super) fn watch(runtime: &mut Runtime) -> Arc<Self> {
        let key = ObjectKey::new(runtime.namespace(), LEASE);
        let watch = Watch::all("lease", Kind::built_in::<Lease>());
        let leases: Cache<Term> =
            runtime.cache(watch.within(&key.namespace).named(LEASE).if_permitted());
        let queue = runtime.queue("lease");
        leases.on_change(queue.waker());
        let terms = Arc::new(Self { key, leases, seen: Mutex::default() });
        // It is as a standby that a process sees its predecessor.
        runtime.work_without_lease(&queue, Arc::clone(&terms), Self::look);
        terms
    }

    async fn look(self: Arc<Self>, key: ObjectKey) -> anyhow::Result<Next> {
        let term = self.leases.get(&key)?.map(|term| term.value.clone());
        self.seen.lock().note(term);
        Ok(Next::WhenWoken)
    }

    /// Empty if nobody holds the Lease.
    pub(super) fn current(&self) -> String {
        let term = self.leases.get(&self.key).ok().flatten().filter(|term| !term.is_released);
        term.map(|term| term.id.clone()).unwrap_or_default()
    }

    /// Whether `term` is known to have been one in this very cluster, and is over.
    pub(super) fn has_ended(&self, term: &str) -> bool {
        !term.is_empty()
            && term != self.current()
            && self.seen.lock().local.iter().any(|id| id == term)
    }
}

impl Seen {
    fn note(&mut self, new: Option<Term>) {
        if let Some(new) = &new
            && (new.is_released
                || self.last.as_ref().is_some_and(|old| old.id == new.id && old != new))
            && !self.local.contains(&new.id)
        {
            self.local.push_front(new.id.clone());
            self.local.truncate(MEMORY);
        }
        self.last = new;
    }
}

#[derive(Deserialize)]
struct LeaseBody {
    spec: Option<LeaseSpec>,
}

impl Projection for Term {
    type Body = LeaseBody;

    fn project(_: Meta, body: LeaseBody) -> anyhow::Result<Self> {
        let spec = body.spec.unwrap_or_default();
        Ok(Self {
            id: spec.acquire_time.map(|at| at.0.as_microsecond().to_string()).unwrap_or_default(),
            renewed_at: spec.renew_time.map(|at| at.0.as_microsecond()),
            is_released: spec.holder_identity.is_none_or(|holder| holder.is_empty()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn local(versions: &[(&str, i64, bool)]) -> Vec<String> {
        let mut seen = Seen::default();
        for &(id, at, is_released) in versions {
            seen.note(Some(Term { id: id.into(), renewed_at: Some(at), is_released }));
        }
        seen.local.into()
    }

    #[test]
    fn a_clone_sees_the_originals_lease_neither_renewed_nor_released() {
        assert_eq!(local(&[("a", 1, false), ("b", 2, false)]), [""; 0]);
        assert_eq!(local(&[("a", 1, false), ("a", 2, false), ("b", 3, false)]), ["a"]);
        assert_eq!(local(&[("a", 1, true), ("b", 3, false)]), ["a"]);
    }
}
