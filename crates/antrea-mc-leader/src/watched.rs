//! The leader's caches of the objects in its Namespace, with their projections.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use antrea_mc_api::cluster_set::ClusterSets;
use antrea_mc_api::exchange::{Body, ExchangeResource, ResourceKind};
use antrea_mc_api::{
    DUPLICATE_ID, HIGHEST_LABEL_ID, TOUCHED, TWIN_SAW, announce_name, is_twin_active, watch,
};
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::jiff::Timestamp;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{Cache, Cached, IndexKey, Meta, Projection, Watch};
use mc_runtime::{Kind, Runtime, queue};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

/// The annotation that ties a ServiceAccount to a member. Antrea has it from 2.7.
pub(crate) const CLUSTER_ID: &str = "multicluster.antrea.io/cluster-id";

// The annotations that the leader puts on an announce. `v1` versions the values' format.
pub(crate) const SILENCE: &str = "v1.antrea-mc-leader/silence";
pub(crate) const REFUSED: &str = "v1.antrea-mc-leader/refused";
pub(crate) const HELD: &str = "v1.antrea-mc-leader/held";

pub(crate) struct Caches {
    pub namespace: String,
    pub sets: ClusterSets,
    pub accounts: Cache<Account>,
    pub announces: Cache<Announce>,
    pub exports: Cache<Export>,
    pub imports: Cache<Import>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Export(pub ExchangeResource);

#[derive(Clone, PartialEq)]
pub(crate) struct Import(pub ExchangeResource);

#[derive(Clone, PartialEq)]
pub(crate) struct Announce {
    pub cluster: String,
    /// The time of the last heartbeat, by the member's clock. Before the first, the creation time.
    pub touched: Option<Timestamp>,
    pub is_deleting: bool,
    pub finalizers: Vec<String>,
    pub counted: Option<Silence>,
    pub refused: Option<Refusal>,
    /// Whether the member is due for removal, but kept because some Service depends on it.
    pub is_held: bool,
    /// Whether a second cluster is using its ID.
    pub has_twin: bool,
    pub highest_label_id: Option<u32>,
}

#[derive(Deserialize)]
pub(crate) struct AnnounceBody {
    #[serde(default, rename = "clusterID")]
    cluster: String,
}

/// How many `seconds` leaders have waited for the next heartbeat since the one stamped `after`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Silence {
    pub after: Option<Timestamp>,
    pub seconds: u64,
}

/// When the webhook last refused a heartbeat. `after` is the stamp of the last accepted one.
#[derive(Clone, Copy, PartialEq, Deserialize)]
pub(crate) struct Refusal {
    after: Option<Timestamp>,
    at: Timestamp,
}

/// The member that a ServiceAccount is tied to.
#[derive(Clone, PartialEq)]
pub(crate) struct Account(pub Option<String>);

impl Announce {
    pub(crate) fn silence(&self) -> Duration {
        let counted = self.counted.filter(|counted| counted.after == self.touched);
        Duration::from_secs(counted.map_or(0, |counted| counted.seconds))
    }

    pub(crate) fn refusal(&self) -> Option<Timestamp> {
        self.refused.filter(|refused| refused.after == self.touched).map(|refused| refused.at)
    }

    pub(crate) fn hold_note(&self, namespace: &str) -> String {
        format!(
            "the member {} has long been silent, and stays since no other exports some of its \
             Services; if it is gone for good, run: kubectl -n {namespace} delete \
             memberclusterannounce {}",
            self.cluster,
            announce_name(&self.cluster)
        )
    }
}

impl Caches {
    pub(crate) fn watch(runtime: &mut Runtime) -> Self {
        let namespace = runtime.namespace().to_owned();
        Self {
            sets: ClusterSets::watch(runtime),
            accounts: runtime
                .cache(Watch::of(Kind::built_in::<ServiceAccount>()).namespace(&namespace)),
            announces: runtime.cache(watch("MemberClusterAnnounce").namespace(&namespace)),
            exports: runtime.cache(watch("ResourceExport").namespace(&namespace)),
            imports: runtime.cache(watch("ResourceImport").namespace(&namespace)),
            namespace,
        }
    }

