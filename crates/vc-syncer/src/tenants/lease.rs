//! One syncer at a time serves a tenant. A second, in a restored or cloned super cluster or in
//! another one, would delete every pod that it has no copy of.
//!
//! A Lease in the tenant names the super cluster, the process and its term as the leader. A cloned
//! super cluster has the identity of its source. So unless we have seen the holder's term end, we
//! must ask to tell a live clone from our predecessor: a newcomer annotates the Lease, and a live
//! holder answers by renewing it. The Lease is not renewed otherwise.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{Cache, Cached};
use mc_runtime::remote::Remote;
use mc_runtime::writer::Change;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::Tenants;
use crate::api::VirtualClusterInfo;
use crate::conversion::keys;
use crate::json::Json;
use crate::kinds::node::{LEASE, LEASES};
use crate::object::{CachedObject, Object};
use crate::plan::Side;

/// The Lease's name ends in its format version. It is among the nodes' leases, and shares their
/// watch.
pub(super) const NAME: &str = "vc-syncer-v1";

/// How long a holder in our own super cluster has to answer, if leader election sets no deadline.
pub(super) const BRIEF_SILENCE: Duration = Duration::from_secs(2);

/// How long any other holder has to answer, at least. It outlasts a change of leader there.
const LONG_SILENCE: Duration = Duration::from_secs(30);

/// How long after an answer the holder is asked again.
const ASK_AGAIN: Duration = Duration::from_secs(10);

const POLL: Duration = Duration::from_millis(250);

static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

#[derive(Debug, thiserror::Error)]
#[error(
    "another syncer has its Lease, so nothing is synced or deleted; stop one of the two syncers, or if the other is gone for good, run `kubectl -n {LEASES} delete lease {NAME}` in the tenant"
)]
pub(super) struct HeldByAnother;

pub(super) struct Lease {
    leases: Cache<CachedObject>,
    challenge: Mutex<Option<Challenge>>,
}

/// What has come of asking the holder.
struct Challenge {
    began: Instant,
    /// How long this super cluster's earlier processes had been standing by when this began.
    inherited: Option<Duration>,
    /// The Lease's spec as it was last read. Only a holder changes that.
    spec: Value,
    /// When the unanswered challenge was sent.
    asked: Option<Instant>,
    answered: Option<Instant>,
}

/// Where the holder runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    /// In this super cluster, or in one that shares its identity.
    Here,
    /// In the super cluster that this one's Namespaces were restored from.
    Source,
    Elsewhere,
}

impl Lease {
    pub(super) fn of(remote: &Remote) -> Self {
        Self { leases: remote.reader(LEASE.watch(Side::Tenant)), challenge: Mutex::default() }
    }

    /// Takes or keeps the Lease for the super cluster `host`. If another process holds it,
    /// `on_loss` is called before any waiting.
    pub(super) async fn hold(
        &self,
        tenants: &Tenants,
        virtual_cluster: &Cached<VirtualClusterInfo>,
        host: &str,
        on_loss: impl Fn(),
    ) -> Result<()> {
        let terms = &tenants.terms;
        let process = format!("{host}/{:016x}/", *PROCESS);
        let ours = format!("{process}{}", terms.current());
        let mut challenge = self.challenge.lock().await;
        let lease = loop {
            let Some(lease) = self.fetch().await? else { break None };
            let holder = lease.text("spec.holderIdentity");
            if holder.starts_with(&process) {
                *challenge = None;
                return self.answer(tenants, virtual_cluster, lease, &ours).await;
            }
            on_loss();
            let origin = match holder.split('/').next() {
                Some(cluster) if cluster == host => Origin::Here,
                _ if tenants
                    .super_cluster
                    .tenant_namespaces(&virtual_cluster.tenant.key)
                    .is_empty() =>
                {
                    Origin::Elsewhere
                }
                _ => Origin::Source,
            };
            if tenants.writer.is_dry_run() {
                let is_standing_by = standing_by_for(virtual_cluster, host).is_some();
                ensure!(origin == Origin::Here && !is_standing_by, HeldByAnother);
                return Ok(());
            }
            if origin == Origin::Here
                && holder.split('/').nth(2).is_some_and(|term| terms.has_ended(term))
            {
                break Some(lease);
            }
            let inherited = standing_by_for(virtual_cluster, host);
            let challenge = challenge.get_or_insert_with(|| Challenge::new(&lease, inherited));
            if self.ask(tenants, &lease, challenge, origin).await? {
                break Some(lease);
            }
            if challenge.answered.is_some()
                && inherited.is_none()
                && !virtual_cluster.is_terminating
            {
                note_standing_by(
                    tenants,
                    virtual_cluster,
                    Some(format!("{host} {}", Timestamp::now())),
                )
                .await?;
            }
            if origin != Origin::Here || challenge.alive_for().is_some() {
                bail!(HeldByAnother);
            }
            sleep(POLL).await;
        };
        if standing_by_for(virtual_cluster, host).is_some() && !tenants.writer.is_dry_run() {
            note_standing_by(tenants, virtual_cluster, None).await?;
        }
        *challenge = None;
        self.renew(tenants, lease, &ours).await
    }

    /// Deletes the Lease, which leaves the tenant free for any super cluster.
    pub(super) async fn delete(&self, tenants: &Tenants) -> Result<()> {
        let Some(lease) = self.fetch().await? else { return Ok(()) };
        tenants.writer.apply(&self.leases, Change::Delete(lease.target)).await.map(drop)
    }

