//! An imported Service, `antrea-mc-<name>`, and the ServiceImport `<name>`.
//!
//! The slices and the ServiceImport need the uid and the IP of the Service, so they are planned
//! after that has been written.

use std::sync::Arc;

use antrea_mc_api::exchange::{ExchangeResource, IMPORT_PREFIX, Payload, ResourceKind};
use antrea_mc_api::subsets::ports_json;
use mc_core::model::Port;
use mc_core::{ObjectKey, names};
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::{Kind, Step, malformed};
use crate::watched::{Endpoints, IMPORTED_SERVICE, Service, ServiceImport, Slice};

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
    /// It is imported with `ports`, after `steps` and then `change` to the Service itself.
    Import { steps: Vec<Step>, change: Option<Change>, ports: &'a [Port] },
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
        let service_import = current.service_import.as_deref().filter(|it| is_ours(it, service));
        let endpoints = current.endpoints.as_deref().filter(|endpoints| endpoints.is_ours);
        // The Service goes last, since it is the proof that the others are ours.
        let mut steps = Vec::from_iter(service_import.map(|it| Kind::ServiceImport.delete(it)));
        steps.extend(slice_removals);
        steps.extend(endpoints.map(|it| Kind::Endpoints.delete(it)));
        steps.extend(service.filter(|it| it.is_ours).map(|it| Kind::Service.delete(it)));
        return Plan::Done(steps);
    };
    let Ok(Payload::Ports(ports)) = &import.payload else {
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

    let change = match service {
        None => Some(Change::Create(marked("Service", &key, &json!({"ports": ports_json(ports)})))),
        Some(service) if service.is_plain && service.ports == *ports => None,
        Some(service) => {
            let mut spec = json!({"type": "ClusterIP", "selector": null, "externalName": null});
            spec["ports"] = ports_json(ports);
            Some(Change::Patch(service.target.clone(), marking(&spec)))
        }
    };
    let is_new = service.is_none() || current.slices.is_empty();
    Plan::Import { steps: Vec::from_iter(is_new.then_some(Step::AwaitHeartbeat)), change, ports }
}

pub(in crate::import) fn plan_service_import(
    exported: &ObjectKey,
    service: &Cached<Service>,
    ports: &[Port],
    current: Option<&Cached<ServiceImport>>,
) -> Option<Step> {
    let spec = json!({"type": "ClusterSetIP", "ips": [service.ip], "ports": ports_json(ports)});
    let Some(current) = current else {
        let change = Change::Create(marked("ServiceImport", exported, &spec));
        return Some(Step::Write(Kind::ServiceImport, change));
    };
    if !is_ours(current, Some(service)) {
        let why = format!(
            "another controller has the ServiceImport {exported}, so there is only the Service {}",
            service.target.key
        );
        return Some(Step::Skip(ResourceKind::Service, why));
    }
    let is_current = current.is_marked
        && !current.is_headless
        && current.ips == [&*service.ip]
        && current.ports == ports;
    let change = Change::Patch(current.target.clone(), marking(&spec));
    (!is_current).then_some(Step::Write(Kind::ServiceImport, change))
}

/// Antrea's controller does not annotate its ServiceImports, so they are known by the Service's IP.
fn is_ours(import: &ServiceImport, service: Option<&Cached<Service>>) -> bool {
    import.is_marked
        || service.is_some_and(|service| service.is_ours && import.ips == [&*service.ip])
}

/// The patch that gives an object `spec` and our annotation.
fn marking(spec: &Value) -> Value {
    json!({"metadata": {"annotations": {IMPORTED_SERVICE: "true"}}, "spec": spec})
}

/// A new object with `spec` and our annotation.
fn marked(kind: &str, key: &ObjectKey, spec: &Value) -> Value {
    let mut object = marking(spec);
    object["kind"] = kind.into();
    object["metadata"]["namespace"] = json!(key.namespace);
    object["metadata"]["name"] = json!(key.name);
    object
}
