//! Publishes each exported Service's endpoints in Cloud Map, and withdraws them again.

mod conditions;
mod desired;
mod dns_labels;
mod expectations;
mod local;
mod options;
mod plan;
mod publish;
mod share;
mod watched;
mod writes;

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use mc_core::conditions::ConditionUpdate;
use mc_core::export::READY;
use mc_core::model::{Identity, ServiceType};
use mc_core::{ObjectKey, conflict};
use mc_runtime::cache::{Cache, Cached};
use mc_runtime::queue::{Action, is_transient};
use mc_runtime::writer::{Change, Writer};
use mc_runtime::{KeyGauge, Runtime, mcs};
use tracing::warn;

use self::conditions::CONTROLLER;
pub(crate) use self::dns_labels::DnsLabels;
pub(crate) use self::local::Local;
pub(crate) use self::options::Options;
use self::plan::DesiredState;
use self::publish::{Publisher, ReadConsistency, Unread};
pub(crate) use self::watched::Export;
use self::watched::{Exportable, Service};
use crate::claim::NotHolder;
use crate::context::Context;
use crate::format;

/// Reconciles mostly wait for Cloud Map's operations, and this many keep its rate limit busy.
const CONCURRENCY: usize = 32;

struct Exporter {
    context: Arc<Context>,
    writer: Writer,
    publisher: Publisher,
    local: Arc<Local>,
    exports: Cache<Export>,
    dns_labels: DnsLabels,
    unready: KeyGauge,
}

pub(crate) fn set_up(
    runtime: &mut Runtime,
    context: &Arc<Context>,
    options: &Options,
) -> Arc<Local> {
    let queue = &runtime.queue("export").with_group_limit(CONCURRENCY * 3 / 4);
    let local = Arc::new(Local::watch(runtime, options));
    local.on_change(queue.enqueuer());

    let (context, writer) = (Arc::clone(context), runtime.writer().clone());
    let publisher = Publisher::new(Arc::clone(&context), writer.is_dry_run());
    let exports = local.exports.clone();
    let (dns_labels, unready) = (DnsLabels::watch(runtime), mcs::unready_exports());
    dns_labels.on_change(queue.enqueuer());
    let exporter = Arc::new(Exporter {
        context,
        writer,
        publisher,
        local: Arc::clone(&local),
        exports,
        dns_labels,
        unready,
    });
    exporter.context.properties.on_change({
        let (exporter, enqueue) = (Arc::clone(&exporter), queue.enqueuer());
        move || {
            exporter.publisher.forget_former_ids();
            exporter.exports.keys().iter().for_each(&enqueue);
        }
    });
    exporter.context.mirror.on_change({
        let (exporter, enqueue) = (Arc::clone(&exporter), queue.enqueuer());
        move |key| {
            // Settle now: behind a long queue, the reconcile would free this memory too late.
            exporter.publisher.settle(key);
            enqueue(key);
        }
    });
    exporter.context.mirror.enqueue_when_known(&exporter.exports);
    runtime.work(queue, CONCURRENCY, exporter, Exporter::reconcile);
    local
}

fn is_undecided(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(NotHolder::Undecided)) || error.is::<Unread>()
}

impl Exporter {
    async fn reconcile(self: Arc<Self>, key: ObjectKey) -> anyhow::Result<Action> {
        let identity = self.context.properties.identity()?;
        // A policy may reject the labels, and the export is of use without them.
        let labelled = self.label(&identity, &key).await;
        let outcome = self.sync(&identity, &key).await;
        let export = self
            .exports
            .get(&key)?
            .filter(|export| CONTROLLER.without_ours(&export.conditions).is_some());
        self.unready
            .set(&key, export.is_some_and(|it| it.conditions.with_status(READY, true).is_none()));
        match outcome.and(labelled) {
            // Requeue, since nothing else enqueues a key whose namespace this cluster lacks.
            Err(error) if is_undecided(&error) => {
                return Ok(Action::Requeue(self.context.pace.poll_interval));
            }
            outcome => outcome?,
        }
        self.publisher.settle(&key);
        Ok(self
            .publisher
            .expectations
            .next_expiry(&key)
            .map_or(Action::AwaitChange, Action::Requeue))
    }

    async fn label(&self, identity: &Identity, key: &ObjectKey) -> anyhow::Result<()> {
        let is_newcomer = self.context.id_ownership.is_newcomer(identity);
        let service = if is_newcomer { None } else { self.local.answering_for_itself(key).await? };
        let wanted = service.as_ref().map(|service| (&service.target, &identity.cluster));
        self.dns_labels.set(&self.writer, key, wanted).await
    }

    async fn sync(&self, identity: &Identity, key: &ObjectKey) -> anyhow::Result<()> {
        let Some(export) = self.exports.get(key)? else {
            // Instances outlive their export when somebody removes its finalizer.
            let desired = DesiredState { identity, export_uid: None, offer: None };
            return self.publisher.publish(key, &desired, ReadConsistency::Mirror).await.map(drop);
        };
        // Each write updates this copy, so that the next write has the new resourceVersion.
        let export = &mut Arc::unwrap_or_clone(export);
        if export.deleting {
            self.withdraw(identity, export).await
        } else if self.local.is_selected(export).await? {
            self.export(identity, export).await
        } else {
            self.give_up(identity, export).await
        }
    }

