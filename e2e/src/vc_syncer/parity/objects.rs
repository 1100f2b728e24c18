//! Turns a step's shorthand into API paths and whole objects, and replies into text.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::NAMESPACE;
use crate::Kind;

/// What [`show`] gives for a field that is not set.
pub(super) const NONE: &str = "<none>";

pub(super) type Variables = BTreeMap<String, Value>;

/// A step's target, such as `Pod/web/log?tailLines=1`.
pub(super) struct Target<'a> {
    kind: Kind<'a>,
    /// All that follows the kind.
    rest: &'a str,
}

impl<'a> Target<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self> {
        let (kind, rest) = text.split_at(text.find(['/', '?']).unwrap_or(text.len()));
        let version = match kind {
            "ConfigMap"
            | "Endpoints"
            | "Event"
            | "Namespace"
            | "PersistentVolumeClaim"
            | "Pod"
            | "Secret"
            | "Service"
            | "ServiceAccount" => "v1",
            "DaemonSet" | "Deployment" | "StatefulSet" => "apps/v1",
            "CronJob" | "Job" => "batch/v1",
            "EndpointSlice" => "discovery.k8s.io/v1",
            "MutatingWebhookConfiguration" => "admissionregistration.k8s.io/v1",
            "PodDisruptionBudget" => "policy/v1",
            _ => bail!("the suite does not know the kind {kind}"),
        };
        Ok(Self { kind: Kind(version, kind), rest })
    }

    pub(super) fn name(&self) -> &str {
        self.rest.split(['/', '?']).nth(1).unwrap_or_default()
    }

    /// Where to post it.
    pub(super) fn creation_path(&self) -> String {
        self.collection() + self.rest.find('?').map_or("", |query| &self.rest[query..])
    }

    fn collection(&self) -> String {
        let is_namespaced = !matches!(self.kind.1, "Namespace" | "MutatingWebhookConfiguration");
        self.kind.requests(is_namespaced.then_some(NAMESPACE)).url_path
    }

    pub(super) fn path(&self) -> String {
        self.collection() + self.rest
    }
}

/// The object of `target` with `fields`, and with these defaults:
///
/// - A container is named `main` and runs `image`. Its `script` becomes a command for `sh`.
/// - A pod's grace period is a second. A bare pod, or a Job's, is never restarted.
/// - A bare pod has the label `app` with its name. So have a workload's pods, and its selector.
pub(super) fn manifest(target: &Target, fields: &Value, image: &str) -> Value {
    let mut object = target.kind.object(target.name(), fields.clone());
    let (pod, restart_policy) = match target.kind.1 {
        "Pod" => (&mut object, "Never"),
        "Job" => (&mut object["spec"]["template"], "Never"),
        "CronJob" => (&mut object["spec"]["jobTemplate"]["spec"]["template"], "Never"),
        "DaemonSet" | "Deployment" | "StatefulSet" => {
            object["spec"]["selector"] = json!({"matchLabels": {"app": target.name()}});
            (&mut object["spec"]["template"], "Always")
        }
        _ => return object,
    };
    set_default(&mut pod["metadata"]["labels"]["app"], target.name());
    set_default(&mut pod["spec"]["restartPolicy"], restart_policy);
    set_default(&mut pod["spec"]["terminationGracePeriodSeconds"], 1);
    for list in ["initContainers", "containers"] {
        let containers = pod["spec"].get_mut(list).and_then(Value::as_array_mut);
        for container in containers.into_iter().flatten() {
            set_default(&mut container["name"], "main");
            set_default(&mut container["image"], image);
            if let Some(script) = container.as_object_mut().and_then(|all| all.remove("script")) {
                container["command"] = json!(["sh", "-c", script]);
            }
        }
    }
    object
}

fn set_default(field: &mut Value, default: impl Into<Value>) {
    if field.is_null() {
        *field = default.into();
    }
}

/// `value` with each `<NAME>` replaced. A string that is only a variable takes its type too.
pub(super) fn fill(value: &Value, variables: &Variables) -> Value {
    match value {
        Value::Array(items) => items.iter().map(|item| fill(item, variables)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| (key.clone(), fill(field, variables))).collect()
        }
        Value::String(text) => {
            let mut text = text.clone();
            for (name, variable) in variables {
                let placeholder = format!("<{name}>");
                if text == placeholder {
                    return variable.clone();
                }
                text = text.replace(&placeholder, &plain(variable));
            }
            text.into()
        }
        other => other.clone(),
    }
}

/// The values of `paths` in `reply`, on one line. A list gives a line for each item, in sorted
/// order. A path is such as `status.conditions.type=Ready.status` or `spec.ports.0.port`.
pub(super) fn show(reply: &Value, paths: &str) -> String {
    let line = |object: &Value| {
        let field = |path: &str| path.split('.').try_fold(object, child);
        let text = |path| field(path).map_or(NONE.to_owned(), plain);
        Vec::from_iter(paths.split_whitespace().map(text)).join(" ")
    };
    let Some(items) = reply["items"].as_array() else { return line(reply) };
    let mut lines = Vec::from_iter(items.iter().map(line));
    lines.sort();
    lines.join("\n")
}

fn child<'a>(parent: &'a Value, segment: &str) -> Option<&'a Value> {
    match (parent, segment.split_once('=')) {
        (Value::Array(items), Some((key, value))) => items.iter().find(|item| item[key] == value),
        (Value::Array(items), None) => items.get(segment.parse::<usize>().ok()?),
        _ => parent.get(segment),
    }
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
