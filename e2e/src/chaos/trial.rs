//! Takes a scenario through its steps once without faults, and holds other runs against that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::time::Instant;

use super::disasters::Disaster;
use super::facts::{State, differences};
use super::faults::{Fault, LEASE, Leg, Plan};
use super::network::Sabotage;
use super::observer::Losses;
use super::rig::Rig;
use super::{Prepare, failover, rig};
use crate::emulator::{self, Effect};
use crate::{Bed, Snapshot};

/// How long nothing may be written after a step, and after one step in each run and the last.
const QUIET: Duration = Duration::from_millis(300);
const LONG_QUIET: Duration = Duration::from_secs(2);

/// A scenario, and what it does when nothing goes wrong.
pub struct Trial {
    pub(super) rig: Rig,
    /// One for each step.
    reference: Vec<Stage>,
    /// How long a run under sabotage waits for a state that will never come.
    patience: Option<Duration>,
}

struct Stage {
    state: Arc<State>,
    losses: Losses,
    writes: u32,
}

impl Trial {
    /// Starts the clusters, and makes the run without faults.
    pub async fn new(bed: &Bed, prepare: Prepare) -> Result<Self> {
        let rig = rig(bed, prepare).await?;
        let mut reference = Vec::new();
        rig.network.crew.start(None);
        for step in &rig.scenario.steps {
            rig.network.begin(&[]);
            rig.perform(step).await?;
            let (mut since, mut state) = (Instant::now(), rig.observer.state());
            let is_done = async || {
                rig.check_effect(step)?;
                rig.check_rest(&mut since, QUIET).await?;
                state = rig.observer.state();
                // A quiet spell proves little on a busy machine.
                rig.network.crew.confirm_done().await?;
                rig.tick().await?;
                ensure!(state == rig.observer.state(), "the state keeps changing");
                Ok(())
            };
            rig.run_until(is_done)
                .await
                .with_context(|| format!("without faults, {}", step.name))?;
            let writes = rig.network.state.lock().writes;
            reference.push(Stage { state, losses: rig.observer.take_losses(), writes });
        }
        let left = differences(&reference[0].state, &rig.observer.state());
        ensure!(
            left.is_empty(),
            "without faults, the end is not the start:\n  {}",
            left.join("\n  ")
        );
        let trial = Self { rig, reference, patience: None };
        trial.clear_away().await.map(|()| trial)
    }

    /// The writes of each step.
    pub(super) fn writes(&self) -> Vec<u32> {
        self.reference.iter().map(|stage| stage.writes).collect()
    }

    /// A run with the faults that `seed` draws.
    pub async fn run_seed(&mut self, seed: u64) -> Result<()> {
        self.run(&Plan::of_seed(&self.rig.scenario, &self.writes(), seed)).await
    }

    /// A run in which the write of this number in each step is its sender's last.
    pub async fn run_kill(&mut self, write: u32) -> Result<()> {
        let fault = Fault::KillAfterWrite(write);
        self.run(&Plan::throughout(&self.rig.scenario, fault, Duration::ZERO)).await
    }

    /// A run in which each step ends with a handover to standbys that have not seen it.
    pub async fn run_handovers(&mut self) -> Result<()> {
        let duration = Duration::from_millis(1500);
        self.run(&Plan::throughout(&self.rig.scenario, Fault::Handover, duration)).await
    }

    /// The names of the disasters that can strike the scenario.
    pub fn disasters(&self) -> Vec<String> {
        Disaster::all(&self.rig.scenario)
            .into_iter()
            .map(|disaster| disaster.name(&self.rig.scenario))
            .collect()
    }

    /// A run in which one of [those](Self::disasters) strikes when there is most to lose.
    pub async fn run_disaster(&mut self, name: &str) -> Result<()> {
        let scenario = &self.rig.scenario;
        let found =
            Disaster::all(scenario).into_iter().find(|disaster| disaster.name(scenario) == name);
        let disaster =
            found.with_context(|| format!("the disasters are {}", self.disasters().join(", ")))?;
        self.run(&Plan::with_disaster(scenario, scenario.fullest()?, disaster)).await
    }

    /// A run in which another controller labels all that the operators make.
    pub async fn run_labelled(&mut self) -> Result<()> {
        self.run(&Plan::throughout(&self.rig.scenario, Fault::Labeller, QUIET)).await
    }

