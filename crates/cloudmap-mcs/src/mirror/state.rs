//! The cached state of Cloud Map. It keeps what is unknown apart from what is empty.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mc_core::ObjectKey;
use tokio::time::Instant;

use super::packed::Packed;
use super::revisions::Revisions;
use super::unannounced::Unannounced;
use crate::cloudmap::Namespace;
use crate::format::{Instances, RECORDS_SERVICE};

type Namespaces = Arc<BTreeMap<String, Arc<Namespace>>>;

/// A failed read changes nothing here.
#[derive(Default)]
pub(super) struct State {
    /// `None` until they have been listed.
    namespaces: Option<Namespaces>,
    /// The id of each service by its name, in each namespace that has been listed.
    listed: BTreeMap<String, BTreeMap<String, String>>,
    /// The services that discovery has found ahead of their namespace's list, until they are read.
    found: BTreeSet<ObjectKey>,
    /// By namespace.
    records: BTreeMap<String, Records>,
    endpoints: BTreeMap<ObjectKey, Endpoints>,
    revisions: Revisions,
    pub unannounced: Unannounced,
}

/// The last good read of a namespace's records.
pub(super) struct Records {
    pub source: Arc<Namespace>,
    /// The id of the records service, as listed before the read.
    pub service_id: Option<String>,
    pub revision: Option<i64>,
    pub read_at: Instant,
    pub by_service: BTreeMap<String, Packed>,
}

/// The last good read of a service's endpoints.
struct Endpoints {
    source: Arc<Namespace>,
    /// The id of the service, as listed before the read.
    service_id: Option<String>,
    instances: Packed,
    /// When the endpoints or their records last changed.
    changed_at: Instant,
    /// The records have changed, and subscribers have not been notified yet.
    records_changed: bool,
}

impl State {
    /// The records and endpoints of the exported service `key`; `None` while they are unknown.
    pub(super) fn instances(&self, key: &ObjectKey) -> Option<Instances> {
        let records = self.records_of(key);
        let endpoints = self.endpoints.get(key).map(|read| &read.instances);
        let unread = endpoints.is_none() && (records.is_some() || self.is_listed(key)?);
        (self.knows_records(&key.namespace) && !unread)
            .then(|| records.into_iter().chain(endpoints).flat_map(Packed::unpack).collect())
    }

    /// Whether the lists have the Cloud Map service `service`; `None` before they are read.
    pub(super) fn is_listed(&self, service: &ObjectKey) -> Option<bool> {
        if !self.namespaces.as_ref()?.contains_key(&service.namespace) {
            return Some(false);
        }
        Some(self.listed.get(&service.namespace)?.contains_key(&service.name))
    }

    pub(super) fn listed_id(&self, service: &ObjectKey) -> Option<String> {
        self.listed.get(&service.namespace)?.get(&service.name).cloned()
    }

    /// The id of the service from which the last read of `service` came. The list may be ahead
    /// of that read, and name a successor that never had those instances.
    pub(super) fn read_id(&self, service: &ObjectKey) -> Option<String> {
        match &*service.name {
            RECORDS_SERVICE => self.records.get(&service.namespace)?.service_id.clone(),
            _ => self.endpoints.get(service)?.service_id.clone(),
        }
    }

    /// The namespace in which to read `service`, if it is worth reading. A service with instances
    /// or a record is read even when the lists miss it: they lag, and alone must not delete an
    /// import.
    pub(super) fn source_of(&self, service: &ObjectKey) -> Option<Arc<Namespace>> {
        let listed = self.namespace(&service.namespace);
        let records = self.records.get(&service.namespace).map(|records| &records.source);
        let remembered = match self.endpoints.get(service) {
            Some(read) => Some(&read.source),
            // In a large account a list takes a minute, and records need not wait for it.
            None if service.name == RECORDS_SERVICE => return listed.or(records.cloned()),
            // Read before its records, a service would seem to have none and be polled singly.
            None if !self.knows_records(&service.namespace) => return None,
            None => self.records_of(service).and(records),
        };
        let exists = self.is_listed(service) == Some(true) || self.found.contains(service);
        let worth_it = remembered.is_some() || exists;
        listed.or(remembered.cloned()).filter(|_| worth_it)
    }

    /// Whether to believe discovery that `service` does not exist. Cached instances are dropped
    /// only if the list agrees.
    pub(super) fn may_be_gone(&self, service: &ObjectKey) -> bool {
        let was_empty = match self.records.get(&service.namespace) {
            Some(records) if service.name == RECORDS_SERVICE => records.by_service.is_empty(),
            _ => self.endpoints.get(service).is_some_and(|read| read.instances.is_empty()),
        };
        was_empty || self.is_listed(service) == Some(false)
    }

    /// Whether to use an answer of discovery about `service`. One that the lists lack may be gone.
    pub(super) fn admits(&mut self, service: &ObjectKey, revision: Option<i64>) -> bool {
        let (id, revision) = (self.listed_id(service), revision.unwrap_or_default());
        self.is_listed(service) == Some(false)
            || self.revisions.admit(service, id, revision, Instant::now())
    }

    /// Notes how many instances the list gives for `service`, and returns whether to read it again.
    pub(super) fn note_count(&mut self, service: &ObjectKey, count: i32) -> bool {
        let read = self.endpoints.get(service).map(|read| read.instances.len());
        self.unannounced.note_count(service, count, read, Instant::now())
    }

    pub(super) fn note_found(&mut self, service: &ObjectKey) {
        self.found.insert(service.clone());
    }

    pub(super) fn namespace_names(&self) -> Vec<String> {
        self.namespaces.iter().flat_map(|all| all.keys().cloned()).collect()
    }

