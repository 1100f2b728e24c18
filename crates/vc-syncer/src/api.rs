//! The VirtualCluster resource, and the ConfigMap in which the syncer publishes the tenants' CAs.
//! On a VirtualCluster whose control plane is somebody else's, the syncer writes only a finalizer, an
//! annotation, its conditions, and a status that was lost.

use std::collections::BTreeMap;
use std::fmt;

use clap::ValueEnum;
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
#[kube(printcolumn = r#"{"name": "Version", "type": "string", "jsonPath": ".status.version"}"#)]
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
    /// Has the syncer run its control plane, in the namespace that has this object's name.
    control_plane: Option<ControlPlane>,
    /// For how many days the certificates of its control plane are issued.
    pki_expire_days: Option<i64>,
    /// The range of its Service IPs. With controlPlane, the default is the super cluster's.
    service_cidr: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ControlPlane {
    /// The version of Kubernetes, such as v1.34.3. Without one it stays on the version that it has.
    pub version: Option<String>,
    /// The tag of etcd's image, likewise.
    pub etcd_version: Option<String>,
    /// How its API server is reached from outside the super cluster.
    pub expose: Option<Expose>,
    /// For the Service of its API server, such as those that make a load balancer internal.
    pub service_annotations: Option<BTreeMap<String, String>>,
    /// The class of etcd's claim.
    pub storage_class_name: Option<String>,
    /// The size of etcd's claim, such as 4Gi.
    pub storage: Option<String>,
    /// More flags for kube-apiserver.
    pub api_server_args: Option<Vec<String>>,
    /// Stops the control plane and all of the tenant's pods, and keeps their data.
    pub paused: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema, ValueEnum)]
#[value(rename_all = "verbatim")]
pub(crate) enum Expose {
    #[default]
    PortForward,
    NodePort,
    LoadBalancer,
}

/// The Secret that has a tenant's kubeconfig, and its field.
pub(crate) const KUBECONFIG: &str = "admin-kubeconfig";

/// The values of `status.phase`. The first two are upstream's.
pub(crate) mod phase {
    pub(crate) const RUNNING: &str = "Running";
    pub(crate) const ERROR: &str = "Error";
    /// Upstream has `Creating`, at which vc-manager would build a control plane too.
    pub(crate) const STARTING: &str = "Starting";
    pub(crate) const PAUSING: &str = "Pausing";
    pub(crate) const PAUSED: &str = "Paused";
    pub(crate) const RESTORING: &str = "Restoring";
}

/// The types of the syncer's conditions.
pub(crate) mod condition {
    pub(crate) const READY: &str = "Ready";
    pub(crate) const ACCEPTED: &str = "ControlPlaneAccepted";
    pub(crate) const CONTROL_PLANE: &str = "ControlPlaneReady";
    pub(crate) const MIRRORED: &str = "ServiceIPsMirrored";
    pub(crate) const STABLE: &str = "ServiceIPsStable";
    pub(crate) const ISOLATED: &str = "NetworkIsolated";
    pub(crate) const SHARING: &str = "SharingReady";
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    /// Running starts the syncing, and Error stops it.
    phase: Option<String>,
    /// Its cluster key, and the namespace of its kubeconfig Secret. By default that is made of
    /// its namespace, uid and name.
    cluster_namespace: Option<String>,
    /// With spec.controlPlane, the version of Kubernetes that it has last run.
    version: Option<String>,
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

impl Condition {
    /// Upstream's CRD prunes the type, so each of our reasons is its type, or that after `Not`.
    pub(crate) fn kind(&self) -> &str {
        self.reason.as_deref().unwrap_or_default().trim_start_matches("Not")
    }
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
    pub hosted: Option<Hosted>,
    pub version: Option<String>,
}

/// What a VirtualCluster with `spec.controlPlane` says of its control plane.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Hosted {
    pub spec: ControlPlane,
    pub service_cidr: Option<String>,
    pub pki_expire_days: Option<i64>,
    pub is_restoring: bool,
    /// A field that says that somebody else provides the control plane.
    pub foreign_field: Option<&'static str>,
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
        use phase::{ERROR, PAUSED, PAUSING, RESTORING};
        [ERROR, PAUSING, PAUSED, RESTORING].contains(&&*self.phase) || self.is_terminating
    }

    /// Whether the syncer provides its control plane.
    pub(crate) fn is_hosted(&self) -> bool {
        self.hosted.as_ref().is_some_and(|hosted| hosted.foreign_field.is_none())
    }

    pub(crate) fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|it| it.kind() == kind)
    }
}

impl Projection for VirtualClusterInfo {
    type Body = Body;
    type Index = NameOr<ClusterKey>;

    fn project(mut meta: Meta, Body { spec, status }: Body) -> anyhow::Result<Self> {
        let cluster_namespace = status.cluster_namespace.unwrap_or_default();
        let is_set = |key: &&str| meta.annotations.get(*key).is_some_and(|it| !it.is_empty());
        let hosted = spec.control_plane.map(|control_plane| Hosted {
            spec: control_plane,
            service_cidr: spec.service_cidr.filter(|it| !it.is_empty()),
            pki_expire_days: spec.pki_expire_days,
            is_restoring: is_set(&keys::RESTORING),
            foreign_field: match spec.cluster_version_name.is_some_and(|it| !it.is_empty()) {
                true => Some("spec.clusterVersionName"),
                false => [keys::KUBECONFIG, keys::KUBECONFIG_SECRET].into_iter().find(is_set),
            },
        });
        let is_hosted = hosted.as_ref().is_some_and(|hosted| hosted.foreign_field.is_none());
        let named =
            if is_hosted && cluster_namespace.is_empty() { &meta.name } else { &cluster_namespace };
        let key = names::cluster_key(named, &meta.namespace, &meta.name, &meta.uid);
        let domain = spec.cluster_domain.filter(|it| !it.is_empty());
        let mut annotation =
            |name| meta.annotations.remove(name).filter(|text: &String| !text.is_empty());
        let secret = |name, field| Kubeconfig::Secret { key: ObjectKey::new(&key, name), field };
        let kubeconfig = match (annotation(keys::KUBECONFIG), annotation(keys::KUBECONFIG_SECRET)) {
            (Some(text), _) => Kubeconfig::Base64(text),
            (None, Some(name)) => secret(name, "value"),
            (None, None) => secret(KUBECONFIG.to_owned(), KUBECONFIG),
        };
        Ok(Self {
            standing_by: annotation(keys::STANDING_BY),
            tenant: conversion::VirtualCluster {
                key,
                namespace: meta.namespace,
                name: meta.name,
                uid: meta.uid,
                cluster_domain: domain
                    .or(is_hosted.then(|| "cluster.local".to_owned()))
                    .unwrap_or_default(),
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
            hosted,
            version: status.version,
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
