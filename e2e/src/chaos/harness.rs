//! Runs a scenario's operators behind proxies, observes the state, and waits for conditions.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::{Instant, sleep, timeout};

use super::faults::Fault;
use super::labeller;
use super::network::{Caller, Network};
use super::observer::Observer;
use super::script::{Scenario, Step};
use crate::cluster::kubeconfig;
use crate::{Bed, eventually};

const TICK: Duration = Duration::from_millis(25);

/// Long enough for a list that hangs, followed by the longest backoff.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Harness {
    pub scenario: Scenario,
    pub network: Arc<Network>,
    pub observer: Observer,
    /// How many snapshots have been restored.
    pub restores: u32,
}

impl Harness {
    /// Sets up the proxies and the observer. It starts no operator.
    pub(super) async fn new(bed: &Bed, scenario: Scenario, network: Arc<Network>) -> Result<Self> {
        for (number, role) in scenario.roles.iter().enumerate() {
            for replica in 0..2 {
                let (caller, cluster) = (
                    Caller { role: number, replica: Some(replica) },
                    &scenario.clusters[role.cluster],
                );
                let (mut launcher, address) =
                    (role.launcher.clone(), network.to_cluster(caller, cluster).await?.to_string());
                let config =
                    kubeconfig(&cluster.name, &address, cluster.server().1, &launcher.token);
                launcher.env(
                    "KUBECONFIG",
                    bed.write(&format!("{address}.kubeconfig").replace(':', "-"), config)?,
                );
                if let Some(cloud_map) = &scenario.cloud_map {
                    let address = network.to_cloud_map(caller, cloud_map).await?;
                    launcher.env("AWS_ENDPOINT_URL", format!("http://{address}"));
                }
                network.replicas.register((number, replica), launcher, role.args.clone());
            }
        }
        Ok(Self { observer: Observer::start(&scenario), scenario, network, restores: 0 })
    }

    pub(super) async fn perform(&self, step: &Step) -> Result<()> {
        for act in &step.acts {
            eventually(&step.name, async || self.scenario.perform(act).await).await?;
        }
        Ok(())
    }

    /// One round: restarts operators that have ended, simulates the other controllers, and fails if
    /// an invariant has been violated.
    pub(super) async fn tick(&self) -> Result<()> {
        self.network.replicas.start_missing()?;
        self.scenario.cloud_map.iter().for_each(|cloud_map| self.observer.look_at(cloud_map));
        for act in self.observer.each(self.scenario.react) {
            // If it is still needed, the next tick sends it again.
            let _ = self.scenario.perform(&act).await;
        }
        if self.network.faults.borrow().contains(&Fault::Labeller) {
            let operators = self.scenario.operators();
            for act in
                self.observer.each(|cluster, object| labeller::label(cluster, object, &operators))
            {
                if self.scenario.perform(&act).await.is_ok() {
                    self.network.state.lock().note(Fault::Labeller);
                }
            }
        }
        sleep(TICK).await;
        let violation = self.network.state.lock().offences.pop();
        violation
            .or_else(|| self.observer.take_offence())
            .map_or(Ok(()), |violation| bail!(violation))
    }

    /// Keeps observing Cloud Map during the restart, since other clusters' operators still write.
    pub(super) async fn restart_api_server(&mut self, cluster: usize) -> Result<()> {
        let Scenario { clusters, cloud_map, .. } = &mut self.scenario;
        let mut restart = pin!(clusters[cluster].restart_api_server(async { Ok(()) }));
        loop {
            cloud_map.iter().for_each(|cloud_map| self.observer.look_at(cloud_map));
            if let Ok(outcome) = timeout(TICK, &mut restart).await {
                return outcome;
            }
        }
    }

    pub(super) async fn run_for(&self, duration: Duration) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < duration {
            self.tick().await?;
        }
        Ok(())
    }

    /// Runs until `check` passes. If it never does, the error is its last one.
    pub(super) async fn run_until(&self, check: impl AsyncFnMut() -> Result<()>) -> Result<()> {
        self.run_within(SETTLE_TIMEOUT, check).await
    }

    pub(super) async fn run_within(
        &self,
        patience: Duration,
        mut check: impl AsyncFnMut() -> Result<()>,
    ) -> Result<()> {
        let began = Instant::now();
        loop {
            self.tick().await?;
            match check().await {
                Err(_) if began.elapsed() < patience => {}
                outcome => return outcome.with_context(|| format!("after {patience:?}")),
            }
        }
    }

    /// Fails unless the facts match what `step` expects.
    pub(super) fn check_effect(&self, step: &Step) -> Result<()> {
        for words in &step.has {
            ensure!(self.observer.has(words), "no fact has `{words}`");
        }
        for words in &step.lacks {
            ensure!(!self.observer.has(words), "a fact has `{words}`");
        }
        Ok(())
    }

    /// Fails unless every role has a leader, and `quiet` has passed since both the last write and
    /// `since`. A missing leader resets `since`.
    pub(super) async fn check_rest(&self, since: &mut Instant, quiet: Duration) -> Result<()> {
        let written_at = self.network.state.lock().written_at;
        ensure!(written_at.elapsed() >= quiet, "the writes do not stop");
        ensure!(since.elapsed() >= quiet, "the state keeps changing, or a role has no leader");
        if !self.network.replicas.all_have_leaders().await {
            *since = Instant::now();
            bail!("a role has no leader");
        }
        Ok(())
    }
}
