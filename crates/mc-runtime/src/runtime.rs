use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kube::Client;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::admin::{BindAddress, bind};
use crate::cache::{Availability, Cache, Projection, Relist, Source, SyncStatus, Tracker, Watch};
use crate::health::Health;
use crate::lease::Group;
use crate::legacy_controller::LegacyController;
use crate::problems::Problems;
use crate::queue::{Action, Key, Queue, Workers};
use crate::remote::Connector;
use crate::writer::Writer;

/// How long a new leader's caches may keep failing before the process exits.
const RELIST_TIMEOUT: Duration = Duration::from_secs(60);

/// What an operator sets its caches and queues up on.
///
/// Nothing runs during set-up, so no change can pass before its subscribers exist. Watches
/// start afterwards; workers only once every cache is synced and the process may write.
pub struct Runtime {
    pub(crate) client: Client,
    pub(crate) health: Health,
    pub(crate) problems: Problems,
    /// The Leases to hold instead of the one that [`App`](crate::App) was given.
    pub(crate) leases: Vec<Group>,
    /// Each binds its port, and then serves in the background.
    pub(crate) servers: Vec<BoxFuture<'static, anyhow::Result<()>>>,
    /// Turns true on SIGTERM. The servers then go on serving for `linger`.
    pub(crate) leaving: watch::Sender<bool>,
    pub(crate) linger: Duration,
    pub(crate) legacy_controller: Option<LegacyController>,
    pub(crate) renew_deadline: Option<Duration>,
    name: &'static str,
    writer: Writer,
    /// Whether the process ends when the work in hand is done.
    one_pass: bool,
    /// How many keys are due or running, over all queues.
    busy: watch::Sender<usize>,
    sources: Vec<Arc<Source>>,
    pub(crate) relist: Arc<Relist>,
    watches: Vec<BoxFuture<'static, ()>>,
    workers: Vec<BoxFuture<'static, ()>>,
    leaseless_workers: Vec<BoxFuture<'static, ()>>,
    tasks: JoinSet<()>,
    /// The workers outlive [`Runtime::run_workers`], so that a shutdown can let their writes land.
    pub(crate) working: JoinSet<()>,
}

impl Runtime {
    pub(crate) fn new(name: &'static str, client: Client, dry_run: bool, one_pass: bool) -> Self {
        let health = Health::default();
        Self {
            writer: Writer::new(name, health.clone(), dry_run),
            client,
            health,
            problems: Problems::default(),
            leases: Vec::new(),
            legacy_controller: None,
            renew_deadline: None,
            name,
            servers: Vec::new(),
            leaving: watch::Sender::default(),
            linger: Duration::ZERO,
            one_pass,
            busy: watch::Sender::default(),
            sources: Vec::new(),
            relist: Arc::default(),
            watches: Vec::new(),
            workers: Vec::new(),
            leaseless_workers: Vec::new(),
            tasks: JoinSet::new(),
            working: JoinSet::new(),
        }
    }

    /// The writer, through which every change is made.
    pub fn writer(&self) -> &Writer {
        &self.writer
    }

    /// The client of the operator's cluster, for a proxy that passes others' requests on.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The namespace that the operator runs in.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// For how long a leader may be unresponsive and still lead. `None` without leader election.
    pub fn renew_deadline(&self) -> Option<Duration> {
        self.renew_deadline
    }

    /// Adds a group of Leases, which are held all or none. The process leads once it has any group,
    /// and until it loses one. Returns whether this one is held, which it is without an election.
    ///
    /// `names` is asked before each attempt, and a name that it then returns stays needed. It is also
    /// asked for a guess before the caches are synced.
    pub fn hold_leases(
        &mut self,
        names: impl Fn() -> Vec<String> + Send + Sync + 'static,
    ) -> Availability {
        let group = Group::new(names);
        let is_held = group.is_held.clone();
        is_held.set(self.renew_deadline.is_none() || self.writer.is_dry_run());
        self.leases.push(group);
        is_held
    }

    /// Leads only while the Deployment `name`, in the operator's namespace, has no pods. That is
    /// for a replaced controller which takes no lease. Webhooks are served all the same.
    pub fn stand_by_for(&mut self, name: &str) {
        let deployments = self.cache(LegacyController::deployment(self.namespace(), name));
        self.legacy_controller = Some(LegacyController::new(name, deployments));
    }

    /// A connector, which opens other clusters.
    pub fn connector(&self) -> Connector {
        Connector { name: self.name }
    }

