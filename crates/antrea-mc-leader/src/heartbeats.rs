//! When each member was last heard from, by this process's clock.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_core::liveness::Liveness;
use mc_runtime::cache::Cached;
use parking_lot::Mutex;

use crate::flags::Timeouts;
use crate::watched::Announce;

pub(crate) struct Heartbeats {
    timeouts: Timeouts,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    members: HashMap<ObjectKey, LastHeartbeat>,
    /// The first and the last of the heartbeats, of any members, that have come without a gap.
    /// Only in that time is it known that a heartbeat could get through.
    steady: Option<(Instant, Instant)>,
}

/// A member's last heartbeat.
#[derive(Clone, Copy)]
pub(crate) struct LastHeartbeat {
    stamp: Option<Timestamp>,
    pub seen: Instant,
    /// The heartbeat's age when it was `seen`. It is zero unless the heartbeat predates this
    /// process, in which case it comes from the member's timestamp.
    age_then: Duration,
    refusal: Option<Timestamp>,
    /// Silence since this instant has not been added to the announce yet.
    pub counted: Instant,
    /// `None` for a member that is known to be alive.
    pub liveness: Option<Liveness>,
}

impl Heartbeats {
    pub(crate) fn new(timeouts: Timeouts) -> Self {
        Self { timeouts, state: Mutex::default() }
    }

    /// Takes note of `announce`, and returns its last heartbeat.
    pub(crate) fn of(&self, announce: &Cached<Announce>) -> LastHeartbeat {
        let heard = (announce.touched, announce.refusal());
        self.observe(&announce.target.key, heard, Instant::now())
    }

    fn observe(
        &self,
        key: &ObjectKey,
        (stamp, refusal): (Option<Timestamp>, Option<Timestamp>),
        now: Instant,
    ) -> LastHeartbeat {
        let State { members, steady } = &mut *self.state.lock();
        let age = stamp.and_then(|stamp| Timestamp::now().duration_since(stamp).try_into().ok());
        let (age_then, liveness) = (age.unwrap_or_default(), Some(Liveness::Doubtful));
        let new = LastHeartbeat { stamp, seen: now, age_then, refusal, counted: now, liveness };
        let heartbeat = members.entry(key.clone()).or_insert(new);
        if heartbeat.stamp != stamp {
            *heartbeat = LastHeartbeat { age_then: Duration::ZERO, liveness: None, ..new };
            let unbroken = steady.filter(|(_, last)| now - *last <= self.timeouts.member_timeout);
            *steady = Some((unbroken.map_or(now, |(first, _)| first), now));
        } else if heartbeat.refusal != refusal {
            (heartbeat.refusal, heartbeat.counted) = (refusal, now);
        }
        let witnessed = steady.map(|(first, last)| last - first.max(heartbeat.seen));
        if refusal.is_some() {
            heartbeat.liveness = None;
        } else if witnessed.is_some_and(|silence| silence >= self.timeouts.drop_after()) {
            heartbeat.liveness = Some(Liveness::Stopped);
        }
        *heartbeat
    }

    /// Notes that the silence up to now has been added to the announce `key`, or never will be.
    pub(crate) fn restart_count(&self, key: &ObjectKey) {
        if let Some(heartbeat) = self.state.lock().members.get_mut(key) {
            heartbeat.counted = Instant::now();
        }
    }

    pub(crate) fn forget(&self, key: &ObjectKey) {
        self.state.lock().members.remove(key);
    }
}

impl LastHeartbeat {
    pub(crate) fn silence(&self) -> Duration {
        self.age_then + self.seen.elapsed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The liveness of west, which was last heard at second 0, after east's heartbeats at `seconds`.
    fn after(seconds: &[u64], refusal: Option<Timestamp>) -> Option<Liveness> {
        let member_timeout = Duration::from_secs(30);
        let all = Heartbeats::new(Timeouts { member_timeout, remove_member_after: Duration::MAX });
        let start = Instant::now();
        let observe = |member, stamp: u64, refusal, second| {
            let stamp = Timestamp::from_second(stamp.try_into().unwrap()).ok();
            let now = start + Duration::from_secs(second);
            all.observe(&ObjectKey::new("hub", member), (stamp, refusal), now).liveness
        };
        assert_eq!(observe("west", 0, None, 0), Some(Liveness::Doubtful));
        observe("east", 0, None, 0);
        let mut liveness = observe("west", 1, None, 0);
        for &second in seconds {
            observe("east", second, None, second);
            liveness = observe("west", 1, refusal, second);
        }
        liveness
    }

    #[test]
    fn silence_counts_only_while_other_heartbeats_get_through() {
        assert_eq!(after(&[20, 40, 59], None), None);
        assert_eq!(after(&[20, 40, 60], None), Some(Liveness::Stopped));
        assert_eq!(after(&[20, 40, 60, 900], None), Some(Liveness::Stopped));
        assert_eq!(after(&[20, 40, 900, 920, 940], None), None);
        assert_eq!(after(&[20, 40, 60], Some(Timestamp::UNIX_EPOCH)), None);
    }
}