    async fn export(&self, identity: &Identity, export: &mut Cached<Export>) -> anyhow::Result<()> {
        let key = &export.target.key.clone();
        let service = self.local.service(key).await?;
        let service = service.as_ref();

        let outcome = match service {
            Some(Service::Exportable(service)) => self.publish(identity, export, service).await,
            _ => self.withdraw(identity, export).await.map(|()| Vec::new()),
        };
        if outcome.as_ref().is_err_and(|error| is_transient(error) || is_undecided(error)) {
            return outcome.map(drop);
        }
        let valid = conditions::valid(key, service);
        let outage = self.context.mirror.outage(&key.namespace);
        let ready =
            conditions::ready(&valid, outcome.as_deref(), outage, self.local.has_ready(key));
        let is_headless = matches!(service, Some(Service::Exportable(it)) if it.service_type == ServiceType::Headless);
        if let Some(warning) = export.affinity.warning(is_headless) {
            self.writer.warn(&self.exports, &export.target, &warning).await;
        }
        // An error is logged by the queue.
        let complaint = (ready.status == "False" && outcome.is_ok()).then(|| ready.message.clone());
        let conflict = match valid.is_true() {
            true => self.conflict(identity, key),
            false => Some(conflict::condition(&[])),
        };
        let updates = Vec::from_iter([valid, ready].into_iter().chain(conflict));
        let before = export.conditions.get(READY).map(|ready| ready.message.clone());
        let reported = self.report(export, &updates).await;

        if let Some(complaint) = complaint.filter(|new| reported.is_ok() && before.as_ref() != Some(new))
            // A duplicate cluster id affects every export, and is logged once elsewhere.
            && !self.context.id_ownership.is_newcomer(identity)
        {
            warn!(export = %key, "{complaint}");
        }
        outcome.and(reported)
    }

    /// Withdraws an export that the selector excludes, and removes our conditions so that another
    /// controller can write its own.
    async fn give_up(
        &self,
        identity: &Identity,
        export: &mut Cached<Export>,
    ) -> anyhow::Result<()> {
        self.withdraw(identity, export).await?;
        let others = CONTROLLER.without_ours(&export.conditions);
        let change = others.map(|others| Change::conditions(&export.target, &others));
        self.writer.update(&self.exports, export, change).await
    }

    /// Publishes the export, and returns a message for each part that was left out.
    async fn publish(
        &self,
        identity: &Identity,
        export: &mut Cached<Export>,
        service: &Exportable,
    ) -> anyhow::Result<Vec<String>> {
        let key = &export.target.key.clone();
        // A newcomer's export gets no finalizer, since it has nothing to withdraw.
        match self.context.id_ownership.check(identity) {
            Err(NotHolder::Twin(twin)) => return Ok(vec![twin.problem()]),
            Err(undecided) if !export.has_finalizer() => return Err(undecided.into()),
            _ => {}
        }
        let mut offer = self.local.desired_export(identity, export, service).await?;
        offer.has_no_heartbeat = *self.context.is_heartbeat_refused.lock();
        self.set_finalizer(export, true).await?;
        let desired =
            DesiredState { identity, export_uid: Some(&export.target.uid), offer: Some(&offer) };
        let plan = self.publisher.publish(key, &desired, ReadConsistency::Mirror).await?;
        if let Some(id) = plan.occupied_by {
            return Ok(vec![format!(
                "the Cloud Map service {key} has another program's instance {}, so nothing is registered there: rename the Service, or move that program",
                id.as_str()
            )]);
        }
        offer.omissions.extend(desired::too_long(&plan.cut));
        let left_out = plan.left_out + offer.dropped;
        if left_out > 0 {
            offer.omissions.push(format!(
                "{left_out} of {} endpoints are left out, the unready first, since a Cloud Map \
                 service holds 1,000, which the clusters share: export fewer pods or ports",
                offer.endpoints.len() + offer.dropped
            ));
        }
        Ok(offer.omissions)
    }

    /// `None` while the other clusters' exports are unknown.
    fn conflict(&self, identity: &Identity, key: &ObjectKey) -> Option<ConditionUpdate> {
        let mirrored = self.context.mirror.instances(&identity.clusterset, key)?;
        let instances = self.publisher.expectations.correct(key, mirrored);
        let service = format::exported(key, &identity.clusterset, instances);
        let conflicts = conflict::resolve(&service).map(|resolved| resolved.conflicts);
        Some(conflict::condition(&conflicts.unwrap_or_default()))
    }

    async fn withdraw(
        &self,
        identity: &Identity,
        export: &mut Cached<Export>,
    ) -> anyhow::Result<()> {
        let desired = DesiredState { identity, export_uid: Some(&export.target.uid), offer: None };
        let consistency =
            if export.has_finalizer() { ReadConsistency::List } else { ReadConsistency::Mirror };
        self.publisher.publish(&export.target.key, &desired, consistency).await?;
        self.set_finalizer(export, false).await
    }

    async fn set_finalizer(&self, export: &mut Cached<Export>, wanted: bool) -> anyhow::Result<()> {
        let change = export.set_finalizer(&export.target, wanted);
        self.writer.update(&self.exports, export, change).await
    }

    async fn report(
        &self,
        export: &mut Cached<Export>,
        updates: &[ConditionUpdate],
    ) -> anyhow::Result<()> {
        if let Some(clash) = CONTROLLER.clash(&export.conditions) {
            self.writer.raise_event(&self.exports, &export.target, &clash).await;
            return Ok(());
        }
        // Without a status subresource a status write raises the generation, so writing
        // `observedGeneration` would loop forever.
        let separate = self.exports.has_status_subresource().await?;
        let generation = export.generation.filter(|_| separate);
        let merged = export.conditions.merge(updates, generation, Timestamp::now());
        let change = merged.map(|merged| Change::conditions(&export.target, &merged));
        self.writer.update(&self.exports, export, change).await
    }
}
