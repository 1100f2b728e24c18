//! Detects a twin: a second install in another namespace. It has other Leases and ConfigMaps but
//! the same Ingresses, so the two would undo each other's routes. Only the install with the older
//! Lease writes.

use std::sync::Arc;

use anyhow::bail;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{Cache, CacheError, Cached, Meta, Projection, Watch};
use mc_runtime::queue::Action;
use mc_runtime::writer::Writer;
use mc_runtime::{Kind, Runtime};
use serde::Deserialize;

use crate::api::{Class, Classes};

/// An install whose Lease has not been renewed for this long has gone. A restart takes less.
const SILENCE: SignedDuration = SignedDuration::from_mins(10);

pub(crate) struct Twins(Vec<Installs>);

/// The installs that serve one class.
struct Installs {
    class: Class,
    leases: Cache<Install>,
    namespace: String,
}

/// The times of a Lease.
#[derive(Clone, PartialEq)]
struct Install {
    created: Option<Timestamp>,
    renewed: Option<Timestamp>,
}

#[derive(Deserialize)]
struct Body {
    #[serde(default)]
    spec: LeaseSpec,
}

/// Another install that is running.
#[derive(Debug, PartialEq)]
struct Twin {
    namespace: String,
    is_older: bool,
}

impl Projection for Install {
    type Body = Body;
    type Index = ObjectKey;

    fn project(meta: Meta, Body { spec }: Body) -> anyhow::Result<Self> {
        Ok(Self {
            created: meta.creation_timestamp.map(|time| time.0),
            renewed: spec.renew_time.map(|time| time.0),
        })
    }
}

impl Twins {
    pub(crate) fn watch(runtime: &mut Runtime, classes: &Classes) -> Arc<Self> {
        let watch = |class: Class| {
            let name = if class == Class::Istio { "installs" } else { "gateway-api-installs" };
            let watch = Watch::all(name, Kind::built_in::<Lease>()).named(class.first_lease());
            let leases = runtime.cache(watch.if_permitted());
            Installs { class, leases, namespace: runtime.namespace().to_owned() }
        };
        Arc::new(Self(classes.iter().map(watch).collect()))
    }

    /// Reports each twin in the log and in an Event on our Lease.
    pub(crate) fn report(this: &Arc<Self>, runtime: &mut Runtime) {
        let queue = runtime.queue("twins");
        for installs in &this.0 {
            let (enqueue, ours) = (queue.enqueuer(), installs.ours());
            installs.leases.on_change(move |key| {
                if *key != ours {
                    enqueue(&ours);
                }
            });
        }
        let context = Arc::new((Arc::clone(this), runtime.writer().clone()));
        runtime.work(&queue, 1, context, async |context, ours: ObjectKey| {
            let (twins, writer) = &*context;
            for installs in twins.0.iter().filter(|installs| installs.ours() == ours) {
                installs.warn(writer).await?;
            }
            Ok(Action::AwaitChange)
        });
    }

    /// Fails while an older install runs. Every reconcile that writes begins with it.
    pub(crate) fn ensure_oldest(&self) -> anyhow::Result<()> {
        for installs in &self.0 {
            if let Some(twin) = installs.twin()?.filter(|twin| twin.is_older) {
                bail!("{}", twin.problem(installs.class));
            }
        }
        Ok(())
    }

    /// What to tell an administrator, if there is a twin.
    pub(crate) fn problem(&self) -> Result<Option<String>, CacheError> {
        self.0.iter().find_map(|installs| installs.problem().transpose()).transpose()
    }
}

impl Installs {
    fn ours(&self) -> ObjectKey {
        ObjectKey::new(&self.namespace, self.class.first_lease())
    }

    fn problem(&self) -> Result<Option<String>, CacheError> {
        Ok(self.twin()?.map(|twin| twin.problem(self.class)))
    }

    async fn warn(&self, writer: &Writer) -> anyhow::Result<()> {
        if let Some((problem, lease)) = self.problem()?.zip(self.leases.get(&self.ours())?) {
            writer.warn(&self.leases, &lease.target, &Warning::new("SecondInstall", problem)).await;
        }
        Ok(())
    }

    fn twin(&self) -> Result<Option<Twin>, CacheError> {
        let keys = self.leases.keys().into_iter();
        // Anyone with a namespace can create such a Lease, so a malformed one is ignored.
        let mut leases = Vec::from_iter(keys.filter_map(|key| self.leases.get(&key).ok()?));
        leases.retain(|lease| lease.target.key.namespace != self.namespace);
        let ours = self.leases.get(&self.ours())?;
        Ok(oldest_twin(ours.as_deref(), &leases, Timestamp::now()))
    }
}

/// An install without a Lease, such as a `diff`, counts as the newest.
fn oldest_twin(
    ours: Option<&Cached<Install>>,
    others: &[Arc<Cached<Install>>],
    now: Timestamp,
) -> Option<Twin> {
    let rank = |lease: &Cached<Install>| (lease.created, lease.target.key.namespace.clone());
    let is_running = |lease: &&Arc<Cached<Install>>| {
        lease.renewed.is_some_and(|renewed| now.duration_since(renewed).abs() < SILENCE)
    };
    let oldest = others.iter().filter(is_running).min_by_key(|lease| rank(lease))?;
    Some(Twin {
        namespace: oldest.target.key.namespace.clone(),
        is_older: ours.is_none_or(|ours| rank(oldest) < rank(ours)),
    })
}

impl Twin {
    fn problem(&self, class: Class) -> String {
        let (namespace, upstream, lease) = (&self.namespace, class.upstream(), class.first_lease());
        if !self.is_older {
            return format!("a second install runs in the namespace {namespace}; uninstall it");
        }
        format!(
            "an older install, or {upstream}, runs in the namespace {namespace}, so this one writes \
             no routes; uninstall one of them. If that one has gone, wait {} minutes or run: \
             kubectl -n {namespace} delete lease {lease}",
            SILENCE.as_mins()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_older_install_that_still_runs_comes_first() {
        let at = |minute: i64| Timestamp::from_second(minute * 60).unwrap();
        let lease = |namespace: &str, created, renewed| {
            let target = Meta { namespace: namespace.to_owned(), ..Meta::default() }.target();
            let value = Install { created: Some(at(created)), renewed: Some(at(renewed)) };
            Arc::new(Cached { target, value })
        };
        let ours = lease("m", 50, 100);
        for (ours, other, is_older) in [
            (Some(&*ours), lease("z", 1, 99), Some(true)),
            (Some(&*ours), lease("a", 60, 99), Some(false)),
            (Some(&*ours), lease("a", 50, 99), Some(true)),
            (Some(&*ours), lease("z", 50, 99), Some(false)),
            (Some(&*ours), lease("a", 1, 80), None),
            (Some(&*ours), lease("a", 1, 9999), None),
            (None, lease("z", 60, 99), Some(true)),
        ] {
            assert_eq!(oldest_twin(ours, &[other], at(100)).map(|twin| twin.is_older), is_older);
        }
    }
}
