//! How long a role is without a working leader, with the default lease.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::time::Instant;

use super::rig::Rig;

const LEASE: u64 = 15;

/// How often a standby looks at the lease.
const RETRY: Duration = Duration::from_millis(750);

/// The driver's own ticks, and two calls through its proxy.
const SLACK: Duration = Duration::from_millis(150);

/// Prints the slowest of a few handovers. Returns whether both targets were met.
pub(super) async fn measure(rig: &Rig) -> Result<bool> {
    let mut is_met = true;
    rig.network.crew.start(Some(LEASE));
    for (name, signal, rounds, target) in [
        ("SIGTERM", Signal::TERM, 20, Duration::from_secs(2)),
        ("SIGKILL", Signal::KILL, 2, Duration::from_secs(LEASE) + RETRY + SLACK),
    ] {
        let mut slowest = Duration::ZERO;
        for round in 0..rounds {
            slowest = slowest.max(hand_over(rig, round % rig.scenario.roles.len(), signal).await?);
        }
        let verdict = if slowest < target { "met" } else { "MISSED" };
        println!(
            "  failover after {name}, slowest of {rounds}: {slowest:.2?}, under {target:?}: {verdict}"
        );
        is_met &= slowest < target;
    }
    rig.network.crew.stop().await.map(|()| is_met)
}

pub(super) async fn await_standby(rig: &Rig, role: usize) -> Result<()> {
    let crew = &rig.network.crew;
    let is_standing_by = async || {
        let standby = crew.process(crew.standby(role));
        let is_waiting = standby.is_some_and(|standby| !standby.logged("standing by").is_empty());
        ensure!(is_waiting && crew.is_at_work().await, "there is no leader with a standby");
        Ok(())
    };
    rig.run_until(is_standing_by).await
}

/// Returns how long it is until the standby works. The signal comes just after a renewal, when the
/// lease has longest to run.
pub(super) async fn hand_over(rig: &Rig, role: usize, signal: Signal) -> Result<Duration> {
    await_standby(rig, role).await?;
    let crew = &rig.network.crew;
    let (leader, since) = (crew.leader(role), Instant::now());
    let is_renewed = async || {
        ensure!(crew.renewal(role).is_some_and(|(seat, at)| at > since && seat == leader));
        Ok(())
    };
    rig.run_until(is_renewed).await?;

    let standby = crew.process(crew.standby(role)).context("the standby has ended")?;
    let (began, leaving) = (Instant::now(), crew.end(leader, signal)?);
    // With no tick its seat stays empty, so it is the standby that takes over.
    let is_at_work = async || {
        ensure!(!standby.logged("at work").is_empty());
        Ok(began.elapsed())
    };
    let took = crate::eventually("a new leader", is_at_work).await?;
    let complaints = leaving.logged("could not release");
    ensure!(complaints.is_empty(), "{}", complaints.join("\n"));
    Ok(took)
}
