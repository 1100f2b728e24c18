//! The operators' processes. As under a kubelet, a process that ends is restarted.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::time::Instant;

use crate::{Launcher, Operator};

/// A role, and which of its two replicas.
pub(super) type ReplicaId = (usize, usize);

#[derive(Default)]
pub(super) struct Replicas(Mutex<State>);

#[derive(Default)]
struct State {
    launchers: BTreeMap<ReplicaId, (Launcher, Vec<&'static str>)>,
    /// The replicas that should be running.
    wanted: Vec<ReplicaId>,
    lease: Option<u64>,
    running: BTreeMap<ReplicaId, Arc<Operator>>,
    /// The replica of each role that last took or renewed its lease, and when.
    leaders: BTreeMap<usize, (ReplicaId, Instant)>,
}

impl Replicas {
    pub(super) fn register(
        &self,
        replica_id: ReplicaId,
        launcher: Launcher,
        args: Vec<&'static str>,
    ) {
        self.0.lock().launchers.insert(replica_id, (launcher, args));
    }

    /// From now on each role runs two replicas with a lease of `lease` seconds, or one if `None`.
    pub(super) fn start(&self, lease: Option<u64>) {
        let mut state = self.0.lock();
        let replica_ids =
            state.launchers.keys().filter(|(_, replica)| *replica == 0 || lease.is_some());
        state.wanted = replica_ids.copied().collect();
        state.lease = lease;
    }

    pub(super) fn lease(&self) -> Option<u64> {
        self.0.lock().lease
    }

    /// How a role is run, with the flags that replace the chart's.
    pub(super) fn launcher(&self, role: usize) -> (Launcher, Vec<&'static str>) {
        self.0.lock().launchers[&(role, 0)].clone()
    }

    /// Starts the missing replicas. Fails if one has exited for any reason but a lost lease.
    pub(super) fn start_missing(&self) -> Result<()> {
        let state = &mut *self.0.lock();
        for replica_id in &state.wanted {
            if let Some(process) = state.running.get(replica_id) {
                let Err(ending) = process.check_running() else { continue };
                ensure!(!process.logged("lost the lease").is_empty(), ending);
                check_log(process)?;
            }
            let (launcher, args) = &state.launchers[replica_id];
            let election = match state.lease {
                Some(seconds) => format!("--leader-elect-lease-duration={seconds}s"),
                None => "--leader-elect=false".to_owned(),
            };
            let process = launcher.spawn(&[args, &[&*election][..]].concat())?;
            state.running.insert(*replica_id, Arc::new(process));
        }
        Ok(())
    }

    /// Stops all as a rollout would.
    pub(super) async fn stop(&self) -> Result<()> {
        let running = {
            let mut state = self.0.lock();
            (state.wanted, state.leaders) = Default::default();
            std::mem::take(&mut state.running)
        };
        // The signal may fail, since a replica may just have lost its lease and exited.
        running.values().for_each(|process| drop(process.signal(Signal::TERM)));
        for process in running.values() {
            process.exit_code().await?;
            check_log(process)?;
        }
        Ok(())
    }

    /// Sends SIGKILL or SIGTERM. The next [`Replicas::start_missing`] starts a replacement.
    pub(super) fn end(&self, replica_id: ReplicaId, signal: Signal) -> Result<Arc<Operator>> {
        let process = self.0.lock().running.remove(&replica_id).context("it is not running")?;
        process.signal(signal)?;
        check_log(&process).map(|()| process)
    }

    pub(super) fn process(&self, replica_id: ReplicaId) -> Option<Arc<Operator>> {
        self.0.lock().running.get(&replica_id).cloned()
    }

    pub(super) fn note_renewal(&self, replica_id: ReplicaId) {
        self.0.lock().leaders.insert(replica_id.0, (replica_id, Instant::now()));
    }

    pub(super) fn renewal(&self, role: usize) -> Option<(ReplicaId, Instant)> {
        let state = self.0.lock();
        // A renewal from the previous run may have arrived after that run ended.
        state
            .leaders
            .get(&role)
            .copied()
            .filter(|(replica_id, _)| state.wanted.contains(replica_id))
    }

    pub(super) fn leader(&self, role: usize) -> ReplicaId {
        self.renewal(role).map_or((role, 0), |(replica_id, _)| replica_id)
    }

    pub(super) fn standby(&self, role: usize) -> ReplicaId {
        (role, 1 - self.leader(role).1)
    }

    /// Whether each role has a process that may write.
    pub(super) async fn all_have_leaders(&self) -> bool {
        for role in self.roles() {
            let Some(leader) = self.process(self.leader(role)) else { return false };
            if leader.metric("mc_leader").await.ok() != Some(1.0) {
                return false;
            }
        }
        true
    }

    /// Fails if any role's `diff` subcommand finds something to do.
    pub(super) async fn confirm_done(&self) -> Result<()> {
        for role in self.roles() {
            let (launcher, args) = self.launcher(role);
            let charts = launcher.args.iter().map(String::as_str).filter(|arg| {
                !args.iter().any(|own| own.split('=').next() == arg.split('=').next())
            });
            let all = Vec::from_iter(charts.chain(args.iter().copied()).chain(["diff"]));
            launcher.run(&all).await?.success().context("`diff` is not empty")?;
        }
        Ok(())
    }

    pub(super) fn roles(&self) -> Vec<usize> {
        let state = self.0.lock();
        state.launchers.keys().filter(|(_, replica)| *replica == 0).map(|(role, _)| *role).collect()
    }
}

/// Fails if `process` has logged a panic. A reconcile that panics is caught and retried, so nothing
/// else would show it.
fn check_log(process: &Operator) -> Result<()> {
    let panics = process.logged("panic");
    ensure!(panics.is_empty(), "{}", panics.join("\n"));
    Ok(())
}
