//! A watch that begins with no list, and carries only metadata. kube's watcher always lists,
//! and a list of all Secrets can weigh hundreds of megabytes.

use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use kube::Client;
use kube::api::{ListParams, ObjectList, WatchEvent, WatchParams};
use kube::core::Request;
use kube::runtime::watcher::Event;
use serde::de::IgnoredAny;
use tokio::time::timeout;

use super::RawObject;
use crate::connect::in_time;

/// kube asks the server to end a watch after 290 s, so a watch that is silent for longer has hung.
const IDLE_LIMIT: Duration = Duration::from_secs(295);

struct Changes {
    client: Client,
    requests: Request,
    /// Where to resume; `None` at first.
    version: Option<String>,
    open: Option<BoxStream<'static, kube::Result<WatchEvent<RawObject>>>>,
}

/// Streams the changes from now on, with deletions as `Apply` too. The first event is `InitDone`,
/// which means that anything may have changed before it.
pub(super) fn changes(
    client: Client,
    requests: Request,
) -> impl Stream<Item = kube::Result<Event<RawObject>>> {
    let changes = Changes { client, requests, version: None, open: None };
    stream::unfold(changes, |mut changes| async { Some((changes.next().await, changes)) })
}

impl Changes {
    async fn next(&mut self) -> kube::Result<Event<RawObject>> {
        loop {
            let Some(version) = &self.version else {
                self.version = Some(self.current_version().await?);
                return Ok(Event::InitDone);
            };
            let mut open = match self.open.take() {
                Some(open) => open,
                None => {
                    let request = self.requests.watch_metadata(&WatchParams::default(), version);
                    let request = request.map_err(kube::Error::BuildRequest)?;
                    self.client.request_events(request).await?.boxed()
                }
            };
            let Ok(Some(event)) = timeout(IDLE_LIMIT, open.next()).await else { continue };
            match event? {
                WatchEvent::Added(object)
                | WatchEvent::Modified(object)
                | WatchEvent::Deleted(object) => {
                    self.version = Some(object.meta.resource_version.clone());
                    self.open = Some(open);
                    return Ok(Event::Apply(object));
                }
                WatchEvent::Bookmark(bookmark) => {
                    self.version = Some(bookmark.metadata.resource_version);
                    self.open = Some(open);
                }
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            }
        }
    }

    async fn current_version(&mut self) -> kube::Result<String> {
        let request = self.requests.list_metadata(&ListParams::default().limit(1));
        let request = request.map_err(kube::Error::BuildRequest)?;
        let list: ObjectList<IgnoredAny> = in_time(self.client.request(request)).await?;
        Ok(list.metadata.resource_version.unwrap_or_default())
    }
}
