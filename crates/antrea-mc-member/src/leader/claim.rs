//! Which of two clusters with one ID is the member, and whether the leader remembers it.
//!
//! Heartbeats are numbered. Each is recorded in this cluster first, and then in the *announce*, our
//! MemberClusterAnnounce on the leader. So a restarted member finds the announce as it recorded it,
//! a clone or a restored member finds a higher number, and a restored leader has a lower one.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// The annotation of an announce that has its [`Claim`]. `v1` is the version of its format.
pub(crate) const CLAIM: &str = "v1.antrea-mc-member/claim";

/// How long another cluster's heartbeats must have stopped before we take its place.
pub(crate) const SILENCE: Duration = Duration::from_secs(30);

/// Who has sent a heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Claim {
    /// The uid of `kube-system` in the cluster that first joined. Its backups carry it along.
    pub origin: String,
    pub process: String,
    pub count: u64,
    /// The heartbeat's time. Antrea's controller updates only the announce's own time, so after its
    /// heartbeat the two differ.
    pub at: String,
}

/// What the leader has of this member.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Announce {
    pub uid: String,
    pub is_deleting: bool,
    pub touched: String,
    pub claim: Option<Claim>,
    /// The last heartbeat that a second cluster with this ID has seen.
    pub twin_saw: Option<String>,
}

/// The last heartbeat that the leader is known to have stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Receipt {
    /// The announce's uid. It is empty before the first heartbeat.
    pub announce: String,
    pub count: u64,
}

/// What this cluster remembers of its heartbeats.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Record {
    /// The ID under which they were sent.
    pub member: String,
    pub origin: String,
    /// `process` and `count` describe the last heartbeat that was attempted.
    pub process: String,
    pub count: u64,
    pub receipt: Receipt,
    /// Whether another cluster has been seen alive under this ID.
    pub is_twin: bool,
    /// Whether the leader has lost imports, and some objects made from them still lack the held
    /// label.
    pub must_hold: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    Us,
    /// The sender is a live clone, or this cluster before a restore. Only [`SILENCE`] can tell.
    Unknown,
    /// Another cluster. It may only be in an outage, so an administrator must say that it is gone.
    Another,
}

/// Another cluster's heartbeats, timed by our own clock.
pub(crate) struct Observation {
    touched: Option<String>,
    since: Instant,
    heartbeats: u32,
}

impl Announce {
    /// The claim of the last heartbeat's sender, or `None` if that was Antrea's controller.
    pub(crate) fn current_claim(&self) -> Option<&Claim> {
        self.claim.as_ref().filter(|claim| claim.at == self.touched)
    }

    pub(crate) fn count(&self) -> u64 {
        self.claim.as_ref().map_or(0, |claim| claim.count)
    }
}

impl Receipt {
    /// Whether `announce` shows that the leader still has the heartbeat of this receipt.
    pub(crate) fn is_honoured_by(&self, announce: &Announce) -> bool {
        announce.uid == self.announce && announce.count() >= self.count
    }
}

impl Record {
    /// `was_connected` says that some controller in this cluster has been in this ClusterSet.
    pub(crate) fn owner_of(&self, announce: Option<&Announce>, was_connected: bool) -> Owner {
        let Some(announce) = announce else {
            // The leader may have lost the other's announce while that cluster is away.
            return if self.is_twin { Owner::Another } else { Owner::Us };
        };
        match announce.current_claim() {
            Some(claim) if claim.process == self.process && claim.count <= self.count => Owner::Us,
            _ if self.is_twin => Owner::Another,
            Some(claim) if claim.origin == self.origin && claim.count < self.count => Owner::Us,
            Some(claim) if claim.origin == self.origin => Owner::Unknown,
            // The leader's backup is from before we took that cluster's place.
            Some(claim)
                if announce.uid == self.receipt.announce && claim.count < self.receipt.count =>
            {
                Owner::Us
            }
            Some(_) => Owner::Another,
            None if was_connected => Owner::Us,
            None => Owner::Unknown,
        }
    }

    /// Whether the leader may lack imports that nobody has withdrawn.
    pub(crate) fn is_forgotten(&self, announce: Option<&Announce>, was_connected: bool) -> bool {
        match announce {
            None => true,
            // The controller that we replace has left no receipt.
            Some(_) if self.receipt.announce.is_empty() => !was_connected,
            Some(announce) => !self.receipt.is_honoured_by(announce),
        }
    }

    /// Records the next heartbeat of `process`. A failed heartbeat's number is reused, so retries
    /// do not raise the count.
    pub(crate) fn advance(&mut self, announce: Option<&Announce>, process: &str) {
        let last = if self.process == process { self.receipt.count } else { self.count };
        let next = last.max(announce.map_or(0, Announce::count)).saturating_add(1);
        self.count = self.count.max(next);
        self.process = process.to_owned();
        self.is_twin = false;
    }
}

