//! The kinds that are synced, and the key of one object's work.

use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::Ingress;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use mc_core::ObjectKey;
use mc_runtime::cache::Watch;
use mc_runtime::queue;

use crate::conversion::names;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Kind {
    Namespace,
    Pod,
    Service,
    Endpoints,
    EndpointSlice,
    ConfigMap,
    Secret,
    ServiceAccount,
    PersistentVolumeClaim,
    Ingress,
    PersistentVolume,
    StorageClass,
    PriorityClass,
    CustomResourceDefinition,
    Event,
    Node,
    Lease,
}

impl Kind {
    /// Every object of the kind in the super cluster.
    pub(crate) fn in_super(self) -> Watch {
        let (name, _, served) = self.describe();
        Watch::all(name, served)
    }

    /// The same in a tenant.
    pub(crate) fn in_tenant(self) -> Watch {
        let (_, name, served) = self.describe();
        Watch::all(name, served)
    }

    /// What the copy of an object called `name` is filed under.
    pub(crate) fn super_name(self, name: &str) -> &str {
        if self == Self::ConfigMap { names::super_config_map(name) } else { name }
    }

    pub(crate) fn tenant_name(self, name: &str) -> &str {
        if self == Self::ConfigMap { names::tenant_config_map(name) } else { name }
    }

    /// As upstream's metrics spell it.
    pub(crate) fn plural(self) -> String {
        match self {
            Self::PersistentVolumeClaim => "PVCs".to_owned(),
            Self::PersistentVolume => "PVs".to_owned(),
            Self::CustomResourceDefinition => "CRD".to_owned(),
            Self::Endpoints => self.to_string(),
            Self::Ingress | Self::StorageClass | Self::PriorityClass => format!("{self}es"),
            _ => format!("{self}s"),
        }
    }

    fn describe(self) -> (&'static str, &'static str, mc_runtime::Kind) {
        macro_rules! kind {
            ($name:literal, $type:ty) => {
                ($name, concat!("tenant-", $name), mc_runtime::Kind::built_in::<$type>())
            };
        }
        match self {
            Self::Namespace => kind!("namespaces", core::Namespace),
            Self::Pod => kind!("pods", core::Pod),
            Self::Service => kind!("services", core::Service),
            Self::Endpoints => kind!("endpoints", core::Endpoints),
            Self::EndpointSlice => kind!("endpointslices", EndpointSlice),
            Self::ConfigMap => kind!("configmaps", core::ConfigMap),
            Self::Secret => kind!("secrets", core::Secret),
            Self::ServiceAccount => kind!("serviceaccounts", core::ServiceAccount),
            Self::PersistentVolumeClaim => kind!("claims", core::PersistentVolumeClaim),
            Self::Ingress => kind!("ingresses", Ingress),
            Self::PersistentVolume => kind!("volumes", core::PersistentVolume),
            Self::StorageClass => kind!("storageclasses", StorageClass),
            Self::PriorityClass => kind!("priorityclasses", PriorityClass),
            Self::CustomResourceDefinition => kind!("crds", CustomResourceDefinition),
            Self::Event => kind!("events", core::Event),
            Self::Node => kind!("nodes", core::Node),
            Self::Lease => kind!("leases", Lease),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// One object, by the name that its tenant knows it under.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    /// The cluster key.
    pub tenant: Arc<str>,
    pub kind: Kind,
    pub object: ObjectKey,
}

/// Tenants take turns.
impl queue::Key for Key {
    fn group(&self) -> &str {
        &self.tenant
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} of {}", self.kind, self.object, self.tenant)
    }
}
