//! What the importer keeps of the leader's imports, and of the objects made from them.

mod import_key;

use std::ops::Deref;

use antrea_mc_api::cluster_info::ClusterInfo;
use antrea_mc_api::exchange::{self, ExchangeResource, IMPORT_PREFIX, ResourceKind};
use antrea_mc_api::service;
use antrea_mc_api::subsets::Subsets;
use k8s_openapi::api::core::v1;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use mc_core::api::{ServiceImportSpec, ServiceImportStatus};
use mc_core::import::Status;
use mc_core::model::{Affinity, Backend, ClusterId, IpFamily, Port, ServiceType};
use mc_core::service_fields::ServiceBody;
use mc_core::slices::{SliceContent, SliceFields};
use mc_core::{ObjectKey, labels};
use mc_runtime::cache::{Cache, CacheError, Meta, NameOr, Projection, Watch};
use mc_runtime::mcs::API_VERSIONS;
use mc_runtime::slices::CachedSlice;
use mc_runtime::{Kind, Runtime};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

pub(crate) use self::import_key::ImportKey;

/// These annotations mark what was imported. Nothing without one is changed or deleted.
pub(crate) const IMPORTED_SERVICE: &str = "multicluster.antrea.io/imported-service";
pub(crate) const IMPORTED_POLICY: &str = "multicluster.antrea.io/imported-acnp";

/// The label on held objects. `v1` is the version of this format.
pub(crate) const HELD: &str = "v1.antrea-mc-member/held";

/// On an imported Service, the import's `trafficDistribution`, for use while the leader is away. The
/// field itself takes only the values that this cluster's version knows.
pub(crate) const DISTRIBUTION: &str = "v1.antrea-mc-member/traffic-distribution";

/// The `managed-by` label of our slices.
pub(crate) const MANAGER: &str = "antrea-mc-member";

