//! The hosts of a spec. They can be read even if the rest is invalid, or too large.

use serde::Deserialize;

use super::{Accessor, Spec, Visibility};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Hosts {
    visibility: Visibility,
    rules: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rule {
    hosts: Vec<String>,
    visibility: Visibility,
}

impl Hosts {
    /// Fills in the visibilities. A spec without any host is a mistake, and gives `None`.
    pub(crate) fn completed(mut self, accessor: &dyn Accessor) -> Option<Self> {
        let inherited = Spec::default_visibility(self.visibility, accessor);
        for rule in &mut self.rules {
            rule.visibility = rule.visibility.or(inherited);
        }
        let has_host = self.rules.iter().flat_map(|rule| &rule.hosts).any(|it| !it.is_empty());
        has_host.then_some(self)
    }

    pub(crate) fn on(&self, side: Visibility) -> impl Iterator<Item = &String> {
        self.rules.iter().filter(move |rule| rule.visibility == side).flat_map(|rule| &rule.hosts)
    }
}
