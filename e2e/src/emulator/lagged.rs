use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::Attributes;

/// A service's instances as one kind of read sees them: each change shows late, and in order.
#[derive(Default)]
pub(super) struct Lagged {
    instances: BTreeMap<String, Attributes>,
    revision: u64,
    coming: VecDeque<Change>,
}

#[derive(Clone)]
pub(super) struct Change {
    pub shows_at: Instant,
    pub id: String,
    /// `None` for a deregistration.
    pub attributes: Option<Attributes>,
    pub moves_revision: bool,
}

impl Lagged {
    pub(super) fn push(&mut self, change: Change) {
        self.coming.push_back(change);
        self.read();
    }

    /// The instances and their revision, as they show now.
    pub(super) fn read(&mut self) -> (&BTreeMap<String, Attributes>, u64) {
        while let Some(change) = self.coming.pop_front_if(|next| next.shows_at <= Instant::now()) {
            self.revision += u64::from(change.moves_revision);
            match change.attributes {
                Some(attributes) => self.instances.insert(change.id, attributes),
                None => self.instances.remove(&change.id),
            };
        }
        (&self.instances, self.revision)
    }
}
