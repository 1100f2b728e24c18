//! Makes the leader's imports real in this cluster, and removes what has no import.

mod cluster;
mod identity;
mod policy;
mod service;
mod slices;

use std::sync::Arc;

use antrea_mc_api::exchange::ResourceKind;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Cached, Meta, NameOr, Projection};
use mc_runtime::queue::{Action, Queue};
use mc_runtime::writer::Change;
use serde::de::IgnoredAny;
use tracing::warn;

use crate::held::HoldDecision;
use crate::leader::Leader;
use crate::member::{Controller, Member, MembershipState};
use crate::watched::own_endpoints::Outdated;
use crate::watched::{self, Import, ImportKey};

const WORKERS: usize = 8;

struct Importer {
    member: Arc<Member>,
    tiers: Cache<Tier>,
    outdated: Outdated,
    queue: Queue<ImportKey>,
}

#[derive(Clone, PartialEq)]
struct Tier;

impl Projection for Tier {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn project(_: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        Ok(Self)
    }
}

/// One reconcile. While leaving there is no leader, and so no import of anything.
struct Reconciliation<'a> {
    member: &'a Member,
    outdated: &'a Outdated,
    leader: Option<Arc<Leader>>,
    key: ImportKey,
    imports: Vec<Arc<Cached<Import>>>,
}

pub(crate) fn set_up(runtime: &mut Runtime, member: &Arc<Member>) -> Arc<dyn Controller> {
    let importer = Arc::new(Importer {
        member: Arc::clone(member),
        tiers: runtime.cache(watched::of_antrea("Tier")),
        outdated: Outdated::default(),
        queue: runtime.queue("import"),
    });
    let this = Arc::clone(&importer);
    member.imported.on_change(move |key| this.enqueue(key));
    let this = Arc::clone(&importer);
    member.local_exports.on_change(move |exported| {
        let key = ImportKey::Service(exported.clone());
        if this.member.imported.services.has(&key) {
            this.enqueue(&key);
        }
    });
    let this = Arc::clone(&importer);
    member.namespaces.on_change(move |namespace| {
        this.enqueue_imports(
            |key| matches!(key, ImportKey::Service(key) if key.namespace == namespace.name),
        )
    });
    let this = Arc::clone(&importer);
    importer
        .tiers
        .on_change(move |_| this.enqueue_imports(|key| matches!(key, ImportKey::Policy(_))));
    runtime.work(&importer.queue, WORKERS, Arc::clone(&importer), Importer::reconcile);
    importer
}

impl Controller for Importer {
    fn follow(self: Arc<Self>, leader: &Leader) {
        leader
            .imports
            .on_change(move |key| key.as_key().into_iter().for_each(|key| self.enqueue(key)));
    }

    fn has_leftovers(&self) -> bool {
        self.member.imported.has_any().unwrap_or(true)
    }

    fn enqueue_all(&self) {
        self.member.imported.keys().iter().for_each(|key| self.enqueue(key));
        self.enqueue_imports(|_| true);
    }
}

impl Importer {
    fn enqueue(&self, key: &ImportKey) {
        match (key, self.member.membership_state()) {
            // A label may be waiting for that number.
            (ImportKey::LabelId(_), MembershipState::Joined(leader)) => {
                for import in leader.imports_of(key).iter().flatten() {
                    self.queue.enqueue(ImportKey::Label(import.name.clone()));
                }
            }
            (ImportKey::LabelId(_), _) => {}
            _ => self.queue.enqueue(key.clone()),
        }
    }

    fn enqueue_imports(&self, which: impl Fn(&ImportKey) -> bool) {
        if let MembershipState::Joined(leader) = self.member.membership_state() {
            let keys = leader.imports.keys();
            keys.iter()
                .filter_map(NameOr::as_key)
                .filter(|key| which(key))
                .for_each(|key| self.enqueue(key));
        }
    }

