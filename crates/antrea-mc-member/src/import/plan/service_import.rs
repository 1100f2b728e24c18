//! The ServiceImport of an imported Service.

use std::collections::BTreeSet;

use antrea_mc_api::exchange::ResourceKind;
use antrea_mc_api::service::ServiceSpec;
use mc_core::api::ServiceImportSpec;
use mc_core::conditions::ConditionUpdate;
use mc_core::import::{self, Schema};
use mc_core::model::{IpFamily, Port, TrafficPolicy};
use mc_core::patch::difference;
use mc_core::{ObjectKey, labels};
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::endpoints::Desired;
use super::service::{marked, marking};
use super::{Kind, Step};
use crate::watched::{Service, ServiceImport};

pub(in crate::import) fn plan(
    exported: &ObjectKey,
    (service, spec): (&Cached<Service>, &ServiceSpec),
    schema: &Schema,
    current: Option<&Cached<ServiceImport>>,
) -> Option<Step> {
    let (mut desired, name) = (json!(desired_spec(service, spec)), &service.target.key.name);
    if let Value::Object(fields) = &mut desired {
        fields.retain(|field, _| schema.keeps(field));
    }
    let backend = (!spec.is_headless()).then_some(name);
    let with_backend = |mut object: Value| {
        if backend.is_some() || current.is_some() {
            object["metadata"]["annotations"][labels::DERIVED_SERVICE] = json!(backend);
        }
        object
    };
    let change = match current {
        None => Change::Create(with_backend(marked("ServiceImport", exported, &desired))),
        Some(current) if !current.is_ours(Some(service)) => {
            let why = format!(
                "another controller has the ServiceImport {exported}, so there is only the Service {}",
                service.target.key
            );
            return Some(Step::Skip(ResourceKind::Service, why));
        }
        Some(current) => {
            let is_annotated = current.is_marked && current.backend.as_ref() == backend;
            let patch =
                difference(&json!(current.spec), &desired).or((!is_annotated).then(|| json!({})))?;
            Change::Patch(current.target.clone(), with_backend(marking(&patch)))
        }
    };
    Some(Step::Write(Kind::ServiceImport, change))
}

fn desired_spec(service: &Service, spec: &ServiceSpec) -> ServiceImportSpec {
    let exported = service.ips.iter().filter_map(|ip| {
        Some((ip.clone(), IpFamily::of(ip.parse().ok()?)))
            .filter(|(_, it)| spec.families.contains(it))
    });
    let (ips, families): (_, Vec<_>) = exported.unzip();
    let families = if spec.is_headless() { &spec.families } else { &families };
    ServiceImportSpec {
        service_type: spec.service_type,
        ips,
        ip_families: families.iter().map(|family| family.as_str().to_owned()).collect(),
        ports: spec.ports.iter().map(Into::into).collect(),
        session_affinity: Some(spec.affinity().as_str().to_owned()),
        session_affinity_config: spec.affinity().config(),
        internal_traffic_policy: Some(TrafficPolicy::Cluster.as_str().to_owned()),
        traffic_distribution: spec.distribution().map(str::to_owned),
    }
}

/// The Ready condition. `silent` are the other members whose heartbeat has stopped, and `doubt` says
/// why the other members' endpoints may be out of date.
pub(in crate::import) fn ready(
    desired: &Desired,
    ports: &[Port],
    silent: &[&str],
    doubt: Option<&str>,
) -> ConditionUpdate {
    let ready = desired.subsets.iter().filter(|(common, _)| !common.is_draining);
    let serving = BTreeSet::from_iter(
        ready.clone().map(|(common, _)| common.cluster.as_ref().map(|id| id.as_str())),
    );
    let (kept, dropped): (Vec<&str>, Vec<&str>) =
        silent.iter().partition(|id| serving.contains(&Some(**id)));
    let dropped = dropped.into_iter().map(import::dropped);
    let overlap =
        "another member's address is left out, since its range of ClusterIPs overlaps this one's";
    let serves =
        |port: &Port| ready.clone().flat_map(|(it, _)| &it.ports).any(|it| it.name == port.name);
    let remarks = Vec::from_iter(
        dropped
            .chain(import::unserved(ports, serves))
            .chain(desired.has_overlap.then(|| overlap.to_owned())),
    );
    let only_silent = (kept.len() == serving.len()).then(|| import::only_silent(&kept));
    import::ready(!serving.is_empty(), doubt.map(str::to_owned).or(only_silent), &remarks)
}
