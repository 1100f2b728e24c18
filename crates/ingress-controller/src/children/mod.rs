//! The objects that we create, and how each is brought to its desired state.

mod cached;
mod content;
mod digests;
mod plan;
mod reconciler;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use mc_core::ObjectKey;
use serde_json::{Value, json};

pub(crate) use self::cached::{
    CachedGateway, CachedRoute, CachedSecretCopy, ChildIndex, ChildKey, Server, ingress_in,
    knative_owner, leniently, owned_by, owner_in,
};
use self::content::Content;
pub(crate) use self::digests::Digests;
pub(crate) use self::plan::{NotOwned, RoutesPlan, Write, deletes};
pub(crate) use self::reconciler::{ChildReconciler, Pauses, confirm};
use crate::api::{ISTIO_VERSION, Strings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ChildKind {
    Secret,
    Gateway,
    VirtualService,
    DestinationRule,
    HTTPRoute,
    ReferenceGrant,
    ListenerSet,
}

/// The desired state of one object.
#[derive(Clone, Debug)]
pub(crate) struct Child {
    pub kind: ChildKind,
    pub key: ObjectKey,
    /// What Ingresses share, or what is in another namespace, has none.
    pub owner: Option<OwnerReference>,
    pub labels: Strings,
    pub annotations: Strings,
    /// Its `spec`; for a Secret, its `data` and `type`.
    pub body: Value,
}

impl Child {
    /// An object without labels or annotations.
    pub(crate) fn owned(
        kind: ChildKind,
        key: ObjectKey,
        owner: OwnerReference,
        spec: Value,
    ) -> Self {
        let (labels, annotations) = Default::default();
        let body = Value::from_iter([("spec", spec)]);
        Self { kind, key, owner: Some(owner), labels, annotations, body }
    }

    /// The whole object.
    pub(crate) fn manifest(&self) -> Value {
        self.manifest_with(self.body.clone())
    }

    fn manifest_with(&self, mut object: Value) -> Value {
        object["apiVersion"] = match self.kind {
            ChildKind::Secret => "v1",
            ChildKind::Gateway | ChildKind::VirtualService | ChildKind::DestinationRule => {
                ISTIO_VERSION
            }
            ChildKind::HTTPRoute | ChildKind::ListenerSet => "gateway.networking.k8s.io/v1",
            ChildKind::ReferenceGrant => "gateway.networking.k8s.io/v1beta1",
        }
        .into();
        object["kind"] = format!("{:?}", self.kind).into();
        object["metadata"] = compact(json!({
            "namespace": self.key.namespace,
            "name": self.key.name,
            "labels": self.labels,
            "annotations": self.annotations,
            // An owner that was read from a file may have no uid.
            "ownerReferences": Vec::from_iter(self.owner.iter().filter(|owner| !owner.uid.is_empty())),
        }));
        object
    }

    /// The digest that the cached object has when it matches this child.
    pub(crate) fn digest(&self) -> u64 {
        digests::spec_digest(self.owner.as_ref(), Content::of(&self.body["spec"]))
    }
}

/// The labels or annotations of an Ingress, less those by which a deployment tool knows its own
/// objects. It would prune a child that has them.
pub(crate) fn inheritable(keys: &Strings) -> Strings {
    const OF_TOOLS: [&str; 11] = [
        "kubectl.kubernetes.io/last-applied-configuration",
        "applyset.kubernetes.io/",
        "app.kubernetes.io/instance",
        "app.kubernetes.io/managed-by",
        "argocd.argoproj.io/",
        "meta.helm.sh/",
        "helm.sh/",
        "helm.toolkit.fluxcd.io/",
        "kustomize.toolkit.fluxcd.io/",
        "kapp.k14s.io/",
        "config.k8s.io/owning-inventory",
    ];
    let mut keys = keys.clone();
    keys.retain(|key, _| !OF_TOOLS.iter().any(|mark| key.starts_with(mark)));
    keys
}

/// `object` without its fields that are null or empty, which Go leaves out.
pub(crate) fn compact(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| match value {
            Value::Null => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            _ => true,
        });
    }
    object
}
