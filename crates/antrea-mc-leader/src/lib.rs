//! The leader of an Antrea ClusterSet.
//!
//! ```text
//! ResourceExports ──▶ aggregate ────▶ ResourceImports, and each export's status
//! MemberClusterAnnounces ▶ members ─▶ the ClusterSet's status, and the exports of those who left
//! ```
//!
//! `webhooks` keeps each member to its own exports.

mod aggregate;
mod cli;
mod flags;
mod heartbeats;
mod members;
mod operator;
mod status;
mod watched;
mod webhooks;

pub use cli::main;
