//! Imports each service that the clusterset exports, if this cluster has its namespace.

mod absences;
mod apply;
mod exported_keys;
mod plan;
mod sources;
mod warnings;
mod watched;

use std::collections::HashMap;
use std::sync::Arc;

use mc_core::model::{ClusterId, Identity, Source};
use mc_core::{ObjectKey, Warning};
use mc_runtime::mcs::{self, ImportSchema};
use mc_runtime::queue::{Action, is_transient};
use mc_runtime::writer::{Change, Writer};
use mc_runtime::{Holds, KeyGauge, Runtime};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use self::absences::Absences;
pub(crate) use self::plan::Layout;
use self::plan::{Decision, DesiredImport, Gathered, Input, Objects};
pub(crate) use self::watched::{Caches, Slice};
use self::watched::{Derived, Import};
use crate::claim::ExportState;
use crate::context::Context;
use crate::export::Local;
use crate::format::Instances;
use crate::heartbeat::{Livenesses, SharedLivenesses};

/// The number of workers. One namespace, whose writes may hang in a webhook, gets at most three
/// quarters of them.
const CONCURRENCY: usize = 12;

pub(crate) enum Purpose {
    Operate(Layout, SharedLivenesses, Arc<Local>),
    /// Leave the imports as AWS's controller would have made them.
    HandBack,
}

struct Importer {
    context: Arc<Context>,
    purpose: Purpose,
    writer: Writer,
    caches: Caches,
    schema: ImportSchema,
    absences: Arc<Absences>,
    holds: Holds,
    empty: KeyGauge,
    /// The last warning about each service that has no import to raise an Event on.
    logged: Mutex<HashMap<ObjectKey, Warning>>,
}

pub(crate) fn set_up(runtime: &mut Runtime, context: &Arc<Context>, purpose: Purpose) -> Caches {
    let queue = &runtime.queue("import").with_group_limit(CONCURRENCY * 3 / 4);
    if let Purpose::Operate(_, _, local) = &purpose {
        local.on_change(queue.enqueuer());
    }
    context.mirror.on_change(queue.enqueuer());
    let (caches, schema) = (Caches::watch(runtime), ImportSchema::watch(runtime));
    caches.imports.on_change(queue.enqueuer());
    caches.services.on_change(queue.enqueuer());
    caches.slices.on_change(queue.enqueuer());
    context.mirror.enqueue_when_known(&caches.imports);
    context.mirror.enqueue_when_known(&caches.services);
    context.mirror.enqueue_when_known(&caches.slices);
    let (imports, enqueue) = (caches.imports.clone(), queue.enqueuer());
    let enqueue_all = Arc::new(move || imports.keys().iter().for_each(&enqueue));
    schema.on_change({
        let enqueue_all = Arc::clone(&enqueue_all);
        move || enqueue_all()
    });
    context.properties.on_change(move || enqueue_all());

    let absences = Absences::set_up(runtime, context, queue);
    let (context, writer) = (Arc::clone(context), runtime.writer().clone());
    let importer = Importer {
        context,
        purpose,
        writer,
        caches: caches.clone(),
        schema,
        absences,
        holds: Holds::new("ServiceImport"),
        empty: mcs::empty_imports(),
        logged: Mutex::default(),
    };
    runtime.work(queue, CONCURRENCY, Arc::new(importer), Importer::reconcile);
    caches
}

impl Importer {
    async fn reconcile(self: Arc<Self>, key: ObjectKey) -> anyhow::Result<Action> {
        let Context { properties, mirror, .. } = &*self.context;
        let identity = properties.identity()?;
        let livenesses = match &self.purpose {
            Purpose::Operate(_, livenesses, _) => livenesses.get(),
            Purpose::HandBack => Some(Livenesses::default()),
        };
        if !mirror.is_local(&key.namespace) {
            self.logged.lock().remove(&key);
            self.absences.set(&key, Default::default());
            self.holds.set(&key, false);
            self.empty.set(&key, false);
            return Ok(Action::AwaitChange);
        }
        let known = mirror.instances(&identity.clusterset, &key).filter(|_| livenesses.is_some());
        let unreadable =
            known.as_ref().map(|known| warnings::unreadable(&key, &identity.clusterset, known));
        let outcome = self.import(&key, &identity, known, &livenesses.unwrap_or_default()).await;
        match unreadable {
            Some(Some(warning)) => self.warn(&key, warning).await,
            Some(None) => drop(self.logged.lock().remove(&key)),
            None => {}
        }

        let import = self.caches.imports.get(&key).ok().flatten();
        let hold = import.as_ref().and_then(|import| import.sources.hold_note(&key));
        self.holds.set(&key, hold.is_some());
        if let Some(note) = hold {
            self.warn(&key, Warning::new(Holds::REASON, note)).await;
        }
        if let Err(error) = &outcome
            && !is_transient(error)
            && let Some(import) = import
        {
            let note = format!("{error:#}");
            self.writer
                .raise_event(
                    &self.caches.imports,
                    &import.target,
                    &Warning::new("ImportFailed", &note),
                )
                .await;
        }
        outcome
    }

