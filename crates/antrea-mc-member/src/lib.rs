//! A member of an Antrea ClusterSet.
//!
//! ```text
//! ClusterSet ─▶ membership ─▶ the connection to the leader, which all below use
//!
//! Nodes ─▶ gateway ─▶ Gateway ─┐                            ┌▶ Services, slices, ServiceImports
//! ServiceExports ──────────────┼▶ export ─▶ leader ─▶ import ┼▶ ClusterInfoImports
//! Pods, Namespaces ────────────┘                            └▶ policies, LabelIdentities
//! ```
//!
//! Nothing is remembered of what was written. Each run compares the watched state of both sides,
//! so cleaning up after a restart is no work of its own.

mod cli;
mod export;
mod flags;
mod gateway;
mod handback;
mod import;
mod leader;
mod member;
mod membership;
mod operator;
mod status;
mod webhooks;

pub use cli::main;
