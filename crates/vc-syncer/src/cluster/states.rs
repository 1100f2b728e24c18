//! What reconciles of one tenant leave for later ones.

use std::collections::{BTreeMap, BTreeSet};

use mc_core::ObjectKey;
use mc_runtime::Holds;
use parking_lot::Mutex;

use crate::metrics::MISMATCHES;
use crate::object::Object;
use crate::plan::{Kind, SyncState};

type Key = (Kind, ObjectKey);

#[derive(Default)]
pub(crate) struct SyncStates(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    states: BTreeMap<Key, SyncState>,
    /// The keys that wait for a dependency.
    waiting: BTreeSet<Key>,
    /// For [`Input::last_seen`](crate::plan::Input::last_seen).
    last_seen: BTreeMap<Key, Object>,
    /// For [`Plan::locked`](crate::plan::Plan::locked).
    locked: BTreeSet<Key>,
    holds: BTreeMap<Kind, Holds>,
}

impl SyncStates {
    pub(crate) fn get(&self, kind: Kind, key: &ObjectKey) -> SyncState {
        self.0.lock().states.get(&(kind, key.clone())).cloned().unwrap_or_default()
    }

    pub(crate) fn set(&self, kind: Kind, key: &ObjectKey, state: SyncState) {
        let Inner { states, holds, .. } = &mut *self.0.lock();
        if state.is_deletion_held || holds.contains_key(kind) {
            let holds = holds.entry(kind).or_insert_with(|| Holds::new(kind.name));
            holds.set(key, state.is_deletion_held);
        }
        count(kind, &state, 1);
        let key = (kind, key.clone());
        let old = if state == SyncState::default() {
            states.remove(&key)
        } else {
            states.insert(key, state)
        };
        old.inspect(|old| count(kind, old, -1));
    }

    pub(crate) fn keys(&self) -> Vec<Key> {
        self.0.lock().states.keys().cloned().collect()
    }

    /// The blocked objects of `kind`, each with the reason.
    pub(crate) fn blocked(&self, kind: Kind) -> Vec<(ObjectKey, String)> {
        let inner = self.0.lock();
        let states = inner.states.iter().filter(|((its_kind, _), _)| *its_kind == kind);
        states
            .filter_map(|((_, key), state)| Some((key.clone(), state.blocked.clone()?.1)))
            .collect()
    }

    pub(crate) fn add_waiting(&self, kind: Kind, key: &ObjectKey) {
        self.0.lock().waiting.insert((kind, key.clone()));
    }

    pub(crate) fn take_waiting(&self) -> BTreeSet<Key> {
        std::mem::take(&mut self.0.lock().waiting)
    }

    pub(crate) fn set_last_seen(&self, kind: Kind, key: &ObjectKey, object: Object) {
        self.0.lock().last_seen.insert((kind, key.clone()), object);
    }

    pub(crate) fn last_seen(&self, kind: Kind, key: &ObjectKey) -> Option<Object> {
        self.0.lock().last_seen.get(&(kind, key.clone())).cloned()
    }

    /// Forgets the last seen object only if it has `uid`: a newer one may have replaced it.
    pub(crate) fn forget_last_seen(&self, kind: Kind, key: &ObjectKey, uid: &str) {
        let (last_seen, key) = (&mut self.0.lock().last_seen, (kind, key.clone()));
        if last_seen.get(&key).is_some_and(|object| object.target.uid == uid) {
            last_seen.remove(&key);
        }
    }

    pub(crate) fn set_locked(&self, kind: Kind, key: &ObjectKey, is_locked: bool) {
        let (locked, key) = (&mut self.0.lock().locked, (kind, key.clone()));
        if is_locked {
            locked.insert(key);
        } else {
            locked.remove(&key);
        }
    }

    pub(crate) fn is_locked(&self, kind: Kind, key: &ObjectKey) -> bool {
        self.0.lock().locked.contains(&(kind, key.clone()))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.states.iter().for_each(|((kind, _), state)| count(kind, state, -1));
    }
}

fn count(kind: Kind, state: &SyncState, change: i64) {
    if state.blocked.is_some() {
        MISMATCHES.with_label_values(&[format!("MissMatched{}", kind.plural())]).add(change);
    }
}
