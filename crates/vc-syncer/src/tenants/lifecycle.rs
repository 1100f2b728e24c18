//! Connects, probes and drops the tenant of one cluster key.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use data_encoding::BASE64;
use k8s_openapi::ByteString;
use mc_core::names::{is_dns_label, is_label_value};
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{CacheError, Cached, Meta, NameOr, Projection};
use mc_runtime::queue::Action;
use serde::Deserialize;
use tokio::time::{Instant, timeout};
use tracing::info;

use super::connection::Connection;
use super::lease::HeldByAnother;
use super::{Tenants, identity};
use crate::api::{AUTHORITIES, ClusterKey, Kubeconfig, VirtualClusterInfo, phase};
use crate::cluster::identity::Replaced;
use crate::conversion::keys;
use crate::metrics;

pub(super) const DUPLICATE: &str =
    "another VirtualCluster has its cluster key; change status.clusterNamespace";

/// How long a tenant that is over the memory limit is left alone. Each try lists it again.
const SUSPENSION: Duration = Duration::from_secs(600);

/// How often a tenant is reconciled while another syncer has its Lease.
const STANDING_BY: Duration = Duration::from_secs(5);

/// How often a tenant's size is checked while it is being listed.
const SIZE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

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
    type Index = ObjectKey;

    fn project(meta: Meta, Body { data }: Body) -> anyhow::Result<Self> {
        Ok(Self { data, is_a_copy: meta.annotations.contains_key(keys::CLUSTER) })
    }
}

/// The VirtualCluster that has a cluster key: the one with Namespaces under it, or else the oldest.
pub(super) fn holder(
    tenants: &Tenants,
    key: &str,
) -> Result<Option<Arc<Cached<VirtualClusterInfo>>>, CacheError> {
    let super_cluster = &tenants.super_cluster;
    let claimants = tenants.virtual_clusters.list(&NameOr::Key(ClusterKey(key.to_owned())))?;
    let has_namespaces = |claimant: &ObjectKey| {
        let mut own = super_cluster.namespaces_of(claimant).into_iter().flatten();
        own.any(|it| it.cluster == key || (it.is_root && it.target.key.name == key))
    };
    Ok(claimants.into_iter().min_by_key(|claimant| {
        (
            !has_namespaces(&claimant.target.key),
            claimant.created.clone(),
            claimant.target.key.clone(),
        )
    }))
}

pub(super) async fn reconcile(tenants: Arc<Tenants>, key: ClusterKey) -> anyhow::Result<Action> {
    let holder = holder(&tenants, &key.0)?;
    for other in
        tenants.virtual_clusters.list(&NameOr::Key(key.clone()))?.iter().filter(|other| {
            holder.as_ref().is_some_and(|holder| holder.target.uid != other.target.uid)
        })
    {
        tenants
            .warn(&other.target, &Warning { reason: "DuplicateKey", message: DUPLICATE.to_owned() })
            .await;
    }
    // A tenant connects in phase Running. A phase that does not stop it changes nothing.
    let is_connected = |virtual_cluster: &Cached<VirtualClusterInfo>| {
        tenants
            .get(&key.0)
            .is_some_and(|tenant| tenant.config.virtual_cluster.uid == virtual_cluster.target.uid)
    };
    let wanted = holder.filter(|virtual_cluster| {
        tenants.options.selects(&virtual_cluster.labels)
            && !virtual_cluster.is_stopped()
            && (virtual_cluster.phase == phase::RUNNING || is_connected(virtual_cluster))
    });
    let outcome = match &wanted {
        Some(virtual_cluster) => serve(&tenants, &key, virtual_cluster).await,
        None => {
            tenants.secrets.release(&key, |_| false);
            tenants.disconnect(&key.0);
            Ok(Action::AwaitChange)
        }
    };
    tenants
        .publishing
        .enqueue(ObjectKey::new(&tenants.options.vn_agent_namespace_name.namespace, AUTHORITIES));
    let problem = outcome.as_ref().err().map(|error| format!("{error:#}"));
    let is_news = tenants.set_problem(&key.0, problem.clone());
    tenants.reporting.enqueue(key.clone());
    if let Some((virtual_cluster, message)) = wanted.zip(problem) {
        tenants
            .writer
            .raise_event(
                &tenants.virtual_clusters,
                &virtual_cluster.target,
                &Warning::new("ClusterUnHealth", &message),
            )
            .await;
        if outcome.as_ref().is_err_and(|error| error.is::<TooLarge>())
            && !tenants.writer.is_dry_run()
        {
            tracing::warn!(tenant = key.0, "suspended: {message}");
            return Ok(Action::Requeue(SUSPENSION));
        }
        if outcome.as_ref().is_err_and(|error| error.is::<HeldByAnother>())
            && !tenants.writer.is_dry_run()
        {
            if is_news {
                tracing::warn!(tenant = key.0, "standing by: {message}");
            }
            return Ok(Action::Requeue(STANDING_BY));
        }
    }
    outcome.with_context(|| format!("the tenant {} is not synced", key.0))
}

