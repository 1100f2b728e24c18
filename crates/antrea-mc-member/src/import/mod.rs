//! Makes the leader's imports real in this cluster, and removes what has no import.

mod cluster;
mod hold;
mod identity;
mod own;
mod policy;
mod recovery;
mod service;
mod slices;
mod topic;
mod watched;

use std::sync::Arc;

use antrea_mc_api::exchange::Sort;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Cached, Meta, Projection};
use mc_runtime::queue::{Next, Queue};
use mc_runtime::writer::Change;
use serde::de::IgnoredAny;
use tracing::warn;

pub(crate) use self::hold::Holding;
use self::hold::Verdict;
use self::own::Outdated;
pub(crate) use self::topic::Topic;
pub(crate) use self::watched::{IMPORTED_SERVICE, Import, Imported, SKIP_MIRROR};
use crate::leader::Leader;
use crate::member::{Member, Part, Standing};

const WORKERS: usize = 8;

struct Importer {
    member: Arc<Member>,
    tiers: Cache<Tier>,
    outdated: Outdated,
    queue: Queue<Topic>,
}

#[derive(Clone, PartialEq)]
struct Tier;

impl Projection for Tier {
    type Body = IgnoredAny;

    fn project(_: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        Ok(Self)
    }
}

/// One run. While leaving there is no leader, and so no import of anything.
struct Run<'a> {
    member: &'a Member,
    outdated: &'a Outdated,
    leader: Option<Arc<Leader>>,
    key: ObjectKey,
    imports: Vec<Arc<Cached<Import>>>,
}

pub(crate) fn set_up(runtime: &mut Runtime, member: &Arc<Member>) -> Arc<dyn Part> {
    let importer = Arc::new(Importer {
        member: Arc::clone(member),
        tiers: runtime.cache(watched::of_antrea("Tier")),
        outdated: Outdated::default(),
        queue: runtime.queue("import"),
    });
    let this = Arc::clone(&importer);
    member.imported.on_change(move |key| this.wake(key));
    let this = Arc::clone(&importer);
    member.offers.on_change(move |exported| {
        let key = Topic::Service(exported.clone()).key();
        if this.member.imported.services.has(&key) {
            this.wake(&key);
        }
    });
    let this = Arc::clone(&importer);
    member
        .namespaces
        .on_change(move |namespace| this.wake_imports(|key| key.namespace == namespace.name));
    let this = Arc::clone(&importer);
    importer.tiers.on_change(move |_| {
        this.wake_imports(|key| matches!(Topic::of(key), Some(Topic::Policy(_))))
    });
    runtime.work(&importer.queue, WORKERS, Arc::clone(&importer), Importer::reconcile);
    importer
}

impl Part for Importer {
    fn follow(self: Arc<Self>, leader: &Leader) {
        leader.imports.on_change(move |key| self.wake(key));
    }

    fn has_leftovers(&self) -> bool {
        self.member.imported.has_any().unwrap_or(true)
    }

    fn wake_all(&self) {
        self.member.imported.keys().iter().for_each(|key| self.wake(key));
        self.wake_imports(|_| true);
    }
}

impl Importer {
    fn wake(&self, key: &ObjectKey) {
        match (Topic::of(key), self.member.standing()) {
            // A label may be waiting for that number.
            (Some(Topic::Id(_)), Standing::Joined(leader)) => {
                leader
                    .imports
                    .list(key)
                    .iter()
                    .flatten()
                    .for_each(|import| self.queue.wake(Topic::Label(import.name.clone())));
            }
            (Some(Topic::Id(_)) | None, _) => {}
            (Some(topic), _) => self.queue.wake(topic),
        }
    }

    fn wake_imports(&self, which: impl Fn(&ObjectKey) -> bool) {
        if let Standing::Joined(leader) = self.member.standing() {
            leader.imports.keys().iter().filter(|key| which(key)).for_each(|key| self.wake(key));
        }
    }

