use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::IpAddr;

use super::groups::Group;
use super::{Backend, SliceContent};
use crate::model::{IpFamily, Port};

/// Turns the slices that a Service has into those that it should have, touching few of them.
///
/// ```
/// use mc_core::model::{Port, Protocol};
/// use mc_core::slices::{Backend, EndpointSlicePlan};
///
/// let http = Port::new("http", Protocol::Tcp, 8080)?;
/// let desired = [(Backend::ready("10.0.0.1".parse()?), http)];
/// let changes = EndpointSlicePlan::new([], &desired).changes();
/// assert_eq!(changes.create.len(), 1);
///
/// let current = [("web-abcde", &changes.create[0])];
/// assert!(EndpointSlicePlan::new(current, &desired).changes().is_empty());
/// # Ok::<(), mc_core::model::InvalidValue>(())
/// ```
#[derive(Clone, Debug)]
pub struct EndpointSlicePlan<'a> {
    current: BTreeMap<&'a str, &'a SliceContent>,
    desired: &'a [(Backend, Port)],
    limit: usize,
}

/// The outcome of an [`EndpointSlicePlan`]. Apply it in the order of the fields: consumers
/// tolerate an address that is briefly in two slices, but not one that is in none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EndpointSliceChanges {
    /// New slices.
    pub create: Vec<SliceContent>,
    /// Existing slices by name, with their new content.
    pub update: Vec<(String, SliceContent)>,
    /// The names of slices that are no longer needed.
    pub delete: Vec<String>,
    /// The names of slices that are right as they are.
    pub unmodified: Vec<String>,
}

impl EndpointSliceChanges {
    /// Whether there is nothing to write.
    pub fn is_empty(&self) -> bool {
        self.create.is_empty() && self.update.is_empty() && self.delete.is_empty()
    }
}

/// The planned content of one slice, while the plan is being built.
struct Draft<'a> {
    /// `None` for a slice that does not exist yet.
    name: Option<&'a str>,
    backends: Vec<&'a Backend>,
    changed: bool,
}

type Named<'a> = (&'a str, &'a SliceContent);

impl<'a> EndpointSlicePlan<'a> {
    /// The most endpoints in a slice, as in Kubernetes' own controller.
    pub const DEFAULT_LIMIT: usize = 100;

    /// A plan from the `current` slices, by name, to `desired`: each address with each port
    /// that it listens on. The order of either makes no difference.
    pub fn new(
        current: impl IntoIterator<Item = (&'a str, &'a SliceContent)>,
        desired: &'a [(Backend, Port)],
    ) -> Self {
        Self { current: current.into_iter().collect(), desired, limit: Self::DEFAULT_LIMIT }
    }

    /// Sets the most endpoints in a slice.
    #[cfg(test)]
    pub(super) fn with_limit(self, limit: std::num::NonZeroUsize) -> Self {
        Self { limit: limit.get(), ..self }
    }

    /// Works out the changes.
    pub fn changes(&self) -> EndpointSliceChanges {
        let mut groups = Group::all(self.desired);
        let mut drafts: Vec<Vec<Draft>> = groups.iter().map(|_| Vec::new()).collect();

        // An endpoint stays in the slice that holds it whenever it can, since a move takes
        // two writes and could leave it in neither slice between them.
        let idle = self.keep_under_same_ports(&mut groups, &mut drafts);
        let mut spare = self.keep_under_new_ports(idle, &mut groups, &mut drafts);

        let mut changes = EndpointSliceChanges::default();
        for (group, mut drafts) in groups.iter().zip(drafts) {
            self.place(&group.unclaimed(), &mut drafts, spare.entry(group.family).or_default());
            for draft in drafts {
                match draft.name {
                    None => changes.create.push(draft.content(group)),
                    Some(name) if draft.changed => {
                        changes.update.push((name.to_owned(), draft.content(group)));
                    }
                    Some(name) => changes.unmodified.push(name.to_owned()),
                }
            }
        }
        changes.delete = spare.into_values().flatten().map(str::to_owned).collect();
        changes
    }

