//! Watched objects, shrunk to what a plan reads.

mod follow;
mod object;
mod store;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use kube::Client;
use kube::api::{GetParams, ListParams, ObjectList};
use mc_core::ObjectKey;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

pub(crate) use self::object::RawObject;
pub use self::object::{Cached, Meta, Projection, Target};
pub(crate) use self::store::Epoch;
use self::store::Store;
use crate::connect::{explain, in_time, is_dropped};
use crate::kind::Served;
use crate::{Kind, metrics};

/// Which objects a [`Cache`] holds.
#[derive(Debug)]
pub struct Watch {
    name: &'static str,
    kind: Kind,
    labels: Option<String>,
    fields: Option<String>,
    /// For a cache on demand, the cache that creates the demand.
    demand: Option<watch::Receiver<Progress>>,
}

impl Watch {
    /// Every object of `kind`. `name` labels the cache's logs and metrics.
    pub fn all(name: &'static str, kind: Kind) -> Self {
        Self { name, kind, labels: None, fields: None, demand: None }
    }

    /// Only those that match a label selector.
    pub fn labelled(self, selector: impl Into<String>) -> Self {
        Self { labels: Some(selector.into()), ..self }
    }

    /// Only those of this name. A role that is limited by `resourceNames` allows such a watch.
    pub fn named(self, name: &str) -> Self {
        Self { fields: Some(format!("metadata.name={name}")), ..self }
    }
}

