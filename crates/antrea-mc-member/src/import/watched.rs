//! What the importer keeps of the leader's imports, and of the objects made from them.

use std::net::IpAddr;
use std::ops::Deref;

use antrea_mc_api::cluster_info::ClusterInfo;
use antrea_mc_api::exchange::{self, IMPORT_PREFIX, Parcel, Sort};
use antrea_mc_api::subsets::Subsets;
use k8s_openapi::api::core::v1::{self, ServicePort};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use mc_core::model::Port;
use mc_core::slices::{SliceContent, SliceFields};
use mc_core::{ObjectKey, labels};
use mc_runtime::cache::{Cache, CacheError, Meta, Projection, Watch};
use mc_runtime::{Kind, Runtime};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::Topic;
use super::hold::HELD;
use super::own::OWN_ADDRESSES;

/// These annotations mark what was imported. Nothing without one is changed or deleted.
pub(crate) const IMPORTED_SERVICE: &str = "multicluster.antrea.io/imported-service";
pub(super) const IMPORTED_POLICY: &str = "multicluster.antrea.io/imported-acnp";

/// The `managed-by` label of our slices.
pub(super) const MANAGER: &str = "antrea-mc-member";

/// On an Endpoints, it has Kubernetes delete the slices that it has made of it.
pub(crate) const SKIP_MIRROR: &str = "endpointslice.kubernetes.io/skip-mirror";

