//! What there is to export of a Service, or why there is nothing.

use antrea_mc_api::exchange::IMPORT_PREFIX;
use antrea_mc_api::service::ServiceSpec;
use antrea_mc_api::subsets::{Address, Common, Subsets};
use mc_core::Warning;
use mc_core::model::{IpFamily, TrafficPolicy};
use mc_runtime::cache::Cached;

use super::{Service, ServiceExport};
use crate::flags::{EndpointType, Options};

/// The longest name that leaves room for the imported Service's prefix.
const NAME_LIMIT: usize = 63 - IMPORT_PREFIX.len();

pub(crate) struct DesiredExport {
    /// The Service's `spec.ports`, whole, as JSON text.
    pub service_ports: String,
    pub spec: ServiceSpec,
    /// Its endpoints, which do not name this member yet.
    pub subsets: Subsets,
    /// What the export goes without, since it cannot be carried.
    pub omission: Option<Warning>,
}

impl DesiredExport {
    /// Reasons and messages are Antrea's where it has them, since tools wait for those words.
    pub(super) fn new(
        export: &Cached<ServiceExport>,
        service: Option<&Service>,
        pods: &Subsets,
        options: &Options,
    ) -> Result<Self, Warning> {
        let refuse = |reason, message: &str| Err(Warning::new(reason, message));
        let Some(service) = service else {
            return refuse("ServiceNotFound", "Service does not exist");
        };
        if service.is_external_name {
            return refuse(
                "ServiceTypeNotSupported",
                "Service of ExternalName type is not supported",
            );
        }
        if service.is_imported {
            return refuse("ImportedService", "The Service is imported, not allowed to export");
        }
        if export.target.key.name.len() > NAME_LIMIT {
            let why = format!("no member could import a name of over {NAME_LIMIT} characters");
            return refuse("NameTooLong", &why);
        }
        let mut spec =
            service.spec.clone().map_err(|why| Warning::new("ServiceTypeNotSupported", why))?;
        let has_ipv6 = spec.families.contains(&IpFamily::V6);
        let lacks_ipv6 = has_ipv6 && !options.carries_ipv6();
        spec.families.retain(|&family| family == IpFamily::V4 || !lacks_ipv6);
        let pods =
            pods.only(|it, ip| !it.ports.is_empty() && spec.families.contains(&IpFamily::of(ip)));
        let subsets = match (options.endpoint_ip_type, service.ipv4) {
            (EndpointType::ClusterIp, None) if spec.is_headless() => {
                let why = "Service does not have a valid ClusterIP; a headless Service needs endpointIPType PodIP";
                return refuse("ServiceNoClusterIP", why);
            }
            (EndpointType::ClusterIp, None) => {
                return refuse(
                    "ServiceNoClusterIP",
                    &format!("Service does not have a valid ClusterIP; {IPV4_ONLY}"),
                );
            }
            (EndpointType::ClusterIp, Some(ip)) => {
                let (is_draining, ports) = (!pods.has_ready(), spec.ports.clone());
                let common = Common { is_draining, ports, ..Common::default() };
                let subset = (common, vec![Address { ip, hostname: None }]);
                Subsets::from_iter((!pods.is_empty()).then_some(subset))
            }
            (EndpointType::PodIp, _) if spec.families.is_empty() => {
                return refuse(
                    "IPFamilyNotSupported",
                    &format!("the Service has only IPv6, and {IPV4_ONLY}"),
                );
            }
            (EndpointType::PodIp, _) if spec.is_headless() => pods,
            (EndpointType::PodIp, _) => pods.without_hostnames(),
        };
        let omission = omission(export, &spec, lacks_ipv6);
        Ok(Self { service_ports: service.ports.clone(), spec, subsets, omission })
    }
}

const IPV4_ONLY: &str = "Antrea's gateways carry only IPv4";

fn omission(export: &ServiceExport, spec: &ServiceSpec, lacks_ipv6: bool) -> Option<Warning> {
    let is_local =
        spec.settings.as_ref().is_some_and(|it| it.traffic_policy == TrafficPolicy::Local);
    let (reason, what) = if lacks_ipv6 {
        ("IPFamilyNotSupported", format!("IPv6, since {IPV4_ONLY}; make it single-stack"))
    } else if is_local {
        let fix = "imports use the pods of all nodes; set it to Cluster";
        ("FieldNotSupported", format!("its internalTrafficPolicy Local, since {fix}"))
    } else if export.has_metadata {
        ("FieldNotSupported", "exportedLabels and exportedAnnotations; remove them".to_owned())
    } else {
        return None;
    };
    Some(Warning::new(reason, format!("the Service is exported without {what}")))
}
