use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Backend, ClusterId, Identity, IpFamily, Port, Settings, merge_ports};
use crate::ObjectKey;

/// Everything that the clusters of a clusterset have published about one service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    /// The namespace and name, the same in every cluster.
    pub key: ObjectKey,
    /// The endpoints of all clusters.
    pub endpoints: Vec<Endpoint>,
    /// The explicit export records. A cluster can publish endpoints without one.
    pub exports: Vec<Export>,
}

/// One port of one exported pod address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    /// The exporting cluster.
    pub owner: Identity,
    /// The address, with its readiness and names.
    pub backend: Backend,
    /// The port that the pod listens on.
    pub endpoint_port: Port,
    /// The Service port that leads there.
    pub service_port: Port,
    /// The type of the exported Service.
    pub service_type: ServiceType,
    /// When the ServiceExport was created, in Unix milliseconds.
    pub exported_at: i64,
}

/// One cluster's export of a service, apart from its pods.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Export {
    /// The exporting cluster.
    pub owner: Identity,
    /// The type of the exported Service.
    pub service_type: ServiceType,
    /// The Service's families, in its own order.
    pub families: Vec<IpFamily>,
    /// The Service's ports.
    pub ports: Vec<Port>,
    /// The other settings that the export asks of the import.
    pub settings: Settings,
    /// When the ServiceExport was created, in Unix milliseconds.
    pub exported_at: i64,
}

/// ClusterSetIP for a service behind virtual IPs, Headless for one whose clients reach the pods.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
)]
pub enum ServiceType {
    /// Behind virtual IPs.
    #[default]
    ClusterSetIP,
    /// Without a virtual IP.
    Headless,
}

/// What one cluster contributes to a [`Service`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source<'a> {
    /// The exporting cluster.
    pub cluster: &'a ClusterId,
    /// The type of its Service.
    pub service_type: ServiceType,
    /// The families of its Service and its addresses.
    pub families: Vec<IpFamily>,
    /// The ports of its Service, sorted.
    pub ports: Vec<Port>,
    /// `None` if the cluster publishes only endpoints, and no [`Export`].
    pub settings: Option<&'a Settings>,
    /// When it began to export, in Unix milliseconds.
    pub exported_at: i64,
    /// Its endpoints.
    pub endpoints: Vec<&'a Endpoint>,
}

impl Service {
    /// The exporting clusters, oldest export first, ties broken by cluster id. The result
    /// does not depend on the order of `endpoints` or `exports`.
    pub fn sources(&self) -> Vec<Source<'_>> {
        let mut clusters: BTreeMap<&ClusterId, (Vec<&Endpoint>, Vec<&Export>)> = BTreeMap::new();
        for endpoint in &self.endpoints {
            clusters.entry(&endpoint.owner.cluster).or_default().0.push(endpoint);
        }
        for export in &self.exports {
            clusters.entry(&export.owner.cluster).or_default().1.push(export);
        }
        let mut sources: Vec<_> = clusters
            .into_iter()
            .filter_map(|(cluster, (endpoints, exports))| {
                // A cluster briefly has two exports while it replaces one. The newer wins.
                let export = exports.into_iter().max_by_key(|&export| (export.exported_at, export));
                Source::new(cluster, endpoints, export)
            })
            .collect();
        sources.sort_by_key(|source| (source.exported_at, source.cluster));
        sources
    }
}

impl<'a> Source<'a> {
    /// Whether any of its endpoints is ready.
    pub fn has_ready(&self) -> bool {
        self.endpoints.iter().any(|endpoint| endpoint.backend.ready)
    }

    /// The endpoints' type and time override the declared export's, which can be stale: a cluster
    /// that rolled back to a controller which declares no exports leaves its last one behind.
    fn new(
        cluster: &'a ClusterId,
        mut endpoints: Vec<&'a Endpoint>,
        export: Option<&'a Export>,
    ) -> Option<Self> {
        // While a re-created export replaces its endpoints, the newest endpoints win.
        endpoints.sort_by(|a, b| b.exported_at.cmp(&a.exported_at).then_with(|| a.cmp(b)));
        let (service_type, exported_at) = match (endpoints.first(), export) {
            (Some(first), _) => (first.service_type, first.exported_at),
            (None, Some(export)) => (export.service_type, export.exported_at),
            (None, None) => return None,
        };
        let mut families = export.map(|export| export.families.clone()).unwrap_or_default();
        for family in [IpFamily::V4, IpFamily::V6] {
            let used = endpoints.iter().any(|e| e.backend.address.family() == family);
            if used && !families.contains(&family) {
                families.push(family);
            }
        }
        let declared = export.map_or(&[][..], |export| &export.ports);
        let used = endpoints.iter().map(|e| &e.service_port).filter(|port| **port != Port::NONE);
        let mut ports = merge_ports(used.chain(declared));
        for port in &mut ports {
            if let Some(declared) = declared.iter().find(|declared| declared.same_number(port)) {
                port.app_protocol.clone_from(&declared.app_protocol);
            }
        }
        let settings = export.map(|export| &export.settings);
        Some(Self { cluster, service_type, families, ports, settings, exported_at, endpoints })
    }
}

