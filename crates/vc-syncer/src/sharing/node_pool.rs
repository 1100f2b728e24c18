//! The nodes that a tenant's pods are confined to.

use std::collections::BTreeMap;

use mc_core::Warning;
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
