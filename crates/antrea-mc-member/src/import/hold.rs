//! Tells a withdrawn import from one that the leader has only lost.
//!
//! A leader that still has our last heartbeat has all that came before it, so what it lacks was
//! withdrawn. Once it lacks that heartbeat, all that has no import gets a label, and stays until
//! its import is back or an administrator deletes it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use antrea_mc_api::exchange::Sort;
use mc_core::ObjectKey;
use mc_runtime::Holds;
use mc_runtime::cache::{Cache, CacheError, Cached, Projection, Target};
use mc_runtime::writer::{Change, Writer};
use parking_lot::Mutex;
use serde_json::json;
use tracing::warn;

use super::own::CATCHING_UP;
use super::recovery::Recovery;
use super::{Import, Imported, Topic};
use crate::leader::Leader;
use crate::member::Member;

/// The version is that of this format.
pub(super) const HELD: &str = "v1.antrea-mc-member/held";

/// A leader whose Namespace or CRDs are being deleted loses its imports and our announce in no
/// fixed order, so an absence has to last this long.
const SETTLING: Duration = Duration::from_secs(2);

pub(crate) struct Holding {
    /// The topics that are held, and do not have the label yet.
    unmarked: Mutex<HashSet<ObjectKey>>,
    absent_since: Mutex<HashMap<ObjectKey, Instant>>,
    /// When the leader last turned out to have lost its memory.
    lost_at: Mutex<Option<Instant>>,
    pub(super) recovery: Recovery,
    gauges: [(&'static str, Holds); 4],
}

/// The object that stands for a topic. All else that belongs to the topic goes when it does.
pub(crate) struct Anchor {
    pub kind: &'static str,
    pub target: Target,
    pub is_held: bool,
}

pub(super) enum Verdict {
    /// The leader's imports count, and so does their absence.
    Follow,
    Hold,
    Wait(Duration),
}

impl Holding {
    pub(crate) fn new() -> Self {
        let kinds = ["Service", "ClusterInfoImport", "LabelIdentity", "ClusterNetworkPolicy"];
        Self {
            unmarked: Mutex::default(),
            absent_since: Mutex::default(),
            lost_at: Mutex::default(),
            recovery: Recovery::default(),
            gauges: kinds.map(|kind| (kind, Holds::new(kind))),
        }
    }

    /// Holds all that `leader`, which has lost its memory, has no import for.
    pub(crate) fn begin(&self, imported: &Imported, leader: &Leader) -> Result<(), CacheError> {
        let mut lost = Vec::new();
        for topic in imported.keys().iter().filter_map(Topic::of) {
            let is_made = imported.anchor(&topic).map_or(true, |anchor| anchor.is_some());
            if is_made && is_missing(&topic, &leader.imports.list(&topic.key())?) {
                lost.push(topic.key());
            }
            if is_made && matches!(topic, Topic::Service(_)) {
                self.recovery.begin(topic.key());
                *self.lost_at.lock() = Some(Instant::now());
            }
        }
        if !lost.is_empty() {
            warn!("the leader has lost imports, so what was made from them is held; see `status`");
        }
        self.unmarked.lock().extend(lost);
        Ok(())
    }

    pub(crate) fn has_unmarked(&self) -> bool {
        !self.unmarked.lock().is_empty()
    }

    pub(super) fn forget(&self, key: &ObjectKey) {
        self.unmarked.lock().remove(key);
        self.absent_since.lock().remove(key);
    }

    pub(super) fn count(&self, key: &ObjectKey, anchor: Option<&Anchor>) {
        for (kind, gauge) in &self.gauges {
            gauge.set(key, anchor.is_some_and(|anchor| anchor.is_held && anchor.kind == *kind));
        }
    }

    /// Puts the label on `anchor` or takes it off, and says what becomes of the topic.
    pub(super) async fn judge(
        &self,
        member: &Member,
        leader: &Leader,
        topic: &Topic,
        anchor: &Anchor,
        imports: &[Arc<Cached<Import>>],
    ) -> anyhow::Result<Verdict> {
        let (Member { imported, writer, .. }, key) = (member, topic.key());
        if !is_missing(topic, imports) {
            self.forget(&key);
            if anchor.is_held {
                if matches!(topic, Topic::Service(_)) {
                    self.recovery.begin(key);
                }
                leader.pulse.await_one_after(imports).await;
                imported.set_held(writer, topic, anchor, false).await?;
            }
            return Ok(Verdict::Follow);
        }
        let is_unmarked = self.unmarked.lock().contains(&key);
        if anchor.is_held || is_unmarked || self.recovery.is_incomplete(&key, Instant::now()) {
            imported.set_held(writer, topic, anchor, true).await?;
            self.forget(&key);
            return Ok(Verdict::Hold);
        }
        if writer.is_dry_run() {
            return Ok(Verdict::Follow);
        }
        let since = *self.absent_since.lock().entry(key).or_insert_with(Instant::now);
        let since_loss = self.lost_at.lock().map(|at| at.elapsed());
        Ok(match time_to_wait(topic, since.elapsed(), since_loss) {
            Some(left) => Verdict::Wait(left),
            None if leader.remembers_us().await => Verdict::Follow,
            None => Verdict::Wait(SETTLING),
        })
    }
}

/// How much longer an import must be missing. After a restore, one member may withdraw an export
/// that only the backup has before another has made its own again.
fn time_to_wait(
    topic: &Topic,
    missing_for: Duration,
    since_loss: Option<Duration>,
) -> Option<Duration> {
    let since_loss = since_loss.filter(|_| matches!(topic, Topic::Service(_)));
    SETTLING.checked_sub(missing_for).max(since_loss.and_then(|time| CATCHING_UP.checked_sub(time)))
}

/// A Service needs both of its imports, or it would be left without addresses.
fn is_missing(topic: &Topic, imports: &[Arc<Cached<Import>>]) -> bool {
    let lacks = |sort| imports.iter().all(|import| import.sort() != Some(sort));
    match topic {
        Topic::Service(_) => lacks(Sort::Service) || lacks(Sort::Endpoints),
        _ => imports.is_empty(),
    }
}

impl Anchor {
    /// The command that releases it.
    pub(crate) fn release(&self) -> String {
        let ObjectKey { namespace, name } = &self.target.key;
        let resource = match self.kind {
            "ClusterNetworkPolicy" => "clusternetworkpolicy.crd.antrea.io".to_owned(),
            kind => kind.to_lowercase(),
        };
        let scope = if namespace.is_empty() { String::new() } else { format!(" -n {namespace}") };
        format!("kubectl{scope} delete {resource} {name}")
    }

    async fn set_held<P: Projection>(
        &self,
        writer: &Writer,
        cache: &Cache<P>,
        is_held: bool,
    ) -> anyhow::Result<()> {
        if is_held {
            let note = format!(
                "the leader has lost its import, and nobody was seen to withdraw that; if it is no \
                 longer wanted, run: {}",
                self.release()
            );
            writer.warn(cache, &self.target, Holds::REASON, &note).await;
        }
        if is_held != self.is_held {
            let patch = json!({"metadata": {"labels": {HELD: is_held.then_some("true")}}});
            writer.apply(cache, Change::Patch(self.target.clone(), patch)).await?;
        }
        Ok(())
    }
}

impl Imported {
    pub(crate) fn anchor(&self, topic: &Topic) -> Result<Option<Anchor>, CacheError> {
        let key = topic.key();
        let anchor =
            |kind, target: &Target, is_held| Anchor { kind, target: target.clone(), is_held };
        Ok(match topic {
            Topic::Service(_) => {
                let service = self.services.get(&key)?.filter(|service| service.is_ours);
                service.map(|it| anchor("Service", &it.target, it.is_held))
            }
            Topic::Cluster(_) => self
                .clusters
                .get(&key)?
                .map(|it| anchor("ClusterInfoImport", &it.target, it.is_held)),
            Topic::Label(_) => {
                self.identities.get(&key)?.map(|it| anchor("LabelIdentity", &it.target, it.is_held))
            }
            Topic::Policy(_) => {
                let policy = self.policies.get(&key)?.filter(|policy| policy.is_ours);
                policy.map(|it| anchor("ClusterNetworkPolicy", &it.target, it.is_held))
            }
            Topic::Id(_) => None,
        })
    }

    /// Each topic that has the label.
    pub(crate) fn held(&self) -> Vec<(Topic, Anchor)> {
        let keys = std::collections::BTreeSet::from_iter(self.keys());
        let held = |topic| Some((self.anchor(&topic).ok()??, topic)).filter(|(it, _)| it.is_held);
        keys.iter().filter_map(Topic::of).filter_map(held).map(|(it, topic)| (topic, it)).collect()
    }

    pub(crate) async fn set_held(
        &self,
        writer: &Writer,
        topic: &Topic,
        anchor: &Anchor,
        is_held: bool,
    ) -> anyhow::Result<()> {
        match topic {
            Topic::Service(_) => anchor.set_held(writer, &self.services, is_held).await,
            Topic::Cluster(_) => anchor.set_held(writer, &self.clusters, is_held).await,
            Topic::Label(_) => anchor.set_held(writer, &self.identities, is_held).await,
            Topic::Policy(_) => anchor.set_held(writer, &self.policies, is_held).await,
            Topic::Id(_) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_restore_a_service_waits_for_every_member_to_export_again() {
        let (service, policy) =
            (Topic::Service(ObjectKey::new("app", "web")), Topic::Policy("deny".into()));
        for (topic, missing_for, since_loss, expected) in [
            (&service, 1, None, Some(1)),
            (&service, 3, None, None),
            (&service, 3, Some(10), Some(20)),
            (&service, 3, Some(31), None),
            (&policy, 3, Some(10), None),
        ] {
            let [since_loss, expected] =
                [since_loss, expected].map(|it| it.map(Duration::from_secs));
            assert_eq!(time_to_wait(topic, Duration::from_secs(missing_for), since_loss), expected);
        }
    }
}