    async fn reconcile(self: Arc<Self>, topic: Topic) -> anyhow::Result<Next> {
        let (member, key) = (&*self.member, topic.key());
        let anchor = member.imported.anchor(&topic)?;
        member.holding.count(&key, anchor.as_ref());
        let is_ignored = matches!(topic, Topic::Label(_)) && !member.has_labels();
        if anchor.is_none() || is_ignored {
            member.holding.forget(&key);
            member.holding.recovery.end(&key);
            self.outdated.forget(&key);
        }
        let mut run =
            Run { member, outdated: &self.outdated, leader: None, imports: Vec::new(), key };
        let verdict = match member.standing() {
            Standing::Leaving => Verdict::Follow,
            Standing::Waiting if member.is_leader_away() => Verdict::Hold,
            Standing::Waiting => return Ok(Next::WhenWoken),
            Standing::Joined(_) if is_ignored => return Ok(Next::WhenWoken),
            Standing::Joined(leader) => {
                run.imports = leader.imports.list(&run.key)?;
                let leader = run.leader.insert(leader);
                match &anchor {
                    None => Verdict::Follow,
                    Some(anchor) => {
                        member.holding.judge(member, leader, &topic, anchor, &run.imports).await?
                    }
                }
            }
        };
        match (verdict, &topic) {
            (Verdict::Wait(delay), topic) => {
                if let Topic::Service(exported) = topic
                    && member.is_leader_away()
                {
                    run.follow_own_endpoints(exported).await?;
                }
                return Ok(Next::After(delay));
            }
            (Verdict::Hold, Topic::Service(exported)) => run.follow_own_endpoints(exported).await?,
            (Verdict::Hold, _) | (_, Topic::Id(_)) => {}
            (Verdict::Follow, Topic::Service(exported)) => return run.service(exported).await,
            (Verdict::Follow, Topic::Cluster(name)) => run.cluster(name).await?,
            (Verdict::Follow, Topic::Label(name)) => run.identity(name).await?,
            (Verdict::Follow, Topic::Policy(name)) => run.policy(name, &self.tiers).await?,
        }
        Ok(Next::WhenWoken)
    }
}

impl Run<'_> {
    fn import(&self, sort: Sort) -> Option<&Cached<Import>> {
        self.imports.iter().find(|import| import.sort() == Some(sort)).map(|import| &**import)
    }

    /// Comes before making anything of an import, so that a leader which later loses that import
    /// loses a heartbeat with it.
    async fn await_heartbeat(&self) {
        if let Some(leader) = self.leader.as_ref().filter(|_| !self.member.is_leader_away()) {
            leader.pulse.await_one_after(&self.imports).await;
        }
    }

    /// Tells the log, and on the leader the import's owner, why it is not imported here. What was
    /// made from it earlier stays.
    async fn skip(&self, import: &Cached<Import>, why: &str) -> anyhow::Result<()> {
        let Some(leader) = &self.leader else { return Ok(()) };
        let reason =
            if import.sort() == Some(Sort::Policy) { "ACNPImportFailed" } else { "ImportFailed" };
        let note = format!("the member {} does not import it: {why}", leader.route.cluster);
        if self.member.writer.warn(&leader.imports, &import.target, reason, &note).await {
            warn!(import = import.name, "not importing: {why}");
        }
        Ok(())
    }

    async fn write<P: Projection>(&self, cache: &Cache<P>, change: Change) -> anyhow::Result<()> {
        self.member.writer.apply(cache, change).await.map(drop)
    }

    /// Deletes what `cache` has under this run's key and `is_ours`.
    async fn remove<P: Projection>(
        &self,
        cache: &Cache<P>,
        is_ours: impl Fn(&P) -> bool,
    ) -> anyhow::Result<()> {
        for object in cache.list(&self.key)?.iter().filter(|object| is_ours(object)) {
            self.write(cache, Change::Delete(object.target.clone())).await?;
        }
        Ok(())
    }
}