impl ServiceType {
    /// The type of a Service with this `spec.clusterIP`.
    pub fn of_cluster_ip(cluster_ip: Option<&str>) -> Self {
        if cluster_ip == Some("None") { Self::Headless } else { Self::ClusterSetIP }
    }

    /// The spelling of a ServiceImport's `spec.type`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ClusterSetIP => "ClusterSetIP",
            Self::Headless => "Headless",
        }
    }
}

/// Any text other than `Headless` means `ClusterSetIP`.
impl From<&str> for ServiceType {
    fn from(text: &str) -> Self {
        if text == "Headless" { Self::Headless } else { Self::ClusterSetIP }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Protocol;

    fn owner(cluster: &str) -> Identity {
        Identity { cluster: cluster.parse().unwrap(), clusterset: "set".parse().unwrap() }
    }

    fn port(name: &str, number: i32) -> Port {
        Port::new(name, Protocol::Tcp, number).unwrap()
    }

    fn endpoint(cluster: &str, exported_at: i64, address: &str) -> Endpoint {
        Endpoint {
            owner: owner(cluster),
            backend: Backend::ready(address.parse().unwrap()),
            endpoint_port: port("http", 8080),
            service_port: port("http", 80),
            service_type: ServiceType::ClusterSetIP,
            exported_at,
        }
    }

    fn headless_export(cluster: &str, exported_at: i64, ports: Vec<Port>) -> Export {
        let (service_type, families) = (ServiceType::Headless, vec![IpFamily::V6]);
        let settings = Settings::default();
        Export { owner: owner(cluster), service_type, families, ports, settings, exported_at }
    }

    fn service(endpoints: Vec<Endpoint>, exports: Vec<Export>) -> Service {
        Service { key: ObjectKey::new("demo", "web"), endpoints, exports }
    }

    #[test]
    fn sources_come_oldest_first_then_by_id() {
        let service = service(
            vec![endpoint("c", 5, "10.0.0.1"), endpoint("a", 9, "10.0.0.2")],
            vec![headless_export("b", 5, vec![])],
        );
        let order: Vec<_> = service.sources().iter().map(|s| s.cluster.to_string()).collect();
        assert_eq!(order, ["b", "c", "a"]);
    }

    #[test]
    fn an_export_without_pods_is_a_source() {
        let service = service(vec![], vec![headless_export("a", 1, vec![port("http", 80)])]);
        let source = &service.sources()[0];
        assert_eq!(source.service_type, ServiceType::Headless);
        assert_eq!(source.families, [IpFamily::V6]);
        assert_eq!(source.ports, [port("http", 80)]);
    }

    #[test]
    fn endpoints_outrank_the_declared_export() {
        let declared = headless_export("a", 1, vec![port("http", 81), port("admin", 90)]);
        let service = service(vec![endpoint("a", 2, "10.0.0.1")], vec![declared]);
        let source = &service.sources()[0];
        assert_eq!((source.service_type, source.exported_at), (ServiceType::ClusterSetIP, 2));
        assert_eq!(source.ports, [port("admin", 90), port("http", 80)]);
    }

    #[test]
    fn endpoints_that_disagree_give_one_answer_in_any_order() {
        let mut renamed = endpoint("a", 1, "10.0.0.2");
        renamed.service_port = port("web", 80);
        renamed.service_type = ServiceType::Headless;
        let forwards = service(vec![endpoint("a", 1, "10.0.0.1"), renamed.clone()], vec![]);
        let backwards = service(vec![renamed, endpoint("a", 1, "10.0.0.1")], vec![]);
        assert_eq!(forwards.sources(), backwards.sources());
    }

    #[test]
    fn only_headless_is_headless() {
        assert_eq!(ServiceType::of_cluster_ip(Some("None")), ServiceType::Headless);
        assert_eq!(ServiceType::of_cluster_ip(Some("10.96.0.9")), ServiceType::ClusterSetIP);
        assert_eq!(ServiceType::from("Headless"), ServiceType::Headless);
        assert_eq!(ServiceType::from("anything"), ServiceType::ClusterSetIP);
    }
}
