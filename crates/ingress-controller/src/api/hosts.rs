//! The hosts of a spec. They can be read even if the rest is invalid, or too large.

use mc_core::names::is_dns_subdomain;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Accessor, Spec, Visibility};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Hosts {
    visibility: Side,
    rules: Vec<Rule>,
    /// Whether a host is no DNS name. It may then be a misspelling of any other.
    #[serde(skip)]
    has_mistake: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rule {
    hosts: Vec<String>,
    visibility: Side,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
enum Side {
    Known(Visibility),
    /// It may mean either side.
    Unknown(IgnoredAny),
}

impl Default for Side {
    fn default() -> Self {
        Self::Known(Visibility::Unset)
    }
}

impl Hosts {
    /// Fills in the visibilities. A spec without any host is a mistake, and gives `None`.
    pub(crate) fn completed(mut self, accessor: &dyn Accessor) -> Option<Self> {
        let inherited = match self.visibility {
            Side::Known(visibility) => Side::Known(Spec::default_visibility(visibility, accessor)),
            unknown @ Side::Unknown(_) => unknown,
        };
        for rule in &mut self.rules {
            if matches!(rule.visibility, Side::Known(Visibility::Unset)) {
                rule.visibility = inherited;
            }
        }
        let mut all = self.rules.iter().flat_map(|rule| &rule.hosts).peekable();
        all.peek()?;
        let has_mistake =
            all.any(|host| !is_dns_subdomain(host.strip_prefix("*.").unwrap_or(host)));
        Some(Self { has_mistake, ..self })
    }

    pub(crate) fn on(&self, side: Visibility) -> impl Iterator<Item = &String> {
        let is_on = move |rule: &&Rule| !matches!(rule.visibility, Side::Known(it) if it != side);
        self.rules.iter().filter(is_on).flat_map(|rule| &rule.hosts)
    }

    /// Whether a `host` that no rule names may still be wanted on `side`.
    pub(crate) fn may_mean(&self, side: Visibility, host: &str) -> bool {
        let mut wildcards = self.on(side).filter_map(|it| it.strip_prefix('*'));
        self.has_mistake || wildcards.any(|end| host.ends_with(end))
    }

    /// Whether a route on `side` should keep `host`.
    pub(crate) fn keeps(&self, side: Visibility, host: &str) -> bool {
        let mut all = self.rules.iter().flat_map(|rule| &rule.hosts);
        self.on(side).any(|it| it == host)
            || (all.all(|it| it != host) && self.may_mean(side, host))
    }
}

#[cfg(test)]
mod tests {
    use mc_core::ObjectKey;
    use serde_json::json;

    use super::*;
    use crate::api::accessor_of;

    #[test]
    fn a_host_stays_public_unless_the_rules_are_clear_that_it_is_not() {
        let rule =
            |visibility: &str, host: &str| json!({"visibility": visibility, "hosts": [host]});
        for (rules, stays) in [
            (vec![rule("", "a.test")], true),
            (vec![rule("", "b.test")], false),
            (vec![rule("ClusterLocal", "a.test")], false),
            (vec![rule("", "A.test.")], true),
            (vec![rule("", "a.test, b.test")], true),
            (vec![rule("", "*.test")], true),
            (vec![rule("ClusterLocal", "*.test")], false),
            (vec![rule("Bogus", "a.test")], true),
            (vec![rule("Bogus", "B.test"), rule("ClusterLocal", "a.test")], false),
            (vec![], true),
        ] {
            let hosts: Hosts = serde_json::from_value(json!({"rules": rules})).unwrap();
            let hosts = hosts.completed(accessor_of(&ObjectKey::new("app", "web")));
            let keeps = hosts.is_none_or(|hosts| hosts.keeps(Visibility::Public, "a.test"));
            assert_eq!(keeps, stays, "{rules:?}");
        }
    }
}
