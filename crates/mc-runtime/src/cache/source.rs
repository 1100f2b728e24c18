//! Which objects a cache watches, in which cluster, and whether it is synced.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use futures::future::BoxFuture;
use kube::Client;
use tokio::sync::{Notify, watch};

use super::watcher::PAGE_SIZE;
use super::{Cache, CacheError, Meta, Projection, Relist};
use crate::Kind;
use crate::connect::RequiredCluster;
use crate::kind::Served;

/// Which objects a [`Cache`] or a [`Tracker`](super::Tracker) follows.
pub struct Watch {
    pub(super) name: String,
    pub(super) kind: Kind,
    /// Empty for all namespaces.
    pub(super) namespace: String,
    pub(super) labels: Option<String>,
    pub(super) fields: Option<String>,
    pub(super) metadata_only: bool,
    pub(super) is_off: bool,
    pub(super) optional: bool,
    pub(super) may_be_forbidden: bool,
    pub(super) blocks: Blocks,
    pub(super) is_remote: bool,
    /// The cluster's name, where many clusters each have a cache of this name.
    pub(super) owner: Option<Arc<str>>,
    /// The client of a required cluster, which replaces the runtime's own.
    pub(super) elsewhere: Option<Client>,
    pub(super) filter: Option<Filter>,
    pub(super) verify: Option<Verify>,
    /// Shared by the caches that the runtime holds.
    pub(super) relist: Option<Arc<Relist>>,
    pub(super) on_demand: bool,
    /// The cache that must sync first: a dependent cache's parent, or one that the filter reads.
    pub(super) after: Option<watch::Receiver<SyncStatus>>,
}

/// Checks a cluster's identity, and fails with the reason if it is the wrong cluster.
pub(crate) type Verify = Arc<dyn Fn() -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

type Filter = Box<dyn Fn(&Meta) -> bool + Send + Sync>;

/// When reconciles wait for a cache to be listed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Blocks {
    Always,
    AfterRestore,
    Never,
}

impl Watch {
    /// Every object of `kind`, whose plural labels the cache's logs and metrics.
    pub fn of(kind: Kind) -> Self {
        let plural = kind.plural().to_owned();
        Self::all(&plural, kind)
    }

    /// Every object of `kind`. `name`, in lower-case words joined by hyphens, labels the cache's
    /// logs and metrics.
    pub fn all(name: &str, kind: Kind) -> Self {
        let (name, namespace) = (name.to_owned(), String::new());
        Self {
            name,
            kind,
            namespace,
            labels: None,
            fields: None,
            metadata_only: false,
            is_off: false,
            optional: false,
            may_be_forbidden: false,
            blocks: Blocks::Always,
            is_remote: false,
            owner: None,
            elsewhere: None,
            filter: None,
            verify: None,
            relist: None,
            on_demand: false,
            after: None,
        }
    }

    /// Changes the name that labels the cache's logs and metrics.
    pub fn metric_name(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    pub(crate) fn of_remote(self, owner: Option<Arc<str>>, verify: Option<Verify>) -> Self {
        Self { is_remote: true, owner, verify, ..self }
    }

    pub(crate) fn on_demand(self) -> Self {
        Self { on_demand: true, ..self }
    }

    pub(crate) fn relisted_by(self, relist: &Arc<Relist>) -> Self {
        Self { relist: Some(Arc::clone(relist)), ..self }
    }

    /// Watches `cluster`, which the operator cannot do without. `None` means its own.
    pub fn at(self, cluster: Option<&RequiredCluster>) -> Self {
        Self { elsewhere: cluster.map(|cluster| cluster.0.clone()), ..self }
    }

    /// Keeps only the objects that `keep` accepts, for rules that no selector can express. It is
    /// called whenever an object is added or changed.
    pub fn filter(self, keep: impl Fn(&Meta) -> bool + Send + Sync + 'static) -> Self {
        Self { filter: Some(Box::new(keep)), ..self }
    }

    /// Lists only once `other` is synced, so that [`Watch::filter`] can read `other`.
    pub fn after<P: Projection>(self, other: &Cache<P>) -> Self {
        Self { after: Some(other.sync_status()), ..self }
    }

    /// Watches only one namespace, so a Role there is enough.
    pub fn namespace(self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self }
    }