    /// A run in which the watches of `resource` miss that something is deleted and made anew.
    pub async fn run_lagging(&mut self, resource: &'static str) -> Result<()> {
        let (fault, duration) = (Fault::Lags(resource), Duration::from_secs(3));
        self.run(&Plan::at_successors(&self.rig.scenario, fault, duration)).await
    }

    /// A run of an operator that has a fault, with the faults that should bring it out.
    pub async fn run_sabotaged(&mut self, sabotage: Sabotage) -> Result<()> {
        let (fault, duration) = match sabotage {
            Sabotage::BlindDeletes => (Fault::Usurpers, Duration::from_secs(60)),
            Sabotage::Unlisted(_) | Sabotage::Orphans | Sabotage::Restless => {
                (Fault::Down, Duration::ZERO)
            }
        };
        self.rig.network.state.lock().sabotage = Some(sabotage);
        let never_settles = matches!(sabotage, Sabotage::Orphans | Sabotage::Restless);
        self.patience = never_settles.then_some(Duration::from_secs(20));
        let mut plan = Plan::throughout(&self.rig.scenario, fault, duration);
        // First there must be something to lose.
        plan.legs[0].faults.clear();
        plan.legs[0].duration = Duration::ZERO;
        self.run(&plan).await
    }

    /// How often each sort of fault has struck so far.
    pub fn struck(&self) -> BTreeMap<String, u64> {
        self.rig.network.state.lock().struck.clone()
    }

    async fn run(&mut self, plan: &Plan) -> Result<()> {
        let lease = plan.has_election.then_some(LEASE);
        self.rig.network.state.lock().random.seed(plan.seed);
        self.rig.network.crew.start(lease);
        let start = Leg { steps: 0..=0, faults: Vec::new(), duration: Duration::ZERO };
        self.rig.network.begin(&[]);
        self.check(&start, QUIET).await.context("at the start")?;
        let mut backup = self.back_up(plan, 0).await?;

        let patient = usize::try_from(self.rig.network.roll(plan.legs.len().try_into()?))?;
        for (number, leg) in plan.legs.iter().enumerate() {
            let is_long = number == patient || number == plan.legs.len() - 1;
            let names = self.rig.scenario.steps[leg.steps.clone()].iter().map(|step| &*step.name);
            let what = format!("{}, with {:?}", Vec::from_iter(names).join(", and "), leg.faults);
            self.disturb(leg, lease).await.context(what.clone())?;
            self.check(leg, if is_long { LONG_QUIET } else { QUIET })
                .await
                .context(what.clone())?;

            let last = *leg.steps.end();
            backup = backup.or(self.back_up(plan, last).await?);
            if let Some((_, disaster)) = plan.disaster.filter(|(step, _)| *step == last) {
                let what = format!("{what}, and then {}", disaster.name(&self.rig.scenario));
                self.survive(disaster, last, backup.as_ref()).await.context(what)?;
            }
        }
        self.clear_away().await
    }

