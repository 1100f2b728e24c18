use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::Attributes;

/// A service's instances as one kind of read sees them: each change shows late, and in order.
#[derive(Default)]
pub(super) struct Lagged {
    instances: BTreeMap<String, Attributes>,
    revision: u64,
    coming: VecDeque<Change>,
    /// The instance whose change last moved the revision, as it was before.
    undo: Option<(String, Option<Attributes>)>,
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
            let before = set(&mut self.instances, &change.id, change.attributes);
            if change.moves_revision {
                self.undo = Some((change.id, before));
            }
        }
        (&self.instances, self.revision)
    }

    /// What [`Lagged::read`] showed one revision ago.
    pub(super) fn read_older(&mut self) -> (BTreeMap<String, Attributes>, u64) {
        let mut instances = self.read().0.clone();
        if let Some((id, before)) = self.undo.clone() {
            set(&mut instances, &id, before);
        }
        (instances, self.revision.saturating_sub(1))
    }
}

fn set(
    all: &mut BTreeMap<String, Attributes>,
    id: &str,
    new: Option<Attributes>,
) -> Option<Attributes> {
    match new {
        Some(attributes) => all.insert(id.to_owned(), attributes),
        None => all.remove(id),
    }
}
