//! Watched objects, shrunk to what a plan reads.

mod availability;
mod erased;
mod foreign;
mod index;
mod live;
mod object;
mod pages;
mod reflector;
mod relist;
mod restored;
mod source;
mod store;
#[cfg(test)]
mod tests;
mod tracker;
mod watcher;

use std::sync::Arc;

use self::watcher::{Event, Start};
use futures::future::BoxFuture;
use kube::Client;
use kube::api::{ListParams, PostParams};
use mc_core::ObjectKey;
use parking_lot::{Mutex, RwLock};
use prometheus::IntGauge;
use tokio::sync::watch;

pub use self::availability::Availability;
pub(crate) use self::erased::AnyCache;
pub use self::foreign::ForeignKeys;
pub use self::index::{IndexKey, NameOr};
pub(crate) use self::object::RawObject;
pub use self::object::{Cached, Meta, ObjectVersion, Presence, Projection};
use self::reflector::Reflector;
pub(crate) use self::relist::Relist;
pub use self::source::Watch;
pub(crate) use self::source::{Source, SyncStatus, Verify};
pub(crate) use self::store::Epoch;
use self::store::Store;
pub use self::tracker::Tracker;
use crate::connect::in_time;
pub use crate::error::CacheError;
use crate::health::Health;
use crate::kind::Served;
use crate::metrics;
use crate::problems::Problems;

/// The projections of watched objects, indexed by their [`Projection::index`] keys.
/// It shows a write through the [`Writer`](crate::writer::Writer) at once, ahead of the watch.
pub struct Cache<P: Projection>(Arc<Shared<P>>);

struct Shared<P: Projection> {
    source: Arc<Source>,
    store: Mutex<Store<P>>,
    subscribers: RwLock<Vec<Subscriber<P::Index>>>,
    /// The object count. Caches with the same name share one gauge, which shows their sum.
    size: IntGauge,
}

impl<P: Projection> Drop for Shared<P> {
    fn drop(&mut self) {
        self.size.sub(self.store.get_mut().size());
    }
}

type Subscriber<I> = Box<dyn Fn(&I) + Send + Sync>;

impl<P: Projection> Clone for Cache<P> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<P: Projection> Cache<P> {
    pub(crate) fn new(client: Client, watch: Watch) -> Self {
        let store = Mutex::new(Store::new(watch.kind.name(), watch.on_demand));
        let size = metrics::CACHE_OBJECTS.with_label_values(&[&watch.name]);
        let source = Arc::new(Source::new(client, watch));
        Self(Arc::new(Shared { source, store, subscribers: RwLock::default(), size }))
    }

    /// Makes `dependent` keep only the index keys that this cache has.
    pub(crate) fn bind_dependent<D: Projection<Index = P::Index>>(&self, dependent: &Cache<D>) {
        let (parent, child) = (self.clone(), dependent.clone());
        self.on_change(move |key| {
            let wanted = parent.has(key);
            child.update(|store| {
                if wanted {
                    store.track(key)
                } else {
                    store.untrack(key)
                }
                Vec::new()
            });
        });
    }

    /// Calls `enqueue` with each index key of a projection that is added, changed or removed.
    pub fn on_change(&self, enqueue: impl Fn(&P::Index) + Send + Sync + 'static) {
        self.0.subscribers.write().push(Box::new(enqueue));
    }

    /// Waits until the cache has listed and its watch works; see [`Watch::non_blocking`].
    pub async fn synced(&self) {
        // The cache owns the sender, so this cannot fail.
        let _ = self.sync_status().wait_for(|sync_status| *sync_status == SyncStatus::Synced).await;
    }

    /// Tells an [optional](Watch::optional) kind that has no objects from one that is missing.
    pub fn availability(&self) -> &Availability {
        &self.0.source.availability
    }

    /// The objects indexed by `key`, sorted by name.
    ///
    /// # Errors
    ///
    /// If they are not known yet, or one of them is undecodable.
    pub fn list(&self, key: &P::Index) -> Result<Vec<Arc<Cached<P>>>, CacheError> {
        self.0.store.lock().indexed_by(key)
    }

    /// The object indexed by `key`, in a cache that indexes each object by its name.
    ///
    /// # Errors
    ///
    /// As for [`Cache::list`].
    pub fn get(&self, key: &P::Index) -> Result<Option<Arc<Cached<P>>>, CacheError> {
        Ok(self.list(key)?.pop())
    }

