//! This cluster's own endpoints in an import. They normally come by way of the leader, like all
//! others. While it is away they come straight from the exported Service.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use antrea_mc_api::subsets::Subsets;
use parking_lot::Mutex;

use super::ImportKey;

/// On a slice, those of its addresses that are this cluster's. A process that starts while the
/// leader is away has no other way to know. `v1` is the version of this format.
pub(crate) const OWN_ADDRESSES: &str = "v1.antrea-mc-member/own-addresses";

/// How long a leader that is back may take to drop our old addresses. An address that it still
/// lists after that is exported by another member too.
pub(crate) const CATCHING_UP: Duration = Duration::from_secs(30);

pub(crate) type Addresses = BTreeSet<IpAddr>;

pub(crate) struct Own {
    /// The exported Service's current endpoints.
    pub current: Subsets,
    /// The addresses that the import's slices mark as ours.
    pub marked: Addresses,
    /// Our addresses from before the outage, which the leader may still list.
    pub outdated: Addresses,
    pub is_leader_away: bool,
}

impl Own {
    /// The endpoints that the import should have, given those that it was last told of.
    pub(crate) fn merge_with_import<'a>(&self, imported: &'a Subsets) -> Cow<'a, Subsets> {
        if self.current.is_empty() && self.marked.is_empty() && self.outdated.is_empty() {
            return Cow::Borrowed(imported);
        }
        let current = Addresses::from_iter(self.current.addresses());
        let told = imported.only(|ip| match current.contains(ip) {
            true => !self.is_leader_away,
            false => {
                !(self.outdated.contains(ip) || (self.is_leader_away && self.marked.contains(ip)))
            }
        });
        let listed = Addresses::from_iter(told.addresses());
        // What was added during an outage stays while the leader catches up.
        let added = self
            .current
            .only(|ip| !listed.contains(ip) && (self.is_leader_away || self.marked.contains(ip)));
        Cow::Owned(told.with(&added))
    }
}

/// By import key, the addresses that were ours when the leader went away, and the time of its
/// return.
#[derive(Default)]
pub(crate) struct Outdated(Mutex<HashMap<ImportKey, (Addresses, Option<Instant>)>>);

impl Outdated {
    /// The outdated addresses while the leader is away. `known` are those that it may have of ours.
    pub(crate) fn during_outage(&self, key: &ImportKey, known: Addresses) -> Addresses {
        let mut all = self.0.lock();
        let (addresses, back) = all.entry(key.clone()).or_insert_with(|| (known.clone(), None));
        if back.take().is_some() {
            addresses.extend(known);
        }
        addresses.clone()
    }

    /// The outdated addresses that a reachable leader still lists in `imported`.
    pub(crate) fn afterwards(&self, key: &ImportKey, imported: &Subsets) -> Addresses {
        let Some((addresses, back)) = self.0.lock().remove(key) else { return Addresses::new() };
        let back = back.unwrap_or_else(Instant::now);
        let left = Addresses::from_iter(imported.addresses().filter(|ip| addresses.contains(ip)));
        if left.is_empty() || back.elapsed() >= CATCHING_UP {
            return Addresses::new();
        }
        self.0.lock().insert(key.clone(), (left.clone(), Some(back)));
        left
    }

    pub(crate) fn forget(&self, key: &ImportKey) {
        self.0.lock().remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(last_bytes: &[u8]) -> Addresses {
        last_bytes.iter().map(|&last| IpAddr::from([10, 0, 0, last])).collect()
    }

    #[test]
    fn own_endpoints_follow_the_service_through_an_outage_and_others_stay() {
        let subsets = |last_bytes| Subsets::from_iter([(Vec::new(), addresses(last_bytes))]);
        // The address 9 is another member's. Ours goes from 1 to 2.
        let check = |imported, current, marked, outdated, is_leader_away, expected| {
            let (marked, outdated) = (addresses(marked), addresses(outdated));
            let own = Own { current: subsets(current), marked, outdated, is_leader_away };
            assert_eq!(*own.merge_with_import(&subsets(imported)), subsets(expected));
        };
        check(&[1, 9], &[2], &[1], &[], false, &[1, 9]);
        check(&[1, 9], &[2], &[1], &[], true, &[2, 9]);
        check(&[1, 9], &[2], &[2], &[1], true, &[2, 9]);
        check(&[1, 9], &[], &[1], &[], true, &[9]);
        check(&[1, 9], &[2], &[2], &[1], false, &[2, 9]);
        check(&[1, 9], &[1], &[1], &[1], false, &[1, 9]);
        check(&[9], &[2], &[], &[], false, &[9]);
    }
}
