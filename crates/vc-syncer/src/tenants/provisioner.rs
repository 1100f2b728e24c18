//! Runs the control planes of the VirtualClusters that have `spec.controlPlane`: it reads what
//! [the plan](crate::control_plane::plan) needs, and writes what it decides.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use ipnet::IpNet;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::jiff::Timestamp;
use mc_core::{ObjectKey, patch};
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Cached, NameOr, Watch};
use mc_runtime::queue::{Action, Queue};
use mc_runtime::remote::RequiredCluster;
use mc_runtime::writer::{Change, Rejection};
use serde_json::{Value, json};

use super::{Tenants, conditions, lifecycle};
use crate::api::{ClusterKey, Hosted, VirtualClusterInfo, condition};
use crate::cluster::ObjectCache;
use crate::control_plane::plan::{self, Input, Plan};
use crate::control_plane::{self, dns};
use crate::conversion::keys;
use crate::conversion::names::SYSTEM;
use crate::conversion::service::ips_of;
use crate::json::Json;
use crate::kinds::claim::CLAIM;
use crate::kinds::endpoints::{SERVICE_RANGES, api_server};
use crate::kinds::pod::POD;
use crate::kinds::secret::SECRET;
use crate::kinds::service::SERVICE;
use crate::object::{Object, WithData};
use crate::policy::addresses::parse_ranges;

pub(super) struct Provisioner {
    pub queue: Queue<ClusterKey>,
    /// What the syncer has made for control planes, by kind.
    caches: BTreeMap<&'static str, Cache<WithData>>,
}

impl Provisioner {
    pub(super) fn watch(runtime: &mut Runtime, cluster: Option<&RequiredCluster>) -> Self {
        let kinds = [SECRET.api, SERVICE.api, CLAIM.api, mc_runtime::Kind::built_in::<StatefulSet>];
        let names = [SECRET.name, SERVICE.name, CLAIM.name, "StatefulSet"];
        let queue = runtime.queue("control-planes");
        let watch = |(name, api): (&'static str, fn() -> mc_runtime::Kind)| {
            let watch = Watch::all(&format!("control-plane-{}s", name.to_lowercase()), api());
            let cache =
                runtime.cache(watch.at(cluster).label_selector(keys::CONTROL_PLANE).if_permitted());
            let enqueue = queue.enqueuer();
            cache.on_change(move |key: &ObjectKey| enqueue(&ClusterKey(key.namespace.clone())));
            (name, cache)
        };
        Self { caches: names.into_iter().zip(kinds).map(watch).collect(), queue }
    }
}

pub(super) fn subscribe(tenants: &Arc<Tenants>) {
    let enqueue = tenants.provisioner.queue.enqueuer();
    tenants.virtual_clusters.on_change(move |index| index.as_key().into_iter().for_each(&enqueue));
    let all = Arc::clone(tenants);
    tenants.super_cluster.namespaces.on_change(move |index| {
        if let NameOr::Name(namespace) = index {
            all.provision(&namespace.name);
        }
    });
    let all = Arc::clone(tenants);
    tenants.super_cluster.pods.on_change(move |index| {
        let NameOr::Name(pod) = index else { return };
        if pod.name == control_plane::POD {
            all.provision(&pod.namespace);
        } else if let Ok(Some(namespace)) = all.super_cluster.namespace(&pod.namespace)
            // The tenant is not live during a pause, which waits for its pods.
            && (is_dns(&namespace.namespace, pod) || all.live(&namespace.cluster).is_none())
        {
            all.provision(&namespace.cluster);
        }
    });
}

impl Tenants {
    fn provision(&self, cluster_key: &str) {
        let key = ClusterKey(cluster_key.to_owned());
        let claimants = self.virtual_clusters.list(&NameOr::Key(key.clone()));
        if claimants.iter().flatten().any(|it| it.hosted.is_some()) {
            self.provisioner.queue.enqueue(key);
        }
    }
}

