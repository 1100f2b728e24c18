//! Knative Ingress and ClusterIngress to Istio, and Ingress to the Gateway API.
//!
//! ```text
//! Ingress         ┐  ┌▶ translate ───▶ Secret copies, Gateways, VirtualServices ┐
//! config          ├──┤                                                          ├▶ probes ─▶ status
//! Secret, Service ┘  └▶ gateway_api ─▶ ReferenceGrants, listeners, HTTPRoutes   ┘
//! ```
//!
//! Both translations are pure, and serve the controller in `ingress` and the `render` command.

mod api;
mod children;
mod cli;
mod compat;
mod config;
mod digest;
#[cfg(test)]
mod fixtures;
mod flags;
mod gateway_api;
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