    /// A cache that must be synced before the process is ready.
    pub fn cache<P: Projection>(&mut self, watch: Watch) -> Cache<P> {
        let cache = Cache::new(self.client.clone(), watch.relisted_by(&self.relist));
        self.sources.push(cache.source());
        self.watches.push(cache.follow(self.health.clone(), self.cache_problems()));
        cache
    }

    /// A cache that is never filled, for live reads such as [`Cache::fetch`].
    pub fn reader<P: Projection>(&self, watch: Watch) -> Cache<P> {
        Cache::new(self.client.clone(), watch)
    }

    /// A cache that holds only what is indexed by a key which `parent` has, so that its size
    /// follows the parent's and not the cluster's. Call [`Cache::load`] before reading a key.
    pub fn dependent_cache<P: Projection, D: Projection<Index = P::Index>>(
        &mut self,
        parent: &Cache<P>,
        watch: Watch,
    ) -> Cache<D> {
        // The parent syncs first, so its keys are known and one list serves them all.
        let dependent = self.cache(watch.after(parent).on_demand());
        parent.bind_dependent(&dependent);
        dependent
    }

    /// A tracker for the keys of `queue`. It indexes an object by its own name or, given a `label`,
    /// by that label's value. Only the kind, cluster, namespace and labels of `watch` count.
    pub fn tracker<P: Projection, K: Key>(
        &mut self,
        watch: Watch,
        label: Option<&'static str>,
        queue: &Queue<K>,
    ) -> Tracker<P, K> {
        let watch = watch.relisted_by(&self.relist);
        let tracker = Tracker::new(self.client.clone(), watch, label, Box::new(queue.enqueuer()));
        self.sources.push(tracker.source());
        self.watches.push(tracker.follow(self.health.clone(), self.cache_problems()));
        tracker
    }

    /// Binds `address`, which `flag` gave, when the process starts to run, and hands the socket
    /// to `serve`.
    pub fn listen<Serve>(
        &mut self,
        flag: &'static str,
        address: BindAddress,
        serve: impl FnOnce(TcpListener) -> Serve + Send + 'static,
    ) where
        Serve: Future<Output = ()> + Send + 'static,
    {
        self.servers.push(Box::pin(async move {
            bind(flag, &address).await?.map(|listener| tokio::spawn(serve(listener)));
            Ok(())
        }));
    }

    /// A queue. `name` labels its logs and metrics.
    pub fn queue<K: Key>(&self, name: &'static str) -> Queue<K> {
        Queue::new(name, self.busy.clone())
    }

