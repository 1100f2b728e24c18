//! An on-demand cache of the objects that other objects refer to by name.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use super::watcher::{Event, Start};
use futures::future::BoxFuture;
use kube::Client;
use mc_core::ObjectKey;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::reflector::Reflector;
use super::source::Source;
use super::{CacheError, Cached, Projection, RawObject, Watch};
use crate::health::Health;
use crate::metrics;
use crate::problems::Problems;

/// Holds just the objects that the keys of one queue have asked for, and enqueues those keys
/// when they change. The kind is never listed: it is watched as bare metadata, and an object is
/// read when it is first asked for and after each change. So the others cost nothing.
pub struct Tracker<P, K>(Arc<Shared<P, K>>);

struct Shared<P, K> {
    source: Arc<Source>,
    label: Option<&'static str>,
    enqueue: Box<dyn Fn(&K) + Send + Sync>,
    state: Mutex<State<P, K>>,
}

struct State<P, K> {
    entries: HashMap<ObjectKey, Entry<P, K>>,
    /// The keys that each reader has asked for: the inverse of the entries' `readers`.
    reads: HashMap<K, Vec<ObjectKey>>,
}

struct Entry<P, K> {
    readers: HashSet<K>,
    /// A change replaces this cell, so a read in flight fills the old cell and is not cached.
    found: Arc<OnceCell<Vec<Arc<Cached<P>>>>>,
}

impl<P: Projection, K: Clone + Eq + Hash + Send + Sync + 'static> Tracker<P, K> {
    pub(crate) fn new(
        client: Client,
        watch: Watch,
        label: Option<&'static str>,
        enqueue: Box<dyn Fn(&K) + Send + Sync>,
    ) -> Self {
        metrics::CACHE_OBJECTS.with_label_values(&[&watch.name]).set(0);
        let state = Mutex::new(State { entries: HashMap::new(), reads: HashMap::new() });
        Self(Arc::new(Shared {
            source: Arc::new(Source::new(client, watch)),
            label,
            enqueue,
            state,
        }))
    }

    /// The objects indexed by `key`. From now on `reader` is enqueued when they come, change or go.
    ///
    /// # Errors
    ///
    /// If they cannot be read, or one of them is undecodable.
    pub async fn list(
        &self,
        reader: &K,
        key: &ObjectKey,
    ) -> Result<Vec<Arc<Cached<P>>>, CacheError> {
        let found = self.update(|state| {
            let fresh = || Entry { readers: HashSet::new(), found: Arc::default() };
            let entry = state.entries.entry(key.clone()).or_insert_with(fresh);
            if entry.readers.insert(reader.clone()) {
                state.reads.entry(reader.clone()).or_default().push(key.clone());
            }
            Arc::clone(&entry.found)
        });
        let read = || async {
            let project = |object: RawObject| object.decode(self.0.source.watch.kind.name());
            let objects = self.0.source.list(key, self.0.label).await?;
            objects.into_iter().map(|object| project(object).map(Arc::new)).collect()
        };
        found.get_or_try_init(read).await.cloned()
    }

    /// [`Tracker::list`] for the one object named `key`.
    ///
    /// # Errors
    ///
    /// As for `list`.
    pub async fn get(
        &self,
        reader: &K,
        key: &ObjectKey,
    ) -> Result<Option<Arc<Cached<P>>>, CacheError> {
        Ok(self.list(reader, key).await?.pop())
    }

    /// Unsubscribes `reader` from every key except those that `keeps` accepts.
    pub fn release(&self, reader: &K, keeps: impl Fn(&ObjectKey) -> bool) {
        self.update(|state| {
            let Some(keys) = state.reads.get_mut(reader) else { return };
            for key in keys.extract_if(.., |key| !keeps(key)) {
                let Some(entry) = state.entries.get_mut(&key) else { continue };
                entry.readers.remove(reader);
                if entry.readers.is_empty() {
                    state.entries.remove(&key);
                }
            }
            if keys.is_empty() {
                state.reads.remove(reader);
            }
        });
    }

    pub(crate) fn source(&self) -> Arc<Source> {
        Arc::clone(&self.0.source)
    }

    pub(crate) fn follow(
        &self,
        health: Health,
        problems: Option<Problems>,
    ) -> BoxFuture<'static, ()> {
        let tracker = self.clone();
        let on_event = Box::new(move |event| tracker.on_event(&event));
        Reflector::start(self.source(), Start::Now, on_event, health, problems)
    }

    fn on_event(&self, event: &Event) {
        let mut state = self.0.state.lock();
        let outdate = |entry: &mut Entry<P, K>| {
            entry.found = Arc::default();
            entry.readers.iter().for_each(&self.0.enqueue);
        };
        let (Event::Apply(object) | Event::Delete(object)) = event else {
            return state.entries.values_mut().for_each(outdate);
        };
        let keys = match self.0.label {
            Some(label) => object.meta.named_by(label),
            None => vec![object.meta.key()],
        };
        for key in keys {
            state.entries.get_mut(&key).map(outdate);
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut State<P, K>) -> T) -> T {
        let mut state = self.0.state.lock();
        let before = state.entries.len();
        let result = change(&mut state);
        if state.entries.len() != before {
            let size = state.entries.len().try_into().unwrap_or(i64::MAX);
            metrics::CACHE_OBJECTS.with_label_values(&[&self.0.source.watch.name]).set(size);
        }
        result
    }
}

impl<P, K> Clone for Tracker<P, K> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}
