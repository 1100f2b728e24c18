//! Polls each namespace's records, and reads a service's endpoints when its records change.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use mc_core::ObjectKey;
use mc_core::model::ClusterSetId;
use mc_runtime::queue::Action;
use tokio::time::Instant;

use super::Mirror;
use super::pace::Freshness;
use super::packed::Packed;
use super::state::{Records, State};
use crate::cloudmap::{Discovered, Error, Namespace, or_empty};
use crate::format::{Instance, Instances, RECORDS_SERVICE, exported_name};

/// One reconcile for one Cloud Map service.
struct Read<'a> {
    mirror: &'a Mirror,
    clusterset: ClusterSetId,
    service: &'a ObjectKey,
}

impl Mirror {
    pub(super) async fn read(self: Arc<Self>, service: ObjectKey) -> anyhow::Result<Action> {
        let clusterset = self.properties.identity()?.clusterset;
        let read = Read { mirror: &self, clusterset, service: &service };
        match (read.if_wanted(|state| state.source_of(&service)).flatten(), &*service.name) {
            (Some(source), RECORDS_SERVICE) => {
                let outcome = read.records(source).await;
                self.note_poll(&service.namespace, outcome.as_ref().err());
                outcome
            }
            (Some(source), _) => read.endpoints(source).await,
            (None, RECORDS_SERVICE) => {
                self.note_poll(&service.namespace, None);
                Ok(Action::AwaitChange)
            }
            // Notify subscribers anyway: the service's record may have gone before the first read.
            (None, _) => {
                self.enqueue(&service);
                Ok(Action::AwaitChange)
            }
        }
    }
}

impl Read<'_> {
    async fn records(&self, source: Arc<Namespace>) -> anyhow::Result<Action> {
        let (Mirror { cloud_map, pace, .. }, namespace) = (self.mirror, &self.service.namespace);
        let started = Instant::now();
        let again = || Action::Requeue(pace.poll_interval.saturating_sub(started.elapsed()));
        let service_id = self.listed_id();
        let is_same_service =
            self.if_wanted(|state| state.read_id(self.service) == service_id) == Some(true);
        let known = self.if_wanted(|state| {
            // A recreated service restarts its revision, which may then repeat the cached one.
            let known = state
                .records(namespace)
                .filter(|known| known.source == source && is_same_service)?;
            known.revision.filter(|_| known.read_at.elapsed() < pace.resync_interval)
        });
        if let Some(known) = known.flatten()
            && or_empty(cloud_map.revision(&source, RECORDS_SERVICE).await)? == Some(known)
        {
            return Ok(again());
        }

        let Some(Discovered { instances, revision }) = self.discover(&source).await? else {
            return Ok(again());
        };
        let mut by_service: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for (id, attributes) in instances {
            if let Some(name) = exported_name(RECORDS_SERVICE, &attributes) {
                let record = Instance::read(RECORDS_SERVICE, id, &attributes);
                by_service.entry(name.to_owned()).or_default().push(record);
            }
        }
        let pack = |(name, records)| (name, Packed::new(Instances::from_iter(records)));
        let by_service = by_service.into_iter().map(pack).collect();
        let records = Records { source, service_id, revision, read_at: started, by_service };
        let stored = self.if_wanted(|state| state.set_records(namespace, records));
        let Some((changed, first)) = stored else { return Ok(Action::AwaitChange) };
        let is_unlisted =
            |service| self.if_wanted(|state| state.is_listed(service)) == Some(Some(false));
        if changed.iter().any(is_unlisted) {
            self.mirror.expect_other_services();
        }
        // Subscribers are notified after these reads, so they see records and endpoints change
        // together.
        changed.into_iter().for_each(|service| self.mirror.reads.enqueue(service));
        if first || !is_same_service {
            self.mirror.enqueue_waiting(|waiting| waiting == namespace);
        }
        Ok(again())
    }

    async fn endpoints(&self, source: Arc<Namespace>) -> anyhow::Result<Action> {
        let service_id = self.listed_id();
        let learns_id = self.if_wanted(|state| state.read_id(self.service) != service_id);
        let Some(found) = self.discover(&source).await? else {
            return Ok(Action::Requeue(self.mirror.pace.poll_interval));
        };
        let found = found
            .instances
            .into_iter()
            .map(|(id, found)| Instance::read(&self.service.name, id, &found));
        let (found, now) = (Packed::new(found.collect()), Instant::now());
        let stored = self.if_wanted(|state| {
            let changed_at = state.set_endpoints(self.service, (source, service_id), found, now);
            (changed_at, state.instances(self.service))
        });
        let Some((changed_at, instances)) = stored else { return Ok(Action::AwaitChange) };
        if changed_at == now || learns_id == Some(true) {
            self.mirror.enqueue(self.service);
        }
        let freshness =
            instances.map_or(Freshness::Lagging, |known| Freshness::of(&self.clusterset, &known));
        let has_unrecorded = || self.if_wanted(|state| state.unannounced.has_unrecorded());
        let had_unrecorded = has_unrecorded();
        let paced = self.if_wanted(|state| state.unannounced.note_read(self.service, freshness));
        // The account's list may have just been put to rest.
        if has_unrecorded() > had_unrecorded {
            self.mirror.expect_other_services();
        }
        Ok(Action::Requeue(self.mirror.pace.wait(paced.unwrap_or(freshness), now - changed_at)))
    }

    /// Reads all instances, whatever their clusterset: they count against the service's limit, and
    /// may be ours from before a change of identity. `None` if the answer is older than the last, or
    /// if discovery finds no such service and no list has confirmed that yet.
    async fn discover(&self, source: &Namespace) -> anyhow::Result<Option<Discovered>> {
        let found = self.discover_as_listed(source).await;
        let is_in_doubt = match &found {
            Ok(found) => found.is_none(),
            Err(error) => matches!(error.downcast_ref(), Some(Error::NotFound(_))),
        };
        if is_in_doubt {
            self.mirror.expect_other_namespaces();
            self.mirror.expect_other_services();
        }
        found
    }

    async fn discover_as_listed(&self, source: &Namespace) -> anyhow::Result<Option<Discovered>> {
        let missing = match self.mirror.cloud_map.discover(source, &self.service.name, &[]).await {
            Err(missing @ Error::NotFound(_)) => missing,
            found => {
                let admits = |found: &Discovered| {
                    self.if_wanted(|state| state.admits(self.service, found.revision))
                };
                return Ok(Some(found?).filter(|found| admits(found) != Some(false)));
            }
        };
        match self
            .if_wanted(|state| (state.may_be_gone(self.service), state.is_listed(self.service)))
        {
            Some((false, None)) => Ok(None),
            Some((false, Some(_))) => {
                Err(missing).with_context(|| format!("cannot discover {}", self.service))
            }
            _ => Ok(Some(Discovered::default())),
        }
    }

    fn listed_id(&self) -> Option<String> {
        self.if_wanted(|state| state.listed_id(self.service)).flatten()
    }

    /// `None` if the service is not worth reading, as when its namespace went during a call.
    fn if_wanted<T>(&self, f: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.mirror.is_local(&self.service.namespace).then_some(())?;
        let guarded = |state: &mut State| state.source_of(self.service).map(|_| f(state));
        self.mirror.with_state(&self.clusterset, guarded).flatten()
    }
}
