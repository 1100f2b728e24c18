//! Runs a scenario once without faults, and compares the runs with faults against that reference.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::time::Instant;

use super::disasters::Disaster;
use super::facts::{State, differences};
use super::faults::{Fault, LEASE, Phase, Plan};
use super::harness::Harness;
use super::network::InjectedBug;
use super::observer::Losses;
use super::{ScenarioFactory, failover, harness};
use crate::emulator::{self, Effect};
use crate::{Bed, Snapshot};

/// How long writes must pause for a step to count as settled. The last phase of a run, and one
/// chosen at random, wait for `LONG_QUIET`.
const QUIET: Duration = Duration::from_millis(300);
const LONG_QUIET: Duration = Duration::from_secs(2);

/// A scenario, and what it does when nothing goes wrong.
pub struct Runner {
    pub(super) harness: Harness,
    /// The result of each step without faults.
    reference: Vec<StepResult>,
    /// How long a run under sabotage waits for a state that will never come.
    patience: Option<Duration>,
}

struct StepResult {
    state: Arc<State>,
    losses: Losses,
    writes: u32,
}

impl Runner {
    /// Starts the clusters, and makes the run without faults.
    pub async fn new(bed: &Bed, prepare: ScenarioFactory) -> Result<Self> {
        let harness = harness(bed, prepare).await?;
        let mut reference = Vec::new();
        harness.network.replicas.start(None);
        for step in &harness.scenario.steps {
            harness.network.begin(&[]);
            harness.perform(step).await?;
            let (mut since, mut state) = (Instant::now(), harness.observer.state());
            let is_done = async || {
                harness.check_effect(step)?;
                harness.check_rest(&mut since, QUIET).await?;
                state = harness.observer.state();
                // A pause in the writes proves little on a busy machine, so run `diff` too.
                harness.network.replicas.confirm_done().await?;
                harness.tick().await?;
                ensure!(state == harness.observer.state(), "the state keeps changing");
                Ok(())
            };
            harness
                .run_until(is_done)
                .await
                .with_context(|| format!("without faults, {}", step.name))?;
            let writes = harness.network.state.lock().writes;
            reference.push(StepResult { state, losses: harness.observer.take_losses(), writes });
        }
        let left = differences(&reference[0].state, &harness.observer.state());
        ensure!(
            left.is_empty(),
            "without faults, the end is not the start:\n  {}",
            left.join("\n  ")
        );
        let trial = Self { harness, reference, patience: None };
        trial.reset().await.map(|()| trial)
    }

    /// The writes of each step.
    pub(super) fn writes(&self) -> Vec<u32> {
        self.reference.iter().map(|step_result| step_result.writes).collect()
    }

    /// A run with the faults that `seed` draws.
    pub async fn run_seed(&mut self, seed: u64) -> Result<()> {
        self.run(&Plan::of_seed(&self.harness.scenario, &self.writes(), seed)).await
    }

    /// A run that kills the operator after the write with this number, in each step.
    pub async fn run_kill(&mut self, write: u32) -> Result<()> {
        let fault = Fault::KillAfterWrite(write);
        self.run(&Plan::throughout(&self.harness.scenario, fault, Duration::ZERO)).await
    }

    /// A run in which each step ends with a handover to standbys that have not seen it.
    pub async fn run_handovers(&mut self) -> Result<()> {
        let duration = Duration::from_millis(1500);
        self.run(&Plan::throughout(&self.harness.scenario, Fault::Handover, duration)).await
    }

    /// The names of the disasters that can strike the scenario.
    pub fn disasters(&self) -> Vec<String> {
        Disaster::all(&self.harness.scenario)
            .into_iter()
            .map(|disaster| disaster.name(&self.harness.scenario))
            .collect()
    }

    /// A run with one of the [disasters](Self::disasters), at the step with the most to lose.
    pub async fn run_disaster(&mut self, name: &str) -> Result<()> {
        let scenario = &self.harness.scenario;
        let found =
            Disaster::all(scenario).into_iter().find(|disaster| disaster.name(scenario) == name);
        let disaster =
            found.with_context(|| format!("the disasters are {}", self.disasters().join(", ")))?;
        self.run(&Plan::with_disaster(scenario, scenario.peak_step()?, disaster)).await
    }

    /// A run in which another controller labels all that the operators make.
    pub async fn run_labelled(&mut self) -> Result<()> {
        self.run(&Plan::throughout(&self.harness.scenario, Fault::Labeller, QUIET)).await
    }

    /// A run in which the watches of `resource` miss that something is deleted and made anew.
    pub async fn run_lagging(&mut self, resource: &'static str) -> Result<()> {
        let (fault, duration) = (Fault::Lags(resource), Duration::from_secs(3));
        self.run(&Plan::at_successors(&self.harness.scenario, fault, duration)).await
    }