/// Why a cache cannot say what there is. That never means that there is nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CacheError {
    /// The objects have not been listed yet.
    #[error("the cache is not synced")]
    NotSynced,
    /// The object exists but makes no sense.
    #[error("cannot read {object}: {cause}; correct or delete it")]
    Undecodable {
        /// Its kind and key.
        object: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The API server closed a connection under a call.
    #[error("{0}")]
    Dropped(String),
    /// A call to the API server failed.
    #[error("{0}")]
    Api(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Starting,
    Failing(String),
    Synced,
}

/// The projections of watched objects, filed under their [`Projection::index`] keys.
/// It shows a write through the [`Writer`](crate::writer::Writer) at once, ahead of the watch.
pub struct Cache<P>(Arc<Shared<P>>);

struct Shared<P> {
    client: Client,
    watch: Watch,
    store: Mutex<Store<P>>,
    progress: watch::Sender<Progress>,
    subscribers: RwLock<Vec<Subscriber>>,
}

type Subscriber = Box<dyn Fn(&ObjectKey) + Send + Sync>;

impl<P> Clone for Cache<P> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<P: Projection> Cache<P> {
    pub(crate) fn new(client: Client, watch: Watch) -> Self {
        let store = Mutex::new(Store::new(watch.kind.name(), watch.demand.is_some()));
        let progress = watch::Sender::new(Progress::Starting);
        Self(Arc::new(Shared { client, watch, store, progress, subscribers: RwLock::default() }))
    }

    /// A second cache that holds only what is filed under a key which this one has, so
    /// that its size follows this cache's and not the cluster's. Call [`Cache::load`] on it
    /// before reading a key.
    pub fn dependent<D: Projection>(&self, runtime: &mut crate::Runtime, watch: Watch) -> Cache<D> {
        let dependent = runtime.cache(Watch { demand: Some(self.progress()), ..watch });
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
        dependent
    }

    /// Calls `wake` with each index key under which a projection came, changed or went.
    pub fn on_change(&self, wake: impl Fn(&ObjectKey) + Send + Sync + 'static) {
        self.0.subscribers.write().push(Box::new(wake));
    }

    /// The objects filed under `key`, by name.
    ///
    /// # Errors
    ///
    /// If they are not known yet, or one of them is undecodable.
    pub fn list(&self, key: &ObjectKey) -> Result<Vec<Arc<Cached<P>>>, CacheError> {
        self.0.store.lock().filed_under(key)
    }

    /// The object filed under `key`, in a cache that files each under its own.
    ///
    /// # Errors
    ///
    /// As for [`Cache::list`].
    pub fn get(&self, key: &ObjectKey) -> Result<Option<Arc<Cached<P>>>, CacheError> {
        Ok(self.list(key)?.pop())
    }

    /// Whether anything is known to be filed under `key`, decodable or not.
    pub fn has(&self, key: &ObjectKey) -> bool {
        self.0.store.lock().has(key)
    }

    /// Every key that has something filed under it, sorted.
    pub fn keys(&self) -> Vec<ObjectKey> {
        self.0.store.lock().keys().cloned().collect()
    }

    /// Makes a [dependent](Cache::dependent) cache complete for `key`. The first time for a
    /// key that came after the cache was listed, it lists the objects that have `key`'s name
    /// in `label`, or without a label, as their own name.
    ///
    /// # Errors
    ///
    /// If that list fails.
    pub async fn load(&self, key: &ObjectKey, label: Option<&str>) -> Result<(), CacheError> {
        if self.0.store.lock().is_complete(key) {
            return Ok(());
        }
        let requests = self.served().await?.requests(&key.namespace);
        let named = label.map(|label| format!("{label}={}", key.name));
        let labels: Vec<_> = self.0.watch.labels.iter().cloned().chain(named).collect();
        let params = ListParams {
            label_selector: Some(labels.join(",")),
            field_selector: label.is_none().then(|| format!("metadata.name={}", key.name)),
            ..ListParams::default()
        };
        let request = requests.list(&params).map_err(kube::Error::BuildRequest)?;
        if !self.0.store.lock().begin_load(key) {
            return Err(CacheError::NotSynced);
        }
        let listed = in_time(self.0.client.request::<ObjectList<RawObject>>(request)).await;
        let (found, outcome) = match listed {
            Ok(list) => (Some(list.items), Ok(())),
            Err(error) => (None, Err(error.into())),
        };
        self.update(|store| {
            store.end_load(key, found);
            Vec::new()
        });
        outcome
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

    /// Whether status is written apart from the rest. If not, writing it also raises the
    /// object's generation.
    ///
    /// # Errors
    ///
    /// If discovery fails.
    pub async fn has_status_subresource(&self) -> Result<bool, CacheError> {
        Ok(self.served().await?.has_status_subresource)
    }

    pub(crate) async fn fetch_as<T: serde::de::DeserializeOwned>(
        &self,
        key: &ObjectKey,
    ) -> Result<Option<T>, CacheError> {
        let request =
            self.served().await?.requests(&key.namespace).get(&key.name, &GetParams::default());
        match in_time(self.0.client.request(request.map_err(kube::Error::BuildRequest)?)).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    pub(crate) fn project(&self, object: RawObject) -> Result<Cached<P>, CacheError> {
        let key = object.meta.key();
        let undecodable = |error| CacheError::undecodable(self.kind(), &key, &format!("{error:#}"));
        object.project().map_err(undecodable)
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0.client
    }

    pub(crate) fn kind(&self) -> &str {
        self.0.watch.kind.name()
    }

    pub(crate) fn progress(&self) -> watch::Receiver<Progress> {
        self.0.progress.subscribe()
    }

    pub(crate) async fn served(&self) -> Result<Served, CacheError> {
        let kind = &self.0.watch.kind;
        kind.served(&self.0.client).await?.ok_or_else(|| {
            CacheError::Api(format!(
                "the CRD {} is not installed; install the chart, or apply the output of `crds`",
                kind.qualified_plural()
            ))
        })
    }

    pub(crate) fn epoch(&self) -> Epoch {
        self.0.store.lock().epoch()
    }

    pub(crate) fn remember_write(&self, sent_in: Epoch, object: RawObject) {
        self.update(|store| store.on_written(sent_in, object));
    }

    pub(crate) fn remember_delete(&self, target: &Target) {
        self.update(|store| store.on_deleted(target));
    }

    fn update(&self, change: impl FnOnce(&mut Store<P>) -> Vec<ObjectKey>) {
        let mut store = self.0.store.lock();
        let woken = change(&mut store);
        let size = store.len().try_into().unwrap_or(i64::MAX);
        // Subscribers may read the cache.
        drop(store);
        metrics::CACHE_OBJECTS.with_label_values(&[self.0.watch.name]).set(size);
        for key in &woken {
            self.0.subscribers.read().iter().for_each(|wake| wake(key));
        }
    }
}

impl CacheError {
    fn undecodable(kind: &str, key: &ObjectKey, cause: &str) -> Self {
        // serde quotes the value that it stumbles over.
        let cause = if kind == "Secret" { "it is malformed" } else { cause };
        Self::Undecodable { object: format!("{kind} {key}"), cause: cause.to_owned() }
    }
}

impl From<kube::Error> for CacheError {
    fn from(error: kube::Error) -> Self {
        if is_dropped(&error) { Self::Dropped(explain(&error)) } else { Self::Api(explain(&error)) }
    }
}
