//! The ServiceExports, with their Services and slices.

mod desired;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use antrea_mc_api::service::ServiceSpec;
use antrea_mc_api::subsets::Subsets;
use k8s_openapi::api::core::v1;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use mc_core::api::{ServiceExportSpec, ServiceExportStatus};
use mc_core::conditions::Conditions;
use mc_core::locality::ClusterAffinity;
use mc_core::service_fields::ServiceBody;
use mc_core::slices::SliceFields;
use mc_core::{ObjectKey, Warning, labels};
use mc_runtime::cache::{Cache, CacheError, Cached, Meta, Projection, Watch};
use mc_runtime::mcs::API_VERSIONS;
use mc_runtime::{Kind, Runtime};
use serde::Deserialize;
use serde_json::json;

pub(crate) use self::desired::DesiredExport;
use crate::flags::Options;
use crate::watched::IMPORTED_SERVICE;

pub(crate) struct LocalExports {
    pub exports: Cache<ServiceExport>,
    services: Cache<Service>,
    slices: Cache<Slice>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct ServiceExport {
    pub labels: BTreeMap<String, String>,
    pub generation: Option<i64>,
    pub is_deleting: bool,
    pub affinity: ClusterAffinity,
    /// Whether it has `exportedLabels` or `exportedAnnotations`.
    has_metadata: bool,
    pub conditions: Conditions,
}

#[derive(Clone, PartialEq)]
struct Service {
    is_external_name: bool,
    is_imported: bool,
    ipv4: Option<IpAddr>,
    spec: Result<ServiceSpec, String>,
    /// The whole ports as JSON text, which takes a tenth of the memory.
    ports: String,
}

/// An EndpointSlice's ready and draining endpoints.
#[derive(Clone, PartialEq)]
struct Slice(Subsets);

#[derive(Deserialize)]
pub(crate) struct ExportBody {
    spec: Option<ServiceExportSpec>,
    status: Option<ServiceExportStatus>,
}

impl LocalExports {
    pub(crate) fn watch(runtime: &mut Runtime) -> Self {
        let exports = ServiceExport::watch(runtime);
        let services = runtime.dependent_cache(
            &exports,
            Watch::all("exported-services", Kind::built_in::<v1::Service>()),
        );
        let slices = runtime.dependent_cache(
            &exports,
            Watch::all("exported-slices", Kind::built_in::<EndpointSlice>()),
        );
        Self { exports, services, slices }
    }

    pub(crate) fn on_change(&self, enqueue: impl Fn(&ObjectKey) + Clone + Send + Sync + 'static) {
        self.exports.on_change(enqueue.clone());
        self.services.on_change(enqueue.clone());
        self.slices.on_change(enqueue);
    }

    /// The ServiceExport `key`, if it is this operator's to export.
    pub(crate) fn selected(
        &self,
        key: &ObjectKey,
        options: &Options,
    ) -> Result<Option<Arc<Cached<ServiceExport>>>, CacheError> {
        let export = self.exports.get(key)?;
        Ok(export.filter(|it| !it.is_deleting && options.export_selector.matches(&it.labels)))
    }

    /// What there is to export of the Service of `export`, or why there is nothing.
    pub(crate) async fn read(
        &self,
        export: &Cached<ServiceExport>,
        options: &Options,
    ) -> anyhow::Result<Result<DesiredExport, Warning>> {
        let key = &export.target.key;
        self.services.load(key, None).await?;
        self.slices.load(key, Some(labels::SERVICE_NAME)).await?;
        let (service, slices) = (self.services.get(key)?, self.slices.list(key)?);
        let pods = Subsets::union(slices.iter().map(|slice| slice.0.clone()));
        Ok(DesiredExport::new(export, service.as_ref().map(|it| &it.value), &pods, options))
    }
}

impl ServiceExport {
    pub(crate) fn watch(runtime: &mut Runtime) -> Cache<Self> {
        runtime.cache(Watch::of(Kind::custom::<mc_core::api::ServiceExport>(API_VERSIONS)))
    }
}

impl Projection for ServiceExport {
    type Body = ExportBody;
    type Index = ObjectKey;

    fn project(meta: Meta, body: ExportBody) -> anyhow::Result<Self> {
        Ok(Self {
            affinity: ClusterAffinity::of(&meta.annotations),
            labels: meta.labels,
            generation: meta.generation,
            is_deleting: meta.deletion_timestamp.is_some(),
            has_metadata: body.spec.is_some_and(|spec| spec != ServiceExportSpec::default()),
            conditions: Conditions(body.status.unwrap_or_default().conditions),
        })
    }
}

impl Projection for Service {
    type Body = ServiceBody;
    type Index = ObjectKey;

    fn project(meta: Meta, ServiceBody { spec }: ServiceBody) -> anyhow::Result<Self> {
        Ok(Self {
            is_external_name: spec.r#type == "ExternalName",
            is_imported: meta.annotations.contains_key(IMPORTED_SERVICE),
            ipv4: spec.cluster_ips.iter().filter_map(|ip| ip.parse().ok()).find(IpAddr::is_ipv4),
            spec: ServiceSpec::of(&spec),
            ports: json!(spec.ports).to_string(),
        })
    }
}

impl Projection for Slice {
    type Body = SliceFields;
    type Index = ObjectKey;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        meta.named_by(labels::SERVICE_NAME)
    }

    fn project(_: Meta, fields: SliceFields) -> anyhow::Result<Self> {
        let content = fields.into_content();
        Ok(Self(
            content
                .map(|it| Subsets::of_backends(None, &it.ports, it.backends))
                .unwrap_or_default(),
        ))
    }
}
