//! Tracks the members of the ClusterSet by their heartbeats, and cleans up after one that leaves.

pub(crate) mod refusals;
mod silence;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use antrea_mc_api::condition::{ClusterStatus, Condition};
use anyhow::ensure;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_core::liveness::Liveness;
use mc_runtime::cache::Cached;
use mc_runtime::queue::{self, Action, Queue};
use mc_runtime::writer::{Change, Writer};
use mc_runtime::{Holds, KeyGauge, Runtime, mcs};
use parking_lot::Mutex;

use crate::flags::Timeouts;
use crate::heartbeats::Heartbeats;
use crate::watched::{Announce, Caches, Group, Index};

const WORKERS: usize = 4;

struct Members {
    caches: Arc<Caches>,
    writer: Writer,
    timeouts: Timeouts,
    holds: Holds,
    heartbeats: Arc<Heartbeats>,
    /// The liveness of each member when its imports were last enqueued.
    liveness: Mutex<HashMap<ObjectKey, Option<Liveness>>>,
    imports: Queue<Group>,
    silent: KeyGauge,
    /// The members whose announces were recently deleted, and when.
    gone: Mutex<HashMap<ObjectKey, (String, Instant)>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Announce(ObjectKey),
    ClusterSetStatus,
}

impl queue::Key for Key {}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Announce(key) => key.fmt(formatter),
            Self::ClusterSetStatus => formatter.write_str("status"),
        }
    }
}

pub(crate) fn set_up(
    runtime: &mut Runtime,
    caches: &Arc<Caches>,
    heartbeats: Arc<Heartbeats>,
    imports: Queue<Group>,
    timeouts: Timeouts,
) {
    let queue = runtime.queue("members");
    let enqueue = queue.enqueuer();
    caches.announces.on_change(move |key| {
        [Key::Announce(key.clone()), Key::ClusterSetStatus].iter().for_each(&enqueue);
    });
    let handle = queue.clone();
    caches.sets.on_change(move |_| handle.enqueue(Key::ClusterSetStatus));
    let members = Members {
        caches: Arc::clone(caches),
        writer: runtime.writer().clone(),
        timeouts,
        holds: Holds::new("MemberClusterAnnounce"),
        heartbeats,
        liveness: Mutex::default(),
        imports,
        silent: mcs::silent_peers(),
        gone: Mutex::default(),
    };
    runtime.work(&queue, WORKERS, Arc::new(members), async |members, key| match key {
        Key::Announce(key) => members.reconcile_member(&key).await,
        Key::ClusterSetStatus => members.report().await,
    });
}

impl Members {
    async fn reconcile_member(&self, key: &ObjectKey) -> anyhow::Result<Action> {
        let announces = &self.caches.announces;
        let Some(announce) = announces.get(key)?.filter(|announce| !announce.cluster.is_empty())
        else {
            self.heartbeats.forget(key);
            self.liveness.lock().remove(key);
            self.silent.set(key, false);
            self.holds.set(key, false);
            return self.delete_late_exports(key).await;
        };
        self.gone.lock().remove(key);
        self.holds.set(key, announce.is_held);
        if announce.is_deleting {
            self.gone.lock().insert(key.clone(), (announce.cluster.clone(), Instant::now()));
            self.delete_exports(&announce.cluster).await?;
        }
        let ours = format!("memberclusterannounce.finalizer.antrea.io/{}", announce.cluster);
        if let Some(change) =
            Change::finalizer(&announce.target, &announce.finalizers, &ours, !announce.is_deleting)
        {
            self.writer.apply(announces, change).await?;
            return Ok(Action::AwaitChange);
        }
        if announce.is_deleting {
            return Ok(Action::AwaitChange);
        }
        for warning in self.caches.warnings(&announce) {
            self.writer.warn(announces, &announce.target, &warning).await;
        }
        self.count_silence(&announce).await
    }