    async fn reconcile(self: Arc<Self>, import_key: ImportKey) -> anyhow::Result<Action> {
        let (member, key) = (&*self.member, import_key.clone());
        let primary = member.imported.primary(&import_key)?;
        member.held_imports.count(&key, primary.as_ref());
        let is_ignored = matches!(import_key, ImportKey::Label(_)) && !member.has_labels();
        if primary.is_none() || is_ignored {
            member.held_imports.forget(&key);
            member.held_imports.recovery.end(&key);
            self.outdated.forget(&key);
        }
        let mut run = Reconciliation {
            member,
            outdated: &self.outdated,
            leader: None,
            imports: Vec::new(),
            key,
        };
        let verdict = match member.membership_state() {
            MembershipState::Leaving => HoldDecision::Follow,
            MembershipState::Waiting if member.is_leader_away() => HoldDecision::Hold,
            MembershipState::Waiting => return Ok(Action::AwaitChange),
            MembershipState::Joined(_) if is_ignored => return Ok(Action::AwaitChange),
            MembershipState::Joined(leader) => {
                run.imports = leader.imports_of(&run.key)?;
                let leader = run.leader.insert(leader);
                match &primary {
                    None => HoldDecision::Follow,
                    Some(primary) => {
                        member
                            .held_imports
                            .decide(
                                &member.imported,
                                &member.writer,
                                leader,
                                &import_key,
                                primary,
                                &run.imports,
                            )
                            .await?
                    }
                }
            }
        };
        match (verdict, &import_key) {
            (HoldDecision::Wait(delay), import_key) => {
                if let ImportKey::Service(exported) = import_key
                    && member.is_leader_away()
                {
                    run.follow_own_endpoints(exported).await?;
                }
                return Ok(Action::Requeue(delay));
            }
            (HoldDecision::Hold, ImportKey::Service(exported)) => {
                run.follow_own_endpoints(exported).await?
            }
            (HoldDecision::Hold, _) | (_, ImportKey::LabelId(_)) => {}
            (HoldDecision::Follow, ImportKey::Service(exported)) => {
                return run.service(exported).await;
            }
            (HoldDecision::Follow, ImportKey::Cluster(name)) => run.cluster(name).await?,
            (HoldDecision::Follow, ImportKey::Label(name)) => run.identity(name).await?,
            (HoldDecision::Follow, ImportKey::Policy(name)) => {
                run.policy(name, &self.tiers).await?
            }
        }
        Ok(Action::AwaitChange)
    }
}

impl Reconciliation<'_> {
    fn import(&self, resource_kind: ResourceKind) -> Option<&Cached<Import>> {
        self.imports
            .iter()
            .find(|import| import.resource_kind() == Some(resource_kind))
            .map(|import| &**import)
    }

    /// Comes before making anything of an import, so that a leader which later loses that import
    /// loses a heartbeat with it.
    async fn await_heartbeat(&self) {
        if let Some(leader) = self.leader.as_ref().filter(|_| !self.member.is_leader_away()) {
            leader.heartbeats.await_one_after(&self.imports).await;
        }
    }

    /// Tells the log, and on the leader the import's owner, why it is not imported here. What was
    /// made from it earlier stays.
    async fn skip(&self, import: &Cached<Import>, why: &str) -> anyhow::Result<()> {
        let Some(leader) = &self.leader else { return Ok(()) };
        let reason = if import.resource_kind() == Some(ResourceKind::Policy) {
            "ACNPImportFailed"
        } else {
            "ImportFailed"
        };
        let note = format!("the member {} does not import it: {why}", leader.route.cluster);
        if self.member.writer.warn(&leader.imports, &import.target, reason, &note).await {
            warn!(import = import.name, "not importing: {why}");
        }
        Ok(())
    }

    async fn write<P: Projection>(&self, cache: &Cache<P>, change: Change) -> anyhow::Result<()> {
        self.member.writer.apply(cache, change).await.map(drop)
    }

    /// Deletes what `cache` has under this reconcile's key and `is_ours`.
    async fn remove<P: Projection<Index = ImportKey>>(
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
