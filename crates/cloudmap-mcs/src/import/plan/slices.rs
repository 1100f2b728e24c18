//! The changes to the slices of one derived Service.

use std::collections::BTreeMap;
use std::sync::Arc;

use mc_core::derived::DerivedService;
use mc_core::model::{Endpoint, Port, ServiceType, Source};
use mc_core::slices::{Backend, SliceContent};
use mc_core::{labels, locality};
use mc_runtime::cache::{Cached, ObjectVersion};
use mc_runtime::slices::slice_changes;
use mc_runtime::writer::Change;
use serde_json::json;

use super::{DesiredImport, Role};
use crate::import::watched::{RETIRED_FROM, Slice};
use crate::labels::MANAGER;

impl DesiredImport<'_> {
    /// `service` is the Service in `role`, and `slices` are all the import's.
    pub(in crate::import) fn slice_changes(
        &self,
        role: Role,
        service: &ObjectVersion,
        slices: &[Arc<Cached<Slice>>],
    ) -> Vec<Change> {
        let mut unclaimed: Vec<&Cached<Slice>> =
            slices.iter().map(|slice| &**slice).filter(|s| s.service == service.key.name).collect();
        let mut changes = Vec::new();
        for (source, desired) in self.endpoints_of(role) {
            let is_usable = |slice: &mut &Cached<Slice>| {
                // The garbage collector will take the slices of an earlier Service of this name.
                let doomed = slice.owner_uid.as_ref().is_some_and(|uid| *uid != service.uid);
                let cluster = slice.cluster.as_deref().or(role.cluster().map(|id| id.as_str()));
                !doomed && slice.content.is_some() && cluster == Some(source.cluster.as_str())
            };
            let own = Vec::from_iter(unclaimed.extract_if(.., is_usable));
            changes.extend(self.changes_for(role, service, (source, &desired), &own));
        }
        changes.extend(unclaimed.iter().map(|slice| Change::delete(slice)));
        changes.sort_by_key(|change| matches!(change, Change::Delete(_)));
        changes
    }

    /// The deletes that need not wait for a write which is refused: those of the slices of clusters
    /// that no longer export.
    pub(in crate::import) fn withdrawals(
        &self,
        service: &str,
        slices: &[Arc<Cached<Slice>>],
    ) -> Vec<Change> {
        let is_source = |id: &str| self.service.sources.iter().any(|it| it.cluster.as_str() == id);
        let is_withdrawn = |slice: &Slice| {
            slice.service == service && slice.cluster.as_deref().is_some_and(|id| !is_source(id))
        };
        slices
            .iter()
            .filter(|slice| is_withdrawn(slice))
            .map(|slice| Change::delete(slice))
            .collect()
    }

    /// The endpoints of each cluster behind a Service in `role`, in the order in which to write them.
    fn endpoints_of<'a>(&'a self, role: Role<'a>) -> Vec<(&'a Source<'a>, Vec<(Backend, Port)>)> {
        let (ports, is_own) =
            (self.ports(role), |source: &Source| source.cluster == self.own_cluster);
        let place_all = |source: &'a Source<'a>| {
            (
                source,
                Vec::from_iter(
                    source.endpoints.iter().filter_map(|e| self.place(e, source, &ports)),
                ),
            )
        };
        let mut all = Vec::from_iter(self.sources_of(role).iter().map(place_all));
        if self.service.service_type == ServiceType::Headless {
            all.retain(|(source, _)| !(self.has_dns_labels && is_own(source)));
        }
        if matches!(role, Role::Whole) {
            let distribution =
                self.service.settings.and_then(|it| it.traffic_distribution.as_deref());
            locality::arrange(&self.affinity, distribution, &mut all, |source| is_own(source));
        }
        all
    }

    fn changes_for(
        &self,
        role: Role,
        service: &ObjectVersion,
        (source, desired): (&Source, &[(Backend, Port)]),
        current: &[&Cached<Slice>],
    ) -> Vec<Change> {
        // DNS goes by the MCS labels, and must not count a retired Service's endpoints again.
        let retired = matches!(role, Role::Retired(_));
        let ties = [
            (labels::IMPORT_NAME, (!retired).then_some(&*self.key.name)),
            (labels::SOURCE_CLUSTER, (!retired).then_some(source.cluster.as_str())),
            (RETIRED_FROM, retired.then_some(&*self.key.name)),
        ];
        let derived = DerivedService {
            import: self.key,
            cluster: Some(source.cluster),
            name: &service.key.name,
        };
        let build = |content: &SliceContent| {
            let mut slice =
                derived.slice(&service.uid, &service.resource_version, MANAGER, content);
            let labels = slice.metadata.labels.get_or_insert_default();
            for (key, value) in ties {
                match value {
                    Some(value) => labels.insert(key.to_owned(), value.to_owned()),
                    None => labels.remove(key),
                };
            }
            json!(slice)
        };
        let metadata = |slice: &Slice, _: &SliceContent| {
            let is_mislabelled = slice.retired != retired || slice.cluster.is_some() == retired;
            is_mislabelled.then(|| json!({"labels": BTreeMap::from(ties)}))
        };
        slice_changes(current, desired, build, metadata).collect()
    }

    /// The backend and slice port of `endpoint` under a Service with `ports`. `None` if its port
    /// lost a conflict.
    ///
    /// kube-proxy joins a Service's port to a slice's by name. So the endpoint takes the name of
    /// the port whose number its own cluster exposes.
    fn place(
        &self,
        endpoint: &Endpoint,
        source: &Source,
        ports: &[Port],
    ) -> Option<(Backend, Port)> {
        let mut backend = endpoint.backend.clone();
        // Drop another cluster's node name, since a node here may have the same name.
        backend.node_name.take_if(|_| source.cluster != self.own_cluster);
        if endpoint.endpoint_port == Port::NONE {
            return Some((backend, Port::NONE));
        }
        // While a cluster renumbers a port, some of its endpoints still have the old number.
        let exposed = source.ports.iter().find(|own| own.same_number(&endpoint.service_port));
        let exposed =
            exposed.or(source.ports.iter().find(|own| own.name == endpoint.service_port.name))?;
        let Port { name, app_protocol, .. } =
            ports.iter().find(|p| p.same_number(exposed))?.clone();
        Some((backend, Port { name, app_protocol, ..endpoint.endpoint_port.clone() }))
    }
}
