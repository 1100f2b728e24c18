//! Discovery is eventually consistent, so an answer can be older than the one before. One about a
//! service that the answering server does not know yet is empty, with the revision 0.

use std::collections::BTreeMap;
use std::time::Duration;

use mc_core::ObjectKey;
use tokio::time::Instant;

/// Answers that stay behind for this long are believed.
const PATIENCE: Duration = Duration::from_secs(60);

/// The highest revision of each service.
#[derive(Default)]
pub(super) struct Revisions(BTreeMap<ObjectKey, Highest>);

struct Highest {
    /// A recreated service counts from the start.
    service_id: Option<String>,
    revision: i64,
    behind_since: Option<Instant>,
}

impl Revisions {
    /// Notes an answer, and returns whether to use it.
    pub(super) fn admit(
        &mut self,
        service: &ObjectKey,
        service_id: Option<String>,
        revision: i64,
        now: Instant,
    ) -> bool {
        if let Some(highest) = self.0.get_mut(service)
            && highest.service_id == service_id
            && revision < highest.revision
            && now - *highest.behind_since.get_or_insert(now) < PATIENCE
        {
            return false;
        }
        self.0.insert(service.clone(), Highest { service_id, revision, behind_since: None });
        true
    }

    pub(super) fn forget(&mut self, is_gone: impl Fn(&ObjectKey) -> bool) {
        self.0.retain(|service, _| !is_gone(service));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::key;

    #[test]
    fn a_lower_revision_counts_only_from_another_service_or_after_a_minute() {
        let (mut revisions, began) = (Revisions::default(), Instant::now());
        for (second, id, revision, is_used) in [
            (0, "a", 5, true),
            (1, "a", 4, false),
            (2, "a", 5, true),
            (3, "a", 0, false),
            (62, "a", 4, false),
            (63, "a", 4, true),
            (64, "b", 1, true),
        ] {
            let now = began + Duration::from_secs(second);
            assert_eq!(
                revisions.admit(&key(), Some(id.into()), revision, now),
                is_used,
                "{second}"
            );
        }
    }
}
