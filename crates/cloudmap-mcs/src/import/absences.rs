//! Finds out why a cluster's export is no longer in Cloud Map. It has a queue of its own, so that
//! no import waits for the calls.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use mc_core::ObjectKey;
use mc_core::model::{ClusterId, Identity};
use mc_runtime::Runtime;
use mc_runtime::queue::{Action, Queue};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::plan::{Absence, Gap};
use super::sources::SourceState;
use crate::claim::ExportState;
use crate::cloudmap::Error;
use crate::context::Context;
use crate::format::{self, RECORDS_SERVICE};

const CONCURRENCY: usize = 8;

pub(super) struct Absences {
    context: Arc<Context>,
    queue: Queue<ObjectKey>,
    imports: Queue<ObjectKey>,
    open: Mutex<HashMap<ObjectKey, BTreeMap<ClusterId, Absence>>>,
}

/// Whether an export was withdrawn, if its cluster's claim or the lack of one settles that.
fn is_withdrawn(export_state: ExportState, seen: &SourceState) -> Option<bool> {
    match export_state {
        ExportState::Exported => Some(false),
        ExportState::NotExported => Some(true),
        // A cluster that leaves says so in a claim, so this claim was lost along with the export.
        ExportState::NoClaim if seen.listed => Some(false),
        // With no service id to check, a recreated service would be mistaken for the lost one.
        ExportState::NoClaim | ExportState::NoList if seen.held && seen.service.is_none() => {
            Some(false)
        }
        ExportState::NoClaim | ExportState::NoList => None,
    }
}

impl Absences {
    /// Enqueues a key in `imports` when one of its exports turns out to be withdrawn.
    pub(super) fn set_up(
        runtime: &mut Runtime,
        context: &Arc<Context>,
        imports: &Queue<ObjectKey>,
    ) -> Arc<Self> {
        let (context, imports) = (Arc::clone(context), imports.clone());
        let queue = runtime.queue("absence");
        let absences = Arc::new(Self { context, queue, imports, open: Mutex::default() });
        runtime.work(&absences.queue, CONCURRENCY, Arc::clone(&absences), Self::reconcile);
        absences
    }

    pub(super) fn of(&self, key: &ObjectKey) -> BTreeMap<ClusterId, Absence> {
        self.open.lock().get(key).cloned().unwrap_or_default()
    }

    /// Replaces the absences of `key`, and enqueues it if any of them is new.
    pub(super) fn set(&self, key: &ObjectKey, absences: BTreeMap<ClusterId, Absence>) {
        let mut open = self.open.lock();
        let before = open.remove(key).unwrap_or_default();
        let is_new = |(id, new): (_, &Absence)| before.get(id).is_none_or(|old| old.gap != new.gap);
        if absences.iter().any(is_new) {
            self.queue.enqueue(key.clone());
        }
        if !absences.is_empty() {
            open.insert(key.clone(), absences);
        }
    }

    async fn reconcile(self: Arc<Self>, key: ObjectKey) -> anyhow::Result<Action> {
        let clusterset = self.context.properties.identity()?.clusterset;
        let mut open = self.of(&key);
        open.retain(|_, absence| absence.gap == Gap::Everything && !absence.is_withdrawn);
        let Some(since) = open.values().map(|absence| absence.since).max() else {
            return Ok(Action::AwaitChange);
        };
        let wait = self.context.pace.retry_delay(since.elapsed());
        let claims = self.context.directory.read(since.elapsed().min(wait)).await?;
        for (cluster, mut absence) in open {
            let owner = Identity { cluster, clusterset: clusterset.clone() };
            match is_withdrawn(ExportState::of(&claims, &owner, &key), &absence.seen) {
                Some(settled) => absence.is_withdrawn = settled,
                None if absence.is_lost => {}
                None => match self.is_deregistered(&key, &owner, &absence.seen).await {
                    Err(Error::NotFound(_)) => absence.is_lost = true,
                    found => absence.is_withdrawn = found?,
                },
            }
            if absence.is_withdrawn {
                self.imports.enqueue(key.clone());
            }
            let mut all = self.open.lock();
            let current = all.get_mut(&key).and_then(|open| open.get_mut(&owner.cluster));
            // The export may have come back and gone again during the calls.
            if let Some(current) = current.filter(|current| current.since == absence.since) {
                *current = absence;
            }
        }
        Ok(Action::Requeue(wait))
    }

    /// Whether the Cloud Map service that had `owner`'s export still exists, and now lacks it.
    async fn is_deregistered(
        &self,
        key: &ObjectKey,
        owner: &Identity,
        seen: &SourceState,
    ) -> Result<bool, Error> {
        let cloud_map = &self.context.cloud_map;
        let id = match &seen.service {
            Some(id) => id.clone(),
            // The import remembers no service id, so the service is looked up by name.
            None => {
                let since = Instant::now().checked_sub(Duration::from_secs(10));
                let since = since.unwrap_or_else(Instant::now);
                let mut found = cloud_map.find_service(key, since).await?;
                if found.is_none() {
                    found = cloud_map.find_service(&key.sibling(RECORDS_SERVICE), since).await?;
                }
                found.ok_or_else(|| Error::not_found("no such service"))?.id
            }
        };
        let instances = cloud_map.list_instances_by_id(&id).await?;
        let is_part = |found: &format::Attributes| {
            format::owner(found).as_ref() == Ok(owner)
                && format::exported_name(RECORDS_SERVICE, found).is_none_or(|name| name == key.name)
        };
        Ok(!instances.iter().any(|(_, found)| is_part(found)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_that_had_a_claim_has_withdrawn_only_what_it_says() {
        let words = [
            ExportState::Exported,
            ExportState::NotExported,
            ExportState::NoList,
            ExportState::NoClaim,
        ];
        let given = |listed| {
            words.map(|export_state| {
                is_withdrawn(export_state, &SourceState { listed, ..SourceState::default() })
            })
        };
        assert_eq!(given(true), [Some(false), Some(true), None, Some(false)]);
        assert_eq!(given(false), [Some(false), Some(true), None, None]);
    }

    #[test]
    fn what_is_held_without_an_id_stays_held_until_its_cluster_speaks() {
        let words = [ExportState::NotExported, ExportState::NoList, ExportState::NoClaim];
        let given = |service| {
            let seen = SourceState { held: true, service, ..SourceState::default() };
            words.map(|export_state| is_withdrawn(export_state, &seen))
        };
        assert_eq!(given(None), [Some(true), Some(false), Some(false)]);
        assert_eq!(given(Some("srv-1".into())), [Some(true), None, None]);
    }
}
