//! A gateway may get a route before it knows the endpoints of a new backend, and answer 503 in
//! between. So a second HTTPRoute, which matches only probes, first shows that it knows them.

use std::collections::BTreeMap;

use super::routes::{MOST, answers_probes};
use super::{CachedChild, LiveRoute, Request, Route, Translation, Verdict};
use crate::api::{Path, Split};
use crate::children::Child;
use crate::translate::{backend, port};

pub(super) const WARM_UP_LABEL: &str = "v1.ingress-controller/warm-up";

const PATH: &str = "/.well-known/knative/revision";

impl<'a> Translation<'a> {
    /// The route to probe before `live` becomes `desired`, if that has a new backend.
    pub(crate) fn warm_up(&self, desired: &Route<'a>, live: &CachedChild) -> Option<Route<'a>> {
        // A route that is broken must not wait for anything.
        if matches!(live.verdict, Verdict::Refused { .. }) {
            return None;
        }
        let mut new = BTreeMap::new();
        for path in desired.paths.iter().filter(|path| answers_probes(&path.path)) {
            for split in path.splits.iter().filter(|split| split.percent > 0) {
                let target = (backend(split), port(split, self.references).ok()?);
                if !live.backends.contains(&target) {
                    new.entry(target).or_insert((path, split));
                }
            }
        }
        let hash = format!("next-{}", desired.requests.first()?.hash);
        if new.is_empty() || live.backends.is_empty() {
            return None;
        }
        let paths =
            Vec::from_iter(new.into_iter().take(MOST - 1).map(|((key, port), (path, split))| {
                Path {
                    path: format!("{PATH}/{key}/{port}"),
                    headers: BTreeMap::new(),
                    splits: vec![Split { percent: 100, ..split.clone() }],
                    ..path.clone()
                }
            }));
        let requests = desired.requests.last().into_iter().flat_map(|request| {
            let ask = |path: &Path| Request {
                path: path.path.clone(),
                headers: BTreeMap::new(),
                hash: hash.clone(),
                ..request.clone()
            };
            Vec::from_iter(paths.iter().map(ask))
        });
        let requests = requests.collect();
        let key = desired.child.key.sibling(format!("{}-next", desired.child.key.name));
        let mut child = Child { key, ..desired.child.clone() };
        child.labels.insert(WARM_UP_LABEL.to_owned(), String::new());
        child.body["spec"]["rules"] =
            paths.iter().map(|path| self.rule(desired.side, path, Some(&hash), None)).collect();
        Some(Route {
            child,
            side: desired.side,
            hosts: desired.hosts.clone(),
            paths: &[],
            requests,
            size: 0,
        })
    }
}

impl Route<'_> {
    /// Adds a rule with the backends of `live` to a warm-up route, since the gateway must not forget
    /// those before it has the new rules. They keep their filters: Traefik gives a Service the same
    /// headers on all of its routes.
    pub(crate) fn keep_backends_of(&mut self, live: &LiveRoute) {
        let Some(rules) = self.child.body["spec"]["rules"].as_array_mut() else { return };
        let Some(mut previous) = rules.first().cloned() else { return };
        previous["matches"][0]["path"]["value"] = format!("{PATH}/previous").into();
        previous["backendRefs"] = live.backend_refs().into_iter().take(MOST).cloned().collect();
        rules.push(previous);
    }
}
