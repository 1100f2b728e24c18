//! An HTTPRoute as the API server has it, for the few changes that keep the rest of it.

use mc_runtime::cache::Meta;
use mc_runtime::writer::Change;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
pub(crate) struct LiveRoute {
    metadata: Meta,
    spec: Value,
}

impl LiveRoute {
    /// The patch that adds the listener `new` as a parent, if the route has `old` alone of the two.
    pub(crate) fn attach_beside(&self, old: &str, new: &str) -> Option<Change> {
        let parents = self.spec["parentRefs"].as_array()?;
        let naming = |listener| parents.iter().find(|parent| parent["sectionName"] == listener);
        let mut added = naming(old).filter(|_| naming(new).is_none())?.clone();
        added["sectionName"] = new.into();
        Some(self.patch("parentRefs", parents.iter().chain([&added])))
    }

    /// The patch that removes all but `hosts`, unless none would be left, which means any host.
    pub(crate) fn keep_hosts(&self, hosts: &[&String]) -> Option<Change> {
        let all = self.spec["hostnames"].as_array()?.iter();
        let mut kept = all.filter(|it| hosts.iter().any(|host| *it == *host)).peekable();
        kept.peek().is_some().then(|| self.patch("hostnames", kept))
    }

    /// One reference to each backend that has traffic.
    pub(super) fn backend_refs(&self) -> Vec<&Value> {
        let rules = self.spec["rules"].as_array().into_iter().flatten();
        let all = rules.filter_map(|rule| rule["backendRefs"].as_array()).flatten();
        let mut refs = Vec::from_iter(all.filter(|it| it["weight"] != 0));
        let backend = |it: &Value| ["namespace", "name", "port"].map(|field| it[field].to_string());
        refs.sort_by_cached_key(|it| backend(it));
        refs.dedup_by_key(|it| backend(it));
        refs
    }

    fn patch<'a>(&self, field: &str, items: impl Iterator<Item = &'a Value>) -> Change {
        Change::Patch(self.metadata.target(), json!({"spec": {field: Vec::from_iter(items)}}))
    }
}
