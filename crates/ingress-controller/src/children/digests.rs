//! What tells whether a cached object matches a child, without the object.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use mc_runtime::cache::Meta;
use serde_json::value::RawValue;

use super::Child;
use super::content::Content;
use crate::api::{MANAGERS, Strings};
use crate::digest::digest;

#[derive(Clone, PartialEq)]
pub(crate) struct Digests {
    spec: u64,
    /// The [`key_digests`] of all its labels and annotations, and of those that others wrote.
    keys: Box<[u64]>,
    foreign_keys: Box<[u64]>,
    hosts: Box<[u64]>,
}

impl Digests {
    pub(crate) fn of(meta: &Meta, spec: Option<&RawValue>, hosts: Vec<&str>) -> Self {
        let foreign = meta.foreign_keys(&MANAGERS);
        Self {
            spec: spec_digest(meta.controller(), spec.and_then(Content::of)),
            keys: key_digests(&meta.labels, &meta.annotations).into(),
            foreign_keys: key_digests(&foreign.labels, &foreign.annotations).into(),
            hosts: hosts.into_iter().map(digest).collect(),
        }
    }

    /// Whether this matches `child`, ignoring the labels and annotations that others wrote.
    pub(crate) fn is(&self, child: &Child) -> bool {
        let desired = key_digests(&child.labels, &child.annotations);
        let has = |keys: &[u64], key| keys.binary_search(key).is_ok();
        self.has_spec_of(child)
            && desired.iter().all(|key| has(&self.keys, key))
            && self.keys.iter().all(|key| has(&desired, key) || has(&self.foreign_keys, key))
    }

    pub(crate) fn has_spec_of(&self, child: &Child) -> bool {
        self.spec == child.digest()
    }

    /// Whether each of its hosts is among `hosts`.
    pub(crate) fn has_only(&self, hosts: &[&String]) -> bool {
        self.hosts.iter().all(|ours| hosts.iter().any(|host| digest(host.as_str()) == *ours))
    }

    pub(crate) fn has_host(&self, host: &str) -> bool {
        self.hosts.contains(&digest(host))
    }
}

pub(super) fn spec_digest(owner: Option<&OwnerReference>, spec: Option<Content>) -> u64 {
    digest((owner.map(|owner| &owner.uid), spec))
}

/// A digest for each label and annotation, sorted.
fn key_digests(labels: &Strings, annotations: &Strings) -> Vec<u64> {
    let labels = labels.iter().map(|label| digest(("label", label)));
    let mut digests = Vec::from_iter(labels.chain(annotations.iter().map(digest)));
    digests.sort_unstable();
    digests
}
