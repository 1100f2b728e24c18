//! What the controllers share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use antrea_mc_api::cluster_info::Gateway;
use antrea_mc_api::cluster_set::{ClusterSet, ClusterSets};
use k8s_openapi::api::core::v1;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, CacheError, Meta, Presence, Projection, Watch};
use mc_runtime::writer::Writer;
use mc_runtime::{Kind, Runtime};
use parking_lot::{Mutex, RwLock};
use serde::de::IgnoredAny;

use crate::flags::Options;
use crate::held::HeldImports;
use crate::leader::Leader;
use crate::local_exports::LocalExports;
use crate::watched::Imported;

/// The name of the operator, and of its Lease.
pub(crate) const NAME: &str = env!("CARGO_PKG_NAME");

const CLUSTER_SET_CRD: &str = "clustersets.multicluster.crd.antrea.io";

/// How long the leader is away before the conditions of exports and imports say so.
const OUTAGE_AFTER: Duration = Duration::from_secs(30);

pub(crate) const OUTAGE: &str =
    "this member is not connected to the leader; its ClusterSet's status says why";

pub(crate) struct Member {
    pub options: Options,
    pub namespace: String,
    pub writer: Writer,
    pub sets: ClusterSets,
    pub namespaces: Cache<Namespace>,
    pub gateways: Cache<Gateway>,
    pub local_exports: LocalExports,
    pub imported: Imported,
    pub held_imports: HeldImports,
    crds: Cache<Presence>,
    leader_away_since: Mutex<Option<Instant>>,
    has_outage: AtomicBool,
    /// Whether a reconcile was skipped because the leader was not accepting our exports.
    has_paused: AtomicBool,
    membership_state: Mutex<MembershipState>,
    controllers: RwLock<Vec<Arc<dyn Controller>>>,
}

/// Where this cluster stands with its ClusterSet.
#[derive(Clone)]
pub(crate) enum MembershipState {
    /// The cluster has no ClusterSet, has not heard from the leader, or has another cluster's ID.
    /// Nothing is deleted.
    Waiting,
    /// The leader has accepted the cluster and its caches have synced. It may be unreachable by
    /// now.
    Joined(Arc<Leader>),
    /// Its ClusterSet is being deleted.
    Leaving,
}

/// A controller that works with the leader's objects.
pub(crate) trait Controller: Send + Sync {
    /// Subscribes to the caches of a new connection.
    fn subscribe(self: Arc<Self>, leader: &Leader);

    /// Enqueues every key, since the [`MembershipState`] has changed, or the leader is away or
    /// back.
    fn enqueue_all(&self);

    /// Whether the controller still has something to clean up before the member can leave.
    fn has_leftovers(&self) -> bool {
        false
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct Namespace {
    pub labels: BTreeMap<String, String>,
    pub is_deleting: bool,
}

impl Projection for Namespace {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn project(meta: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        Ok(Self { labels: meta.labels, is_deleting: meta.deletion_timestamp.is_some() })
    }
}

impl Member {
    pub(crate) fn watch(runtime: &mut Runtime, options: &Options) -> Arc<Self> {
        let namespace = runtime.namespace().to_owned();
        let crds = Watch::of(Kind::built_in::<CustomResourceDefinition>());
        Arc::new(Self {
            options: options.clone(),
            writer: runtime.writer().clone(),
            sets: ClusterSets::watch(runtime),
            namespaces: runtime.cache(Watch::of(Kind::built_in::<v1::Namespace>())),
            gateways: runtime.cache(antrea_mc_api::watch("Gateway").namespace(&namespace)),
            local_exports: LocalExports::watch(runtime),
            imported: Imported::watch(runtime),
            held_imports: HeldImports::new(),
            crds: runtime.cache(crds.named(CLUSTER_SET_CRD).metadata_only()),
            leader_away_since: Mutex::default(),
            has_outage: AtomicBool::new(false),
            has_paused: AtomicBool::new(false),
            membership_state: Mutex::new(MembershipState::Waiting),
            controllers: RwLock::default(),
            namespace,
        })
    }

    pub(crate) fn set_controllers(&self, controllers: Vec<Arc<dyn Controller>>) {
        *self.controllers.write() = controllers;
    }

    pub(crate) fn has_labels(&self) -> bool {
        self.options.shared.enable_stretched_network_policy
    }

    pub(crate) fn membership_state(&self) -> MembershipState {
        self.membership_state.lock().clone()
    }

    pub(crate) fn has_joined(&self, leader: &Arc<Leader>) -> bool {
        matches!(self.membership_state(), MembershipState::Joined(joined) if Arc::ptr_eq(&joined, leader))
    }

    /// Whether `set` is being deleted, and not merely because its CRD is.
    pub(crate) async fn is_told_to_leave(&self, set: &ClusterSet) -> Result<bool, CacheError> {
        if !set.is_deleting {
            return Ok(false);
        }
        let crd = self.crds.fetch(&ObjectKey::cluster_scoped(CLUSTER_SET_CRD)).await?;
        Ok(crd.is_some_and(|crd| !crd.is_terminating))
    }

    /// Whether our heartbeats fail, so that our exports cannot be expected to get through.
    pub(crate) fn is_leader_away(&self) -> bool {
        self.leader_away_since.lock().is_some()
    }

    /// Whether the leader has been away for long enough to show in conditions.
    pub(crate) fn has_outage(&self) -> bool {
        self.has_outage.load(Ordering::Relaxed)
    }

    /// Records the outcome of an attempt at a heartbeat.
    pub(crate) fn set_leader_away(&self, is_away: bool) {
        let (was_away, has_outage) = {
            let since = &mut *self.leader_away_since.lock();
            let was_away = since.is_some();
            *since = is_away.then(|| since.unwrap_or_else(Instant::now));
            (was_away, since.is_some_and(|since| since.elapsed() >= OUTAGE_AFTER))
        };
        if self.has_outage.swap(has_outage, Ordering::Relaxed) != has_outage || was_away != is_away
        {
            self.enqueue_all();
        }
    }

    /// The leader, while it accepts our exports. It deletes those of a member that it is removing.
    pub(crate) fn exporting_to(&self) -> Option<Arc<Leader>> {
        let MembershipState::Joined(leader) = self.membership_state() else { return None };
        let is_accepted = leader.heartbeats.is_accepted() || self.writer.is_dry_run();
        self.has_paused.fetch_or(!is_accepted, Ordering::Relaxed);
        is_accepted.then_some(leader)
    }

    /// Enqueues every key if a reconcile was skipped and the leader accepts our exports again.
    pub(crate) fn resume_exports(&self) {
        if self.exporting_to().is_some() && self.has_paused.swap(false, Ordering::Relaxed) {
            self.enqueue_all();
        }
    }

    fn enqueue_all(&self) {
        self.controllers.read().iter().for_each(|controller| controller.enqueue_all());
    }

    pub(crate) fn has_leftovers(&self) -> bool {
        !self.gateways.keys().is_empty()
            || self.controllers.read().iter().any(|controller| controller.has_leftovers())
    }

    pub(crate) fn subscribe_all(&self, leader: &Leader) {
        self.controllers
            .read()
            .iter()
            .for_each(|controller| Arc::clone(controller).subscribe(leader));
    }

    pub(crate) fn stand_by(&self) {
        if !matches!(self.membership_state(), MembershipState::Waiting) {
            self.set_membership_state(MembershipState::Waiting);
        }
    }

    pub(crate) fn set_membership_state(&self, membership_state: MembershipState) {
        *self.membership_state.lock() = membership_state;
        self.enqueue_all();
    }
}
