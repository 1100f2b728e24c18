//! The contents of a cache. It hears of objects from three sides that race with one another:
//! the watch, the replies to our own writes, and loads on demand. The newest version wins.
//!
//! Each method that changes something returns the index keys to enqueue.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::discriminant;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::watcher::Event;
use mc_core::ObjectKey;

use super::object::RawObject;
use super::{CacheError, Cached, IndexKey, ObjectVersion, Projection};

/// Identifies one list, uniquely across all caches. A reply to a request from an
/// earlier epoch is not trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Epoch(u64);

impl Epoch {
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// An object's key is stored in several places, and copies would outweigh a small projection.
type SharedKey = Arc<ObjectKey>;

pub(super) struct Store<P: Projection> {
    kind: String,
    slots: HashMap<SharedKey, Slot<P>>,
    /// The objects under each index key, sorted. Most keys have one, and a set would
    /// take 500 bytes.
    index: BTreeMap<Arc<P::Index>, Vec<SharedKey>>,
    weight: usize,
    epoch: Epoch,
    /// The epoch of the last list that ran to its end.
    listed: Option<Epoch>,
    /// The epoch whose watch has expired, and the one that followed it. In both, a version means
    /// the same content.
    expired: Option<(Epoch, Option<Epoch>)>,
    /// The newest version that the watch has delivered since that list.
    watched: u64,
    /// The only index keys to keep, if the cache is on demand.
    tracked: Option<HashMap<P::Index, Tracking>>,
    /// For each load in flight, the objects that the watch has reported since it began.
    loads: HashMap<P::Index, HashSet<ObjectKey>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Tracking {
    /// The key has been tracked since this epoch. Its objects were dropped before, so
    /// some may be missing.
    Since(Epoch),
    Complete,
}

struct Slot<P: Projection> {
    version: u64,
    epoch: Epoch,
    index: Vec<Arc<P::Index>>,
    content: Content<P>,
}

enum Content<P> {
    Decoded(Arc<Cached<P>>),
    Undecodable {
        uid: Box<str>,
        cause: Box<str>,
    },
    /// We deleted the object, and the watch has not reported that yet.
    Gone {
        uid: Box<str>,
    },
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
            expired: None,
            watched: 0,
            tracked: on_demand.then(HashMap::new),
            loads: HashMap::new(),
        }
    }

    pub(super) fn size(&self) -> i64 {
        self.slots.len().try_into().unwrap_or(i64::MAX)
    }

    pub(super) fn weight(&self) -> usize {
        self.weight
    }

    pub(super) fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &P::Index> {
        self.index.keys().map(|key| &**key)
    }

    pub(super) fn keys_from(&self, first: &P::Index) -> impl Iterator<Item = &P::Index> {
        self.index.range::<P::Index, _>(first..).map(|(key, _)| &**key)
    }

    pub(super) fn has(&self, key: &P::Index) -> bool {
        self.index.contains_key(key)
    }

    pub(super) fn is_complete(&self, key: &P::Index) -> bool {
        let complete = |tracked: &HashMap<_, _>| tracked.get(key) == Some(&Tracking::Complete);
        self.listed.is_some() && self.tracked.as_ref().is_none_or(complete)
    }

    pub(super) fn indexed_by(&self, key: &P::Index) -> Result<Vec<Arc<Cached<P>>>, CacheError> {
        if !self.is_complete(key) {
            return Err(CacheError::NotSynced);
        }
        let members = self.index.get(key).into_iter().flatten();
        members.filter_map(|member| self.read(member)).collect()
    }

    pub(super) fn named(&self, key: &ObjectKey) -> Result<Option<Arc<Cached<P>>>, CacheError> {
        self.listed.ok_or(CacheError::NotSynced)?;
        self.read(key).transpose()
    }

    pub(super) fn all(&self) -> Result<Vec<Arc<Cached<P>>>, CacheError> {
        if self.listed.is_none() || !self.keys().all(|key| self.is_complete(key)) {
            return Err(CacheError::NotSynced);
        }
        let mut names = Vec::from_iter(self.slots.keys());
        names.sort_unstable();
        names.into_iter().filter_map(|name| self.read(name)).collect()
    }

    fn read(&self, key: &ObjectKey) -> Option<Result<Arc<Cached<P>>, CacheError>> {
        match &self.slots.get(key)?.content {
            Content::Decoded(cached) => Some(Ok(Arc::clone(cached))),
            Content::Undecodable { cause, .. } => {
                Some(Err(CacheError::undecodable(&self.kind, key, cause)))
            }
            Content::Gone { .. } => None,
        }
    }

    /// The projection of just this version, if it is cached.
    pub(super) fn version(&self, target: &ObjectVersion) -> Option<Arc<Cached<P>>> {
        self.peek(&target.key).filter(|cached| cached.target == *target)
    }

    pub(super) fn peek(&self, key: &ObjectKey) -> Option<Arc<Cached<P>>> {
        match &self.slots.get(key)?.content {
            Content::Decoded(cached) => Some(Arc::clone(cached)),
            _ => None,
        }
    }