    /// Lets each slice keep the addresses that are still wanted on its ports. Returns the
    /// slices that keep none.
    fn keep_under_same_ports(
        &self,
        groups: &mut [Group<'a>],
        drafts: &mut [Vec<Draft<'a>>],
    ) -> Vec<Named<'a>> {
        let by_ports: HashMap<_, _> =
            groups.iter().enumerate().map(|(at, g)| ((g.family, g.ports.clone()), at)).collect();
        let mut idle = Vec::new();
        for (&name, &slice) in &self.current {
            let mut ports: Vec<_> = slice.ports.iter().collect();
            ports.sort_unstable();
            let kept = by_ports
                .get(&(slice.family, ports))
                .map(|&at| (at, groups[at].claim(&slice.backends, self.limit)));
            match kept {
                Some((at, backends)) if !backends.is_empty() => {
                    let changed = !backends.iter().copied().eq(&slice.backends);
                    drafts[at].push(Draft { name: Some(name), backends, changed });
                }
                _ => idle.push((name, slice)),
            }
        }
        idle
    }

    /// Lets each `idle` slice keep those of its addresses that are now desired on other ports.
    /// Returns the names of the slices that keep none.
    fn keep_under_new_ports(
        &self,
        idle: Vec<Named<'a>>,
        groups: &mut [Group<'a>],
        drafts: &mut [Vec<Draft<'a>>],
    ) -> BTreeMap<IpFamily, VecDeque<&'a str>> {
        let mut spare: BTreeMap<_, VecDeque<_>> = BTreeMap::new();
        if idle.is_empty() {
            return spare;
        }
        let mut group_of: HashMap<IpAddr, usize> = HashMap::new();
        for (at, group) in groups.iter().enumerate() {
            group_of.extend(group.pending().map(|ip| (ip, at)));
        }
        for (name, slice) in idle {
            let group =
                slice.backends.iter().find_map(|backend| group_of.get(&backend.address.ip()));
            match group.map(|&at| (at, groups[at].claim(&slice.backends, self.limit))) {
                Some((at, backends)) if !backends.is_empty() => {
                    drafts[at].push(Draft { name: Some(name), backends, changed: true });
                }
                _ => spare.entry(slice.family).or_default().push_back(name),
            }
        }
        spare
    }

    /// Finds room for `pending`, where it costs the fewest extra writes.
    fn place(
        &self,
        mut pending: &[&'a Backend],
        drafts: &mut Vec<Draft<'a>>,
        spare: &mut VecDeque<&'a str>,
    ) {
        for draft in drafts.iter_mut().filter(|draft| draft.changed) {
            draft.fill(&mut pending, self.limit);
        }
        while !pending.is_empty() {
            // Reusing a spare slice turns its delete into an update. Failing that, an
            // untouched slice is worth a write only if it spares us a create.
            let name = spare.pop_front();
            if name.is_none()
                && pending.len() < self.limit
                && let Some(roomy) =
                    drafts.iter_mut().find(|d| d.backends.len() + pending.len() <= self.limit)
            {
                roomy.fill(&mut pending, self.limit);
            } else {
                let mut draft = Draft { name, backends: Vec::new(), changed: true };
                draft.fill(&mut pending, self.limit);
                drafts.push(draft);
            }
        }
    }
}

impl<'a> Draft<'a> {
    fn fill(&mut self, pending: &mut &[&'a Backend], limit: usize) {
        let (taken, rest) = pending.split_at(pending.len().min(limit - self.backends.len()));
        self.backends.extend(taken);
        self.changed = true;
        *pending = rest;
    }

    fn content(mut self, group: &Group) -> SliceContent {
        self.backends.sort_unstable();
        SliceContent {
            family: group.family,
            ports: group.ports.iter().copied().cloned().collect(),
            backends: self.backends.into_iter().cloned().collect(),
        }
    }
}