/// On an Endpoints, this label makes Kubernetes delete the slices that mirror it.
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
pub(crate) struct Import(pub ExchangeResource);

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Service {
    pub is_ours: bool,
    pub is_held: bool,
    /// Whether it is a ClusterIP Service with no selector, and marked as the Antrea agent needs.
    pub is_plain: bool,
    pub is_headless: bool,
    pub is_single_stack: bool,
    pub ips: Vec<String>,
    pub families: Vec<IpFamily>,
    pub ports: Vec<Port>,
    pub affinity: Affinity,
    pub distribution: Option<String>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct ServiceImport {
    /// Whether it has the imported annotation, which Antrea's controller does not set.
    pub is_marked: bool,
    /// The value of [`labels::DERIVED_SERVICE`].
    pub backend: Option<String>,
    /// `None` if it is incomplete, which Antrea's CRD allows.
    pub spec: Option<ServiceImportSpec>,
    pub status: Status,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Slice {
    pub is_ours: bool,
    pub owner_uid: String,
    pub content: Option<SliceContent>,
    /// The member that exports its endpoints, if that is known.
    pub cluster: Option<ClusterId>,
    /// Whether its labels tie it to the ServiceImport.
    pub is_labelled: bool,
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
        let clusters = antrea_mc_api::watch("ClusterInfoImport").namespace(runtime.namespace());
        Self {
            services: runtime.cache(Watch::of(Kind::built_in::<v1::Service>())),
            service_imports: runtime
                .cache(Watch::of(Kind::custom::<mc_core::api::ServiceImport>(API_VERSIONS))),
            slices: runtime.cache(Watch::of(Kind::built_in::<EndpointSlice>())),
            endpoints: runtime.cache(Watch::of(Kind::built_in::<v1::Endpoints>())),
            clusters: runtime.cache(clusters),
            identities: runtime.cache(antrea_mc_api::watch("LabelIdentity")),
            policies: runtime.cache(of_antrea("ClusterNetworkPolicy")),
        }
    }

    pub(crate) fn on_change(&self, enqueue: impl Fn(&ImportKey) + Clone + Send + Sync + 'static) {
        self.services.on_change(enqueue.clone());
        self.service_imports.on_change(enqueue.clone());
        self.slices.on_change(enqueue.clone());
        self.endpoints.on_change(enqueue.clone());
        self.clusters.on_change(enqueue.clone());
        self.identities.on_change(enqueue.clone());
        self.policies.on_change(enqueue);
    }

    pub(crate) fn keys(&self) -> Vec<ImportKey> {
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

    /// The endpoints in our slices of `key`.
    pub(crate) fn subsets_of(&self, key: &ImportKey) -> Result<Subsets, CacheError> {
        let slices = self.slices.list(key)?;
        Ok(Subsets::union(slices.iter().filter_map(|slice| slice.subsets())))
    }

    pub(crate) fn highest_label_id(&self) -> Option<u32> {
        let id = |key: &ImportKey| match key {
            ImportKey::LabelId(id) => u32::try_from(*id).ok(),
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
pub(crate) fn of_antrea(kind: &'static str) -> Watch {
    Watch::of(Kind::foreign("Antrea", "crd.antrea.io", kind, &["v1beta1"])).optional()
}

fn of_service(namespace: &str, name: &str) -> Vec<ImportKey> {
    Vec::from_iter(
        name.strip_prefix(IMPORT_PREFIX)
            .map(|name| ImportKey::Service(ObjectKey::new(namespace, name))),
    )
}

impl Projection for Import {
    type Body = exchange::Body;
    type Index = NameOr<ImportKey>;

    fn project(meta: Meta, body: exchange::Body) -> anyhow::Result<Self> {
        let mut import = ExchangeResource::new(meta, body);
        // Only the sources of a Service's endpoints are read.
        if import.resource_kind() != Some(ResourceKind::Endpoints) {
            import.sources = Vec::new();
        }
        Ok(Self(import))
    }

    fn index_by_body(&self, index: &mut Vec<Self::Index>) {
        let import_key = self.subject.as_ref().map(|subject| match subject.resource_kind {
            ResourceKind::Service | ResourceKind::Endpoints => {
                ImportKey::Service(ObjectKey::new(&subject.namespace, &subject.name))
            }
            ResourceKind::ClusterInfo => ImportKey::Cluster(self.name.clone()),
            ResourceKind::LabelIdentity => ImportKey::Label(self.name.clone()),
            ResourceKind::Policy => ImportKey::Policy(subject.name.clone()),
        });
        let id = self.identity().map(|(_, id)| ImportKey::LabelId(id.into()));
        *index = import_key.into_iter().chain(id).map(NameOr::Key).collect();
    }
}

impl Projection for Service {
    type Body = ServiceBody;
    type Index = ImportKey;

    fn index(meta: &Meta) -> Vec<ImportKey> {
        of_service(&meta.namespace, &meta.name)
    }

    fn project(meta: Meta, ServiceBody { spec }: ServiceBody) -> anyhow::Result<Self> {
        let is_plain = spec.r#type == "ClusterIP"
            && spec.selector.is_empty()
            && meta.annotations.get(IMPORTED_SERVICE).is_some_and(|mark| mark == "true");
        Ok(Self {
            is_ours: meta.annotations.contains_key(IMPORTED_SERVICE),
            is_held: meta.labels.contains_key(HELD),
            is_plain,
            is_headless: ServiceType::of_cluster_ip(spec.cluster_ip.as_deref())
                == ServiceType::Headless,
            is_single_stack: spec.ip_family_policy == "SingleStack",
            families: spec.families(),
            ports: service::ports(&spec.ports).unwrap_or_default(),
            affinity: spec.affinity(),
            distribution: meta.annotations.get(DISTRIBUTION).cloned(),
            ips: spec.cluster_ips.into_iter().filter(|ip| ip != "None").collect(),
        })
    }
}

#[derive(Deserialize)]
pub(crate) struct ServiceImportBody {
    #[serde(default)]
    spec: Value,
    status: Option<ServiceImportStatus>,
}

impl Projection for ServiceImport {
    type Body = ServiceImportBody;
    type Index = ImportKey;

    fn index(meta: &Meta) -> Vec<ImportKey> {
        vec![ImportKey::Service(meta.key())]
    }

    fn project(mut meta: Meta, body: ServiceImportBody) -> anyhow::Result<Self> {
        Ok(Self {
            is_marked: meta.annotations.contains_key(IMPORTED_SERVICE),
            backend: meta.annotations.remove(labels::DERIVED_SERVICE),
            spec: serde_json::from_value(body.spec).ok(),
            status: body.status.unwrap_or_default().into(),
        })
    }
}

impl ServiceImport {
    /// Antrea's controller does not annotate its ServiceImports, so they are known by the IP of
    /// the imported `service`.
    pub(crate) fn is_ours(&self, service: Option<&Service>) -> bool {
        let first_ip = self.spec.as_ref().and_then(|spec| spec.ips.first());
        let has_ip = |service: &Service| first_ip.is_some_and(|ip| service.ips.contains(ip));
        self.is_marked || service.is_some_and(|service| service.is_ours && has_ip(service))
    }
}

impl Projection for Slice {
    type Body = SliceFields;
    type Index = ImportKey;

    fn index(meta: &Meta) -> Vec<ImportKey> {
        meta.labels
            .get(labels::SERVICE_NAME)
            .map(|name| of_service(&meta.namespace, name))
            .unwrap_or_default()
    }

    fn project(meta: Meta, fields: SliceFields) -> anyhow::Result<Self> {
        let is_ours = meta.labels.get(labels::MANAGED_BY).is_some_and(|manager| manager == MANAGER);
        let owner_uid = meta.controller().map(|owner| owner.uid.clone()).unwrap_or_default();
        Ok(Self {
            is_ours,
            owner_uid,
            content: fields.into_content().filter(|_| is_ours),
            cluster: meta.labels.get(labels::SOURCE_CLUSTER).and_then(|id| id.parse().ok()),
            is_labelled: meta.labels.contains_key(labels::IMPORT_NAME),
        })
    }
}

impl Slice {
    /// Its endpoints as they were exported.
    pub(crate) fn subsets(&self) -> Option<Subsets> {
        let SliceContent { ports, backends, .. } = self.content.as_ref()?;
        Some(Subsets::of_backends(
            self.cluster.as_ref(),
            ports,
            backends.iter().map(Backend::as_exported),
        ))
    }
}

impl CachedSlice for Slice {
    fn content(&self) -> Option<&SliceContent> {
        self.content.as_ref()
    }

    fn has_owner(&self) -> bool {
        !self.owner_uid.is_empty()
    }
}

#[derive(Deserialize)]
pub(crate) struct EndpointsBody {
    subsets: Option<Vec<IgnoredAny>>,
}

impl Projection for Endpoints {
    type Body = EndpointsBody;
    type Index = ImportKey;

    fn index(meta: &Meta) -> Vec<ImportKey> {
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
    type Index = ImportKey;

    fn index(meta: &Meta) -> Vec<ImportKey> {
        vec![ImportKey::Cluster(meta.name.clone())]
    }

    fn project(meta: Meta, body: Self::Body) -> anyhow::Result<Self> {
        Ok(Self { info: body.spec, is_held: meta.labels.contains_key(HELD) })
    }
}

impl Projection for Identity {
    type Body = Body<Self>;
    type Index = ImportKey;

    fn index(meta: &Meta) -> Vec<ImportKey> {
        vec![ImportKey::Label(meta.name.clone())]
    }

    fn project(meta: Meta, body: Self::Body) -> anyhow::Result<Self> {
        Ok(Self { is_held: meta.labels.contains_key(HELD), ..body.spec })
    }

    fn index_by_body(&self, index: &mut Vec<Self::Index>) {
        index.push(ImportKey::LabelId(self.id));
    }
}

impl Projection for Policy {
    type Body = Body<Value>;
    type Index = ImportKey;

    fn index(meta: &Meta) -> Vec<ImportKey> {
        Vec::from_iter(
            meta.name.strip_prefix(IMPORT_PREFIX).map(|name| ImportKey::Policy(name.to_owned())),
        )
    }

    fn project(meta: Meta, Body { spec }: Self::Body) -> anyhow::Result<Self> {
        let is_ours = meta.annotations.contains_key(IMPORTED_POLICY);
        let spec = if is_ours { spec } else { Value::Null };
        Ok(Self { is_ours, is_held: meta.labels.contains_key(HELD), spec })
    }
}

impl Deref for Import {
    type Target = ExchangeResource;

    fn deref(&self) -> &ExchangeResource {
        &self.0
    }
}
