//! Counts how long a member has sent no heartbeat, and removes the member when that is too long.
//!
//! The age of a heartbeat proves nothing: the announce may come from a backup, and our webhook may
//! have been down or have refused the later ones. So silence counts only while we watch it. It is
//! added up in the announce, through the same webhook that a heartbeat has to pass.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use antrea_mc_api::exchange::ExchangeResource;
use antrea_mc_api::subsets::Subsets;
use mc_core::Warning;
use mc_runtime::Holds;
use mc_runtime::cache::Cached;
use mc_runtime::queue::Action;
use mc_runtime::writer::Change;
use serde_json::json;
use tracing::warn;

use super::Members;
use crate::watched::{Announce, Export, HELD, Index, REFUSED, SILENCE, Silence};

impl Members {
    /// Counts the silence of a member, and removes it once that is long enough.
    pub(super) async fn count_silence(
        &self,
        announce: &Cached<Announce>,
    ) -> anyhow::Result<Action> {
        let (heartbeat, step) = (self.heartbeats.of(announce), self.timeouts.step());
        let silence = announce.silence();
        if silence.is_zero() && (announce.counted.is_some() || announce.is_held) {
            self.annotate(announce, json!({SILENCE: null, HELD: null})).await?;
            return Ok(Action::AwaitChange);
        }
        if announce.refused.is_some() && announce.refusal().is_none() {
            self.annotate(announce, json!({REFUSED: null})).await?;
            return Ok(Action::AwaitChange);
        }
        if silence.is_zero() || silence < self.timeouts.remove_member_after {
            if let Some(left) = step.checked_sub(heartbeat.counted.elapsed()) {
                return Ok(Action::Requeue(left));
            }
            // If this write fails, heartbeats may be failing too, so the step restarts uncounted.
            self.heartbeats.restart_count(&announce.target.key);
            let seconds = silence.saturating_add(step).as_secs();
            let counted = Silence { after: announce.touched, seconds };
            self.annotate(announce, json!({SILENCE: json!(counted).to_string()})).await?;
            return Ok(Action::Requeue(step));
        }
        // Our webhook blocked heartbeats while we were down, so give the member time to send one.
        match self.timeouts.member_timeout.checked_sub(heartbeat.seen.elapsed()) {
            Some(grace) => Ok(Action::Requeue(grace)),
            None => self.remove(announce).await,
        }
    }

    /// Removes a silent member, unless it is the only one with endpoints for some Service: it may
    /// still be serving. In that case only its Services that live members also export are deleted.
    async fn remove(&self, announce: &Cached<Announce>) -> anyhow::Result<Action> {
        let Self { caches, writer, .. } = self;
        let mut heard = BTreeSet::new();
        for other in caches.announces.all()? {
            if !other.is_deleting
                && self.heartbeats.of(&other).silence() < self.timeouts.member_timeout
            {
                heard.insert(other.cluster.clone());
            }
        }
        let (mut spare, mut is_needed) = (Vec::new(), false);
        for export in caches.exports.list(&Index::Member(announce.cluster.clone()))? {
            if !has_endpoints(&export) {
                continue;
            }
            let group = caches.exports.list(&export.group())?;
            if group.iter().any(|other| stands_in_for(other, &export, &heard)) {
                spare.extend(group.into_iter().filter(|it| {
                    it.cluster == announce.cluster && has_same_subject_name(it, &export)
                }));
            } else {
                is_needed = true;
            }
        }
        if !is_needed {
            warn!(
                member = announce.cluster,
                "removing a member that has long been silent, and its exports"
            );
            writer.apply(&caches.announces, Change::Delete(announce.target.clone())).await?;
            return Ok(Action::AwaitChange);
        }
        writer
            .raise_event(
                &caches.announces,
                &announce.target,
                &Warning::new(Holds::REASON, announce.hold_note(&caches.namespace)),
            )
            .await;
        if !announce.is_held {
            self.annotate(announce, json!({HELD: "true"})).await?;
        }
        self.delete_all(&spare).await?;
        // Check again later, since another member may start to export the remaining Services.
        Ok(Action::Requeue(self.timeouts.member_timeout.max(Duration::from_secs(1))))
    }

    async fn annotate(
        &self,
        announce: &Cached<Announce>,
        annotations: serde_json::Value,
    ) -> anyhow::Result<()> {
        let patch = json!({"metadata": {"annotations": annotations}});
        let change = Change::Patch(announce.target.clone(), patch);
        self.writer.apply(&self.caches.announces, change).await.map(drop)
    }

    /// Deletes `exports`. A delete that fails does not stop the others.
    pub(super) async fn delete_all(&self, exports: &[Arc<Cached<Export>>]) -> anyhow::Result<()> {
        let deletes = exports.iter().filter(|it| !it.is_deleting).map(|it| Change::delete(it));
        self.writer.apply_each(&self.caches.exports, deletes.collect()).await
    }
}

fn has_endpoints(export: &ExchangeResource) -> bool {
    !export.is_deleting && export.subsets().is_some_and(Subsets::has_ready)
}

fn has_same_subject_name(one: &ExchangeResource, other: &ExchangeResource) -> bool {
    let both = one.subject.as_ref().zip(other.subject.as_ref());
    both.is_some_and(|(one, other)| (&one.namespace, &one.name) == (&other.namespace, &other.name))
}

/// Whether `other` gives the Service of `export` endpoints from another member in `heard`.
fn stands_in_for(
    other: &ExchangeResource,
    export: &ExchangeResource,
    heard: &BTreeSet<String>,
) -> bool {
    other.cluster != export.cluster
        && heard.contains(&other.cluster)
        && has_endpoints(other)
        && has_same_subject_name(other, export)
}
