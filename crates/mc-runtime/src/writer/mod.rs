//! The only code that changes anything.

mod batch;
mod change;
mod damper;
mod events;
mod gate;
mod preview;

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use kube::api::PostParams;
use mc_core::{ObjectKey, Warning};
use serde_json::{Value, json};
use tracing::{debug, warn};

pub use self::change::Change;
use self::damper::{Attempt, Damper, Repeat};
pub(crate) use self::gate::WriteGate;
use self::preview::Preview;
use crate::cache::{AnyCache, Cache, Cached, ObjectVersion, Projection, RawObject, Source};
use crate::connect::{explain, is_denied};
pub use crate::error::{Rejection, WriteError, is_denied_by_webhook, is_too_large};
use crate::health::Health;
use crate::metrics;

/// Stands for the uid and version of an object that only a dry run has created.
const UNASSIGNED: &str = "(set on creation)";

/// How long a denied write keeps the process unready. It exceeds a queue's longest backoff, so a
/// write that is still denied renews it.
const DENIAL_LIFETIME: Duration = Duration::from_secs(45);

/// Sends writes while this process leads, each under a deadline, and counts them. In a dry
/// run it prints them instead.
#[derive(Clone)]
pub struct Writer(Arc<Shared>, Authority);

#[derive(Clone, Copy)]
enum Authority {
    Lease,
    /// Standbys may write too. Each write's precondition keeps the replicas from clashing.
    AnyReplica,
}

struct Shared {
    name: &'static str,
    health: Health,
    gate: WriteGate,
    raised: events::Raised,
    damper: Damper,
    /// Present in a dry run.
    preview: Option<Preview>,
}

/// What a change has left of its object.
enum Applied {
    Gone,
    /// The change would have had no effect on this cached version.
    Unchanged(ObjectVersion),
    /// In a dry run.
    Planned(RawObject),
    Written(RawObject),
}

/// A write to something other than Kubernetes; see [`Writer::external`].
#[derive(Clone, Copy)]
pub struct External<'a> {
    /// What is written to, from a small closed set: it labels a metric.
    pub kind: &'static str,
    /// The operation. It labels a metric too, so it also comes from a small closed set.
    pub verb: &'static str,
    /// The name of the thing that is written, for logs and diffs.
    pub name: &'a str,
    /// Its state before and after, `Null` for absent. Called only in a dry run.
    pub states: &'a (dyn Fn() -> [Value; 2] + Sync),
}

impl Writer {
    pub(crate) fn new(name: &'static str, health: Health, dry_run: bool) -> Self {
        let (gate, raised, damper) = Default::default();
        let preview = dry_run.then(Preview::default);
        Self(Arc::new(Shared { name, health, gate, raised, damper, preview }), Authority::Lease)
    }

    /// A writer that standbys may use too. Its writes must be safe to race with another replica's.
    #[must_use]
    pub fn without_lease(&self) -> Self {
        Self(Arc::clone(&self.0), Authority::AnyReplica)
    }

    /// Whether changes are only printed.
    pub fn is_dry_run(&self) -> bool {
        self.0.preview.is_some()
    }

    /// Makes `change` to an object of `cache`'s kind, and shows it in `cache` at once.
    /// Returns the object as it is now, or in a dry run would be. `None` after a delete, and
    /// in a dry run after a patch to an object that was only planned.
    ///
    /// A patch that had no effect last time is not sent again, and leaves the object as it is.
    /// A write that others keep undoing is [slowed down](WriteError::Damped).
    ///
    /// # Errors
    ///
    /// A [`WriteError`], or a [`CacheError`](crate::cache::CacheError) if the kind is not served.
    pub async fn apply<P: Projection>(
        &self,
        cache: &Cache<P>,
        change: Change,
    ) -> anyhow::Result<Option<Cached<P>>> {
        Ok(match self.make(cache, change).await? {
            Applied::Gone => None,
            Applied::Unchanged(target) => cache.version(&target),
            Applied::Planned(object) => Some(cache.project(object)?),
            Applied::Written(object) => Some(cache.project_written(object)?),
        })
    }

