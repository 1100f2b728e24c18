//! What the cache keeps of a super Namespace.

use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, NameOr, Projection};
use serde_json::Value;

use crate::conversion::keys;
use crate::object::{AsObject, CachedObject, Fields};
use crate::plan::TenantConfig;

/// A super Namespace that belongs to a VirtualCluster.
#[derive(Clone, PartialEq)]
pub(crate) struct SuperNamespace {
    pub cluster: String,
    /// The name and the uid of the tenant's Namespace.
    pub namespace: String,
    pub uid: String,
    /// The VirtualCluster.
    pub owner: ObjectKey,
    pub owner_uid: String,
    pub is_terminating: bool,
    /// Whether it is the Namespace of a control plane.
    pub is_root: bool,
    pub is_isolated: bool,
    object: CachedObject,
}

/// The index keys of a super Namespace, besides its name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum NamespaceKey {
    InTenant { cluster_key: String, namespace: String },
    OwnedBy(ObjectKey),
}

impl SuperNamespace {
    pub(crate) fn belongs_to(&self, tenant: &TenantConfig) -> bool {
        tenant.owns(&self.cluster, &self.owner, &self.owner_uid)
    }
}

impl NamespaceKey {
    pub(crate) fn in_tenant(cluster_key: &str, namespace: &str) -> NameOr<Self> {
        NameOr::Key(Self::InTenant {
            cluster_key: cluster_key.to_owned(),
            namespace: namespace.to_owned(),
        })
    }

    pub(crate) fn owned_by(virtual_cluster: &ObjectKey) -> NameOr<Self> {
        NameOr::Key(Self::OwnedBy(virtual_cluster.clone()))
    }
}

impl Projection for SuperNamespace {
    type Body = Fields;
    type Index = NameOr<NamespaceKey>;

    fn index(meta: &Meta) -> Vec<Self::Index> {
        let annotation = |key| meta.annotations.get(key);
        let given = |key| annotation(key).filter(|value| !value.is_empty());
        let mut index = Vec::new();
        if annotation(keys::VC_UID).or(annotation(keys::CLUSTER)).is_some() {
            index.push(NameOr::Name(meta.key()));
        }
        if let [Some(namespace), Some(name), Some(_)] =
            [keys::VC_NAMESPACE, keys::VC_NAME, keys::VC_UID].map(given)
        {
            index.push(NamespaceKey::owned_by(&ObjectKey::new(namespace, name)));
        }
        if let Some((cluster_key, namespace)) =
            given(keys::CLUSTER).zip(annotation(keys::NAMESPACE))
        {
            index.push(NamespaceKey::in_tenant(cluster_key, namespace));
        }
        index
    }

    fn project(meta: Meta, _: Fields) -> anyhow::Result<Self> {
        let annotation = |key| meta.annotations.get(key).cloned().unwrap_or_default();
        Ok(Self {
            cluster: annotation(keys::CLUSTER),
            namespace: annotation(keys::NAMESPACE),
            uid: annotation(keys::UID),
            owner: ObjectKey::new(annotation(keys::VC_NAMESPACE), annotation(keys::VC_NAME)),
            owner_uid: annotation(keys::VC_UID),
            is_terminating: meta.deletion_timestamp.is_some(),
            is_root: annotation(keys::ROOT_NAMESPACE) == "true",
            is_isolated: annotation(keys::ISOLATED) == "true",
            object: CachedObject::new(&meta, Fields::new())?,
        })
    }
}

impl AsObject for SuperNamespace {
    fn to_json(&self) -> Value {
        self.object.to_json()
    }
}
