//! Asynchronous operations. There is no timer: each call first finishes those that are due.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use serde_json::{Value, json};

use super::error::{ApiError, Reply};
use super::lagged::Change;
use super::state::{ACCOUNT, Namespace, State};
use super::{Attributes, Effect, validate};

#[derive(Default)]
pub(super) struct Operations {
    /// By id, which is also the order of submission.
    running: BTreeMap<String, Running>,
    /// What GetOperation says of each, running or not.
    reports: HashMap<String, Value>,
}

struct Running {
    task: Task,
    due: Instant,
    effect: Option<Effect>,
}

pub(super) enum Task {
    CreateNamespace(Namespace),
    DeleteNamespace(String),
    /// A registration, or without attributes a deregistration.
    SetInstance {
        service_id: String,
        id: String,
        attributes: Option<Attributes>,
    },
}

impl Operations {
    /// The tasks that are still running, with their operation ids.
    pub(super) fn tasks(&self) -> impl Iterator<Item = (&String, &Task)> {
        self.running.iter().map(|(id, running)| (id, &running.task))
    }

    /// Refuses a task while one that `clashes` with it is running.
    pub(super) fn refuse_duplicate(&self, clashes: impl Fn(&Task) -> bool) -> Reply<()> {
        let Some((id, _)) = self.tasks().find(|(_, task)| clashes(task)) else { return Ok(()) };
        let refusal = ApiError::new("DuplicateRequest", "another operation is in progress");
        Err(refusal.with("DuplicateOperationId", id.as_str()))
    }
}

impl State {
    pub(super) fn submit(&mut self, task: Task, owner: &str) -> Value {
        let (kind, targets) = match &task {
            Task::CreateNamespace(namespace) => {
                ("CREATE_NAMESPACE", json!({"NAMESPACE": namespace.id}))
            }
            Task::DeleteNamespace(id) => ("DELETE_NAMESPACE", json!({"NAMESPACE": id})),
            Task::SetInstance { service_id, id, attributes } => {
                let kind =
                    if attributes.is_some() { "REGISTER_INSTANCE" } else { "DEREGISTER_INSTANCE" };
                (kind, json!({"SERVICE": service_id, "INSTANCE": id}))
            }
        };
        let id = self.new_id("op");
        let report = json!({"Id": id, "OwnerAccount": owner, "Type": kind, "Targets": targets, "Status": "SUBMITTED"});
        self.operations.reports.insert(id.clone(), report);
        let due = Instant::now() + self.settings.operation_time;
        self.operations.running.insert(id.clone(), Running { task, due, effect: self.effect });
        json!({"OperationId": id})
    }

    pub(super) fn get_operation(&mut self, input: &Value) -> Reply {
        let id = validate::text(input, "OperationId")?;
        let owner = input["OwnerAccount"].as_str().unwrap_or(ACCOUNT);
        let report =
            self.operations.reports.get_mut(id).filter(|report| report["OwnerAccount"] == owner);
        let report = report.ok_or_else(|| ApiError::new("OperationNotFound", id))?;
        let reply = json!({"Operation": report});
        if report["Status"] == "SUBMITTED" {
            report["Status"] = "PENDING".into();
        }
        Ok(reply)
    }

    pub(super) fn finish_due_operations(&mut self) {
        let stalling = self.faults.iter().any(|fault| fault.effect == Effect::StallOperation);
        let now = Instant::now();
        let is_due = |_: &String, running: &mut Running| {
            running.due <= now && !(stalling && running.effect == Some(Effect::StallOperation))
        };
        for (id, running) in Vec::from_iter(self.operations.running.extract_if(.., is_due)) {
            let report = self.operations.reports.entry(id).or_default();
            if running.effect == Some(Effect::FailOperation) {
                report["Status"] = "FAIL".into();
                report["ErrorCode"] = "INTERNAL_FAILURE".into();
                report["ErrorMessage"] = "an injected fault".into();
            } else {
                report["Status"] = "SUCCESS".into();
                self.perform(running.task, running.due);
            }
        }
    }

    fn perform(&mut self, task: Task, done: Instant) {
        let (listed, discovered) =
            (done + self.settings.list_lag, done + self.settings.discovery_lag);
        match task {
            Task::CreateNamespace(namespace) => {
                self.namespaces
                    .insert(namespace.id.clone(), Namespace { listed_from: listed, ..namespace });
            }
            Task::DeleteNamespace(id) => drop(self.namespaces.remove(&id)),
            Task::SetInstance { service_id, id, attributes } => {
                let Some(service) = self.services.get_mut(&service_id) else { return };
                let rewritten = match attributes.clone() {
                    Some(attributes) => service.instances.insert(id.clone(), attributes).is_some(),
                    None => service.instances.remove(&id).is_none(),
                };
                let moves_revision = !rewritten || self.settings.rewrite_moves_revision;
                let change = Change { shows_at: listed, id, attributes, moves_revision };
                service.discovered.push(Change { shows_at: discovered, ..change.clone() });
                service.listed.push(change);
            }
        }
    }
}