    /// A run with a simulated operator bug, and the faults that should expose it.
    pub async fn run_with_bug(&mut self, sabotage: InjectedBug) -> Result<()> {
        let (fault, duration) = match sabotage {
            InjectedBug::BlindDeletes => (Fault::ReplaceBeforeDelete, Duration::from_secs(60)),
            InjectedBug::Unlisted(_) | InjectedBug::Orphans | InjectedBug::HotLoop => {
                (Fault::Down, Duration::ZERO)
            }
        };
        self.harness.network.state.lock().sabotage = Some(sabotage);
        let never_settles = matches!(sabotage, InjectedBug::Orphans | InjectedBug::HotLoop);
        self.patience = never_settles.then_some(Duration::from_secs(20));
        let mut plan = Plan::throughout(&self.harness.scenario, fault, duration);
        // The first phase has no faults, so that there is something to lose afterwards.
        plan.phases[0].faults.clear();
        plan.phases[0].duration = Duration::ZERO;
        self.run(&plan).await
    }

    /// How often each sort of fault has struck so far.
    pub fn injected(&self) -> BTreeMap<String, u64> {
        self.harness.network.state.lock().injected.clone()
    }

    async fn run(&mut self, plan: &Plan) -> Result<()> {
        let lease = plan.has_election.then_some(LEASE);
        self.harness.network.state.lock().random.seed(plan.seed);
        self.harness.network.replicas.start(lease);
        let start = Phase { steps: 0..=0, faults: Vec::new(), duration: Duration::ZERO };
        self.harness.network.begin(&[]);
        self.check(&start, QUIET).await.context("at the start")?;
        let mut backup = self.back_up(plan, 0).await?;

        let patient = usize::try_from(self.harness.network.roll(plan.phases.len().try_into()?))?;
        for (number, phase) in plan.phases.iter().enumerate() {
            let is_long = number == patient || number == plan.phases.len() - 1;
            let names =
                self.harness.scenario.steps[phase.steps.clone()].iter().map(|step| &*step.name);
            let what = format!("{}, with {:?}", Vec::from_iter(names).join(", and "), phase.faults);
            self.run_phase(phase, lease).await.context(what.clone())?;
            self.check(phase, if is_long { LONG_QUIET } else { QUIET })
                .await
                .context(what.clone())?;

            let last = *phase.steps.end();
            backup = backup.or(self.back_up(plan, last).await?);
            if let Some((_, disaster)) = plan.disaster.filter(|(step, _)| *step == last) {
                let what = format!("{what}, and then {}", disaster.name(&self.harness.scenario));
                self.inject_disaster(disaster, last, backup.as_ref()).await.context(what)?;
            }
        }
        self.reset().await
    }

