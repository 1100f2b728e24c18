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
//! Each reconcile compares the cached state of both sides, so a restart needs no separate cleanup.
//! Only the last heartbeat is remembered. It tells this cluster from a *twin*, another cluster with
//! the same ID, and a leader that has lost an import from one that has withdrawn it.

mod cli;
mod export;
mod flags;
mod gateway;
mod handback;
mod held;
mod import;
mod leader;
mod local_exports;
mod member;
mod membership;
mod operator;
mod status;
mod watched;
mod webhooks;

pub use cli::main;
