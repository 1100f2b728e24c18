//! Warnings about an object, for the people who own it.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{self, ObjectReference};
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::PostParams;
use mc_core::names;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::debug;

use super::Writer;
use crate::cache::{Cache, Projection, Target};

/// How long an API server keeps an Event by default.
const EVENT_LIFETIME: Duration = Duration::from_secs(3600);

/// The API server refuses a longer note.
const NOTE_LIMIT: usize = 1024;

/// The Events raised within their lifetime, by name.
#[derive(Default)]
pub(super) struct Raised(Mutex<HashMap<String, Instant>>);

impl Raised {
    fn insert(&self, name: &str) -> bool {
        let mut raised = self.0.lock();
        if raised.get(name).is_some_and(|at| at.elapsed() < EVENT_LIFETIME) {
            return false;
        }
        // Only in place of growing, so that a flood of Events does not take quadratic time.
        if raised.len() == raised.capacity() {
            raised.retain(|_, at| at.elapsed() < EVENT_LIFETIME);
        }
        raised.insert(name.to_owned(), Instant::now());
        true
    }
}

impl Writer {
    /// Raises a Warning Event on `target`, once for as long as such an Event lives, and
    /// returns whether this was that once. Failing to raise it fails nothing else.
    pub async fn warn<P: Projection>(
        &self,
        cache: &Cache<P>,
        target: &Target,
        reason: &str,
        note: &str,
    ) -> bool {
        self.warn_beside(cache, None, target, reason, note).await
    }

    /// [`Writer::warn`] for an object in the cluster of `cache`, with this API version and kind
    /// in place of the cache's.
    pub async fn warn_beside<P: Projection>(
        &self,
        cache: &Cache<P>,
        kind: Option<(&str, &str)>,
        target: &Target,
        reason: &str,
        note: &str,
    ) -> bool {
        // Named after its content, the Event is not repeated by a restart or another replica.
        let digest = names::digest(&format!("{} {reason} {note}", target.uid));
        let name = format!("{}.{}", names::shorten(&target.key.name, 63), &digest[..16]);
        let new = self.0.raised.insert(&name);
        if !new || self.is_dry_run() {
            return new;
        }
        let namespace = Some(target.key.namespace.clone()).filter(|name| !name.is_empty());
        let home = namespace.clone().unwrap_or("default".to_owned());
        let (api_version, kind) = match kind {
            Some((api_version, kind)) => (Some(api_version.to_owned()), kind),
            None => {
                (cache.served().await.ok().map(|served| served.resource.api_version), cache.kind())
            }
        };
        let event = Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            regarding: Some(ObjectReference {
                api_version,
                kind: Some(kind.to_owned()),
                namespace,
                name: Some(target.key.name.clone()),
                uid: Some(target.uid.clone()),
                ..ObjectReference::default()
            }),
            type_: Some("Warning".to_owned()),
            action: Some("Reconcile".to_owned()),
            reason: Some(reason.to_owned()),
            note: Some(note[..note.floor_char_boundary(NOTE_LIMIT)].to_owned()),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(self.0.name.to_owned()),
            reporting_instance: Some(self.0.name.to_owned()),
            ..Event::default()
        };
        let (client, params) = (cache.client().clone(), PostParams::default());
        let create = async {
            match cache.is_remote() {
                // A role that is not ours may allow only the older API, which is another group.
                true => Api::namespaced(client, &home)
                    .create(&params, &in_older_api(event))
                    .await
                    .map(drop),
                false => Api::namespaced(client, &home).create(&params, &event).await.map(drop),
            }
        };
        if let Ok(Err(error)) = self.send("Event", "create", create).await {
            debug!(object = %target.key, %error, "did not raise an Event");
        }
        true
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
