//! The state of clusters and Cloud Map as *facts*, in which two good runs agree.
//!
//! Most objects are one fact. An EndpointSlice is one for each endpoint, so that neither its name
//! nor how endpoints are packed matters.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Value, json};

use super::script::key_of;
use crate::emulator::Attributes;

#[derive(Clone, PartialEq)]
pub(super) struct Fact {
    /// What the fact is about. A subject that is still wanted must never vanish, even briefly.
    pub subject: String,
    pub content: String,
}

/// The facts' contents by subject. A subject with two contents is a duplicate.
pub(super) type State = BTreeMap<String, Vec<String>>;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

static TIME: LazyLock<Regex> = LazyLock::new(|| pattern(r"[0-9-]{10}T[0-9:.]{8,}Z"));
static GENERATED: LazyLock<Regex> = LazyLock::new(|| pattern("kube-api-access-[a-z0-9]{5}"));

/// A uid, or an address of the test bed's Service ranges.
static ALLOCATED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|10\.9[67]\.[0-9]+\.[0-9]+")
});

pub(super) fn of_object(cluster: &str, kind: &str, mut object: Value) -> Vec<Fact> {
    let key = key_of(&object);
    // A restore through the API starts the count of generations anew.
    let generation = object["metadata"]["generation"].clone();
    object.get_mut("status").into_iter().for_each(|status| mark_current(status, &generation));
    for field in ["managedFields", "resourceVersion", "generation", "uid"] {
        object["metadata"].as_object_mut().map(|metadata| metadata.remove(field));
    }
    if kind != "EndpointSlice" {
        return vec![Fact::new(&format!("{cluster} {kind} {key}"), &object)];
    }
    let endpoints = object["endpoints"].take().as_array().cloned().unwrap_or_default();
    let metadata = &mut object["metadata"];
    metadata["name"] = metadata["labels"]["kubernetes.io/service-name"].clone();
    let service = key_of(&object);
    // An empty slice is a fact too, or it could be left behind unseen.
    let endpoints = if endpoints.is_empty() { vec![Value::Null] } else { endpoints };
    let fact = |mut endpoint: Value| {
        endpoint.pointer_mut("/targetRef/resourceVersion").map(Value::take);
        let address = endpoint["addresses"][0].as_str().unwrap_or("none");
        Fact::new(&format!("{cluster} endpoint {service} {address}"), &json!([endpoint, object]))
    };
    endpoints.into_iter().map(fact).collect()
}

/// Replaces each `observedGeneration` with whether it is the object's `generation`.
fn mark_current(status: &mut Value, generation: &Value) {
    match status {
        Value::Array(items) => items.iter_mut().for_each(|item| mark_current(item, generation)),
        Value::Object(fields) => {
            fields.values_mut().for_each(|field| mark_current(field, generation));
            if let Some(observed) = fields.get_mut("observedGeneration") {
                *observed = (observed == generation).into();
            }
        }
        _ => {}
    }
}

/// An export's record is known by what it describes, since each change gives it a new id.
pub(super) fn of_instance(service: &str, id: &str, mut attributes: Attributes) -> Fact {
    // Drop the timestamps, and the digest of the endpoints, which depends on a timestamp.
    for name in ["SERVICE_EXPORT_CREATION_TIMESTAMP", "MCS_EXPORTED_AT", "MCS_ENDPOINTS"] {
        attributes.remove(name);
    }
    // On an unready endpoint, these attributes tell whether it was ready when registered. That
    // history does not survive a loss of Cloud Map's data.
    if attributes.get("READY").is_some_and(|ready| ready == "false") {
        for name in ["CLUSTERSET_ID", "MCS_CLUSTERSET", "MCS_FORMAT"] {
            attributes.remove(name);
        }
    }
    let subject = match attributes.get("MCS_SERVICE").zip(attributes.get("CLUSTER_ID")) {
        Some((name, cluster)) => format!("cloud-map record {name} of {cluster}"),
        None => format!("cloud-map instance {service} {id}"),
    };
    Fact::new(&subject, &json!(attributes))
}

