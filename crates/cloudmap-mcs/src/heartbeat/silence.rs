//! Decides which clusters have gone silent. Time is an argument, and nothing here waits.
//!
//! A peer's silence counts only while our own heartbeats are written and read back. So an outage of
//! Cloud Map, whole or partial, never looks like another cluster's death.

use std::collections::BTreeMap;
use std::time::Duration;

use mc_core::liveness::Liveness;
use mc_core::model::{ClusterId, Identity};
use tokio::time::Instant;

use crate::format::Heartbeat;

/// Several beats are sent within one timeout, so that a few can be lost.
pub(super) const BEATS_PER_TIMEOUT: u32 = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Livenesses {
    /// The clusters whose heartbeat is doubtful or stopped. A cluster without one is never listed.
    unwell: BTreeMap<ClusterId, Liveness>,
    /// No read has succeeded yet, so any cluster may be one that was dropped before a restart.
    unheard: bool,
}

impl Livenesses {
    /// `None` if `cluster` counts as alive.
    pub(crate) fn of(&self, cluster: &ClusterId) -> Option<Liveness> {
        self.unwell.get(cluster).copied().or(self.unheard.then_some(Liveness::Doubtful))
    }

    pub(super) fn stopped(&self) -> Vec<&ClusterId> {
        self.unwell
            .iter()
            .filter(|(_, liveness)| **liveness == Liveness::Stopped)
            .map(|(id, _)| id)
            .collect()
    }
}

#[derive(Default)]
pub(super) struct Listener {
    /// The timestamp of our own beat in the last read, and the time of that read.
    own: Option<(i64, Instant)>,
    peers: BTreeMap<ClusterId, Peer>,
    has_heard: bool,
}

struct Peer {
    beat: i64,
    silence: Duration,
    liveness: Option<Liveness>,
}

impl Listener {
    /// Records a read of all heartbeats, with its time on the monotonic clock and the wall clock.
    pub(super) fn hear(
        &mut self,
        us: &Identity,
        timeout: Duration,
        beats: Vec<Heartbeat>,
        (now, now_millis): (Instant, i64),
    ) {
        let own = beats.iter().find(|beat| beat.owner == *us).map(|beat| (beat.at, now));
        let witnessed = match (std::mem::replace(&mut self.own, own), own) {
            // One slow round must not count for several.
            (Some((old, then)), Some((new, _))) if old != new => {
                (now - then).min(timeout / BEATS_PER_TIMEOUT)
            }
            _ => Duration::ZERO,
        };

        self.has_heard = true;
        let mut known = std::mem::take(&mut self.peers);
        for beat in beats {
            if beat.owner.clusterset != us.clusterset || beat.owner == *us {
                continue;
            }
            // The peer's pace follows its own timeout, which may be longer than ours.
            let timeout = timeout.max(beat.timeout);
            let fresh = |liveness| Peer { beat: beat.at, silence: Duration::ZERO, liveness };
            let peer = match known.remove(&beat.owner.cluster) {
                Some(peer) if peer.beat == beat.at => {
                    let silence = peer.silence + witnessed;
                    let stopped = (silence >= timeout).then_some(Liveness::Stopped);
                    Peer { silence, liveness: stopped.or(peer.liveness), ..peer }
                }
                Some(_) => fresh(None),
                None => {
                    let age = u64::try_from(now_millis.saturating_sub(beat.at)).unwrap_or(0);
                    fresh((Duration::from_millis(age) > timeout).then_some(Liveness::Doubtful))
                }
            };
            self.peers.insert(beat.owner.cluster, peer);
        }
    }

    /// Takes every cluster to be alive, since this one may not read their heartbeats.
    pub(super) fn give_up(&mut self) {
        *self = Self { has_heard: true, ..Self::default() };
    }

    /// Resets every peer's silence, after a failure that the peers may have had too.
    pub(super) fn interrupt(&mut self) {
        self.own = None;
        self.peers.values_mut().for_each(|peer| peer.silence = Duration::ZERO);
    }

    pub(super) fn livenesses(&self) -> Livenesses {
        let unwell = self.peers.iter().filter_map(|(id, peer)| Some((id.clone(), peer.liveness?)));
        Livenesses { unwell: unwell.collect(), unheard: !self.has_heard }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::identity;

    /// Plays `rounds`, ten seconds apart with a timeout of forty. In `b` both beats move, in `o`
    /// only our own, and in `f` neither; `x` fails, `s` is an `o` that took an hour, and in `w`
    /// the peer's beat is withdrawn. `expected` has its pulse after each: `.` for none.
    #[track_caller]
    fn check(first_age: i64, peers_timeout: u64, rounds: &str, expected: &str) {
        let (mut listener, start) = (Listener::default(), Instant::now());
        let (mut seconds, mut own, mut peers) = (0_u32, 0, -first_age * 1000);
        let beat = |cluster, at, timeout| Heartbeat {
            owner: identity(cluster),
            at,
            timeout: Duration::from_secs(timeout),
        };
        let play = |round| {
            seconds += if round == 's' { 3600 } else { 10 };
            let millis = i64::from(seconds) * 1000;
            own = if round == 'f' { own } else { millis };
            peers = if round == 'b' { millis } else { peers };
            let mut beats = vec![beat("east", own, 40), beat("west", peers, peers_timeout)];
            beats.truncate(if round == 'w' { 1 } else { 2 });
            let clocks = (start + Duration::from_secs(seconds.into()), millis);
            match round {
                'x' => listener.interrupt(),
                _ => listener.hear(&identity("east"), Duration::from_secs(40), beats, clocks),
            }
            match listener.livenesses().of(&identity("west").cluster) {
                None => '.',
                Some(Liveness::Doubtful) => '?',
                Some(Liveness::Stopped) => '!',
            }
        };
        assert_eq!(String::from_iter(rounds.chars().map(play)), expected);
    }

    #[test]
    fn a_cluster_stops_after_the_longer_timeout_and_comes_back_with_a_beat() {
        check(0, 40, "boooboooob", "........!.");
        check(0, 10, "boooo", "....!");
        check(0, 60, "boooooo", "......!");
    }

    #[test]
    fn no_trouble_with_cloud_map_counts_as_silence() {
        check(0, 40, "bffffffffb", "..........");
        check(0, 40, "boooxooooo", ".........!");
        check(0, 40, "bsb", "...");
    }

    #[test]
    fn an_outage_brings_no_dead_cluster_back() {
        check(0, 40, "booooxo", "....!!!");
        check(3600, 40, "xxo", "???");
        check(0, 40, "xo", "?.");
    }

    #[test]
    fn a_beat_that_is_old_at_first_sight_is_only_doubted() {
        check(3600, 40, "ooooo", "????!");
        check(3600, 40, "ob", "?.");
    }

    #[test]
    fn a_cluster_that_withdraws_its_heartbeat_is_left_alone() {
        check(0, 40, "boooowwwww", "....!.....");
    }
}
