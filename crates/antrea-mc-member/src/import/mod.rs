//! Creates this cluster's objects from the leader's imports, and removes those that have no import.

mod plan;
mod reconciliation;
mod services;

use std::sync::Arc;

use mc_runtime::cache::{Cache, NameOr, Presence};
use mc_runtime::mcs::{self, ImportSchema};
use mc_runtime::queue::{Action, Queue};
use mc_runtime::{KeyGauge, Runtime};

use self::reconciliation::Reconciliation;
use crate::held::HoldDecision;
use crate::leader::Leader;
use crate::member::{Controller, Member, MembershipState};
use crate::watched::{self, ImportKey};

const WORKERS: usize = 8;

struct Importer {
    member: Arc<Member>,
    tiers: Cache<Presence>,
    schema: ImportSchema,
    empty_imports: KeyGauge,
    queue: Queue<ImportKey>,
}

pub(crate) fn set_up(runtime: &mut Runtime, member: &Arc<Member>) -> Arc<dyn Controller> {
    let importer = Arc::new(Importer {
        member: Arc::clone(member),
        tiers: runtime.cache(watched::of_antrea("Tier")),
        schema: ImportSchema::watch(runtime),
        empty_imports: mcs::empty_imports(),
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
    let this = Arc::clone(&importer);
    let enqueue_services = move || this.enqueue_imports(|key| matches!(key, ImportKey::Service(_)));
    importer.schema.on_change(enqueue_services.clone());
    member.gateways.on_change(move |_| enqueue_services());
    runtime.work(&importer.queue, WORKERS, Arc::clone(&importer), Importer::reconcile);
    importer
}

impl Controller for Importer {
    fn subscribe(self: Arc<Self>, leader: &Leader) {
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
            // A label import may be waiting for this ID to become free.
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
        }
        let mut reconciliation = Reconciliation {
            member,
            schema: &self.schema,
            empty_imports: &self.empty_imports,
            leader: None,
            imports: Vec::new(),
            key,
        };
        let decision = match member.membership_state() {
            MembershipState::Leaving => HoldDecision::Follow,
            MembershipState::Waiting if member.is_leader_away() => HoldDecision::Hold,
            MembershipState::Waiting => return Ok(Action::AwaitChange),
            MembershipState::Joined(_) if is_ignored => return Ok(Action::AwaitChange),
            MembershipState::Joined(leader) => {
                reconciliation.imports = leader.imports_of(&reconciliation.key)?;
                let leader = reconciliation.leader.insert(leader);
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
                                &reconciliation.imports,
                            )
                            .await?
                    }
                }
            }
        };
        match (decision, &import_key) {
            (HoldDecision::Wait(delay), import_key) => {
                if let ImportKey::Service(exported) = import_key
                    && member.is_leader_away()
                {
                    reconciliation.follow_own_endpoints(exported).await?;
                }
                return Ok(Action::Requeue(delay));
            }
            (HoldDecision::Hold, ImportKey::Service(exported)) => {
                reconciliation.follow_own_endpoints(exported).await?
            }
            (HoldDecision::Hold, _) | (_, ImportKey::LabelId(_)) => {}
            (HoldDecision::Follow, ImportKey::Service(exported)) => {
                return reconciliation.service(exported).await;
            }
            (HoldDecision::Follow, ImportKey::Cluster(name)) => {
                reconciliation.cluster(name).await?
            }
            (HoldDecision::Follow, ImportKey::Label(_)) => reconciliation.identity().await?,
            (HoldDecision::Follow, ImportKey::Policy(name)) => {
                let tiers = self.tiers.all()?;
                let tiers = Vec::from_iter(tiers.iter().map(|tier| tier.target.key.name.clone()));
                reconciliation.policy(name, &tiers).await?
            }
        }
        Ok(Action::AwaitChange)
    }
}