    /// The snapshot that the plan's disaster needs, if it is due after this step.
    async fn back_up(&self, plan: &Plan, done: usize) -> Result<Option<Snapshot>> {
        let scenario = &self.harness.scenario;
        match plan.disaster.and_then(|(step, disaster)| disaster.backup(scenario, step)) {
            Some((cluster, due)) if due == done => {
                scenario.clusters[cluster].snapshot().await.map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Has `disaster` strike after `step`, and waits for the state that the step had left.
    async fn inject_disaster(
        &mut self,
        disaster: Disaster,
        step: usize,
        backup: Option<&Snapshot>,
    ) -> Result<()> {
        self.harness.network.begin(&[]);
        disaster.strike(&mut self.harness, step, backup).await?;
        self.harness.network.state.lock().note(disaster);
        let (before, after) = (&self.reference[step - 1], &self.reference[step]);
        let mut lasting = State::clone(&before.state);
        lasting.retain(|subject, _| !after.losses.contains_key(subject));
        let is_excused =
            |subject: &str, _| disaster.excuses(&self.harness.scenario, subject, &lasting);
        self.await_state(&after.state, LONG_QUIET, is_excused).await
    }

    /// Performs the steps of `phase` under its faults, and then ends the faults.
    async fn run_phase(&mut self, phase: &Phase, lease: Option<u64>) -> Result<()> {
        let (network, mut paused) = (Arc::clone(&self.harness.network), Vec::new());
        let note = |fault| network.state.lock().note(fault);
        if phase.faults.contains(&Fault::Down) {
            network.replicas.stop().await?;
            network.replicas.start(lease);
            note(Fault::Down);
        }
        for &fault in &phase.faults {
            if let Fault::Paused(role) = fault
                && let Some(leader) = network.replicas.process(network.replicas.leader(role))
                && leader.signal(Signal::STOP).is_ok()
            {
                paused.push(leader);
                note(fault);
            }
        }
        let resigning = if phase.faults.contains(&Fault::Handover) {
            network.replicas.roles()
        } else {
            Vec::new()
        };
        for &role in &resigning {
            failover::await_standby(&self.harness, role).await?;
        }
        self.fail_operations(phase.faults.contains(&Fault::FailedOperations));
        network.begin(&phase.faults);
        for step in &self.harness.scenario.steps[phase.steps.clone()] {
            self.harness.perform(step).await?;
        }
        for &fault in &phase.faults {
            if let Fault::Restart(cluster) = fault {
                self.harness.restart_api_server(cluster).await?;
                note(fault);
            }
        }
        let step = &self.harness.scenario.steps[*phase.steps.end()];
        if !resigning.is_empty() {
            self.harness.run_until(async || self.harness.check_effect(step)).await?;
        }
        for role in resigning {
            failover::hand_over(&self.harness, role, Signal::TERM).await?;
            note(Fault::Handover);
        }
        // `ReplaceBeforeDelete` blocks nothing, so it need last only until the step has taken effect.
        let began = Instant::now();
        while began.elapsed() < phase.duration
            && (phase.faults != [Fault::ReplaceBeforeDelete]
                || self.harness.check_effect(step).is_err())
        {
            self.harness.tick().await?;
        }
        network.heal();
        self.fail_operations(false);
        paused.iter().for_each(|leader| drop(leader.signal(Signal::CONT)));
        Ok(())
    }

    fn fail_operations(&self, fails: bool) {
        let Some(cloud_map) = &self.harness.scenario.cloud_map else { return };
        let writes = ["CreateHttpNamespace", "RegisterInstance", "DeregisterInstance"];
        let fault = |write| emulator::Fault::on(write, Effect::FailOperation).times(3);
        cloud_map.set_faults(if fails { writes.map(fault).to_vec() } else { Vec::new() });
        if fails {
            self.harness.network.state.lock().note(Fault::FailedOperations);
        }
    }

    /// Waits until the state is that of the run without faults, and nothing is written.
    async fn check(&self, phase: &Phase, quiet: Duration) -> Result<()> {
        let step_results = &self.reference[phase.steps.clone()];
        let is_excused = |subject: &str, count| count <= allowed_losses(step_results, subject);
        self.await_state(&self.reference[*phase.steps.end()].state, quiet, is_excused).await
    }

    /// Waits until the state is `expected` and writes have stopped. Fails at once if one of its
    /// subjects has vanished more often than `is_excused` allows.
    async fn await_state(
        &self,
        expected: &Arc<State>,
        quiet: Duration,
        is_excused: impl Fn(&str, u32) -> bool,
    ) -> Result<()> {
        let harness = &self.harness;
        let (mut since, mut losses, mut wrong) = (Instant::now(), Losses::new(), None);
        let is_settled = async || {
            for (subject, count) in harness.observer.take_losses() {
                *losses.entry(subject).or_default() += count;
            }
            let is_wrong = |(subject, count): &(&String, &u32)| {
                expected.contains_key(*subject) && !is_excused(subject, **count)
            };
            wrong = losses.iter().find(is_wrong).map(|(subject, _)| subject.clone());
            if wrong.is_some() {
                return Ok(());
            }
            let found = harness.observer.state();
            if found != *expected {
                since = Instant::now();
                anyhow::bail!(
                    "the state differs:\n  {}",
                    differences(expected, &found).join("\n  ")
                );
            }
            harness.check_rest(&mut since, quiet).await
        };
        match self.patience {
            Some(patience) => harness.run_within(patience, is_settled).await?,
            None => harness.run_until(is_settled).await?,
        }
        wrong.map_or(Ok(()), |subject| anyhow::bail!("{subject} was deleted while it was wanted"))
    }

    /// Stops the operators and clears Cloud Map for the next run.
    async fn reset(&self) -> Result<()> {
        self.harness.network.replicas.stop().await?;
        self.harness.scenario.cloud_map.iter().for_each(emulator::Emulator::clear);
        Ok(())
    }
}

/// How often `subject` may vanish: as often as without faults. A subject that is absent after one
/// of the steps may vanish once, since two watches need not agree on the order of events: it can
/// appear early and be deleted with the old object.
fn allowed_losses(step_results: &[StepResult], subject: &str) -> u32 {
    let usual: u32 =
        step_results.iter().filter_map(|step_result| step_result.losses.get(subject)).sum();
    usual
        .max(step_results.iter().any(|step_result| !step_result.state.contains_key(subject)).into())
}