    /// Reconciles the keys of `queue` with `reconcile`, up to `concurrency` at a time. Each call
    /// gets its own handle on `context`.
    pub fn work<K: Key, Context: Send + Sync + 'static, Run>(
        &mut self,
        queue: &Queue<K>,
        concurrency: usize,
        context: Arc<Context>,
        reconcile: impl Fn(Arc<Context>, K) -> Run + Send + 'static,
    ) where
        Run: Future<Output = anyhow::Result<Action>> + Send + 'static,
    {
        let workers = Workers {
            concurrency,
            one_pass: self.one_pass,
            problems: self.problems.clone(),
            relist: Arc::clone(&self.relist),
        };
        let run = move |key| reconcile(Arc::clone(&context), key);
        self.workers.push(workers.serve(queue.clone(), run).boxed());
    }

    /// Like `work`, but on every replica, leader or not, and one key at a time.
    pub fn work_without_lease<K: Key, Context: Send + Sync + 'static, Run>(
        &mut self,
        queue: &Queue<K>,
        context: Arc<Context>,
        reconcile: impl Fn(Arc<Context>, K) -> Run + Send + 'static,
    ) where
        Run: Future<Output = anyhow::Result<Action>> + Send + 'static,
    {
        self.work(queue, 1, context, reconcile);
        self.leaseless_workers.extend(self.workers.pop());
    }

    /// Starts the watches, and waits until every cache is synced.
    ///
    /// # Errors
    ///
    /// In a one-pass command, the first cache's problem. A long-running process waits it out.
    pub async fn sync(&mut self) -> anyhow::Result<()> {
        if !self.watches.is_empty() {
            self.tasks.spawn(Arc::clone(&self.relist).run(self.sources.clone()));
        }
        for watch in self.watches.drain(..) {
            self.tasks.spawn(watch);
        }
        // A one-pass command waits for non-blocking caches too, and must fail if a list does.
        for source in
            self.sources.iter().filter(|source| !source.is_non_blocking() || self.one_pass)
        {
            let mut cache = source.sync_status.subscribe();
            let settled = |sync_status: &SyncStatus| match sync_status {
                SyncStatus::Starting => false,
                SyncStatus::Failing(_) => self.one_pass,
                SyncStatus::Synced => true,
            };
            tokio::select! {
                sync_status = cache.wait_for(settled) => {
                    if let SyncStatus::Failing(problem) = &*sync_status? {
                        bail!("{problem}");
                    }
                }
                error = crash(&mut self.tasks) => return Err(error),
            }
        }
        for queue in self.leaseless_workers.drain(..) {
            self.tasks.spawn(queue);
        }
        Ok(())
    }

    /// Brings every cache up to date after another process has been the leader. A watch can lag
    /// unnoticed, and the objects which that process created would then look orphaned.
    pub(crate) async fn catch_up(&mut self) -> anyhow::Result<()> {
        self.catch_up_with(|_| true).await
    }

    /// The same for the caches of Leases alone, so that they show the term which has just begun.
    pub(crate) async fn catch_up_with_leases(&mut self) -> anyhow::Result<()> {
        self.catch_up_with(|source| source.kind() == "Lease").await
    }

    async fn catch_up_with(&mut self, is_wanted: fn(&Source) -> bool) -> anyhow::Result<()> {
        self.sources.iter().filter(|source| is_wanted(source)).for_each(|source| source.catch_up());
        let failures = self.sources.iter().filter(|source| !source.is_non_blocking());
        let mut failures: FuturesUnordered<_> =
            failures.map(|source| lasting_failure(source.sync_status.subscribe())).collect();
        tokio::select! {
            synced = self.sync() => synced,
            Some(problem) = failures.next() => bail!("{problem}; exiting, to let another replica lead"),
        }
    }

    /// For a one-pass command: syncs, and runs the workers until they are out of work. They
    /// do not run again.
    ///
    /// # Errors
    ///
    /// If a cache or a key failed.
    pub async fn work_once(&mut self) -> anyhow::Result<()> {
        self.sync().await?;
        self.run_workers().await?;
        // Stop the workers, or they would undo what the command writes next.
        self.working.shutdown().await;
        ensure!(self.problems.is_empty(), "the pass is incomplete: see the errors above");
        Ok(())
    }

    /// Runs the workers. Returns when a one-pass command has run out of work.
    pub(crate) async fn run_workers(&mut self) -> anyhow::Result<()> {
        let mut busy = self.busy.subscribe();
        for queue in self.workers.drain(..) {
            self.working.spawn(queue);
        }
        tokio::select! {
            _ = busy.wait_for(|&keys| keys == 0), if self.one_pass => Ok(()),
            error = crash(&mut self.tasks) => Err(error),
            error = crash(&mut self.working) => Err(error),
        }
    }

    /// Where caches log their problems. `None` in a one-pass command, which returns them as errors.
    fn cache_problems(&self) -> Option<Problems> {
        (!self.one_pass).then(|| self.problems.clone())
    }
}

/// Returns the cache's problem, once it has had one for too long.
async fn lasting_failure(mut cache: watch::Receiver<SyncStatus>) -> String {
    loop {
        let _ = cache.wait_for(|sync_status| matches!(sync_status, SyncStatus::Failing(_))).await;
        tokio::time::sleep(RELIST_TIMEOUT).await;
        if let SyncStatus::Failing(problem) = &*cache.borrow() {
            return problem.clone();
        }
    }
}

/// Background tasks never return, so one that ends has panicked.
async fn crash(tasks: &mut JoinSet<()>) -> anyhow::Error {
    match tasks.join_next().await {
        Some(ended) => anyhow!("a background task ended: {ended:?}"),
        None => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_failure_that_lasts_ends_the_catching_up() {
        let (sync_status, cache) = watch::channel(SyncStatus::Failing("brief".into()));
        let mut failure = tokio::spawn(lasting_failure(cache));
        sleep(RELIST_TIMEOUT / 2).await;
        sync_status.send_replace(SyncStatus::Synced);
        assert!(timeout(RELIST_TIMEOUT * 3, &mut failure).await.is_err());

        sync_status.send_replace(SyncStatus::Failing("lasting".into()));
        assert_eq!(failure.await.unwrap(), "lasting");
    }
}
