//! Who is in the ClusterSet: each member's heartbeat, and what goes when a member does.

pub(crate) mod refusals;
mod silence;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use antrea_mc_api::condition::{ClusterStatus, Condition};
use anyhow::ensure;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::Cached;
use mc_runtime::queue::Next;
use mc_runtime::writer::{Change, Writer};
use mc_runtime::{Holds, Runtime};
use parking_lot::Mutex;
use serde_json::json;
use tracing::warn;

use crate::flags::Patience;
use crate::watched::{Announce, Caches, of_member};

const WORKERS: usize = 4;

struct Members {
    caches: Arc<Caches>,
    writer: Writer,
    patience: Patience,
    holds: Holds,
    pulses: Mutex<HashMap<ObjectKey, Pulse>>,
    /// The members whose announces have just gone, and when.
    gone: Mutex<HashMap<ObjectKey, (String, Instant)>>,
}

/// A member's last heartbeat, by our own clock.
#[derive(Clone, Copy)]
struct Pulse {
    stamp: Option<Timestamp>,
    seen: Instant,
    /// Of a heartbeat from before this process, only the member's stamp tells the age.
    age_then: Duration,
    refusal: Option<Timestamp>,
    /// From when on its silence has yet to be counted.
    counted: Instant,
}

/// Each announce has a key. One more, with no name, stands for the ClusterSet's status.
pub(crate) fn set_up(runtime: &mut Runtime, caches: &Arc<Caches>, patience: Patience) {
    let queue = runtime.queue("members");
    let waking = queue.clone();
    let wake_status = move |_: &ObjectKey| waking.wake(ObjectKey::cluster_scoped(""));
    caches.announces.on_change(queue.waker());
    caches.announces.on_change(wake_status.clone());
    caches.sets.on_change(wake_status);
    let members = Members {
        caches: Arc::clone(caches),
        writer: runtime.writer().clone(),
        patience,
        holds: Holds::new("MemberClusterAnnounce"),
        pulses: Mutex::default(),
        gone: Mutex::default(),
    };
    runtime.work(&queue, WORKERS, Arc::new(members), async |members, key: ObjectKey| {
        if key.name.is_empty() { members.report().await } else { members.tend(&key).await }
    });
}

impl Members {
    async fn tend(&self, key: &ObjectKey) -> anyhow::Result<Next> {
        let announces = &self.caches.announces;
        let Some(announce) = announces.get(key)?.filter(|announce| !announce.cluster.is_empty())
        else {
            self.pulses.lock().remove(key);
            self.holds.set(key, false);
            return self.catch_stragglers(key).await;
        };
        self.gone.lock().remove(key);
        self.holds.set(key, announce.is_held);
        if announce.is_deleting {
            self.gone.lock().insert(key.clone(), (announce.cluster.clone(), Instant::now()));
            self.delete_exports(&announce.cluster).await?;
        }
        let ours = format!("memberclusterannounce.finalizer.antrea.io/{}", announce.cluster);
        if announce.finalizers.contains(&ours) == announce.is_deleting {
            let others = announce.finalizers.iter().filter(|finalizer| **finalizer != ours);
            let finalizers = Vec::from_iter(others.chain((!announce.is_deleting).then_some(&ours)));
            self.writer
                .apply(
                    announces,
                    Change::Patch(
                        announce.target.clone(),
                        json!({"metadata": {"finalizers": finalizers}}),
                    ),
                )
                .await?;
            return Ok(Next::WhenWoken);
        }
        if announce.is_deleting {
            return Ok(Next::WhenWoken);
        }
        for (reason, note) in self.caches.warnings(&announce) {
            if self.writer.warn(announces, &announce.target, reason, &note).await {
                warn!("{note}");
            }
        }
        self.watch_over(&announce).await
    }

    /// An export that was on its way as its member left would otherwise stay for ever.
    async fn catch_stragglers(&self, key: &ObjectKey) -> anyhow::Result<Next> {
        let Some((member, since)) = self.gone.lock().get(key).cloned() else {
            return Ok(Next::WhenWoken);
        };
        if let Some(left) = self.patience.member_timeout.checked_sub(since.elapsed()) {
            return Ok(Next::After(left));
        }
        self.delete_exports(&member).await?;
        self.gone.lock().remove(key);
        Ok(Next::WhenWoken)
    }

    async fn delete_exports(&self, member: &str) -> anyhow::Result<()> {
        self.delete_all(&self.caches.exports.list(&of_member(member))?).await
    }

    async fn report(&self) -> anyhow::Result<Next> {
        let sets = &self.caches.sets;
        let Some(set) = sets.current()? else { return Ok(Next::WhenWoken) };
        let set = sets.identified(&self.writer, set).await?;
        ensure!(
            set.spec.cluster == set.spec.leader_id(),
            "in the leader's ClusterSet, spec.clusterID must be that of spec.leaders[0]"
        );

        let announces = self.caches.announces.all()?;
        let time_left = |announce: &Arc<Cached<Announce>>| {
            (
                announce.cluster.clone(),
                self.patience.member_timeout.saturating_sub(self.pulse(announce).silence()),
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
        let ready = match silent.is_empty() {
            true => Condition::new("Ready", true, "", ""),
            false => Condition::new(
                "Ready",
                false,
                "NoReadyCluster",
                &format!("not ready: {}", silent.join(", ")),
            ),
        };
        sets.report(&self.writer, &set, members.iter().map(status).collect(), ready).await?;
        Ok(members
            .into_values()
            .filter(|left| !left.is_zero())
            .min()
            .map_or(Next::WhenWoken, Next::After))
    }

    fn pulse(&self, announce: &Cached<Announce>) -> Pulse {
        let (mut pulses, stamp) = (self.pulses.lock(), announce.touched);
        let age = stamp
            .and_then(|stamp| Timestamp::now().duration_since(stamp).try_into().ok())
            .unwrap_or_default();
        let (now, refusal) = (Instant::now(), announce.refusal());
        let new = Pulse { stamp, seen: now, age_then: age, refusal, counted: now };
        let pulse = pulses.entry(announce.target.key.clone()).or_insert(new);
        if pulse.stamp != stamp {
            *pulse = Pulse { age_then: Duration::ZERO, ..new };
        } else if pulse.refusal != refusal {
            (pulse.refusal, pulse.counted) = (refusal, now);
        }
        *pulse
    }
}

impl Pulse {
    fn silence(&self) -> Duration {
        self.age_then + self.seen.elapsed()
    }
}
