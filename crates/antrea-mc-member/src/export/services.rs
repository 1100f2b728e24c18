//! Turns each ServiceExport into two exports on the leader, and says on it how that has gone.

use std::sync::Arc;

use antrea_mc_api::budget::Budget;
use antrea_mc_api::exchange::{Payload, ResourceKind, Subject};
use antrea_mc_api::subsets::Subsets;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_core::conditions::ConditionUpdate;
use mc_runtime::Runtime;
use mc_runtime::cache::NameOr;
use mc_runtime::cache::{Cache, Cached};
use mc_runtime::queue::{Action, Queue, is_transient};
use mc_runtime::writer::{Change, is_denied_by_webhook, is_too_large};
use serde_json::{Value, json};

use crate::leader::{Leader, withdraw};
use crate::local_exports::{DesiredExport, Refusal, ServiceExport, VALID};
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
    let enqueuing = queue.clone();
    member.local_exports.on_change(move |key| enqueuing.enqueue(key.clone()));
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
    fn follow(self: Arc<Self>, leader: &Leader) {
        leader.exports.on_change(move |key| {
            if let Some(key) = key.as_key() {
                self.queue.enqueue(key.clone());
                // One whose name this had may have it now.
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
        keys.iter().flat_map(|key| self.exports.get(key)).flatten().any(|it| it.has_our_condition())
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
        if matches!(self.member.membership_state(), MembershipState::Leaving) {
            return self
                .give_up(self.exports.get(&key)?.as_deref())
                .await
                .map(|()| Action::AwaitChange);
        }
        let Some(leader) = self.member.exporting_to() else { return Ok(Action::AwaitChange) };
        let export = self.exports.get(&key)?.filter(|export| !export.is_deleting);
        let options = &self.member.options;
        let Some(export) =
            export.as_ref().filter(|export| options.export_selector.matches(&export.labels))
        else {
            self.withdraw(&leader, &key).await?;
            return self.give_up(export.as_deref()).await.map(|()| Action::AwaitChange);
        };
        let offer = self.member.local_exports.read(&key, options.endpoint_ip_type).await?;
        let (verdict, written) = match offer {
            Err(refusal) => (Err(refusal), self.withdraw(&leader, &key).await),
            Ok(DesiredExport { service_ports, subsets, .. }) => {
                match self.publish(&leader, &key, &service_ports, subsets).await {
                    Ok(verdict) => (verdict, Ok(())),
                    Err(error) if is_too_large(&error) => {
                        let why = "its endpoints are more than one object on the leader can hold, so the export is out of date; split the Service";
                        (Err(("ExportTooLarge", why.to_owned())), Ok(()))
                    }
                    Err(error) if is_denied_by_webhook(&error) => {
                        (Err(("ExportRejected", error.to_string())), Err(error))
                    }
                    Err(error) => {
                        // If the leader is away, the importer should know before the next one is due.
                        if !is_transient(&error) && !self.member.is_leader_away() {
                            leader.heartbeats.request();
                        }
                        return Err(error);
                    }
                }
            }
        };
        self.report(export, verdict).await?;
        written.map(|()| Action::AwaitChange)
    }

    async fn publish(
        &self,
        leader: &Leader,
        key: &ObjectKey,
        ports: &str,
        subsets: Subsets,
    ) -> anyhow::Result<Result<(), Refusal>> {
        if let Err(why) = subsets.check_size() {
            let why = format!("{why}, so the export is out of date; split the Service");
            return Ok(Err(("ExportTooLarge", why)));
        }
        let _room = self.budget.reserve(&subsets).await;
        let mut verdict = Ok(());
        let payload = Payload::Endpoints(subsets);
        for resource_kind in [ResourceKind::Service, ResourceKind::Endpoints] {
            let subject =
                Subject { resource_kind, namespace: key.namespace.clone(), name: key.name.clone() };
            let name = format!("{}-{}", leader.route.cluster, subject.import_name());
            let content = || match &payload {
                Payload::Endpoints(subsets) if resource_kind == ResourceKind::Endpoints => {
                    ("endpoints", Value::from_iter([("subsets", subsets.to_json())]))
                }
                _ => {
                    let ports: Value = serde_json::from_str(ports).unwrap_or_default();
                    ("service", json!({"serviceSpec": {"ports": ports}}))
                }
            };
            let change = match leader.exports.get(&leader.export_key(&name))? {
                None => {
                    let (field, content) = content();
                    self.create(leader, &name, leader.new_export(&name, &subject, field, content))
                        .await?;
                    continue;
                }
                Some(live) if live.subject.as_ref() != Some(&subject) => {
                    let other = live
                        .subject
                        .as_ref()
                        .map(|other| format!("{}/{}", other.namespace, other.name))
                        .unwrap_or_default();
                    return Ok(Err((
                        "NameCollision",
                        format!(
                            "its export would have the same name as that of {other}; rename one"
                        ),
                    )));
                }
                // It is made again once it has gone.
                Some(live) if live.is_deleting => continue,
                Some(live) => {
                    verdict = verdict.and(live.failure().map_or(Ok(()), |why| {
                        Err(("ExportRejected", format!("the leader refuses it: {why}")))
                    }));
                    let is_current = if resource_kind == ResourceKind::Service {
                        live.service_ports == ports
                    } else {
                        live.carries(&payload)
                    };
                    if is_current {
                        continue;
                    }
                    Change::Patch(
                        live.target.clone(),
                        Value::from_iter([("spec", Value::from_iter([content()]))]),
                    )
                }
            };
            self.member.writer.apply(&leader.exports, change).await?;
        }
        Ok(verdict)
    }

    /// One that somebody has stripped of its labels exists without our seeing it. It gets them back.
    async fn create(&self, leader: &Leader, name: &str, export: Value) -> anyhow::Result<()> {
        let (writer, labels) =
            (&self.member.writer, json!({"metadata": {"labels": export["metadata"]["labels"]}}));
        let Err(error) = writer.apply(&leader.exports, Change::Create(export)).await else {
            return Ok(());
        };
        let key = ObjectKey::new(&leader.route.namespace, name);
        let hidden = if is_transient(&error) { leader.exports.fetch(&key).await? } else { None };
        let hidden = hidden
            .filter(|hidden| hidden.cluster == leader.route.cluster && !hidden.is_labelled)
            .ok_or(error)?;
        writer.apply(&leader.exports, Change::Patch(hidden.target, labels)).await.map(drop)
    }

    async fn withdraw(&self, leader: &Leader, key: &ObjectKey) -> anyhow::Result<()> {
        for export in leader.exports_of(key)? {
            withdraw(&self.member.writer, &leader.exports, &export).await?;
        }
        Ok(())
    }

    /// Whichever implementation has written the condition first keeps it.
    async fn report(
        &self,
        export: &Cached<ServiceExport>,
        verdict: Result<(), Refusal>,
    ) -> anyhow::Result<()> {
        let writer = &self.member.writer;
        if let Some(reason) = export.foreign_reason() {
            let note = format!(
                "another controller has set its condition Valid (reason {reason}), so antrea-mc-member does not; give each an export selector"
            );
            writer.warn(&self.exports, &export.target, "StatusClash", &note).await;
            return Ok(());
        }
        let (reason, message) = verdict
            .clone()
            .err()
            .unwrap_or(("Succeed", "The Service is exported successfully".to_owned()));
        let verdicts = [ConditionUpdate::new(VALID, verdict.is_ok(), reason, message)];
        if let Some(conditions) =
            export.conditions.merge(&verdicts, export.generation, Timestamp::now())
        {
            writer
                .apply(
                    &self.exports,
                    Change::PatchStatus(export.target.clone(), json!({"conditions": conditions})),
                )
                .await?;
        }
        Ok(())
    }

    /// Takes our condition off one that is no longer ours to export, so that its new controller may write.
    async fn give_up(&self, export: Option<&Cached<ServiceExport>>) -> anyhow::Result<()> {
        if let Some(export) = export.filter(|export| export.has_our_condition()) {
            let rest = Vec::from_iter(
                export.conditions.0.iter().filter(|condition| condition.type_ != VALID),
            );
            self.member
                .writer
                .apply(
                    &self.exports,
                    Change::PatchStatus(export.target.clone(), json!({"conditions": rest})),
                )
                .await?;
        }
        Ok(())
    }
}
