//! What the importer keeps of ServiceImports, derived Services and their EndpointSlices.
//! All three are indexed by the import's key.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use mc_core::api::{ServiceImport, ServiceImportSpec, ServiceImportStatus};
use mc_core::import::Status;
use mc_core::model::{Affinity, IpFamily, Port, ServiceType, TrafficPolicy};
use mc_core::service_fields::ServiceBody;
use mc_core::slices::{SliceContent, SliceFields};
use mc_core::{ObjectKey, derived, labels, names};
use mc_runtime::cache::{Cache, Meta, Projection, Watch};
use mc_runtime::mcs::API_VERSIONS;
use mc_runtime::slices::CachedSlice;
use mc_runtime::{Kind, Runtime};
use serde::Deserialize;

use super::exported_keys::Exported;
use super::sources::Sources;
use crate::labels::{MANAGER, RELEASE, SOURCES};

/// On a retired Service's slices, in place of the MCS labels: the name of the ServiceImport.
pub(super) const RETIRED_FROM: &str = "cloudmap-mcs/retired-from";

const MOST_FOREIGN_ENTRIES: usize = 16;

#[derive(Clone)]
pub(crate) struct Caches {
    pub imports: Cache<Import>,
    pub services: Cache<Derived>,
    pub slices: Cache<Slice>,
}

