//! Leader election on a Lease, compatible with client-go's.
//!
//! No two clocks are ever compared: a standby takes over once the Lease has not changed for
//! its holder's duration, by the standby's own monotonic clock. The leader stops writing a
//! third of that duration earlier.

use std::time::Duration;

use anyhow::{anyhow, bail};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use crate::connect::{explain, in_time, is_denied};
use crate::health::Health;
use crate::problems::Problems;
use crate::writer::Permit;

/// How often a standby looks, and so about how long a handover takes.
const STANDBY_POLL: Duration = Duration::from_millis(750);

const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

const PART: &str = "lease";

pub(crate) struct Elector {
    leases: Api<Lease>,
    name: &'static str,
    /// `namespace/name`, for messages.
    full_name: String,
    identity: String,
    duration: Duration,
    /// The last record of another holder, and when we first saw it.
    rival: Option<(LeaseSpec, Instant)>,
}

enum Attempt {
    Held,
    HeldBy(String),
}

impl Elector {
    pub(crate) fn new(client: Client, name: &'static str, duration: Duration) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "unnamed".to_owned());
        Self {
            full_name: format!("{}/{name}", client.default_namespace()),
            leases: Api::default_namespaced(client),
            name,
            identity: format!("{host}_{:016x}", fastrand::u64(..)),
            duration,
            rival: None,
        }
    }

    /// Waits until the lease is ours, then lets `permit` allow writes.
    pub(crate) async fn acquire(&mut self, permit: &Permit, health: &Health, problems: &Problems) {
        let mut leader = String::new();
        loop {
            let started = Instant::now();
            match in_time(self.attempt()).await {
                Ok(attempt) => {
                    health.set_ready(PART);
                    problems.clear(PART);
                    let Attempt::HeldBy(holder) = attempt else {
                        info!(lease = self.full_name, identity = self.identity, "leading");
                        return permit.allow_until(self.writes_end(started));
                    };
                    if holder != leader {
                        info!(lease = self.full_name, leader = holder, "standing by");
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
            sleep(STANDBY_POLL).await;
        }
    }

    /// Renews the lease and extends `permit` for as long as it can. Returns why it no longer can.
    pub(crate) async fn keep(&mut self, permit: &Permit) -> anyhow::Error {
        let period = self.duration * 2 / 15;
        let mut cause = "the process was paused".to_owned();
        while let Some(end) = permit.end() {
            let renewal = async {
                sleep(period).await;
                let started = Instant::now();
                // One hung call must leave time for another.
                (started, timeout(period * 2, self.attempt()).await)
            };
            match timeout_at(end, renewal).await {
                Ok((started, Ok(Ok(Attempt::Held)))) => {
                    permit.allow_until(self.writes_end(started))
                }
                Ok((_, Ok(Ok(Attempt::HeldBy(holder))))) => {
                    cause = format!("{holder} has taken it");
                    break;
                }
                Ok((_, Ok(Err(error)))) => cause = explain(&error),
                Ok((_, Err(_))) => "the API server does not answer".clone_into(&mut cause),
                Err(_) => break,
            }
        }
        anyhow!("lost the lease {}: {cause}; exiting to start over as a standby", self.full_name)
    }

    /// Gives the lease up if it is ours, so that a standby need not wait it out.
    pub(crate) async fn release(&self) {
        let release = async {
            if let Some(lease) = self.leases.get_opt(self.name).await?
                && lease.spec.as_ref().and_then(holder) == Some(&self.identity)
            {
                self.patch(&lease, json!({"holderIdentity": "", "leaseDurationSeconds": 1}))
                    .await?;
                info!(lease = self.full_name, "released the lease");
            }
            Ok::<_, kube::Error>(())
        };
        if !matches!(timeout(RELEASE_TIMEOUT, release).await, Ok(Ok(()))) {
            warn!(lease = self.full_name, "could not release the lease; it will run out");
        }
    }

    /// Fails if somebody is renewing the lease. It writes nothing.
    pub(crate) async fn ensure_vacant(&mut self) -> anyhow::Result<()> {
        let mut first = None;
        loop {
            let lease = in_time(self.leases.get_opt(self.name)).await;
            let Some(Lease { spec, .. }) = lease.map_err(|error| anyhow!(explain(&error)))? else {
                bail!(
                    "there is no lease {}, so the operator may be running elsewhere; name its \
                     namespace with --namespace, or pass --leader-elect=false if it is stopped \
                     and had no lease",
                    self.full_name
                );
            };
            let Some(holder) = self.live_rival(spec.as_ref()) else { return Ok(()) };
            if *first.get_or_insert_with(|| spec.clone()) != spec {
                bail!("{holder} is running and holds the lease {}; stop it first", self.full_name);
            }
            sleep(STANDBY_POLL).await;
        }
    }

    fn writes_end(&self, renewed: Instant) -> Instant {
        renewed + self.duration * 2 / 3
    }

    /// Takes or renews the lease unless another holder has it.
    async fn attempt(&mut self) -> kube::Result<Attempt> {
        let lease = self.leases.get_opt(self.name).await?;
        let old = lease.as_ref().and_then(|lease| lease.spec.as_ref());
        if let Some(holder) = self.live_rival(old) {
            return Ok(Attempt::HeldBy(holder));
        }
        let now = Some(MicroTime(Timestamp::now()));
        let mut spec = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: self.duration.as_secs().try_into().ok(),
            renew_time: now.clone(),
            ..LeaseSpec::default()
        };
        if old.and_then(holder) != Some(&self.identity) {
            let before = old.and_then(|old| old.lease_transitions);
            spec.lease_transitions = Some(before.map_or(0, |count| count.saturating_add(1)));
            spec.acquire_time = now;
        }
        match lease {
            Some(lease) => self.patch(&lease, json!(spec)).await?,
            None => {
                let mut lease = Lease { spec: Some(spec), ..Lease::default() };
                lease.metadata.name = Some(self.name.to_owned());
                self.leases.create(&PostParams::default(), &lease).await?;
            }
        }
        self.rival = None;
        Ok(Attempt::Held)
    }

    /// The other process that may still believe that it leads.
    fn live_rival(&mut self, spec: Option<&LeaseSpec>) -> Option<String> {
        match spec {
            Some(spec) if holder(spec).is_none_or(|holder| holder == self.identity) => {
                self.rival = None;
            }
            Some(spec) if self.rival.as_ref().is_none_or(|(seen, _)| seen != spec) => {
                self.rival = Some((spec.clone(), Instant::now()));
            }
            // A deleted Lease is waited out too: its holder does not know yet.
            _ => {}
        }
        let (spec, since) = self.rival.as_ref()?;
        let theirs = spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok());
        let duration = theirs.map_or(self.duration, Duration::from_secs);
        holder(spec).filter(|_| since.elapsed() < duration).map(str::to_owned)
    }

    async fn patch(&self, lease: &Lease, spec: Value) -> kube::Result<()> {
        let patch =
            json!({"metadata": {"resourceVersion": lease.metadata.resource_version}, "spec": spec});
        self.leases.patch(self.name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }
}

fn holder(spec: &LeaseSpec) -> Option<&str> {
    spec.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
