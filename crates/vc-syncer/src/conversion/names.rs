//! What things are called in the super cluster.

use data_encoding::HEXLOWER;
use mc_core::ObjectKey;
use sha2::{Digest, Sha256};

use super::{Conversion, Gate};

/// Every namespace of every cluster has a ConfigMap of this name.
pub const ROOT_CA: &str = "kube-root-ca.crt";

/// The name of a tenant's [`ROOT_CA`] in the super cluster.
pub const TENANT_ROOT_CA: &str = "tenant-kube-root-ca.crt";

/// The Namespace whose uid tells a cluster from all others.
pub const SYSTEM: &str = "kube-system";

/// The prefix of the name of a pod's token Secret. The uid of the tenant's pod follows it.
pub const TOKEN_SECRET: &str = "vc-token-";

/// The Service in a control plane's namespace that leads to its API server.
pub const API_SERVER: &str = "apiserver-svc";

/// The key that identifies a tenant: `status.clusterNamespace`, or a derived name if that is empty.
pub fn cluster_key(cluster_namespace: &str, namespace: &str, name: &str, uid: &str) -> String {
    match cluster_namespace {
        "" => format!("{namespace}-{}-{name}", &sha256(uid)[..6]),
        given => given.to_owned(),
    }
}

/// The super Namespace for a tenant's `namespace`. Two tenants can map to the same name, so the
/// Namespace's annotations say who owns it.
pub fn super_namespace(cluster_key: &str, namespace: &str) -> String {
    match format!("{cluster_key}-{namespace}") {
        whole if whole.len() <= 63 => whole,
        whole => format!("{}-{}", &whole[..whole.floor_char_boundary(57)], &sha256(&whole)[..5]),
    }
}

/// The name of a ConfigMap's copy.
pub fn super_config_map(name: &str) -> &str {
    if name == ROOT_CA { TENANT_ROOT_CA } else { name }
}

/// The name of a ConfigMap's original.
pub fn tenant_config_map(name: &str) -> &str {
    if name == TENANT_ROOT_CA { ROOT_CA } else { name }
}

impl Conversion {
    /// [`super_namespace`] for this tenant.
    pub fn super_namespace(&self, namespace: &str) -> String {
        super_namespace(&self.tenant.key, namespace)
    }

    /// The Service in the super cluster through which its pods reach their API server.
    pub fn control_plane_service(&self) -> ObjectKey {
        match self.has(Gate::SuperClusterServiceNetwork) {
            true => ObjectKey::new(&self.tenant.key, API_SERVER),
            false => ObjectKey::new(self.super_namespace("default"), "kubernetes"),
        }
    }

    /// Rewrites a super cluster's `message` about `namespace` to use the tenant's namespace names.
    pub fn tenant_message(&self, message: &str, namespace: &str) -> String {
        let (super_namespace, prefix) =
            (self.super_namespace(namespace), format!("{}-", self.tenant.key));
        let ends_a_name = |letter: char| !letter.is_ascii_alphanumeric() && letter != '-';
        let translate = |word: &str| match word.split_at(word.trim_end_matches(ends_a_name).len()) {
            (name, end) if name == super_namespace => format!("{namespace}{end}"),
            // Strip the cluster key only before a slash. Elsewhere it may start a pod's name.
            (_, "/") => word.strip_prefix(&prefix).unwrap_or(word).to_owned(),
            _ => word.to_owned(),
        };
        message.split_inclusive(ends_a_name).map(translate).collect()
    }
}

pub(crate) fn sha256(text: &str) -> String {
    HEXLOWER.encode(&Sha256::digest(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_those_of_upstream() {
        assert_eq!(
            cluster_key("", "ns", "name", "d64ea0c0-91f8-46f5-8643-c0cab32ab0cd"),
            "ns-fd1b34-name"
        );
        assert_eq!(
            cluster_key("", "tenant-1", "test", "7374a172-c35d-45b1-9c8e-bf5c5b614937"),
            "tenant-1-70b001-test"
        );
        assert_eq!(cluster_key("given", "ns", "name", "uid"), "given");
    }

    #[test]
    fn namespaces_are_shortened_as_upstream_does() {
        let a = |count| "a".repeat(count);
        for (namespace, expected) in [
            ("default".to_owned(), "default".to_owned()),
            (a(48), a(48)),
            (a(49), a(42) + "-70bb0"),
            (a(41) + "-bbbbbbbbbb", a(41) + "--e1b81"),
            (a(46) + "-115", a(42) + "-27c87"),
            (a(46) + "-1122", a(42) + "-27c87"),
        ] {
            assert_eq!(
                super_namespace("ns-fd1b34-name", &namespace),
                format!("ns-fd1b34-name-{expected}")
            );
        }
    }
}
