//! Builders for the objects that stand for an imported service in a cluster.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ObjectReference, Service, ServiceSpec};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde_json::json;

use crate::api::{ClusterStatus, ServiceImport, ServiceImportSpec, ServiceImportStatus};
use crate::conflict::Resolved;
use crate::model::{Affinity, ClusterId, IpFamily, Port, ServiceType, TrafficPolicy};
use crate::slices::SliceContent;
use crate::{ObjectKey, labels, names};

/// What the names of derived Services begin with.
pub const PREFIX: &str = "imported-";

/// The name of the Service that stands for `cluster`'s export of `import`; with an empty
/// `cluster`, for all of them.
///
/// The three parts are hashed without separators, because existing objects have such names.
/// So `web` from `1a` and `web1` from `a` collide; see [`fallback_name`].
pub fn derived_name(import: &ObjectKey, cluster: &str) -> String {
    hashed_name(&format!("{}{}{cluster}", import.namespace, import.name))
}

/// The name to use when the [`derived_name`] is taken.
pub fn fallback_name(import: &ObjectKey, cluster: &str) -> String {
    hashed_name(&format!("{import}/{cluster}"))
}

fn hashed_name(text: &str) -> String {
    format!("{PREFIX}{}", &names::digest(text)[..10])
}

/// The value of [`labels::DERIVED_SERVICE_ANNOTATION`] for pairs of cluster and Service name.
pub fn derived_service_annotation(services: &BTreeMap<ClusterId, String>) -> String {
    let entries = services
        .iter()
        .map(|(cluster, name)| json!({"cluster": cluster.as_str(), "derived-service": name}));
    serde_json::Value::from_iter(entries).to_string()
}

/// A ServiceImport's `ips`: the derived Services' cluster IPs, less `None` and those not
/// yet allocated.
pub fn import_ips<'a>(cluster_ips: impl IntoIterator<Item = Option<&'a str>>) -> Vec<String> {
    let allocated = cluster_ips.into_iter().flatten().filter(|ip| !matches!(*ip, "" | "None"));
    allocated.map(str::to_owned).collect()
}

/// Whether two lists hold the same addresses, in any order.
pub fn same_ips(left: &[String], right: &[String]) -> bool {
    let (mut left, mut right) = (Vec::from_iter(left), Vec::from_iter(right));
    left.sort_unstable();
    right.sort_unstable();
    left == right
}

/// The spec of the ServiceImport for `service`, which has `ips` in this cluster.
pub fn import_spec(service: &Resolved, ips: Vec<String>) -> ServiceImportSpec {
    let mut families = match service.service_type {
        ServiceType::Headless => service.families.clone(),
        ServiceType::ClusterSetIP => Vec::new(),
    };
    for family in ips.iter().filter_map(|ip| ip.parse().ok()).map(IpFamily::of) {
        if !families.contains(&family) {
            families.push(family);
        }
    }
    let settings = service.settings;
    ServiceImportSpec {
        service_type: service.service_type,
        ips,
        ip_families: families.iter().map(|family| family.as_str().to_owned()).collect(),
        ports: service.ports.iter().map(Into::into).collect(),
        session_affinity: settings.map(|settings| settings.affinity.as_str().to_owned()),
        session_affinity_config: settings.and_then(|settings| settings.affinity.config()),
        internal_traffic_policy: settings.map(|settings| settings.traffic_policy.as_str().into()),
        traffic_distribution: settings.and_then(|settings| settings.traffic_distribution.clone()),
    }
}

/// A ServiceImport. `services` names the derived Service that serves each exporting cluster.
pub fn service_import(
    key: &ObjectKey,
    spec: ServiceImportSpec,
    services: &BTreeMap<ClusterId, String>,
) -> ServiceImport {
    let annotation =
        (labels::DERIVED_SERVICE_ANNOTATION.to_owned(), derived_service_annotation(services));
    let clusters = services.keys().map(|id| ClusterStatus { cluster: id.to_string() }).collect();
    ServiceImport {
        metadata: ObjectMeta {
            namespace: Some(key.namespace.clone()),
            name: Some(key.name.clone()),
            annotations: Some([annotation].into()),
            ..ObjectMeta::default()
        },
        spec,
        status: Some(ServiceImportStatus { clusters, ..ServiceImportStatus::default() }),
    }
}

/// A controller owner reference. Deleting the owner garbage-collects the object that carries it.
pub fn controller_reference(
    api_version: &str,
    kind: &str,
    name: &str,
    uid: &str,
) -> OwnerReference {
    OwnerReference {
        api_version: api_version.to_owned(),
        kind: kind.to_owned(),
        name: name.to_owned(),
        uid: uid.to_owned(),
        controller: Some(true),
        block_owner_deletion: Some(true),
    }
}

