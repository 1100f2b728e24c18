//! What the leader keeps of its Namespace.

use std::ops::Deref;

use antrea_mc_api::cluster_set::ClusterSets;
use antrea_mc_api::exchange::{Body, Parcel, Sort};
use antrea_mc_api::{TOUCHED, watch};
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Meta, Projection};
use serde::Deserialize;

// Index keys are an ObjectKey with one of these in place of the namespace.
pub(crate) const BY_GROUP: &str = "import";
const BY_MEMBER: &str = "member";
const BY_ID: &str = "id";

pub(crate) struct Caches {
    pub namespace: String,
    pub sets: ClusterSets,
    pub announces: Cache<Announce>,
    pub exports: Cache<Export>,
    pub imports: Cache<Import>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Export(pub Parcel);

#[derive(Clone, PartialEq)]
pub(crate) struct Import(pub Parcel);

#[derive(Clone, PartialEq, Deserialize)]
pub(crate) struct Announce {
    #[serde(default, rename = "clusterID")]
    pub cluster: String,
    /// By the member's clock, or until its first heartbeat by the API server's.
    #[serde(skip)]
    pub touched: Option<Timestamp>,
    #[serde(skip)]
    pub is_deleting: bool,
    #[serde(skip)]
    pub finalizers: Vec<String>,
}

impl Caches {
    pub(crate) fn watch(runtime: &mut Runtime) -> Self {
        let namespace = runtime.namespace().to_owned();
        Self {
            sets: ClusterSets::watch(runtime),
            announces: runtime.cache(watch("MemberClusterAnnounce").within(&namespace)),
            exports: runtime.cache(watch("ResourceExport").within(&namespace)),
            imports: runtime.cache(watch("ResourceImport").within(&namespace)),
            namespace,
        }
    }
}

pub(crate) fn of_member(cluster: &str) -> ObjectKey {
    ObjectKey::new(BY_MEMBER, cluster)
}

pub(crate) fn with_id(id: u32) -> ObjectKey {
    ObjectKey::new(BY_ID, id.to_string())
}

/// What is folded in one run: an import's name, with a Service's two under one.
fn group(import: &str, sort: Option<Sort>) -> ObjectKey {
    match import.strip_suffix("-endpoints").filter(|_| sort == Some(Sort::Endpoints)) {
        Some(service) => ObjectKey::new(BY_GROUP, format!("{service}-service")),
        None => ObjectKey::new(BY_GROUP, import),
    }
}

impl Projection for Export {
    type Body = Body;

    fn project(meta: Meta, body: Body) -> anyhow::Result<Self> {
        Ok(Self(Parcel::new(meta, body)))
    }

    /// One that goes into no import is a group by itself, since it may have a finalizer.
    fn refile(&self, index: &mut Vec<ObjectKey>) {
        let import = self.import_name().unwrap_or_else(|| format!("(none, for {})", self.name));
        *index = vec![group(&import, self.sort()), of_member(&self.cluster)];
    }
}

impl Projection for Import {
    type Body = Body;

    fn project(meta: Meta, body: Body) -> anyhow::Result<Self> {
        Ok(Self(Parcel::new(meta, body)))
    }

    /// Those of other kinds are not ours.
    fn refile(&self, index: &mut Vec<ObjectKey>) {
        *index = Vec::from_iter(self.sort().map(|sort| group(&self.name, Some(sort))));
        index.extend(self.identity().map(|(_, id)| with_id(id)));
    }
}

impl Projection for Announce {
    type Body = Self;

    fn project(meta: Meta, announce: Self) -> anyhow::Result<Self> {
        let stamped = meta.annotations.get(TOUCHED).and_then(|time| time.parse().ok());
        let touched = stamped.or(meta.creation_timestamp.map(|time| time.0));
        Ok(Self {
            touched,
            is_deleting: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers,
            ..announce
        })
    }
}

impl Deref for Export {
    type Target = Parcel;

    fn deref(&self) -> &Parcel {
        &self.0
    }
}

impl Deref for Import {
    type Target = Parcel;

    fn deref(&self) -> &Parcel {
        &self.0
    }
}
