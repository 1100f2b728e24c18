//! An HTTPRoute as the API server has it, for the few changes that keep the rest of it.

use mc_runtime::cache::Meta;
use mc_runtime::writer::Change;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Request;
use super::routes::{answers_probes, probe_path};
use crate::api::{HASH_HEADER, Strings};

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

    /// The change that leaves it only the hosts that it `keeps`. A route with none would take any.
    pub(crate) fn withdrawal(&self, keeps: impl Fn(&str) -> bool) -> Option<Change> {
        let all = self.spec["hostnames"].as_array()?;
        let kept = Vec::from_iter(all.iter().filter(|host| host.as_str().is_some_and(&keeps)));
        match kept.len() {
            same if same == all.len() => None,
            0 => Some(Change::Delete(self.metadata.target())),
            _ => Some(self.patch("hostnames", kept.into_iter())),
        }
    }

    /// A probe that the route answers, as it is.
    pub(crate) fn request(&self) -> Option<Request> {
        let host = self.spec["hostnames"].as_array()?.last()?.as_str()?;
        let requests = self.spec["rules"].as_array()?.iter().filter_map(|rule| {
            let matching = &rule["matches"][0];
            let prefix = matching["path"]["value"].as_str().filter(|it| answers_probes(it))?;
            let hash =
                headers(&rule["filters"][0]["requestHeaderModifier"]["set"]).remove(HASH_HEADER)?;
            let mut headers = headers(&matching["headers"]);
            headers.remove(HASH_HEADER)?;
            let (host, path) = (host.to_owned(), probe_path(prefix));
            Some(Request { host, needs_https: false, path, headers, hash })
        });
        requests.min_by_key(|it| (it.headers.len(), it.path.len()))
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

fn headers(list: &Value) -> Strings {
    let pair =
        |it: &Value| Some((it["name"].as_str()?.to_owned(), it["value"].as_str()?.to_owned()));
    list.as_array().into_iter().flatten().filter_map(pair).collect()
}
