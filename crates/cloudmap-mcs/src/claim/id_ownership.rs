//! Whether this process may write to Cloud Map under its cluster's id.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use k8s_openapi::api::core::v1::Namespace;
use mc_core::ObjectKey;
use mc_core::model::Identity;
use mc_runtime::cache::{Cache, Presence, Watch};
use mc_runtime::queue::Pending;
use mc_runtime::{Kind, Runtime};
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{Annotations, Directory, Twin};
use crate::cloudmap::Error;

/// A holder that has not seen the claims for this long may have been replaced.
pub(crate) const LIFETIME: Duration = Duration::from_secs(12);

const SYSTEM: &str = "kube-system";

pub(crate) struct IdOwnership {
    pub(crate) annotations: Cache<Annotations>,
    pub(crate) system: Cache<Presence>,
    state: Mutex<State>,
    subscribers: RwLock<Vec<Box<dyn Fn() + Send + Sync>>>,
}

#[derive(Default)]
struct State {
    /// The latest decision, and the time of the read that it is based on.
    decision: Option<(OwnershipDecision, Instant)>,
    /// Why the claims could not be read or written, until a round succeeds again.
    failure: Option<Error>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct OwnershipDecision {
    pub identity: Identity,
    pub system_uid: String,
    pub role: Role,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Role {
    Waiting,
    /// This cluster holds its id. The set has the ids that other clusters hold.
    Holder(Arc<BTreeSet<Identity>>),
    Newcomer(Twin),
}

/// Why nothing may be written.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NotHolder {
    /// Subscribers are notified once it is decided.
    #[error("it is not known yet whether another cluster has this one's id")]
    Undecided,
    #[error("{}", .0.problem())]
    Twin(Box<Twin>),
    #[error(transparent)]
    Failed(Error),
}

impl IdOwnership {
    pub(crate) fn watch(runtime: &mut Runtime) -> Self {
        let system = Watch::all("kube-system", Kind::built_in::<Namespace>()).named(SYSTEM);
        Self {
            annotations: Annotations::watch(runtime),
            system: runtime.cache(system),
            state: Mutex::default(),
            subscribers: RwLock::default(),
        }
    }

    pub(crate) fn on_change(&self, enqueue: impl Fn() + Send + Sync + 'static) {
        self.subscribers.write().push(Box::new(enqueue));
    }

    /// If this process may write as `identity`, returns the ids that other clusters hold.
    pub(crate) fn check(&self, identity: &Identity) -> Result<Arc<BTreeSet<Identity>>, NotHolder> {
        let state = self.state.lock();
        match state.decision.as_ref().filter(|(decision, _)| decision.identity == *identity) {
            Some((OwnershipDecision { role: Role::Newcomer(twin), .. }, _)) => {
                Err(NotHolder::Twin(Box::new(twin.clone())))
            }
            Some((OwnershipDecision { role: Role::Holder(others), .. }, at))
                if at.elapsed() < LIFETIME =>
            {
                Ok(Arc::clone(others))
            }
            _ => Err(state.failure.clone().map_or(NotHolder::Undecided, NotHolder::Failed)),
        }
    }

    /// Whether what Cloud Map has under `identity` is known to be another cluster's.
    pub(crate) fn is_newcomer(&self, identity: &Identity) -> bool {
        matches!(self.check(identity), Err(NotHolder::Twin(_)))
            || self.stored_holder(identity).is_some()
    }

    /// Fails unless the API server still belongs to the cluster that holds the id. A wiped cluster
    /// has no exports, and the caches may show that before they show its new uid.
    pub(crate) async fn confirm_cluster(&self) -> anyhow::Result<()> {
        let live = self.system.fetch(&system_key()).await?.map(|system| system.target.uid);
        let decided =
            self.state.lock().decision.as_ref().map(|(decided, _)| decided.system_uid.clone());
        ensure!(live == decided, Pending("the namespace kube-system has another uid now".into()));
        Ok(())
    }

    /// For a command that runs while the operator is stopped: the cluster that holds the id, unless
    /// that is this one.
    pub(crate) async fn other_holder(
        &self,
        directory: &Directory,
        identity: &Identity,
    ) -> anyhow::Result<Option<Twin>> {
        let annotations = self.annotations.get(&Annotations::key())?;
        let stored = annotations.and_then(|annotations| annotations.stored.cluster_uid.clone());
        let uid = stored.unwrap_or(self.system_uid()?);
        let claims = directory.read(Duration::ZERO).await?;
        let mut holders =
            claims.iter().filter(|one| one.owner == *identity && one.rank().is_some());
        let foreign = holders.find(|holder| holder.cluster_uid != uid);
        let foreign = foreign.map(|holder| Twin::new(identity, true, &holder.cluster_uid));
        Ok(self.stored_holder(identity).or(foreign))
    }

    pub(crate) fn system_uid(&self) -> anyhow::Result<String> {
        let system = self.system.get(&system_key())?;
        let system = system.ok_or_else(|| Pending("there is no namespace kube-system".into()))?;
        Ok(system.target.uid.clone())
    }

    pub(crate) fn set(&self, decision: &OwnershipDecision, read_at: Instant) {
        let is_news = {
            let mut state = self.state.lock();
            let old = state.decision.replace((decision.clone(), read_at));
            old.is_none_or(|(old, at)| old != *decision || at.elapsed() >= LIFETIME)
        };
        if is_news {
            self.enqueue();
        }
    }

    pub(crate) fn succeed(&self) {
        self.state.lock().failure = None;
    }

    pub(crate) fn fail(&self, error: &Error) {
        let old = self.state.lock().failure.replace(error.clone());
        if old.is_none_or(|old| old.to_string() != error.to_string()) {
            self.enqueue();
        }
    }

    fn stored_holder(&self, identity: &Identity) -> Option<Twin> {
        let annotations = self.annotations.get(&Annotations::key()).ok()??;
        annotations.twin(identity).filter(|twin| twin.is_holder).cloned()
    }

    fn enqueue(&self) {
        self.subscribers.read().iter().for_each(|enqueue| enqueue());
    }
}

fn system_key() -> ObjectKey {
    ObjectKey::cluster_scoped(SYSTEM)
}
