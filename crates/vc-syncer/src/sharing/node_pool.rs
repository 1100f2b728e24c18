//! The nodes that a tenant's pods are confined to.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use mc_core::Warning;
use mc_core::names::{is_label_value, is_qualified_name};
use serde::Deserialize;
use serde_json::Value;

use crate::conversion::forbidden;
use crate::json::Json;

const SELECTOR: &str = "spec.nodeSelector";
const TOLERATIONS: &str = "spec.tolerations";

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct NodePool {
    pub node_selector: BTreeMap<String, String>,
    tolerations: Vec<Value>,
    #[serde(skip)]
    is_unknown: bool,
}

impl NodePool {
    pub(super) fn unknown() -> Self {
        Self { is_unknown: true, ..Self::default() }
    }

    /// What an API server would reject in a pod.
    pub(super) fn mistakes(&self) -> impl Iterator<Item = String> {
        let labels = self.node_selector.iter();
        let labels =
            labels.filter(|(key, value)| !is_qualified_name(key) || !is_label_value(value));
        let tolerations = self.tolerations.iter().filter(|it| !is_toleration(it));
        (labels.map(|(key, value)| format!("{key}={value} is no label")))
            .chain(tolerations.map(|it| format!("{it} is no valid toleration")))
    }

    /// Whether all of the tenant's pods tolerate the taint `key` anyway.
    pub(crate) fn tolerates(&self, key: &str) -> bool {
        self.tolerations.iter().any(|it| it.text("key") == key)
    }

    /// Gives a new `copy` the pool's selector and tolerations.
    pub(crate) fn apply(&self, copy: &mut Value) -> Result<(), Warning> {
        if self.is_unknown {
            return Err(forbidden(
                "this cluster's node pool is unknown; the super cluster's administrator must correct its sharing values",
            ));
        }
        for (key, value) in &self.node_selector {
            if copy.at(SELECTOR)[key].as_str().is_some_and(|own| own != value) {
                return Err(forbidden(format!(
                    "its nodeSelector contradicts this cluster's node pool, which has {key}={value}"
                )));
            }
            copy.put(SELECTOR, key, &**value);
        }
        let own = copy.items(TOLERATIONS).iter().filter(|it| !self.tolerations.contains(it));
        let all = Vec::from_iter(own.chain(&self.tolerations).cloned());
        copy.set_items(TOLERATIONS, all);
        Ok(())
    }
}

fn is_toleration(it: &Value) -> bool {
    let [key, operator, value, effect] =
        ["key", "operator", "value", "effect"].map(|field| it.text(field));
    let matches = match operator {
        "Exists" => value.is_empty() && (key.is_empty() || is_qualified_name(key)),
        "" | "Equal" => is_qualified_name(key) && is_label_value(value),
        _ => false,
    };
    let is_effect = match effect {
        "" | "NoSchedule" | "PreferNoSchedule" => !it.has("tolerationSeconds"),
        _ => effect == "NoExecute",
    };
    matches && is_effect && Toleration::deserialize(it).is_ok()
}
