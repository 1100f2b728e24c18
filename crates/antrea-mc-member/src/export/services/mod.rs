//! Turns each ServiceExport into two exports on the leader, and reports the outcome in conditions.

mod cluster_set;
mod conditions;
mod plan;

use std::sync::Arc;
use std::time::Duration;

use antrea_mc_api::budget::Budget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;
use mc_core::conditions::ConditionUpdate;
use mc_core::export::READY;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{Cache, Cached, NameOr};
use mc_runtime::queue::{Action, Queue, is_transient};
use mc_runtime::writer::{Change, is_denied_by_webhook, is_too_large};
use mc_runtime::{KeyGauge, Runtime, mcs};
use serde_json::{Value, json};

pub(crate) use self::conditions::CONTROLLER;
use crate::leader::{Export, Leader, withdrawal};
use crate::local_exports::{DesiredExport, ServiceExport};
use crate::member::{Controller, Member, MembershipState};

const WORKERS: usize = 8;

/// How long a new export awaits the leader's answer before its status says so. That saves a write.
const ANSWER_TIME: Duration = Duration::from_secs(2);

struct Exporter {
    member: Arc<Member>,
    exports: Cache<ServiceExport>,
    budget: Budget,
    unready: KeyGauge,
    queue: Queue<ObjectKey>,
}

pub(crate) fn set_up(runtime: &mut Runtime, member: &Arc<Member>) -> Arc<dyn Controller> {
    let queue = runtime.queue("export");
    member.local_exports.on_change(queue.enqueuer());
    let exports = member.local_exports.exports.clone();
    let exporter = Arc::new(Exporter {
        member: Arc::clone(member),
        exports,
        budget: Budget::default(),
        unready: mcs::unready_exports(),
        queue,
    });
    let this = Arc::clone(&exporter);
    member.gateways.on_change(move |_| this.enqueue_all());
    let this = Arc::clone(&exporter);
    member.imported.clusters.on_change(move |_| this.enqueue_all());
    runtime.work(&exporter.queue, WORKERS, Arc::clone(&exporter), Exporter::reconcile);
    exporter
}

impl Controller for Exporter {
    fn subscribe(self: Arc<Self>, leader: &Leader) {
        let this = Arc::clone(&self);
        leader.of_other_type.on_change(move |_| this.enqueue_all());
        leader.exports.on_change(move |key| {
            if let Some(key) = key.as_key() {
                self.queue.enqueue(key.clone());
                // Another Service whose export name collides with this one's may now get the name.
                let joined = |key: &ObjectKey| format!("{}-{}", key.namespace, key.name);
                let is_namesake = |other: &&ObjectKey| {
                    other.namespace.len() + other.name.len() == key.namespace.len() + key.name.len()
                        && joined(other) == joined(key)
                };
                self.exports.keys().iter().filter(is_namesake).for_each(self.queue.enqueuer());
            }
        });
    }

    fn has_leftovers(&self) -> bool {
        let keys = self.exports.keys();
        keys.iter()
            .flat_map(|key| self.exports.get(key))
            .flatten()
            .any(|it| CONTROLLER.without_ours(&it.conditions).is_some())
    }

    fn enqueue_all(&self) {
        let on_leader =
            self.member.exporting_to().map(|leader| leader.exports.keys()).unwrap_or_default();
        self.exports
            .keys()
            .iter()
            .chain(on_leader.iter().filter_map(NameOr::as_key))
            .for_each(self.queue.enqueuer());
    }
}

impl Exporter {
    async fn reconcile(self: Arc<Self>, key: ObjectKey) -> anyhow::Result<Action> {
        let action = self.sync(&key).await;
        let export = self.member.local_exports.selected(&key, &self.member.options)?;
        let ready = export.as_ref().and_then(|export| export.conditions.get(READY));
        self.unready.set(&key, ready.is_some_and(|ready| ready.status != "True"));
        action
    }

    async fn sync(&self, key: &ObjectKey) -> anyhow::Result<Action> {
        let Member { local_exports, options, writer, .. } = &*self.member;
        if matches!(self.member.membership_state(), MembershipState::Leaving) {
            return self.give_up(key).await;
        }
        let export = local_exports.selected(key, options)?;
        let Some(leader) = self.member.exporting_to() else {
            if let Some(export) = export.filter(|_| self.member.has_outage()) {
                self.report(&export, &conditions::during_outage(&export.conditions)).await?;
            }
            return Ok(Action::AwaitChange);
        };
        let Some(export) = export else {
            self.withdraw(&leader, key).await?;
            return self.give_up(key).await;
        };
        let desired = match local_exports.read(&export, options).await? {
            Ok(desired) => desired,
            Err(warning) => {
                let withdrawn = self.withdraw(&leader, key).await;
                self.report(&export, &conditions::all(Some(warning), &[], false)).await?;
                return withdrawn.map(|()| Action::AwaitChange);
            }
        };
        if let Some(warning) = export.affinity.warning(desired.spec.is_headless()) {
            writer.warn(&self.exports, &export.target, &warning).await;
        }
        let (refusal, written) = match self.publish(&leader, key, &desired).await {
            Ok(outcome) => (outcome.err(), Ok(Action::AwaitChange)),
            Err(error) if is_too_large(&error) => {
                let why = "its endpoints are more than one object on the leader can hold";
                (Some(too_large(why)), Ok(Action::AwaitChange))
            }
            Err(error) if is_denied_by_webhook(&error) => {
                (Some(Warning::new("ExportRejected", error.to_string())), Err(error))
            }
            Err(error) => {
                // If the leader is away, the importer should know before the next heartbeat.
                if !is_transient(&error) && !self.member.is_leader_away() {
                    leader.heartbeats.request();
                }
                return Err(error);
            }
        };
        let [service, _] = on_leader(&leader, key)?;
        let answer = service.as_ref().map_or(&[][..], |service| &service.conditions);
        let age = service
            .as_ref()
            .and_then(|it| it.created)
            .map(|at| Timestamp::now().duration_since(at));
        if refusal.is_none()
            && answer.is_empty()
            && age.is_some_and(|age| age.unsigned_abs() < ANSWER_TIME)
            && !writer.is_dry_run()
        {
            return Ok(Action::Requeue(ANSWER_TIME));
        }
        let problem = refusal
            .or(cluster_set::problem(&self.member, &leader)?)
            .or(desired.omission)
            .or_else(|| conditions::not_carried(&desired.spec, answer))
            .or_else(|| unnamed_pods(&leader.route.cluster).filter(|_| desired.spec.is_headless()));
        self.report(&export, &conditions::all(problem, answer, desired.subsets.has_ready()))
            .await
            .and(written)
    }

