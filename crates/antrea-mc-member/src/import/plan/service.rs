//! An imported Service, `antrea-mc-<name>`.
//!
//! Its slices and the ServiceImport need the uid and the IP of the Service, so they are planned
//! after that has been written.

use std::sync::Arc;

use antrea_mc_api::exchange::{ExchangeResource, IMPORT_PREFIX, ResourceKind};
use antrea_mc_api::service::ServiceSpec;
use antrea_mc_api::subsets::ports_json;
use mc_core::derived::Routing;
use mc_core::{ObjectKey, names};
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::{Kind, Step, malformed};
use crate::watched::{DISTRIBUTION, Endpoints, IMPORTED_SERVICE, Service, ServiceImport, Slice};

/// All that this cluster has under the names of one imported Service, whoever has made it.
#[derive(Clone, Default)]
pub(in crate::import) struct Current {
    pub service: Option<Arc<Cached<Service>>>,
    pub service_import: Option<Arc<Cached<ServiceImport>>>,
    pub endpoints: Option<Arc<Cached<Endpoints>>>,
    pub slices: Vec<Arc<Cached<Slice>>>,
}

pub(in crate::import) enum Plan<'a> {
    /// The Service is not imported, and there is nothing to do beyond these steps.
    Done(Vec<Step>),
    /// It is imported with `spec`, after `steps` and then `change` to the Service itself.
    Import { steps: Vec<Step>, change: Option<Change>, spec: &'a ServiceSpec },
}

pub(in crate::import) fn plan<'a>(
    exported: &ObjectKey,
    import: Option<&'a ExchangeResource>,
    has_namespace: bool,
    current: &Current,
) -> Plan<'a> {
    let service = current.service.as_deref();
    let our_slices = current.slices.iter().filter(|slice| slice.is_ours);
    let slice_removals = our_slices.map(|slice| Kind::Slice.delete(slice));
    let Some(import) = import else {
        let service_import =
            current.service_import.as_deref().filter(|it| it.is_ours(service.map(|it| &it.value)));
        let endpoints = current.endpoints.as_deref().filter(|endpoints| endpoints.is_ours);
        // The Service goes last, since it is the proof that the others are ours.
        let mut steps = Vec::from_iter(service_import.map(|it| Kind::ServiceImport.delete(it)));
        steps.extend(slice_removals);
        steps.extend(endpoints.map(|it| Kind::Endpoints.delete(it)));
        steps.extend(service.filter(|it| it.is_ours).map(|it| Kind::Service.delete(it)));
        return Plan::Done(steps);
    };
    let Some(spec) = import.service() else {
        return Plan::Done(malformed(ResourceKind::Service, &import.payload));
    };
    let key = exported.sibling(format!("{IMPORT_PREFIX}{}", exported.name));
    let skip = |why| Step::Skip(ResourceKind::Service, why);
    if !names::is_dns_label(&key.name) {
        return Plan::Done(vec![skip("its name is too long".to_owned())]);
    }
    if !has_namespace {
        return Plan::Done(Vec::new());
    }
    if service.is_some_and(|it| !it.is_ours) || current.endpoints.iter().any(|it| !it.is_ours) {
        let why = format!("it has a Service or Endpoints {key} of its own");
        return Plan::Done(slice_removals.chain([skip(why)]).collect());
    }

    let is_new = service.is_none() || current.slices.is_empty();
    let mut steps = Vec::from_iter(is_new.then_some(Step::AwaitHeartbeat));
    if let Some(old) = service.filter(|service| !can_become(service, spec)) {
        // Antrea's ServiceImport could not be told from another controller's once the IP is gone.
        let unmarked =
            current.service_import.as_deref().filter(|it| !it.is_marked && it.is_ours(Some(old)));
        steps.extend(unmarked.map(|it| Kind::ServiceImport.delete(it)));
        steps.push(Kind::Service.delete(old));
    }
    let with_distribution = |mut object: Value| {
        object["metadata"]["annotations"][DISTRIBUTION] = json!(spec.distribution());
        object
    };
    let change = match service.filter(|service| can_become(service, spec)) {
        None => {
            let new = marked("Service", &key, &new_spec(spec));
            Some(Change::Create(if spec.distribution().is_some() {
                with_distribution(new)
            } else {
                new
            }))
        }
        Some(service) => patch(service, spec)
            .map(|it| Change::Patch(service.target.clone(), with_distribution(marking(&it)))),
    };
    Plan::Import { steps, change, spec }
}

/// Neither a Service's being headless nor its first family can change.
fn can_become(service: &Service, spec: &ServiceSpec) -> bool {
    let has_family = spec.families.iter().any(|family| service.families.contains(family));
    service.is_headless == spec.is_headless() && (has_family || service.ips.is_empty())
}

fn new_spec(spec: &ServiceSpec) -> Value {
    let ServiceSpec { ports, service_type, families, .. } = spec.clone();
    json!(
        Routing { service_type, ports, families, affinity: spec.affinity(), ..Routing::default() }
            .spec()
    )
}

/// A family that is no longer exported stays, since clients may still have its IP.
fn patch(service: &Service, spec: &ServiceSpec) -> Option<Value> {
    let (affinity, must_widen) =
        (spec.affinity(), service.is_single_stack && spec.families.len() > 1);
    if service.is_plain
        && service.ports == spec.ports
        && service.affinity == affinity
        && service.distribution.as_deref() == spec.distribution()
        && !must_widen
    {
        return None;
    }
    let mut patch = json!({
        "type": "ClusterIP",
        "selector": null,
        "externalName": null,
        "ports": ports_json(&spec.ports),
        "sessionAffinity": affinity.as_str(),
        "sessionAffinityConfig": affinity.config(),
    });
    if must_widen {
        patch["ipFamilyPolicy"] = "PreferDualStack".into();
    }
    Some(patch)
}

/// The patch that gives an object `spec` and our annotation.
pub(super) fn marking(spec: &Value) -> Value {
    json!({"metadata": {"annotations": {IMPORTED_SERVICE: "true"}}, "spec": spec})
}

/// A new object with `spec` and our annotation.
pub(super) fn marked(kind: &str, key: &ObjectKey, spec: &Value) -> Value {
    let mut object = marking(spec);
    object["kind"] = kind.into();
    object["metadata"]["namespace"] = json!(key.namespace);
    object["metadata"]["name"] = json!(key.name);
    object
}
