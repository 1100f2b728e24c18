//! Tenants come and go with their VirtualClusters.

mod authorities;
mod collector;
mod handback;
mod identity;
mod lease;
mod lifecycle;
mod notes;
mod tenant;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, Target, Tracker, Watch};
use mc_runtime::queue::Queue;
use mc_runtime::remote::{Connector, Neighbour};
use mc_runtime::{LeaderTerms, Runtime};
use parking_lot::Mutex;
use tracing::warn;

pub(crate) use self::authorities::{Authorities, CONFIG_MAP};
use self::collector::Abandoned;
pub(crate) use self::handback::hand_back;
use self::lifecycle::KubeconfigSecret;
pub(crate) use self::notes::Note;
pub(crate) use self::tenant::Tenant;
use crate::api::{self, Tenancy};
use crate::conversion::Refusal;
use crate::conversion::names::SYSTEM;
use crate::flags::Options;
use crate::held::Held;
use crate::key::Kind;
use crate::namespaces;
use crate::syncer::Syncer;

/// A run may wait for a slow tenant's lists, so there are enough for that not to matter.
const WORKERS: usize = 256;

pub(crate) struct Tenants {
    pub tenancies: Cache<Tenancy>,
    pub abandoned: Abandoned,
    /// That of the VirtualClusters.
    crd: Cache<Held>,
    secrets: Tracker<KubeconfigSecret, ObjectKey>,
    published: Cache<Authorities>,
    connector: Connector,
    terms: LeaderTerms,
    /// How long a holder of a tenant's Lease has to answer, if it may be our own predecessor.
    answer_time: Duration,
    /// Each key has a cluster key as its name.
    queue: Queue<ObjectKey>,
    publishing: Queue<ObjectKey>,
    /// Each key is that of a VirtualCluster.
    collecting: Queue<ObjectKey>,
    super_identity: Mutex<Option<String>>,
    connected: Mutex<BTreeMap<String, Arc<Tenant>>>,
    /// Why a tenant that should be served is not.
    problems: Mutex<BTreeMap<String, String>>,
}

impl Tenants {
    pub(crate) fn watch(
        runtime: &mut Runtime,
        meta: Option<&Neighbour>,
        host: Option<&Neighbour>,
        options: &Options,
    ) -> Self {
        let queue = runtime.queue("tenants");
        let agents = &options.vn_agent_namespace_name.namespace;
        let crd = Kind::CustomResourceDefinition.in_super().called("virtualcluster-crd").at(meta);
        Self {
            crd: runtime.cache(crd.named(api::crd_name()).metadata_only().if_permitted()),
            abandoned: Abandoned::new(),
            collecting: runtime.queue("abandoned-namespaces"),
            tenancies: runtime.cache(Watch::all("virtualclusters", api::kind()).at(meta)),
            secrets: runtime.tracker(
                Kind::Secret.in_super().called("kubeconfigs").at(meta),
                None,
                &queue,
            ),
            published: runtime.cache(
                Kind::ConfigMap
                    .in_super()
                    .called("authorities")
                    .at(host)
                    .within(agents)
                    .named(CONFIG_MAP),
            ),
            connector: runtime.connector(),
            terms: LeaderTerms::watch(runtime, &options.lease()),
            answer_time: runtime.renew_deadline().unwrap_or(lease::BRIEF_SILENCE),
            publishing: runtime.queue("authorities"),
            queue,
            super_identity: Mutex::default(),
            connected: Mutex::default(),
            problems: Mutex::default(),
        }
    }

    pub(crate) fn work(runtime: &mut Runtime, syncer: &Arc<Syncer>) {
        let Self { tenancies, published, queue, publishing, collecting, .. } = &syncer.tenants;
        let (wake, collect) = (queue.waker(), collecting.waker());
        tenancies
            .on_change(move |key| if key.namespace.is_empty() { wake(key) } else { collect(key) });
        let (wake, collect) = (queue.waker(), collecting.waker());
        syncer.host.namespaces.on_change(move |key| match namespaces::owner_in(key) {
            Some(owner) => collect(&owner),
            // It says which control plane the cluster key is for.
            None if key.name == SYSTEM => wake(&ObjectKey::cluster_scoped(&key.namespace)),
            None => {}
        });
        published.on_change(publishing.waker());
        runtime.work(queue, WORKERS, Arc::clone(syncer), lifecycle::reconcile);
        runtime.work(collecting, WORKERS, Arc::clone(syncer), collector::reconcile);
        runtime.work(publishing, 1, Arc::clone(syncer), authorities::publish);
    }

    /// The tenant of this cluster key, if it answers and its caches are synced.
    pub(crate) fn live(&self, key: &str) -> Option<Arc<Tenant>> {
        self.get(key).filter(|tenant| tenant.is_live())
    }

    pub(crate) fn all_live(&self) -> Vec<Arc<Tenant>> {
        self.connected.lock().values().filter(|tenant| tenant.is_live()).cloned().collect()
    }

    /// Has it checked whether `tenant` still answers.
    pub(crate) fn probe(&self, tenant: &Tenant) {
        self.queue.wake(ObjectKey::cluster_scoped(&*tenant.key));
    }

    /// Why `tenancy` is not live.
    pub(crate) fn why_not(&self, syncer: &Syncer, tenancy: &Tenancy) -> String {
        let holder = lifecycle::holder(syncer, &tenancy.tenant.key).ok().flatten();
        match self.problems.lock().get(&tenancy.tenant.key) {
            _ if !syncer.options.selects(&tenancy.labels) => {
                "outside this syncer's selector".to_owned()
            }
            _ if holder.is_some_and(|holder| holder.tenant != tenancy.tenant) => {
                lifecycle::DUPLICATE.to_owned()
            }
            Some(problem) => problem.clone(),
            None if tenancy.is_terminating => "being deleted".to_owned(),
            None => "waiting for status.phase to be Running".to_owned(),
        }
    }

    /// Tells the operator of the super cluster, by an Event on a VirtualCluster.
    pub(crate) async fn warn(
        &self,
        syncer: &Syncer,
        about: &Target,
        Refusal { reason, message }: &Refusal,
    ) {
        syncer.writer.remark(&format!("{reason}: VirtualCluster {}: {message}", about.key));
        if syncer.writer.warn(&self.tenancies, about, reason, message).await
            && !syncer.writer.is_dry_run()
        {
            warn!(virtual_cluster = %about.key, reason, "{message}");
        }
    }

    fn get(&self, key: &str) -> Option<Arc<Tenant>> {
        self.connected.lock().get(key).cloned()
    }
}