    /// What an administrator should know of a member.
    pub(crate) fn warnings(&self, announce: &Announce) -> Vec<Warning> {
        let (member, namespace) = (&announce.cluster, &self.namespace);
        let is_tied = |account: &Arc<Cached<Account>>| account.0.as_ref() == Some(member);
        let mut warnings = Vec::new();
        if self.accounts.all().is_ok_and(|accounts| !accounts.iter().any(is_tied)) {
            warnings.push(Warning::new("SharedToken", format!(
                "no ServiceAccount is tied to the member {member}, so nothing keeps it to its own \
                 exports; give it one of its own, and run: kubectl -n {namespace} annotate \
                 serviceaccount NAME {CLUSTER_ID}={member}"
            )));
        }
        if announce.refusal().is_some() {
            warnings.push(Warning::new("HeartbeatRefused", format!(
                "the heartbeats of {member} are refused, since its token's ServiceAccount is gone \
                 or has another {CLUSTER_ID}; give it a token of its own"
            )));
        }
        if announce.has_twin {
            warnings.push(Warning::new(
                DUPLICATE_ID,
                format!("two clusters are using the ID {member}"),
            ));
        }
        warnings
    }
}

/// The key of one reconcile: an import's name. A Service's Endpoints import shares the group of its
/// `-service` import.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Group(pub String);

/// What exports and imports are indexed by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Index {
    /// Only an undecodable object stays indexed by its name.
    Name(ObjectKey),
    Group(Group),
    Member(String),
    LabelId(u32),
}

impl IndexKey for Index {
    fn of_name(key: ObjectKey) -> Option<Self> {
        Some(Self::Name(key))
    }
}

impl queue::Key for Group {}

impl fmt::Display for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "import/{}", self.0)
    }
}

fn group(import: &str, kind: Option<ResourceKind>) -> Index {
    let service =
        import.strip_suffix("-endpoints").filter(|_| kind == Some(ResourceKind::Endpoints));
    Index::Group(Group(service.map_or_else(|| import.to_owned(), |name| format!("{name}-service"))))
}

impl Projection for Export {
    type Body = Body;
    type Index = Index;

    fn project(meta: Meta, body: Body) -> anyhow::Result<Self> {
        Ok(Self(ExchangeResource::new(meta, body)))
    }

    fn index_by_body(&self, index: &mut Vec<Index>) {
        *index = vec![self.group(), Index::Member(self.cluster.clone())];
    }

    fn weight(&self) -> usize {
        self.cost()
    }
}

impl Projection for Import {
    type Body = Body;
    type Index = Index;

    fn project(meta: Meta, body: Body) -> anyhow::Result<Self> {
        Ok(Self(ExchangeResource::new(meta, body)))
    }

    /// An import of an unknown kind is not ours, so it gets no index key and is not cached.
    fn index_by_body(&self, index: &mut Vec<Index>) {
        *index = Vec::from_iter(
            self.resource_kind().map(|resource_kind| group(&self.name, Some(resource_kind))),
        );
        index.extend(self.identity().map(|(_, id)| Index::LabelId(id)));
    }
}

impl Projection for Announce {
    type Body = AnnounceBody;
    type Index = ObjectKey;

    fn project(meta: Meta, body: AnnounceBody) -> anyhow::Result<Self> {
        let text = |name| meta.annotations.get(name).map_or("", String::as_str);
        Ok(Self {
            cluster: body.cluster,
            touched: text(TOUCHED).parse().ok().or(meta.creation_timestamp.map(|time| time.0)),
            is_deleting: meta.deletion_timestamp.is_some(),
            counted: serde_json::from_str(text(SILENCE)).ok(),
            refused: serde_json::from_str(text(REFUSED)).ok(),
            is_held: text(HELD) == "true",
            has_twin: is_twin_active(text(TWIN_SAW), text(TOUCHED)),
            highest_label_id: text(HIGHEST_LABEL_ID).parse().ok(),
            finalizers: meta.finalizers,
        })
    }
}

impl Projection for Account {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn project(mut meta: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        Ok(Self(meta.annotations.remove(CLUSTER_ID)))
    }
}

impl Export {
    /// The export's group. An export that maps to no import gets a group of its own, since it may
    /// have a finalizer to remove.
    pub(crate) fn group(&self) -> Index {
        let import = self.import_name().unwrap_or_else(|| format!("(none, for {})", self.name));
        group(&import, self.resource_kind())
    }
}

impl Deref for Export {
    type Target = ExchangeResource;

    fn deref(&self) -> &ExchangeResource {
        &self.0
    }
}

impl Deref for Import {
    type Target = ExchangeResource;

    fn deref(&self) -> &ExchangeResource {
        &self.0
    }
}
