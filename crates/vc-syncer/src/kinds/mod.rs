//! What is synced, with a file for each kind. Nothing here is `async`, and nothing makes a call.
//!
//! To add a kind, write a file like `config_map.rs`, add its line to [`ALL`], and let the chart's
//! role reach it. A custom resource needs no code.

pub(crate) mod claim;
mod claim_class;
pub(crate) mod class;
pub(crate) mod config_map;
pub(crate) mod custom;
pub(crate) mod disruption_budget;
pub(crate) mod endpoints;
pub(crate) mod event;
mod finalizer;
pub(crate) mod hosts;
pub(crate) mod ingress;
pub(crate) mod isolation;
pub(crate) mod namespace;
pub(crate) mod network_policy;
pub(crate) mod node;
pub(crate) mod pod;
mod retained;
pub(crate) mod secret;
pub(crate) mod service;
pub(crate) mod service_account;
#[cfg(test)]
mod tests;
pub(crate) mod unsynced;
pub(crate) mod volume;

use crate::plan::Kind;

pub(crate) static ALL: &[Kind] = &[
    &namespace::NAMESPACE,
    &pod::POD,
    &service::SERVICE,
    &endpoints::ENDPOINTS,
    &endpoints::SLICE,
    &config_map::CONFIG_MAP,
    &secret::SECRET,
    &service_account::SERVICE_ACCOUNT,
    &claim::CLAIM,
    &ingress::INGRESS,
    &network_policy::NETWORK_POLICY,
    &isolation::ISOLATION,
    &disruption_budget::DISRUPTION_BUDGET,
    &unsynced::INGRESS,
    &unsynced::RESOURCE_CLAIM,
    &volume::VOLUME,
    &class::STORAGE_CLASS,
    &class::ATTRIBUTES_CLASS,
    &class::PRIORITY_CLASS,
    &class::INGRESS_CLASS,
    &class::CRD,
    &event::EVENT,
    &node::NODE,
    &node::LEASE,
];
