//! Metadata: which labels and annotations are copied, and the owner annotations of a copy.

use serde_json::{Value, json};

use super::{Conversion, Gate, Settings, keys};
use crate::json::{ANNOTATIONS, Json, LABELS};

/// Each cluster keeps these keys for itself, so they are opaque whatever the flags say. In a tenant,
/// only a user writes them.
const RESERVED: [&str; 4] = [
    "tenancy.x-k8s.io",
    "pod-security.kubernetes.io/",
    "kubernetes.io/config.",
    "volume.kubernetes.io/selected-node",
];

/// These are opaque too, but nothing is lost: Kubernetes writes them on both sides, or the rule of
/// their kind carries them over.
const PER_CLUSTER: [&str; 16] = [
    "kubernetes.io/metadata.name",
    "kubernetes.io/legacy-token-",
    "kubernetes.io/limit-ranger",
    "kubernetes.io/service-account.",
    "kubernetes.io/service-name",
    "kubectl.kubernetes.io/last-applied-configuration",
    "control-plane.alpha.kubernetes.io/",
    "endpoints.kubernetes.io/",
    "endpointslice.kubernetes.io/",
    "service.kubernetes.io/headless",
    "pv.kubernetes.io/",
    "volume.kubernetes.io/",
    "volume.alpha.kubernetes.io/",
    "volume.beta.kubernetes.io/",
    // An API server derives these from a pod's fields, and refuses to add them later.
    "container.apparmor.security.beta.kubernetes.io/",
    "container.seccomp.security.alpha.kubernetes.io/",
];

const ALWAYS_TRANSPARENT: &str = "transparency.tenancy.x-k8s.io";

/// Workloads' own labels. Services select by them, so the opaque domains do not hide them.
const WORKLOAD: [&str; 4] = [
    "app.kubernetes.io/",
    "apps.kubernetes.io/pod-index",
    "statefulset.kubernetes.io/pod-name",
    "batch.kubernetes.io/",
];

/// Removes all that belongs to the cluster which `object` came from.
pub fn reset_metadata(object: &mut Value) {
    object.clear(
        "metadata",
        &[
            "uid",
            "resourceVersion",
            "selfLink",
            "generation",
            "creationTimestamp",
            "deletionTimestamp",
            "deletionGracePeriodSeconds",
            "ownerReferences",
            "finalizers",
            "managedFields",
        ],
    );
}

/// The cluster key and the tenant's namespace in the owner annotations of a copy or a super
/// Namespace. Each is empty if it is absent.
pub fn virtual_owner(copy: &Value) -> (&str, &str) {
    (copy.annotation(keys::CLUSTER), copy.annotation(keys::NAMESPACE))
}

impl Settings {
    /// Whether the gates forbid deleting `copy`, since it lacks [`keys::CONTROLLED`].
    pub fn forbids_deleting(&self, copy: &Value) -> bool {
        let gates = [Gate::SuperClusterLabelling, Gate::SuperClusterLabelFilter];
        gates.iter().all(|gate| self.gates.contains(gate)) && copy.label(keys::CONTROLLED) != "true"
    }
}

impl Conversion {
    /// Whether a label or annotation is never copied down, and never removed from a copy.
    pub fn is_opaque(&self, key: &str) -> bool {
        is_always_opaque(key) || self.is_made_opaque(key)
    }

    /// Whether a key is one that a tenant's user has written, and that no flag lets onto a copy.
    pub fn is_reserved(&self, key: &str) -> bool {
        let is_read = keys::is_ours(key)
            || (key == keys::KEEP_DNS && self.has(Gate::TenantAllowDNSPolicy))
            || (key == keys::IGNORE && self.has(Gate::TenantAllowResourceNoSync));
        begins(key, &RESERVED) && !is_read
    }