    async fn publish(
        &self,
        leader: &Leader,
        key: &ObjectKey,
        desired: &DesiredExport,
    ) -> anyhow::Result<Result<(), Warning>> {
        let subsets = &desired.subsets;
        if let Err(why) = subsets.check_size() {
            return Ok(Err(too_large(&why)));
        }
        let _room = self.budget.reserve(subsets).await;
        let [service, endpoints] = on_leader(leader, key)?;
        let plan =
            plan::plan(&leader.route, key, desired, [service.as_deref(), endpoints.as_deref()]);
        for change in plan.changes {
            match change {
                Change::Create(export) => self.create(leader, export).await?,
                patch => drop(self.member.writer.apply(&leader.exports, patch).await?),
            }
        }
        Ok(plan.outcome)
    }

    /// An export that somebody has stripped of its labels is missing from our cache, so its
    /// creation fails. It then gets the labels back.
    async fn create(&self, leader: &Leader, export: Value) -> anyhow::Result<()> {
        let (writer, metadata) = (&self.member.writer, &export["metadata"]);
        let labels = json!({"metadata": {"labels": metadata["labels"]}});
        let key =
            ObjectKey::new(&leader.route.namespace, metadata["name"].as_str().unwrap_or_default());
        let Err(error) = writer.apply(&leader.exports, Change::Create(export)).await else {
            return Ok(());
        };
        let hidden = if is_transient(&error) { leader.exports.fetch(&key).await? } else { None };
        let hidden = hidden.filter(|it| it.cluster == leader.route.cluster && !it.is_labelled);
        let patch = Change::Patch(hidden.ok_or(error)?.target, labels);
        writer.apply(&leader.exports, patch).await.map(drop)
    }

    async fn withdraw(&self, leader: &Leader, key: &ObjectKey) -> anyhow::Result<()> {
        let changes = leader.exports_of(key)?.iter().filter_map(|it| withdrawal(it)).collect();
        self.member.writer.apply_in_order(&leader.exports, changes).await
    }

    async fn report(
        &self,
        export: &Cached<ServiceExport>,
        updates: &[ConditionUpdate],
    ) -> anyhow::Result<()> {
        if let Some(clash) = CONTROLLER.clash(&export.conditions) {
            self.member.writer.raise_event(&self.exports, &export.target, &clash).await;
            return Ok(());
        }
        let merged = export.conditions.merge(updates, export.generation, Timestamp::now());
        self.set_conditions(export, merged).await
    }

    /// Takes our conditions off an export that is no longer ours, so that its new controller may write.
    async fn give_up(&self, key: &ObjectKey) -> anyhow::Result<Action> {
        if let Some(export) = self.exports.get(key)? {
            self.set_conditions(&export, CONTROLLER.without_ours(&export.conditions)).await?;
        }
        Ok(Action::AwaitChange)
    }

    async fn set_conditions(
        &self,
        export: &Cached<ServiceExport>,
        conditions: Option<Vec<Condition>>,
    ) -> anyhow::Result<()> {
        let change = conditions.map(|conditions| Change::conditions(&export.target, &conditions));
        self.member.writer.apply_in_order(&self.exports, Vec::from_iter(change)).await
    }
}

/// What the leader has under the names of the two exports of the Service `key`.
fn on_leader(leader: &Leader, key: &ObjectKey) -> anyhow::Result<[Option<Arc<Cached<Export>>>; 2]> {
    let [service, endpoints] = plan::subjects(key).map(|subject| {
        leader.exports.get(&leader.export_key(&plan::export_name(&leader.route, &subject)))
    });
    Ok([service?, endpoints?])
}

/// A pod's name under a headless Service has its member's ID as one label.
fn unnamed_pods(cluster: &str) -> Option<Warning> {
    let why =
        "the Service is exported without names for its pods, since this member's ID has a dot";
    cluster.contains('.').then(|| Warning::new("FieldNotSupported", why))
}

fn too_large(why: &str) -> Warning {
    Warning::new(
        "ExportTooLarge",
        format!("{why}, so the export is out of date; split the Service"),
    )
}
