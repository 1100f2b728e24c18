//! The conditions of a VirtualCluster.

use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cached, NameOr};
use mc_runtime::queue::Action;
use mc_runtime::writer::Change;
use serde_json::json;

use super::Tenants;
use super::connection::Connection;
use crate::api::condition::{ACCEPTED, CONTROL_PLANE, ISOLATED, MIRRORED, READY, SHARING, STABLE};
use crate::api::{ClusterKey, Condition, VirtualClusterInfo, phase};
use crate::cluster::Caches;
use crate::conversion::service::cluster_ip;
use crate::kinds::endpoints::api_server;
use crate::kinds::isolation::{ISOLATION, PER_NAMESPACE};
use crate::kinds::service::{SERVICE, ranges};
use crate::plan::{Lookup, Side};
use crate::policy::NetworkIsolation;

const ALL: [&str; 7] = [READY, ACCEPTED, CONTROL_PLANE, MIRRORED, STABLE, ISOLATED, SHARING];

/// Whether a condition holds, and its message. `None` leaves it as it is.
pub(super) type Finding = Option<(bool, String)>;

pub(super) async fn reconcile(tenants: Arc<Tenants>, key: ClusterKey) -> Result<Action> {
    for virtual_cluster in tenants.virtual_clusters.list(&NameOr::Key(key.clone()))? {
        // The status is vc-manager's alone until the control plane runs.
        let has_run = virtual_cluster.phase == phase::RUNNING
            || virtual_cluster.conditions.iter().any(is_ours);
        if tenants.writer.is_dry_run()
            || virtual_cluster.is_terminating
            || !has_run
            || !tenants.options.selects(&virtual_cluster.labels)
        {
            continue;
        }
        let mut all = virtual_cluster.conditions.clone();
        let tenant = tenants.live(&key.0);
        match tenant.filter(|it| it.config.virtual_cluster.uid == virtual_cluster.target.uid) {
            Some(tenant) => {
                set(&mut all, READY, Some((true, "Its objects are synced.".to_owned())));
                set(&mut all, MIRRORED, mirrored(tenants.caches(&tenant))?);
                set(&mut all, STABLE, stable(&tenants, &tenant)?);
                set(&mut all, ISOLATED, isolated(tenants.caches(&tenant))?);
                set(&mut all, SHARING, tenant.addons.finding());
                all.retain(|it| it.kind() != SHARING || !tenant.config.sharing.is_empty());
            }
            None => set(&mut all, READY, tenants.problem(&virtual_cluster).map(|why| (false, why))),
        }
        sort(&mut all);
        if json!(all) != json!(virtual_cluster.conditions) {
            // A missing type alone is no reason to write, since the CRD may prune it again.
            for ours in all.iter_mut().filter(|it| is_ours(it)) {
                ours.kind = Some(ours.kind().to_owned());
            }
            tenants
                .writer
                .apply(&tenants.virtual_clusters, replace(&virtual_cluster, &all))
                .await?;
        }
    }
    Ok(Action::AwaitChange)
}

/// The change that removes our conditions, if it has any.
pub(super) fn removal(virtual_cluster: &Cached<VirtualClusterInfo>) -> Option<Change> {
    let others =
        Vec::from_iter(virtual_cluster.conditions.iter().filter(|it| !is_ours(it)).cloned());
    (others.len() < virtual_cluster.conditions.len()).then(|| replace(virtual_cluster, &others))
}

fn replace(virtual_cluster: &Cached<VirtualClusterInfo>, all: &[Condition]) -> Change {
    Change::PatchStatus(virtual_cluster.target.clone(), json!({"conditions": all}))
}