    /// Deletes a departed member's exports once more, after a delay. An export that was in flight
    /// as the member left would otherwise stay for ever.
    async fn delete_late_exports(&self, key: &ObjectKey) -> anyhow::Result<Action> {
        let Some((member, since)) = self.gone.lock().get(key).cloned() else {
            return Ok(Action::AwaitChange);
        };
        if let Some(left) = self.timeouts.member_timeout.checked_sub(since.elapsed()) {
            return Ok(Action::Requeue(left));
        }
        self.delete_exports(&member).await?;
        self.gone.lock().remove(key);
        Ok(Action::AwaitChange)
    }

    async fn delete_exports(&self, member: &str) -> anyhow::Result<()> {
        self.delete_all(&self.caches.exports.list(&Index::Member(member.to_owned()))?).await
    }

    async fn report(&self) -> anyhow::Result<Action> {
        self.follow_liveness()?;
        let sets = &self.caches.sets;
        let Some(set) = sets.current()? else { return Ok(Action::AwaitChange) };
        let set = sets.identified(&self.writer, set).await?;
        ensure!(
            set.spec.cluster == set.spec.leader_id(),
            "in the leader's ClusterSet, spec.clusterID must be that of spec.leaders[0]"
        );

        let announces = self.caches.announces.all()?;
        let time_left = |announce: &Arc<Cached<Announce>>| {
            (
                announce.cluster.clone(),
                self.timeouts.member_timeout.saturating_sub(self.heartbeats.of(announce).silence()),
            )
        };
        let members = std::collections::BTreeMap::from_iter(
            announces.iter().filter(|announce| !announce.is_deleting).map(time_left),
        );
        let status = |(member, left): (&String, &Duration)| {
            let ready = match left.is_zero() {
                false => Condition::new("Ready", true, "Connected", "Member Connected"),
                true => Condition::new("Ready", false, "Disconnected", "its heartbeat has stopped"),
            };
            ClusterStatus::new(member, [ready], &set.status.cluster_statuses, Timestamp::now())
        };
        let silent = Vec::from_iter(
            members.iter().filter(|(_, left)| left.is_zero()).map(|(member, _)| member.as_str()),
        );
        let all_ready = match silent.is_empty() {
            true => Condition::new("MembersReady", true, "", ""),
            false => Condition::new(
                "MembersReady",
                false,
                "Disconnected",
                &format!("not ready: {}", silent.join(", ")),
            ),
        };
        // `helm upgrade --wait` waits for Ready, and is how a dead member is revoked.
        let overall = vec![Condition::new("Ready", true, "", ""), all_ready];
        sets.report(&self.writer, &set, members.iter().map(status).collect(), overall).await?;
        let to_drop = |it: &Arc<Cached<Announce>>| {
            self.timeouts.drop_after().saturating_sub(self.heartbeats.of(it).silence())
        };
        let deadlines = members.into_values().chain(announces.iter().map(to_drop));
        Ok(deadlines
            .filter(|left| !left.is_zero())
            .min()
            .map_or(Action::AwaitChange, Action::Requeue))
    }

    /// Updates the gauge, and enqueues the imports of each member that has fallen silent or is back.
    fn follow_liveness(&self) -> anyhow::Result<()> {
        for announce in self.caches.announces.all()? {
            let (key, heartbeat) = (&announce.target.key, self.heartbeats.of(&announce));
            self.silent.set(key, heartbeat.silence() >= self.timeouts.drop_after());
            if self.liveness.lock().get(key) == Some(&heartbeat.liveness) {
                continue;
            }
            let exports = self.caches.exports.list(&Index::Member(announce.cluster.clone()))?;
            self.liveness.lock().insert(key.clone(), heartbeat.liveness);
            for export in exports.iter().filter(|export| export.subsets().is_some()) {
                if let Index::Group(group) = export.group() {
                    self.imports.enqueue(group);
                }
            }
        }
        Ok(())
    }
}
