//! Tenants come and go with their VirtualClusters.

mod addons;
mod authorities;
mod collector;
mod conditions;
mod connection;
mod handback;
mod identity;
mod lease;
mod lifecycle;
mod metrics_api;
mod periodic_check;
mod provisioner;
mod reachability;
mod webhook;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{Cache, CacheError, NameOr, ObjectVersion, Tracker, Watch};
use mc_runtime::queue::Queue;
use mc_runtime::remote::{Connector, RequiredCluster};
use mc_runtime::webhook::DirectWebhook;
use mc_runtime::writer::Writer;
use mc_runtime::{LeaderTerms, Runtime};
use parking_lot::Mutex;

use self::collector::Abandoned;
use self::connection::Connection;
pub(crate) use self::handback::hand_back;
use self::lifecycle::KubeconfigSecret;
use self::metrics_api::MetricsApi;
use self::provisioner::Provisioner;
use crate::api::{self, AUTHORITIES, Authorities, ClusterKey, VirtualClusterInfo, phase};
use crate::cluster::{Caches, NamespaceKey, SuperCluster, Tenant};
use crate::conversion::keys;
use crate::conversion::names::SYSTEM;
use crate::flags::Options;
use crate::kinds::class::CRD;
use crate::kinds::config_map::CONFIG_MAP;
use crate::kinds::secret::SECRET;
use crate::object::CachedObject;
use crate::policy::Policies;
use crate::router::Router;

/// A reconcile may wait for a slow tenant's lists, so there are enough workers for the others.
const WORKERS: usize = 256;

const WAITING: &str = "waiting for status.phase to be Running";

pub(crate) struct Tenants {
    pub options: Options,
    pub writer: Writer,
    pub super_cluster: SuperCluster,
    pub router: Router,
    policies: Policies,
    pub virtual_clusters: Cache<VirtualClusterInfo>,
    pub abandoned: Abandoned,
    /// The VirtualCluster CRD.
    crd: Cache<CachedObject>,
    secrets: Tracker<KubeconfigSecret, ClusterKey>,
    published: Cache<Authorities>,
    connector: Connector,
    /// The super cluster, if this is a command that runs where no Service's name resolves.
    outside: Option<kube::Client>,
    webhook: Option<DirectWebhook>,
    metrics_api: Option<MetricsApi>,
    provisioner: Provisioner,
    sources: addons::Sources,
    terms: LeaderTerms,
    /// How long a holder of a tenant's Lease has to answer, if it may be our own predecessor.
    answer_time: Duration,
    queue: Queue<ClusterKey>,
    /// The queue of the VirtualClusters' conditions.
    reporting: Queue<ClusterKey>,
    /// The queue of the webhook's configurations.
    registering: Queue<ClusterKey>,
    /// The queue of what is installed in tenants.
    installing: Queue<ClusterKey>,
    publishing: Queue<ObjectKey>,
    /// The collector's queue, keyed by VirtualCluster.
    collecting: Queue<ObjectKey>,
    super_identity: Mutex<Option<String>>,
    connected: Mutex<BTreeMap<String, Arc<Connection>>>,
    /// Why a tenant that should be served is not.
    problems: Mutex<BTreeMap<String, String>>,
}

impl Tenants {
    /// `host` is the super cluster, and `meta` the cluster with the VirtualClusters. Each is `None`
    /// if it is the operator's own cluster.
    pub(crate) fn set_up(
        runtime: &mut Runtime,
        host: Option<&RequiredCluster>,
        meta: Option<&RequiredCluster>,
        options: Options,
        policies: Policies,
    ) -> anyhow::Result<Arc<Self>> {
        let is_wanted = options.mirror_service_ips && !runtime.writer().is_dry_run();
        let webhook = if is_wanted { DirectWebhook::new(&options.webhook)? } else { None };
        let queue = runtime.queue("tenants");
        let crd = Watch::all("virtualcluster-crd", (CRD.api)()).at(meta).named(api::crd_name());
        let secrets = Watch::all("kubeconfigs", (SECRET.api)()).at(meta);
        // Most Secrets hold pods' tokens.
        let secrets = secrets.label_selector(format!("!{}", keys::TOKENS_OF));
        let published = Watch::all("authorities", (CONFIG_MAP.api)()).at(host).named(AUTHORITIES);
        let tenants = Arc::new(Self {
            writer: runtime.writer().clone(),
            super_cluster: SuperCluster::watch(runtime, host, &options, webhook.is_some()),
            webhook,
            metrics_api: MetricsApi::new(runtime, host, &options)?,
            provisioner: Provisioner::watch(runtime, host),
            sources: addons::Sources::watch(runtime, host, &options),
            installing: runtime.queue("addons"),
            router: Router::new(runtime, &options),
            policies,
            virtual_clusters: runtime.cache(Watch::all("virtualclusters", api::kind()).at(meta)),
            abandoned: Abandoned::new(),
            crd: runtime.cache(crd.metadata_only().if_permitted()),
            secrets: runtime.tracker(secrets, None, &queue),
            published: runtime
                .cache(published.namespace(&options.vn_agent_namespace_name.namespace)),
            connector: runtime.connector(),
            outside: (runtime.writer().is_dry_run() && kube::Config::incluster().is_err())
                .then(|| runtime.client().clone()),
            terms: LeaderTerms::watch(runtime, &options.lease()),
            answer_time: runtime.renew_deadline().unwrap_or(lease::BRIEF_SILENCE),
            reporting: runtime.queue("conditions"),
            registering: runtime.queue("webhooks"),
            publishing: runtime.queue("authorities"),
            collecting: runtime.queue("abandoned-namespaces"),
            super_identity: Mutex::default(),
            connected: Mutex::default(),
            problems: Mutex::default(),
            queue,
            options,
        });
        tenants.subscribe();
        provisioner::subscribe(&tenants);
        addons::subscribe(&tenants);
        metrics_api::serve(runtime, &tenants);
        runtime.work(&tenants.provisioner.queue, 8, Arc::clone(&tenants), provisioner::reconcile);
        runtime.work(&tenants.installing, WORKERS, Arc::clone(&tenants), addons::reconcile);
        runtime.work(&tenants.queue, WORKERS, Arc::clone(&tenants), lifecycle::reconcile);
        runtime.work(&tenants.collecting, WORKERS, Arc::clone(&tenants), collector::reconcile);
        runtime.work(&tenants.reporting, 4, Arc::clone(&tenants), conditions::reconcile);
        runtime.work(&tenants.publishing, 1, Arc::clone(&tenants), authorities::publish);
        runtime.work(&tenants.registering, WORKERS, Arc::clone(&tenants), webhook::register);
        if let Some(server) = &tenants.webhook {
            server.serve(runtime, Arc::<Self>::clone(&tenants));
        }
        Ok(tenants)
    }

