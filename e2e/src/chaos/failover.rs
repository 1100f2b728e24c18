//! How long a role is without a working leader, with the default lease.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::time::Instant;

use super::harness::Harness;

const LEASE: u64 = 15;

/// How often a standby looks at the lease.
const RETRY: Duration = Duration::from_millis(750);

/// Allows for the fault driver's own ticks, and for two calls through its proxy.
const SLACK: Duration = Duration::from_millis(150);

/// Prints the slowest of a few handovers. Returns whether both targets were met.
pub(super) async fn measure(harness: &Harness) -> Result<bool> {
    let mut is_met = true;
    harness.network.replicas.start(Some(LEASE));
    for (name, signal, rounds, target) in [
        ("SIGTERM", Signal::TERM, 20, Duration::from_secs(2)),
        ("SIGKILL", Signal::KILL, 2, Duration::from_secs(LEASE) + RETRY + SLACK),
    ] {
        let mut slowest = Duration::ZERO;
        for round in 0..rounds {
            slowest = slowest
                .max(hand_over(harness, round % harness.scenario.roles.len(), signal).await?);
        }
        let verdict = if slowest < target { "met" } else { "MISSED" };
        println!(
            "  failover after {name}, slowest of {rounds}: {slowest:.2?}, under {target:?}: {verdict}"
        );
        is_met &= slowest < target;
    }
    harness.network.replicas.stop().await.map(|()| is_met)
}

pub(super) async fn await_standby(harness: &Harness, role: usize) -> Result<()> {
    let replicas = &harness.network.replicas;
    let is_standing_by = async || {
        let standby = replicas.process(replicas.standby(role));
        let is_waiting = standby.is_some_and(|standby| !standby.logged("standing by").is_empty());
        ensure!(
            is_waiting && replicas.all_have_leaders().await,
            "there is no leader with a standby"
        );
        Ok(())
    };
    harness.run_until(is_standing_by).await
}

/// Returns how long it is until the standby works. The signal comes just after a renewal, when the
/// lease has longest to run.
pub(super) async fn hand_over(harness: &Harness, role: usize, signal: Signal) -> Result<Duration> {
    await_standby(harness, role).await?;
    let replicas = &harness.network.replicas;
    let (leader, since) = (replicas.leader(role), Instant::now());
    let is_renewed = async || {
        ensure!(
            replicas
                .renewal(role)
                .is_some_and(|(replica_id, at)| at > since && replica_id == leader)
        );
        Ok(())
    };
    harness.run_until(is_renewed).await?;

    let standby = replicas.process(replicas.standby(role)).context("the standby has ended")?;
    let (began, leaving) = (Instant::now(), replicas.end(leader, signal)?);
    // Without a tick the old leader is not restarted, so only the standby can take over.
    let all_have_leaders = async || {
        ensure!(!standby.logged("at work").is_empty());
        Ok(began.elapsed())
    };
    let took = crate::eventually("a new leader", all_have_leaders).await?;
    let complaints = leaving.logged("could not release");
    ensure!(complaints.is_empty(), "{}", complaints.join("\n"));
    Ok(took)
}
