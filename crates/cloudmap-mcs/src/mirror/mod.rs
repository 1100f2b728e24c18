//! Our cache of Cloud Map, which has no watch and so is polled.
//!
//! One revision poll covers a namespace: each change to an export changes its record's id, and
//! the record's digest says when a read of the service has caught up. See [`pace`].
//!
//! Every list and every service is a key of its own in a queue, so one that fails backs off
//! alone while its last good read stays in place.

mod account;
mod list_pace;
mod lists;
mod outages;
mod pace;
mod packed;
mod reads;
mod revisions;
mod state;
mod unannounced;

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use mc_core::ObjectKey;
use mc_core::model::ClusterSetId;
use mc_runtime::cache::{Cache, Presence, Projection, Watch};
use mc_runtime::queue::Queue;
use mc_runtime::{Kind, Runtime};
use parking_lot::{Mutex, RwLock};

use self::account::Account;
use self::lists::List;
pub(crate) use self::pace::Pace;
use self::state::State;
use crate::cloudmap::CloudMap;
use crate::format::{Instances, RECORDS_SERVICE};
use crate::identity::Properties;

/// Lists wait on a slow rate limit, so more workers would only queue up ahead of exports.
const LIST_CONCURRENCY: usize = 2;
const READ_CONCURRENCY: usize = 16;

pub(crate) struct Mirror {
    cloud_map: Arc<CloudMap>,
    properties: Properties,
    namespaces: Cache<Presence>,
    pace: Pace,
    /// The cached state, and the clusterset that it was read for.
    state: Mutex<(Option<ClusterSetId>, State)>,
    outages: outages::Outages,
    account: Mutex<Account>,
    signs: list_pace::Signs,
    /// The two lists of the whole account, which must not wait behind those of each namespace.
    polls: Queue<List>,
    lists: Queue<List>,
    reads: Queue<ObjectKey>,
    subscribers: RwLock<Vec<Subscriber>>,
    /// Each function lists keys to enqueue when their namespace becomes known.
    waiting: RwLock<Vec<Keys>>,
}

type Subscriber = Box<dyn Fn(&ObjectKey) + Send + Sync>;
type Keys = Box<dyn Fn() -> Vec<ObjectKey> + Send + Sync>;

impl Mirror {
    pub(crate) fn set_up(
        runtime: &mut Runtime,
        cloud_map: &Arc<CloudMap>,
        properties: &Properties,
        pace: Pace,
    ) -> Arc<Self> {
        let mirror = Arc::new(Self {
            cloud_map: Arc::clone(cloud_map),
            properties: properties.clone(),
            namespaces: runtime.cache(Watch::all("namespaces", Kind::built_in::<Namespace>())),
            pace,
            state: Mutex::default(),
            outages: Default::default(),
            account: Mutex::default(),
            signs: Default::default(),
            polls: runtime.queue("cloudmap-list"),
            lists: runtime.queue("cloudmap-namespace"),
            reads: runtime.queue("cloudmap-read"),
            subscribers: RwLock::default(),
            waiting: RwLock::default(),
        });
        mirror.enqueue_lists();
        properties.on_change({
            let mirror = Arc::clone(&mirror);
            move || {
                *mirror.state.lock() = Default::default();
                mirror.enqueue_lists();
            }
        });
        mirror.namespaces.on_change({
            let mirror = Arc::clone(&mirror);
            move |namespace| {
                mirror.state.lock().1.forget(&namespace.name);
                mirror.enqueue_namespace(&namespace.name);
            }
        });

        let routine = runtime.queue("cloudmap-resync");
        [List::Resync, List::Sweep].into_iter().for_each(|list| routine.enqueue(list));
        for queue in [&mirror.polls, &mirror.lists, &routine] {
            runtime.work(queue, LIST_CONCURRENCY, Arc::clone(&mirror), Self::list);
        }
        runtime.work(&mirror.reads, READ_CONCURRENCY, Arc::clone(&mirror), Self::read);
        mirror
    }

    /// Calls `enqueue` with each exported service whose instances change or become known.
    pub(crate) fn on_change(&self, enqueue: impl Fn(&ObjectKey) + Send + Sync + 'static) {
        self.subscribers.write().push(Box::new(enqueue));
    }

    /// The records and endpoints of `key`, of every clusterset; `None` while they are unknown
    /// to us as a member of `clusterset`.
    pub(crate) fn instances(
        &self,
        clusterset: &ClusterSetId,
        key: &ObjectKey,
    ) -> Option<Instances> {
        self.with_state(clusterset, |state| state.instances(key)).flatten()
    }

    /// The id of the Cloud Map service from which the instances that we have of `service` came.
    pub(crate) fn service_id(
        &self,
        clusterset: &ClusterSetId,
        service: &ObjectKey,
    ) -> Option<String> {
        self.with_state(clusterset, |state| state.read_id(service)).flatten()
    }

    /// Whether `namespace` exists here and can take new objects. Only those are polled.
    pub(crate) fn is_local(&self, namespace: &str) -> bool {
        let local = self.namespaces.get(&ObjectKey::cluster_scoped(namespace));
        local.is_ok_and(|local| local.is_some_and(|local| !local.is_terminating))
    }

    /// Also enqueues the keys of `cache` when their namespace becomes known. Nothing else would
    /// enqueue a service that is gone from Cloud Map.
    pub(crate) fn enqueue_when_known<P: Projection<Index = ObjectKey>>(&self, cache: &Cache<P>) {
        let cache = cache.clone();
        self.waiting.write().push(Box::new(move || cache.keys()));
    }

    /// Enqueues every service that is known.
    pub(crate) fn enqueue_all(&self) {
        let services = self.state.lock().1.services();
        services.iter().for_each(|key| self.enqueue(key));
        self.enqueue_waiting(|_| true);
    }

    fn enqueue(&self, key: &ObjectKey) {
        self.subscribers.read().iter().for_each(|enqueue| enqueue(key));
    }

    fn enqueue_lists(&self) {
        self.polls.enqueue(List::Account);
        self.polls.enqueue(List::Namespaces);
    }

    fn enqueue_namespace(&self, namespace: &str) {
        self.lists.enqueue(List::Services(namespace.to_owned()));
        self.reads.enqueue(ObjectKey::new(namespace, RECORDS_SERVICE));
    }

    /// Runs `f` on the state. `None` if the state is not for `clusterset`, as after a change of id.
    fn with_state<T>(
        &self,
        clusterset: &ClusterSetId,
        f: impl FnOnce(&mut State) -> T,
    ) -> Option<T> {
        let (about, state) = &mut *self.state.lock();
        (about.as_ref() == Some(clusterset)).then(|| f(state))
    }

    fn enqueue_waiting(&self, concerns: impl Fn(&str) -> bool) {
        let waiting: Vec<_> = self.waiting.read().iter().flat_map(|keys| keys()).collect();
        waiting.iter().filter(|key| concerns(&key.namespace)).for_each(|key| self.enqueue(key));
    }
}
