//! Runs the pods of many tenant control planes on one shared *super* cluster.
//!
//! ```text
//!  tenant (originals)                                   super cluster (copies)
//!  Namespaces, Pods, Services, ConfigMaps, … ── down ──▶ a Namespace for each of the tenant's
//!  status, Events, Nodes, volumes, classes  ◀─── up ───
//!  kubectl logs, exec, port-forward ────── vn-agent ───▶ the copy's containers
//! ```
//!
//! Each layer imports only those before it in this list.
//!
//! - [`conversion`] says what a copy looks like, and `policy` what a tenant may not have.
//! - `sharing` says what the super cluster offers a tenant, and `control_plane` what one is made of.
//! - `plan` has the types of a decision, and `kinds` the plan of each kind. None of these makes a call.
//! - `cluster` has the caches of the super cluster and of a tenant.
//! - `router` turns a change on either side into keys.
//! - `tenants` connects and disconnects tenants, as their VirtualClusters come and go.
//! - `sync` plans each key, and executes the plan.
//! - `commands` has the `tenant` commands, which a user runs beside the syncer.

pub mod agent;
mod api;
mod cli;
mod client_certificates;
mod cluster;
mod commands;
mod compat;
mod control_plane;
pub mod conversion;
mod drains;
#[cfg(test)]
mod fixtures;
mod flags;
mod hosts_files;
mod init_container;
mod json;
mod kinds;
mod manifest;
mod metrics;
mod object;
mod operator;
mod plan;
mod policy;
mod port_forward;
mod quantity;
mod router;
mod sharing;
mod status;
mod sync;
mod tenants;

pub use cli::main;
