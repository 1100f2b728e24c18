//! One run of one key: the reads, writes and reports that every kind shares.

use std::time::{Duration, Instant};

use anyhow::Context;
use mc_core::{ObjectKey, patch};
use mc_runtime::Holds;
use mc_runtime::cache::{Cache, Cached, Projection, Target};
use mc_runtime::queue::{Next, is_routine};
use mc_runtime::writer::{Change, WriteError};
use serde_json::Value;
use tracing::warn;

use crate::conversion::{Refusal, keys};
use crate::held::{Holder, Object, Objects};
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::key::{Key, Kind};
use crate::metrics;
use crate::syncer::Syncer;
use crate::tenants::{Note, Tenant};

/// How long a refused object waits before it is tried again: as long as it has been refused.
const RETRY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

/// Each is an Event, and one object can have a thousand bad addresses.
const MOST_REPORTS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Tenant,
    Super,
}

pub(crate) struct Run<'a> {
    pub syncer: &'a Syncer,
    pub tenant: &'a Tenant,
    pub key: &'a Key,
    /// The tenant's object, on which Events are raised.
    pub subject: Option<Target>,
    /// What the last run of the key left, and what this one will.
    earlier: Note,
    note: Note,
}

/// The super Namespace for one of a tenant's namespaces.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    Open,
    /// It is not there yet, or is on its way out.
    Closed,
    /// Somebody else has the name, and nothing in it may be touched.
    Foreign,
}

impl<'a> Run<'a> {
    pub(crate) fn begin(syncer: &'a Syncer, tenant: &'a Tenant, key: &'a Key) -> Self {
        let earlier = tenant.notes.of(key);
        let paused_until = earlier.paused_until.filter(|until| Instant::now() < *until);
        let note = Note { paused_until, ..Note::default() };
        Self { syncer, tenant, key, subject: None, earlier, note }
    }

    /// A refusal is the tenant's business: it becomes an Event there, and no error here.
    pub(crate) async fn finish(mut self, outcome: anyhow::Result<Next>) -> anyhow::Result<Next> {
        let outcome = match outcome {
            Err(error) => match self.refusal(&error) {
                Some(refusal) => {
                    self.warn(&refusal).await;
                    self.hold(&refusal.message);
                    Ok(Next::After(self.held_for().clamp(RETRY[0], RETRY[1])))
                }
                None => {
                    if !is_routine(&error) {
                        // If the tenant hangs, its other keys should not each wait to find out.
                        self.syncer.tenants.probe(self.tenant);
                    }
                    self.note.has_failed = true;
                    Err(error)
                }
            },
            done => done,
        };
        self.tenant.notes.set(self.key, self.note);
        outcome
    }

    /// What the tenant is told of `error`, if its object is the cause.
    pub(crate) fn refusal(&self, error: &anyhow::Error) -> Option<Refusal> {
        let Some(WriteError::Refused(_)) = error.downcast_ref() else {
            return error.downcast_ref().cloned();
        };
        let message = self
            .tenant
            .conversion
            .tenant_message(&format!("{error:#}"), &self.key.object.namespace);
        Some(Refusal {
            reason: if message.contains("cannot create") { "FailedCreate" } else { "FailedUpdate" },
            message,
        })
    }

    /// Notes why the object is not as it should be, for `status` and the metrics.
    pub(crate) fn hold(&mut self, why: &str) {
        let since = self.earlier.held.as_ref().map_or_else(Instant::now, |(since, _)| *since);
        self.note.held = Some((since, why.to_owned()));
    }

    /// Reports that `target` is kept although it looks unwanted. `why` has the way to release it.
    pub(crate) async fn hold_deletion(
        &mut self,
        cache: &Cache<impl Projection>,
        target: &Target,
        why: &str,
    ) {
        self.hold(why);
        self.note.is_deletion_held = true;
        if !self.earlier.is_deletion_held && !self.syncer.writer.is_dry_run() {
            let Key { tenant, kind, .. } = self.key;
            warn!(%tenant, %kind, object = %target.key, "not deleting: {why}");
        }
        self.syncer.writer.warn(cache, target, Holds::REASON, why).await;
    }

    /// Has [`Run::is_paused`] be true in the key's runs for this long.
    pub(crate) fn pause(&mut self, time: Duration) {
        self.note.paused_until = Some(Instant::now() + time);
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.note.paused_until.is_some()
    }

