//! The changes to a Service's two exports on the leader.

use antrea_mc_api::exchange::{ResourceKind, Subject};
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use crate::leader::{Export, Route};
use crate::local_exports::DesiredExport;

pub(super) struct Plan {
    pub changes: Vec<Change>,
    /// What the ServiceExport's condition is to say once the changes are made.
    pub outcome: Result<(), Warning>,
}

/// What the two exports of the Service `key` are about.
pub(super) fn subjects(key: &ObjectKey) -> [Subject; 2] {
    [ResourceKind::Service, ResourceKind::Endpoints].map(|resource_kind| Subject {
        resource_kind,
        namespace: key.namespace.clone(),
        name: key.name.clone(),
    })
}

pub(super) fn export_name(route: &Route, subject: &Subject) -> String {
    format!("{}-{}", route.cluster, subject.import_name())
}

/// `current` has the existing export, if any, under the name of each of the [`subjects`].
pub(super) fn plan(
    route: &Route,
    key: &ObjectKey,
    DesiredExport { service_ports: ports, spec, subsets, .. }: &DesiredExport,
    current: [Option<&Cached<Export>>; 2],
) -> Plan {
    let mut plan = Plan { changes: Vec::new(), outcome: Ok(()) };
    let subsets = subsets.of_cluster(route.cluster.parse().ok().as_ref());
    for (subject, current) in subjects(key).into_iter().zip(current) {
        let is_service = subject.resource_kind == ResourceKind::Service;
        let content = || match is_service {
            false => ("endpoints", Value::from_iter([("subsets", subsets.to_json())])),
            true => {
                let ports = serde_json::from_str(ports).unwrap_or_default();
                ("service", json!({"serviceSpec": spec.to_export(ports, current.is_some())}))
            }
        };
        let Some(current) = current else {
            let (field, content) = content();
            let export = route.new_export(&export_name(route, &subject), &subject, field, content);
            plan.changes.push(Change::Create(export));
            continue;
        };
        if current.subject.as_ref() != Some(&subject) {
            let other = current.subject.as_ref().map(|it| format!("{}/{}", it.namespace, it.name));
            let other = other.unwrap_or_default();
            let why = format!("its export would have the same name as that of {other}; rename one");
            return Plan { outcome: Err(Warning::new("NameCollision", why)), ..plan };
        }
        // A terminating export is recreated once it is gone.
        if current.is_deleting {
            continue;
        }
        if let Some(why) = current.failure().filter(|_| plan.outcome.is_ok()) {
            let why = format!("the leader refuses it: {why}");
            plan.outcome = Err(Warning::new("ExportRejected", why));
        }
        let is_current = match is_service {
            true => current.service_ports == *ports && current.service() == Some(spec),
            false => current.subsets() == Some(&subsets),
        };
        if !is_current {
            let patch = Value::from_iter([("spec", Value::from_iter([content()]))]);
            plan.changes.push(Change::Patch(current.target.clone(), patch));
        }
    }
    plan
}
