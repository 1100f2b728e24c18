use super::Address;

/// One address in an EndpointSlice.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Backend {
    /// The pod's address.
    pub address: Address,
    /// Whether it takes new connections.
    pub ready: bool,
    /// What its conditions `serving` and `terminating` add to that.
    pub state: State,
    /// Its DNS label under a headless service.
    pub hostname: Option<String>,
    /// The node that it runs on.
    pub node_name: Option<String>,
    /// The zone of that node.
    pub zone: Option<Box<str>>,
    /// Whether a hint keeps it for the clients of its zone.
    pub is_hinted: bool,
}

/// An endpoint's conditions `serving` and `terminating`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum State {
    /// It is not terminating, and serves if it is ready.
    #[default]
    Running,
    /// It is terminating and still serves. A proxy uses it if no endpoint is ready.
    Draining,
    /// It is terminating and no longer serves.
    Stopped,
    /// It serves, but is marked as not ready because others are [preferred](crate::locality).
    Standby,
}

impl Backend {
    /// A ready backend of which nothing else is known.
    pub fn ready(address: Address) -> Self {
        Self {
            address,
            ready: true,
            state: State::Running,
            hostname: None,
            node_name: None,
            zone: None,
            is_hinted: false,
        }
    }

    /// A backend of a local Service as other clusters get it. Hints are for each importer to set.
    #[must_use]
    pub fn for_export(&self) -> Self {
        let state = if self.state == State::Standby { State::Running } else { self.state };
        Self { state, is_hinted: false, ..self.clone() }
    }

    /// A backend of an imported slice as it was exported.
    #[must_use]
    pub fn as_exported(&self) -> Self {
        Self { ready: self.ready || self.state == State::Standby, ..self.for_export() }
    }
}
