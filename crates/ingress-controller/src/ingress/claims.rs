//! Tracks which Ingresses use the objects that no Ingress owns: Secret copies and shared Gateways.

use std::collections::{HashMap, HashSet};

use mc_core::ObjectKey;
use parking_lot::Mutex;

use crate::children::ChildKind;

type Object = (ChildKind, ObjectKey);

#[derive(Default)]
pub(super) struct Claims(Mutex<State>);

#[derive(Default)]
struct State {
    /// The claims of every Ingress that this process has reconciled, even if it has none.
    by_ingress: HashMap<ObjectKey, Vec<Object>>,
    by_object: HashMap<Object, HashSet<ObjectKey>>,
    /// Ingresses whose claims are unknown until their first reconcile.
    expected: HashSet<ObjectKey>,
    /// Ingresses whose routes are written, and need nothing that they name and do not claim.
    settled: HashSet<ObjectKey>,
}

impl Claims {
    pub(super) fn expect(&self, ingress: &ObjectKey) {
        self.0.lock().expected.insert(ingress.clone());
    }

    /// Whether no Ingress is still expected, so that an unclaimed object is really unwanted.
    pub(super) fn are_complete(&self) -> bool {
        self.0.lock().expected.is_empty()
    }

    /// Stops waiting for `ingress`, whose claims stay as they are. Returns whether it was expected.
    pub(super) fn stop_expecting(&self, ingress: &ObjectKey) -> bool {
        self.0.lock().expected.remove(ingress)
    }

    /// Replaces the claims of `ingress`, or keeps them if `wanted` is `None`, as after a failed
    /// reconcile. Returns whether a sweep may now find something to delete.
    pub(super) fn set(&self, ingress: &ObjectKey, wanted: Option<Vec<Object>>) -> bool {
        let mut state = self.0.lock();
        let was_expected = state.expected.remove(ingress);
        let old = state.take(ingress);
        let wanted = wanted.unwrap_or_else(|| old.clone());
        for object in &wanted {
            state.by_object.entry(object.clone()).or_default().insert(ingress.clone());
        }
        if wanted != old {
            state.settled.remove(ingress);
        }
        let gave_up = old.iter().any(|object| !wanted.contains(object));
        state.by_ingress.insert(ingress.clone(), wanted);
        was_expected || gave_up
    }

    /// Notes that the routes of `ingress` match its claims. Returns whether that is new.
    pub(super) fn settle(&self, ingress: &ObjectKey) -> bool {
        self.0.lock().settled.insert(ingress.clone())
    }

    pub(super) fn all_settled(&self) -> Vec<ObjectKey> {
        self.0.lock().settled.iter().cloned().collect()
    }

    pub(super) fn is_settled(&self, ingress: &ObjectKey) -> bool {
        self.0.lock().settled.contains(ingress)
    }

    pub(super) fn withdraw(&self, ingress: &ObjectKey) {
        let mut state = self.0.lock();
        state.settled.remove(ingress);
        state.expected.remove(ingress);
        state.take(ingress);
    }

    pub(super) fn contains(&self, ingress: &ObjectKey) -> bool {
        self.0.lock().by_ingress.contains_key(ingress)
    }

    pub(super) fn claimants(&self, kind: ChildKind, key: &ObjectKey) -> Vec<ObjectKey> {
        self.0.lock().by_object.get(&(kind, key.clone())).into_iter().flatten().cloned().collect()
    }

    pub(super) fn is_claimed(&self, kind: ChildKind, key: &ObjectKey) -> bool {
        self.0.lock().by_object.contains_key(&(kind, key.clone()))
    }
}

impl State {
    fn take(&mut self, ingress: &ObjectKey) -> Vec<Object> {
        let objects = self.by_ingress.remove(ingress).unwrap_or_default();
        for object in &objects {
            let Some(claimants) = self.by_object.get_mut(object) else { continue };
            claimants.remove(ingress);
            if claimants.is_empty() {
                self.by_object.remove(object);
            }
        }
        objects
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_is_claimed_until_its_last_user_lets_go() {
        let claims = Claims::default();
        let [a, b, copy] = ["a", "b", "copy"].map(|name| ObjectKey::new("app", name));
        let wants = || Some(vec![(ChildKind::Secret, copy.clone())]);
        claims.expect(&b);
        assert!(!claims.set(&a, wants()) && !claims.are_complete());
        assert!(claims.set(&b, wants()) && claims.are_complete());
        assert!(!claims.is_claimed(ChildKind::Gateway, &copy));

        claims.withdraw(&a);
        assert!(!claims.set(&b, None));
        assert_eq!(claims.claimants(ChildKind::Secret, &copy), std::slice::from_ref(&b));
        assert!(claims.set(&b, Some(Vec::new())) && !claims.is_claimed(ChildKind::Secret, &copy));
    }
}