    pub(crate) fn held_for(&self) -> Duration {
        self.note.held.as_ref().map_or(Duration::ZERO, |(since, _)| since.elapsed())
    }

    pub(crate) async fn warn(&self, Refusal { reason, message }: &Refusal) {
        let (writer, Key { kind, .. }) = (&self.syncer.writer, self.key);
        writer.remark(&format!("{reason}: {}: {message}", self.key));
        let Some(subject) = &self.subject else { return };
        match kind {
            Kind::Pod => writer.warn(&self.tenant.pods, subject, reason, message).await,
            Kind::Namespace => writer.warn(&self.tenant.namespaces, subject, reason, message).await,
            Kind::Node | Kind::Lease | Kind::Event => {
                writer.warn(&self.tenant.nodes, subject, reason, message).await
            }
            _ => writer.warn(self.tenant.of(*kind), subject, reason, message).await,
        };
    }

    /// Reports what was left out of a copy, or kept in one against the rules.
    pub(crate) async fn report(&mut self, refusals: &[Refusal]) {
        for refusal in refusals.iter().take(MOST_REPORTS) {
            self.warn(refusal).await;
            self.hold(&refusal.message);
        }
    }

    /// The key that the copy has, or is filed under.
    pub(crate) fn copy_key(&self) -> ObjectKey {
        let Key { kind, object, .. } = self.key;
        ObjectKey::new(
            self.tenant.conversion.super_namespace(&object.namespace),
            kind.super_name(&object.name),
        )
    }

    /// Nothing is written into a super Namespace before this has said whose it is.
    pub(crate) async fn standing(&self) -> anyhow::Result<Standing> {
        let (namespace, homes) = (&self.key.object.namespace, &self.syncer.host.namespaces);
        let key = ObjectKey::cluster_scoped(self.tenant.conversion.super_namespace(namespace));
        let original = self.tenant.namespaces.get(&ObjectKey::cluster_scoped(namespace))?;
        Ok(match homes.get(&key)? {
            Some(home) if !home.is_for(self.tenant, namespace) => Standing::Foreign,
            Some(home)
                if !home.is_terminating
                    && original.is_some_and(|original| original.target.uid == home.uid) =>
            {
                Standing::Open
            }
            Some(_) => Standing::Closed,
            // A dry run shows what would follow the Namespace's creation.
            None if self.syncer.writer.is_dry_run() => {
                if homes.fetch(&key).await?.is_some() {
                    Standing::Foreign
                } else {
                    Standing::Open
                }
            }
            None => Standing::Closed,
        })
    }

    /// The caches hold only what is stamped, so something else may have the name that a copy
    /// needs. It is worth a look where a create has failed, or where none will be sent.
    pub(crate) fn should_look_live(&self) -> bool {
        self.earlier.has_failed || self.earlier.held.is_some() || self.syncer.writer.is_dry_run()
    }

    /// Whether a copy whose original the cache does not show is left to delete. The tenant must
    /// confirm that the original is gone.
    pub(crate) async fn is_orphan(
        &self,
        originals: &Cache<impl Projection>,
        copy: &Object,
    ) -> anyhow::Result<bool> {
        Ok(!copy.is_terminating()
            && !self.tenant.conversion.settings.spares(copy)
            && !self.exists(originals, copy.annotation(keys::UID)).await?)
    }

    /// Deletes a copy for which [`Run::is_orphan`] is true.
    pub(crate) async fn delete_orphan<P: Projection>(
        &mut self,
        copies: &Cache<P>,
        copy: &Object,
    ) -> anyhow::Result<()> {
        let target = copy.target.clone();
        let delete = if self.key.kind == Kind::Pod {
            Change::DeleteWithin(target, 30)
        } else {
            Change::Delete(target)
        };
        self.write(Side::Super, copies, delete).await?;
        metrics::REMEDIES
            .with_label_values(&[format!(
                "DeletedOrphanSuperControlPlane{}",
                self.key.kind.plural()
            )])
            .inc();
        Ok(())
    }

    /// Whether the tenant's API server has the key's object, with this uid.
    pub(crate) async fn exists(
        &self,
        originals: &Cache<impl Projection>,
        uid: &str,
    ) -> anyhow::Result<bool> {
        let live = originals.fetch(&self.key.object).await?;
        let exists = live.is_some_and(|live| live.target.uid == uid);
        // Asked afterwards, this also vouches for the answer before it.
        if !exists {
            self.tenant.identity.confirm().await?;
        }
        Ok(exists)
    }

