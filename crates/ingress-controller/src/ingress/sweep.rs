//! Deletes unused Secret copies and wildcard Gateways. No Ingress owns them, so the garbage
//! collector does not delete them with one.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use mc_core::{ObjectKey, Warning};
use mc_runtime::Holds;
use mc_runtime::cache::{Cache, CacheError, Cached, IndexKey, ObjectVersion, Projection};
use mc_runtime::queue::{Action, Singleton};
use mc_runtime::writer::Change;
use parking_lot::Mutex;

use super::{Controller, children_of};
use crate::api::Class;
use crate::children::{CachedGateway, ChildKind, ingress_in};

/// The delay before a sweep. A sweep reads whole caches, so one should cover many changes.
const SWEEP_DELAY: Duration = Duration::from_secs(1);

/// How long an unused restored object is kept. A restore creates Secrets long before Ingresses.
const RESTORE_TIME: Duration = Duration::from_secs(3600);

/// Tracks the Secret copies and wildcard Gateways that were restored from a backup.
pub(super) struct Restored {
    /// The uids of the restored objects that an Ingress has used since.
    used: Mutex<HashSet<String>>,
    /// The restored objects that are kept although no Ingress has used them yet.
    held: Mutex<HashMap<ChildKind, (Holds, Vec<ObjectKey>)>>,
}

/// What a sweep has found of one object.
struct Candidate {
    target: ObjectVersion,
    is_named: bool,
    restored_at: Option<Timestamp>,
}

impl Candidate {
    /// For how much longer to keep it although nothing uses it, if at all.
    fn time_to_hold(&self, was_used: bool, now: Timestamp) -> Option<Duration> {
        let age = now.duration_since(self.restored_at.filter(|_| !was_used)?);
        RESTORE_TIME.checked_sub(age.try_into().unwrap_or_default())
    }
}

impl Restored {
    pub(super) fn new() -> Self {
        let holds = |kind| (kind, (Holds::new(&format!("{kind:?}")), Vec::new()));
        let held = [ChildKind::Secret, ChildKind::Gateway].map(holds);
        Self { used: Mutex::default(), held: Mutex::new(held.into()) }
    }

    pub(super) fn note_use(&self, target: &ObjectVersion, restored_at: Option<Timestamp>) {
        if restored_at.is_some() {
            self.used.lock().insert(target.uid.clone());
        }
    }

    fn set_held(&self, kind: ChildKind, keys: Vec<ObjectKey>) {
        if let Some((holds, old)) = self.held.lock().get_mut(&kind) {
            old.iter().for_each(|key| _ = holds.set(key, false));
            keys.iter().for_each(|key| _ = holds.set(key, true));
            *old = keys;
        }
    }
}

impl Controller {
    pub(super) fn request_sweep(&self) {
        self.sweeps.enqueue(Singleton);
    }

    /// Marks the restored objects that the children of `ingress` refer to as used. The Ingress is
    /// being deleted, so they need not wait for it to be restored.
    pub(super) fn note_uses_of(&self, ingress: &ObjectKey) -> Result<(), CacheError> {
        let mut gateways = self.gateways.cache.list(&children_of(ingress))?;
        for routes in self.virtual_services.cache.list(&children_of(ingress))? {
            for (namespace, name) in routes.gateways.iter().filter_map(|it| it.split_once('/')) {
                gateways.extend(self.gateways.cache.named(&ObjectKey::new(namespace, name))?);
            }
        }
        let config = self.config.current()?;
        for gateway in &gateways {
            self.restored.note_use(&gateway.target, gateway.restored_at);
            for pods in config.iter().flat_map(|config| config.istio.all()) {
                let keys = credentials(gateway).map(|name| pods.service.sibling(name));
                for copy in keys.filter_map(|key| self.copies.cache.named(&key).ok()?) {
                    self.restored.note_use(&copy.target, copy.restored_at);
                }
            }
        }
        Ok(())
    }

