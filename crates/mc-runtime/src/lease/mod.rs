//! Leader election on one Lease or several, compatible with client-go's.
//!
//! No two clocks are ever compared: a standby takes over once a Lease has not changed for
//! its holder's duration, by the standby's own monotonic clock. The leader stops writing a
//! third of that duration earlier.
//!
//! Several Leases are held all or none. Holding only some would block another controller from that
//! part of the work, while we could not do it either.

mod lock;

use std::time::Duration;

use anyhow::{anyhow, bail};
use futures::future::{join_all, try_join_all};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::{info, warn};

use self::lock::{Candidate, LeaseLock};
use crate::connect::{explain, in_time, is_denied};
use crate::health::Health;
use crate::problems::Problems;
use crate::writer::WriteGate;

/// How often a standby reads the Leases, and so about how long a handover takes.
const STANDBY_POLL: Duration = Duration::from_millis(750);

const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

const PART: &str = "lease";

/// Says which Leases are needed now.
pub(crate) type Names = Box<dyn Fn() -> Vec<String> + Send + Sync>;

pub(crate) struct Elector {
    us: Candidate,
    namespace: String,
    names: Names,
    locks: Vec<LeaseLock>,
}

enum Attempt {
    Held,
    HeldBy(String),
}

/// For how long after its last renewal a leader goes on writing.
pub(crate) fn renew_deadline(lease_duration: Duration) -> Duration {
    lease_duration * 2 / 3
}

impl Elector {
    pub(crate) fn new(client: Client, names: Names, duration: Duration) -> Self {
        // A pod has `HOSTNAME` set, but a shell does not export it.
        let host = std::env::var("HOSTNAME").or_else(|_| std::fs::read_to_string("/etc/hostname"));
        let host = host.as_deref().map_or("unnamed", str::trim);
        let identity = format!("{host}_{:016x}", fastrand::u64(..));
        let namespace = client.default_namespace().to_owned();
        let us = Candidate { leases: Api::default_namespaced(client), identity, duration };
        Self { us, namespace, names, locks: Vec::new() }
    }

    /// Waits until the lease is ours, then lets `gate` allow writes.
    pub(crate) async fn acquire(&mut self, gate: &WriteGate, health: &Health, problems: &Problems) {
        let mut leader = String::new();
        loop {
            let started = Instant::now();
            match in_time(self.attempt()).await {
                Ok(attempt) => {
                    health.set_ready(PART);
                    problems.clear(PART);
                    let Attempt::HeldBy(holder) = attempt else {
                        info!(lease = self.full_name(), identity = self.us.identity, "leading");
                        return gate.allow_until(self.writes_end(started));
                    };
                    // Release any Leases that we won in a lost race. If this fails, the
                    // next round retries.
                    let _ = in_time(self.leave()).await;
                    if holder != leader {
                        info!(lease = self.full_name(), leader = holder, "standing by");
                        leader = holder;
                    }
                }
                // Another standby was quicker.
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                Err(error) => {
                    let no_namespace = matches!(&error, kube::Error::Api(s) if s.code == 404);
                    let mut problem = explain(&error);
                    if no_namespace {
                        problem += "; the lease needs it: create it, or set --namespace";
                    }
                    if no_namespace || is_denied(&error) {
                        health.set_unready(PART, &problem);
                    }
                    problems.report(PART, &problem);
                }
            }
            // Poll early if a Lease expires sooner. Seeing its last renewal has already delayed the
            // takeover by up to one poll.
            let (now, ends) =
                (Instant::now(), self.locks.iter().flat_map(|lock| lock.vacant_at(&self.us)));
            sleep_until(ends.filter(|end| *end > now).fold(now + STANDBY_POLL, Instant::min)).await;
        }
    }

