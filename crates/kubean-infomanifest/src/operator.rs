//! Wakes keys, and writes what the plan says.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use anyhow::Context;
use mc_runtime::Runtime;
use mc_runtime::cache::Target;
use mc_runtime::queue::{self, Next};
use mc_runtime::writer::{Change, Writer};
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tracing::warn;

use crate::contest::Contests;
use crate::flags::Options;
use crate::plan::{Subject, Warning, Write};
use crate::site::{Caches, Site};

const WORKERS: usize = 8;

static WARNINGS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    mc_runtime::counter("mc_kubean_warnings_total", "Warning Events raised.", &["reason"])
});

/// Each has its own runs and its own backoff, so one that fails holds up no other.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Manifest(String),
    Set(String),
    Warnings,
}

struct Controller {
    caches: Caches,
    writer: Writer,
    contests: Mutex<Contests>,
    has_doubted_namespace: AtomicBool,
}

/// Nothing runs yet. The runtime starts the workers once the caches are synced and it leads.
pub(crate) fn set_up(runtime: &mut Runtime, options: &Options) {
    for caches in Caches::watch(runtime, options) {
        let queue = runtime.queue(caches.generation.manifest_kind);
        let controller = Arc::new(Controller {
            caches,
            writer: runtime.writer().clone(),
            contests: Mutex::default(),
            has_doubted_namespace: AtomicBool::new(false),
        });
        // A site has few objects, and nearly any change bears on all. A run with nothing to do
        // costs no call.
        let (this, waking) = (Arc::clone(&controller), queue.clone());
        controller.caches.on_change(move |_| this.keys().for_each(|key| waking.wake(key)));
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

    async fn reconcile(self: Arc<Self>, key: Key) -> anyhow::Result<Next> {
        let site = self.caches.site()?;
        match key {
            Key::Manifest(name) => return self.write_manifest(&site, &name).await,
            Key::Set(name) => {
                if let Some((set, patch)) = site.plan_set(&name) {
                    self.writer
                        .apply(&self.caches.sets, Change::Patch(set.target.clone(), patch))
                        .await?;
                }
            }
            Key::Warnings => {
                // This runs after every change. The global's creation is known by its name.
                self.contests.lock().keep_only(|object| {
                    object == site.generation.global
                        || site.manifests.iter().any(|live| live.target.uid == object)
                });
                if let Some(doubt) = site.doubt_about_namespace()
                    && !self.has_doubted_namespace.swap(true, Ordering::Relaxed)
                {
                    warn!("{doubt}");
                }
                for warning in site.warnings() {
                    self.raise(&warning).await;
                }
            }
        }
        Ok(Next::WhenWoken)
    }

    async fn write_manifest(&self, site: &Site, name: &str) -> anyhow::Result<Next> {
        // Each write applies only to the version that was read, or that the one before it left.
        let mut target = site.manifest(name).map(|live| live.target.clone());
        let mut next = Next::WhenWoken;
        for write in site.plan(name) {
            // A new object of the same name has undone nothing.
            let object = target.as_ref().map_or(name, |target| &target.uid).to_owned();
            let wait = self.contests.lock().wait(&object, &write, Instant::now());
            if let Some(wait) = wait {
                next = Next::After(wait);
                self.report_contest(name, target.as_ref(), &write).await;
                if target.is_some() { continue } else { break }
            }
            let live = || target.clone().context("a write was planned for no object");
            let change = match write.clone() {
                Write::Create(object) => Change::Create(object),
                Write::Patch(patch) => Change::Patch(live()?, patch),
                Write::PatchStatus(patch) => Change::PatchStatus(live()?, patch),
                Write::Delete => Change::Delete(live()?),
            };
            target = self
                .writer
                .apply(&self.caches.manifests, change)
                .await?
                .map(|written| written.target);
            // A dry run plans the same write again and again, and nobody has undone it.
            if !self.writer.is_dry_run() {
                self.contests.lock().record(&object, write, Instant::now());
            }
        }
        Ok(next)
    }

    async fn report_contest(&self, name: &str, target: Option<&Target>, write: &Write) {
        let Some(target) = target.cloned() else {
            return warn!(
                object = name,
                "something keeps deleting it, so it is made again only after a pause"
            );
        };
        let part = if matches!(write, Write::PatchStatus(_)) { "status" } else { "spec" };
        let note = format!(
            "something keeps undoing our writes to its {part}, so they are slowed down. If that is \
             kubean-operator, check --kubean-namespace and --mode"
        );
        self.raise(&Warning { subject: Subject::Manifest, target, reason: "Reverted", note }).await;
    }

    async fn raise(&self, Warning { subject, target, reason, note }: &Warning) {
        let (writer, caches) = (&self.writer, &self.caches);
        let is_new = match subject {
            Subject::ConfigMap => writer.warn(caches.config_maps(), target, reason, note).await,
            Subject::Manifest => writer.warn(&caches.manifests, target, reason, note).await,
            Subject::Set => writer.warn(&caches.sets, target, reason, note).await,
        };
        if is_new {
            warn!(object = %target.key, reason, "{note}");
            WARNINGS.with_label_values(&[reason]).inc();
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
