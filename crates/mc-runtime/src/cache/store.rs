//! The contents of a cache. It hears of objects from three sides that race with one another:
//! the watch, the replies to our own writes, and loads on demand. The newest version wins.
//!
//! Each method that changes something returns the index keys to wake.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::discriminant;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kube::runtime::watcher::Event;
use mc_core::ObjectKey;

use super::object::RawObject;
use super::{CacheError, Cached, Projection, Target};

/// Numbers the lists of all caches. Whatever began under an earlier one is no longer to be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Epoch(u64);

impl Epoch {
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A key stands in several places, and would otherwise outweigh a small projection.
type SharedKey = Arc<ObjectKey>;

pub(super) struct Store<P> {
    kind: String,
    slots: HashMap<SharedKey, Slot<P>>,
    /// The members are sorted. Most keys have one, for which a set would take 500 bytes.
    index: BTreeMap<SharedKey, Vec<SharedKey>>,
    weight: usize,
    epoch: Epoch,
    /// The epoch of the last list that ran to its end.
    listed: Option<Epoch>,
    /// The newest version that the watch has delivered since that list.
    watched: u64,
    /// The only index keys to keep, if the cache is on demand.
    tracked: Option<HashMap<ObjectKey, Tracking>>,
    /// For each load in flight, the objects that the watch has reported since it began.
    loads: HashMap<ObjectKey, HashSet<ObjectKey>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Tracking {
    /// The watch dropped this key's objects until some time in that epoch.
    Since(Epoch),
    Complete,
}

struct Slot<P> {
    version: u64,
    epoch: Epoch,
    index: Vec<SharedKey>,
    content: Content<P>,
}

enum Content<P> {
    Decoded(Arc<Cached<P>>),
    Undecodable {
        uid: Box<str>,
        cause: Box<str>,
    },
    /// We deleted it, and the watch has yet to say so.
    Gone {
        uid: Box<str>,
    },
}

impl<P> Store<P> {
    pub(super) fn size(&self) -> i64 {
        self.slots.len().try_into().unwrap_or(i64::MAX)
    }
}

impl<P: Projection> Store<P> {
    pub(super) fn new(kind: &str, on_demand: bool) -> Self {
        Self {
            kind: kind.to_owned(),
            slots: HashMap::new(),
            index: BTreeMap::new(),
            weight: 0,
            epoch: Epoch::default(),
            listed: None,
            watched: 0,
            tracked: on_demand.then(HashMap::new),
            loads: HashMap::new(),
        }
    }

    pub(super) fn weight(&self) -> usize {
        self.weight
    }

    pub(super) fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &ObjectKey> {
        self.index.keys().map(|key| &**key)
    }

    pub(super) fn keys_in(&self, namespace: &str) -> impl Iterator<Item = &ObjectKey> {
        let from = self.index.range(ObjectKey::new(namespace, "")..).map(|(key, _)| &**key);
        from.take_while(move |key| key.namespace == namespace)
    }

    pub(super) fn has(&self, key: &ObjectKey) -> bool {
        self.index.contains_key(key)
    }

    pub(super) fn is_complete(&self, key: &ObjectKey) -> bool {
        let complete = |tracked: &HashMap<_, _>| tracked.get(key) == Some(&Tracking::Complete);
        self.listed.is_some() && self.tracked.as_ref().is_none_or(complete)
    }

    pub(super) fn filed_under(&self, key: &ObjectKey) -> Result<Vec<Arc<Cached<P>>>, CacheError> {
        if !self.is_complete(key) {
            return Err(CacheError::NotSynced);
        }
        let members = self.index.get(key).into_iter().flatten();
        let read = |member: &SharedKey| match &self.slots.get(member)?.content {
            Content::Decoded(cached) => Some(Ok(Arc::clone(cached))),
            Content::Undecodable { cause, .. } => {
                Some(Err(CacheError::undecodable(&self.kind, member, cause)))
            }
            Content::Gone { .. } => None,
        };
        members.filter_map(read).collect()
    }