pub(super) async fn reconcile(tenants: Arc<Tenants>, key: ClusterKey) -> Result<Action> {
    let (holder, mut action) = (lifecycle::holder(&tenants, &key.0)?, Action::AwaitChange);
    for virtual_cluster in tenants.virtual_clusters.list(&NameOr::Key(key.clone()))? {
        // Without the finalizer, a deletion could leave the Namespace behind.
        let has_finalizer = virtual_cluster.finalizers.iter().any(|it| it == keys::FINALIZER);
        let is_served = (has_finalizer || tenants.writer.is_dry_run())
            && !virtual_cluster.is_terminating
            && tenants.options.selects(&virtual_cluster.labels);
        let Some(hosted) = virtual_cluster.hosted.as_ref().filter(|_| is_served) else { continue };
        let plan = if holder.as_ref().is_some_and(|it| it.target.uid != virtual_cluster.target.uid)
        {
            Plan::refusing("another VirtualCluster has its name as cluster key; choose another")
        } else if tenants.options.other_cluster().is_some() {
            Plan::refusing("a control plane needs its VirtualCluster to be in the super cluster")
        } else {
            let input = read(&tenants, &virtual_cluster, hosted).await?;
            write(&tenants, plan::plan(&input)?).await?
        };
        report(&tenants, &virtual_cluster, &plan).await?;
        // Certificates age, and nothing is watched of a Namespace that is somebody else's.
        action = Action::Requeue(tenants.options.check_interval);
    }
    Ok(action)
}

async fn read<'a>(
    tenants: &'a Tenants,
    virtual_cluster: &'a VirtualClusterInfo,
    hosted: &'a Hosted,
) -> Result<Input<'a>> {
    let (super_cluster, key) = (&tenants.super_cluster, &virtual_cluster.tenant.key);
    super_cluster.pods.synced().await;
    let (mut namespace, mut service_ranges) = (super_cluster.namespace(key)?, Vec::new());
    if namespace.is_none() {
        let live = super_cluster.namespaces.fetch(&ObjectKey::cluster_scoped(key)).await?;
        namespace = live.map(Arc::new);
    }
    let namespace = namespace.map(|it| Object::of(&it));
    if namespace.as_ref().is_none_or(|it| it.annotation(keys::SERVICE_CIDR).is_empty()) {
        service_ranges = read_service_ranges(tenants).await?;
    }

    let mut objects = BTreeMap::new();
    for (&kind, cache) in &tenants.provisioner.caches {
        for name in cache.keys_in(key) {
            objects.extend(cache.get(&name)?.map(|it| ((kind, name.name), Object::of(&it))));
        }
    }
    let pod = super_cluster.pods.named(&ObjectKey::new(key, control_plane::POD))?;
    objects.extend(pod.map(|it| ((POD.name, control_plane::POD.to_owned()), Object::of(&it))));
    Ok(Input {
        tenant: &virtual_cluster.tenant,
        hosted,
        phase: &virtual_cluster.phase,
        settings: &tenants.options.control_planes,
        now: Timestamp::now(),
        namespace,
        objects,
        service_ranges,
        pods: read_pods(tenants, virtual_cluster, hosted.spec.paused == Some(true))?,
    })
}

fn read_pods(
    tenants: &Tenants,
    owner: &VirtualClusterInfo,
    wants_all: bool,
) -> Result<Vec<Object>> {
    let (tenant, mut pods) = (&owner.tenant, Vec::new());
    let super_cluster = &tenants.super_cluster;
    for namespace in
        super_cluster.namespaces_of(&ObjectKey::new(&tenant.namespace, &tenant.name))?
    {
        if namespace.cluster != tenant.key || !(wants_all || namespace.namespace == SYSTEM) {
            continue;
        }
        for key in super_cluster.pods.keys_in(&namespace.target.key.name) {
            if wants_all || is_dns(&namespace.namespace, &key) {
                pods.extend(super_cluster.pods.named(&key)?.map(|pod| Object::of(&pod)));
            }
        }
    }
    Ok(pods)
}

