//! What all proxies share: the faults in force, and a tally of what passes.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;

use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::sync::watch;
use tokio::time::Instant;

use super::faults::{CallFault, Fault, Stall};
use super::replicas::{ReplicaId, Replicas};

/// Who calls a proxy. `replica` is `None` on a proxy to another cluster, which both replicas share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Caller {
    pub role: usize,
    pub replica: Option<usize>,
}

/// A bug in the operator, simulated by the proxies to prove that the fault driver catches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedBug {
    /// Deletes have no uid precondition.
    BlindDeletes,
    /// Lists omit objects whose key has this prefix, as if an unsynced cache were trusted.
    Unlisted(&'static str),
    /// Deletes are answered with 404, and never reach the server.
    Orphans,
    /// The next patch is sent again and again.
    HotLoop,
}

pub(crate) struct Network {
    pub(super) replicas: Replicas,
    pub(super) faults: watch::Sender<Vec<Fault>>,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub random: fastrand::Rng,
    pub sabotage: Option<InjectedBug>,
    /// The number of writes since the faults began. Heartbeats do not count.
    pub writes: u32,
    pub written_at: Instant,
    /// Violations of invariants that the proxies have seen.
    pub offences: Vec<String>,
    /// How often each sort of fault has struck.
    pub injected: BTreeMap<String, u64>,
    /// The watches whose next attempt to resume is refused.
    pub expired: HashMap<(Caller, String), Stall>,
    kill_after: Option<u32>,
    hangs: bool,
    cut_off: Vec<ReplicaId>,
    /// The standbys whose watches stall.
    pub behind: Vec<Caller>,
    /// Whether the next release of a lease gets a conflict, as if a renewal had overtaken it.
    pub overtakes_release: bool,
}

/// What a proxy does with one call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallOutcome {
    Pass,
    Hang,
    Unauthorized,
    Inject(CallFault),
}

impl Network {
    pub(super) fn new() -> Self {
        let state = State {
            random: fastrand::Rng::with_seed(0),
            sabotage: None,
            writes: 0,
            written_at: Instant::now(),
            offences: Vec::new(),
            injected: BTreeMap::new(),
            expired: HashMap::new(),
            kill_after: None,
            hangs: false,
            cut_off: Vec::new(),
            behind: Vec::new(),
            overtakes_release: false,
        };
        Self {
            replicas: Replicas::default(),
            faults: watch::Sender::default(),
            state: state.into(),
        }
    }

    pub(super) fn begin(&self, faults: &[Fault]) {
        let mut state = self.state.lock();
        (state.writes, state.kill_after, state.hangs) = (0, None, faults.contains(&Fault::Hang));
        state.overtakes_release = faults.contains(&Fault::Handover);
        for &fault in faults {
            match fault {
                Fault::KillAfterWrite(number) => state.kill_after = Some(number),
                Fault::CutOff(role) => state.cut_off.push(self.replicas.leader(role)),
                Fault::Handover => {
                    state.behind.extend(self.replicas.roles().into_iter().map(|role| {
                        let (role, replica) = self.replicas.standby(role);
                        Caller { role, replica: Some(replica) }
                    }))
                }
                _ => {}
            }
        }
        self.faults.send_replace(faults.to_vec());
    }

    /// Ends the faults, except for a kill that is still pending.
    pub(super) fn heal(&self) {
        let mut state = self.state.lock();
        (state.hangs, state.cut_off, state.behind) = Default::default();
        self.faults.send_replace(Vec::new());
    }

    /// Decides which fault a call gets. `lease_of` is the caller, if the call is about its lease.
    pub(super) fn call_outcome(
        &self,
        lease_of: Option<ReplicaId>,
        applies: impl Fn(CallFault) -> bool,
    ) -> CallOutcome {
        let mut state = self.state.lock();
        for &fault in self.faults.borrow().iter() {
            let call_outcome = match fault {
                Fault::CutOff(_)
                    if lease_of.is_some_and(|replica_id| state.cut_off.contains(&replica_id)) =>
                {
                    CallOutcome::Hang
                }
                Fault::Hang if state.hangs && lease_of.is_none() && state.random.bool() => {
                    state.hangs = false;
                    CallOutcome::Hang
                }
                Fault::ExpiredToken => CallOutcome::Unauthorized,
                Fault::Calls(call_fault) if applies(call_fault) && state.random.u8(..5) < 2 => {
                    CallOutcome::Inject(call_fault)
                }
                _ => continue,
            };
            state.note(fault);
            return call_outcome;
        }
        CallOutcome::Pass
    }

    /// Counts an answered write. Returns true if it is the write after which the sender is killed.
    pub(super) fn count_write(&self, caller: Caller) -> bool {
        let mut state = self.state.lock();
        (state.writes, state.written_at) = (state.writes + 1, Instant::now());
        if state.kill_after != Some(state.writes) {
            return false;
        }
        let replica_id = caller.replica.map(|replica| (caller.role, replica));
        let replica_id = replica_id.unwrap_or_else(|| self.replicas.leader(caller.role));
        // A late write may have outlived its sender.
        if self.replicas.process(replica_id).is_some_and(|process| process.check_running().is_ok())
        {
            state.note(Fault::KillAfterWrite(0));
            let ended = self.replicas.end(replica_id, Signal::KILL);
            state.offences.extend(ended.err().map(|error| error.to_string()));
        }
        true
    }

    pub(super) fn roll(&self, sides: u64) -> u64 {
        self.state.lock().random.u64(..sides)
    }
}

impl State {
    pub(super) fn note(&mut self, fault: impl Debug) {
        let name = format!("{fault:?}").replace(|letter: char| letter.is_ascii_digit(), "");
        *self.injected.entry(name.replace("()", "")).or_default() += 1;
    }
}