async fn serve(
    tenants: &Arc<Tenants>,
    key: &ClusterKey,
    virtual_cluster: &Cached<VirtualClusterInfo>,
) -> anyhow::Result<Action> {
    let began = Instant::now();
    ensure!(
        is_dns_label(&key.0) && is_label_value(&virtual_cluster.tenant.name),
        "its cluster key must be a DNS label, and its name at most 63 characters; set status.clusterNamespace, or rename it"
    );
    let connected = tenants
        .get(&key.0)
        .filter(|tenant| tenant.config.conversion.tenant == virtual_cluster.tenant);
    if connected.is_none() {
        tenants.disconnect(&key.0);
    }
    let tenant = match (kubeconfig(tenants, key, virtual_cluster).await, connected) {
        (Ok(kubeconfig), Some(tenant)) if tenant.kubeconfig == kubeconfig => tenant,
        (kubeconfig, connected) => match (
            async { Connection::open(tenants, virtual_cluster, kubeconfig?).await }
                .await
                .context("cannot use its kubeconfig"),
            connected,
        ) {
            (Ok(tenant), _) => {
                let tenant = Arc::new(tenant);
                tenants.connected.lock().insert(key.0.clone(), Arc::clone(&tenant));
                tenant
            }
            // The last good kubeconfig stays in use for as long as it works.
            (Err(error), Some(tenant)) => {
                let message = format!("{error:#}; the earlier one stays in use");
                tenants
                    .warn(&virtual_cluster.target, &Warning { reason: "BadKubeconfig", message })
                    .await;
                tenant
            }
            (Err(error), None) => return Err(error),
        },
    };
    if let Err(error) = await_ready(tenants, virtual_cluster, &tenant).await {
        tenant.set_live(false);
        // A new connection will be checked against the identity on record in the super cluster.
        if error.is::<TooLarge>() || error.is::<Replaced>() {
            tenants.disconnect(&key.0);
        }
        return Err(error);
    }
    let (was_live, interval) = (tenant.set_live(true), tenants.options.check_interval);
    if !was_live {
        info!(tenant = key.0, "syncing");
        tenants.collecting.enqueue(virtual_cluster.target.key.clone());
    }
    let mut checked = tenant.checked.lock();
    if !was_live || checked.at.elapsed() >= interval {
        checked.at = Instant::now();
        tenants.registering.enqueue(key.clone());
        tenants.installing.enqueue(key.clone());
        match was_live {
            true => checked.repeat(&tenants.router, tenants.caches(&tenant)),
            false => tenants.router.enqueue_all(tenants.caches(&tenant)),
        }
        metrics::SCANS
            .with_label_values(&["TenantControlPlane"])
            .observe(began.elapsed().as_secs_f64());
    }
    Ok(Action::Requeue(interval.saturating_sub(checked.at.elapsed())))
}

/// Waits until `tenant` answers, has the right identity, has our Lease, and has synced caches.
async fn await_ready(
    tenants: &Tenants,
    virtual_cluster: &Cached<VirtualClusterInfo>,
    tenant: &Connection,
) -> anyhow::Result<()> {
    let mut listed = std::pin::pin!(async {
        tenant.remote.probe().await?;
        let (uid, host) = (tenant.identity.confirm().await?, identity::of_super(tenants).await?);
        ensure!(
            uid != host,
            "its kubeconfig leads to the super cluster itself; give it that of the tenant's control plane"
        );
        let check = async || {
            if tenant.is_live() { Ok(()) } else { identity::check(tenants, tenant, uid).await }
        };
        // Check first, so that not even the Lease is written to the wrong control plane.
        check().await?;
        let stop = || _ = tenant.set_live(false);
        tokio::try_join!(
            tenant.lease.hold(tenants, virtual_cluster, &host, stop),
            tenant.remote.synced()
        )?;
        if !tenant.is_live() {
            tenants.super_cluster.synced().await;
        }
        check().await
    });
    loop {
        let outcome = timeout(SIZE_CHECK_INTERVAL, &mut listed).await;
        ensure!(!tenant.is_too_large(tenants), TooLarge(tenants.options.tenant_memory_limit));
        if let Ok(outcome) = outcome {
            return outcome;
        }
    }
}

pub(super) async fn kubeconfig(
    tenants: &Tenants,
    reader: &ClusterKey,
    virtual_cluster: &VirtualClusterInfo,
) -> anyhow::Result<String> {
    tenants.secrets.release(
        reader,
        |kept| matches!(&virtual_cluster.kubeconfig, Kubeconfig::Secret { key, .. } if key == kept),
    );
    let bytes = match &virtual_cluster.kubeconfig {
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
        metrics::forget(key, self.options.kinds());
    }

    /// Records a tenant's problem, and returns whether it has changed.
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
