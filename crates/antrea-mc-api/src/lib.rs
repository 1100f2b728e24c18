//! The kinds of Antrea Multi-cluster and their validation, shared by the leader and the member.
//!
//! ```text
//! member ─▶ ResourceExport ─▶ leader ─▶ ResourceImport ─▶ every member
//!           └──────── one Namespace of the leader's cluster ────────┘
//! ```
//!
//! It serves antrea-mc-member and antrea-mc-leader, and promises nothing to anybody else.

pub mod admission;
pub mod budget;
pub mod cluster_info;
pub mod cluster_set;
mod compat;
pub mod condition;
pub mod config;
pub mod crds;
pub mod exchange;
pub mod label;
pub mod service;
pub mod subsets;

use k8s_openapi::jiff::Timestamp;
use mc_runtime::Kind;
use mc_runtime::cache::Watch;

/// The group of Antrea Multi-cluster's own kinds.
pub const GROUP: &str = "multicluster.crd.antrea.io";

/// The name of Antrea's Deployment, and of the ServiceAccount that its webhooks trust.
pub const CONTROLLER: &str = "antrea-mc-controller";

/// A watch on every object of `kind`, which is one of Antrea Multi-cluster's kinds.
pub fn watch(kind: &'static str) -> Watch {
    Watch::of(match kind {
        "ClusterSet" | "ClusterClaim" => Kind::ours(GROUP, kind, &["v1alpha2"]),
        _ => Kind::ours(GROUP, kind, &["v1alpha1"]),
    })
}

/// The name of a member's MemberClusterAnnounce.
pub fn announce_name(cluster: &str) -> String {
    format!("member-announce-from-{cluster}")
}

/// The annotation on a MemberClusterAnnounce that holds the time of its last heartbeat.
pub const TOUCHED: &str = "touch-ts";

/// The annotation on an announce in which a twin, a second cluster with the same ID, records the
/// last heartbeat that it saw. The `v1` in this key and the next two versions the value's format.
pub const TWIN_SAW: &str = "v1.antrea-mc-member/twin-saw";

/// The annotation on an announce that holds the highest ID among the member's LabelIdentities.
pub const HIGHEST_LABEL_ID: &str = "v1.antrea-mc-member/highest-label-id";

/// The annotation on a label's export that holds the ID which the label last had.
pub const LAST_LABEL_ID: &str = "v1.antrea-mc-member/last-label-id";

/// The label on an announce that holds the member's `endpointIPType`.
pub const ENDPOINT_IP_TYPE: &str = "v1.antrea-mc-member/endpoint-ip-type";

/// The reason of the conditions and Events about two clusters with one ID.
pub const DUPLICATE_ID: &str = "DuplicateClusterID";

/// Whether a twin is still active: the last heartbeat that it `saw` is close to the latest one,
/// `touched`. Both times are by the member's clock.
pub fn is_twin_active(saw: &str, touched: &str) -> bool {
    let times = saw.parse::<Timestamp>().ok().zip(touched.parse::<Timestamp>().ok());
    times.is_some_and(|(saw, touched)| touched.duration_since(saw).as_secs().abs() < 25)
}
