//! What this cluster knows of a twin (another cluster with its id), and an administrator's order to
//! take the id over. Both are annotations on the ClusterProperty that has the id.

use std::collections::BTreeSet;

use mc_core::ObjectKey;
use mc_core::api::ClusterProperty;
use mc_core::model::Identity;
use mc_runtime::cache::{Cache, Meta, ObjectVersion, Projection, Watch};
use mc_runtime::mcs::API_VERSIONS;
use mc_runtime::writer::Change;
use mc_runtime::{Kind, Runtime};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

const CLAIM: &str = "cloudmap-mcs/claim";
const TAKE_OVER: &str = "cloudmap-mcs/take-over";
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Annotations {
    pub(crate) stored: Stored,
    /// The id that an administrator has told this cluster to take over.
    take_over: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Stored {
    /// Replaces the uid of kube-system, once another cluster turns out to have the same one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_uid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub twin: Option<Twin>,
    /// Processes that ran side by side in this cluster, as they may without a lease.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub local_processes: BTreeSet<String>,
    /// The cluster and clusterset ids that this cluster left to their holders. A clone's exports
    /// have the same uids as the holder's, so the holder's instances would otherwise look like
    /// leftovers of the clone's former id.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    ceded_ids: BTreeSet<(String, String)>,
}

/// Another cluster that has, or wants, this one's ids.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Twin {
    cluster: String,
    cluster_set: String,
    /// Whether the twin holds the id. This is remembered through outages of the twin or Cloud Map.
    pub is_holder: bool,
    /// Empty if the twin has no claim.
    pub(crate) cluster_uid: String,
    /// If the twin holds the id: its process that answered, and our process that asked.
    pub(crate) processes: [String; 2],
}

impl Stored {
    /// The ids that this cluster has left to other clusters.
    pub(crate) fn ceded(&self) -> impl Iterator<Item = Identity> {
        self.ceded_ids.iter().filter_map(|(cluster, clusterset)| {
            Some(Identity { cluster: cluster.parse().ok()?, clusterset: clusterset.parse().ok()? })
        })
    }
}

impl Annotations {
    /// The stored state, updated for the cluster's current `identity`.
    pub(crate) fn stored_for(&self, identity: &Identity) -> Stored {
        let mut stored = self.stored.clone();
        if self.twin(identity).is_none() {
            let holder = stored.twin.take().filter(|twin| twin.is_holder);
            stored.ceded_ids.extend(holder.map(|twin| (twin.cluster, twin.cluster_set)));
        }
        stored.ceded_ids.remove(&(identity.cluster.to_string(), identity.clusterset.to_string()));
        stored
    }

    pub(crate) fn watch(runtime: &mut Runtime) -> Cache<Self> {
        let watch = Watch::all("cluster-id", Kind::custom::<ClusterProperty>(API_VERSIONS));
        runtime.cache(watch.named(ClusterProperty::CLUSTER_ID))
    }

    pub(crate) fn key() -> ObjectKey {
        ObjectKey::cluster_scoped(ClusterProperty::CLUSTER_ID)
    }

    /// The stored twin, unless it was recorded under an id that this cluster no longer has.
    pub(crate) fn twin(&self, identity: &Identity) -> Option<&Twin> {
        self.stored.twin.as_ref().filter(|twin| {
            twin.cluster == identity.cluster.as_str()
                && twin.cluster_set == identity.clusterset.as_str()
        })
    }

    pub(crate) fn orders_takeover(&self, identity: &Identity) -> bool {
        self.take_over.as_deref() == Some(identity.cluster.as_str())
    }

    /// The change that stores `new`, and removes the takeover order if it `is_spent`.
    pub(crate) fn change(
        &self,
        target: &ObjectVersion,
        new: &Stored,
        is_spent: bool,
    ) -> Option<Change> {
        let mut annotations = serde_json::Map::new();
        if *new != self.stored {
            let mut value = json!(new);
            value["version"] = VERSION.into();
            let text = (*new != Stored::default()).then(|| value.to_string());
            annotations.insert(CLAIM.to_owned(), json!(text));
        }
        if is_spent && self.take_over.is_some() {
            annotations.insert(TAKE_OVER.to_owned(), json!(null));
        }
        let patch = json!({"metadata": {"annotations": annotations}});
        (!annotations.is_empty()).then(|| Change::Patch(target.clone(), patch))
    }
}

impl Projection for Annotations {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn project(mut meta: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        // An unreadable annotation is an error: a guess could let two clusters write under one id.
        let read = |text: &String| {
            let value: serde_json::Value = serde_json::from_str(text).ok()?;
            (value["version"] == VERSION).then(|| Stored::deserialize(value).ok())?
        };
        let stored = meta.annotations.get(CLAIM).map_or(Some(Stored::default()), read);
        let stored = stored
            .ok_or_else(|| anyhow::anyhow!("its annotation {CLAIM} is not of version {VERSION}"))?;
        Ok(Self { stored, take_over: meta.annotations.remove(TAKE_OVER) })
    }
}

impl Twin {
    pub(crate) fn new(identity: &Identity, is_holder: bool, cluster_uid: &str) -> Self {
        Self {
            cluster: identity.cluster.to_string(),
            cluster_set: identity.clusterset.to_string(),
            is_holder,
            cluster_uid: cluster_uid.to_owned(),
            processes: Default::default(),
        }
    }

    /// What is wrong, and the ways out.
    pub(crate) fn problem(&self) -> String {
        let Self { cluster, cluster_set, .. } = self;
        if !self.is_holder {
            return format!(
                "another cluster also has the id {cluster} in {cluster_set}, from a copy of this one or of its values; this one keeps the id, and \
                 the other exports nothing until it is given a clusterId of its own"
            );
        }
        format!(
            "another cluster holds the id {cluster} in {cluster_set}, so this one exports and withdraws \
             nothing; give it a clusterId of its own, or if the other is gone for good, run: \
             kubectl annotate clusterproperty {} {TAKE_OVER}={cluster}",
            ClusterProperty::CLUSTER_ID
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::identity;

    fn read(text: &str) -> anyhow::Result<Annotations> {
        let meta = serde_json::from_value(json!({"annotations": {CLAIM: text}})).unwrap();
        Annotations::project(meta, IgnoredAny)
    }

    #[test]
    fn version_1_names_a_twin_under_one_id_only() {
        let text = r#"{"version":1,"clusterUid":"new","twin":{"cluster":"east","clusterSet":"set",
            "isHolder":true,"clusterUid":"old","processes":["",""]}}"#;
        let annotations = read(text).unwrap();
        let expected = Twin::new(&identity("east"), true, "old");
        assert_eq!(annotations.twin(&identity("east")), Some(&expected));
        assert_eq!(annotations.twin(&identity("west")), None);
        assert!(read(&text.replace(":1,", ":2,")).is_err() && read("{").is_err());
    }
}