    /// A relist replaces objects one by one, so there is never a second copy of the cache.
    pub(super) fn on_event(&mut self, event: Event) -> Vec<P::Index> {
        if let Event::Apply(object) | Event::Delete(object) = &event {
            self.watched = object.version();
            for seen in self.loads.values_mut() {
                seen.insert(object.meta.key());
            }
        }
        match event {
            Event::Expired => {
                self.expired = Some((self.epoch, None));
                Vec::new()
            }
            Event::CaughtUp => Vec::new(),
            Event::Init => {
                self.epoch = Epoch::next();
                self.expired.as_mut().map(|(_, next)| next.get_or_insert(self.epoch));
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

    /// Stores the reply to a write that was sent in `epoch`, unless the watch has overtaken it.
    pub(super) fn on_written(&mut self, epoch: Epoch, object: RawObject) -> Vec<P::Index> {
        if epoch != self.epoch || object.version() <= self.watched {
            return Vec::new();
        }
        self.put(object)
    }

    /// Hides an object that we have deleted.
    pub(super) fn on_deleted(&mut self, target: &ObjectVersion) -> Vec<P::Index> {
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

    pub(super) fn track(&mut self, key: &P::Index) {
        if let Some(tracked) = &mut self.tracked {
            tracked.entry(key.clone()).or_insert(Tracking::Since(self.epoch));
        }
    }

    pub(super) fn untrack(&mut self, key: &P::Index) {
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
    pub(super) fn begin_load(&mut self, key: &P::Index) -> bool {
        let possible = self.listed == Some(self.epoch) && self.keeps(key);
        if possible {
            self.loads.insert(key.clone(), HashSet::new());
        }
        possible
    }

    /// Stores the objects that a load `found`, which is `None` if the load failed.
    pub(super) fn end_load(&mut self, key: &P::Index, found: Option<Vec<RawObject>>) {
        let (Some(seen), Some(found)) = (self.loads.remove(key), found) else { return };
        // Skip objects that the watch has reported since the load began: they may be deleted.
        for object in found.into_iter().filter(|object| !seen.contains(&object.meta.key())) {
            self.put(object);
        }
        if let Some(tracked) = &mut self.tracked {
            tracked.insert(key.clone(), Tracking::Complete);
        }
    }

    fn keeps(&self, key: &P::Index) -> bool {
        self.tracked.as_ref().is_none_or(|tracked| tracked.contains_key(key))
    }

    fn put(&mut self, object: RawObject) -> Vec<P::Index> {
        let (key, version) = (Arc::new(object.meta.key()), object.version());
        // Versions are compared only within one epoch, since a restored etcd starts lower.
        if let Some(current) = self.slots.get(&key).filter(|current| current.epoch == self.epoch) {
            let deleted =
                matches!(current.content, Content::Gone { .. }) && current.uid() == object.meta.uid;
            // The watch echoes each of our writes, so a repeated version is skipped. An on-demand
            // cache takes it again, since it may now belong under a newly tracked key.
            let repeated = current.version == version && self.tracked.is_none();
            if current.version > version || repeated || deleted {
                return Vec::new();
            }
        }
        // Most objects of a relist are unchanged, and need not be decoded again.
        if let Some(slot) = self.slots.get_mut(&key).filter(|_| self.tracked.is_none())
            && self.expired == Some((slot.epoch, Some(self.epoch)))
            && matches!(slot.content, Content::Decoded(_))
            && (slot.version, slot.uid()) == (version, &object.meta.uid)
        {
            slot.epoch = self.epoch;
            return Vec::new();
        }
        let mut index = P::index(&object.meta);
        index.retain(|key| self.keeps(key));
        if index.is_empty() {
            return self.replace(key, None);
        }
        let uid = object.meta.uid.as_str().into();
        let content = match object.project::<P>() {
            Ok(cached) => {
                cached.index_by_body(&mut index);
                // Decoding leaves spare capacity in every list, and a clone has none.
                Content::Decoded(Arc::new(cached.clone()))
            }
            Err(error) => Content::Undecodable { uid, cause: format!("{error:#}").into() },
        };
        if index.is_empty() {
            return self.replace(key, None);
        }
        let share = |index_key: P::Index| {
            let known = || Some(Arc::clone(self.index.get_key_value(&index_key)?.0));
            index_key.share(&key).or_else(known).unwrap_or_else(|| Arc::new(index_key))
        };
        let mut index: Vec<_> = index.into_iter().map(share).collect();
        index.shrink_to_fit();
        self.replace(key, Some(Slot { version, epoch: self.epoch, index, content }))
    }

    fn finish_list(&mut self) -> Vec<P::Index> {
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

    fn replace(&mut self, mut key: SharedKey, mut new: Option<Slot<P>>) -> Vec<P::Index> {
        let mut enqueued = Vec::new();
        let old = self.slots.remove_entry(&key);
        self.weight -= old.as_ref().map_or(0, |(_, old)| old.weight());
        self.weight += new.as_ref().map_or(0, Slot::weight);
        match (old, &mut new) {
            (Some((current, old)), Some(new)) if old.reads_like(new) => {
                (key, new.index) = (current, old.index)
            }
            (old, new) => {
                for index_key in old.map(|(_, old)| old.index).unwrap_or_default() {
                    self.unindex(&index_key, &key);
                    enqueued.push(P::Index::clone(&index_key));
                }
                for index_key in new.iter().flat_map(|new| &new.index) {
                    let members = self
                        .index
                        .entry(Arc::clone(index_key))
                        .or_insert_with(|| Vec::with_capacity(1));
                    if let Err(at) = members.binary_search(&key) {
                        members.insert(at, Arc::clone(&key));
                    }
                    if !enqueued.contains(&**index_key) {
                        enqueued.push(P::Index::clone(index_key));
                    }
                }
            }
        }
        self.slots.extend(new.map(|new| (key, new)));
        enqueued
    }

    fn unindex(&mut self, index_key: &P::Index, member: &SharedKey) {
        let Some(members) = self.index.get_mut(index_key) else { return };
        if let Ok(at) = members.binary_search(member) {
            members.remove(at);
        }
        if members.is_empty() {
            self.index.remove(index_key);
        }
    }
}

impl<P: Projection> Slot<P> {
    fn weight(&self) -> usize {
        /// The bytes that a slot's keys and map entries take.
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