    /// Renews the lease and extends `gate` for as long as it can. Returns why it no longer can.
    pub(crate) async fn keep(&mut self, gate: &WriteGate) -> anyhow::Error {
        let period = self.us.duration * 2 / 15;
        let mut cause = "the process was paused".to_owned();
        while let Some(end) = gate.end() {
            let renewal = async {
                sleep(period).await;
                let started = Instant::now();
                // One hung call must leave time for another.
                (started, timeout(period * 2, self.attempt()).await)
            };
            match timeout_at(end, renewal).await {
                Ok((started, Ok(Ok(Attempt::Held)))) => gate.allow_until(self.writes_end(started)),
                Ok((_, Ok(Ok(Attempt::HeldBy(holder))))) => {
                    cause = format!("{holder} has taken it");
                    break;
                }
                Ok((_, Ok(Err(error)))) => cause = explain(&error),
                Ok((_, Err(_))) => "the API server does not answer".clone_into(&mut cause),
                Err(_) => break,
            }
        }
        anyhow!("lost the lease {}: {cause}; exiting to start over as a standby", self.full_name())
    }

    /// Gives up the Leases that are ours, so that a standby need not wait them out.
    pub(crate) async fn release(&mut self) {
        let release = async {
            let mut has_met_renewal = false;
            loop {
                self.look().await?;
                match self.leave().await {
                    // A renewal that was in flight has landed since the read, so read again.
                    Err(kube::Error::Api(status)) if status.code == 409 && !has_met_renewal => {
                        has_met_renewal = true;
                    }
                    left => return left,
                }
            }
        };
        let cause = match timeout(RELEASE_TIMEOUT, release).await {
            Ok(Ok(false)) => return,
            Ok(Ok(true)) => return info!(lease = self.full_name(), "released the lease"),
            Ok(Err(error)) => explain(&error),
            Err(_) => "the API server does not answer".to_owned(),
        };
        warn!(lease = self.full_name(), "could not release the lease, so it will run out: {cause}");
    }

    /// Fails if somebody is renewing the lease. It writes nothing.
    pub(crate) async fn ensure_vacant(&mut self) -> anyhow::Result<()> {
        let mut first = None;
        loop {
            let other_holder =
                in_time(self.look()).await.map_err(|error| anyhow!(explain(&error)))?;
            if self.locks.iter().all(|lock| lock.lease.is_none()) {
                bail!(
                    "there is no lease {}, so the operator may be running elsewhere; name its \
                     namespace with --namespace, or pass --leader-elect=false if it is stopped \
                     and had no lease",
                    self.full_name()
                );
            }
            let Some(holder) = other_holder else { return Ok(()) };
            let specs: Vec<_> = self.locks.iter().map(|lock| lock.spec().cloned()).collect();
            if first.is_none() {
                info!(lease = self.full_name(), holder, "waiting for the lease to run out");
            }
            if *first.get_or_insert_with(|| specs.clone()) != specs {
                bail!(
                    "{holder} is running and holds the lease {}; stop it first",
                    self.full_name()
                );
            }
            sleep(STANDBY_POLL).await;
        }
    }

    /// The Leases' namespace and name, for messages.
    fn full_name(&self) -> String {
        let first = self.locks.first().map_or("", |lock| &lock.name);
        match self.locks.len() {
            0 | 1 => format!("{}/{first}", self.namespace),
            all => format!("{}/{first} and {} more", self.namespace, all - 1),
        }
    }

    fn writes_end(&self, renewed: Instant) -> Instant {
        renewed + renew_deadline(self.us.duration)
    }

    /// Takes or renews the Leases unless another holder has one.
    async fn attempt(&mut self) -> kube::Result<Attempt> {
        if let Some(holder) = self.look().await? {
            return Ok(Attempt::HeldBy(holder));
        }
        // Take them in order, so that a standby that loses the first Lease takes no other.
        for lock in &self.locks {
            lock.take(&self.us).await?;
        }
        Ok(Attempt::Held)
    }

    /// Reads every Lease, and returns the identity of another process that holds one, if any.
    async fn look(&mut self) -> kube::Result<Option<String>> {
        for name in (self.names)() {
            if self.locks.iter().all(|lock| lock.name != name) {
                self.locks.push(LeaseLock::new(name));
            }
        }
        let rivals = try_join_all(self.locks.iter_mut().map(|lock| lock.look(&self.us))).await?;
        Ok(rivals.into_iter().flatten().next())
    }

    /// Releases the Leases that are ours. Returns whether there were any.
    async fn leave(&self) -> kube::Result<bool> {
        let left = join_all(self.locks.iter().map(|lock| lock.leave(&self.us))).await;
        left.into_iter().try_fold(false, |any, left| Ok(any | left?))
    }
}
