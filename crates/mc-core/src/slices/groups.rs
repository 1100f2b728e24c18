//! Sorts the desired endpoints into groups that can share a slice.
//!
//! It sorts and hashes small copies of the keys. Following references instead costs a cache
//! miss each time, and made large plans several times slower per endpoint.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use super::Backend;
use crate::model::{IpFamily, Port};

/// The addresses of one family that listen on exactly the same ports.
pub(super) struct Group<'a> {
    pub family: IpFamily,
    pub ports: Vec<&'a Port>,
    /// The backends that no slice holds yet, by address.
    pending: HashMap<IpAddr, &'a Backend>,
}

/// One desired address, the index of its port among all sorted ports, and its backend.
type Claim<'a> = (IpAddr, usize, &'a Backend);

impl<'a> Group<'a> {
    /// Groups `desired`. The result does not depend on the order of the input.
    pub(super) fn all(desired: &'a [(Backend, Port)]) -> Vec<Self> {
        let mut ports = BTreeSet::new();
        ports.extend(desired.iter().map(|(_, port)| port));
        let ports = Vec::from_iter(ports);
        let place = |port| ports.partition_point(|&other| other < port);
        let mut claims: Vec<Claim> = desired
            .iter()
            .map(|(backend, port)| (backend.address.ip(), place(port), backend))
            .collect();
        // Of two claims about one address and port, the ready one comes first and stays.
        claims.sort_unstable_by(|a, b| {
            (a.0, a.1).cmp(&(b.0, b.1)).then_with(|| (b.2.ready, b.2).cmp(&(a.2.ready, a.2)))
        });
        claims.dedup_by_key(|&mut (ip, port, _)| (ip, port));

        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for one_address in claims.chunk_by(|a, b| a.0 == b.0) {
            let ip = one_address[0].0;
            for (backend, set) in port_sets(one_address, &ports) {
                groups.entry((IpFamily::of(ip), set)).or_default().push((ip, backend));
            }
        }
        let group = |((family, set), members): ((_, Vec<usize>), Vec<_>)| {
            let ports = set.into_iter().map(|place| ports[place]);
            let ports = ports.filter(|port| **port != Port::NONE).collect();
            Self { family, ports, pending: members.into_iter().collect() }
        };
        groups.into_iter().map(group).collect()
    }

    /// Takes the pending backends that have the addresses of `held`, at most `limit`.
    pub(super) fn claim(&mut self, held: &[Backend], limit: usize) -> Vec<&'a Backend> {
        held.iter().filter_map(|held| self.pending.remove(&held.address.ip())).take(limit).collect()
    }

    /// The addresses that no slice has claimed, in any order.
    pub(super) fn pending(&self) -> impl Iterator<Item = IpAddr> {
        self.pending.keys().copied()
    }

    /// The backends that no slice has claimed, sorted by address.
    pub(super) fn unclaimed(&self) -> Vec<&'a Backend> {
        let mut unclaimed: Vec<_> =
            self.pending.iter().map(|(&ip, &backend)| (ip, backend)).collect();
        unclaimed.sort_unstable_by_key(|&(ip, _)| ip);
        unclaimed.into_iter().map(|(_, backend)| backend).collect()
    }
}

/// The ports of one address, as one set unless they cannot share a slice: they disagree
/// about the backend, or repeat a name, as two host-network pods on one node may.
fn port_sets<'a>(claims: &[Claim<'a>], ports: &[&Port]) -> Vec<(&'a Backend, Vec<usize>)> {
    let mut sets: Vec<(&Backend, Vec<usize>)> = Vec::new();
    for &(_, port, backend) in claims {
        // Ports arrive sorted by name, so only a set's last can have this name.
        let fits = sets.iter_mut().find(|(other, set)| {
            *other == backend && set.last().is_none_or(|&last| ports[last].name != ports[port].name)
        });
        match fits {
            Some((_, set)) => set.push(port),
            None => sets.push((backend, vec![port])),
        }
    }
    sets
}