    /// Boxed, or every reconcile would hold the room for each write that it might make.
    fn make<'a>(
        &'a self,
        cache: &'a dyn AnyCache,
        change: Change,
    ) -> BoxFuture<'a, anyhow::Result<Applied>> {
        Box::pin(async move {
            let (source, stays) = (cache.source(), change.deleted_object().is_none());
            if !stays && source.is_relisting() {
                let why = "nothing is deleted until every cache has listed again after an outage";
                return Err(WriteError::Stale(why.to_owned()).into());
            }
            if self.is_dry_run() {
                let object = self.dry_run(source, change).await?;
                return Ok(object.filter(|_| stays).map_or(Applied::Gone, Applied::Planned));
            }
            let attempt = Attempt::new(source.owner(), cache.epoch(), source.kind(), &change);
            if let Some(unchanged) = self.damp(cache, &change, &attempt).await? {
                return Ok(Applied::Unchanged(unchanged));
            }
            let object = self.write(cache, &change).await?;
            // A patch that removes the last finalizer deletes the object, and leaves no version.
            let left = object
                .as_ref()
                .filter(|object| object.meta.deletion_timestamp.is_none() || lingers(object));
            let left = left.map(|object| object.meta.target());
            self.0.damper.record(&attempt, left.as_ref());
            Ok(object.filter(|_| stays).map_or(Applied::Gone, Applied::Written))
        })
    }

    /// Sends `body` to a subresource of the object `key`, such as a pod's `binding`, and returns
    /// the reply, which no cache takes in. `None` in a dry run.
    ///
    /// # Errors
    ///
    /// As for [`Writer::apply`].
    pub async fn post<P: Projection>(
        &self,
        cache: &Cache<P>,
        key: &ObjectKey,
        subresource: &'static str,
        body: Value,
    ) -> anyhow::Result<Option<Value>> {
        self.post_to(AnyCache::source(cache), key, subresource, body).await
    }

    async fn post_to(
        &self,
        source: &Source,
        key: &ObjectKey,
        subresource: &'static str,
        body: Value,
    ) -> anyhow::Result<Option<Value>> {
        let kind = source.kind();
        if self.is_dry_run() {
            self.show(kind, &format!("{key}/{subresource}"), Value::Null, body);
            return Ok(None);
        }
        let requests = source.served().await?.requests(&key.namespace);
        let request = requests.create_subresource(
            subresource,
            &key.name,
            &PostParams::default(),
            body.to_string().into_bytes(),
        )?;
        debug!(kind, object = %key, verb = subresource, "writing");
        let reply = self.send(kind, subresource, source.client.request(request)).await?;
        Ok(Some(reply.map_err(|error| {
            WriteError::of_call(
                &format!("create a {subresource} for"),
                format!("{kind} {key}"),
                error,
            )
        })?))
    }

    /// In a dry run, prints something that a person should know, once. `diff` counts it as a change.
    pub fn print_note(&self, text: &str) {
        self.0.preview.iter().for_each(|preview| preview.print_note(text));
    }

    /// Has a dry run print nothing, for a command that only wants to know what it finds.
    pub fn quiet(&self) {
        self.0.preview.iter().for_each(Preview::quiet);
    }

    /// Runs `write` under the same rules as a Kubernetes write. Returns `None` in a dry run.
    ///
    /// # Errors
    ///
    /// Those of `write`, and a [`WriteError`] if it was not allowed or took too long.
    pub async fn external<T, E: From<WriteError>>(
        &self,
        change: External<'_>,
        write: impl Future<Output = Result<T, E>>,
    ) -> Result<Option<T>, E> {
        if self.is_dry_run() {
            let [before, after] = (change.states)();
            self.show(change.kind, change.name, before, after);
            return Ok(None);
        }
        debug!(kind = change.kind, object = change.name, verb = change.verb, "writing");
        self.send(change.kind, change.verb, write).await?.map(Some)
    }

    pub(crate) fn gate(&self) -> &WriteGate {
        &self.0.gate
    }

    pub(crate) fn has_previewed(&self) -> bool {
        self.0.preview.as_ref().is_some_and(Preview::has_shown)
    }

    /// Reports a write that keeps being dropped or reverted. Returns the cached version if sending
    /// `change` again would have no effect.
    async fn damp(
        &self,
        cache: &dyn AnyCache,
        change: &Change,
        attempt: &Attempt,
    ) -> Result<Option<ObjectVersion>, WriteError> {
        let Some(repeat) = self.0.damper.check(attempt) else { return Ok(None) };
        let (kind, key, is_status) =
            (cache.source().kind(), change.key(), matches!(change, Change::PatchStatus(..)));
        let note = repeat.note(change);
        // No Event for version skew: such a cluster drops fields of every status, with no remedy.
        let is_version_skew = repeat == Repeat::Ineffective && is_status;
        if let Some(target) = change.patched().filter(|_| !is_version_skew) {
            self.raise(cache.source(), None, target, &Warning::new(damper::REVERTED, &note)).await;
        }
        let count = || metrics::DAMPED_WRITES.with_label_values(&[kind]).inc();
        match repeat {
            Repeat::Ineffective => {
                if self.0.damper.should_log(kind) {
                    warn!(kind, object = %key, "{note}");
                }
                Ok(change
                    .patched()
                    .filter(|target| cache.has_version(target))
                    .cloned()
                    .inspect(|_| count()))
            }
            Repeat::Undone { is_paused: false } => Ok(None),
            Repeat::Undone { is_paused: true } => {
                count();
                Err(WriteError::Damped(format!("{kind} {key}: {note}")))
            }
        }
    }

    async fn write(
        &self,
        cache: &dyn AnyCache,
        change: &Change,
    ) -> anyhow::Result<Option<RawObject>> {
        let source = cache.source();
        let (kind, verb, epoch) = (source.kind(), change.verb(), cache.epoch());
        let served = source.served().await?;
        debug!(kind, object = %change.key(), verb, "writing");
        let reply = self.send(kind, verb, change.send(&source.client, &served)).await?;

        let permission = format!("permission to {verb} {kind}");
        match &reply {
            _ if source.is_remote() => {}
            Err(error) if is_denied(error) => {
                self.0.health.set_unready_for(&permission, &explain(error), DENIAL_LIFETIME);
            }
            _ => self.0.health.set_ready(&permission),
        }
        match (change.deleted_object(), reply) {
            (Some(target), Ok(object)) if !lingers(&object) => cache.remember_delete(target),
            (Some(target), Err(kube::Error::Api(status))) if status.code == 404 => {
                cache.remember_delete(target);
            }
            (_, Ok(object)) => {
                cache.remember_write(epoch, object.clone());
                return Ok(Some(object));
            }
            (_, Err(error)) => {
                return Err(
                    WriteError::of_call(verb, format!("{kind} {}", change.key()), error).into()
                );
            }
        }
        Ok(None)
    }

    async fn send<T, E>(
        &self,
        kind: &str,
        verb: &str,
        write: impl Future<Output = Result<T, E>>,
    ) -> Result<Result<T, E>, WriteError> {
        let outcome = match self.1 {
            Authority::Lease => self.0.gate.guard(write).await,
            Authority::AnyReplica => gate::under_deadline(write).await,
        };
        if !matches!(outcome, Err(WriteError::NotLeader)) {
            let result = if matches!(outcome, Ok(Ok(_))) { "ok" } else { "error" };
            metrics::WRITES.with_label_values(&[kind, verb, result]).inc();
        }
        outcome
    }

    /// Prints `change`, and returns the object that it would leave. The cache keeps showing
    /// the real one.
    async fn dry_run(&self, source: &Source, change: Change) -> anyhow::Result<Option<RawObject>> {
        let key = change.key();
        let before = match &change {
            Change::Create(_) | Change::CreateStrict(_) => Value::Null,
            // The object was only created in this dry run, so there is no live one to diff against.
            Change::Patch(target, _) | Change::PatchStatus(target, _)
                if target.uid == UNASSIGNED =>
            {
                return Ok(None);
            }
            _ => source.get(&key).await?.unwrap_or_default(),
        };
        let mut after = before.clone();
        match change {
            Change::Create(object) | Change::CreateStrict(object) => after = object,
            Change::Patch(_, patch) | Change::PatchSubresource(_, _, patch) => {
                json_patch::merge(&mut after, &patch)
            }
            Change::PatchStatus(_, status) => {
                json_patch::merge(&mut after, &json!({"status": status}))
            }
            Change::Delete(_) | Change::DeleteWithGracePeriod(..) => after = Value::Null,
        }
        self.show(source.kind(), &key.to_string(), before.clone(), after.clone());
        if before.is_null() {
            let assigned = json!({"uid": UNASSIGNED, "resourceVersion": UNASSIGNED});
            json_patch::merge(&mut after, &json!({"metadata": assigned}));
        }
        Ok(serde_json::from_str(&after.to_string())?)
    }

    fn show(&self, kind: &str, name: &str, before: Value, after: Value) {
        if let Some(preview) = &self.0.preview {
            preview.print(&preview.diff(kind, name, before, after).unwrap_or_default());
        }
    }
}

/// Whether the reply to a delete is an object that finalizers or a grace period keep. A Namespace
/// has its finalizers in its spec, and no grace period.
fn lingers(RawObject { meta, .. }: &RawObject) -> bool {
    !meta.finalizers.is_empty()
        || (meta.deletion_timestamp.is_some() && meta.deletion_grace_period_seconds != Some(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminating_object_lingers_and_a_removed_one_does_not() {
        let at = "2026-01-01T00:00:00Z";
        for (metadata, expected) in [
            (json!({}), false),
            (json!({"deletionTimestamp": at, "deletionGracePeriodSeconds": 0}), false),
            (json!({"deletionTimestamp": at, "deletionGracePeriodSeconds": 30}), true),
            (json!({"deletionGracePeriodSeconds": 0, "finalizers": ["a/b"]}), true),
            (json!({"deletionTimestamp": at}), true),
        ] {
            let reply = serde_json::from_str(&json!({"metadata": metadata}).to_string()).unwrap();
            assert_eq!(lingers(&reply), expected, "{metadata}");
        }
    }
}
