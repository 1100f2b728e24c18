//! Connects, probes and drops the tenant of one cluster key.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use data_encoding::BASE64;
use k8s_openapi::ByteString;
use mc_core::ObjectKey;
use mc_core::names::{is_dns_label, is_label_value};
use mc_runtime::cache::{CacheError, Cached, Meta, Projection};
use mc_runtime::queue::Next;
use serde::Deserialize;
use tokio::time::timeout;
use tracing::info;

use super::identity::Replaced;
use super::lease::HeldByAnother;
use super::{Tenant, Tenants, identity};
use crate::api::{Kubeconfig, Tenancy};
use crate::conversion::{Refusal, keys};
use crate::key::Kind;
use crate::syncer::Syncer;
use crate::{metrics, rules};

pub(super) const DUPLICATE: &str =
    "another VirtualCluster has its cluster key; change status.clusterNamespace";

/// How long a tenant that is over the memory limit is left alone. Each try lists it again.
const SUSPENSION: Duration = Duration::from_secs(600);

/// How often a tenant is looked at while another syncer has its Lease.
const STANDING_BY: Duration = Duration::from_secs(5);

/// How often the size of a tenant is looked at while it is being listed.
const WEIGHING: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error("its objects take more than {0} MiB; have it delete some, or raise --tenant-memory-limit")]
struct TooLarge(u16);

#[derive(Clone, PartialEq)]
pub(super) struct KubeconfigSecret {
    data: BTreeMap<String, ByteString>,
    is_a_copy: bool,
}

#[derive(Deserialize)]
pub(super) struct Body {
    #[serde(default)]
    data: BTreeMap<String, ByteString>,
}

impl Projection for KubeconfigSecret {
    type Body = Body;

    fn project(meta: Meta, Body { data }: Body) -> anyhow::Result<Self> {
        Ok(Self { data, is_a_copy: meta.annotations.contains_key(keys::CLUSTER) })
    }
}

/// The VirtualCluster that has a cluster key: the one with Namespaces under it, or else the oldest.
pub(super) fn holder(
    syncer: &Syncer,
    key: &str,
) -> Result<Option<Arc<Cached<Tenancy>>>, CacheError> {
    let (homes, claimants) =
        (&syncer.host.namespaces, syncer.tenants.tenancies.list(&ObjectKey::cluster_scoped(key))?);
    let has_homes = |claimant: &ObjectKey| {
        homes
            .keys_in(key)
            .iter()
            .flat_map(|home| homes.list(home))
            .flatten()
            .any(|home| home.owner == *claimant)
    };
    Ok(claimants.into_iter().min_by_key(|claimant| {
        (!has_homes(&claimant.target.key), claimant.created.clone(), claimant.target.key.clone())
    }))
}

pub(super) async fn reconcile(syncer: Arc<Syncer>, key: ObjectKey) -> anyhow::Result<Next> {
    let (tenants, holder) = (&syncer.tenants, holder(&syncer, &key.name)?);
    for other in
        tenants.tenancies.list(&key)?.iter().filter(|other| {
            holder.as_ref().is_some_and(|holder| holder.target.uid != other.target.uid)
        })
    {
        tenants
            .warn(
                &syncer,
                &other.target,
                &Refusal { reason: "DuplicateKey", message: DUPLICATE.to_owned() },
            )
            .await;
    }
    // Any phase between Running and Error changes nothing.
    let is_connected = |tenancy: &Cached<Tenancy>| {
        tenants
            .get(&key.name)
            .is_some_and(|tenant| tenant.virtual_cluster.uid == tenancy.target.uid)
    };
    let wanted = holder.filter(|tenancy| {
        syncer.options.selects(&tenancy.labels)
            && !tenancy.is_stopped()
            && (tenancy.phase == "Running" || is_connected(tenancy))
    });
    let outcome = match &wanted {
        Some(tenancy) => serve(&syncer, &key, tenancy).await,
        None => {
            tenants.secrets.release(&key, |_| false);
            tenants.disconnect(&key.name);
            Ok(Next::WhenWoken)
        }
    };
    tenants
        .publishing
        .wake(ObjectKey::new(&syncer.options.vn_agent_namespace_name.namespace, super::CONFIG_MAP));
    let problem = outcome.as_ref().err().map(|error| format!("{error:#}"));
    let is_news = tenants.set_problem(&key.name, problem.clone());
    if let Some((tenancy, message)) = wanted.zip(problem) {
        syncer.writer.warn(&tenants.tenancies, &tenancy.target, "ClusterUnHealth", &message).await;
        if outcome.as_ref().is_err_and(|error| error.is::<TooLarge>())
            && !syncer.writer.is_dry_run()
        {
            tracing::warn!(tenant = key.name, "suspended: {message}");
            return Ok(Next::After(SUSPENSION));
        }
        if outcome.as_ref().is_err_and(|error| error.is::<HeldByAnother>())
            && !syncer.writer.is_dry_run()
        {
            if is_news {
                tracing::warn!(tenant = key.name, "standing by: {message}");
            }
            return Ok(Next::After(STANDING_BY));
        }
    }
    outcome.with_context(|| format!("the tenant {} is not synced", key.name))
}