    /// Reconciles one import. `known` has its instances in Cloud Map, or is `None` if they are
    /// unknown.
    async fn import(
        &self,
        key: &ObjectKey,
        identity: &Identity,
        known: Option<Instances>,
        livenesses: &Livenesses,
    ) -> anyhow::Result<Action> {
        let import = self.caches.imports.get(key)?;
        let ours = import.as_ref().map(|import| &import.value).filter(|it| it.annotation.is_some());
        let Some(gathered) = self.gather(key, identity, known, ours).await? else {
            return Ok(Action::AwaitChange);
        };
        // Nothing has been awaited since they were read, so this overwrites no news.
        self.absences.set(key, gathered.review.absences.clone());
        let decision = gathered.decide(import.as_ref().map(|import| &import.value));
        self.empty.set(
            key,
            matches!(&decision, Decision::Import(it) if !it.sources.iter().any(Source::has_ready)),
        );
        match decision {
            Decision::Leave => {}
            Decision::NameTaken => self.warn(key, warnings::foreign_import(key)).await,
            Decision::Remove => {
                if let Some(import) = import {
                    self.writer.apply(&self.caches.imports, Change::delete(&import)).await?;
                    self.announce(key, "no longer exported");
                }
                self.remove_services(key, &[], |_| false).await?;
            }
            Decision::Import(mut resolved) => {
                let mut sources = gathered.review.sources.clone();
                let layout = match self.purpose {
                    Purpose::Operate(layout, ..) => layout,
                    Purpose::HandBack => {
                        (resolved.settings, sources) = Default::default();
                        Layout::PerCluster
                    }
                };
                let schema = self.schema.get()?;
                let mut desired =
                    DesiredImport::new(key, resolved, &identity.cluster, (layout, &schema));
                desired.sources = sources;
                if let Purpose::Operate(_, _, local) = &self.purpose {
                    desired.outage = self.context.mirror.outage(&key.namespace);
                    desired.affinity = local.affinity(key);
                    desired.has_dns_labels = local.has_dns_labels(key);
                    desired.names_backend = true;
                }
                let slices = self.caches.slices.list(key)?;
                let is_shown = |id: &ClusterId| {
                    slices.iter().any(|s| s.cluster.as_deref() == Some(id.as_str()))
                };
                desired.drop_endpoints(|id| {
                    let liveness = livenesses.of(id).filter(|_| {
                        *id != identity.cluster && !gathered.without_heartbeat.contains(id)
                    });
                    liveness.is_some_and(|liveness| liveness.is_silent(is_shown(id)))
                });
                let spared: Vec<_> =
                    gathered.unreadable.iter().flatten().map(|id| id.cluster.as_str()).collect();
                self.apply(&desired, import.map(Arc::unwrap_or_clone), &spared).await?;
            }
        }
        Ok(gathered.review.expires_in.map_or(Action::AwaitChange, Action::Requeue))
    }

    /// Reads what [`Input::gather`] needs, and runs it. `import` is `None` unless it is ours.
    async fn gather(
        &self,
        key: &ObjectKey,
        identity: &Identity,
        mut known: Option<Instances>,
        import: Option<&Import>,
    ) -> anyhow::Result<Option<Gathered>> {
        let Context { directory, mirror, id_ownership, pace, .. } = &*self.context;
        if let Some(known) = &mut known {
            known.retain(|_, one| one.clusterset() == Some(&identity.clusterset));
        }
        let is_published = known.iter().flatten().any(|(_, one)| one.owner() == Some(identity));
        let has_own = import.is_some() || is_published;
        let own = if has_own { self.own_instances(key, identity).await? } else { None };
        let (services, slices) = (self.caches.services.list(key)?, self.caches.slices.list(key)?);
        let no_import = Import::default();
        let input = Input {
            key,
            identity,
            objects: Objects {
                import: import.unwrap_or(&no_import),
                services: &services,
                slices: &slices,
            },
            absences: self.absences.of(key),
            export_state: &|owner| directory.known().map(|it| ExportState::of(&it, owner, key)),
            service_id: &|service| mirror.service_id(&identity.clusterset, service),
            is_newcomer: id_ownership.is_newcomer(identity),
            is_handback: matches!(self.purpose, Purpose::HandBack),
            poll_interval: pace.poll_interval,
            now: Instant::now(),
        };
        Ok(input.gather(known, own))
    }

    /// This cluster's instances, built from its own objects. `None` means to use those in Cloud
    /// Map.
    async fn own_instances(
        &self,
        key: &ObjectKey,
        identity: &Identity,
    ) -> anyhow::Result<Option<Instances>> {
        let Purpose::Operate(_, _, local) = &self.purpose else { return Ok(None) };
        if self.context.id_ownership.is_newcomer(identity) {
            return Ok(None);
        }
        match local.instances(identity, key).await {
            Err(error) if is_transient(&error) => Err(error),
            // The export's own reconcile reports what is wrong with it.
            own => Ok(own.ok()),
        }
    }

    /// Applies [`plan::removals`].
    async fn remove_services(
        &self,
        key: &ObjectKey,
        kept: &[&str],
        is_spared: impl Fn(&Derived) -> bool,
    ) -> anyhow::Result<()> {
        let Caches { services, slices, .. } = &self.caches;
        let [of_slices, of_services] =
            plan::removals(key, &services.list(key)?, &slices.list(key)?, kept, is_spared);
        self.writer.apply_in_order(slices, of_slices).await?;
        self.writer.apply_in_order(services, of_services).await
    }

    /// Logs `warning`, and raises it on the import if there is one.
    async fn warn(&self, key: &ObjectKey, warning: Warning) {
        let imports = &self.caches.imports;
        if let Ok(Some(import)) = imports.get(key) {
            self.writer.warn(imports, &import.target, &warning).await;
        } else if self.logged.lock().insert(key.clone(), warning.clone()).as_ref() != Some(&warning)
        {
            warn!(import = %key, "{warning}");
        }
    }

    fn announce(&self, key: &ObjectKey, news: &str) {
        if !self.writer.is_dry_run() {
            info!(service = %key, "{news}");
        }
    }
}
