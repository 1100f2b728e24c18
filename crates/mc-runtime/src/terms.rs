//! Recognises earlier leaders of this cluster from its Lease. A process that was seen to renew the
//! Lease ran here, and one that released it has ended. Neither is a twin (a second cluster with our
//! ID), so after a rollout or a failover the new leader need not wait for it to answer.

use std::collections::VecDeque;
use std::sync::Arc;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use mc_core::ObjectKey;
use parking_lot::Mutex;
use serde::Deserialize;

use crate::cache::{Cache, Meta, Projection, Watch};
use crate::{Kind, Runtime};

/// How many terms are remembered.
const MEMORY: usize = 8;

/// The leader terms that this process has seen on an election Lease.
pub struct LeaderTerms {
    key: ObjectKey,
    leases: Cache<Term>,
    seen: Arc<Mutex<Seen>>,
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

impl LeaderTerms {
    /// Watches the Lease `name` in the operator's namespace, also while standing by.
    pub fn watch(runtime: &mut Runtime, name: &str) -> Self {
        let key = ObjectKey::new(runtime.namespace(), name);
        let watch = Watch::all("lease", Kind::built_in::<Lease>());
        let leases: Cache<Term> =
            runtime.cache(watch.namespace(&key.namespace).named(name).if_permitted());
        let seen = Arc::<Mutex<Seen>>::default();
        let (cache, history) = (leases.clone(), Arc::clone(&seen));
        // The first list notifies subscribers before `get` works, so use `peek`.
        leases.on_change(move |key| {
            if let Some(term) = cache.peek(key) {
                history.lock().note(term.value.clone());
            }
        });
        Self { key, leases, seen }
    }

    /// The ID of the current term. Empty if nobody holds the Lease.
    pub fn current(&self) -> String {
        let term = self.leases.get(&self.key).ok().flatten().filter(|term| !term.is_released);
        term.map(|term| term.id.clone()).unwrap_or_default()
    }

    /// Whether `term` is known to have belonged to a leader of this cluster, and is over.
    pub fn has_ended(&self, term: &str) -> bool {
        !term.is_empty()
            && term != self.current()
            && self.seen.lock().local.iter().any(|id| id == term)
    }
}

impl Seen {
    fn note(&mut self, new: Term) {
        let is_renewed = self.last.as_ref().is_some_and(|old| old.id == new.id && *old != new);
        if (new.is_released || is_renewed) && !self.local.contains(&new.id) {
            self.local.push_front(new.id.clone());
            self.local.truncate(MEMORY);
        }
        self.last = Some(new);
    }
}

#[derive(Deserialize)]
struct LeaseBody {
    spec: Option<LeaseSpec>,
}

impl Projection for Term {
    type Body = LeaseBody;
    type Index = ObjectKey;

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
            seen.note(Term { id: id.into(), renewed_at: Some(at), is_released });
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
