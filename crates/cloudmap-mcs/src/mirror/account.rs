//! Follows all of the account's services with one list, so that the calls at rest do not grow with
//! the namespaces. That list does not say which namespace a service is in, so it only tells which
//! namespaces to list again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mc_core::ObjectKey;
use tokio::time::Instant;

use crate::cloudmap::AccountService;

#[derive(Default)]
pub(super) struct Account {
    /// When each service that has instances was first listed with one, by id. Those of the first list
    /// have no time: it is made before the namespaces' own lists, which therefore have them.
    in_use: Option<BTreeMap<String, Option<Instant>>>,
    /// Whether discovery failed in the last search for new services.
    pub search_failed: bool,
}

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

impl Account {
    pub(super) fn is_listed(&self) -> bool {
        self.in_use.is_some()
    }

    /// `known` has the services of the namespaces' lists, by id or ARN. Any other is new until it has
    /// had instances for `patience`.
    pub(super) fn compare(
        &mut self,
        mut known: BTreeMap<String, ObjectKey>,
        listed: Vec<AccountService>,
        patience: Duration,
        now: Instant,
    ) -> Comparison {
        let (mut in_use, mut comparison) = (BTreeMap::new(), Comparison::default());
        for AccountService { id, arn, name, instance_count } in listed {
            let key = known.remove(&id).or_else(|| known.remove(&arn));
            if instance_count != Some(0) {
                let since =
                    self.in_use.as_ref().and_then(|old| *old.get(&id).unwrap_or(&Some(now)));
                if key.is_none() && since.is_some_and(|since| now - since < patience) {
                    comparison.new.insert(name);
                }
                in_use.insert(id, since);
            }
            comparison.counts.extend(key.zip(instance_count));
        }
        self.in_use = Some(in_use);
        comparison.outdated = known.into_values().map(|key| key.namespace).collect();
        comparison
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_looked_for_a_while_after_its_first_instance_and_a_lost_one_outdates_its_namespace()
     {
        let service = |(name, count): (&str, i32)| AccountService {
            id: format!("srv-{name}"),
            arn: format!("arn-{name}"),
            name: name.to_owned(),
            instance_count: Some(count),
        };
        let [web, shared, lost] = [("a", "web"), ("a", "shared"), ("b", "lost")]
            .map(|(namespace, name)| ObjectKey::new(namespace, name));
        let known = [("srv-web", &web), ("arn-shared", &shared), ("srv-lost", &lost)];
        let known = BTreeMap::from(known.map(|(id, key)| (id.to_owned(), key.clone())));
        let (mut account, began) = (Account::default(), Instant::now());
        for (second, count, is_new) in
            [(0, 0, false), (30, 0, false), (60, 1, true), (79, 2, true), (80, 3, false)]
        {
            let listed = [("web", 2), ("shared", 0), ("foreign", 1), ("late", count)].map(service);
            let expected = Comparison {
                counts: vec![(web.clone(), 2), (shared.clone(), 0)],
                outdated: ["b".to_owned()].into(),
                new: is_new.then(|| "late".to_owned()).into_iter().collect(),
            };
            let [patience, time] = [20, second].map(Duration::from_secs);
            let found = account.compare(known.clone(), listed.into(), patience, began + time);
            assert_eq!(found, expected, "{second}");
        }
    }
}
