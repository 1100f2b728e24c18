//! Rebuilds a cluster's export from the import's objects, for when Cloud Map lacks it. Planning
//! with the result leaves that cluster's part unchanged while the other parts are updated.

use std::sync::Arc;

use mc_core::model::{
    Affinity, Endpoint, Export, Identity, Port, Service, Settings, TrafficPolicy,
};
use mc_runtime::cache::Cached;

use crate::import::watched::{Derived, Import, Slice};

/// A rebuilt export counts as the oldest, so the import keeps its type, ports and settings.
const OLDEST: i64 = i64::MIN;

/// All that this cluster has of one import.
pub(in crate::import) struct Objects<'a> {
    pub import: &'a Import,
    pub services: &'a [Arc<Cached<Derived>>],
    pub slices: &'a [Arc<Cached<Slice>>],
}

impl Objects<'_> {
    /// Adds the endpoints of `owner` to `service`, and its export too if `service` lacks one.
    pub(super) fn restore(&self, owner: &Identity, service: &mut Service) {
        let (spec, cluster) = (&self.import.spec, owner.cluster.as_str());
        let name = self.import.services().remove(cluster).unwrap_or_default();
        let derived = self.services.iter().find(|derived| derived.target.key.name == name);
        let listed = Vec::from_iter(spec.ports.iter().filter_map(|port| Port::try_from(port).ok()));
        let ports = derived.map_or(&listed, |derived| &derived.ports);
        // Undo the name that a derived Service gives to a port which was exported without one.
        let exported = |port: &Port| match listed.iter().find(|other| other.same_number(port)) {
            Some(other) if other.name.is_empty() && port.name.starts_with("unnamed") => {
                Port { name: String::new(), ..port.clone() }
            }
            _ => port.clone(),
        };
        let declared = service.exports.iter().find(|export| export.owner == *owner);
        let (service_type, exported_at) =
            declared.map_or((spec.service_type, OLDEST), |own| (own.service_type, own.exported_at));
        let needs_export = declared.is_none();

        let before = service.endpoints.len();
        let slices = self.slices_of(cluster).filter(|slice| slice.service == name);
        for content in slices.filter_map(|slice| slice.content.as_ref()) {
            let none = content.ports.is_empty().then_some(Port::NONE);
            for port in content.ports.iter().chain(&none) {
                let Some(service_port) = none.iter().chain(ports).find(|own| own.name == port.name)
                else {
                    continue;
                };
                service.endpoints.extend(content.backends.iter().map(|backend| Endpoint {
                    owner: owner.clone(),
                    backend: backend.as_exported(),
                    endpoint_port: port.bare(),
                    service_port: exported(service_port).with_app_protocol(None),
                    service_type,
                    exported_at,
                }));
            }
        }
        // If the import has no settings, a rebuilt export would add some. It is then rebuilt only
        // if there are no endpoints to stand for it.
        let has_settings = spec.session_affinity.is_some();
        if needs_export && (has_settings || service.endpoints.len() == before) {
            let listed = Vec::from_iter(spec.ip_families.iter().filter_map(|f| f.parse().ok()));
            let with_ip = derived.filter(|derived| !derived.ips.is_empty());
            service.exports.push(Export {
                owner: owner.clone(),
                service_type,
                families: with_ip.map_or(listed, |derived| derived.families.clone()),
                ports: ports.iter().map(exported).collect(),
                settings: self.settings(derived.map(|derived| &derived.value)),
                exported_at,
            });
        }
    }

    pub(super) fn slices_of(&self, cluster: &str) -> impl Iterator<Item = &Slice> {
        let slices = self.slices.iter().map(|slice| &slice.value);
        slices.filter(move |slice| slice.cluster.as_deref() == Some(cluster))
    }

    /// The import's settings. Those that the installed CRD lacks are read from the derived Service.
    fn settings(&self, derived: Option<&Derived>) -> Settings {
        let spec = &self.import.spec;
        let policy = spec.internal_traffic_policy.as_deref().map(|it| TrafficPolicy::of(Some(it)));
        let distribution = derived.and_then(|derived| derived.traffic_distribution.clone());
        let (labels, annotations) = self.import.exported.maps();
        Settings {
            affinity: Affinity::of(
                spec.session_affinity.as_deref(),
                spec.session_affinity_config.as_ref(),
            ),
            traffic_policy: policy.or(derived.map(|it| it.traffic_policy)).unwrap_or_default(),
            traffic_distribution: spec.traffic_distribution.clone().or(distribution),
            labels,
            annotations,
        }
    }
}
