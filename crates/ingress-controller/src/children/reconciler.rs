//! Writes the children of one kind.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::ensure;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, CacheError, Cached, ObjectVersion, Projection, Watch};
use mc_runtime::queue::Pending;
use mc_runtime::writer::{Change, WriteError, Writer};
use parking_lot::Mutex;

use super::plan::{self, Live};
use super::{CachedRoute, Child, ChildIndex};

pub(crate) struct ChildReconciler<P: Projection> {
    pub cache: Cache<P>,
    writer: Writer,
    /// Names that something of another's had when we last looked. The cache may not have those.
    taken: Mutex<HashSet<ObjectKey>>,
}

impl<P: Projection> ChildReconciler<P> {
    pub(crate) fn new(runtime: &mut Runtime, watch: Watch) -> Self {
        Self {
            cache: runtime.cache(watch),
            writer: runtime.writer().clone(),
            taken: Mutex::default(),
        }
    }

    /// Writes `child`, which the cache lacks or has otherwise. A cache keeps too little to make
    /// a patch from, so one that `exists` is read first.
    pub(crate) async fn write(&self, child: Child, exists: bool) -> anyhow::Result<()> {
        let was_taken = self.taken.lock().remove(&child.key);
        // A dry run would never hear that the name is taken.
        if !exists && !was_taken && !self.writer.is_dry_run() {
            match self.writer.apply(&self.cache, Change::Create(child.manifest())).await {
                Err(error) if matches!(error.downcast_ref(), Some(WriteError::Stale(_))) => {}
                created => return created.map(drop),
            }
        }
        let key = child.key.clone();
        let live = self.cache.fetch_as::<Live>(&key).await?;
        let change = plan::change(child, live.as_ref()).inspect_err(|_| {
            self.taken.lock().insert(key);
        })?;
        if let Some(change) = change {
            self.writer.apply(&self.cache, change).await?;
        }
        Ok(())
    }

    /// Whether one of `wanted` is not under the index key `owner`.
    pub(crate) fn lacks(&self, owner: &P::Index, wanted: &[Child]) -> Result<bool, CacheError> {
        let cached = self.cache.list(owner)?;
        Ok(wanted.iter().any(|child| cached.iter().all(|cached| cached.target.key != child.key)))
    }

    /// Deletes those of `cached` that are not `wanted`. One that cannot be deleted spares no other.
    pub(crate) async fn prune(
        &self,
        cached: &[Arc<Cached<P>>],
        wanted: &[ObjectKey],
    ) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        for cached in cached.iter().filter(|cached| !wanted.contains(&cached.target.key)) {
            let deleted =
                self.writer.apply(&self.cache, Change::Delete(cached.target.clone())).await;
            outcome = outcome.and(deleted.map(drop));
        }
        outcome
    }
}

impl ChildReconciler<CachedRoute> {
    /// Makes `wanted` the only children under the index key `owner`.
    pub(crate) async fn keep_only(
        &self,
        owner: &ChildIndex,
        wanted: Vec<Child>,
    ) -> anyhow::Result<()> {
        let (cached, mut pauses) = (self.cache.list(owner)?, Pauses::default());
        let keys = Vec::from_iter(wanted.iter().map(|child| child.key.clone()));
        for child in wanted {
            let cached = cached.iter().find(|cached| cached.target.key == child.key);
            if cached.is_none_or(|cached| !cached.is(&child)) {
                pauses.pass_over(self.write(child, cached.is_some()).await)?;
            }
        }
        pauses.into_result()?;
        self.prune(&cached, &keys).await
    }
}

/// The first write of a reconcile that the writer has paused. It must not hold up the run's others.
#[derive(Default)]
pub(crate) struct Pauses(Option<anyhow::Error>);

impl Pauses {
    /// `outcome`, unless it is a pause.
    pub(crate) fn pass_over(&mut self, outcome: anyhow::Result<()>) -> anyhow::Result<()> {
        match outcome {
            Err(error) if matches!(error.downcast_ref(), Some(WriteError::Damped(_))) => {
                self.0.get_or_insert(error);
                Ok(())
            }
            other => other,
        }
    }

    pub(crate) fn into_result(self) -> anyhow::Result<()> {
        self.0.map_or(Ok(()), Err)
    }
}

/// Fails unless `owner` is still as it was read. A child that has gone may be the garbage
/// collector's work, which can know of a deletion before our watch does.
pub(crate) async fn confirm<P: Projection>(
    owners: &Cache<P>,
    owner: &ObjectVersion,
) -> anyhow::Result<()> {
    let is_current = owners.fetch(&owner.key).await?.is_some_and(|live| live.target == *owner);
    ensure!(is_current, Pending("a watch is behind the API server".to_owned()));
    Ok(())
}