fn is_dns(tenant_namespace: &str, pod: &ObjectKey) -> bool {
    tenant_namespace == SYSTEM && pod.name.starts_with(dns::NAME)
}

/// A cluster before 1.33 does not show its range. That lies within the largest which an API server
/// accepts, around the IP of any Service.
async fn read_service_ranges(tenants: &Tenants) -> Result<Vec<IpNet>> {
    let caches = &tenants.super_cluster.caches;
    let ranges = caches.get(&SERVICE_RANGES).context("ServiceCIDRs are not watched")?;
    if let Some(first) = ranges.list(&ObjectKey::cluster_scoped("kubernetes"))?.first() {
        return Ok(parse_ranges(first.items("spec.cidrs")).collect());
    }
    let service = tenants.provisioner.caches[SERVICE.name].fetch_as::<Value>(&api_server()).await?;
    let ip = service.as_ref().and_then(|service| ips_of(service).next());
    let ip = ip.context("the super cluster has no Service default/kubernetes")?;
    Ok(vec![IpNet::new(ip, if ip.is_ipv4() { 12 } else { 108 })?.trunc()])
}

/// Makes the plan's changes. One that is rejected becomes a refusal, and holds up no other.
async fn write(tenants: &Tenants, mut plan: Plan) -> Result<Plan> {
    let (super_cluster, writer) = (&tenants.super_cluster, &tenants.writer);
    if let Some(change) = plan.namespace.take()
        && let Err(error) = writer.apply(&super_cluster.namespaces, change).await
    {
        return Rejection::of(&error).map(|it| Plan::refusing(it.to_string())).ok_or(error);
    }
    for (kind, change) in std::mem::take(&mut plan.changes) {
        let cache: &dyn ObjectCache = match tenants.provisioner.caches.get(kind) {
            Some(cache) => cache,
            None => &super_cluster.pods,
        };
        let Err(error) = cache.apply(writer, change).await else { continue };
        let why = Rejection::of(&error).map(Rejection::to_string).ok_or(error)?;
        // The other objects would be made for keys that were never stored.
        if kind == SECRET.name {
            return Ok(Plan::refusing(why));
        }
        plan.refusals.push(why);
    }
    Ok(plan)
}

async fn report(
    tenants: &Tenants,
    virtual_cluster: &Cached<VirtualClusterInfo>,
    plan: &Plan,
) -> Result<()> {
    let mut all = virtual_cluster.conditions.clone();
    let refusal = (!plan.refusals.is_empty()).then(|| plan.refusals.join("; "));
    for (kind, problem, otherwise) in [
        (condition::ACCEPTED, &refusal, "Its spec is valid."),
        (condition::CONTROL_PLANE, &plan.waits_for, "Its control plane runs."),
    ] {
        let message = problem.clone().unwrap_or_else(|| otherwise.to_owned());
        conditions::set(&mut all, kind, Some((problem.is_none(), message)));
    }
    conditions::sort(&mut all);
    let key = virtual_cluster.has_cluster_namespace.then_some(&virtual_cluster.tenant.key);
    let current = json!({
        "conditions": virtual_cluster.conditions,
        "phase": virtual_cluster.phase,
        "version": virtual_cluster.version,
        "clusterNamespace": key,
    });
    let mut desired = current.clone();
    desired["conditions"] = json!(all);
    if let Some(phase) = plan.phase {
        desired["phase"] = phase.into();
        desired["clusterNamespace"] = json!(virtual_cluster.tenant.key);
    }
    plan.version.iter().for_each(|version| desired["version"] = json!(version));
    if let Some(status) =
        patch::difference(&current, &desired).filter(|_| !tenants.writer.is_dry_run())
    {
        let change = Change::PatchStatus(virtual_cluster.target.clone(), status);
        tenants.writer.apply(&tenants.virtual_clusters, change).await?;
    }
    Ok(())
}
