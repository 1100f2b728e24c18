//! Turns each ServiceExport into two exports on the leader, and reports the outcome in a condition.

mod plan;

use std::sync::Arc;

use antrea_mc_api::budget::Budget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;
use mc_core::conditions::ConditionUpdate;
use mc_core::export::VALID;
use mc_core::{ObjectKey, Warning};
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Cached, NameOr};
use mc_runtime::queue::{Action, Queue, is_transient};
use mc_runtime::writer::{Change, is_denied_by_webhook, is_too_large};
use serde_json::{Value, json};

use crate::leader::{Leader, withdrawal};
use crate::local_exports::{CONTROLLER, DesiredExport, ServiceExport};
use crate::member::{Controller, Member, MembershipState};

const WORKERS: usize = 8;

struct Exporter {
    member: Arc<Member>,
    exports: Cache<ServiceExport>,
    budget: Budget,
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
        queue,
    });
    runtime.work(&exporter.queue, WORKERS, Arc::clone(&exporter), Exporter::reconcile);
    exporter
}

impl Controller for Exporter {
    fn subscribe(self: Arc<Self>, leader: &Leader) {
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
        self.sync(&key).await.map(|()| Action::AwaitChange)
    }

    async fn sync(&self, key: &ObjectKey) -> anyhow::Result<()> {
        if matches!(self.member.membership_state(), MembershipState::Leaving) {
            return self.give_up(self.exports.get(key)?.as_deref()).await;
        }
        let Some(leader) = self.member.exporting_to() else { return Ok(()) };
        let export = self.exports.get(key)?.filter(|export| !export.is_deleting);
        let options = &self.member.options;
        let Some(export) = export.as_ref().filter(|it| options.export_selector.matches(&it.labels))
        else {
            self.withdraw(&leader, key).await?;
            return self.give_up(export.as_deref()).await;
        };
        let desired = self.member.local_exports.read(key, options.endpoint_ip_type).await?;
        let (outcome, written) = match desired {
            Err(warning) => (Err(warning), self.withdraw(&leader, key).await),
            Ok(desired) => match self.publish(&leader, key, desired).await {
                Ok(outcome) => (outcome, Ok(())),
                Err(error) if is_too_large(&error) => {
                    let why = "its endpoints are more than one object on the leader can hold";
                    (Err(too_large(why)), Ok(()))
                }
                Err(error) if is_denied_by_webhook(&error) => {
                    (Err(Warning::new("ExportRejected", error.to_string())), Err(error))
                }
                Err(error) => {
                    // If the leader is away, the importer should know before the next heartbeat.
                    if !is_transient(&error) && !self.member.is_leader_away() {
                        leader.heartbeats.request();
                    }
                    return Err(error);
                }
            },
        };
        self.report(export, outcome).await.and(written)
    }

    async fn publish(
        &self,
        leader: &Leader,
        key: &ObjectKey,
        DesiredExport { service_ports, subsets, .. }: DesiredExport,
    ) -> anyhow::Result<Result<(), Warning>> {
        if let Err(why) = subsets.check_size() {
            return Ok(Err(too_large(&why)));
        }
        let _room = self.budget.reserve(&subsets).await;
        let [service, endpoints] = plan::subjects(key).map(|subject| {
            leader.exports.get(&leader.export_key(&plan::export_name(&leader.route, &subject)))
        });
        let (service, endpoints) = (service?, endpoints?);
        let current = [service.as_deref(), endpoints.as_deref()];
        let plan = plan::plan(&leader.route, key, (&service_ports, subsets), current);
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
        outcome: Result<(), Warning>,
    ) -> anyhow::Result<()> {
        if let Some(clash) = CONTROLLER.clash(&export.conditions) {
            self.member.writer.raise_event(&self.exports, &export.target, &clash).await;
            return Ok(());
        }
        let valid = match outcome {
            Ok(()) => {
                ConditionUpdate::new(VALID, true, "Succeed", "The Service is exported successfully")
            }
            Err(Warning { reason, message }) => ConditionUpdate::new(VALID, false, reason, message),
        };
        let merged = export.conditions.merge(&[valid], export.generation, Timestamp::now());
        self.set_conditions(export, merged).await
    }

    /// Takes our condition off an export that is no longer ours, so that its new controller may write.
    async fn give_up(&self, export: Option<&Cached<ServiceExport>>) -> anyhow::Result<()> {
        let Some(export) = export else { return Ok(()) };
        self.set_conditions(export, CONTROLLER.without_ours(&export.conditions)).await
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

fn too_large(why: &str) -> Warning {
    Warning::new(
        "ExportTooLarge",
        format!("{why}, so the export is out of date; split the Service"),
    )
}