    /// Whether a key is opaque only because the syncer's flags or the VirtualCluster say so.
    pub fn is_made_opaque(&self, key: &str) -> bool {
        let domain = key.split('/').next().unwrap_or_default();
        let is_within = |opaque: &String| {
            domain.strip_suffix(opaque).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        let is_listed = begins(key, &self.tenant.opaque_prefixes)
            || (self.settings.opaque_domains.iter().any(is_within) && !begins(key, &WORKLOAD));
        is_listed && !is_always_opaque(key)
    }

    /// Whether a label or annotation belongs to the super cluster, and is copied up.
    pub fn is_transparent(&self, key: &str) -> bool {
        key.starts_with(ALWAYS_TRANSPARENT) || begins(key, &self.tenant.transparent_prefixes)
    }

    /// Whether any label or annotation of `object` [is transparent](Self::is_transparent).
    pub fn has_transparent_keys(&self, object: &Value) -> bool {
        let mut all = [LABELS, ANNOTATIONS].into_iter().flat_map(|map| object.entries(map));
        all.any(|(key, _)| self.is_transparent(key))
    }

    /// The copy of a namespaced object, before the rules of its kind.
    pub fn super_object(&self, original: &Value) -> Value {
        let mut copy = self.blank_copy(original);
        copy.set("metadata.namespace", self.super_namespace(original.namespace()));
        self.annotate_owner(original, &mut copy);
        copy
    }

    /// The copy of a Namespace.
    pub fn super_namespace_object(&self, original: &Value) -> Value {
        let (mut copy, tenant) = (self.blank_copy(original), &self.tenant);
        copy.set("metadata.name", self.super_namespace(original.name()));
        // A tenant's finalizer in `spec.finalizers` would keep the copy for ever.
        copy.clear("", &["spec"]);
        copy.put(LABELS, keys::CLUSTER, &*tenant.key);
        for (key, value) in [
            (keys::CLUSTER, &*tenant.key),
            (keys::NAMESPACE, original.name()),
            (keys::UID, original.uid()),
            (keys::VC_NAME, &tenant.name),
            (keys::VC_NAMESPACE, &tenant.namespace),
            (keys::VC_UID, &tenant.uid),
        ] {
            copy.put(ANNOTATIONS, key, value);
        }
        copy
    }

    /// Marks a namespaced object as the copy of `original`.
    pub fn annotate_owner(&self, original: &Value, copy: &mut Value) {
        let owners = original.at("metadata.ownerReferences").to_string();
        for (key, value) in [
            (keys::CLUSTER, &*self.tenant.key),
            (keys::NAMESPACE, original.namespace()),
            (keys::UID, original.uid()),
            (keys::OWNERS, &owners),
        ] {
            copy.put(ANNOTATIONS, key, value);
        }
        self.name_tenant(ANNOTATIONS, copy);
        self.name_tenant(LABELS, copy);
    }

    /// Gives `copy` the labels, annotations and `generateName` of `original`. Keys that only the
    /// copy has are removed, unless they are opaque or transparent. The caller puts back the keys
    /// of other field managers.
    pub fn copy_meta_down(&self, original: &Value, copy: &mut Value) {
        let goes_down = |key: &str| !self.is_opaque(key) && !self.is_transparent(key);
        for map in [LABELS, ANNOTATIONS] {
            if let Some(Value::Object(current)) = copy.at_mut(map) {
                current.retain(|key, _| !goes_down(key));
            }
            for (key, value) in original.entries(map).filter(|(key, _)| goes_down(key)) {
                copy.put(map, key, value.clone());
            }
        }
        copy.copy_from(original, "metadata.generateName");
        // The copies are watched by these labels.
        if copy.at(ANNOTATIONS).get(keys::OWNERS).is_some() {
            self.name_tenant(LABELS, copy);
        }
        self.mark_controlled(copy);
    }

    /// Gives `original` the transparent keys of `copy`, and no others. The caller puts back those
    /// that the tenant has written.
    pub fn copy_meta_up(&self, copy: &Value, original: &mut Value) {
        for map in [LABELS, ANNOTATIONS] {
            if let Some(Value::Object(current)) = original.at_mut(map) {
                current.retain(|key, _| !self.is_transparent(key));
            }
            for (key, value) in copy.entries(map).filter(|(key, _)| self.is_transparent(key)) {
                original.put(map, key, value.clone());
            }
        }
    }

    /// Adds [`keys::CONTROLLED`] where its gate is on.
    pub fn mark_controlled(&self, copy: &mut Value) {
        if self.has(Gate::SuperClusterLabelling) {
            copy.put(LABELS, keys::CONTROLLED, "true");
        }
    }

    fn blank_copy(&self, original: &Value) -> Value {
        let mut copy = original.clone();
        copy.clear("", &["status", "kind", "apiVersion"]);
        copy.set("metadata", json!({"name": original.name()}));
        self.copy_meta_down(original, &mut copy);
        copy
    }

    fn name_tenant(&self, map: &str, copy: &mut Value) {
        copy.put(map, keys::VC_NAME, &*self.tenant.name);
        copy.put(map, keys::VC_NAMESPACE, &*self.tenant.namespace);
    }
}

fn is_always_opaque(key: &str) -> bool {
    begins(key, &RESERVED) || begins(key, &PER_CLUSTER)
}

fn begins(key: &str, prefixes: &[impl AsRef<str>]) -> bool {
    prefixes.iter().any(|prefix| key.starts_with(prefix.as_ref()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::conversion;

    #[test]
    fn a_copy_has_our_stamps_and_none_that_the_tenant_forged() {
        let original = json!({"metadata": {
            "namespace": "web", "name": "a", "uid": "1", "finalizers": ["f"], "resourceVersion": "2",
            "labels": {"app.kubernetes.io/name": "a", "kubernetes.io/service-name": "", keys::VC_NAME: "other", "secret/x": ""},
            "annotations": {keys::CLUSTER: "other", keys::SUPER_IP: "1.1.1.1", "net/status": "", "mine": "yes"},
        }, "novel": {"field": 1}, "status": {}});
        let expected = json!({"metadata": {
            "namespace": "team-web", "name": "a",
            "labels": {"app.kubernetes.io/name": "a", keys::VC_NAME: "vc", keys::VC_NAMESPACE: "tenants"},
            "annotations": {
                keys::CLUSTER: "team", keys::NAMESPACE: "web", keys::UID: "1", keys::OWNERS: "null",
                keys::VC_NAME: "vc", keys::VC_NAMESPACE: "tenants", "mine": "yes",
            },
        }, "novel": {"field": 1}});
        assert_eq!(conversion().super_object(&original), expected);
    }

    #[test]
    fn each_side_keeps_the_keys_that_are_its_own() {
        let with = |labels: Value| json!({"metadata": {"labels": labels}});
        let mut original =
            with(json!({"a": "new", "secret/x": "tenant", "net/ip": "old", "net/dropped": ""}));
        let mut copy = with(json!({"a": "old", "b": "", "secret/x": "super", "net/ip": "new"}));
        conversion().copy_meta_down(&original, &mut copy);
        conversion().copy_meta_up(&copy, &mut original);
        assert_eq!(copy, with(json!({"a": "new", "secret/x": "super", "net/ip": "new"})));
        assert_eq!(original, with(json!({"a": "new", "secret/x": "tenant", "net/ip": "new"})));
    }

    #[test]
    fn a_workloads_keys_are_opaque_only_within_a_domain_that_is_named() {
        let mut named = conversion();
        named.settings.opaque_domains = vec!["kubernetes.io".into()];
        for (key, by_default, if_named) in [
            ("pod-security.kubernetes.io/enforce", true, true),
            ("pv.kubernetes.io/bind-completed", true, true),
            ("service.beta.kubernetes.io/aws-load-balancer-internal", false, true),
            ("kubernetes.io/description", false, true),
            ("app.kubernetes.io/name", false, false),
            ("my-kubernetes.io/a", false, false),
        ] {
            let found = (conversion().is_opaque(key), named.is_opaque(key));
            assert_eq!(found, (by_default, if_named), "{key}");
        }
    }
}