    async fn fetch(&self) -> Result<Option<Object>> {
        Ok(self.leases.fetch(&key()).await?.as_ref().map(Object::of))
    }

    /// Challenges the holder when that is due. Returns whether the holder counts as gone.
    async fn ask(
        &self,
        tenants: &Tenants,
        lease: &Object,
        challenge: &mut Challenge,
        origin: Origin,
    ) -> Result<bool> {
        if challenge.spec != lease["spec"] {
            challenge.spec = lease["spec"].clone();
            challenge.answered = Some(Instant::now());
            challenge.asked = None;
        }
        if let Some(asked) = challenge.asked.filter(|_| is_challenged(lease)) {
            return Ok(silence_timeout(origin, challenge.alive_for(), tenants.answer_time)
                .is_some_and(|time| asked.elapsed() >= time));
        }
        if challenge.answered.is_none_or(|answered| answered.elapsed() >= ASK_AGAIN) {
            let patch = json!({"metadata": {"annotations": {keys::CHALLENGED: Timestamp::now()}}});
            tenants.writer.apply(&self.leases, Change::Patch(lease.target.clone(), patch)).await?;
            challenge.asked = Some(Instant::now());
        }
        Ok(false)
    }

    async fn answer(
        &self,
        tenants: &Tenants,
        virtual_cluster: &Cached<VirtualClusterInfo>,
        lease: Object,
        ours: &str,
    ) -> Result<()> {
        if !is_challenged(&lease) {
            return Ok(());
        }
        self.renew(tenants, Some(lease), ours).await?;
        let message = "a second syncer asks for this tenant, and is kept waiting; look for a copy of this VirtualCluster in another super cluster, or for tenant selectors that overlap";
        let twin = Warning { reason: "DuplicateSyncer", message: message.to_owned() };
        tenants.warn(&virtual_cluster.target, &twin).await;
        Ok(())
    }

    async fn renew(&self, tenants: &Tenants, lease: Option<Object>, ours: &str) -> Result<()> {
        // The Lease is bookkeeping, so a dry run does not show it as a change.
        if tenants.writer.is_dry_run() {
            return Ok(());
        }
        let spec = json!({"holderIdentity": ours, "renewTime": MicroTime(Timestamp::now())});
        let change = match lease {
            Some(lease) => Change::Patch(
                lease.target,
                json!({"metadata": {"annotations": {keys::CHALLENGED: null}}, "spec": spec}),
            ),
            None => Change::Create(
                json!({"metadata": {"namespace": LEASES, "name": NAME}, "spec": spec}),
            ),
        };
        tenants.writer.apply(&self.leases, change).await.map(drop)
    }
}

impl Challenge {
    fn new(lease: &Value, inherited: Option<Duration>) -> Self {
        Self {
            began: Instant::now(),
            inherited,
            spec: lease["spec"].clone(),
            asked: None,
            answered: None,
        }
    }

    /// For how long the holder has been answering, if it ever has.
    fn alive_for(&self) -> Option<Duration> {
        let own = self.answered.map(|answered| answered - self.began);
        own.into_iter().chain(self.inherited).reduce(Duration::saturating_add)
    }
}

/// How long the super cluster `host` has stood by. This is stored on the VirtualCluster, or a
/// restarted clone would take the tenant at the holder's next brief absence.
fn standing_by_for(virtual_cluster: &VirtualClusterInfo, host: &str) -> Option<Duration> {
    let since: Timestamp =
        virtual_cluster.standing_by.as_ref()?.strip_prefix(host)?.trim().parse().ok()?;
    Some(Timestamp::now().duration_since(since).try_into().unwrap_or_default())
}

async fn note_standing_by(
    tenants: &Tenants,
    virtual_cluster: &Cached<VirtualClusterInfo>,
    note: Option<String>,
) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {keys::STANDING_BY: note}}});
    tenants
        .writer
        .apply(&tenants.virtual_clusters, Change::Patch(virtual_cluster.target.clone(), patch))
        .await
        .map(drop)
}

fn key() -> ObjectKey {
    ObjectKey::new(LEASES, NAME)
}

fn is_challenged(lease: &Value) -> bool {
    !lease.annotation(keys::CHALLENGED).is_empty()
}

/// How long a holder must be silent before it is taken for gone, if ever. One that has answered for
/// days must not lose its tenant to an outage of minutes.
fn silence_timeout(
    origin: Origin,
    alive_for: Option<Duration>,
    answer_time: Duration,
) -> Option<Duration> {
    match (origin, alive_for) {
        (Origin::Elsewhere, _) => None,
        (Origin::Here, None) => Some(answer_time),
        (_, alive_for) => Some(LONG_SILENCE.max(alive_for.unwrap_or_default())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longer_a_holder_has_answered_the_longer_it_may_be_silent() {
        for (origin, alive_for, expected) in [
            (Origin::Here, None, Some(10)),
            (Origin::Here, Some(0), Some(30)),
            (Origin::Here, Some(86_400), Some(86_400)),
            (Origin::Source, None, Some(30)),
            (Origin::Source, Some(600), Some(600)),
            (Origin::Elsewhere, None, None),
        ] {
            let [alive_for, expected] = [alive_for, expected].map(|it| it.map(Duration::from_secs));
            assert_eq!(
                silence_timeout(origin, alive_for, Duration::from_secs(10)),
                expected,
                "{origin:?} {alive_for:?}"
            );
        }
    }
}