async fn serve(
    syncer: &Arc<Syncer>,
    key: &ObjectKey,
    tenancy: &Cached<Tenancy>,
) -> anyhow::Result<Next> {
    let (tenants, began) = (&syncer.tenants, Instant::now());
    ensure!(
        is_dns_label(&key.name) && is_label_value(&tenancy.tenant.name),
        "its cluster key must be a DNS label, and its name at most 63 characters; set status.clusterNamespace, or rename it"
    );
    let connected =
        tenants.get(&key.name).filter(|tenant| tenant.conversion.tenant == tenancy.tenant);
    if connected.is_none() {
        tenants.disconnect(&key.name);
    }
    let tenant = match (kubeconfig(tenants, key, tenancy).await, connected) {
        (Ok(kubeconfig), Some(tenant)) if tenant.kubeconfig == kubeconfig => tenant,
        (kubeconfig, connected) => match (
            async { Tenant::connect(syncer, tenancy, kubeconfig?).await }
                .await
                .context("cannot use its kubeconfig"),
            connected,
        ) {
            (Ok(tenant), _) => {
                let tenant = Arc::new(tenant);
                tenants.connected.lock().insert(key.name.clone(), Arc::clone(&tenant));
                tenant
            }
            // The last good one goes on for as long as it works.
            (Err(error), Some(tenant)) => {
                let message = format!("{error:#}; the earlier one stays in use");
                tenants
                    .warn(syncer, &tenancy.target, &Refusal { reason: "BadKubeconfig", message })
                    .await;
                tenant
            }
            (Err(error), None) => return Err(error),
        },
    };
    if let Err(error) = examine(syncer, tenancy, &tenant).await {
        tenant.set_live(false);
        // The next connection is held against the identity that the super cluster has on record.
        if error.is::<TooLarge>() || error.is::<Replaced>() {
            tenants.disconnect(&key.name);
        }
        return Err(error);
    }
    let (was_live, interval) = (tenant.set_live(true), syncer.options.check_interval);
    if !was_live {
        info!(tenant = key.name, "syncing");
        tenants.collecting.wake(tenancy.target.key.clone());
    }
    let mut checked = tenant.checked.lock();
    if !was_live || checked.elapsed() >= interval {
        *checked = Instant::now();
        syncer.wake_all(&tenant);
        metrics::SCANS
            .with_label_values(&["TenantControlPlane"])
            .observe(began.elapsed().as_secs_f64());
    }
    Ok(Next::After(interval.saturating_sub(checked.elapsed())))
}

/// Waits until `tenant` has answered, is who it should be, is ours to serve, and is listed.
async fn examine(
    syncer: &Syncer,
    tenancy: &Cached<Tenancy>,
    tenant: &Tenant,
) -> anyhow::Result<()> {
    let mut listed = std::pin::pin!(async {
        tenant.remote.probe().await?;
        let (uid, host) = (tenant.identity.confirm().await?, identity::of_super(syncer).await?);
        ensure!(
            uid != host,
            "its kubeconfig leads to the super cluster itself; give it that of the tenant's control plane"
        );
        let check = async || {
            if tenant.is_live() { Ok(()) } else { identity::check(syncer, tenant, uid).await }
        };
        // Not even the Lease is written in the wrong control plane.
        check().await?;
        let stop = || _ = tenant.set_live(false);
        tokio::try_join!(tenant.lease.hold(syncer, tenancy, &host, stop), tenant.remote.synced())?;
        check().await
    });
    loop {
        let outcome = timeout(WEIGHING, &mut listed).await;
        ensure!(!tenant.is_too_large(syncer), TooLarge(syncer.options.tenant_memory_limit));
        if let Ok(outcome) = outcome {
            return outcome;
        }
    }
}

pub(super) async fn kubeconfig(
    tenants: &Tenants,
    reader: &ObjectKey,
    tenancy: &Tenancy,
) -> anyhow::Result<String> {
    tenants.secrets.release(
        reader,
        |kept| matches!(&tenancy.kubeconfig, Kubeconfig::Secret { key, .. } if key == kept),
    );
    let bytes = match &tenancy.kubeconfig {
        Kubeconfig::Base64(text) => {
            let text = String::from_iter(text.split_whitespace());
            BASE64
                .decode(text.as_bytes())
                .ok()
                .with_context(|| format!("the annotation {} is not base64", keys::KUBECONFIG))?
        }
        Kubeconfig::Secret { key, field } => {
            let secret = tenants
                .secrets
                .get(reader, key)
                .await?
                .with_context(|| format!("there is no Secret {key}"))?;
            // The tenant `a` with a namespace `b` could otherwise choose the kubeconfig of `a-b`.
            ensure!(!secret.is_a_copy, "the Secret {key} is another tenant's");
            secret
                .data
                .get(*field)
                .with_context(|| format!("the Secret {key} has no field {field}"))?
                .0
                .clone()
        }
    };
    String::from_utf8(bytes).ok().context("it is not UTF-8")
}

impl Tenants {
    pub(super) fn disconnect(&self, key: &str) {
        let Some(tenant) = self.connected.lock().remove(key) else { return };
        info!(tenant = key, "no longer syncing");
        tenant.set_live(false);
        metrics::forget(key, rules::kinds().chain([Kind::Namespace, Kind::Pod]));
    }

    /// Returns whether it is news.
    fn set_problem(&self, key: &str, problem: Option<String>) -> bool {
        let mut problems = self.problems.lock();
        let is_news = problems.get(key) != problem.as_ref();
        match problem {
            Some(problem) => problems.insert(key.to_owned(), problem),
            None => problems.remove(key),
        };
        for (status, count) in [("health", self.all_live().len()), ("unhealth", problems.len())] {
            metrics::HEALTH.with_label_values(&[status]).set(count.try_into().unwrap_or(i64::MAX));
        }
        is_news
    }
}
