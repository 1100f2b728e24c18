//! One Lease, read and written as client-go does.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tokio::time::Instant;

/// This process, as a candidate for leader.
pub(super) struct Candidate {
    pub leases: Api<Lease>,
    pub identity: String,
    pub duration: Duration,
}

/// A Lease as it was last read.
pub(super) struct LeaseLock {
    pub name: String,
    pub lease: Option<Lease>,
    /// The last record of another holder, and when we first saw it.
    other_holder: Option<(LeaseSpec, Instant)>,
}

impl LeaseLock {
    pub(super) fn new(name: String) -> Self {
        Self { name, lease: None, other_holder: None }
    }

    /// Reads the Lease. Returns the identity of another holder whose time has not run out yet.
    pub(super) async fn look(&mut self, us: &Candidate) -> kube::Result<Option<String>> {
        self.lease = us.leases.get_opt(&self.name).await?;
        match self.lease.as_ref().and_then(|lease| lease.spec.as_ref()) {
            Some(spec) if holder(spec).is_none_or(|holder| holder == us.identity) => {
                self.other_holder = None;
            }
            Some(spec) if self.other_holder.as_ref().is_none_or(|(seen, _)| seen != spec) => {
                self.other_holder = Some((spec.clone(), Instant::now()));
            }
            // A deleted Lease is waited out too: its holder does not know yet.
            _ => {}
        }
        let is_vacant = self.vacant_at(us).is_some_and(|at| at <= Instant::now());
        let other_holder = self.other_holder.as_ref().filter(|_| !is_vacant);
        Ok(other_holder.and_then(|(spec, _)| holder(spec)).map(str::to_owned))
    }

    /// When the other holder that was last seen loses the Lease, unless it renews.
    pub(super) fn vacant_at(&self, us: &Candidate) -> Option<Instant> {
        let (spec, since) = self.other_holder.as_ref()?;
        let theirs = spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok());
        since.checked_add(theirs.map_or(us.duration, Duration::from_secs))
    }

    /// Takes or renews the Lease, if it is still as it was read.
    pub(super) async fn take(&self, us: &Candidate) -> kube::Result<()> {
        let now = Some(MicroTime(Timestamp::now()));
        let mut spec = LeaseSpec {
            holder_identity: Some(us.identity.clone()),
            lease_duration_seconds: us.duration.as_secs().try_into().ok(),
            renew_time: now.clone(),
            ..LeaseSpec::default()
        };
        if !self.is_ours(us) {
            let before = self.spec().and_then(|old| old.lease_transitions);
            spec.lease_transitions = Some(before.map_or(0, |count| count.saturating_add(1)));
            spec.acquire_time = now;
        }
        if self.lease.is_some() {
            return self.patch(us, json!(spec)).await;
        }
        let mut lease = Lease { spec: Some(spec), ..Lease::default() };
        lease.metadata.name = Some(self.name.clone());
        us.leases.create(&PostParams::default(), &lease).await.map(drop)
    }

    /// Gives the Lease up if it was read as ours, and returns whether it was.
    pub(super) async fn leave(&self, us: &Candidate) -> kube::Result<bool> {
        if self.is_ours(us) {
            self.patch(us, json!({"holderIdentity": "", "leaseDurationSeconds": 1})).await?;
        }
        Ok(self.is_ours(us))
    }

    pub(super) fn spec(&self) -> Option<&LeaseSpec> {
        self.lease.as_ref()?.spec.as_ref()
    }

    pub(super) fn version(&self) -> Option<String> {
        self.lease.as_ref()?.metadata.resource_version.clone()
    }

    fn is_ours(&self, us: &Candidate) -> bool {
        self.spec().and_then(holder) == Some(&us.identity)
    }

    async fn patch(&self, us: &Candidate, spec: Value) -> kube::Result<()> {
        let version = self.version();
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "spec": spec}));
        us.leases.patch(&self.name, &PatchParams::default(), &patch).await.map(drop)
    }
}

fn holder(spec: &LeaseSpec) -> Option<&str> {
    spec.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
