//! The desired export of a Service, before Cloud Map's limits apply.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use mc_core::model::{self, Endpoint, Identity, Port, ServiceType, Settings};
use mc_core::slices::SliceContent;
use mc_runtime::cache::Cached;

use super::watched::{Export, Exportable};
use crate::format::{
    InstanceId, Record, check_annotation, check_label, endpoint_id, endpoints_digest,
};

/// Pods times ports can be millions. This is several times what Cloud Map takes, so that the plan
/// still has a choice.
const MOST_ENDPOINTS: usize = 5000;

pub(super) struct DesiredExport {
    /// Its endpoints digest is a placeholder until the plan has chosen the endpoints that fit.
    pub record: Record,
    /// One for each address and port.
    pub endpoints: BTreeMap<InstanceId, Endpoint>,
    /// How many endpoints were dropped for exceeding `MOST_ENDPOINTS`.
    pub dropped: usize,
    /// A message for each part of the export that is left out, with the fix.
    pub omissions: Vec<String>,
    /// Whether the heartbeat is refused. `None` leaves the record as it is in that respect.
    pub has_no_heartbeat: Option<bool>,
}

/// The message for the parts of an export that were `cut` from its record.
pub(super) fn too_long(cut: &[&str]) -> Option<String> {
    (!cut.is_empty()).then(|| {
        format!(
            "{} are left out, since Cloud Map holds 5,000 characters about an export: shorten them",
            cut.join(" and ")
        )
    })
}

impl DesiredExport {
    pub(super) fn new(
        owner: &Identity,
        export: &Cached<Export>,
        service: &Exportable,
        slices: &[&SliceContent],
        ready_only: bool,
    ) -> Self {
        let mut omissions = Vec::new();
        let mut record = Record {
            service: export.target.key.name.clone(),
            export_uid: export.target.uid.clone(),
            endpoints: endpoints_digest([]),
            additions: None,
            wanted: None,
            has_no_heartbeat: false,
            export: model::Export {
                owner: owner.clone(),
                service_type: service.service_type,
                families: service.families.clone(),
                ports: service.ports.clone(),
                settings: settings(export, service, &mut omissions),
                exported_at: export.created_at,
            },
        };
        let cut = [export.oversized.clone(), record.cut_to_fit()].concat();
        omissions.extend(too_long(&cut));
        let (endpoints, dropped) = endpoints(owner, export, service, slices, ready_only);
        let has_names = service.service_type == ServiceType::Headless
            && endpoints.values().any(|it| it.backend.hostname.is_some());
        if has_names && owner.cluster.as_str().contains('.') {
            omissions.push(format!(
                "its pods' own names do not resolve, since the cluster id {} has a dot: give the cluster an id that is one DNS label",
                owner.cluster
            ));
        }
        Self { record, endpoints, dropped, omissions, has_no_heartbeat: None }
    }
}

fn settings(export: &Export, service: &Exportable, omissions: &mut Vec<String>) -> Settings {
    let mut legal = |field, check: Result<(), _>| {
        let omit = |error: &_| {
            omissions
                .push(format!("an entry of spec.{field} is left out, since {error}: correct it"))
        };
        check.inspect_err(omit).is_ok()
    };
    let (mut labels, mut annotations) =
        (export.spec.exported_labels.clone(), export.spec.exported_annotations.clone());
    labels.retain(|key, value| legal("exportedLabels", check_label(key, value)));
    annotations.retain(|key, _| legal("exportedAnnotations", check_annotation(key)));
    // The omissions go into a condition's message, whose length is limited.
    omissions.truncate(5);
    Settings {
        affinity: service.affinity,
        traffic_policy: service.traffic_policy,
        traffic_distribution: service.traffic_distribution.clone(),
        labels,
        annotations,
    }
}

/// The endpoints to export, and how many were dropped for exceeding [`MOST_ENDPOINTS`].
fn endpoints(
    owner: &Identity,
    export: &Export,
    service: &Exportable,
    slices: &[&SliceContent],
    ready_only: bool,
) -> (BTreeMap<InstanceId, Endpoint>, usize) {
    // The key begins with the index of the Service's port, so the first port gets the unsuffixed
    // id.
    let (mut places, mut dropped) = (BTreeMap::new(), 0);
    let (is_portless, no_ports) = (service.ports.is_empty(), [Port::NONE]);
    let service_ports = if is_portless { &no_ports[..] } else { &service.ports };
    // Ready endpoints come first, then the first IP family, as when the plan trims a full service.
    let passes = [true, false].into_iter().filter(|&ready| ready || !ready_only);
    for (ready, family) in passes.flat_map(|ready| service.families.iter().map(move |f| (ready, f)))
    {
        for slice in slices.iter().filter(|slice| slice.family == *family) {
            for port in if is_portless { &no_ports[..] } else { &slice.ports } {
                let at = service_ports.iter().position(|own| own.name == port.name);
                let Some(at) = at else { continue };
                for backend in slice.backends.iter().filter(|backend| backend.ready == ready) {
                    let has_room = places.len() < MOST_ENDPOINTS;
                    match places.entry((at, &backend.address, port.bare())) {
                        // An address is in two slices while it moves. `max` prefers the ready one.
                        Entry::Occupied(mut kept) => *kept.get_mut() = backend.max(*kept.get()),
                        Entry::Vacant(place) if has_room => _ = place.insert(backend),
                        Entry::Vacant(_) => dropped += 1,
                    }
                }
            }
        }
    }

    let mut endpoints = BTreeMap::new();
    for ((at, address, endpoint_port), backend) in places {
        let service_port = service_ports[at].clone().with_app_protocol(None);
        let mut id = InstanceId::Endpoint(endpoint_id(address, &endpoint_port));
        // Two Service ports may lead to one target.
        if endpoints.contains_key(&id) {
            id = InstanceId::Endpoint(format!("{}-{}", id.as_str(), service_port.number));
        }
        let endpoint = Endpoint {
            owner: owner.clone(),
            backend: backend.for_export(),
            endpoint_port,
            service_port,
            service_type: service.service_type,
            exported_at: export.created_at,
        };
        endpoints.insert(id, endpoint);
    }
    (endpoints, dropped)
}