impl Fact {
    fn new(subject: &str, content: &Value) -> Self {
        let content = content.to_string();
        let content = TIME.replace_all(&content, "<time>");
        Self {
            subject: ALLOCATED.replace_all(subject, "<allocated>").into(),
            content: GENERATED.replace_all(&content, "<generated>").into(),
        }
    }

    pub(super) fn says(&self, words: &str) -> bool {
        words.split(' ').all(|word| self.subject.contains(word) || self.content.contains(word))
    }
}

/// Uids and Service IPs differ from run to run, but whether one is still in use must not.
pub(super) fn state<'a>(facts: impl Iterator<Item = &'a Fact>, in_use: &BTreeSet<&str>) -> State {
    let normalize =
        |found: &Captures| if in_use.contains(&found[0]) { "<in use>" } else { "<unused>" };
    let mut state = State::new();
    for Fact { subject, content } in facts {
        state
            .entry(subject.clone())
            .or_default()
            .push(ALLOCATED.replace_all(content, normalize).into());
    }
    state.values_mut().for_each(|contents| contents.sort());
    state
}

/// One line for each subject in which `expected` and `found` differ.
pub(super) fn differences(expected: &State, found: &State) -> Vec<String> {
    let subjects = BTreeSet::from_iter(expected.keys().chain(found.keys()));
    let describe = |subject: &String| match (expected.get(subject), found.get(subject)) {
        (Some(expected), Some(found)) if expected == found => None,
        (Some(expected), Some(found)) if expected.len() != found.len() => {
            let extra = found.iter().find(|content| !expected.contains(content));
            let extra = extra.map(|content| format!(": {content}")).unwrap_or_default();
            Some(format!("{subject} is there {} times, not {}{extra}", found.len(), expected.len()))
        }
        (Some(expected), Some(found)) => {
            let (expected, found) = (expected.concat(), found.concat());
            let same = expected.chars().zip(found.chars()).take_while(|(a, b)| a == b).count();
            let around = |text: &str| {
                String::from_iter(text.chars().skip(same.saturating_sub(80)).take(300))
            };
            Some(format!("{subject} has …{}…, not …{}…", around(&found), around(&expected)))
        }
        (Some(_), None) => Some(format!("{subject} is missing")),
        (None, _) => Some(format!("{subject} is left over")),
    };
    subjects.into_iter().filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cloudmap_mcs::slice;

    fn of_slices(slices: &[(&str, &[&str])]) -> State {
        let facts = slices.iter().flat_map(|(name, addresses)| {
            of_object("east", "EndpointSlice", slice("demo/web", name, addresses))
        });
        state(Vec::from_iter(facts).iter(), &BTreeSet::new())
    }

    #[test]
    fn packing_does_not_matter_but_duplicates_and_empty_slices_do() {
        let whole = of_slices(&[("x", &["10.1.0.1", "10.1.0.2"])]);
        let against = |slices: &[(&str, &[&str])]| differences(&whole, &of_slices(slices));
        assert_eq!(against(&[("a", &["10.1.0.2"]), ("b", &["10.1.0.1"])]), [""; 0]);
        assert_eq!(
            against(&[("a", &["10.1.0.1"]), ("b", &["10.1.0.1"]), ("c", &[])]),
            [
                "east endpoint demo/web 10.1.0.1 is there 2 times, not 1",
                "east endpoint demo/web 10.1.0.2 is missing",
                "east endpoint demo/web none is left over",
            ]
        );
    }

    #[test]
    fn an_allocated_ip_may_differ_but_must_be_in_use() {
        let import = |ip: &str, in_use: &str| {
            let object = json!({"metadata": {"name": "web"}, "spec": {"ips": [ip]}});
            state(of_object("east", "ServiceImport", object).iter(), &[in_use].into())
        };
        assert_eq!(import("10.96.0.7", "10.96.0.7"), import("10.96.3.9", "10.96.3.9"));
        assert_ne!(import("10.96.0.7", "10.96.0.7"), import("10.96.0.7", "10.96.3.9"));
    }
}
