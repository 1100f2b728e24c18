//! Knative Ingress and ClusterIngress to Istio.
//!
//! ```text
//! Ingress        ┐               ┌▶ Secret copies   ┐
//! config         ├─▶ translate ──┼▶ Gateways        ├─▶ probe the gateway pods ─▶ status
//! Secret, Service┘               └▶ VirtualServices ┘
//! ```
//!
//! `translate` is pure, and serves both the controller in `ingress` and the `render` command.

mod api;
mod children;
mod cli;
mod compat;
mod config;
mod digest;
#[cfg(test)]
mod fixtures;
mod flags;
mod ingress;
mod names;
mod operator;
mod probe;
mod referents;
mod render;
mod serverless;
mod status;
mod translate;
mod twins;
mod webhooks;

pub use cli::main;