    /// The object of this name, whatever it is indexed by.
    ///
    /// # Errors
    ///
    /// As for [`Cache::list`].
    pub fn named(&self, key: &ObjectKey) -> Result<Option<Arc<Cached<P>>>, CacheError> {
        self.0.store.lock().named(key)
    }

    /// Every object once, sorted by name.
    ///
    /// # Errors
    ///
    /// As for [`Cache::list`].
    pub fn all(&self) -> Result<Vec<Arc<Cached<P>>>, CacheError> {
        self.0.store.lock().all()
    }

    /// Whether anything is known to be indexed by `key`, decodable or not.
    pub fn has(&self, key: &P::Index) -> bool {
        self.0.store.lock().has(key)
    }

    /// Every index key in use, sorted. Before the cache is synced there are none.
    pub fn keys(&self) -> Vec<P::Index> {
        self.0.store.lock().keys().cloned().collect()
    }

    /// The names among [`Cache::keys`] that have this namespace.
    pub fn keys_in(&self, namespace: &str) -> Vec<ObjectKey> {
        let first = P::Index::of_name(ObjectKey::new(namespace, ""));
        let name = |key: &P::Index| key.as_name().filter(|it| it.namespace == namespace).cloned();
        first.map(|first| self.keys_from(&first, name)).unwrap_or_default()
    }

    /// Maps the sorted index keys from `first` on with `take`, until it returns `None`.
    pub fn keys_from<T>(&self, first: &P::Index, take: impl Fn(&P::Index) -> Option<T>) -> Vec<T> {
        self.0.store.lock().keys_from(first).map_while(take).collect()
    }

    /// About how many bytes it holds; see [`Projection::weight`].
    pub fn weight(&self) -> usize {
        self.0.store.lock().weight()
    }

    /// Reads the object named `key` from the API server, whether or not the cache would hold it.
    ///
    /// # Errors
    ///
    /// If the call fails or the object is undecodable.
    pub async fn fetch(&self, key: &ObjectKey) -> Result<Option<Cached<P>>, CacheError> {
        let Some(object) = self.fetch_as::<RawObject>(key).await? else { return Ok(None) };
        self.project(object).map(Some)
    }

    /// [`Cache::fetch`] for every object of the kind in `namespace`.
    ///
    /// # Errors
    ///
    /// As for `fetch`.
    pub async fn fetch_in(&self, namespace: &str) -> Result<Vec<Cached<P>>, CacheError> {
        let mut all = Vec::new();
        let mut keep = |object| self.project(object).map(|it| all.push(it));
        self.0.source.each_in(namespace, &mut keep).await?;
        Ok(all)
    }

    /// Lists live the objects whose `label` has the name of `key` as its value, or without a
    /// `label` the object of that name. Unlike [`Cache::fetch`] it needs no permission to get.
    ///
    /// # Errors
    ///
    /// If the call fails, or an object is undecodable.
    pub async fn fetch_by(
        &self,
        key: &ObjectKey,
        label: Option<&str>,
    ) -> Result<Vec<Cached<P>>, CacheError> {
        self.source().list(key, label).await?.into_iter().map(|it| self.project(it)).collect()
    }

    /// Lists live, as JSON, the objects in `namespace` that match the selector `labels`.
    ///
    /// # Errors
    ///
    /// If the call fails.
    pub async fn fetch_selected(
        &self,
        namespace: &str,
        labels: &str,
    ) -> Result<serde_json::Value, CacheError> {
        let request =
            self.served().await?.requests(namespace).list(&ListParams::default().labels(labels));
        Ok(in_time(self.client().request(request.map_err(kube::Error::BuildRequest)?)).await?)
    }

    /// Whether the cluster has this subresource of the kind.
    ///
    /// # Errors
    ///
    /// If discovery fails.
    pub async fn has_subresource(&self, name: &str) -> Result<bool, CacheError> {
        Ok(self.served().await?.has_subresource(self.client(), name).await?)
    }

    /// Whether the cluster has the kind. An [optional](Watch::optional) one may be missing.
    ///
    /// # Errors
    ///
    /// If discovery fails.
    pub async fn is_served(&self) -> Result<bool, CacheError> {
        Ok(self.source().watch.kind.served(self.client()).await?.is_some())
    }

    /// Whether the kind has a status subresource. Without one, writing the status also raises the
    /// object's generation.
    ///
    /// # Errors
    ///
    /// If discovery fails.
    pub async fn has_status_subresource(&self) -> Result<bool, CacheError> {
        Ok(self.served().await?.has_status_subresource)
    }