#[cfg(test)]
mod tests {
    use mc_core::model::{IpFamily, Port};
    use mc_core::slices::Backend;

    use super::*;
    use crate::fixtures::*;

    fn slice(ports: &[(&str, i32)], address: &str, ready: bool) -> SliceContent {
        let backend = Backend { ready, ..Backend::ready(address.parse().unwrap()) };
        let ports = ports.iter().map(|&(name, number)| port(name, number)).collect();
        SliceContent { family: backend.address.family(), ports, backends: vec![backend] }
    }

    #[track_caller]
    fn check(ports: Vec<Port>, slices: &[SliceContent], expected: &[&str]) {
        let service = Exportable { families: vec![IpFamily::V4], ports, ..Exportable::default() };
        let offer = DesiredExport::new(
            &identity("east"),
            &cached("web", Export::default()),
            &service,
            &Vec::from_iter(slices),
            false,
        );
        let describe = |(id, e): (&InstanceId, &Endpoint)| {
            format!("{} from {} {}", id.as_str(), e.service_port.number, e.backend.ready)
        };
        assert_eq!(offer.endpoints.iter().map(describe).collect::<Vec<_>>(), expected);
        assert_eq!((offer.record.export.ports, offer.omissions), (service.ports, vec![]));
    }

    fn http() -> Vec<Port> {
        vec![service_port("http", 80, 8080)]
    }

    #[test]
    fn a_service_without_pods_still_has_its_record() {
        check(http(), &[], &[]);
    }

    #[test]
    fn two_service_ports_with_one_target_get_two_instances() {
        check(
            vec![service_port("web", 81, 8080), service_port("http", 80, 8080)],
            &[slice(&[("http", 8080), ("web", 8080)], "10.0.0.1", true)],
            &["tcp-10_0_0_1-8080 from 81 true", "tcp-10_0_0_1-8080-80 from 80 true"],
        );
    }

    #[test]
    fn each_pod_keeps_its_own_number_for_a_named_target() {
        check(
            http(),
            &[slice(&[("http", 1)], "10.0.0.1", true), slice(&[("http", 2)], "10.0.0.2", false)],
            &["tcp-10_0_0_1-1 from 80 true", "tcp-10_0_0_2-2 from 80 false"],
        );
    }

    #[test]
    fn an_address_in_two_slices_is_exported_once_as_ready() {
        let copies = [false, true, false].map(|ready| slice(&[("http", 1)], "10.0.0.1", ready));
        check(http(), &copies, &["tcp-10_0_0_1-1 from 80 true"]);
    }

    #[test]
    fn families_and_ports_that_the_service_lacks_are_left_out() {
        let slices =
            [slice(&[("http", 1)], "fd00::1", true), slice(&[("old", 1)], "10.0.0.1", true)];
        check(http(), &slices, &[]);
    }

    #[test]
    fn of_too_many_endpoints_the_ready_are_kept_and_the_rest_counted() {
        let service =
            Exportable { families: vec![IpFamily::V4], ports: http(), ..Exportable::default() };
        let pod =
            |n: usize| slice(&[("http", 1)], &format!("10.0.{}.{}", n / 250, n % 250 + 1), n >= 7);
        let slices = Vec::from_iter((0..MOST_ENDPOINTS + 7).map(pod));
        let export = cached("web", Export::default());
        let offer = DesiredExport::new(
            &identity("east"),
            &export,
            &service,
            &Vec::from_iter(&slices),
            false,
        );
        assert_eq!((offer.endpoints.len(), offer.dropped), (MOST_ENDPOINTS, 7));
        assert!(offer.endpoints.values().all(|endpoint| endpoint.backend.ready));
    }

    #[test]
    fn an_illegal_label_or_annotation_is_left_out_and_named() {
        let mut export = Export::default();
        let pairs =
            |pairs: [(&str, &str); 2]| pairs.map(|(k, v)| (k.to_owned(), v.to_owned())).into();
        export.spec.exported_labels = pairs([("good", ""), ("team", "two words")]);
        export.spec.exported_annotations = pairs([("a/b/c", ""), ("good", "two words")]);
        let offer = DesiredExport::new(
            &identity("east"),
            &cached("web", export),
            &Exportable::default(),
            &[],
            false,
        );
        let Settings { labels, annotations, .. } = offer.record.export.settings;
        assert_eq!(Vec::from_iter(labels.keys().chain(annotations.keys())), ["good", "good"]);
        let [label, annotation] = &offer.omissions[..] else { panic!("{:?}", offer.omissions) };
        assert!(label.contains("exportedLabels") && label.contains("two words"), "{label}");
        assert!(annotation.contains("exportedAnnotations") && annotation.contains("a/b/c"));
    }
}
