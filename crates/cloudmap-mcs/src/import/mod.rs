//! Shows each service that the clusterset exports, in every cluster that has its namespace.

mod absences;
mod exported_keys;
mod gather;
mod last_known;
mod plan;
mod schema;
mod show;
mod sources;
mod warnings;
mod watched;

use std::collections::HashMap;
use std::sync::Arc;

use mc_core::model::{ClusterId, Identity};
use mc_core::{ObjectKey, conflict};
use mc_runtime::cache::Cache;
use mc_runtime::queue::{Action, Pending, is_transient};
use mc_runtime::writer::{Change, Writer};
use mc_runtime::{Holds, Runtime};
use parking_lot::Mutex;
use tracing::{info, warn};

use self::absences::Absences;
use self::gather::Gathered;
use self::plan::Wanted;
pub(crate) use self::plan::{Layout, READY};
use self::schema::Schema;
use self::warnings::Warning;
use self::watched::Derived;
pub(crate) use self::watched::{Caches, Slice};
use crate::context::Context;
use crate::export::Local;
use crate::format::Instances;
use crate::heartbeat::{Liveness, Livenesses, SharedLivenesses};

/// One namespace, whose writes may hang in a webhook, gets three quarters of them.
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
    schema: Cache<Schema>,
    absences: Arc<Absences>,
    holds: Holds,
    /// The last warning about each service that has no import to raise an Event on.
    said: Mutex<HashMap<ObjectKey, String>>,
}

pub(crate) fn set_up(runtime: &mut Runtime, context: &Arc<Context>, purpose: Purpose) -> Caches {
    let queue = &runtime.queue("import").with_group_limit(CONCURRENCY * 3 / 4);
    if let Purpose::Operate(_, _, local) = &purpose {
        let queue = queue.clone();
        local.on_change(move |key: &ObjectKey| queue.enqueue(key.clone()));
    }
    context.mirror.on_change(queue.enqueuer());
    let (caches, schema) = (Caches::watch(runtime), Schema::watch(runtime));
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
        move |_| enqueue_all()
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
        said: Mutex::default(),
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
            self.said.lock().remove(&key);
            self.absences.review(&key, Vec::new());
            self.holds.set(&key, false);
            return Ok(Action::AwaitChange);
        }
        let known = mirror.instances(&identity.clusterset, &key).filter(|_| livenesses.is_some());
        let unreadable =
            known.as_ref().map(|known| warnings::unreadable(&key, &identity.clusterset, known));
        let outcome = self.import(&key, &identity, known, &livenesses.unwrap_or_default()).await;
        match unreadable {
            Some(Some(warning)) => self.warn(&key, warning).await,
            Some(None) => drop(self.said.lock().remove(&key)),
            None => {}
        }

        let import = self.caches.imports.get(&key).ok().flatten();
        let hold = import.as_ref().and_then(|import| import.sources.hold_note(&key));
        self.holds.set(&key, hold.is_some());
        if let Some(note) = hold {
            self.warn(&key, Warning { reason: Holds::REASON, note }).await;
        }
        if let Err(error) = &outcome
            && !is_transient(error)
            && let Some(import) = import
        {
            let note = format!("{error:#}");
            self.writer.warn(&self.caches.imports, &import.target, "ImportFailed", &note).await;
        }
        outcome
    }

    /// `known` is what Cloud Map has, if we know.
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
        let Gathered { service, mut sources, unreadable, expires_in } = gathered;

        match (conflict::resolve(&service), import) {
            (None, Some(theirs)) if theirs.annotation.is_none() => {}
            (Some(_), Some(theirs)) if theirs.annotation.is_none() => {
                self.warn(key, warnings::foreign_import(key)).await;
            }
            (_, Some(import)) if import.deleting => {}
            // What cannot be read may be an export all the same, and must not cost it its IP.
            (None, _) if !unreadable.is_empty() => {}
            (None, import) => {
                if let Some(import) = import {
                    self.writer
                        .apply(&self.caches.imports, Change::Delete(import.target.clone()))
                        .await?;
                    self.announce(key, "no longer exported");
                }
                self.remove_services(key, &[], |_| false).await?;
            }
            (Some(mut resolved), import) => {
                let layout = match self.purpose {
                    Purpose::Operate(layout, ..) => layout,
                    Purpose::HandBack => {
                        (resolved.settings, sources) = Default::default();
                        Layout::PerCluster
                    }
                };
                let schema = self.schema.get(&Schema::key())?;
                let schema = schema
                    .ok_or_else(|| Pending("the ServiceImport CRD is not installed".into()))?;
                let mut wanted = Wanted::new(key, resolved, &identity.cluster, (layout, &schema));
                wanted.sources = sources;
                let slices = self.caches.slices.list(key)?;
                let is_shown = |id: &ClusterId| {
                    slices.iter().any(|s| s.cluster.as_deref() == Some(id.as_str()))
                };
                wanted.drop_endpoints(|id| {
                    match livenesses.of(id).filter(|_| *id != identity.cluster) {
                        Some(Liveness::Stopped) => true,
                        Some(Liveness::Doubtful) => !is_shown(id),
                        None => false,
                    }
                });
                let spared: Vec<_> =
                    unreadable.iter().flatten().map(|id| id.cluster.as_str()).collect();
                self.show(&wanted, import.map(Arc::unwrap_or_clone), &spared).await?;
            }
        }
        Ok(expires_in.map_or(Action::AwaitChange, Action::Requeue))
    }

    /// Deletes the import's derived Services and their slices, but for those named in `kept`.
    /// A Service that `is_spared` loses only its slices.
    async fn remove_services(
        &self,
        key: &ObjectKey,
        kept: &[&str],
        is_spared: impl Fn(&Derived) -> bool,
    ) -> anyhow::Result<()> {
        let Caches { services, slices, .. } = &self.caches;
        for slice in slices.list(key)?.iter().filter(|slice| !kept.contains(&&*slice.service)) {
            self.writer.apply(slices, Change::Delete(slice.target.clone())).await?;
        }
        for service in services.list(key)?.iter().filter(|service| service.belongs_to(key)) {
            if !is_spared(service) && !kept.contains(&&*service.target.key.name) {
                self.writer.apply(services, Change::Delete(service.target.clone())).await?;
            }
        }
        Ok(())
    }

    /// Logs `warning`, and raises it on the import if there is one.
    async fn warn(&self, key: &ObjectKey, Warning { reason, note }: Warning) {
        let imports = &self.caches.imports;
        let new = match imports.get(key) {
            Ok(Some(import)) => self.writer.warn(imports, &import.target, reason, &note).await,
            _ => self.said.lock().insert(key.clone(), note.clone()).as_ref() != Some(&note),
        };
        if new {
            warn!(import = %key, "{note}");
        }
    }

    fn announce(&self, key: &ObjectKey, news: &str) {
        if !self.writer.is_dry_run() {
            info!(service = %key, "{news}");
        }
    }
}