    /// The services in the lists of the namespaces, by id.
    pub(super) fn listed_services(&self) -> BTreeMap<String, ObjectKey> {
        let all = self.listed.iter().flat_map(|(namespace, names)| {
            names.iter().map(move |(name, id)| (id.clone(), ObjectKey::new(namespace, name)))
        });
        all.collect()
    }

    /// The namespaces whose services have been listed.
    pub(super) fn listed_namespaces(&self) -> Vec<Arc<Namespace>> {
        self.listed.keys().filter_map(|name| self.namespace(name)).collect()
    }

    pub(super) fn records(&self, namespace: &str) -> Option<&Records> {
        self.records.get(namespace)
    }

    pub(super) fn namespace(&self, name: &str) -> Option<Arc<Namespace>> {
        self.namespaces.as_ref()?.get(name).cloned()
    }

    /// Stores a list of namespaces. If it has changed, returns those that are new or recreated.
    pub(super) fn set_namespaces(&mut self, all: &Namespaces) -> Option<Vec<String>> {
        let before = self.namespaces.replace(Arc::clone(all));
        let is_same =
            |name: &String| before.as_ref().is_some_and(|old| old.get(name) == all.get(name));
        self.listed.retain(|name, _| is_same(name));
        let new = all.keys().filter(|name| !is_same(name)).cloned().collect();
        (before.as_ref() != Some(all)).then_some(new)
    }

    /// Stores a list of services. If it has changed, returns those that are unread, gone or
    /// recreated.
    pub(super) fn set_listed(
        &mut self,
        namespace: &str,
        names: BTreeMap<String, String>,
    ) -> Option<Vec<ObjectKey>> {
        if self.listed.get(namespace) == Some(&names) {
            return None;
        }
        let keys = names.keys().map(|name| ObjectKey::new(namespace, name));
        let mut unread: Vec<_> = keys.filter(|key| !self.endpoints.contains_key(key)).collect();
        let before = self.listed.get(namespace).into_iter().flatten();
        let replaced = before.filter(|(name, id)| names.get(*name) != Some(id));
        unread.extend(replaced.map(|(name, _)| ObjectKey::new(namespace, name)));
        self.forget_about(|key| key.namespace == namespace && !names.contains_key(&key.name));
        self.listed.insert(namespace.to_owned(), names);
        Some(unread)
    }

    /// Stores a namespace's records. Returns the services to read now, and whether this was the
    /// first read of the records.
    pub(super) fn set_records(&mut self, namespace: &str, new: Records) -> (Vec<ObjectKey>, bool) {
        let old = self.records.remove(namespace).map(|old| old.by_service);
        let (first, old) = (old.is_none(), old.unwrap_or_default());
        let mut names: BTreeSet<_> = old.keys().chain(new.by_service.keys()).collect();
        names.retain(|name| old.get(*name) != new.by_service.get(*name));
        // Services are not read before their namespace's records, so the first time read them all.
        let listed =
            self.listed.get(namespace).filter(|_| first).into_iter().flat_map(BTreeMap::keys);
        names.extend(listed.filter(|name| *name != RECORDS_SERVICE));

        let keys: Vec<_> = names.into_iter().map(|name| ObjectKey::new(namespace, name)).collect();
        for key in &keys {
            if let Some(read) = self.endpoints.get_mut(key) {
                read.records_changed = true;
            }
        }
        if !new.by_service.is_empty() || self.namespace(namespace).is_some() {
            self.records.insert(namespace.to_owned(), new);
        }
        (keys, first)
    }

    /// Stores a service's endpoints. Returns when they or their records last changed, which may be
    /// `now`.
    pub(super) fn set_endpoints(
        &mut self,
        key: &ObjectKey,
        (source, service_id): (Arc<Namespace>, Option<String>),
        instances: Packed,
        now: Instant,
    ) -> Instant {
        self.found.remove(key);
        let old = self.endpoints.remove(key);
        let same = old.filter(|old| !old.records_changed && old.instances == instances);
        // Learning the service's id is not a change, but a different id is.
        let same = same.filter(|old| old.service_id.is_none() || old.service_id == service_id);
        let changed_at = same.map_or(now, |old| old.changed_at);
        let expected = self.records_of(key).is_some() || self.is_listed(key) != Some(false);
        if expected || !instances.is_empty() {
            let read =
                Endpoints { source, service_id, instances, changed_at, records_changed: false };
            self.endpoints.insert(key.clone(), read);
        }
        changed_at
    }

    /// The services that have been read.
    pub(super) fn services(&self) -> Vec<ObjectKey> {
        self.endpoints.keys().cloned().collect()
    }

    /// Makes `namespace` unknown again.
    pub(super) fn forget(&mut self, namespace: &str) {
        self.listed.remove(namespace);
        self.records.remove(namespace);
        self.endpoints.retain(|service, _| service.namespace != namespace);
        self.forget_about(|service| service.namespace == namespace);
    }

    fn forget_about(&mut self, is_gone: impl Fn(&ObjectKey) -> bool) {
        self.found.retain(|service| !is_gone(service));
        self.revisions.forget(&is_gone);
        self.unannounced.forget(is_gone);
    }

    fn knows_records(&self, namespace: &str) -> bool {
        self.records.contains_key(namespace)
            || self.is_listed(&ObjectKey::new(namespace, RECORDS_SERVICE)) == Some(false)
    }

    fn records_of(&self, key: &ObjectKey) -> Option<&Packed> {
        self.records.get(&key.namespace)?.by_service.get(&key.name)
    }
}

#[cfg(test)]
mod tests;