    /// Watches only the objects that match a label selector.
    pub fn label_selector(self, selector: impl Into<String>) -> Self {
        Self { labels: Some(selector.into()), ..self }
    }

    /// Watches only the objects of this name, which a role limited by `resourceNames` allows.
    pub fn named(self, name: &str) -> Self {
        Self { fields: Some(format!("metadata.name={name}")), ..self }
    }

    /// Lists and watches bring nothing but metadata, for a projection that reads no more.
    pub fn metadata_only(self) -> Self {
        Self { metadata_only: true, ..self }
    }

    /// Lets workers start before this cache is synced, though readiness still waits for it. Use it
    /// for a long list that few keys need; their reconciles await [`Cache::synced`].
    pub fn non_blocking(self) -> Self {
        Self { blocks: Blocks::Never, ..self }
    }

    /// Like [`Watch::non_blocking`], for a list that most keys need. Those that await
    /// [`Cache::synced`] only once are still paused while it is listed again after a restore.
    pub fn non_blocking_at_start(self) -> Self {
        Self { blocks: Blocks::AfterRestore, ..self }
    }

    /// Unless it `is_wanted`, the cache stays empty and makes no call.
    pub fn only_if(self, is_wanted: bool) -> Self {
        Self { is_off: !is_wanted, ..self }
    }

    /// Treats a missing CRD as an empty list, and not as an error.
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Treats a missing permission to read the kind as an empty list, and not as an error.
    pub fn if_permitted(self) -> Self {
        Self { may_be_forbidden: true, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum SyncStatus {
    Starting,
    Failing(String),
    Synced,
}

pub(crate) struct Source {
    pub(crate) client: Client,
    pub(super) watch: Watch,
    pub(crate) sync_status: watch::Sender<SyncStatus>,
    pub(super) outdated: Notify,
    /// Whether the watch has yet to show that it is current; see [`Source::catch_up`].
    pub(super) may_lag: watch::Sender<bool>,
    /// How many objects the watch covers, kept or not.
    pub(super) objects: AtomicU32,
    pub(super) availability: super::Availability,
}

impl Source {
    pub(super) fn new(client: Client, mut watch: Watch) -> Self {
        let client = watch.elsewhere.take().unwrap_or(client);
        let sync_status = watch::Sender::new(SyncStatus::Starting);
        Self {
            client,
            watch,
            sync_status,
            outdated: Notify::new(),
            may_lag: watch::Sender::default(),
            objects: AtomicU32::default(),
            availability: Default::default(),
        }
    }

    pub(crate) fn kind(&self) -> &str {
        self.watch.kind.name()
    }

    /// The name of the cluster that it watches, if that is one of many remote clusters.
    pub(crate) fn owner(&self) -> Option<&str> {
        self.watch.owner.as_deref()
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.watch.is_remote
    }

    /// Whether its cluster may have been restored, and some cache has not listed it since.
    pub(crate) fn is_relisting(&self) -> bool {
        self.watch.relist.as_ref().is_some_and(|relist| relist.is_in_progress())
    }

    pub(crate) fn is_non_blocking(&self) -> bool {
        self.watch.blocks != Blocks::Always
    }

    /// Restarts the watch. The source counts as unsynced until the restart is complete.
    pub(crate) fn start_over(&self) {
        self.sync_status.send_replace(SyncStatus::Starting);
        self.may_lag.send_replace(false);
        self.outdated.notify_one();
    }

    /// The source counts as unsynced until it has every change that the server has now. Its watch
    /// takes a second or so to show that, and a single page is read sooner.
    pub(crate) fn catch_up(&self) {
        let is_small = self.objects.load(Ordering::Relaxed) <= PAGE_SIZE;
        if is_small || *self.sync_status.borrow() != SyncStatus::Synced {
            return self.start_over();
        }
        self.sync_status.send_replace(SyncStatus::Starting);
        self.may_lag.send_replace(true);
    }

    pub(crate) async fn served(&self) -> Result<Served, CacheError> {
        self.watch.kind.served(&self.client).await?.ok_or_else(|| self.missing_crd())
    }

    pub(super) fn missing_crd(&self) -> CacheError {
        let kind = &self.watch.kind;
        CacheError::Api(format!(
            "the CRD {} is not installed; {}",
            kind.qualified_plural(),
            kind.remedy()
        ))
    }
}