impl Caches {
    pub(crate) fn watch(runtime: &mut Runtime) -> Self {
        let imports = Watch::all("imports", Kind::custom::<ServiceImport>(API_VERSIONS));
        let services = Watch::all("derived-services", Kind::built_in::<Service>());
        let slices = Watch::all("imported-slices", Kind::built_in::<EndpointSlice>());
        Self {
            imports: runtime.cache(imports),
            services: runtime.cache(services.label_selector(labels::IMPORT_NAME)),
            slices: runtime
                .cache(slices.label_selector(format!("{}={MANAGER}", labels::MANAGED_BY))),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Import {
    /// The derived-service annotation. An import without it is somebody else's.
    pub annotation: Option<String>,
    /// The value of [`labels::DERIVED_SERVICE`].
    pub backend: Option<String>,
    pub deleting: bool,
    pub exported: Exported,
    pub sources: Sources,
    /// The value of [`RELEASE`].
    pub release: Option<String>,
    pub spec: ServiceImportSpec,
    pub status: Status,
}

impl Import {
    /// The derived Service that its annotation names for each exporting cluster.
    pub(super) fn services(&self) -> BTreeMap<String, String> {
        let entries = serde_json::from_str(self.annotation.as_deref().unwrap_or_default());
        let entries: Vec<BTreeMap<String, String>> = entries.unwrap_or_default();
        let pair = |mut entry: BTreeMap<_, _>| {
            entry.remove("cluster").zip(entry.remove("derived-service"))
        };
        let named = entries.into_iter().filter_map(pair);
        named
            .filter(|(_, name)| name.starts_with(derived::PREFIX) && names::is_dns_label(name))
            .collect()
    }

    pub(crate) fn service_names(&self) -> BTreeSet<String> {
        self.services().into_values().collect()
    }
}

#[derive(Deserialize)]
pub(crate) struct ImportBody {
    spec: Option<ServiceImportSpec>,
    status: Option<ServiceImportStatus>,
}

impl Projection for Import {
    type Body = ImportBody;
    type Index = ObjectKey;

    fn project(mut meta: Meta, body: ImportBody) -> anyhow::Result<Self> {
        if !meta.annotations.contains_key(labels::DERIVED_SERVICE_ANNOTATION) {
            // A foreign import may be of any size, so cache only what the `status` command shows.
            let mut spec = body.spec.unwrap_or_default();
            spec.ips.truncate(MOST_FOREIGN_ENTRIES);
            let spec = ServiceImportSpec {
                service_type: spec.service_type,
                ips: spec.ips.clone(),
                ..Default::default()
            };
            let clusters =
                body.status.unwrap_or_default().clusters.into_iter().take(MOST_FOREIGN_ENTRIES);
            let clusters = clusters.map(|entry| entry.cluster).collect();
            let status = Status { clusters, ..Status::default() };
            return Ok(Self { spec, status, ..Self::default() });
        }
        Ok(Self {
            annotation: meta.annotations.remove(labels::DERIVED_SERVICE_ANNOTATION),
            deleting: meta.deletion_timestamp.is_some(),
            exported: Exported::on(&meta),
            sources: Sources::read(meta.annotations.get(SOURCES)),
            release: meta.annotations.remove(RELEASE),
            backend: meta.annotations.remove(labels::DERIVED_SERVICE),
            spec: body.spec.unwrap_or_default(),
            status: body.status.unwrap_or_default().into(),
        })
    }
}

/// A Service that may be a derived one.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Derived {
    pub import_label: Option<String>,
    pub cluster_label: Option<String>,
    pub controller: Option<Controller>,
    pub service_type: ServiceType,
    /// `ips` and `families` correspond by position, unless the Service is headless.
    pub ips: Vec<String>,
    pub families: Vec<IpFamily>,
    pub single_stack: bool,
    pub ports: Vec<Port>,
    pub affinity: Affinity,
    pub traffic_policy: TrafficPolicy,
    pub traffic_distribution: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Controller {
    pub kind: String,
    pub name: String,
    pub uid: String,
}

impl Derived {
    /// Whether it was derived from `import`. A restore from backup drops owner references,
    /// so without one the label decides.
    pub(crate) fn belongs_to(&self, import: &ObjectKey) -> bool {
        match &self.controller {
            Some(owner) => owner.kind == "ServiceImport" && owner.name == import.name,
            None => self.import_label.as_ref() == Some(&import.name),
        }
    }
}

impl Projection for Derived {
    type Body = ServiceBody;
    type Index = ObjectKey;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        // Other implementations of the API use the same label, but not this prefix.
        if meta.name.starts_with(derived::PREFIX) {
            meta.named_by(labels::IMPORT_NAME)
        } else {
            vec![]
        }
    }

    fn project(mut meta: Meta, ServiceBody { spec }: ServiceBody) -> anyhow::Result<Self> {
        Ok(Self {
            controller: meta.controller().map(|owner| Controller {
                kind: owner.kind.clone(),
                name: owner.name.clone(),
                uid: owner.uid.clone(),
            }),
            import_label: meta.labels.remove(labels::IMPORT_NAME),
            cluster_label: meta.labels.remove(labels::SOURCE_CLUSTER),
            service_type: ServiceType::of_cluster_ip(spec.cluster_ip.as_deref()),
            ips: derived::import_ips(spec.cluster_ips.iter().map(|ip| Some(ip.as_str()))),
            families: spec.families(),
            single_stack: spec.ip_family_policy == "SingleStack",
            ports: spec.ports.iter().filter_map(|port| port.try_into().ok()).collect(),
            affinity: spec.affinity(),
            traffic_policy: spec.traffic_policy(),
            traffic_distribution: spec.traffic_distribution,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Slice {
    /// The name of the derived Service that it backs.
    pub service: String,
    pub cluster: Option<String>,
    pub retired: bool,
    pub owner_uid: Option<String>,
    pub content: Option<SliceContent>,
}

impl CachedSlice for Slice {
    fn content(&self) -> Option<&SliceContent> {
        self.content.as_ref()
    }

    fn has_owner(&self) -> bool {
        self.owner_uid.is_some()
    }
}

impl Projection for Slice {
    type Body = SliceFields;
    type Index = ObjectKey;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        let retired = meta.named_by(RETIRED_FROM);
        if retired.is_empty() { meta.named_by(labels::IMPORT_NAME) } else { retired }
    }

    fn project(mut meta: Meta, body: SliceFields) -> anyhow::Result<Self> {
        Ok(Self {
            owner_uid: meta.controller().map(|owner| owner.uid.clone()),
            service: meta.labels.remove(labels::SERVICE_NAME).unwrap_or_default(),
            cluster: meta.labels.remove(labels::SOURCE_CLUSTER),
            retired: meta.labels.contains_key(RETIRED_FROM),
            content: body.into_content(),
        })
    }
}
