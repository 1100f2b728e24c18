//! Writes the children of one kind.

use std::collections::HashSet;

use anyhow::ensure;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, ObjectVersion, Projection, Watch};
use mc_runtime::queue::Pending;
use mc_runtime::writer::{Change, WriteError, Writer};
use parking_lot::Mutex;

use super::plan::{self, Live, RoutesPlan, Write};

pub(crate) struct ChildReconciler<P: Projection> {
    pub cache: Cache<P>,
    writer: Writer,
    /// Names that somebody else's object had at the last attempt. The cache may lack those objects.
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

    /// A cache keeps too little to make a patch from, so a child that exists is read first.
    pub(crate) async fn write(&self, Write { child, exists }: Write) -> anyhow::Result<()> {
        let was_taken = self.taken.lock().remove(&child.key);
        // Try a create first, except in a dry run, where it would not reveal that the name is
        // taken.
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

    /// Tries every delete, even after one fails.
    pub(crate) async fn delete(&self, deletes: Vec<Change>) -> anyhow::Result<()> {
        self.writer.apply_each(&self.cache, deletes).await
    }

    /// Nothing is deleted until every write has gone through.
    pub(crate) async fn apply(&self, plan: RoutesPlan) -> anyhow::Result<()> {
        let mut pauses = Pauses::default();
        for write in plan.writes {
            pauses.pass_over(self.write(write).await)?;
        }
        pauses.into_result()?;
        self.delete(plan.deletes).await
    }
}

/// The first write of a reconcile that the writer paused because others keep undoing it. The error
/// is kept for the end, so that the other writes go ahead.
#[derive(Default)]
pub(crate) struct Pauses(Option<anyhow::Error>);

impl Pauses {
    /// Returns `outcome`, except that a paused write is remembered and counts as success.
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

/// Fails unless a live read shows `owner` unchanged. The garbage collector may have deleted a
/// missing child, since it can learn of the owner's deletion before our watch does.
pub(crate) async fn confirm<P: Projection>(
    owners: &Cache<P>,
    owner: &ObjectVersion,
) -> anyhow::Result<()> {
    let is_current = owners.fetch(&owner.key).await?.is_some_and(|live| live.target == *owner);
    ensure!(is_current, Pending("a watch is behind the API server".to_owned()));
    Ok(())
}
