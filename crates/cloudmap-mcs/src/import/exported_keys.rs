//! Exported labels and annotations on a ServiceImport. An annotation lists their keys, so that
//! we can remove them again without touching those that others have added.

use std::collections::{BTreeMap, BTreeSet};

use mc_core::model::Settings;
use mc_runtime::cache::Meta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::labels::EXPORTED_KEYS;

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Keys {
    version: u32,
    labels: BTreeSet<String>,
    annotations: BTreeSet<String>,
}

/// `None` where somebody has removed the key.
type Entries = BTreeMap<String, Option<String>>;

/// The labels and annotations that we have put on an import, or want on it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Exported {
    labels: Entries,
    annotations: Entries,
}

impl Exported {
    /// Reads the entries from `meta`. An unreadable key list counts as empty, so that it cannot
    /// block endpoint updates.
    pub(super) fn on(meta: &Meta) -> Self {
        let keys =
            meta.annotations.get(EXPORTED_KEYS).and_then(|text| serde_json::from_str(text).ok());
        let keys: Keys = keys.filter(|keys: &Keys| keys.version == VERSION).unwrap_or_default();
        let entries = |keys: BTreeSet<String>, all: &BTreeMap<String, String>| {
            keys.into_iter().map(|key| (key.clone(), all.get(&key).cloned())).collect()
        };
        Self {
            labels: entries(keys.labels, &meta.labels),
            annotations: entries(keys.annotations, &meta.annotations),
        }
    }

    pub(super) fn desired(settings: Option<&Settings>) -> Self {
        let entries = |all: &BTreeMap<String, String>| {
            all.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect()
        };
        let of = |s: &Settings| Self {
            labels: entries(&s.labels),
            annotations: entries(&s.annotations),
        };
        settings.map(of).unwrap_or_default()
    }

    /// The labels and the annotations.
    pub(super) fn maps(&self) -> (BTreeMap<String, String>, BTreeMap<String, String>) {
        let present = |all: &Entries| {
            all.iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?))).collect()
        };
        (present(&self.labels), present(&self.annotations))
    }

    /// The merge patch to `metadata` that turns `old` into this; empty if they are the same.
    pub(super) fn patch_from(&self, old: &Self) -> Value {
        if self == old {
            return json!({});
        }
        let patch = |old: &Entries, new: &Entries| -> Entries {
            old.keys().map(|key| (key.clone(), None)).chain(new.clone()).collect()
        };
        let keys = Keys {
            version: VERSION,
            labels: self.labels.keys().cloned().collect(),
            annotations: self.annotations.keys().cloned().collect(),
        };
        let mut annotations = patch(&old.annotations, &self.annotations);
        let listed = (*self != Self::default()).then(|| json!(keys).to_string());
        annotations.insert(EXPORTED_KEYS.to_owned(), listed);
        json!({"labels": patch(&old.labels, &self.labels), "annotations": annotations})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meta(keys: &str) -> Meta {
        let labels = json!({"team": "a", "theirs": "b"});
        serde_json::from_value(json!({"labels": labels, "annotations": {EXPORTED_KEYS: keys}}))
            .unwrap()
    }

    #[test]
    fn version_1_lists_what_is_ours_to_remove() {
        let keys = r#"{"annotations":[],"labels":["team"],"version":1}"#;
        let on = Exported::on(&meta(keys));
        let settings =
            Settings { labels: [("team".into(), "a".into())].into(), ..Settings::default() };
        let (desired, none) = (Exported::desired(Some(&settings)), Exported::default());
        assert_eq!(desired.patch_from(&on), json!({}));
        assert_eq!(
            desired.patch_from(&none),
            json!({"labels": {"team": "a"}, "annotations": {EXPORTED_KEYS: keys}})
        );
        assert_eq!(
            none.patch_from(&on),
            json!({"labels": {"team": null}, "annotations": {EXPORTED_KEYS: null}})
        );
    }

    #[test]
    fn another_version_is_not_guessed_at() {
        for keys in [r#"{"labels":["team"],"version":2}"#, "team"] {
            assert_eq!(Exported::on(&meta(keys)), Exported::default());
        }
    }
}