/// How a derived Service takes traffic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    /// Whether it is headless.
    pub service_type: ServiceType,
    /// Its ports.
    pub ports: Vec<Port>,
    /// The families of the endpoints behind it.
    pub families: Vec<IpFamily>,
    /// Its session affinity.
    pub affinity: Affinity,
    /// Its internal traffic policy.
    pub traffic_policy: TrafficPolicy,
}

impl Routing {
    /// The Service's spec. It has no selector: its endpoints are the slices that we write.
    pub fn spec(&self) -> ServiceSpec {
        let headless = self.service_type == ServiceType::Headless;
        // The cluster's default family could be one that no endpoint has. A headless
        // Service without a selector gets both families by itself.
        let (ip_families, ip_family_policy) = match self.families[..] {
            _ if headless => (None, None),
            [] => (None, None),
            [only] => (Some(vec![only.as_str().to_owned()]), None),
            _ => (None, Some("PreferDualStack".to_owned())),
        };
        ServiceSpec {
            type_: Some("ClusterIP".to_owned()),
            cluster_ip: headless.then(|| "None".to_owned()),
            ip_families,
            ip_family_policy,
            ports: Some(self.ports.iter().map(Into::into).collect()),
            session_affinity: Some(self.affinity.as_str().to_owned()),
            session_affinity_config: self.affinity.config(),
            internal_traffic_policy: Some(self.traffic_policy.as_str().to_owned()),
            ..ServiceSpec::default()
        }
    }
}

/// The Service that stands for one cluster's export, or for all of them.
#[derive(Clone, Copy, Debug)]
pub struct DerivedService<'a> {
    /// The ServiceImport.
    pub import: &'a ObjectKey,
    /// The exporting cluster, or `None` if the Service stands for all. A slice always names one.
    pub cluster: Option<&'a ClusterId>,
    /// The Service's own name.
    pub name: &'a str,
}

