//! What the exporter keeps of ServiceExports, their Services and their EndpointSlices.

use std::collections::BTreeMap;

use mc_core::api::{ServiceExport, ServiceExportSpec, ServiceExportStatus};
use mc_core::conditions::Conditions;
use mc_core::locality::ClusterAffinity;
use mc_core::model::{Affinity, IpFamily, Port, ServiceType, TrafficPolicy};
use mc_core::service_fields::ServiceBody;
use mc_core::slices::{SliceContent, SliceFields};
use mc_core::{ObjectKey, labels};
use mc_runtime::cache::{Cache, Meta, ObjectVersion, Projection, Watch};
use mc_runtime::mcs::API_VERSIONS;
use mc_runtime::writer::Change;
use mc_runtime::{Kind, Runtime};
use serde::Deserialize;

use crate::labels::DNS_LABELS;

/// Keeps a ServiceExport until its instances are gone. AWS's controller uses the same.
const FINALIZER: &str = "multicluster.k8s.aws/service-export-finalizer";

/// The most bytes that are kept of one map of an export. The API server allows a megabyte.
const MAP_LIMIT: usize = 8192;

#[derive(Clone, Debug, Default)]
pub(crate) struct Export {
    /// In Unix milliseconds.
    pub created_at: i64,
    pub generation: Option<i64>,
    pub deleting: bool,
    pub finalizers: Vec<String>,
    /// `None` if they are too large to keep.
    pub labels: Option<BTreeMap<String, String>>,
    pub affinity: ClusterAffinity,
    pub spec: ServiceExportSpec,
    /// The spec fields that were dropped because they are far too large for a record.
    pub oversized: Vec<&'static str>,
    pub conditions: Conditions,
}

impl Export {
    pub(crate) fn watch(runtime: &mut Runtime) -> Cache<Self> {
        runtime.cache(Watch::all("exports", Kind::custom::<ServiceExport>(API_VERSIONS)))
    }

    /// The change that adds or removes our finalizer, if one is needed. `target` is this export.
    pub(crate) fn set_finalizer(&self, target: &ObjectVersion, wanted: bool) -> Option<Change> {
        Change::finalizer(target, &self.finalizers, FINALIZER, wanted)
    }

    pub(super) fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|name| name == FINALIZER)
    }
}

/// Ignores the generation, since a status write may raise it.
impl PartialEq for Export {
    fn eq(&self, other: &Self) -> bool {
        fn gist(export: &Export) -> impl PartialEq {
            (
                export.created_at,
                export.deleting,
                &export.finalizers,
                &export.labels,
                &export.affinity,
                &export.spec,
                &export.oversized,
                &export.conditions,
            )
        }
        // Labels that were too large to cache may have changed, so such exports are never equal.
        gist(self) == gist(other) && self.labels.is_some()
    }
}

#[derive(Deserialize)]
pub(crate) struct ExportBody {
    spec: Option<ServiceExportSpec>,
    status: Option<ServiceExportStatus>,
}

impl Projection for Export {
    type Body = ExportBody;
    type Index = ObjectKey;

    fn project(meta: Meta, body: ExportBody) -> anyhow::Result<Self> {
        let fits = |map: &BTreeMap<String, String>| {
            map.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() <= MAP_LIMIT
        };
        let (mut spec, mut oversized) = (body.spec.unwrap_or_default(), Vec::new());
        for (field, map) in [
            ("exportedAnnotations", &mut spec.exported_annotations),
            ("exportedLabels", &mut spec.exported_labels),
        ] {
            if !fits(map) {
                map.clear();
                oversized.push(field);
            }
        }
        Ok(Self {
            created_at: meta.creation_timestamp.map_or(0, |time| time.0.as_millisecond()),
            generation: meta.generation,
            deleting: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers,
            affinity: ClusterAffinity::of(&meta.annotations),
            labels: Some(meta.labels).filter(fits),
            spec,
            oversized,
            conditions: Conditions(body.status.unwrap_or_default().conditions),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Service {
    ExternalName,
    Exportable(Exportable),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Exportable {
    pub service_type: ServiceType,
    /// `families` and `ports` keep the Service's own order.
    pub families: Vec<IpFamily>,
    pub ports: Vec<Port>,
    pub affinity: Affinity,
    pub traffic_policy: TrafficPolicy,
    pub traffic_distribution: Option<String>,
    /// Whether Kubernetes makes its slices, and nobody else has given it labels of the MCS API.
    pub takes_dns_labels: bool,
}

impl Projection for Service {
    type Body = ServiceBody;
    type Index = ObjectKey;

    fn project(meta: Meta, ServiceBody { spec }: ServiceBody) -> anyhow::Result<Self> {
        if spec.r#type == "ExternalName" {
            return Ok(Self::ExternalName);
        }
        let (families, has) = (spec.families(), |label| meta.labels.contains_key(label));
        let is_free = has(DNS_LABELS) || !(has(labels::IMPORT_NAME) || has(labels::SOURCE_CLUSTER));
        Ok(Self::Exportable(Exportable {
            service_type: ServiceType::of_cluster_ip(spec.cluster_ip.as_deref()),
            families: if families.is_empty() { vec![IpFamily::V4] } else { families },
            ports: spec.ports.iter().map(Port::try_from).collect::<Result<_, _>>()?,
            affinity: spec.affinity(),
            traffic_policy: spec.traffic_policy(),
            traffic_distribution: spec.traffic_distribution,
            // With the labels and such a name, it would pass for a derived Service, and be deleted.
            takes_dns_labels: is_free
                && !spec.selector.is_empty()
                && !meta.name.starts_with(mc_core::derived::PREFIX),
        }))
    }
}

/// An EndpointSlice, indexed by its Service. A slice of FQDNs has no content.
#[derive(Clone, PartialEq)]
pub(super) struct Slice {
    pub content: Option<SliceContent>,
    pub has_dns_labels: bool,
}

impl Projection for Slice {
    type Body = SliceFields;
    type Index = ObjectKey;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        meta.named_by(labels::SERVICE_NAME)
    }

    fn project(meta: Meta, body: SliceFields) -> anyhow::Result<Self> {
        Ok(Self {
            content: body.into_content(),
            has_dns_labels: meta.labels.contains_key(DNS_LABELS),
        })
    }
}
