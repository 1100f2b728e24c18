//! Runs the pods of many tenant control planes on one shared *super* cluster.
//!
//! ```text
//!  tenant (originals)                                   super cluster (copies)
//!  Namespaces, Pods, Services, ConfigMaps, … ── down ──▶ a Namespace for each of the tenant's
//!  status, Events, Nodes, volumes, classes  ◀─── up ───
//!  kubectl logs, exec, port-forward ────── vn-agent ───▶ the copy's containers
//! ```
//!
//! - [`conversion`] says what a copy looks like, and `isolation` what a tenant may not have.
//!   Neither does any I/O.
//! - `host` has the super cluster's caches, and `tenants` connects each tenant's.
//! - `syncer` turns a change on either side into a key. One `run` of a key serves both
//!   directions, so there is nothing to keep in step between them.
//! - `down` and `up` are the two mechanisms, and `rules` has a short file for each kind.
//!   `namespaces`, `pods`, `claims`, `nodes` and `events` need more than a rule.

pub mod agent;
mod api;
mod claims;
mod cli;
pub mod conversion;
mod down;
mod events;
#[cfg(test)]
mod fixtures;
mod flags;
mod held;
mod host;
mod isolation;
mod json;
mod key;
mod klog;
mod metrics;
mod namespaces;
mod nodes;
mod operator;
mod packed;
mod pods;
mod rules;
mod run;
mod service_ips;
mod status;
mod syncer;
mod tenants;
mod up;

pub use cli::main;
