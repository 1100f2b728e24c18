//! Plans the changes to an imported service's objects: a ServiceImport, and derived Services with
//! their slices.
//!
//! [`gather`] works out what is exported, and [`layout`] which Services there are. Each kind then
//! has its own plan, since it needs what the API server gave the kind before: a uid for its owner
//! reference, or an IP.

mod gather;
mod import;
mod last_known;
mod layout;
mod service;
mod slices;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use mc_core::ObjectKey;
use mc_core::conflict::{self, Resolved};
use mc_core::import::Schema;
use mc_core::liveness::drops_silent;
use mc_core::locality::ClusterAffinity;
use mc_core::model::{ClusterId, ServiceType, Source};
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;

pub(super) use self::gather::{Absence, Gap, Gathered, Input};
pub(super) use self::import::ImportStatus;
pub(super) use self::last_known::Objects;
pub(crate) use self::layout::Layout;
pub(super) use self::layout::{Role, ServicePlan};
use super::sources::Sources;
use super::watched::{Derived, Import, Slice};

/// A service as the clusterset exports it, and how this cluster should import it.
pub(super) struct DesiredImport<'a> {
    pub key: &'a ObjectKey,
    pub service: Resolved<'a>,
    /// The clusters whose endpoints are left out because their heartbeat has stopped.
    pub dropped: Vec<&'a ClusterId>,
    /// The clusters whose heartbeat has stopped, and whose ready endpoints are all that there is.
    pub silent: Vec<&'a ClusterId>,
    /// Why what is known of the other clusters may be out of date.
    pub outage: Option<String>,
    pub affinity: ClusterAffinity,
    /// Whether the slices of this cluster's own Service answer for it in DNS.
    pub has_dns_labels: bool,
    /// Whether the import names its Service for gateways, which AWS's controller would not keep up.
    pub names_backend: bool,
    /// The desired sources annotation of the import.
    pub sources: Sources,
    /// The importing cluster.
    own_cluster: &'a ClusterId,
    schema: &'a Schema,
    single_ip: bool,
}

/// What becomes of a service in this cluster.
pub(super) enum Decision<'a> {
    Import(Resolved<'a>),
    Remove,
    /// The service is exported, but somebody else's ServiceImport has its name.
    NameTaken,
    Leave,
}

impl Gathered {
    pub(super) fn decide(&self, current: Option<&Import>) -> Decision<'_> {
        let is_foreign = current.is_some_and(|import| import.annotation.is_none());
        match conflict::resolve(&self.service) {
            Some(_) if is_foreign => Decision::NameTaken,
            _ if is_foreign || current.is_some_and(|import| import.deleting) => Decision::Leave,
            Some(resolved) => Decision::Import(resolved),
            None if self.unreadable.is_empty() => Decision::Remove,
            // An unreadable instance may still be an export, so the import keeps its IP.
            None => Decision::Leave,
        }
    }
}

/// The deletions of the slices and of the derived Services of the import `key`, but for the
/// Services named in `kept`. A Service that `is_spared` loses only its slices.
pub(super) fn removals(
    key: &ObjectKey,
    services: &[Arc<Cached<Derived>>],
    slices: &[Arc<Cached<Slice>>],
    kept: &[&str],
    is_spared: impl Fn(&Derived) -> bool,
) -> [Vec<Change>; 2] {
    let is_unwanted = |it: &Cached<Derived>| {
        it.belongs_to(key) && !is_spared(it) && !kept.contains(&&*it.target.key.name)
    };
    let slices = slices.iter().filter(|slice| !kept.contains(&&*slice.service));
    let services = services.iter().filter(|service| is_unwanted(service));
    [slices.map(|it| Change::delete(it)).collect(), services.map(|it| Change::delete(it)).collect()]
}

impl<'a> DesiredImport<'a> {
    pub(super) fn new(
        key: &'a ObjectKey,
        mut service: Resolved<'a>,
        own_cluster: &'a ClusterId,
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
            silent: Vec::new(),
            outage: None,
            affinity: ClusterAffinity::Unset,
            has_dns_labels: false,
            names_backend: false,
            sources: Sources::default(),
            own_cluster,
            schema,
            single_ip,
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        self.service.sources.iter().any(Source::has_ready)
    }

    fn has_own_ready(&self) -> bool {
        self.service.sources.iter().any(|it| it.cluster == self.own_cluster && it.has_ready())
    }

    /// Leaves out the endpoints of the clusters that are `silent`. Their exports still count in
    /// conflict resolution, or the type and ports would depend on each importer's own timer.
    pub(super) fn drop_endpoints(&mut self, silent: impl Fn(&ClusterId) -> bool) {
        let sources = &self.service.sources;
        if !drops_silent(sources, |source| silent(source.cluster), Source::has_ready) {
            self.silent = sources.iter().filter(|it| it.has_ready()).map(|it| it.cluster).collect();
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
