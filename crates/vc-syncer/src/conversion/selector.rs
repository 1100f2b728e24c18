//! Label selectors, as objects have them.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::json::{Json, LABELS};

/// Whether `selector` matches the labels of `object`. One that is absent or invalid matches nothing.
pub fn matches(selector: &Value, object: &Value) -> bool {
    let selector = LabelSelector::deserialize(selector)
        .ok()
        .and_then(|selector| Selector::try_from(selector).ok());
    let labels = BTreeMap::deserialize(object.at(LABELS)).unwrap_or_default();
    selector.is_some_and(|selector| selector.matches(&labels))
}

/// `selector`, narrowed to the objects without the label `key`.
pub fn without_label(selector: &Value, key: &str) -> Value {
    let absent = json!({"key": key, "operator": "DoesNotExist"});
    let mut narrowed = selector.clone();
    narrowed
        .set_items("matchExpressions", [selector.items("matchExpressions"), &[absent]].concat());
    narrowed
}