impl DerivedService<'_> {
    /// The labels that tie the Service and its slices to the import.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let import = (labels::IMPORT_NAME.to_owned(), self.import.name.clone());
        let cluster = self.cluster.map(|id| (labels::SOURCE_CLUSTER.to_owned(), id.to_string()));
        [import].into_iter().chain(cluster).collect()
    }

    /// The owner reference to the import, which has `import_uid`.
    pub fn owner(&self, import_uid: &str) -> OwnerReference {
        let api_version = "multicluster.x-k8s.io/v1alpha1";
        controller_reference(api_version, "ServiceImport", &self.import.name, import_uid)
    }

    /// The Service.
    pub fn service(&self, import_uid: &str, spec: ServiceSpec) -> Service {
        Service {
            metadata: ObjectMeta {
                namespace: Some(self.import.namespace.clone()),
                name: Some(self.name.to_owned()),
                labels: Some(self.labels()),
                owner_references: Some(vec![self.owner(import_uid)]),
                ..ObjectMeta::default()
            },
            spec: Some(spec),
            status: None,
        }
    }

    /// A slice of the Service, which has `uid` and `resource_version`.
    pub fn slice(
        &self,
        uid: &str,
        resource_version: &str,
        managed_by: &str,
        content: &SliceContent,
    ) -> EndpointSlice {
        let mut labels = self.labels();
        labels.insert(labels::SERVICE_NAME.to_owned(), self.name.to_owned());
        labels.insert(labels::MANAGED_BY.to_owned(), managed_by.to_owned());
        let metadata = ObjectMeta {
            namespace: Some(self.import.namespace.clone()),
            generate_name: Some(format!("{}-", self.name)),
            labels: Some(labels),
            owner_references: Some(vec![controller_reference("v1", "Service", self.name, uid)]),
            ..ObjectMeta::default()
        };
        let target = ObjectReference {
            kind: Some("Service".to_owned()),
            namespace: Some(self.import.namespace.clone()),
            name: Some(self.name.to_owned()),
            uid: Some(uid.to_owned()),
            resource_version: Some(resource_version.to_owned()),
            ..ObjectReference::default()
        };
        content.to_slice(metadata, Some(&target))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Protocol;
    use crate::slices::Backend;

    fn name(namespace: &str, name: &str, cluster: &str) -> String {
        derived_name(&ObjectKey::new(namespace, name), cluster)
    }

    fn http() -> Port {
        Port::new("http", Protocol::Tcp, 80).unwrap()
    }

    #[test]
    fn derived_names_are_those_of_existing_objects() {
        let (namespace, service) = ("http-ns-name", "svc-name");
        assert_eq!(name(namespace, service, "test-mcs-clusterid-1"), "imported-vm6pdvp7di");
        assert_eq!(name(namespace, service, "test-mcs-clusterid-2"), "imported-i8hm9c3um2");
        assert_eq!(name("demo", "nginx-hello", "cls1"), "imported-9cfu7k5mkr");
        assert_eq!(name("demo", "nginx-hello", ""), "imported-lia6jf8qe0");
    }

    #[test]
    fn fallback_names_differ_where_derived_names_collide() {
        assert_eq!(name("demo", "web", "1a"), "imported-ls8d8u8ild");
        assert_eq!(name("demo", "web1", "a"), "imported-ls8d8u8ild");
        assert_ne!(
            fallback_name(&ObjectKey::new("demo", "web"), "1a"),
            fallback_name(&ObjectKey::new("demo", "web1"), "a"),
        );
    }

    #[test]
    fn ips_are_the_allocated_ones_in_any_order() {
        let ips = import_ips([Some("10.96.0.2"), Some("None"), None, Some("10.96.0.1")]);
        assert_eq!(ips, ["10.96.0.2", "10.96.0.1"]);
        assert!(same_ips(&ips, &["10.96.0.1".into(), "10.96.0.2".into()]));
        assert!(!same_ips(&ips, &["10.96.0.1".into(), "10.96.0.1".into()]));
    }

    #[test]
    fn an_import_names_its_clusters_and_their_services() {
        let services = [("cls1".parse().unwrap(), "imported-9cfu7k5mkr".to_owned())].into();
        let key = ObjectKey::new("demo", "nginx-hello");
        let (service_type, ports) = (ServiceType::Headless, vec![(&http()).into()]);
        let spec = ServiceImportSpec { service_type, ports, ..ServiceImportSpec::default() };
        let import = service_import(&key, spec, &services);
        let annotation = r#"[{"cluster":"cls1","derived-service":"imported-9cfu7k5mkr"}]"#;
        let expected = json!({
            "apiVersion": "multicluster.x-k8s.io/v1alpha1",
            "kind": "ServiceImport",
            "metadata": {
                "namespace": "demo",
                "name": "nginx-hello",
                "annotations": {"multicluster.k8s.aws/derived-service": annotation},
            },
            "spec": {"type": "Headless", "ports": [{"name": "http", "protocol": "TCP", "port": 80}]},
            "status": {"clusters": [{"cluster": "cls1"}]},
        });
        assert_eq!(json!(import), expected);
    }

    #[test]
    fn a_derived_service_has_no_selector_and_follows_type_and_family() {
        let check = |service_type, families: &[IpFamily], mut expected: serde_json::Value| {
            let routing = Routing { service_type, families: families.into(), ..Routing::default() };
            expected["type"] = "ClusterIP".into();
            expected["ports"] = json!([]);
            expected["sessionAffinity"] = "None".into();
            expected["internalTrafficPolicy"] = "Cluster".into();
            assert_eq!(json!(routing.spec()), expected);
        };
        let both = [IpFamily::V4, IpFamily::V6];
        check(ServiceType::ClusterSetIP, &[IpFamily::V6], json!({"ipFamilies": ["IPv6"]}));
        check(ServiceType::ClusterSetIP, &both, json!({"ipFamilyPolicy": "PreferDualStack"}));
        check(ServiceType::Headless, &[IpFamily::V6], json!({"clusterIP": "None"}));
    }

    #[test]
    fn a_slice_is_labelled_owned_and_points_at_its_service() {
        let (import, cluster) = (ObjectKey::new("demo", "web"), "east".parse().unwrap());
        let derived =
            DerivedService { import: &import, cluster: Some(&cluster), name: "imported-x" };
        let backend = Backend {
            hostname: Some("web-0".into()),
            ..Backend::ready("fd00::1".parse().unwrap())
        };
        let content =
            SliceContent { family: IpFamily::V6, ports: vec![http()], backends: vec![backend] };
        let expected = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": "demo",
                "generateName": "imported-x-",
                "labels": {
                    "kubernetes.io/service-name": "imported-x",
                    "endpointslice.kubernetes.io/managed-by": "us",
                    "multicluster.kubernetes.io/service-name": "web",
                    "multicluster.kubernetes.io/source-cluster": "east",
                },
                "ownerReferences": [{
                    "apiVersion": "v1", "kind": "Service", "name": "imported-x", "uid": "u",
                    "controller": true, "blockOwnerDeletion": true,
                }],
            },
            "addressType": "IPv6",
            "ports": [{"name": "http", "protocol": "TCP", "port": 80}],
            "endpoints": [{
                "addresses": ["fd00::1"],
                "conditions": {"ready": true, "serving": true, "terminating": false},
                "hostname": "web-0",
                "targetRef": {
                    "kind": "Service", "namespace": "demo", "name": "imported-x",
                    "uid": "u", "resourceVersion": "7",
                },
            }],
        });
        assert_eq!(json!(derived.slice("u", "7", "us", &content)), expected);
    }
}
