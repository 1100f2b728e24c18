//! What runs leave for later ones. All of it may be lost: that costs a write or a wait, no more.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mc_core::ObjectKey;
use mc_runtime::Holds;
use mc_runtime::cache::Target;
use parking_lot::Mutex;

use crate::held::Object;
use crate::key::{Key, Kind};
use crate::metrics::MISMATCHES;

/// What the last run of a key left.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Note {
    /// Since when, and why, the object is not as its tenant has asked.
    pub held: Option<(Instant, String)>,
    pub has_failed: bool,
    pub is_deletion_held: bool,
    /// The version of a pod that has been sent its binding.
    pub bound: Option<Target>,
    /// See [`Run::pause`](crate::run::Run::pause).
    pub paused_until: Option<Instant>,
}

impl Note {
    /// A failure that has lasted this long is not taken for a passing one.
    pub(crate) const LASTING: Duration = Duration::from_secs(3);

    /// Whether the object is refused, or has been failing for a while.
    pub(crate) fn is_stuck(&self) -> bool {
        self.held
            .as_ref()
            .is_some_and(|(since, _)| !self.has_failed || since.elapsed() >= Self::LASTING)
    }
}

#[derive(Default)]
pub(crate) struct Notes(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    notes: BTreeMap<(Kind, ObjectKey), Note>,
    /// The pods that wait for a Namespace, ServiceAccount, Service or virtual node.
    waiting: BTreeSet<ObjectKey>,
    /// The last state of pods' copies that are about to vanish.
    endings: BTreeMap<ObjectKey, Object>,
    idle_nodes: BTreeMap<String, Instant>,
    /// The uids of claims that were seen terminating, until a run has marked their copies.
    deleted_claims: BTreeMap<ObjectKey, String>,
    /// The probe Services that a run is using.
    probes: BTreeSet<ObjectKey>,
    holds: BTreeMap<Kind, Holds>,
}

impl Notes {
    pub(crate) fn of(&self, key: &Key) -> Note {
        self.get(key.kind, &key.object)
    }

    pub(crate) fn get(&self, kind: Kind, object: &ObjectKey) -> Note {
        self.0.lock().notes.get(&(kind, object.clone())).cloned().unwrap_or_default()
    }

    pub(crate) fn set(&self, key: &Key, note: Note) {
        let Inner { notes, holds, .. } = &mut *self.0.lock();
        let place = (key.kind, key.object.clone());
        if note.is_deletion_held || holds.contains_key(&key.kind) {
            let holds = holds.entry(key.kind).or_insert_with(|| Holds::new(&key.kind.to_string()));
            holds.set(&key.object, note.is_deletion_held);
        }
        count(key.kind, &note, 1);
        let old =
            if note == Note::default() { notes.remove(&place) } else { notes.insert(place, note) };
        old.inspect(|old| count(key.kind, old, -1));
    }

    pub(crate) fn keys(&self) -> Vec<(Kind, ObjectKey)> {
        self.0.lock().notes.keys().cloned().collect()
    }

    pub(crate) fn held(&self) -> Vec<(Kind, ObjectKey, String)> {
        let inner = self.0.lock();
        inner
            .notes
            .iter()
            .filter_map(|((kind, object), note)| {
                Some((*kind, object.clone(), note.held.as_ref()?.1.clone()))
            })
            .collect()
    }

    pub(crate) fn wait(&self, pod: &ObjectKey) {
        self.0.lock().waiting.insert(pod.clone());
    }

    pub(crate) fn take_waiting(&self) -> BTreeSet<ObjectKey> {
        std::mem::take(&mut self.0.lock().waiting)
    }

    pub(crate) fn set_ending(&self, pod: &ObjectKey, copy: Option<Object>) {
        let endings = &mut self.0.lock().endings;
        match copy {
            Some(copy) => endings.insert(pod.clone(), copy),
            None => endings.remove(pod),
        };
    }

    pub(crate) fn ending(&self, pod: &ObjectKey) -> Option<Object> {
        self.0.lock().endings.get(pod).cloned()
    }

    pub(crate) fn set_deleted_claim(&self, claim: &ObjectKey, uid: &str) {
        self.0.lock().deleted_claims.insert(claim.clone(), uid.to_owned());
    }

    pub(crate) fn deleted_claim(&self, claim: &ObjectKey) -> Option<String> {
        self.0.lock().deleted_claims.get(claim).cloned()
    }

    pub(crate) fn forget_deleted_claim(&self, claim: &ObjectKey, uid: &str) {
        let deleted = &mut self.0.lock().deleted_claims;
        if deleted.get(claim).is_some_and(|seen| seen == uid) {
            deleted.remove(claim);
        }
    }

    pub(crate) fn set_probing(&self, probe: &ObjectKey, is_in_use: bool) {
        let probes = &mut self.0.lock().probes;
        if is_in_use {
            probes.insert(probe.clone());
        } else {
            probes.remove(probe);
        }
    }

    pub(crate) fn is_probing(&self, probe: &ObjectKey) -> bool {
        self.0.lock().probes.contains(probe)
    }

    pub(crate) fn in_use(&self, node: &str) {
        self.0.lock().idle_nodes.remove(node);
    }

    /// The time since this was first asked after [`Notes::in_use`].
    pub(crate) fn idle_for(&self, node: &str) -> Duration {
        self.0.lock().idle_nodes.entry(node.to_owned()).or_insert_with(Instant::now).elapsed()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.notes.iter().for_each(|((kind, _), note)| count(*kind, note, -1));
    }
}

fn count(kind: Kind, note: &Note, change: i64) {
    if note.held.is_some() {
        MISMATCHES.with_label_values(&[format!("MissMatched{}", kind.plural())]).add(change);
    }
}
