use std::sync::Arc;

use anyhow::{anyhow, bail, ensure};
use futures::FutureExt;
use futures::future::BoxFuture;
use kube::Client;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cache::{Cache, Progress, Projection, Watch};
use crate::health::Health;
use crate::problems::Problems;
use crate::queue::{Key, Next, Queue, Workers};
use crate::writer::Writer;

/// What an operator sets its caches and queues up on.
///
/// Nothing runs during set-up, so no change can pass before its subscribers exist. Watches
/// start afterwards; workers only once every cache is synced and the process may write.
pub struct Runtime {
    pub(crate) client: Client,
    pub(crate) health: Health,
    pub(crate) problems: Problems,
    writer: Writer,
    /// Whether the process ends when the work in hand is done.
    one_pass: bool,
    /// How many keys are due or running, over all queues.
    busy: watch::Sender<usize>,
    caches: Vec<watch::Receiver<Progress>>,
    watches: Vec<BoxFuture<'static, ()>>,
    workers: Vec<BoxFuture<'static, ()>>,
    tasks: JoinSet<()>,
}

impl Runtime {
    pub(crate) fn new(name: &'static str, client: Client, dry_run: bool, one_pass: bool) -> Self {
        let health = Health::default();
        Self {
            writer: Writer::new(name, health.clone(), dry_run),
            client,
            health,
            problems: Problems::default(),
            one_pass,
            busy: watch::Sender::default(),
            caches: Vec::new(),
            watches: Vec::new(),
            workers: Vec::new(),
            tasks: JoinSet::new(),
        }
    }

    /// The only way to change anything.
    pub fn writer(&self) -> &Writer {
        &self.writer
    }

    /// A cache that must be synced before the process is ready.
    pub fn cache<P: Projection>(&mut self, watch: Watch) -> Cache<P> {
        let cache = Cache::new(self.client.clone(), watch);
        self.caches.push(cache.progress());
        // A one-pass command returns a cache's problem as its own error.
        let problems = (!self.one_pass).then(|| self.problems.clone());
        self.watches.push(cache.follow(self.health.clone(), problems).boxed());
        cache
    }

    /// A queue. `name` labels its logs and metrics.
    pub fn queue<K: Key>(&self, name: &'static str) -> Queue<K> {
        Queue::new(name, self.busy.clone())
    }

    /// Has `reconcile` run the keys of `queue`, up to `concurrency` at a time, each with its
    /// own handle on `context`.
    pub fn work<K: Key, Context: Send + Sync + 'static, Run>(
        &mut self,
        queue: &Queue<K>,
        concurrency: usize,
        context: Arc<Context>,
        reconcile: impl Fn(Arc<Context>, K) -> Run + Send + 'static,
    ) where
        Run: Future<Output = anyhow::Result<Next>> + Send + 'static,
    {
        let workers =
            Workers { concurrency, one_pass: self.one_pass, problems: self.problems.clone() };
        let run = move |key| reconcile(Arc::clone(&context), key);
        self.workers.push(workers.serve(queue.clone(), run).boxed());
    }

    /// Starts the watches, and waits until every cache is synced.
    ///
    /// # Errors
    ///
    /// In a one-pass command, the first cache's problem. A long-running process waits it out.
    pub async fn sync(&mut self) -> anyhow::Result<()> {
        for watch in self.watches.drain(..) {
            self.tasks.spawn(watch);
        }
        for cache in &mut self.caches {
            let settled = |progress: &Progress| match progress {
                Progress::Starting => false,
                Progress::Failing(_) => self.one_pass,
                Progress::Synced => true,
            };
            tokio::select! {
                progress = cache.wait_for(settled) => {
                    if let Progress::Failing(problem) = &*progress? {
                        bail!("{problem}");
                    }
                }
                error = crash(&mut self.tasks) => return Err(error),
            }
        }
        Ok(())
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
        ensure!(self.problems.is_empty(), "the pass is incomplete: see the errors above");
        Ok(())
    }

    /// Runs the workers. Returns when a one-pass command has run out of work.
    pub(crate) async fn run_workers(&mut self) -> anyhow::Result<()> {
        let mut busy = self.busy.subscribe();
        let mut workers = JoinSet::new();
        for queue in self.workers.drain(..) {
            workers.spawn(queue);
        }
        tokio::select! {
            _ = busy.wait_for(|&keys| keys == 0), if self.one_pass => Ok(()),
            error = crash(&mut self.tasks) => Err(error),
            error = crash(&mut workers) => Err(error),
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
