//! A virtual node for each node that runs a tenant's pods, and the lease that keeps it Ready.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use mc_runtime::queue::Next;
use mc_runtime::writer::Change;
use serde_json::json;
use serde_json::value::to_raw_value;

use crate::conversion::node::is_ready;
use crate::conversion::service::cluster_ip;
use crate::conversion::{Gate, keys};
use crate::held::{Fields, Held, Holder, Object, Objects};
use crate::json::Json;
use crate::key::Kind;
use crate::pods::placement;
use crate::run::{Run, Side};
use crate::syncer::Syncer;
use crate::tenants::Tenant;

pub(crate) const LEASES: &str = "kube-node-lease";

/// As a kubelet has it.
const LEASE_SECONDS: u64 = 40;
const RENEWAL: Duration = Duration::from_secs(10);

/// A Node without its lists of images and volumes, which are most of it.
#[derive(Clone, PartialEq)]
pub(crate) struct Node(Held);

impl Projection for Node {
    type Body = Fields;

    fn project(mut meta: Meta, mut fields: Fields) -> anyhow::Result<Self> {
        if let Some(status) = fields.get_mut("status") {
            let mut parts: Fields = serde_json::from_str(status.get())?;
            parts.retain(|name, _| {
                !["images", "volumesInUse", "volumesAttached"].contains(&name.as_str())
            });
            *status = to_raw_value(&parts)?;
        }
        meta.annotations.clear();
        Held::new(&meta, fields).map(Self)
    }

    fn weight(&self) -> usize {
        self.0.weight()
    }
}

impl Holder for Node {
    fn held(&self) -> &Held {
        &self.0
    }
}

/// The pods that `tenant` has on a node have changed, which mostly leaves its virtual node as it is.
pub(crate) fn on_use(syncer: &Syncer, tenant: &Tenant, place: &ObjectKey) {
    let node = ObjectKey::cluster_scoped(&place.name);
    if syncer.host.pods.has(place) && tenant.nodes.has(&node) {
        tenant.notes.in_use(&node.name);
    } else {
        syncer.wake(tenant, Kind::Node, node);
    }
}

/// Whether `tenant` has a node of this name that is not virtual. Its pods are its kubelet's business.
pub(crate) fn is_tenants_own(tenant: &Tenant, node: &str) -> anyhow::Result<bool> {
    let node = tenant.nodes.find(&ObjectKey::cluster_scoped(node))?;
    Ok(node.is_some_and(|node| node.label(keys::VIRTUAL_NODE) != "true"))
}

pub(crate) fn is_used(syncer: &Syncer, tenant: &Tenant, node: &str) -> bool {
    let pods =
        syncer.host.pods.list(&ObjectKey::new(placement(&tenant.key), node)).unwrap_or_default();
    pods.iter().any(|pod| {
        let home =
            syncer.host.namespaces.get(&ObjectKey::cluster_scoped(&pod.target.key.namespace));
        home.is_ok_and(|home| home.is_some_and(|home| home.belongs_to(tenant)))
    })
}

pub(crate) async fn sync(run: &mut Run<'_>) -> anyhow::Result<Next> {
    let (syncer, tenant, key) = (run.syncer, run.tenant, &run.key.object);
    let (real, shown) = (syncer.host.nodes.find(key)?, run.original(&tenant.nodes)?);
    if shown.as_ref().is_some_and(|shown| !is_virtual(shown)) {
        return Ok(Next::WhenWoken);
    }
    let is_used = is_used(syncer, tenant, &key.name);
    let left = if is_used || shown.is_none() {
        tenant.notes.in_use(&key.name);
        None
    } else {
        Some(syncer.options.virtual_node_linger.saturating_sub(tenant.notes.idle_for(&key.name)))
    };
    match (real.filter(|_| left != Some(Duration::ZERO)), shown) {
        (Some(real), shown) if is_used || shown.is_some() => {
            let mut wanted = shown.as_ref().map_or(json!({}), |shown| shown.json.clone());
            syncer.options.showing().update(&real, agent_address(run)?.as_deref(), &mut wanted);
            match shown {
                Some(mut shown) => {
                    run.converge(Side::Tenant, &tenant.nodes, &mut shown, wanted).await?
                }
                None => {
                    drop(run.create(Side::Tenant, &tenant.nodes, Change::Create(wanted)).await?)
                }
            }
            syncer.wake(tenant, Kind::Lease, key.clone());
        }
        (None, Some(shown))
            if left == Some(Duration::ZERO) || syncer.host.nodes.fetch(key).await?.is_none() =>
        {
            run.write(Side::Tenant, &tenant.nodes, Change::Delete(shown.target)).await?;
            return Ok(Next::WhenWoken);
        }
        _ => {}
    }
    Ok(left.map_or(Next::WhenWoken, |left| Next::After(left.max(Duration::from_millis(100)))))
}

/// The Lease is owned by its virtual node, and goes with it.
pub(crate) async fn renew_lease(run: &mut Run<'_>) -> anyhow::Result<Next> {
    let (tenant, key) = (run.tenant, &run.key.object);
    let shown = tenant
        .nodes
        .find(key)?
        .filter(|shown| is_virtual(shown) && !run.syncer.writer.is_dry_run());
    let (Some(shown), Some(real)) = (shown, run.syncer.host.nodes.find(key)?) else {
        return Ok(Next::WhenWoken);
    };
    if !is_ready(&real) {
        return Ok(Next::WhenWoken);
    }
    let (lease, now) = (tenant.leases.find(&ObjectKey::new(LEASES, &key.name))?, Timestamp::now());
    let renewed =
        lease.as_ref().and_then(|lease| lease.text("spec.renewTime").parse::<Timestamp>().ok());
    let age = renewed.and_then(|renewed| Duration::try_from(now.duration_since(renewed)).ok());
    if let Some(age) = age.filter(|age| *age < RENEWAL) {
        return Ok(Next::After(RENEWAL - age));
    }
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": key.name, "uid": shown.uid()});
    let wanted = json!({
        "metadata": {"namespace": LEASES, "name": key.name, "ownerReferences": [owner]},
        "spec": {"holderIdentity": key.name, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": MicroTime(now)},
    });
    let change = match lease {
        Some(lease) => Change::Patch(lease.target, wanted),
        None => Change::Create(wanted),
    };
    run.write(Side::Tenant, &tenant.leases, change).await?;
    Ok(Next::After(RENEWAL))
}

fn is_virtual(node: &Object) -> bool {
    node.label(keys::VIRTUAL_NODE) == "true"
}

/// Where vn-agent is reached, if not at the node's own addresses.
fn agent_address(run: &Run<'_>) -> anyhow::Result<Option<String>> {
    let Some(agents) = &run.syncer.host.agents else { return Ok(None) };
    let agents = Vec::from_iter(agents.all()?.iter().map(|agent| Object::of(agent)));
    if run.tenant.conversion.has(Gate::VNodeProviderService) {
        return Ok(agents.first().and_then(|service| cluster_ip(service)).map(str::to_owned));
    }
    let here = agents
        .iter()
        .filter(|pod| pod.text("spec.nodeName") == run.key.object.name && pod.has("status.podIP"));
    Ok(here.min_by_key(|pod| pod.is_terminating()).map(|pod| pod.text("status.podIP").to_owned()))
}
