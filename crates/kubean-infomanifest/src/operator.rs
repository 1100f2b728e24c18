//! Enqueues keys, and writes what the plan says.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::Context;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::ObjectVersion;
use mc_runtime::queue::{self, Action};
use mc_runtime::writer::{Change, WriteError, Writer};
use mc_runtime::{Holds, Runtime};
use prometheus::IntCounterVec;
use tracing::warn;

use crate::flags::Options;
use crate::plan::{Finding, Subject, Write};
use crate::snapshot::{Caches, Snapshot};

const WORKERS: usize = 8;

static WARNINGS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    mc_runtime::counter("mc_kubean_warnings_total", "Warning Events raised.", &["reason"])
});

/// A queue key. Each is reconciled and backs off separately, so a failing key blocks no other.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Manifest(String),
    Set(String),
    Warnings,
}

struct Controller {
    caches: Caches,
    writer: Writer,
    holds: Holds,
    has_doubted_namespace: AtomicBool,
}

/// Sets up a controller for each generation. The runtime starts the workers later, once the caches
/// are synced and this process leads.
pub(crate) fn set_up(runtime: &mut Runtime, options: &Options) {
    for caches in Caches::watch(runtime, options) {
        let queue = runtime.queue(caches.generation.manifest_kind);
        let controller = Arc::new(Controller {
            holds: Holds::new(caches.generation.manifest_kind),
            caches,
            writer: runtime.writer().clone(),
            has_doubted_namespace: AtomicBool::new(false),
        });
        // Any change enqueues every key: a site has few objects, and most changes affect them all.
        // A reconcile with nothing to do makes no API call.
        let (this, enqueuing) = (Arc::clone(&controller), queue.clone());
        controller.caches.on_change(move |_| this.keys().for_each(|key| enqueuing.enqueue(key)));
        runtime.work(&queue, WORKERS, controller, Controller::reconcile);
    }
}

impl Controller {
    fn keys(&self) -> impl Iterator<Item = Key> {
        let Caches { generation, manifests, sets, .. } = &self.caches;
        let manifests = manifests.keys().into_iter().map(|key| Key::Manifest(key.name));
        let sets = sets.keys().into_iter().map(|key| Key::Set(key.name));
        manifests.chain(sets).chain([Key::Manifest(generation.global.to_owned()), Key::Warnings])
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> anyhow::Result<Action> {
        let snapshot = self.caches.snapshot()?;
        match key {
            Key::Manifest(name) => return self.write_manifest(&snapshot, &name).await,
            Key::Set(name) => {
                if let Some((set, patch)) = snapshot.plan_set(&name) {
                    self.writer
                        .apply(&self.caches.sets, Change::Patch(set.target.clone(), patch))
                        .await?;
                }
            }
            Key::Warnings => {
                if let Some(doubt) = snapshot.doubt_about_namespace()
                    && !self.has_doubted_namespace.swap(true, Ordering::Relaxed)
                {
                    warn!("{doubt}");
                }
                for finding in snapshot.warnings() {
                    self.raise(&finding).await;
                }
            }
        }
        Ok(Action::AwaitChange)
    }

    async fn write_manifest(&self, snapshot: &Snapshot, name: &str) -> anyhow::Result<Action> {
        // Each write applies only to the version that was read, or that the previous write left.
        let mut target = snapshot.manifest(name).map(|live| live.target.clone());
        let mut paused = None;
        for write in snapshot.plan(name) {
            let live = || target.clone().context("a write was planned for no object");
            let part = if matches!(write, Write::PatchStatus(_)) { "status" } else { "spec" };
            let change = match write {
                Write::Create(object) => Change::Create(object),
                Write::Patch(patch) => Change::Patch(live()?, patch),
                Write::PatchStatus(patch) => Change::PatchStatus(live()?, patch),
                Write::Delete => Change::Delete(live()?),
            };
            match (self.writer.apply(&self.caches.manifests, change).await, &target) {
                (Ok(written), _) => target = written.map(|written| written.target),
                // A damped write was not sent, so the object's other write can still go ahead.
                (Err(error), Some(target))
                    if matches!(error.downcast_ref(), Some(WriteError::Damped(_))) =>
                {
                    self.report_pause(target.clone(), part).await;
                    paused = Some(error);
                }
                (Err(error), _) => return Err(error),
            }
        }
        let hold = snapshot.is_global(name).then(|| snapshot.hold()).flatten();
        self.holds.set(&ObjectKey::cluster_scoped(name), hold.is_some());
        paused.map_or(Ok(hold.map_or(Action::AwaitChange, Action::Requeue)), Err)
    }

    /// Raises an Event for a damped write. Unlike the writer's own, it names the likely cause.
    async fn report_pause(&self, target: ObjectVersion, part: &str) {
        let note = format!(
            "something keeps undoing our writes to its {part}, so they are slowed down. If that is \
             kubean-operator, check --kubean-namespace and --mode"
        );
        self.raise(&Finding {
            subject: Subject::Manifest,
            target,
            warning: Warning::new("Reverted", note),
        })
        .await;
    }

    async fn raise(&self, Finding { subject, target, warning }: &Finding) {
        let (writer, caches) = (&self.writer, &self.caches);
        let is_new = match subject {
            Subject::ConfigMap => writer.warn(caches.config_maps(), target, warning).await,
            Subject::Manifest => writer.warn(&caches.manifests, target, warning).await,
            Subject::Set => writer.warn(&caches.sets, target, warning).await,
        };
        if is_new {
            WARNINGS.with_label_values(&[warning.reason]).inc();
        }
    }
}

impl queue::Key for Key {}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manifest(name) => f.write_str(name),
            Self::Set(name) => write!(f, "set {name}"),
            Self::Warnings => f.write_str("warnings"),
        }
    }
}
