//! A route that shows where a cluster-local one would be served, and gives nothing away.

use serde_json::json;

use super::warm_up::WARM_UP_LABEL;
use super::{Request, Route};
use crate::children::Child;
use crate::names;

/// The value of its warm-up label, and the end of its name.
pub(super) const TRIAL: &str = "trial";

impl Route<'_> {
    /// It has only the rules for probes, under a host that nobody outside the cluster can guess.
    /// Returns it with its probe.
    pub(crate) fn trial(&self, request: &Request, ingress_uid: &str) -> (Self, Request) {
        let host = format!("{}.{}", names::short_hash(ingress_uid), request.host.replace("*.", ""));
        let key = self.child.key.sibling(format!("{}-{TRIAL}", self.child.key.name));
        let mut child = Child { key, ..self.child.clone() };
        child.labels.insert(WARM_UP_LABEL.to_owned(), TRIAL.to_owned());
        child.body["spec"]["hostnames"] = json!([host]);
        if let Some(rules) = child.body["spec"]["rules"].as_array_mut() {
            rules.truncate(self.paths.len());
        }
        let request = Request { host, ..request.clone() };
        let requests = vec![request.clone()];
        (Self { child, side: self.side, hosts: Vec::new(), paths: &[], requests, size: 0 }, request)
    }
}
