//! A virtual node for each node that runs a tenant's pods, and the lease that keeps it Ready.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use crate::conversion::node::is_ready;
use crate::conversion::service::cluster_ip;
use crate::conversion::{Gate, keys};
use crate::json::Json;
use crate::plan::{Input, KindSpec, Plan, Scope, Side, Step};

pub(crate) static NODE: KindSpec = KindSpec {
    queue: "nodes",
    scope: Scope::Special,
    super_watch: |watch| watch,
    is_dependency: true,
    ..KindSpec::upward::<Node>("nodes", plan)
};

/// A virtual node's Lease. It has the key of its node, and is renewed on a timer.
pub(crate) static LEASE: KindSpec = KindSpec {
    queue: "nodes",
    scope: Scope::Special,
    sides: &[Side::Tenant],
    tenant_watch: |watch| watch.namespace(LEASES),
    follows_tenant: false,
    in_diff: false,
    ..KindSpec::upward::<Lease>("leases", renew_lease)
};

/// vn-agent's pods or its Service, watched only under the `VNodeProvider*` feature gates.
pub(crate) static AGENTS: KindSpec = KindSpec::looked_up::<Pod>("agents");

pub(crate) const LEASES: &str = "kube-node-lease";

/// The lease duration and the renewal interval are a kubelet's defaults.
const LEASE_SECONDS: u64 = 40;
const RENEWAL: Duration = Duration::from_secs(10);

/// Whether the tenant has a real node of this name, whose own kubelet runs its pods.
pub(super) fn is_tenants_own(input: &Input<'_>, name: &str) -> Result<bool> {
    let node = input.caches.get(Side::Tenant, &NODE, &ObjectKey::cluster_scoped(name))?;
    Ok(node.is_some_and(|node| !is_virtual(&node)))
}

fn plan(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    let (key, view) = (input.key, input.original()?);
    if view.as_ref().is_some_and(|view| !is_virtual(view)) {
        return Ok(());
    }
    let is_used = input.caches.has_pods_on(&key.name)?;
    let is_idle = !is_used && view.is_some();
    plan.idle_since = is_idle.then(|| input.state.idle_since.unwrap_or(input.instant));
    let idle_for = plan.idle_since.map(|since| input.instant.saturating_duration_since(since));
    let left = idle_for.map(|time| input.config.virtual_node_linger.saturating_sub(time));
    let has_expired = left == Some(Duration::ZERO);

    match (input.caches.get(Side::Super, &NODE, key)?.filter(|_| !has_expired), view) {
        (Some(node), view) if is_used || view.is_some() => {
            let mut desired = view.as_ref().map_or(json!({}), |view| view.json.clone());
            input.config.virtual_nodes.update(
                &node,
                agent_address(input)?.as_deref(),
                &mut desired,
            );
            match view {
                Some(mut view) => {
                    plan.converge(input, (Side::Tenant, &NODE), &mut view, desired)?
                }
                None => plan.write(Side::Tenant, &NODE, Change::Create(desired)),
            }
            plan.push(Step::Enqueue(&LEASE, key.clone()));
        }
        (None, Some(view)) if has_expired || input.get_live(Side::Super, &NODE, key)?.is_none() => {
            plan.write(Side::Tenant, &NODE, Change::Delete(view.target));
            return Ok(());
        }
        _ => {}
    }
    plan.requeue_after = left.map(|left| left.max(Duration::from_millis(100)));
    Ok(())
}

/// The Lease is owned by its virtual node, and goes with it.
fn renew_lease(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    let (caches, key, name) = (input.caches, input.key, &input.key.name);
    let view = caches.get(Side::Tenant, &NODE, key)?.filter(|view| is_virtual(view));
    let node = caches.get(Side::Super, &NODE, key)?.filter(|node| is_ready(node));
    let Some(view) = node.and(view) else { return Ok(()) };

    let lease = caches.get(Side::Tenant, &LEASE, &ObjectKey::new(LEASES, name))?;
    let renewed =
        lease.as_ref().and_then(|lease| lease.text("spec.renewTime").parse::<Timestamp>().ok());
    let age =
        renewed.and_then(|renewed| Duration::try_from(input.now.duration_since(renewed)).ok());
    if let Some(age) = age.filter(|age| *age < RENEWAL) {
        plan.requeue_after = Some(RENEWAL - age);
        return Ok(());
    }
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": view.uid()});
    let desired = json!({
        "metadata": {"namespace": LEASES, "name": name, "ownerReferences": [owner]},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": MicroTime(input.now)},
    });
    let change = match lease {
        Some(lease) => Change::Patch(lease.target, desired),
        None => Change::Create(desired),
    };
    plan.write(Side::Tenant, &LEASE, change);
    plan.requeue_after = Some(RENEWAL);
    Ok(())
}

fn is_virtual(node: &Value) -> bool {
    node.label(keys::VIRTUAL_NODE) == "true"
}

/// Where vn-agent is reached, if not at the node's own addresses.
fn agent_address(input: &Input<'_>) -> Result<Option<String>> {
    let agents: Vec<_> = input.caches.each(Side::Super, &AGENTS, None).collect::<Result<_, _>>()?;
    if input.conversion().has(Gate::VNodeProviderService) {
        return Ok(agents.first().and_then(|service| cluster_ip(service)).map(str::to_owned));
    }
    let here = agents
        .iter()
        .filter(|pod| pod.text("spec.nodeName") == input.key.name && pod.has("status.podIP"));
    Ok(here.min_by_key(|pod| pod.is_terminating()).map(|pod| pod.text("status.podIP").to_owned()))
}
