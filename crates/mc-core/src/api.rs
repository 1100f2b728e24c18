//! The Multi-Cluster Services API (KEP-1645, as of mcs-api v0.5.2) and ClusterProperty (KEP-2149).
//! Their versions `v1alpha1` and `v1beta1` have the same fields, so one type serves both.
//!
//! Doc comments on these types become the descriptions in the CRDs.

#![expect(clippy::duplicated_attributes, reason = "two print columns may have one type")]

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::SessionAffinityConfig;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{InvalidValue, Port, Protocol, ServiceType};

/// The CRDs of ServiceExport, ServiceImport and ClusterProperty.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let mut export = ServiceExport::crd();
    // A ServiceExport needs no spec.
    for schema in export.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut()) {
        schema.open_api_v3_schema.iter_mut().for_each(|root| root.required = None);
    }
    [export, ServiceImport::crd(), ClusterProperty::crd()].map(with_v1beta1).into()
}

/// `v1alpha1` stays served, since CoreDNS and AWS's controller read only that.
fn with_v1beta1(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    let mut stored = crd.spec.versions.clone();
    stored.iter_mut().for_each(|version| version.name = "v1beta1".to_owned());
    crd.spec.versions.iter_mut().for_each(|version| version.storage = false);
    crd.spec.versions.extend(stored);
    crd
}

/// What to put on the ServiceImport in every cluster.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "multicluster.x-k8s.io", version = "v1alpha1", kind = "ServiceExport")]
#[kube(namespaced, status = "ServiceExportStatus", derive = "PartialEq")]
#[kube(shortname = "svcex", shortname = "svcexport")]
#[kube(doc = "Offers the Service of the same name and namespace to the whole clusterset.")]
#[kube(printcolumn(
    name = "Ready",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].status"
))]
#[kube(printcolumn(
    name = "Conflict",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Conflict\")].status"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct ServiceExportSpec {
    /// Labels for the ServiceImport.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub exported_labels: BTreeMap<String, String>,
    /// Annotations for the ServiceImport.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub exported_annotations: BTreeMap<String, String>,
}

/// How far the export has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceExportStatus {
    /// Valid says whether the Service can be exported, Ready whether it has been, and Conflict
    /// whether the clusters that export it disagree.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// How the imported service is reached.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "multicluster.x-k8s.io", version = "v1alpha1", kind = "ServiceImport")]
#[kube(namespaced, status = "ServiceImportStatus", derive = "PartialEq")]
#[kube(shortname = "svcim", shortname = "svcimport")]
#[kube(doc = "A service that one or more clusters of the clusterset export.")]
#[kube(printcolumn(name = "Type", type_ = "string", json_path = ".spec.type"))]
#[kube(printcolumn(name = "IPs", type_ = "string", json_path = ".spec.ips"))]
#[kube(printcolumn(
    name = "Ready",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].status"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct ServiceImportSpec {
    /// Whether the service has virtual IPs or is headless.
    #[serde(rename = "type")]
    pub service_type: ServiceType,
    /// The virtual IPs, one for each of ipFamilies. A headless service has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2))]
    pub ips: Vec<String>,
    /// IPv4, IPv6 or both.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2))]
    pub ip_families: Vec<String>,
    /// The ports that clients connect to.
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub ports: Vec<ServiceImportPort>,
    /// ClientIP or None, as on a Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_affinity: Option<String>,
    /// The settings of ClientIP affinity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_affinity_config: Option<SessionAffinityConfig>,
    /// Cluster or Local, as on a Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub internal_traffic_policy: Option<String>,
    /// Which endpoints to prefer, as on a Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_distribution: Option<String>,
}

/// One port of an imported service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceImportPort {
    /// Matches the port of that name in the EndpointSlices. A sole port needs none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// TCP, UDP or SCTP.
    #[serde(default)]
    #[schemars(with = "String")]
    pub protocol: Protocol,
    /// The protocol spoken over the port, as on a Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_protocol: Option<String>,
    /// The port number.
    pub port: i32,
}

/// Where the service comes from, and whether it works.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceImportStatus {
    /// Present if the import's endpoints are in EndpointSlices of this cluster, or else Absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint_slice_objects: Option<String>,
    /// The clusters that export the service.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["cluster"]))]
    pub clusters: Vec<ClusterStatus>,
    /// Ready says whether the service can be used in this cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// One exporting cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterStatus {
    /// The cluster's id.
    pub cluster: String,
}

/// The fact itself.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "about.k8s.io", version = "v1alpha1", kind = "ClusterProperty")]
#[kube(plural = "clusterproperties", derive = "PartialEq")]
#[kube(doc = "A named fact about this cluster, such as its id.")]
// The API server refuses a CRD in a k8s.io group without this annotation.
#[kube(annotation(
    "api-approved.kubernetes.io",
    "https://github.com/kubernetes/enhancements/pull/3084"
))]
#[kube(printcolumn(name = "Value", type_ = "string", json_path = ".spec.value"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
pub struct ClusterPropertySpec {
    /// The property's value.
    #[schemars(length(min = 1))]
    pub value: String,
}

impl ClusterProperty {
    /// The name of the property that holds the cluster's id.
    pub const CLUSTER_ID: &str = "cluster.clusterset.k8s.io";
    /// The name of the property that holds the clusterset's id.
    pub const CLUSTERSET_ID: &str = "clusterset.k8s.io";
}

impl TryFrom<&ServiceImportPort> for Port {
    type Error = InvalidValue;

    fn try_from(port: &ServiceImportPort) -> Result<Self, InvalidValue> {
        let plain = Self::new(&port.name, port.protocol, port.port)?;
        Ok(plain.with_app_protocol(port.app_protocol.as_deref()))
    }
}

impl From<&Port> for ServiceImportPort {
    fn from(port: &Port) -> Self {
        let Port { name, protocol, number, app_protocol, .. } = port.clone();
        Self { name, protocol, port: number.into(), app_protocol: app_protocol.map(Into::into) }
    }
}
