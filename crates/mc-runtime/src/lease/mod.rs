//! Leader election on one Lease or several, compatible with client-go's.
//!
//! No two clocks are ever compared: a standby takes over once a Lease has not changed for
//! its holder's duration, by the standby's own monotonic clock. The leader stops writing a
//! third of that duration earlier.
//!
//! The Leases of one [`Group`] are held all or none. One replica holds all the groups that no other
//! controller has.

mod group;
mod lock;
mod vacancies;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use futures::future::{join_all, try_join_all};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::{info, warn};

pub(crate) use self::group::Group;
use self::lock::{Candidate, LeaseLock};
pub(crate) use self::vacancies::Vacancies;
use crate::cache::Relist;
use crate::connect::{explain, in_time, is_denied};
use crate::health::Health;
use crate::problems::Problems;
use crate::writer::WriteGate;

/// How often a standby reads the Leases, and so about how long a handover takes.
const STANDBY_POLL: Duration = Duration::from_millis(750);

const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

const PART: &str = "lease";

pub(crate) struct Elector {
    us: Candidate,
    namespace: String,
    groups: Vec<Group>,
    relist: Arc<Relist>,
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
    pub(crate) fn new(
        client: Client,
        groups: Vec<Group>,
        relist: Arc<Relist>,
        duration: Duration,
    ) -> Self {
        // A pod has `HOSTNAME` set, but a shell does not export it.
        let host = std::env::var("HOSTNAME").or_else(|_| std::fs::read_to_string("/etc/hostname"));
        let host = host.as_deref().map_or("unnamed", str::trim);
        let identity = format!("{host}_{:016x}", fastrand::u64(..));
        let namespace = client.default_namespace().to_owned();
        let us = Candidate { leases: Api::default_namespaced(client), identity, duration };
        Self { us, namespace, groups, relist }
    }

    /// Waits until the lease is ours, then lets `gate` allow writes.
    pub(crate) async fn acquire(&mut self, gate: &WriteGate, health: &Health, problems: &Problems) {
        loop {
            let started = Instant::now();
            match in_time(self.attempt()).await {
                Ok(attempt) => {
                    health.set_ready(PART);
                    problems.clear(PART);
                    if matches!(attempt, Attempt::Held) {
                        info!(lease = self.full_name(), identity = self.us.identity, "leading");
                        return gate.allow_until(self.writes_end(started));
                    }
                    // Release any Leases that we won in a lost race. If this fails, the
                    // next round retries.
                    let _ = in_time(self.leave()).await;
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
                (Instant::now(), self.locks().flat_map(|lock| lock.vacant_at(&self.us)));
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
            in_time(self.look()).await.map_err(|error| anyhow!(explain(&error)))?;
            let other_holder = self.groups.iter().find_map(|group| group.rival.clone());
            if self.locks().all(|lock| lock.lease.is_none()) {
                bail!(
                    "there is no lease {}, so the operator may be running elsewhere; name its \
                     namespace with --namespace, or pass --leader-elect=false if it is stopped \
                     and had no lease",
                    self.full_name()
                );
            }
            let Some(holder) = other_holder else { return Ok(()) };
            let specs: Vec<_> = self.locks().map(|lock| lock.spec().cloned()).collect();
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

    fn locks(&self) -> impl Iterator<Item = &LeaseLock> {
        self.groups.iter().flat_map(|group| &group.locks)
    }

    /// The namespace and name of the Leases that we have held, or else of all, for messages.
    fn full_name(&self) -> String {
        let is_held = |group: &Group| group.is_held.is_available();
        let leads = self.groups.iter().any(is_held);
        let groups = self.groups.iter().filter(|group| !leads || is_held(group));
        let locks = Vec::from_iter(groups.flat_map(|group| &group.locks));
        let first = locks.first().map_or("", |lock| &lock.name);
        match locks.len() {
            0 | 1 => format!("{}/{first}", self.namespace),
            all => format!("{}/{first} and {} more", self.namespace, all - 1),
        }
    }

    fn writes_end(&self, renewed: Instant) -> Instant {
        renewed + renew_deadline(self.us.duration)
    }

    /// Takes or renews each free group, unless another replica leads or one of ours has been taken.
    async fn attempt(&mut self) -> kube::Result<Attempt> {
        self.look().await?;
        self.groups.iter_mut().for_each(Group::log_rival);
        let free = Vec::from_iter(self.groups.iter().filter(|group| group.is_free()));
        for Group { rival, is_held, .. } in &self.groups {
            if let Some(rival) = rival
                && (free.is_empty() || is_held.is_available() || is_a_replica(rival))
            {
                return Ok(Attempt::HeldBy(rival.clone()));
            }
        }
        // Take them in order, so that a standby that loses the first Lease takes no other.
        for lock in free.iter().flat_map(|group| &group.locks) {
            lock.take(&self.us).await?;
        }
        let (old, new): (Vec<&Group>, Vec<_>) =
            free.into_iter().partition(|group| group.is_held.is_available());
        // Our watches may lag behind the last writes of the new group's earlier holder.
        if !old.is_empty() && !new.is_empty() {
            self.relist.request();
        }
        new.iter().for_each(|group| group.is_held.set(true));
        Ok(Attempt::Held)
    }

    async fn look(&mut self) -> kube::Result<()> {
        try_join_all(self.groups.iter_mut().map(|group| group.look(&self.us))).await.map(drop)
    }

    /// Releases the Leases that are ours. Returns whether there were any.
    async fn leave(&self) -> kube::Result<bool> {
        let left = join_all(self.locks().map(|lock| lock.leave(&self.us))).await;
        left.into_iter().try_fold(false, |any, left| Ok(any | left?))
    }
}

/// Whether `identity` has the form that [`Elector::new`] gives one. client-go's ends in a UUID.
fn is_a_replica(identity: &str) -> bool {
    let suffix = identity.rsplit('_').next().unwrap_or_default();
    suffix.len() == 16 && u64::from_str_radix(suffix, 16).is_ok()
}
