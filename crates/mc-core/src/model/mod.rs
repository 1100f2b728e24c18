//! A service as a clusterset sees it, free of any registry's format.

mod address;
mod backend;
mod identity;
mod port;
mod service;
mod settings;

use std::fmt::Display;

pub use address::{Address, IpFamily};
pub use backend::{Backend, State};
pub use identity::{ClusterId, ClusterSetId, Identity};
pub use port::{Port, Protocol, TargetPort, merge_ports, same_ports};
pub use service::{Endpoint, Export, Service, ServiceType, Source};
pub use settings::{Affinity, Settings, TrafficPolicy};

/// A value that Kubernetes would refuse, and what it takes instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{value:?} is not {expected}")]
pub struct InvalidValue {
    value: String,
    expected: &'static str,
}

impl InvalidValue {
    /// `expected` completes the sentence "`value` is not …".
    pub fn new(value: impl Display, expected: &'static str) -> Self {
        let mut value = value.to_string();
        // The value comes from outside and ends up in logs and Events.
        value.truncate(value.floor_char_boundary(100));
        Self { value, expected }
    }
}
