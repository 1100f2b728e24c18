//! Ways to apply the changes of a plan, all built on [`Writer::apply`].

use anyhow::Result;

use super::{Change, Writer};
use crate::cache::{Cache, Cached, Projection};

#[expect(clippy::missing_errors_doc, reason = "their errors are those of `apply`")]
impl Writer {
    /// Applies `change`, if there is one, and replaces `object` with the result, so that the next
    /// change targets the new version.
    pub async fn update<P: Projection>(
        &self,
        cache: &Cache<P>,
        object: &mut Cached<P>,
        change: Option<Change>,
    ) -> Result<()> {
        if let Some(change) = change
            && let Some(changed) = self.apply(cache, change).await?
        {
            *object = changed;
        }
        Ok(())
    }

    /// Applies `changes` in order, and stops at the first that fails.
    pub async fn apply_in_order<P: Projection>(
        &self,
        cache: &Cache<P>,
        changes: Vec<Change>,
    ) -> Result<()> {
        for change in changes {
            self.apply(cache, change).await?;
        }
        Ok(())
    }

    /// Applies all of `changes`, even after one has failed. Returns the first failure.
    pub async fn apply_each<P: Projection>(
        &self,
        cache: &Cache<P>,
        changes: Vec<Change>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for change in changes {
            outcome = outcome.and(self.apply(cache, change).await.map(drop));
        }
        outcome
    }
}
