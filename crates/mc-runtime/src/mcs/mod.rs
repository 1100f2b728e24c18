//! What the operators of Multi-Cluster Services share, beyond the plans in `mc_core`.

mod gauges;
mod overview;
mod peers;
mod schema;
mod trace;

pub use self::gauges::{empty_imports, silent_peers, unready_exports};
pub use self::overview::{Overview, Readiness};
pub use self::peers::{Peer, ago};
pub use self::schema::ImportSchema;
pub use self::trace::{Subject, print_trace, read_local};

/// The versions of the MCS and ClusterProperty APIs that we read, best first.
pub const API_VERSIONS: &[&str] = &["v1beta1", "v1alpha1"];