    pub(super) fn all(&self) -> Result<Vec<Arc<Cached<P>>>, CacheError> {
        self.listed.ok_or(CacheError::NotSynced)?;
        Ok(self.keys().map(|key| self.filed_under(key)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// The projection of just this version, if it is held.
    pub(super) fn version(&self, target: &Target) -> Option<Arc<Cached<P>>> {
        self.peek(&target.key).filter(|cached| cached.target == *target)
    }

    pub(super) fn peek(&self, key: &ObjectKey) -> Option<Arc<Cached<P>>> {
        match &self.slots.get(key)?.content {
            Content::Decoded(cached) => Some(Arc::clone(cached)),
            _ => None,
        }
    }

    /// A relist replaces objects one by one, so there is never a second copy of the cache.
    pub(super) fn on_event(&mut self, event: Event<RawObject>) -> Vec<ObjectKey> {
        if let Event::Apply(object) | Event::Delete(object) = &event {
            self.watched = object.version();
            for seen in self.loads.values_mut() {
                seen.insert(object.meta.key());
            }
        }
        match event {
            Event::Init => {
                self.epoch = Epoch::next();
                self.watched = 0;
                self.loads.clear();
                Vec::new()
            }
            Event::InitApply(object) | Event::Apply(object) => self.put(object),
            Event::Delete(object) => match self.slots.get(&object.meta.key()) {
                Some(slot) if slot.version > object.version() => Vec::new(),
                _ => self.replace(object.meta.key().into(), None),
            },
            Event::InitDone => self.finish_list(),
        }
    }

    /// Takes in the reply to a write that was sent in `epoch`.
    pub(super) fn on_written(&mut self, epoch: Epoch, object: RawObject) -> Vec<ObjectKey> {
        if epoch != self.epoch || object.version() <= self.watched {
            return Vec::new();
        }
        self.put(object)
    }

    /// Hides an object that we have deleted.
    pub(super) fn on_deleted(&mut self, target: &Target) -> Vec<ObjectKey> {
        match self.slots.get(&target.key) {
            Some(slot) if slot.uid() == target.uid => {
                let content = Content::Gone { uid: slot.uid().into() };
                // A version from before this list may be above all that a restored server has.
                let version = if slot.epoch == self.epoch { slot.version } else { 0 };
                let gone = Slot { version, epoch: self.epoch, index: Vec::new(), content };
                self.replace(target.key.clone().into(), Some(gone))
            }
            _ => Vec::new(),
        }
    }

    pub(super) fn track(&mut self, key: &ObjectKey) {
        if let Some(tracked) = &mut self.tracked {
            tracked.entry(key.clone()).or_insert(Tracking::Since(self.epoch));
        }
    }

    pub(super) fn untrack(&mut self, key: &ObjectKey) {
        if self.tracked.as_mut().and_then(|tracked| tracked.remove(key)).is_none() {
            return;
        }
        self.loads.remove(key);
        for member in self.index.remove(key).unwrap_or_default() {
            if let Some(slot) = self.slots.get_mut(&member) {
                slot.index.retain(|other| **other != *key);
                if slot.index.is_empty() {
                    self.weight -= slot.weight();
                    self.slots.remove(&member);
                }
            }
        }
    }

    /// Returns whether a load can begin: `key` is tracked and no list is under way.
    pub(super) fn begin_load(&mut self, key: &ObjectKey) -> bool {
        let possible = self.listed == Some(self.epoch) && self.keeps(key);
        if possible {
            self.loads.insert(key.clone(), HashSet::new());
        }
        possible
    }

    /// Takes in what a load found, or `None` if it failed.
    pub(super) fn end_load(&mut self, key: &ObjectKey, found: Option<Vec<RawObject>>) {
        let (Some(seen), Some(found)) = (self.loads.remove(key), found) else { return };
        // Where the watch has spoken since, it knows better: the object may be gone.
        for object in found.into_iter().filter(|object| !seen.contains(&object.meta.key())) {
            self.put(object);
        }
        if let Some(tracked) = &mut self.tracked {
            tracked.insert(key.clone(), Tracking::Complete);
        }
    }

    fn keeps(&self, key: &ObjectKey) -> bool {
        self.tracked.as_ref().is_none_or(|tracked| tracked.contains_key(key))
    }

    fn put(&mut self, object: RawObject) -> Vec<ObjectKey> {
        let (key, version) = (Arc::new(object.meta.key()), object.version());
        // Across lists versions prove nothing: a restored etcd starts lower.
        if let Some(held) = self.slots.get(&key).filter(|held| held.epoch == self.epoch) {
            let deleted =
                matches!(held.content, Content::Gone { .. }) && held.uid() == object.meta.uid;
            // The watch repeats each of our writes. On demand, a repeat may be for another key.
            let repeated = held.version == version && self.tracked.is_none();
            if held.version > version || repeated || deleted {
                return Vec::new();
            }
        }
        let mut index = P::index(&object.meta);
        index.retain(|key| self.keeps(key));
        if index.is_empty() {
            return self.replace(key, None);
        }
        let uid = object.meta.uid.as_str().into();
        let content = match object.project::<P>() {
            Ok(cached) => {
                cached.refile(&mut index);
                // Decoding leaves spare capacity in every list, and a clone has none.
                Content::Decoded(Arc::new(cached.clone()))
            }
            Err(error) => Content::Undecodable { uid, cause: format!("{error:#}").into() },
        };
        if index.is_empty() {
            return self.replace(key, None);
        }
        let share = |filed: ObjectKey| {
            let own = Some(&key).filter(|key| ***key == filed);
            let held = own.or_else(|| Some(self.index.get_key_value(&filed)?.0));
            held.map_or_else(|| Arc::new(filed), Arc::clone)
        };
        let mut index: Vec<_> = index.into_iter().map(share).collect();
        index.shrink_to_fit();
        self.replace(key, Some(Slot { version, epoch: self.epoch, index, content }))
    }

    fn finish_list(&mut self) -> Vec<ObjectKey> {
        self.listed = Some(self.epoch);
        for tracking in self.tracked.iter_mut().flat_map(HashMap::values_mut) {
            if *tracking != Tracking::Since(self.epoch) {
                *tracking = Tracking::Complete;
            }
        }
        // What the list did not mention was deleted while nobody was watching.
        let missed = self.slots.iter().filter(|(_, slot)| slot.epoch < self.epoch);
        let missed: BTreeSet<_> = missed.map(|(key, _)| key.clone()).collect();
        missed.into_iter().flat_map(|key| self.replace(key, None)).collect()
    }

    fn replace(&mut self, mut key: SharedKey, mut new: Option<Slot<P>>) -> Vec<ObjectKey> {
        let mut woken = Vec::new();
        let old = self.slots.remove_entry(&key);
        self.weight -= old.as_ref().map_or(0, |(_, old)| old.weight());
        self.weight += new.as_ref().map_or(0, Slot::weight);
        match (old, &mut new) {
            (Some((held, old)), Some(new)) if old.reads_like(new) => {
                (key, new.index) = (held, old.index)
            }
            (old, new) => {
                for filed in old.map(|(_, old)| old.index).unwrap_or_default() {
                    self.unfile(&filed, &key);
                    woken.push(ObjectKey::clone(&filed));
                }
                for filed in new.iter().flat_map(|new| &new.index) {
                    let members = self
                        .index
                        .entry(Arc::clone(filed))
                        .or_insert_with(|| Vec::with_capacity(1));
                    if let Err(at) = members.binary_search(&key) {
                        members.insert(at, Arc::clone(&key));
                    }
                    if !woken.contains(&**filed) {
                        woken.push(ObjectKey::clone(filed));
                    }
                }
            }
        }
        self.slots.extend(new.map(|new| (key, new)));
        woken
    }

    fn unfile(&mut self, filed: &ObjectKey, member: &SharedKey) {
        let Some(members) = self.index.get_mut(filed) else { return };
        if let Ok(at) = members.binary_search(member) {
            members.remove(at);
        }
        if members.is_empty() {
            self.index.remove(filed);
        }
    }
}

impl<P: Projection> Slot<P> {
    fn weight(&self) -> usize {
        /// Its keys, and its places in the maps.
        const OVERHEAD: usize = 400;
        OVERHEAD
            + match &self.content {
                Content::Decoded(cached) => cached.weight(),
                Content::Undecodable { cause, .. } => cause.len(),
                Content::Gone { .. } => 0,
            }
    }

    fn uid(&self) -> &str {
        match &self.content {
            Content::Decoded(cached) => &cached.target.uid,
            Content::Undecodable { uid, .. } | Content::Gone { uid } => uid,
        }
    }

    fn reads_like(&self, other: &Self) -> bool {
        let same_content = match (&self.content, &other.content) {
            (Content::Decoded(ours), Content::Decoded(theirs)) => ours.value == theirs.value,
            (ours, theirs) => discriminant(ours) == discriminant(theirs),
        };
        same_content && self.uid() == other.uid() && self.index == other.index
    }
}
