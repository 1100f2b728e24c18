//! Kubernetes Multi-Cluster Services over AWS Cloud Map.
//!
//! ```text
//! ServiceExport ┐                                          ┌▶ ServiceImport
//! Service       ├─▶ export ─▶ Cloud Map ─▶ mirror ─▶ import ┼▶ derived Services
//! EndpointSlices┘     ▲                      │             └▶ EndpointSlices
//!                     └─── what is there ────┘
//! ```
//!
//! `cloudmap` makes the calls to AWS, and `format` says what the instances there mean.
//! `claim` lets `export` write only while no other cluster has this one's id.

mod claim;
mod claim_controller;
mod cli;
mod cloudmap;
mod context;
mod duration;
mod export;
#[cfg(test)]
mod fixtures;
mod flags;
mod format;
mod gc;
mod handback;
mod heartbeat;
mod identity;
mod import;
mod inventory;
mod labels;
mod leave;
mod mirror;
mod operator;
mod rounds;
mod status;

pub use cli::main;