/// Every cluster has the Service `kubernetes`, and its copy never gets the same IP by asking. So it
/// shows whether the tenant's Services can take their copies' IPs.
fn mirrored(caches: Caches<'_>) -> Result<Finding> {
    let (config, key) = (&caches.tenant.config, api_server());
    if !config.mirrors_service_ips {
        let why = "The IPs that its Services show are not routed; turn mirrorServiceIPs on.";
        return Ok(Some((false, why.to_owned())));
    }
    let original = caches.get(Side::Tenant, &SERVICE, &key)?;
    let copy = caches.get(Side::Super, &SERVICE, &config.copy_key(&SERVICE, &key))?;
    if original.zip(copy).is_some_and(|(ours, theirs)| cluster_ip(&ours) == cluster_ip(&theirs)) {
        return Ok(Some((true, "Its Services can take the IPs that work.".to_owned())));
    }
    let state = caches.state(&SERVICE, &key);
    let blocked = state.blocked.filter(|_| !state.has_failed);
    Ok(blocked.map(|(_, why)| {
        (false, format!("The Service {key} has an IP that is not routed, since {why}."))
    }))
}

/// Whether a Service gets the IP that works when it is created.
fn stable(tenants: &Tenants, tenant: &Connection) -> Result<Finding> {
    let is_older = |side| ranges::of(&tenants.caches(tenant), side).map(|all| all.is_empty());
    let fix = match (&tenants.webhook, tenant.registration.reachability.is_reached()) {
        _ if !tenant.config.mirrors_service_ips => None,
        _ if is_older(Side::Super)? => {
            Some("upgrade the super cluster to 1.33 or later".to_owned())
        }
        _ if is_older(Side::Tenant)? => {
            Some("upgrade its control plane to 1.33 or later".to_owned())
        }
        (None, _) => Some("turn webhook.enabled on".to_owned()),
        (Some(server), Some(false)) => {
            Some(format!("its API server cannot reach {}, so allow that traffic", server.origin))
        }
        (Some(_), Some(true)) => None,
        (Some(_), None) => return Ok(None),
    };
    Ok(Some(match fix {
        Some(fix) => (false, format!("A Service's IP may change just after it is created; {fix}.")),
        None => (true, "Its Services keep the IPs that they are created with.".to_owned()),
    }))
}

fn isolated(caches: Caches<'_>) -> Result<Finding> {
    let (config, mut all) = (&caches.tenant.config, Vec::new());
    for namespace in caches.tenant_namespaces() {
        for key in PER_NAMESPACE.map(|name| ObjectKey::new(&namespace, name)) {
            if let Some((_, why)) = caches.state(&ISOLATION, &key).blocked {
                return Ok(Some((false, format!("The NetworkPolicy {key} is missing: {why}"))));
            }
        }
        all.push(caches.is_isolated(&config.conversion.super_namespace(&namespace))?);
    }
    let is_isolated = all.iter().all(|it| *it);
    let message = match config.policy.network_isolation {
        _ if all.is_empty() => return Ok(None),
        _ if is_isolated => {
            "If the network plugin enforces NetworkPolicies, other tenants' pods reach only the ports that it publishes."
        }
        NetworkIsolation::None => {
            "Other tenants' pods can reach its pods, since networkIsolation is none."
        }
        _ => {
            "It was adopted, so other tenants' pods can still reach its pods; set its networkIsolation to all."
        }
    };
    Ok(Some((is_isolated, message.to_owned())))
}

/// The order must not depend on which was found first.
pub(super) fn sort(all: &mut [Condition]) {
    all.sort_by_key(|it| ALL.iter().position(|kind| *kind == it.kind()));
}

pub(super) fn set(all: &mut Vec<Condition>, kind: &str, finding: Finding) {
    let Some((holds, message)) = finding else { return };
    let new = Condition {
        kind: Some(kind.to_owned()),
        status: if holds { "True" } else { "False" }.to_owned(),
        reason: Some(if holds { kind.to_owned() } else { format!("Not{kind}") }),
        message: Some(message),
        last_transition_time: Some(Time(Timestamp::now())),
    };
    match all.iter_mut().find(|old| old.kind() == kind) {
        Some(old) if *old == new => old.message = new.message,
        Some(old) => *old = new,
        None => all.push(new),
    }
}

fn is_ours(condition: &Condition) -> bool {
    ALL.contains(&condition.kind())
}
