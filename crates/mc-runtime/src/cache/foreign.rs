//! Tells the labels and annotations that we wrote from those of others, by `managedFields`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::Meta;

/// The labels and annotations that others have put on an object of ours, and that must stay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ForeignKeys {
    /// The labels, with their values.
    pub labels: BTreeMap<String, String>,
    /// The annotations, with their values.
    pub annotations: BTreeMap<String, String>,
}

/// One entry of `managedFields`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    manager: String,
    #[serde(rename = "fieldsV1")]
    fields: Fields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    #[serde(rename = "f:metadata")]
    metadata: MetadataFields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MetadataFields {
    #[serde(rename = "f:labels")]
    labels: FieldSet,
    #[serde(rename = "f:annotations")]
    annotations: FieldSet,
}

type FieldSet = BTreeMap<String, IgnoredAny>;

impl Meta {
    /// The labels and annotations that none of these field managers has written. Name the operator
    /// and the controller that it replaces. What an admission webhook adds has no manager, and is
    /// foreign; so is everything on an object without `managedFields`.
    pub fn foreign_keys(&self, managers: &[&str]) -> ForeignKeys {
        let entries =
            self.managed_fields.as_ref().and_then(|raw| serde_json::from_str(raw.get()).ok());
        let mut entries: Vec<Entry> = entries.unwrap_or_default();
        entries.retain(|entry| managers.contains(&&*entry.manager));
        let foreign = |all: &BTreeMap<String, String>,
                       written: fn(&MetadataFields) -> &FieldSet| {
            let is_foreign = |key: &str| {
                let field = format!("f:{key}");
                !entries.iter().any(|entry| written(&entry.fields.metadata).contains_key(&field))
            };
            let foreign = all.iter().filter(|(key, _)| is_foreign(key));
            foreign.map(|(key, value)| (key.clone(), value.clone())).collect()
        };
        ForeignKeys {
            labels: foreign(&self.labels, |fields| &fields.labels),
            annotations: foreign(&self.annotations, |fields| &fields.annotations),
        }
    }
}

impl ForeignKeys {
    /// Adds these labels and annotations to `desired`, except for keys that it already sets.
    pub fn add_to(&self, desired: &mut Value) {
        for (field, keys) in [("labels", &self.labels), ("annotations", &self.annotations)] {
            for (key, value) in keys {
                if desired["metadata"][field][key].is_null() {
                    let addition = serde_json::json!({"metadata": {field: {key: value}}});
                    json_patch::merge(desired, &addition);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn meta(managed_fields: &Value) -> Meta {
        let meta = json!({
            "labels": {"ours": "1", "upstreams": "2", "theirs": "3", "injected": "4"},
            "annotations": {"ours": "5", "theirs": "6"},
            "managedFields": managed_fields,
        });
        serde_json::from_str(&meta.to_string()).unwrap()
    }

    fn entry(manager: &str, label: &str, annotation: &str) -> Value {
        let metadata = json!({"f:labels": {".": {}, format!("f:{label}"): {}}, "f:annotations": {format!("f:{annotation}"): {}}});
        json!({"manager": manager, "fieldsV1": {"f:metadata": metadata, "f:spec": {}}})
    }

    #[test]
    fn a_key_is_foreign_unless_one_of_our_managers_wrote_it() {
        let entries = json!([
            entry("us", "ours", "ours"),
            entry("upstream", "upstreams", "none"),
            entry("kubectl", "theirs", "theirs"),
            {"manager": "us", "subresource": "status", "fieldsV1": {"f:status": {}}},
        ]);
        let mut desired = json!({"metadata": {"labels": {"theirs": "wanted"}}});
        meta(&entries).foreign_keys(&["us", "upstream"]).add_to(&mut desired);
        let expected = json!({"labels": {"theirs": "wanted", "injected": "4"}, "annotations": {"theirs": "6"}});
        assert_eq!(desired["metadata"], expected);
    }

    #[test]
    fn without_managed_fields_nothing_is_known_to_be_ours() {
        for managed_fields in [Value::Null, json!([]), json!([{"fieldsV1": 7}])] {
            let meta = meta(&managed_fields);
            let foreign = meta.foreign_keys(&["us"]);
            assert_eq!((foreign.labels, foreign.annotations), (meta.labels, meta.annotations));
        }
    }
}
