//! How the clusters share a Cloud Map service that cannot hold all of their endpoints.

use std::collections::BTreeMap;

use crate::format::{Instance, InstanceId, SERVICE_LIMIT};

/// How many endpoints a cluster may register, if `others` are the instances that
/// are not its own. Each cluster gets the same share, and what one does not need goes to the rest.
/// A cluster that has more gives it up, once the others' records show that they want it.
pub(super) fn room<'a>(others: impl Iterator<Item = (&'a InstanceId, &'a Instance)>) -> usize {
    // By owner: how many it has, and how many its record asks for.
    let mut counts = BTreeMap::<_, (usize, usize)>::new();
    for (id, instance) in others {
        let (has, wants) = counts.entry(instance.owner()).or_default();
        *has += usize::from(!id.is_record());
        if let Instance::Record(record) = instance {
            *wants = record.wanted.unwrap_or_default().max(*wants);
        }
    }
    let free = SERVICE_LIMIT.saturating_sub(counts.values().map(|(has, _)| has).sum());
    // Other programs give up nothing.
    let mut left = SERVICE_LIMIT.saturating_sub(counts.remove(&None).unwrap_or_default().0);
    let mut demands = Vec::from_iter(counts.into_values().map(|(has, wants)| has.max(wants)));
    demands.sort_unstable();
    for (served, demand) in demands.iter().enumerate() {
        let share = left / (demands.len() - served + 1);
        if *demand > share {
            return share.min(free);
        }
        left -= demand;
    }
    left.min(free)
}