    /// The snapshot that the plan's disaster needs, if it is due after this step.
    async fn back_up(&self, plan: &Plan, done: usize) -> Result<Option<Snapshot>> {
        let scenario = &self.rig.scenario;
        match plan.disaster.and_then(|(step, disaster)| disaster.backup(scenario, step)) {
            Some((cluster, due)) if due == done => {
                scenario.clusters[cluster].snapshot().await.map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Has `disaster` strike after `step`, and waits for the state that the step had left.
    async fn survive(
        &mut self,
        disaster: Disaster,
        step: usize,
        backup: Option<&Snapshot>,
    ) -> Result<()> {
        self.rig.network.begin(&[]);
        disaster.strike(&mut self.rig, step, backup).await?;
        self.rig.network.state.lock().note(disaster);
        let (before, after) = (&self.reference[step - 1], &self.reference[step]);
        let mut lasting = State::clone(&before.state);
        lasting.retain(|subject, _| !after.losses.contains_key(subject));
        let is_excused = |subject: &str, _| disaster.excuses(&self.rig.scenario, subject, &lasting);
        self.await_state(&after.state, LONG_QUIET, is_excused).await
    }

    /// Makes the steps of `leg` under its faults, and ends those.
    async fn disturb(&mut self, leg: &Leg, lease: Option<u64>) -> Result<()> {
        let (network, mut paused) = (Arc::clone(&self.rig.network), Vec::new());
        let note = |fault| network.state.lock().note(fault);
        if leg.faults.contains(&Fault::Down) {
            network.crew.stop().await?;
            network.crew.start(lease);
            note(Fault::Down);
        }
        for &fault in &leg.faults {
            if let Fault::Paused(role) = fault
                && let Some(leader) = network.crew.process(network.crew.leader(role))
                && leader.signal(Signal::STOP).is_ok()
            {
                paused.push(leader);
                note(fault);
            }
        }
        let resigning =
            if leg.faults.contains(&Fault::Handover) { network.crew.roles() } else { Vec::new() };
        for &role in &resigning {
            failover::await_standby(&self.rig, role).await?;
        }
        self.fail_operations(leg.faults.contains(&Fault::FailedOperations));
        network.begin(&leg.faults);
        for step in &self.rig.scenario.steps[leg.steps.clone()] {
            self.rig.perform(step).await?;
        }
        for &fault in &leg.faults {
            if let Fault::Restart(cluster) = fault {
                self.rig.restart_api_server(cluster).await?;
                note(fault);
            }
        }
        let step = &self.rig.scenario.steps[*leg.steps.end()];
        if !resigning.is_empty() {
            self.rig.run_until(async || self.rig.check_effect(step)).await?;
        }
        for role in resigning {
            failover::hand_over(&self.rig, role, Signal::TERM).await?;
            note(Fault::Handover);
        }
        // Usurpers hold nothing up, so they need last only until the step has had its effect.
        let began = Instant::now();
        while began.elapsed() < leg.duration
            && (leg.faults != [Fault::Usurpers] || self.rig.check_effect(step).is_err())
        {
            self.rig.tick().await?;
        }
        network.heal();
        self.fail_operations(false);
        paused.iter().for_each(|leader| drop(leader.signal(Signal::CONT)));
        Ok(())
    }

    fn fail_operations(&self, fails: bool) {
        let Some(cloud_map) = &self.rig.scenario.cloud_map else { return };
        let writes = ["CreateHttpNamespace", "RegisterInstance", "DeregisterInstance"];
        let fault = |write| emulator::Fault::on(write, Effect::FailOperation).times(3);
        cloud_map.set_faults(if fails { writes.map(fault).to_vec() } else { Vec::new() });
        if fails {
            self.rig.network.state.lock().note(Fault::FailedOperations);
        }
    }

    /// Waits until the state is that of the run without faults, and nothing is written.
    async fn check(&self, leg: &Leg, quiet: Duration) -> Result<()> {
        let stages = &self.reference[leg.steps.clone()];
        let is_excused = |subject: &str, count| count <= allowed_losses(stages, subject);
        self.await_state(&self.reference[*leg.steps.end()].state, quiet, is_excused).await
    }

    /// Fails at once if a subject of `expected` has gone more often than `is_excused`.
    async fn await_state(
        &self,
        expected: &Arc<State>,
        quiet: Duration,
        is_excused: impl Fn(&str, u32) -> bool,
    ) -> Result<()> {
        let rig = &self.rig;
        let (mut since, mut losses, mut wrong) = (Instant::now(), Losses::new(), None);
        let is_settled = async || {
            for (subject, count) in rig.observer.take_losses() {
                *losses.entry(subject).or_default() += count;
            }
            let is_wrong = |(subject, count): &(&String, &u32)| {
                expected.contains_key(*subject) && !is_excused(subject, **count)
            };
            wrong = losses.iter().find(is_wrong).map(|(subject, _)| subject.clone());
            if wrong.is_some() {
                return Ok(());
            }
            let found = rig.observer.state();
            if found != *expected {
                since = Instant::now();
                anyhow::bail!(
                    "the state differs:\n  {}",
                    differences(expected, &found).join("\n  ")
                );
            }
            rig.check_rest(&mut since, quiet).await
        };
        match self.patience {
            Some(patience) => rig.run_within(patience, is_settled).await?,
            None => rig.run_until(is_settled).await?,
        }
        wrong.map_or(Ok(()), |subject| anyhow::bail!("{subject} was deleted while it was wanted"))
    }

    /// Leaves all as the next run should find it.
    async fn clear_away(&self) -> Result<()> {
        self.rig.network.crew.stop().await?;
        self.rig.scenario.cloud_map.iter().for_each(emulator::Emulator::clear);
        Ok(())
    }
}

/// As often as without faults. What only a successor brings may also come early, and go with the
/// predecessor, since two watches need not agree on the order of events.
fn allowed_losses(stages: &[Stage], subject: &str) -> u32 {
    let usual: u32 = stages.iter().filter_map(|stage| stage.losses.get(subject)).sum();
    usual.max(stages.iter().any(|stage| !stage.state.contains_key(subject)).into())
}
