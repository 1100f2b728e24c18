//! The VirtualCluster resource, and the ConfigMap in which the syncer publishes the tenants' CAs.
//! On a VirtualCluster the syncer writes only a finalizer, an annotation, its conditions, and a
//! status that was lost.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, CustomResourceExt};
use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, NameOr, Projection};
use mc_runtime::{Kind, queue};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conversion::{self, keys, names};

/// A tenant's control plane.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "tenancy.x-k8s.io", version = "v1alpha1", kind = "VirtualCluster", namespaced)]
#[kube(shortname = "vc", status = "Status", doc = "A tenant's control plane.")]
#[kube(printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#)]
#[kube(printcolumn = r#"{"name": "Ready", "type": "string",
    "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"}"#)]
#[kube(printcolumn(
    name = "ClusterNamespace",
    type_ = "string",
    json_path = ".status.clusterNamespace"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub(crate) struct Spec {
    /// The DNS domain of its Services, such as cluster.local.
    cluster_domain: Option<String>,
    /// Labels and annotations that begin so are never copied.
    opaque_meta_prefixes: Option<Vec<String>>,
    /// Those that begin so are copied up from the super cluster.
    transparent_meta_prefixes: Option<Vec<String>>,
    /// For vc-manager: the ClusterVersion to build it from.
    cluster_version_name: Option<String>,
    /// For vc-manager: how long its certificates last.
    pki_expire_days: Option<i64>,
    /// For vc-manager: the range of its Service IPs.
    service_cidr: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    /// Running starts the syncing, and Error stops it.
    phase: Option<String>,
    /// Its cluster key, and the namespace of its kubeconfig Secret. By default that is made of
    /// its namespace, uid and name.
    cluster_namespace: Option<String>,
    reason: Option<String>,
    message: Option<String>,
    conditions: Option<Vec<Condition>>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Condition {
    /// Set on the syncer's conditions, such as Ready. Those of vc-manager have none.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Time>,
}

/// Messages do not count. Otherwise an error whose wording varies would defeat its own backoff.
impl PartialEq for Condition {
    fn eq(&self, other: &Self) -> bool {
        (&self.status, &self.reason) == (&other.status, &other.reason)
    }
}

pub(crate) fn kind() -> Kind {
    Kind::custom::<VirtualCluster>(&["v1alpha1"])
}

pub(crate) fn crd_name() -> &'static str {
    <VirtualCluster as CustomResourceExt>::crd_name()
}

pub(crate) fn crd() -> CustomResourceDefinition {
    let mut crd = VirtualCluster::crd();
    // There is no status subresource: vc-manager, or whoever attaches a control plane, writes the
    // status with the rest of the object.
    crd.spec.versions.iter_mut().for_each(|version| version.subresources = None);
    crd
}

/// A VirtualCluster, indexed by its own key and by its cluster key. It may hold a kubeconfig,
/// so it has no `Debug`.
#[derive(Clone, PartialEq)]
pub(crate) struct VirtualClusterInfo {
    pub tenant: conversion::VirtualCluster,
    pub phase: String,
    pub conditions: Vec<Condition>,
    /// Whether its status names its cluster key.
    pub has_cluster_namespace: bool,
    pub is_terminating: bool,
    pub finalizers: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub created: Option<Time>,
    pub kubeconfig: Kubeconfig,
    /// The annotation [`keys::STANDING_BY`].
    pub standing_by: Option<String>,
}

/// Where a tenant's kubeconfig is.
#[derive(Clone, PartialEq)]
pub(crate) enum Kubeconfig {
    Base64(String),
    Secret { key: ObjectKey, field: &'static str },
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Body {
    spec: Spec,
    status: Status,
}

impl VirtualClusterInfo {
    pub(crate) fn is_stopped(&self) -> bool {
        self.phase == "Error" || self.is_terminating
    }
}

impl Projection for VirtualClusterInfo {
    type Body = Body;
    type Index = NameOr<ClusterKey>;

    fn project(mut meta: Meta, Body { spec, status }: Body) -> anyhow::Result<Self> {
        let cluster_namespace = status.cluster_namespace.unwrap_or_default();
        let key = names::cluster_key(&cluster_namespace, &meta.namespace, &meta.name, &meta.uid);
        let mut annotation =
            |name| meta.annotations.remove(name).filter(|text: &String| !text.is_empty());
        let secret = |name, field| Kubeconfig::Secret { key: ObjectKey::new(&key, name), field };
        let kubeconfig = match (annotation(keys::KUBECONFIG), annotation(keys::KUBECONFIG_SECRET)) {
            (Some(text), _) => Kubeconfig::Base64(text),
            (None, Some(name)) => secret(name, "value"),
            (None, None) => secret("admin-kubeconfig".to_owned(), "admin-kubeconfig"),
        };
        Ok(Self {
            standing_by: annotation(keys::STANDING_BY),
            tenant: conversion::VirtualCluster {
                key,
                namespace: meta.namespace,
                name: meta.name,
                uid: meta.uid,
                cluster_domain: spec.cluster_domain.unwrap_or_default(),
                opaque_prefixes: spec.opaque_meta_prefixes.unwrap_or_default(),
                transparent_prefixes: spec.transparent_meta_prefixes.unwrap_or_default(),
            },
            phase: status.phase.unwrap_or_default(),
            conditions: status.conditions.unwrap_or_default(),
            is_terminating: meta.deletion_timestamp.is_some(),
            has_cluster_namespace: !cluster_namespace.is_empty(),
            finalizers: meta.finalizers,
            labels: meta.labels,
            created: meta.creation_timestamp,
            kubeconfig,
        })
    }

    fn index_by_body(&self, index: &mut Vec<Self::Index>) {
        index.push(NameOr::Key(ClusterKey(self.tenant.key.clone())));
    }
}

/// Names a tenant in the super cluster; see [`names::cluster_key`].
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ClusterKey(pub String);

impl queue::Key for ClusterKey {}

impl fmt::Display for ClusterKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// The ConfigMap of [`Authorities`]. Its name ends in the version of its format.
pub(crate) const AUTHORITIES: &str = "vn-agent-tenants-v1";

/// Each tenant's CAs in PEM, by cluster key.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Authorities {
    pub data: BTreeMap<String, String>,
}

impl Projection for Authorities {
    type Body = Self;
    type Index = ObjectKey;

    fn project(_: Meta, body: Self) -> anyhow::Result<Self> {
        Ok(body)
    }
}