    fn subscribe(&self) {
        let (enqueue, collect) = (self.queue.enqueuer(), self.collecting.enqueuer());
        self.virtual_clusters.on_change(move |index| match index {
            NameOr::Name(key) => collect(key),
            NameOr::Key(cluster_key) => enqueue(cluster_key),
        });
        let (enqueue, collect) = (self.queue.enqueuer(), self.collecting.enqueuer());
        self.super_cluster.namespaces.on_change(move |index| match index.as_key() {
            Some(NamespaceKey::OwnedBy(owner)) => collect(owner),
            // The copy of `kube-system` records which control plane the cluster key is for.
            Some(NamespaceKey::InTenant { cluster_key, namespace }) if namespace == SYSTEM => {
                enqueue(&ClusterKey(cluster_key.clone()));
            }
            _ => {}
        });
        self.published.on_change(self.publishing.enqueuer());
    }

    pub(crate) fn caches<'a>(&'a self, tenant: &'a Tenant) -> Caches<'a> {
        Caches { super_cluster: &self.super_cluster, tenant }
    }

    /// The tenant of this cluster key, if it answers and its caches are synced.
    pub(crate) fn live(&self, key: &str) -> Option<Arc<Connection>> {
        self.get(key).filter(|tenant| tenant.is_live())
    }

    pub(crate) fn all_live(&self) -> Vec<Arc<Connection>> {
        self.connected.lock().values().filter(|tenant| tenant.is_live()).cloned().collect()
    }

    /// For how long the pods of a super Namespace may hold a node, if this syncer is the one for them.
    pub(crate) fn drain_timeout(&self, namespace: &str) -> Result<Option<Duration>, CacheError> {
        let Some(namespace) = self.super_cluster.namespace(namespace)? else { return Ok(None) };
        let owner = self.virtual_clusters.named(&namespace.owner)?;
        let is_ours =
            !namespace.is_root && owner.is_some_and(|it| self.options.selects(&it.labels));
        Ok(is_ours.then(|| self.policies.of(&namespace.owner).drain_timeout))
    }

    /// Enqueues a check of whether `tenant` still answers.
    pub(crate) fn probe(&self, tenant: &Tenant) {
        self.queue.enqueue(ClusterKey(tenant.key.to_string()));
    }

    /// Enqueues an update of the conditions of `tenant`.
    pub(crate) fn update_conditions(&self, tenant: &Tenant) {
        self.reporting.enqueue(ClusterKey(tenant.key.to_string()));
    }

    /// Enqueues a check of whether `tenant` has what is shared with it.
    pub(crate) fn check_sharing(&self, tenant: &Tenant) {
        self.installing.enqueue(ClusterKey(tenant.key.to_string()));
    }

    /// Why `virtual_cluster` is not live.
    pub(crate) fn why_not(&self, virtual_cluster: &VirtualClusterInfo) -> String {
        self.problem(virtual_cluster).unwrap_or_else(|| WAITING.to_owned())
    }

    /// Like `why_not`, but `None` while the first connection is still being made.
    fn problem(&self, virtual_cluster: &VirtualClusterInfo) -> Option<String> {
        let holder = lifecycle::holder(self, &virtual_cluster.tenant.key).ok().flatten();
        Some(match self.problems.lock().get(&virtual_cluster.tenant.key) {
            _ if !self.options.selects(&virtual_cluster.labels) => {
                "outside this syncer's selector".to_owned()
            }
            _ if holder.is_some_and(|holder| holder.tenant != virtual_cluster.tenant) => {
                lifecycle::DUPLICATE.to_owned()
            }
            Some(problem) => problem.clone(),
            None if virtual_cluster.is_terminating => "being deleted".to_owned(),
            None if virtual_cluster.phase == phase::RUNNING => return None,
            None if virtual_cluster.is_hosted() && virtual_cluster.phase != phase::ERROR => {
                "its control plane does not run; see the condition ControlPlaneReady".to_owned()
            }
            None => WAITING.to_owned(),
        })
    }

    /// Warns the super cluster's administrator, by an Event on a VirtualCluster.
    pub(crate) async fn warn(&self, about: &ObjectVersion, warning: &Warning) {
        if self.writer.is_dry_run() {
            let note = format!("{}: VirtualCluster {}: {warning}", warning.reason, about.key);
            self.writer.print_note(&note);
        } else {
            self.writer.warn(&self.virtual_clusters, about, warning).await;
        }
    }

    fn get(&self, key: &str) -> Option<Arc<Connection>> {
        self.connected.lock().get(key).cloned()
    }
}
