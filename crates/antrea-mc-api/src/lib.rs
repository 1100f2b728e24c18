//! What the two halves of Antrea Multi-cluster share: its kinds, and what may stand in them.
//!
//! ```text
//! member ─▶ ResourceExport ─▶ leader ─▶ ResourceImport ─▶ every member
//!           └──────── one Namespace of the leader's cluster ────────┘
//! ```
//!
//! It serves antrea-mc-member and antrea-mc-leader, and promises nothing to anybody else.

pub mod admission;
pub mod cluster_info;
pub mod cluster_set;
pub mod condition;
pub mod config;
pub mod crds;
pub mod exchange;
pub mod label;
pub mod subsets;

use mc_runtime::Kind;
use mc_runtime::cache::Watch;

/// The group of Antrea Multi-cluster's own kinds.
pub const GROUP: &str = "multicluster.crd.antrea.io";

/// The name of Antrea's Deployment, and of the ServiceAccount that its webhooks trust.
pub const CONTROLLER: &str = "antrea-mc-controller";

/// Every object of one of the group's kinds.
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

/// The annotation of an announce that has the time of its last heartbeat.
pub const TOUCHED: &str = "touch-ts";