    pub(crate) async fn create<P: Projection>(
        &mut self,
        side: Side,
        cache: &Cache<P>,
        change: Change,
    ) -> anyhow::Result<Option<Cached<P>>> {
        if side == Side::Super && self.syncer.writer.is_dry_run() && self.note.held.is_none() {
            self.hold("it has no copy yet; if that lasts, its Events say why");
        }
        self.write(side, cache, change).await
    }

    /// Patches `object` into `wanted`: first all but its status, then that, unless it is `Null`.
    /// Labels and annotations that others have written are not removed.
    pub(crate) async fn converge<P: Holder>(
        &mut self,
        side: Side,
        cache: &Cache<P>,
        object: &mut Object,
        mut wanted: Value,
    ) -> anyhow::Result<()> {
        match side {
            Side::Super => object.foreign.add_to(&mut wanted),
            Side::Tenant if drops_keys(object, &wanted) => {
                cache.foreign_keys(&object.target.key).await?.add_to(&mut wanted)
            }
            Side::Tenant => {}
        }
        let status = wanted.at_mut("status").map(Value::take).unwrap_or_default();
        let held_status = object.json.at_mut("status").map(Value::take).unwrap_or_default();
        let patch = patch::difference(&object.json, &wanted);
        object.json.set("status", held_status);
        if let Some(patch) = patch {
            let change = Change::Patch(object.target.clone(), patch);
            self.patch(side, cache, &mut object.target, change).await?;
        }
        if !status.is_null() {
            if let Some(patch) = patch::difference(&object["status"], &status) {
                let change = Change::PatchStatus(object.target.clone(), patch);
                self.patch(side, cache, &mut object.target, change).await?;
            }
            object.json.set("status", status);
        }
        wanted.set("status", object.json.at_mut("status").map(Value::take));
        object.json = wanted;
        Ok(())
    }

    /// Sends `change`, and moves `target` on to the version that it leaves.
    pub(crate) async fn patch<P: Projection>(
        &self,
        side: Side,
        cache: &Cache<P>,
        target: &mut Target,
        change: Change,
    ) -> anyhow::Result<()> {
        if let Some(written) = self.write(side, cache, change).await? {
            *target = written.target;
        }
        Ok(())
    }

    /// Binds the tenant's `pod`. The reply is not the pod, so the cache shows it unbound for a while.
    pub(crate) async fn bind(&mut self, pod: &Target, binding: Value) -> anyhow::Result<()> {
        if self.earlier.bound.as_ref() != Some(pod) {
            self.syncer.writer.post(&self.tenant.pods, &pod.key, "binding", binding).await?;
        }
        self.note.bound = Some(pod.clone());
        Ok(())
    }

    pub(crate) async fn write<P: Projection>(
        &self,
        side: Side,
        cache: &Cache<P>,
        change: Change,
    ) -> anyhow::Result<Option<Cached<P>>> {
        let operation = match change {
            Change::Create(_) | Change::CreateWhole(_) => "pod_add",
            Change::Delete(_) | Change::DeleteWithin(..) => "pod_delete",
            _ => "pod_update",
        };
        let began = Instant::now();
        let written = self.syncer.writer.apply(cache, change).await;
        let code = match written.as_ref().map_err(|error| error.downcast_ref()) {
            Ok(_) => "OK",
            Err(Some(WriteError::Refused(_))) => "BadRequest",
            Err(_) => "Error",
        };
        metrics::count_write(self.key, side, operation, code, began.elapsed());
        written.context(if side == Side::Super { "in the super cluster" } else { "in the tenant" })
    }

    /// The tenant's object of this key, which Events are then raised on.
    pub(crate) fn original<P: Holder>(
        &mut self,
        originals: &Cache<P>,
    ) -> anyhow::Result<Option<Object>> {
        let original = originals.find(&self.key.object)?;
        self.subject = original.as_ref().map(|original| original.target.clone());
        Ok(original)
    }
}

/// For the name that a copy needs, where something else has it.
pub(crate) fn name_taken() -> Refusal {
    Refusal { reason: "NameTaken", message: "the super cluster has something else of this name, which is left alone; choose another name".to_owned() }
}

/// Whether `wanted` lacks a label or annotation of `object` that somebody else may have written.
fn drops_keys(object: &Value, wanted: &Value) -> bool {
    [LABELS, ANNOTATIONS].iter().any(|map| {
        object.entries(map).any(|(key, _)| wanted.at(map)[key].is_null() && !keys::is_ours(key))
    })
}
