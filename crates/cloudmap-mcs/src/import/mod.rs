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
use mc_runtime::queue::{Next, NotYet, is_routine};
use mc_runtime::writer::{Change, Writer};
use mc_runtime::{Holds, Runtime};
use parking_lot::Mutex;
use tracing::{info, warn};

use self::absences::Absences;
pub(crate) use self::exported_keys::EXPORTED_KEYS;
use self::gather::Gathered;
use self::plan::Wanted;
pub(crate) use self::plan::{Layout, READY};
use self::schema::Schema;
pub(crate) use self::sources::{RELEASE, SOURCES};
use self::warnings::Warning;
use self::watched::Derived;
pub(crate) use self::watched::{Caches, MANAGER, Slice};
use crate::export::Local;
use crate::format::Instances;
use crate::heartbeat::{Pulse, Pulses, SharedPulses};
use crate::operator::Shared;

/// One namespace, whose writes may hang in a webhook, gets three quarters of them.
const CONCURRENCY: usize = 12;

pub(crate) enum Purpose {
    Operate(Layout, SharedPulses, Arc<Local>),
    /// Leave the imports as AWS's controller would have made them.
    HandBack,
}

struct Importer {
    shared: Arc<Shared>,
    purpose: Purpose,
    writer: Writer,
    caches: Caches,
    schema: Cache<Schema>,
    absences: Arc<Absences>,
    holds: Holds,
    /// The last warning about each service that has no import to raise an Event on.
    said: Mutex<HashMap<ObjectKey, String>>,
}

pub(crate) fn set_up(runtime: &mut Runtime, shared: &Arc<Shared>, purpose: Purpose) -> Caches {
    let queue = &runtime.queue("import").with_group_limit(CONCURRENCY * 3 / 4);
    if let Purpose::Operate(_, _, local) = &purpose {
        let queue = queue.clone();
        local.on_change(move |key: &ObjectKey| queue.wake(key.clone()));
    }
    shared.mirror.on_change(queue.waker());
    let (caches, schema) = (Caches::watch(runtime), Schema::watch(runtime));
    caches.imports.on_change(queue.waker());
    caches.services.on_change(queue.waker());
    caches.slices.on_change(queue.waker());
    shared.mirror.wake_when_known(&caches.imports);
    shared.mirror.wake_when_known(&caches.services);
    shared.mirror.wake_when_known(&caches.slices);
    let (imports, wake) = (caches.imports.clone(), queue.waker());
    let wake_all = Arc::new(move || imports.keys().iter().for_each(&wake));
    schema.on_change({
        let wake_all = Arc::clone(&wake_all);
        move |_| wake_all()
    });
    shared.properties.on_change(move || wake_all());

    let absences = Absences::set_up(runtime, shared, queue);
    let (shared, writer) = (Arc::clone(shared), runtime.writer().clone());
    let importer = Importer {
        shared,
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
    async fn reconcile(self: Arc<Self>, key: ObjectKey) -> anyhow::Result<Next> {
        let Shared { properties, mirror, .. } = &*self.shared;
        let identity = properties.identity()?;
        let pulses = match &self.purpose {
            Purpose::Operate(_, pulses, _) => pulses.get(),
            Purpose::HandBack => Some(Pulses::default()),
        };
        if !mirror.is_local(&key.namespace) {
            self.said.lock().remove(&key);
            self.absences.review(&key, Vec::new());
            self.holds.set(&key, false);
            return Ok(Next::WhenWoken);
        }
        let known = mirror.instances(&identity.clusterset, &key).filter(|_| pulses.is_some());
        let unreadable =
            known.as_ref().map(|known| warnings::unreadable(&key, &identity.clusterset, known));
        let outcome = self.import(&key, &identity, known, &pulses.unwrap_or_default()).await;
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
            && !is_routine(error)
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
        pulses: &Pulses,
    ) -> anyhow::Result<Next> {
        let import = self.caches.imports.get(key)?;
        let ours = import.as_ref().map(|import| &import.value).filter(|it| it.annotation.is_some());
        let Some(gathered) = self.gather(key, identity, known, ours).await? else {
            return Ok(Next::WhenWoken);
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
                    .ok_or_else(|| NotYet("the ServiceImport CRD is not installed".into()))?;
                let mut wanted = Wanted::new(key, resolved, &identity.cluster, (layout, &schema));
                wanted.sources = sources;
                let slices = self.caches.slices.list(key)?;
                let is_shown = |id: &ClusterId| {
                    slices.iter().any(|s| s.cluster.as_deref() == Some(id.as_str()))
                };
                wanted.drop_endpoints(|id| {
                    match pulses.of(id).filter(|_| *id != identity.cluster) {
                        Some(Pulse::Stopped) => true,
                        Some(Pulse::Doubtful) => !is_shown(id),
                        None => false,
                    }
                });
                let spared: Vec<_> =
                    unreadable.iter().flatten().map(|id| id.cluster.as_str()).collect();
                self.show(&wanted, import.map(Arc::unwrap_or_clone), &spared).await?;
            }
        }
        Ok(expires_in.map_or(Next::WhenWoken, Next::After))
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