impl Observation {
    /// Updates `last` with a new read of the announce.
    pub(crate) fn next(last: Option<Self>, announce: Option<&Announce>, now: Instant) -> Self {
        let touched = announce.map(|announce| announce.touched.clone());
        match last {
            None => Self { touched, since: now, heartbeats: 0 },
            Some(last) if last.touched == touched => last,
            Some(_) if touched.is_none() => Self { touched, since: now, heartbeats: 0 },
            Some(last) => Self { touched, since: now, heartbeats: last.heartbeats + 1 },
        }
    }

    /// It takes two heartbeats, since one may be our predecessor's last, which was still in flight.
    pub(crate) fn shows_life(&self) -> bool {
        self.heartbeats >= 2
    }

    pub(crate) fn is_silent(&self, now: Instant) -> bool {
        now.duration_since(self.since) >= SILENCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn announce(origin: &str, process: &str, count: u64) -> Announce {
        let (origin, process) = (origin.to_owned(), process.to_owned());
        let claim = Claim { origin, process, count, at: count.to_string() };
        Announce {
            uid: "uid".into(),
            touched: claim.at.clone(),
            claim: Some(claim),
            ..Announce::default()
        }
    }

    fn record() -> Record {
        let receipt = Receipt { announce: "uid".into(), count: 9 };
        Record {
            origin: "here".into(),
            process: "a".into(),
            count: 10,
            receipt,
            ..Record::default()
        }
    }

    #[test]
    fn only_a_cluster_that_knows_the_last_heartbeat_goes_on_at_once() {
        let (fresh, twin) = (
            Record { origin: "new".into(), ..Record::default() },
            Record { is_twin: true, ..record() },
        );
        let upstreams = Announce { touched: "later".into(), ..announce("elsewhere", "z", 99) };
        for (case, record, announce, was_connected, expected) in [
            ("a first join", &fresh, None, false, Owner::Us),
            ("a restart", &record(), Some(announce("here", "a", 10)), true, Owner::Us),
            (
                "a crash before a heartbeat",
                &record(),
                Some(announce("here", "z", 9)),
                true,
                Owner::Us,
            ),
            ("a restored leader", &record(), Some(announce("gone", "z", 2)), true, Owner::Us),
            ("a takeover", &fresh, Some(upstreams.clone()), true, Owner::Us),
            ("a copy of upstream's values", &fresh, Some(upstreams.clone()), false, Owner::Unknown),
            (
                "a clone or a backup",
                &record(),
                Some(announce("here", "a", 11)),
                true,
                Owner::Unknown,
            ),
            (
                "a clone that lost the race",
                &record(),
                Some(announce("here", "b", 10)),
                true,
                Owner::Unknown,
            ),
            (
                "a copy of our values",
                &fresh,
                Some(announce("here", "a", 10)),
                false,
                Owner::Another,
            ),
            (
                "a member that was replaced",
                &record(),
                Some(announce("new", "b", 10)),
                true,
                Owner::Another,
            ),
            (
                "a twin and a restored leader",
                &twin,
                Some(announce("here", "z", 2)),
                true,
                Owner::Another,
            ),
            ("a twin and a rollback", &twin, Some(upstreams), true, Owner::Another),
            ("a twin and an empty leader", &twin, None, true, Owner::Another),
        ] {
            assert_eq!(record.owner_of(announce.as_ref(), was_connected), expected, "{case}");
        }
    }

    #[test]
    fn a_leader_that_lacks_a_heartbeat_which_it_took_has_lost_its_memory() {
        let is_forgotten = |announce| record().is_forgotten(Some(&announce), true);
        assert_eq!(
            [8, 9, 50].map(|count| is_forgotten(announce("here", "a", count))),
            [true, false, false]
        );
        assert!(is_forgotten(Announce { uid: "new".into(), ..announce("here", "a", 9) }));
        assert!(record().is_forgotten(None, true));
        assert!(!Record::default().is_forgotten(Some(&Announce::default()), true));
    }

    #[test]
    fn a_failed_heartbeat_keeps_its_number() {
        let (mut record, live) = (record(), announce("here", "a", 9));
        let counts = ["a", "a", "b", "b"].map(|process| {
            record.advance(Some(&live), process);
            record.count
        });
        assert_eq!(counts, [10, 10, 11, 11]);
    }

    #[test]
    fn two_heartbeats_are_life_and_each_ends_a_silence() {
        let (start, mut last) = (Instant::now(), None);
        let seen = [(0, 1), (29, 1), (30, 1), (31, 2), (41, 3)].map(|(second, count)| {
            let now = start + Duration::from_secs(second);
            let next = Observation::next(last.take(), Some(&announce("", "", count)), now);
            let next = last.insert(next);
            (next.is_silent(now), next.shows_life())
        });
        assert_eq!(
            seen,
            [(false, false), (false, false), (true, false), (false, false), (false, true)]
        );
    }
}
