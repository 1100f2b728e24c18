//! An annotation in which an import remembers each cluster that exports it. A process that has just
//! started uses it to tell a withdrawn export from one that Cloud Map has lost.

use std::collections::BTreeMap;

use mc_core::ObjectKey;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::labels::RELEASE;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Sources {
    pub(super) cluster_set: String,
    pub(super) clusters: BTreeMap<String, SourceState>,
}

/// How one cluster's export was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct SourceState {
    /// The cluster lists its exports in its claim.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub listed: bool,
    /// Unless `listed`: the id of the Cloud Map service that had the record, or else the endpoints.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// The export is kept: Cloud Map has lacked it for some time, with no sign of a withdrawal.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
}

impl Sources {
    /// Parses the annotation. It is empty if unreadable or missing, as on an import that AWS's
    /// controller made.
    pub(super) fn read(text: Option<&String>) -> Self {
        let value = text.and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok());
        let value = value.filter(|value| value["version"] == VERSION);
        value.and_then(|value| Self::deserialize(value).ok()).unwrap_or_default()
    }

    pub(super) fn new(cluster_set: &str, clusters: BTreeMap<String, SourceState>) -> Self {
        let cluster_set = if clusters.is_empty() { "" } else { cluster_set };
        Self { cluster_set: cluster_set.to_owned(), clusters }
    }

    /// `None` if there is nothing to remember.
    pub(super) fn annotation(&self) -> Option<String> {
        let mut value = json!(self);
        value["version"] = VERSION.into();
        (!self.clusters.is_empty()).then(|| value.to_string())
    }

    pub(crate) fn held(&self) -> Vec<&str> {
        self.clusters.iter().filter(|(_, seen)| seen.held).map(|(id, _)| id.as_str()).collect()
    }

    /// A note that names the clusters whose lost exports are kept, and the command to release them.
    pub(crate) fn hold_note(&self, key: &ObjectKey) -> Option<String> {
        let held = Some(self.held().join(",")).filter(|held| !held.is_empty())?;
        let ObjectKey { namespace, name } = key;
        Some(format!(
            "Cloud Map has lost the export of {key} by {held}, so its last endpoints are kept until \
             it is back; if it is gone for good, run: kubectl -n {namespace} annotate serviceimport \
             {name} {RELEASE}={held}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_written_and_read_and_no_other_is_guessed_at() {
        let text = r#"{"clusterSet":"set","clusters":{"a":{"held":true,"listed":true},"b":{"service":"srv-1"}},"version":1}"#;
        let sources = Sources::read(Some(&text.to_owned()));
        assert_eq!((sources.annotation().as_deref(), sources.held()), (Some(text), vec!["a"]));
        assert_eq!(Sources::read(Some(&text.replace(":1}", ":2}"))), Sources::default());
    }
}
