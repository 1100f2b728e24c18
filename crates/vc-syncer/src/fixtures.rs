use crate::conversion::{Conversion, VirtualCluster};

/// The tenant `team`.
pub(crate) fn conversion() -> Conversion {
    let tenant = VirtualCluster {
        key: "team".into(),
        namespace: "tenants".into(),
        name: "vc".into(),
        uid: "vc-uid".into(),
        cluster_domain: "cluster.local".into(),
        opaque_prefixes: vec!["secret/".into()],
        transparent_prefixes: vec!["net/".into()],
    };
    Conversion { tenant, settings: Default::default() }
}
