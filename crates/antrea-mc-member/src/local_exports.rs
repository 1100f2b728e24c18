//! What there is to export of a ServiceExport's Service, or why there is nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use antrea_mc_api::exchange::{self, IMPORT_PREFIX};
use antrea_mc_api::subsets::Subsets;
use k8s_openapi::api::core::v1::{self, ServicePort};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use mc_core::api::ServiceExportStatus;
use mc_core::conditions::Conditions;
use mc_core::export::{ExportController, VALID};
use mc_core::model::Port;
use mc_core::service_fields::ServiceBody;
use mc_core::slices::SliceFields;
use mc_core::{ObjectKey, Warning, labels};
use mc_runtime::cache::{Cache, Cached, Meta, Projection, Watch};
use mc_runtime::{Kind, Runtime};
use serde::Deserialize;
use serde_json::json;

use crate::flags::{EndpointType, Options};
use crate::watched::IMPORTED_SERVICE;

/// Each reason that we or Antrea's controller give the condition Valid. Any other is another
/// implementation's.
const REASONS: [&str; 10] = [
    "Succeed",
    "ServiceNotFound",
    "ServiceTypeNotSupported",
    "ImportedService",
    "ServiceWithoutEndpoints",
    "ServiceNoClusterIP",
    "NameTooLong",
    "NameCollision",
    "ExportTooLarge",
    "ExportRejected",
];

pub(crate) static CONTROLLER: ExportController = ExportController {
    name: "antrea-mc-member",
    conditions: &[VALID],
    // Before 1.13, Antrea's reasons were in snake case.
    has_reason: |reason| REASONS.contains(&reason) || reason.contains('_'),
};

/// The longest name that leaves room for the imported Service's prefix.
const NAME_LIMIT: usize = 63 - IMPORT_PREFIX.len();

/// The ServiceExports, with their Services and slices.
pub(crate) struct LocalExports {
    pub exports: Cache<ServiceExport>,
    services: Cache<Service>,
    slices: Cache<Slice>,
}

/// What there is to export of a Service.
pub(crate) struct DesiredExport {
    /// Its `spec.ports`, whole, as JSON text.
    pub service_ports: String,
    pub ports: Vec<Port>,
    pub subsets: Subsets,
}

#[derive(Clone, PartialEq)]
pub(crate) struct ServiceExport {
    pub labels: BTreeMap<String, String>,
    pub generation: Option<i64>,
    pub is_deleting: bool,
    pub conditions: Conditions,
}

#[derive(Clone, PartialEq)]
struct Service {
    is_external_name: bool,
    is_imported: bool,
    ipv4: Option<IpAddr>,
    /// The ports as JSON text, which takes a tenth of the memory.
    ports: String,
}

/// An EndpointSlice's ports and ready IPv4 addresses.
#[derive(Clone, PartialEq)]
struct Slice(Vec<Port>, Vec<IpAddr>);

#[derive(Deserialize)]
pub(crate) struct ExportBody {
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

    /// The ports and endpoints of the Service `key`, if this member exports it.
    pub(crate) async fn of(
        &self,
        key: &ObjectKey,
        options: &Options,
    ) -> anyhow::Result<Option<(Vec<Port>, Subsets)>> {
        let is_ours = |export: Arc<Cached<ServiceExport>>| {
            !export.is_deleting && options.export_selector.matches(&export.labels)
        };
        if !self.exports.get(key)?.is_some_and(is_ours) {
            return Ok(None);
        }
        let desired = self.read(key, options.endpoint_ip_type).await?;
        Ok(desired.ok().map(|desired| (desired.ports, desired.subsets)))
    }

    /// The desired export of the Service `key`, which must have a ServiceExport.
    pub(crate) async fn read(
        &self,
        key: &ObjectKey,
        mode: EndpointType,
    ) -> anyhow::Result<Result<DesiredExport, Warning>> {
        self.services.load(key, None).await?;
        self.slices.load(key, Some(labels::SERVICE_NAME)).await?;
        let (service, slices) = (self.services.get(key)?, self.slices.list(key)?);
        let service = service.as_ref().map(|service| &service.value);
        Ok(desired_export(key, service, slices.iter().map(|slice| &slice.value), mode))
    }
}

impl ServiceExport {
    pub(crate) fn watch(runtime: &mut Runtime) -> Cache<Self> {
        runtime
            .cache(Watch::of(Kind::custom::<mc_core::api::ServiceExport>(&["v1beta1", "v1alpha1"])))
    }
}

impl Projection for ServiceExport {
    type Body = ExportBody;
    type Index = ObjectKey;

    fn project(meta: Meta, body: ExportBody) -> anyhow::Result<Self> {
        let conditions = Conditions(body.status.unwrap_or_default().conditions);
        Ok(Self {
            labels: meta.labels,
            generation: meta.generation,
            is_deleting: meta.deletion_timestamp.is_some(),
            conditions,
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
        let (ports, backends) = fields
            .into_content()
            .map(|content| (content.ports, content.backends))
            .unwrap_or_default();
        Ok(Self(
            ports,
            backends
                .iter()
                .filter(|backend| backend.ready)
                .map(|backend| backend.address.ip())
                .filter(IpAddr::is_ipv4)
                .collect(),
        ))
    }
}

/// Reasons and messages are Antrea's where it has them, since tools wait for those words.
fn desired_export<'a>(
    key: &ObjectKey,
    service: Option<&Service>,
    slices: impl Iterator<Item = &'a Slice>,
    mode: EndpointType,
) -> Result<DesiredExport, Warning> {
    let refuse = |reason, message: &str| Err(Warning::new(reason, message));
    let Some(service) = service else { return refuse("ServiceNotFound", "Service does not exist") };
    if service.is_external_name {
        return refuse("ServiceTypeNotSupported", "Service of ExternalName type is not supported");
    }
    if service.is_imported {
        return refuse("ImportedService", "The Service is imported, not allowed to export");
    }
    if key.name.len() > NAME_LIMIT {
        return refuse(
            "NameTooLong",
            &format!("no member could import a name of over {NAME_LIMIT} characters"),
        );
    }
    let pods: Subsets =
        slices.map(|Slice(ports, ips)| (ports.clone(), ips.iter().copied())).collect();
    if pods.is_empty() {
        return refuse("ServiceWithoutEndpoints", "Service has no Endpoints");
    }
    let ports: Vec<ServicePort> = serde_json::from_str(&service.ports).unwrap_or_default();
    let (ports, subsets) = match (mode, service.ipv4, exchange::ports(&ports)) {
        (EndpointType::ClusterIp, None, _) => {
            return refuse("ServiceNoClusterIP", "Service does not have a valid ClusterIP");
        }
        (_, _, Err(why)) => return Err(Warning::new("ServiceTypeNotSupported", why)),
        (EndpointType::ClusterIp, Some(ip), Ok(ports)) => {
            (ports.clone(), [(ports, [ip])].into_iter().collect())
        }
        (EndpointType::PodIp, _, Ok(ports)) => (ports, pods),
    };
    Ok(DesiredExport { service_ports: service.ports.clone(), ports, subsets })
}