pub(crate) struct Imported {
    pub services: Cache<Service>,
    pub service_imports: Cache<ServiceImport>,
    pub slices: Cache<Slice>,
    /// What Antrea's controller wrote in place of slices.
    pub endpoints: Cache<Endpoints>,
    pub clusters: Cache<Cluster>,
    pub identities: Cache<Identity>,
    pub policies: Cache<Policy>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Import(pub Parcel);

#[derive(Clone, PartialEq)]
pub(crate) struct Service {
    pub is_ours: bool,
    pub is_held: bool,
    /// Whether it is a ClusterIP Service with no selector, and marked as the Antrea agent needs.
    pub is_plain: bool,
    pub ip: String,
    pub ports: Vec<Port>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct ServiceImport {
    /// Antrea's controller marks none.
    pub is_marked: bool,
    pub is_headless: bool,
    pub ips: Vec<String>,
    pub ports: Vec<Port>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Slice {
    pub is_ours: bool,
    pub owner_uid: String,
    pub content: Option<SliceContent>,
    /// Those of its addresses that are this cluster's.
    pub own: Vec<IpAddr>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Endpoints {
    pub is_ours: bool,
    pub is_mirrored: bool,
    pub is_empty: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Cluster {
    pub info: ClusterInfo,
    pub is_held: bool,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Identity {
    pub label: String,
    pub id: i64,
    #[serde(skip)]
    pub is_held: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Policy {
    pub is_ours: bool,
    pub is_held: bool,
    pub spec: Value,
}

#[derive(Deserialize)]
pub(crate) struct Body<Spec: Default> {
    #[serde(default)]
    spec: Spec,
}

impl Imported {
    pub(crate) fn watch(runtime: &mut Runtime) -> Self {
        let clusters = antrea_mc_api::watch("ClusterInfoImport").within(runtime.namespace());
        Self {
            services: runtime.cache(Watch::of(Kind::built_in::<v1::Service>())),
            service_imports: runtime.cache(Watch::of(Kind::custom::<mc_core::api::ServiceImport>(
                &["v1beta1", "v1alpha1"],
            ))),
            slices: runtime.cache(Watch::of(Kind::built_in::<EndpointSlice>())),
            endpoints: runtime.cache(Watch::of(Kind::built_in::<v1::Endpoints>())),
            clusters: runtime.cache(clusters),
            identities: runtime.cache(antrea_mc_api::watch("LabelIdentity")),
            policies: runtime.cache(of_antrea("ClusterNetworkPolicy")),
        }
    }

    pub(super) fn on_change(&self, wake: impl Fn(&ObjectKey) + Clone + Send + Sync + 'static) {
        self.services.on_change(wake.clone());
        self.service_imports.on_change(wake.clone());
        self.slices.on_change(wake.clone());
        self.endpoints.on_change(wake.clone());
        self.clusters.on_change(wake.clone());
        self.identities.on_change(wake.clone());
        self.policies.on_change(wake);
    }

    pub(super) fn keys(&self) -> Vec<ObjectKey> {
        let of_services = [
            self.services.keys(),
            self.service_imports.keys(),
            self.slices.keys(),
            self.endpoints.keys(),
        ];
        of_services
            .into_iter()
            .chain([self.clusters.keys(), self.identities.keys(), self.policies.keys()])
            .flatten()
            .collect()
    }

    /// The endpoints in our slices of the topic `key`.
    pub(crate) fn subsets_of(&self, key: &ObjectKey) -> Result<Subsets, CacheError> {
        let slices = self.slices.list(key)?;
        let contents = slices.iter().filter_map(|slice| slice.content.as_ref());
        Ok(contents
            .map(|it| (it.ports.clone(), it.backends.iter().map(|backend| backend.address.ip())))
            .collect())
    }

    pub(crate) fn highest_label_id(&self) -> Option<u32> {
        let id = |key: &ObjectKey| match Topic::of(key)? {
            Topic::Id(id) => id.parse().ok(),
            _ => None,
        };
        self.identities.keys().iter().filter_map(id).max()
    }

    /// Whether anything imported is left. A Service goes after all that belongs to it.
    pub(crate) fn has_any(&self) -> Result<bool, CacheError> {
        Ok(self.services.all()?.iter().any(|service| service.is_ours)
            || self.service_imports.all()?.iter().any(|import| import.is_marked)
            || self.policies.all()?.iter().any(|policy| policy.is_ours)
            || !self.clusters.keys().is_empty()
            || !self.identities.keys().is_empty())
    }
}

/// One of Antrea's own kinds. A cluster without them still imports all else.
pub(super) fn of_antrea(kind: &'static str) -> Watch {
    Watch::of(Kind::foreign("Antrea", "crd.antrea.io", kind, &["v1beta1"])).optional()
}

fn of_service(namespace: &str, name: &str) -> Vec<ObjectKey> {
    Vec::from_iter(
        name.strip_prefix(IMPORT_PREFIX)
            .map(|name| Topic::Service(ObjectKey::new(namespace, name)).key()),
    )
}

fn ports_in(spec: &Value) -> Vec<Port> {
    exchange::ports(&Vec::<ServicePort>::deserialize(&spec["ports"]).unwrap_or_default())
        .unwrap_or_default()
}

impl Projection for Import {
    type Body = exchange::Body;

    fn project(meta: Meta, body: exchange::Body) -> anyhow::Result<Self> {
        Ok(Self(Parcel { sources: Vec::new(), ..Parcel::new(meta, body) }))
    }

    fn refile(&self, index: &mut Vec<ObjectKey>) {
        let topic = self.subject.as_ref().map(|subject| match subject.sort {
            Sort::Service | Sort::Endpoints => {
                Topic::Service(ObjectKey::new(&subject.namespace, &subject.name))
            }
            Sort::ClusterInfo => Topic::Cluster(self.name.clone()),
            Sort::LabelIdentity => Topic::Label(self.name.clone()),
            Sort::Policy => Topic::Policy(subject.name.clone()),
        });
        let id = self.identity().map(|(_, id)| Topic::Id(id.to_string()));
        *index = topic.iter().chain(&id).map(Topic::key).collect();
    }
}

impl Projection for Service {
    type Body = Body<Value>;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        of_service(&meta.namespace, &meta.name)
    }

    fn project(meta: Meta, Body { spec }: Self::Body) -> anyhow::Result<Self> {
        let is_plain = spec["type"] == "ClusterIP"
            && spec["selector"].is_null()
            && meta.annotations.get(IMPORTED_SERVICE).is_some_and(|mark| mark == "true");
        let ip = spec["clusterIP"].as_str().unwrap_or_default().to_owned();
        Ok(Self {
            is_ours: meta.annotations.contains_key(IMPORTED_SERVICE),
            is_held: meta.labels.contains_key(HELD),
            is_plain,
            ip,
            ports: ports_in(&spec),
        })
    }
}

impl Projection for ServiceImport {
    type Body = Body<Value>;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        vec![Topic::Service(meta.key()).key()]
    }

    fn project(meta: Meta, Body { spec }: Self::Body) -> anyhow::Result<Self> {
        let ips = Vec::deserialize(&spec["ips"]).unwrap_or_default();
        Ok(Self {
            is_marked: meta.annotations.contains_key(IMPORTED_SERVICE),
            is_headless: spec["type"] == "Headless",
            ips,
            ports: ports_in(&spec),
        })
    }
}

impl Projection for Slice {
    type Body = SliceFields;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        meta.labels
            .get(labels::SERVICE_NAME)
            .map(|name| of_service(&meta.namespace, name))
            .unwrap_or_default()
    }

    fn project(meta: Meta, fields: SliceFields) -> anyhow::Result<Self> {
        let is_ours = meta.labels.get(labels::MANAGED_BY).is_some_and(|manager| manager == MANAGER);
        let owner_uid = meta.controller().map(|owner| owner.uid.clone()).unwrap_or_default();
        let own = meta.annotations.get(OWN_ADDRESSES).filter(|_| is_ours);
        let own = own.into_iter().flat_map(|list| list.split(',')).flat_map(str::parse).collect();
        Ok(Self { is_ours, owner_uid, content: fields.into_content().filter(|_| is_ours), own })
    }
}

#[derive(Deserialize)]
pub(crate) struct EndpointsBody {
    subsets: Option<Vec<IgnoredAny>>,
}

impl Projection for Endpoints {
    type Body = EndpointsBody;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        of_service(&meta.namespace, &meta.name)
    }

    fn project(meta: Meta, body: EndpointsBody) -> anyhow::Result<Self> {
        let is_mirrored = meta.labels.get(SKIP_MIRROR).is_none_or(|skip| skip != "true");
        Ok(Self {
            is_ours: meta.annotations.contains_key(IMPORTED_SERVICE),
            is_mirrored,
            is_empty: body.subsets.is_none_or(|all| all.is_empty()),
        })
    }
}

impl Projection for Cluster {
    type Body = Body<ClusterInfo>;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        vec![Topic::Cluster(meta.name.clone()).key()]
    }

    fn project(meta: Meta, body: Self::Body) -> anyhow::Result<Self> {
        Ok(Self { info: body.spec, is_held: meta.labels.contains_key(HELD) })
    }
}

impl Projection for Identity {
    type Body = Body<Self>;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        vec![Topic::Label(meta.name.clone()).key()]
    }

    fn project(meta: Meta, body: Self::Body) -> anyhow::Result<Self> {
        Ok(Self { is_held: meta.labels.contains_key(HELD), ..body.spec })
    }

    fn refile(&self, index: &mut Vec<ObjectKey>) {
        index.push(Topic::Id(self.id.to_string()).key());
    }
}

impl Projection for Policy {
    type Body = Body<Value>;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        Vec::from_iter(
            meta.name.strip_prefix(IMPORT_PREFIX).map(|name| Topic::Policy(name.to_owned()).key()),
        )
    }

    fn project(meta: Meta, Body { spec }: Self::Body) -> anyhow::Result<Self> {
        let is_ours = meta.annotations.contains_key(IMPORTED_POLICY);
        let spec = if is_ours { spec } else { Value::Null };
        Ok(Self { is_ours, is_held: meta.labels.contains_key(HELD), spec })
    }
}

impl Deref for Import {
    type Target = Parcel;

    fn deref(&self) -> &Parcel {
        &self.0
    }
}