    /// Deletes the unclaimed objects that no live object refers to. A broken Ingress or a user's
    /// own VirtualService makes no claim, but its routes must go on working.
    pub(super) async fn sweep(self: Arc<Self>, _: Singleton) -> anyhow::Result<Action> {
        if !self.writer.is_dry_run() {
            tokio::time::sleep(SWEEP_DELAY).await;
        }
        self.twins.ensure_oldest()?;
        if !self.claims.are_complete() || !self.outputs.leases(Class::Istio).is_available() {
            return Ok(Action::AwaitChange);
        }
        let of_gateways =
            self.delete_unused(ChildKind::Gateway, &self.gateways.cache, self.wildcards()?).await;
        let of_copies =
            self.delete_unused(ChildKind::Secret, &self.copies.cache, self.all_copies()?).await;
        let wait = of_gateways?.into_iter().chain(of_copies?).min();
        Ok(wait.map_or(Action::AwaitChange, Action::Requeue))
    }

    fn wildcards(&self) -> Result<Vec<Candidate>, CacheError> {
        let mut routes = Vec::new();
        for index in self.virtual_services.cache.keys() {
            if !ingress_in(&index).is_some_and(|ingress| self.claims.is_settled(ingress)) {
                routes.extend(self.virtual_services.cache.list(&index)?);
            }
        }
        let routed: HashSet<_> =
            routes.iter().flat_map(|routes| routes.wildcard_gateways()).collect();
        let wildcards = self.gateways.cache.all()?.into_iter().filter(|it| it.is_wildcard);
        let candidate = |gateway: Arc<Cached<CachedGateway>>| Candidate {
            target: gateway.target.clone(),
            is_named: routed.contains(gateway.target.key.name.as_str()),
            restored_at: gateway.restored_at,
        };
        Ok(wildcards.map(candidate).collect())
    }

    fn all_copies(&self) -> Result<Vec<Candidate>, CacheError> {
        let (gateways, cache) = (self.gateways.cache.all()?, &self.copies.cache);
        let served: HashSet<_> = gateways.iter().flat_map(|gateway| credentials(gateway)).collect();
        // Read one by one, so that an undecodable Secret does not fail the whole sweep.
        let copies = cache.keys().into_iter().filter_map(|key| {
            let key = key.as_name()?;
            let copy = cache.named(key).ok()??;
            let is_named = served.contains(&key.name);
            Some(Candidate { target: copy.target.clone(), is_named, restored_at: copy.restored_at })
        });
        Ok(copies.collect())
    }

    /// Tries to delete every unused candidate, even after one fails. Returns how long until the
    /// first restored object that was kept may be deleted.
    async fn delete_unused<P: Projection>(
        &self,
        kind: ChildKind,
        cache: &Cache<P>,
        candidates: Vec<Candidate>,
    ) -> anyhow::Result<Option<Duration>> {
        let (mut outcome, mut held, mut waits) = (Ok(()), Vec::new(), Vec::new());
        for candidate in candidates {
            let target = &candidate.target;
            // Claims are checked here, since one may have been added during the previous delete.
            if candidate.is_named || self.claims.is_claimed(kind, &target.key) {
                continue;
            }
            let was_used = self.restored.used.lock().contains(&target.uid);
            if let Some(wait) = candidate.time_to_hold(was_used, Timestamp::now()) {
                self.writer
                    .raise_event(
                        cache,
                        target,
                        &Warning::new(Holds::REASON, hold_note(kind, &target.key)),
                    )
                    .await;
                held.push(target.key.clone());
                waits.push(wait);
            } else {
                let deleted = self.writer.apply(cache, Change::Delete(target.clone())).await;
                if deleted.is_ok() {
                    self.restored.used.lock().remove(&target.uid);
                }
                outcome = outcome.and(deleted.map(drop));
            }
        }
        self.restored.set_held(kind, held);
        outcome.map(|()| waits.into_iter().min())
    }
}

/// The names of the Secrets that `gateway` serves.
fn credentials(gateway: &CachedGateway) -> impl Iterator<Item = &String> {
    let tls = gateway.servers.iter().map(|server| &server.tls);
    tls.flat_map(|tls| tls.credential_names.iter().chain([&tls.credential_name]))
}

fn hold_note(kind: ChildKind, ObjectKey { namespace, name }: &ObjectKey) -> String {
    let resource =
        if kind == ChildKind::Secret { "secret" } else { "gateways.networking.istio.io" };
    format!(
        "it was restored and no Ingress uses it yet, so it is kept for an hour; to delete it now, \
         run: kubectl -n {namespace} delete {resource} {name}"
    )
}
