//! The changes that make a cluster's objects show an imported service: a ServiceImport, and
//! derived Services with their slices.
//!
//! There is a plan for each kind, since each needs what the API server gave the one before:
//! a uid for its owner reference, or an IP. [`layout`] says which Services there are.

mod import;
mod layout;
mod service;
mod slices;
#[cfg(test)]
mod tests;

use mc_core::ObjectKey;
use mc_core::conflict::Resolved;
use mc_core::model::{ClusterId, ServiceType, Source};

pub(crate) use self::import::READY;
pub(super) use self::import::{CUT_OFF, Shown};
pub(crate) use self::layout::Layout;
pub(super) use self::layout::{Front, Role};
use super::schema::Schema;
use super::sources::Sources;

/// A service as the clusterset exports it, and how this cluster is to show it.
pub(super) struct Wanted<'a> {
    pub key: &'a ObjectKey,
    pub service: Resolved<'a>,
    /// The clusters whose endpoints are left out because their heartbeat has stopped.
    pub dropped: Vec<&'a ClusterId>,
    /// What the import is to remember.
    pub sources: Sources,
    /// The importing cluster.
    home: &'a ClusterId,
    schema: &'a Schema,
    single_ip: bool,
}

impl<'a> Wanted<'a> {
    pub(super) fn new(
        key: &'a ObjectKey,
        mut service: Resolved<'a>,
        home: &'a ClusterId,
        (layout, schema): (Layout, &'a Schema),
    ) -> Self {
        let headless = service.service_type == ServiceType::Headless;
        // Only a headless Service may have no ports.
        service.sources.retain(|source| headless || !source.ports.is_empty());
        let single_ip = !headless && layout.is_single_ip(schema);
        Self {
            key,
            service,
            dropped: Vec::new(),
            sources: Sources::default(),
            home,
            schema,
            single_ip,
        }
    }

    /// Leaves out the endpoints of the clusters that are `silent`. Their exports keep their say,
    /// or each cluster's timer would decide the type and the ports for itself.
    pub(super) fn drop_endpoints(&mut self, silent: impl Fn(&ClusterId) -> bool) {
        // A silent cluster's pods may well be running, and are better than none.
        let serves = |source: &Source| source.endpoints.iter().any(|one| one.backend.ready);
        if !self.service.sources.iter().any(|source| !silent(source.cluster) && serves(source)) {
            return;
        }
        for source in self
            .service
            .sources
            .iter_mut()
            .filter(|source| !source.endpoints.is_empty() && silent(source.cluster))
        {
            source.endpoints.clear();
            self.dropped.push(source.cluster);
        }
    }
}
