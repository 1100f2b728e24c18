//! The faults that can be injected, and the plan that schedules them in a run.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::disasters::Disaster;
use super::script::Scenario;

/// The lease of seeded runs, in seconds.
pub(super) const LEASE: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// The process that makes the write with this number is killed before it gets the reply.
    KillAfterWrite(u32),
    /// No process runs while the step is made.
    Down,
    /// Two calls in five get this fault.
    Calls(CallFault),
    /// One call is never answered.
    Hang,
    /// Half the watches stall, and then end as the `Stall` says.
    Watches(Stall),
    /// Only the watches of this resource stall, and then catch up.
    Lags(&'static str),
    /// Every call is refused for its credentials.
    ExpiredToken,
    /// The API server of this cluster is killed and started again.
    Restart(usize),
    /// The leader of this role cannot reach its lease.
    CutOff(usize),
    /// The leader of this role is paused with SIGSTOP for longer than its lease.
    Paused(usize),
    /// The standbys' watches stall. Once the step has taken effect, the leaders get SIGTERM, and
    /// the first release of a lease gets a conflict.
    Handover,
    /// Just before a delete arrives, its object is replaced by somebody else's of the same name.
    ReplaceBeforeDelete,
    /// Cloud Map accepts writes, and then their operations fail.
    FailedOperations,
    /// Another controller labels and annotates what the operators have made.
    Labeller,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallFault {
    /// The call takes effect, and then the connection breaks or a gateway times out.
    LostReply,
    Conflict,
    Throttled,
    ServerError,
    /// The call arrives up to a second late, even if its sender is dead by then.
    Late,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stall {
    /// The watch catches up.
    Lag,
    /// The watch's connection breaks.
    Drop,
    /// The watch ends, and the attempt to resume it gets an ERROR event with code 410.
    Expired,
    /// Like `Expired`, but with the HTTP status 410, as some aggregated API servers answer.
    Gone,
}

/// A part of a run, after which the state is checked.
#[derive(Debug)]
pub(super) struct Phase {
    pub steps: RangeInclusive<usize>,
    pub faults: Vec<Fault>,
    /// How long the faults last. A kill stays armed until the end of the phase.
    pub duration: Duration,
}

pub(super) struct Plan {
    pub seed: u64,
    /// Whether each role has two replicas that elect a leader, or just one process.
    pub has_election: bool,
    pub phases: Vec<Phase>,
    /// A disaster, and the step after whose phase it is injected.
    pub disaster: Option<(usize, Disaster)>,
}

impl Plan {
    /// A plan with `fault` in every step.
    pub(super) fn throughout(scenario: &Scenario, fault: Fault, duration: Duration) -> Self {
        let phase = |step| Phase { steps: step..=step, faults: vec![fault], duration };
        let has_election = fault == Fault::Handover;
        let phases = (1..scenario.steps.len()).map(phase).collect();
        Self { seed: 0, has_election, phases, disaster: None }
    }

    /// A plan with `disaster` after `step`, and no other fault.
    pub(super) fn with_disaster(scenario: &Scenario, step: usize, disaster: Disaster) -> Self {
        let mut plan = Self::throughout(scenario, Fault::Down, Duration::ZERO);
        plan.phases.iter_mut().for_each(|phase| phase.faults.clear());
        Self { disaster: Some((step, disaster)), ..plan }
    }

    /// A plan with `fault` only while an object is deleted and recreated.
    pub(super) fn at_successors(scenario: &Scenario, fault: Fault, duration: Duration) -> Self {
        let mut plan = Self::throughout(scenario, fault, Duration::ZERO);
        plan.phases.iter_mut().for_each(|phase| phase.faults.clear());
        plan.phases.dedup_by(|phase, before| {
            let step = *phase.steps.end();
            if scenario.steps[step].is_successor {
                *before = Phase { steps: step - 1..=step, faults: vec![fault], duration };
            }
            scenario.steps[step].is_successor
        });
        plan
    }

    /// A random plan. `writes` has the number of writes that each step takes without faults.
    pub(super) fn of_seed(scenario: &Scenario, writes: &[u32], seed: u64) -> Self {
        let (mut random, mut phases) = (fastrand::Rng::with_seed(seed), Vec::new());
        let (has_election, mut first) = (random.bool(), 1);
        while first < scenario.steps.len() {
            let has_successor = scenario.steps.get(first + 1).is_some_and(|next| next.is_successor);
            let last = first + usize::from(has_successor && random.u8(..4) > 0);
            let mut faults = Vec::from_iter((last > first && random.bool()).then_some(Fault::Down));
            for _ in 0..random.usize(1..=2) {
                let fault = draw(&mut random, scenario, writes[first], has_election);
                // Replacing an object that is about to be recreated would count as a second loss.
                faults.extend(
                    Some(fault)
                        .filter(|&fault| fault != Fault::ReplaceBeforeDelete || last == first),
                );
            }
            let outlasts_lease =
                faults.iter().any(|fault| matches!(fault, Fault::CutOff(_) | Fault::Paused(_)));
            let milliseconds =
                if outlasts_lease { (LEASE + 2) * 1000 } else { random.u64(300..2000) };
            let duration = Duration::from_millis(milliseconds);
            phases.push(Phase { steps: first..=last, faults, duration });
            first = last + 1;
        }
        for phase in phases.iter_mut().filter(|_| random.u8(..4) == 0) {
            phase.faults.push(Fault::Labeller);
        }
        // A restore undoes one step, so a disaster follows only a phase of one step. The last is
        // left out, since nothing remains to lose.
        let singles = phases.iter().filter(|phase| phase.steps.start() == phase.steps.end());
        let mut steps = Vec::from_iter(singles.map(|phase| *phase.steps.end()));
        steps.pop();
        let disaster = random.choice(steps).zip(random.choice(Disaster::all(scenario)));
        Self { seed, has_election, phases, disaster }
    }
}

/// Picks a random fault. Faults that take long to recover from are rare.
fn draw(random: &mut fastrand::Rng, scenario: &Scenario, writes: u32, has_election: bool) -> Fault {
    let role = random.usize(..scenario.roles.len());
    let weighted = [
        (12, Fault::KillAfterWrite(random.u32(1..=writes.max(1)))),
        (4, Fault::Down),
        (12, Fault::Calls(CallFault::LostReply)),
        (4, Fault::Calls(CallFault::Conflict)),
        (4, Fault::Calls(CallFault::Throttled)),
        (6, Fault::Calls(CallFault::ServerError)),
        (8, Fault::Calls(CallFault::Late)),
        (2, Fault::Hang),
        (8, Fault::Watches(Stall::Lag)),
        (4, Fault::Watches(Stall::Drop)),
        (5, Fault::Watches(Stall::Expired)),
        (3, Fault::Watches(Stall::Gone)),
        (4, Fault::ExpiredToken),
        (1, Fault::Restart(random.usize(..scenario.clusters.len()))),
        (if has_election { 4 } else { 0 }, Fault::CutOff(role)),
        (if has_election { 4 } else { 0 }, Fault::Paused(role)),
        (5, Fault::ReplaceBeforeDelete),
        (if scenario.cloud_map.is_some() { 5 } else { 0 }, Fault::FailedOperations),
    ];
    let all = Vec::from_iter(weighted.into_iter().flat_map(|(weight, fault)| vec![fault; weight]));
    all[random.usize(..all.len())]
}
