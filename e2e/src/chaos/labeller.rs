//! Another controller, which puts a label and an annotation on all that the operators make.

use axum::http::Method;
use serde_json::{Value, json};

use super::script::{Act, key_of};
use crate::Kind;

const KEY: &str = "labeller.test/seen";
const FIELDS: [&str; 2] = ["labels", "annotations"];

/// The patch for `object`, if one of `operators` has made it and it has no label yet.
pub(super) fn label(cluster: usize, object: &Value, operators: &[String]) -> Option<Act> {
    let entries = object["metadata"]["managedFields"].as_array()?;
    let is_ours = |entry: &Value| operators.iter().any(|operator| entry["manager"] == **operator);
    // The steps create every user's object by server-side apply.
    let is_users = entries.iter().any(|entry| entry["operation"] == "Apply");
    if is_users || !entries.iter().any(is_ours) || has_marks(object) {
        return None;
    }
    let kind = Kind(object["apiVersion"].as_str()?, object["kind"].as_str()?);
    let (metadata, marks) = (&object["metadata"], json!({KEY: "true"}));
    let path = format!(
        "{}/{}",
        kind.requests(metadata["namespace"].as_str()).url_path,
        metadata["name"].as_str()?
    );
    let patch =
        json!({"metadata": {"uid": metadata["uid"], "labels": marks, "annotations": marks}});
    Some(Act::Call(cluster, Method::PATCH, format!("{path}?fieldManager=labeller"), patch))
}

/// Describes the violation if a write has removed the labeller's label or annotation.
pub(super) fn violation(old: &Value, new: &Value) -> Option<String> {
    let entries = old["metadata"]["managedFields"].as_array()?;
    // On an operator's copy of a labelled object, the label and annotation are the operator's own.
    let is_labelled = entries.iter().any(|entry| entry["manager"] == "labeller") && has_marks(old);
    let kind = new["kind"].as_str().unwrap_or_default();
    (is_labelled && !has_marks(new)).then(|| {
        format!("a stranger's label or annotation was removed from {kind} {}", key_of(new))
    })
}

/// Removes the labeller's label and annotation, so that `object` compares equal across runs.
pub(super) fn normalize(object: &mut Value) {
    let Some(metadata) = object["metadata"].as_object_mut() else { return };
    for field in FIELDS {
        let keys = metadata.get_mut(field).and_then(Value::as_object_mut);
        if keys.is_some_and(|keys| keys.remove(KEY).is_some() && keys.is_empty()) {
            metadata.remove(field);
        }
    }
}

fn has_marks(object: &Value) -> bool {
    FIELDS.iter().all(|field| object["metadata"][field][KEY].is_string())
}
