//! Warnings about an object, for the people who own it.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{self, ObjectReference};
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::PostParams;
use mc_core::{Warning, names};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::Writer;
use crate::cache::{AnyCache, Cache, ObjectVersion, Projection, Source};

/// How long an API server keeps an Event by default.
const EVENT_LIFETIME: Duration = Duration::from_secs(3600);

/// The API server refuses a longer note.
const NOTE_LIMIT: usize = 1024;

/// The Events raised within their lifetime, by name.
#[derive(Default)]
pub(super) struct Raised(Mutex<HashMap<String, Record>>);

struct Record {
    at: Instant,
    is_lost: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Turn {
    First,
    /// The previous attempt to send the Event failed.
    Again,
}

impl Raised {
    /// Records an attempt to send the Event `name`. `None` if it need not be sent.
    fn claim(&self, name: &str) -> Option<Turn> {
        let mut raised = self.0.lock();
        if let Some(known) = raised.get_mut(name).filter(|it| it.at.elapsed() < EVENT_LIFETIME) {
            return std::mem::take(&mut known.is_lost).then_some(Turn::Again);
        }
        // Prune only when the map is full, so that a flood of Events does not take quadratic time.
        if raised.len() == raised.capacity() {
            raised.retain(|_, record| record.at.elapsed() < EVENT_LIFETIME);
        }
        raised.insert(name.to_owned(), Record { at: Instant::now(), is_lost: false });
        Some(Turn::First)
    }

    fn note_loss(&self, name: &str) {
        self.0.lock().get_mut(name).into_iter().for_each(|record| record.is_lost = true);
    }
}

impl Writer {
    /// Raises `warning` as an Event on `target`, and logs it if it is new. Returns whether it is.
    pub async fn warn<P: Projection>(
        &self,
        cache: &Cache<P>,
        target: &ObjectVersion,
        warning: &Warning,
    ) -> bool {
        let is_new = self.raise_event(cache, target, warning).await;
        if is_new {
            warn!(kind = cache.kind(), object = %target.key, reason = warning.reason, "{warning}");
        }
        is_new
    }

    /// Raises `warning` as an Event on `target`, once for as long as such an Event lives. Returns
    /// whether it is new. A failure to raise it fails nothing else, and the next call tries again
    /// unless the server has rejected the Event.
    pub async fn raise_event<P: Projection>(
        &self,
        cache: &Cache<P>,
        target: &ObjectVersion,
        warning: &Warning,
    ) -> bool {
        self.raise_event_on(cache, None, target, warning).await
    }

    /// [`Writer::raise_event`] for an object of another kind in the cluster of `cache`. `kind`
    /// gives its API version and kind, and defaults to the cache's.
    pub async fn raise_event_on<P: Projection>(
        &self,
        cache: &Cache<P>,
        kind: Option<(&str, &str)>,
        target: &ObjectVersion,
        warning: &Warning,
    ) -> bool {
        Box::pin(self.raise(AnyCache::source(cache), kind, target, warning)).await
    }

    pub(super) async fn raise(
        &self,
        source: &Source,
        kind: Option<(&str, &str)>,
        target: &ObjectVersion,
        Warning { reason, message: note }: &Warning,
    ) -> bool {
        // Named after its content, the Event is not repeated by a restart or another replica.
        let digest = names::digest(&format!("{} {reason} {note}", target.uid));
        let name = format!("{}.{}", names::shorten(&target.key.name, 63), &digest[..16]);
        let Some(turn) = self.0.raised.claim(&name) else { return false };
        if self.is_dry_run() {
            return true;
        }
        let namespace = Some(target.key.namespace.clone()).filter(|name| !name.is_empty());
        let event_namespace = namespace.clone().unwrap_or("default".to_owned());
        let (api_version, kind) = match kind {
            Some((api_version, kind)) => (Some(api_version.to_owned()), kind.to_owned()),
            None => match source.served().await {
                Ok(served) => (Some(served.resource.api_version), served.resource.kind),
                Err(_) => (None, source.kind().to_owned()),
            },
        };
        let event = Event {
            metadata: ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() },
            regarding: Some(ObjectReference {
                api_version,
                kind: Some(kind.clone()),
                namespace,
                name: Some(target.key.name.clone()),
                uid: Some(target.uid.clone()),
                ..ObjectReference::default()
            }),
            type_: Some("Warning".to_owned()),
            action: Some("Reconcile".to_owned()),
            reason: Some((*reason).to_owned()),
            note: Some(note[..note.floor_char_boundary(NOTE_LIMIT)].to_owned()),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(self.0.name.to_owned()),
            reporting_instance: Some(self.0.name.to_owned()),
            ..Event::default()
        };
        let (client, params) = (source.client.clone(), PostParams::default());
        let create = async {
            match source.is_remote() {
                // A remote cluster's role may allow only core/v1 Events, and not `events.k8s.io`.
                true => Api::namespaced(client, &event_namespace)
                    .create(&params, &in_older_api(event))
                    .await
                    .map(drop),
                false => Api::namespaced(client, &event_namespace)
                    .create(&params, &event)
                    .await
                    .map(drop),
            }
        };
        match self.send("Event", "create", create).await {
            Ok(Ok(())) => {}
            Ok(Err(kube::Error::Api(status))) if !matches!(status.code, 401 | 429 | 500..) => {
                debug!(object = %target.key, cause = status.message, "did not raise an Event");
            }
            _ => self.0.raised.note_loss(&name),
        }
        turn == Turn::First
    }
}

fn in_older_api(event: Event) -> v1::Event {
    v1::Event {
        metadata: event.metadata,
        involved_object: event.regarding.unwrap_or_default(),
        type_: event.type_,
        action: event.action,
        reason: event.reason,
        message: event.note,
        event_time: event.event_time,
        reporting_component: event.reporting_controller,
        reporting_instance: event.reporting_instance,
        ..v1::Event::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_event_is_sent_again_only_if_it_was_lost_or_has_expired() {
        let raised = Raised::default();
        assert_eq!([raised.claim("a"), raised.claim("a")], [Some(Turn::First), None]);
        raised.note_loss("a");
        assert_eq!([raised.claim("a"), raised.claim("a")], [Some(Turn::Again), None]);
        tokio::time::advance(EVENT_LIFETIME).await;
        assert_eq!(raised.claim("a"), Some(Turn::First));
    }
}