    /// [`Cache::fetch`] for more of the object than its projection has.
    ///
    /// # Errors
    ///
    /// If the call fails or the object is no `T`.
    pub async fn fetch_as<T: serde::de::DeserializeOwned>(
        &self,
        key: &ObjectKey,
    ) -> Result<Option<T>, CacheError> {
        self.0.source.get(key).await
    }

    /// Puts `object` through the API server's admission, which may reject it. Nothing is stored.
    ///
    /// # Errors
    ///
    /// If the call fails.
    pub async fn dry_run_create(
        &self,
        namespace: &str,
        object: &serde_json::Value,
    ) -> Result<(), CacheError> {
        let params = PostParams { dry_run: true, field_manager: None };
        let request = self
            .served()
            .await?
            .requests(namespace)
            .create(&params, object.to_string().into_bytes());
        match in_time(self.client().request_text(request.map_err(kube::Error::BuildRequest)?)).await
        {
            Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => Ok(()),
            outcome => Ok(outcome.map(drop)?),
        }
    }

    pub(crate) fn project(&self, object: RawObject) -> Result<Cached<P>, CacheError> {
        object.decode(self.kind())
    }

    /// Projects the reply to a write. Usually that version is cached already, and is reused.
    pub(crate) fn project_written(&self, object: RawObject) -> Result<Cached<P>, CacheError> {
        self.version(&object.meta.target()).map_or_else(|| self.project(object), Ok)
    }

    /// The object named `key`, even while a list is under way.
    pub(crate) fn peek(&self, key: &ObjectKey) -> Option<Arc<Cached<P>>> {
        self.0.store.lock().peek(key)
    }

    /// The projection of just this version, if it is cached.
    pub(crate) fn version(&self, target: &ObjectVersion) -> Option<Cached<P>> {
        self.0.store.lock().version(target).map(Arc::unwrap_or_clone)
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0.source.client
    }

    pub(crate) fn kind(&self) -> &str {
        self.0.source.kind()
    }

    pub(crate) fn source(&self) -> Arc<Source> {
        Arc::clone(&self.0.source)
    }

    pub(crate) fn sync_status(&self) -> watch::Receiver<SyncStatus> {
        self.0.source.sync_status.subscribe()
    }

    pub(crate) fn follow(
        &self,
        health: Health,
        problems: Option<Problems>,
    ) -> BoxFuture<'static, ()> {
        let cache = self.clone();
        let on_event = Box::new(move |event| {
            let drops = |object: &RawObject| {
                cache.0.source.watch.filter.as_ref().is_some_and(|keep| !keep(&object.meta))
            };
            let event = match event {
                Event::InitApply(object) if drops(&object) => return,
                Event::Apply(object) if drops(&object) => Event::Delete(object),
                event => event,
            };
            cache.update(|store| store.on_event(event));
        });
        Reflector::start(self.source(), Start::WithList, on_event, health, problems)
    }

    pub(crate) async fn served(&self) -> Result<Served, CacheError> {
        self.0.source.served().await
    }

    fn update(&self, change: impl FnOnce(&mut Store<P>) -> Vec<P::Index>) {
        let mut store = self.0.store.lock();
        let before = store.size();
        let enqueued = change(&mut store);
        self.0.size.add(store.size() - before);
        // Subscribers may read the cache.
        drop(store);
        self.notify(&enqueued);
    }

    fn notify(&self, keys: &[P::Index]) {
        for key in keys {
            self.0.subscribers.read().iter().for_each(|enqueue| enqueue(key));
        }
    }
}

impl<P: Projection<Index = ObjectKey>> Cache<P> {
    /// Makes a [dependent](crate::Runtime::dependent_cache) cache complete for `key`. If the parent
    /// gained `key` after the cache was listed, the first call lists the objects whose `label` has
    /// `key`'s name as its value. Without a `label`, it lists the object of that name.
    ///
    /// # Errors
    ///
    /// If that list fails.
    pub async fn load(&self, key: &ObjectKey, label: Option<&str>) -> Result<(), CacheError> {
        if self.0.store.lock().is_complete(key) {
            return Ok(());
        }
        if !self.0.store.lock().begin_load(key) {
            return Err(CacheError::NotSynced);
        }
        let (found, outcome) = match self.0.source.list(key, label).await {
            Ok(found) => (Some(found), Ok(())),
            Err(error) => (None, Err(error)),
        };
        self.update(|store| {
            store.end_load(key, found);
            Vec::new()
        });
        outcome
    }
}
