//! Follows all of the account's services with one list, so that the calls at rest do not grow with
//! the namespaces. That list does not say which namespace a service is in, so it only tells which
//! namespaces to list again.

use std::collections::{BTreeMap, BTreeSet};

use mc_core::ObjectKey;
use tokio::time::Instant;

use super::unannounced::LAG;
use crate::cloudmap::AccountService;

/// The services that no namespace of this cluster lists, by id, and since when.
#[derive(Default)]
pub(super) struct Unplaced(BTreeMap<String, Instant>);

/// How the account's list compares with those of the namespaces.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Comparison {
    /// How many instances each known service has.
    pub counts: Vec<(ObjectKey, i32)>,
    /// The namespaces that have lost a service.
    pub outdated: BTreeSet<String>,
    /// The names of the services to look for. One that is not found in time is somebody else's.
    pub new: BTreeSet<String>,
}

impl Unplaced {
    /// `known` has the services of the namespaces' lists, by id or ARN.
    pub(super) fn compare(
        &mut self,
        mut known: BTreeMap<String, ObjectKey>,
        account: Vec<AccountService>,
        now: Instant,
    ) -> Comparison {
        let (before, mut comparison) = (std::mem::take(&mut self.0), Comparison::default());
        for service in account {
            if let Some(key) = known.remove(&service.id).or_else(|| known.remove(&service.arn)) {
                comparison.counts.extend(service.instance_count.map(|count| (key, count)));
                continue;
            }
            let since = before.get(&service.id).copied().unwrap_or(now);
            self.0.insert(service.id, since);
            comparison.new.extend((now - since < LAG).then_some(service.name));
        }
        comparison.outdated = known.into_values().map(|key| key.namespace).collect();
        comparison
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_service_is_looked_for_only_a_while_and_a_lost_one_outdates_its_namespace() {
        let service = |name: &str| AccountService {
            id: format!("srv-{name}"),
            arn: format!("arn-{name}"),
            name: name.to_owned(),
            instance_count: Some(2),
        };
        let [web, shared, lost] = [("a", "web"), ("a", "shared"), ("b", "lost")]
            .map(|(namespace, name)| ObjectKey::new(namespace, name));
        let known = [("srv-web", &web), ("arn-shared", &shared), ("srv-lost", &lost)];
        let known = BTreeMap::from(known.map(|(id, key)| (id.to_owned(), key.clone())));
        let (mut unplaced, began) = (Unplaced::default(), Instant::now());
        for (now, new) in
            [(began, Some("new")), (began + LAG / 2, Some("new")), (began + LAG, None)]
        {
            let account = ["web", "shared", "new"].map(service).into();
            let expected = Comparison {
                counts: vec![(web.clone(), 2), (shared.clone(), 2)],
                outdated: ["b".to_owned()].into(),
                new: new.into_iter().map(str::to_owned).collect(),
            };
            assert_eq!(unplaced.compare(known.clone(), account, now), expected);
        }
    }
}
