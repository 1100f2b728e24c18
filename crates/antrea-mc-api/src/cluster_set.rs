//! The ClusterSet. The leader and each member have one in their own Namespace.

use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, CacheError, Cached, Meta, Projection};
use mc_runtime::writer::{Change, Writer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::compat::ClusterClaim;
use crate::condition::{ClusterStatus, Condition};

/// A ClusterSet. Its name is the set's ID.
#[derive(Clone, PartialEq)]
#[expect(missing_docs, reason = "each is the object's field of that name")]
pub struct ClusterSet {
    pub created: Option<Timestamp>,
    pub generation: Option<i64>,
    pub is_deleting: bool,
    pub finalizers: Vec<String>,
    pub annotations: std::collections::BTreeMap<String, String>,
    pub spec: Spec,
    pub status: Status,
}

/// A leader cluster, and the members that exchange resources through one Namespace of it.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Body {
    /// Who this cluster is, and who leads.
    pub spec: Spec,
    status: Status,
}

/// Who this cluster is, and who leads.
#[derive(Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Spec {
    /// This cluster's ID.
    #[serde(rename = "clusterID")]
    pub cluster: String,
    /// The leader's Namespace.
    pub namespace: String,
    /// The one leader.
    #[schemars(length(min = 1, max = 1))]
    pub leaders: Vec<Leader>,
}

/// The leader, and how a member reaches it.
#[derive(Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Leader {
    /// Its ID.
    #[serde(rename = "clusterID")]
    pub cluster: String,
    /// The URL of its API server.
    pub server: String,
    /// A Secret beside the ClusterSet, with ca.crt and token.
    pub secret: String,
}

/// On the leader, how the members are. On a member, how its connection to the leader is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// How many clusters there are in clusterStatuses.
    pub total_clusters: usize,
    /// How many of them are Ready.
    pub ready_clusters: usize,
    /// The generation that this speaks of.
    pub observed_generation: Option<i64>,
    /// Each of those clusters.
    pub cluster_statuses: Vec<ClusterStatus>,
    /// Whether all are Ready.
    pub conditions: Vec<Condition>,
}

impl Projection for ClusterSet {
    type Body = Body;
    type Index = ObjectKey;

    fn project(meta: Meta, Body { spec, mut status }: Body) -> anyhow::Result<Self> {
        // Antrea's controller lists clusters and conditions in any order.
        status.cluster_statuses.sort_by(|a, b| a.cluster.cmp(&b.cluster));
        status
            .cluster_statuses
            .iter_mut()
            .for_each(|it| it.conditions.sort_by(|a, b| a.kind.cmp(&b.kind)));
        Ok(Self {
            created: meta.creation_timestamp.map(|time| time.0),
            generation: meta.generation,
            is_deleting: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers,
            annotations: meta.annotations,
            spec,
            status,
        })
    }
}

impl Spec {
    /// The leader's ID.
    pub fn leader_id(&self) -> &str {
        self.leaders.first().map_or("", |leader| &leader.cluster)
    }
}

/// The ClusterSets in the operator's Namespace.
#[derive(Clone)]
pub struct ClusterSets {
    /// The cached ClusterSets. There can be more than one only if the webhook was missing.
    pub cache: Cache<ClusterSet>,
    claims: Cache<ClusterClaim>,
}

impl ClusterSets {
    /// Watches the ClusterSets, and the ClusterClaim of older Antrea releases.
    pub fn watch(runtime: &mut Runtime) -> Self {
        let namespace = runtime.namespace().to_owned();
        Self {
            cache: runtime.cache(crate::watch("ClusterSet").namespace(&namespace)),
            claims: ClusterClaim::watch(runtime),
        }
    }

    /// Calls `enqueue` when a ClusterSet or the ClusterClaim changes.
    pub fn on_change(&self, enqueue: impl Fn(&ObjectKey) + Clone + Send + Sync + 'static) {
        self.cache.on_change(enqueue.clone());
        self.claims.on_change(enqueue);
    }

    /// The ClusterSet in effect, which is the oldest.
    ///
    /// # Errors
    ///
    /// If the cache is not synced, or a ClusterSet is undecodable.
    pub fn current(&self) -> Result<Option<Arc<Cached<ClusterSet>>>, CacheError> {
        Ok(self.cache.all()?.into_iter().min_by_key(|set| set.created))
    }

    /// Returns `set`. If it lacks `spec.clusterID`, first patches in the ID of the ClusterClaim.
    ///
    /// # Errors
    ///
    /// If there is no claim either, or the write fails.
    pub async fn identified(
        &self,
        writer: &Writer,
        set: Arc<Cached<ClusterSet>>,
    ) -> anyhow::Result<Arc<Cached<ClusterSet>>> {
        if !set.spec.cluster.is_empty() {
            return Ok(set);
        }
        let claim =
            self.claims.all()?.pop().with_context(|| {
                format!("the ClusterSet {} needs spec.clusterID", set.target.key)
            })?;
        self.patch(writer, set, json!({"spec": {"clusterID": claim.id}})).await
    }

    /// Patches `set`, and returns the patched object.
    ///
    /// # Errors
    ///
    /// If the write fails.
    pub async fn patch(
        &self,
        writer: &Writer,
        set: Arc<Cached<ClusterSet>>,
        patch: Value,
    ) -> anyhow::Result<Arc<Cached<ClusterSet>>> {
        Ok(writer
            .apply(&self.cache, Change::Patch(set.target.clone(), patch))
            .await?
            .map_or(set, Arc::new))
    }

    /// Writes the status of `set`, if it has changed, from `clusters` (sorted by ID) and the
    /// `overall` conditions.
    ///
    /// # Errors
    ///
    /// If the write fails.
    pub async fn report(
        &self,
        writer: &Writer,
        set: &Cached<ClusterSet>,
        clusters: Vec<ClusterStatus>,
        overall: Vec<Condition>,
    ) -> anyhow::Result<()> {
        let is_ready = |cluster: &&ClusterStatus| {
            cluster.conditions.iter().any(|it| it.kind == "Ready" && it.is_true())
        };
        let status = Status {
            total_clusters: clusters.len(),
            ready_clusters: clusters.iter().filter(is_ready).count(),
            observed_generation: set.generation,
            cluster_statuses: clusters,
            conditions: overall
                .into_iter()
                .map(|it| it.in_place_of(&set.status.conditions, Timestamp::now()))
                .collect(),
        };
        if status != set.status {
            writer
                .apply(&self.cache, Change::PatchStatus(set.target.clone(), json!(status)))
                .await?;
        }
        Ok(())
    }
}
