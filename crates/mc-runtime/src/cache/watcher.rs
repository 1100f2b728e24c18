//! Lists a kind and then watches it.
//!
//! kube's watcher resumes a watch on whatever server answers. An API server whose etcd was restored
//! or wiped accepts a version that it has not reached, and then stays silent. So this one resumes a
//! watch only if there was no outage and the server has reached our version. Otherwise it yields a
//! 410, and the cache relists.
//!
//! A list is streamed where the server can do that, and otherwise read in pages.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use http_body_util::BodyExt;
use kube::api::{ListParams, ObjectList, WatchEvent, WatchParams};
use kube::client::Body;
use kube::core::{Request, Status};
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep_until, timeout};

use super::RawObject;
use super::pages::{Pager, refusal};
use super::source::Source;
use crate::connect::{in_time, too_large};

/// The reason of the 410 that is yielded when the server may have been restored.
pub(super) const RESTORED: &str = "MayBeRestored";

/// A page is held whole while it is decoded, so small pages keep the peak memory low.
pub(super) const PAGE_SIZE: u32 = 100;

/// etcd counts all remaining objects for each page, so small objects come in larger pages.
const METADATA_PAGE_SIZE: u32 = 500;

/// A watch that ends cleanly is opened again with no backoff, and a server may end each at once.
const BETWEEN_WATCHES: Duration = Duration::from_millis(250);

/// kube asks the server to end a watch after 290 s, so a watch that is silent for longer has hung.
const IDLE_LIMIT: Duration = Duration::from_secs(295);

/// A streamed list that is silent for this long is given up for pages. A proxy may be holding it back.
const STREAM_IDLE_LIMIT: Duration = Duration::from_secs(10);

/// Annotates the bookmark that ends a streamed list.
const END_OF_LIST: &str = "k8s.io/initial-events-end";

/// A server sends a bookmark two seconds before a watch ends, so this is the shortest watch that gets one.
const CATCH_UP_SECONDS: u32 = 3;

/// Most names are those of kube's watcher. A list is `Init`, its objects, and `InitDone`.
pub(super) enum Event {
    /// The server has forgotten our version, and shows no sign of a restore. A list follows.
    Expired,
    Init,
    InitApply(RawObject),
    InitDone,
    Apply(RawObject),
    Delete(RawObject),
    /// The watch has reached the version that the server had when the source was asked to catch up.
    CaughtUp,
}

/// How a watch begins.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    WithList,
    /// With a bare `InitDone`, and then with metadata alone. A list of all Secrets can weigh
    /// hundreds of megabytes.
    Now,
}

pub(super) type Events = BoxStream<'static, kube::Result<Event>>;

/// It goes on after an error: a list begins again, and a watch is resumed.
pub(super) fn watcher(source: Arc<Source>, requests: Request, start: Start) -> Events {
    let metadata_only = source.watch.metadata_only || start == Start::Now;
    let watcher = Box::new(Watcher {
        pager: Pager::new(if metadata_only { METADATA_PAGE_SIZE } else { PAGE_SIZE }),
        state: State::Unlisted,
        version: String::new(),
        since_list: SinceList::Nothing,
        may_stream: true,
        goal: None,
        next_watch: Instant::now(),
        source,
        requests,
        start,
        metadata_only,
    });
    stream::unfold(watcher, |mut watcher| async { Some((watcher.next().await, watcher)) }).boxed()
}

struct Watcher {
    source: Arc<Source>,
    requests: Request,
    start: Start,
    metadata_only: bool,
    pager: Pager,
    state: State,
    /// Where a watch begins.
    version: String,
    since_list: SinceList,
    /// Whether no streamed list has failed yet.
    may_stream: bool,
    /// The version that a watch which may lag has to reach.
    goal: Option<u64>,
    next_watch: Instant,
}

enum State {
    Unlisted,
    /// `Init` has been yielded, and nothing asked yet.
    Begun,
    /// A watch that is still sending the objects that exist.
    Streaming(Body),
    /// The rest of a page, and the token of the next.
    Listing(std::vec::IntoIter<RawObject>, Option<String>),
    Closed,
    Open(Body),
}

/// What has happened since the last list.
#[derive(Clone, Copy, PartialEq)]
enum SinceList {
    Nothing,
    Watches,
    /// The server was unavailable. It may have been restored, and have passed our version again.
    Outage,
}

impl Watcher {
    /// The calls are boxed, so that a watch that waits does not hold the room for them.
    async fn next(&mut self) -> kube::Result<Event> {
        loop {
            match &mut self.state {
                State::Unlisted if self.start == Start::Now => {
                    self.version = Box::pin(self.current_version()).await?;
                    self.state = State::Closed;
                    return Ok(Event::InitDone);
                }
                State::Unlisted => {
                    (self.state, self.goal) = (State::Begun, None);
                    self.source.may_lag.send_replace(false);
                    self.source.objects.store(0, Ordering::Relaxed);
                    self.pager.begin_list();
                    return Ok(Event::Init);
                }
                State::Begun => {
                    self.state = State::Unlisted;
                    self.state = Box::pin(self.begin_list()).await?;
                }
                State::Streaming(events) => {
                    match timeout(STREAM_IDLE_LIMIT, next_event(events)).await {
                        Ok(Ok(Some(WatchEvent::Added(object)))) => {
                            self.count(1);
                            return Ok(Event::InitApply(object));
                        }
                        Ok(Ok(Some(WatchEvent::Bookmark(bookmark))))
                            if bookmark.metadata.annotations.contains_key(END_OF_LIST) =>
                        {
                            self.version = bookmark.metadata.resource_version;
                            self.since_list = SinceList::Watches;
                            self.state = State::Open(std::mem::replace(events, Body::empty()));
                            return Ok(Event::InitDone);
                        }
                        Ok(Ok(Some(WatchEvent::Bookmark(_)))) => {}
                        Ok(Err(error)) if too_large(&error).is_some() => {
                            self.state = State::Unlisted;
                            return Err(error);
                        }
                        // Whatever else is wrong, the pages either work or say so.
                        _ => (self.state, self.may_stream) = (State::Unlisted, false),
                    }
                }
                State::Listing(objects, next_page) => {
                    if let Some(object) = objects.next() {
                        self.count(1);
                        return Ok(Event::InitApply(object));
                    }
                    let Some(token) = next_page.take() else {
                        (self.state, self.since_list) = (State::Closed, SinceList::Nothing);
                        return Ok(Event::InitDone);
                    };
                    self.state = State::Unlisted;
                    self.state = Box::pin(self.page(Some(token))).await?;
                }
                State::Closed => self.state = Box::pin(self.open()).await?,
                State::Open(_) if self.goal.is_some() && self.goal <= self.version.parse().ok() => {
                    self.goal = None;
                    self.source.may_lag.send_replace(false);
                    return Ok(Event::CaughtUp);
                }
                State::Open(events) => {
                    let mut may_lag = self.source.may_lag.subscribe();
                    let limit = match self.goal {
                        Some(_) => Duration::from_secs(CATCH_UP_SECONDS.into()),
                        None => IDLE_LIMIT,
                    };
                    let read = tokio::select! {
                        biased;
                        _ = may_lag.wait_for(|it| *it), if self.goal.is_none() => Ok(None),
                        read = timeout(limit, next_event(events)) => read.unwrap_or(Ok(None)),
                    };
                    // An event that cannot be decoded would only come again.
                    if !matches!(read, Ok(Some(_)) | Err(kube::Error::SerdeError(_))) {
                        self.state = State::Closed;
                    }
                    if let Some(event) = read?.map(|event| self.note(event)).transpose()?.flatten()
                    {
                        return Ok(event);
                    }
                }
            }
        }
    }

    /// Notes the version of a watch's `event`. `None` for a bookmark.
    fn note(&mut self, event: WatchEvent<RawObject>) -> kube::Result<Option<Event>> {
        let (object, event, added): (_, fn(_) -> _, _) = match event {
            WatchEvent::Added(object) => (object, Event::Apply, 1),
            WatchEvent::Modified(object) => (object, Event::Apply, 0),
            WatchEvent::Deleted(object) => (object, Event::Delete, -1),
            WatchEvent::Bookmark(bookmark) => {
                self.version = bookmark.metadata.resource_version;
                // No other bookmark will come.
                if self.goal > self.version.parse().ok() {
                    self.state = State::Closed;
                }
                return Ok(None);
            }
            WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
        };
        self.version.clone_from(&object.meta.resource_version);
        self.count(added);
        Ok(Some(event(object)))
    }

    fn count(&self, added: i32) {
        // Without a list, starting over costs nothing.
        let (objects, added) =
            (&self.source.objects, if self.start == Start::Now { 0 } else { added });
        objects
            .store(objects.load(Ordering::Relaxed).saturating_add_signed(added), Ordering::Relaxed);
    }

    async fn begin_list(&mut self) -> kube::Result<State> {
        if self.may_stream {
            // Without a version the list is a consistent one.
            match self.watch(WatchParams::streaming_lists(), "").await {
                Ok(events) => return self.verify().await.map(|()| State::Streaming(events)),
                Err(kube::Error::Api(_)) => self.may_stream = false,
                Err(error) => return Err(error),
            }
        }
        self.page(None).await
    }

    async fn page(&mut self, continue_token: Option<String>) -> kube::Result<State> {
        let (source, requests) = (&self.source, &self.requests);
        let params = ListParams {
            label_selector: source.watch.labels.clone(),
            field_selector: source.watch.fields.clone(),
            continue_token,
            ..ListParams::default()
        };
        let list = if self.metadata_only { Request::list_metadata } else { Request::list };
        let request = |limit| list(requests, &params.clone().limit(limit));
        let page: ObjectList<RawObject> = self.pager.fetch(&source.client, request).await?;
        self.verify().await?;
        self.version = page.metadata.resource_version.unwrap_or_default();
        let next_page = page.metadata.continue_.filter(|token| !token.is_empty());
        Ok(State::Listing(page.items.into_iter(), next_page))
    }

    async fn open(&mut self) -> kube::Result<State> {
        sleep_until(self.next_watch).await;
        self.next_watch = Instant::now() + BETWEEN_WATCHES;
        let (may_lag, mut params) = (*self.source.may_lag.borrow(), WatchParams::default());
        if self.since_list != SinceList::Nothing || may_lag {
            // An empty list costs no more than the check below. But caches that relist together
            // must first learn of a restore.
            let is_empty = self.source.objects.load(Ordering::Relaxed) == 0;
            if is_empty && self.source.watch.relist.is_none() {
                if !self.may_stream {
                    self.next_watch = Instant::now();
                }
                return Ok(State::Unlisted);
            }
            let current = self.current_version().await.inspect_err(|error| {
                if !matches!(error, kube::Error::Api(status) if status.code == 429) {
                    self.since_list = SinceList::Outage;
                }
            })?;
            let (current, ours) = (current.parse::<u64>().ok(), self.version.parse().ok());
            if self.since_list == SinceList::Outage || current < ours {
                return Err(failure(410, RESTORED, "the server may have been restored"));
            }
            self.verify().await?;
            if may_lag {
                // Over an old etcd, a watch of a quiet kind never reaches the server's version.
                if self.goal.is_some() || current.is_none() {
                    return Err(failure(410, "Expired", "the watch has not caught up"));
                }
                (self.goal, params.timeout) = (current, Some(CATCH_UP_SECONDS));
            }
        }
        self.since_list = SinceList::Watches;
        let version = self.version.clone();
        self.watch(params, &version).await.map(State::Open)
    }

    async fn watch(&mut self, params: WatchParams, version: &str) -> kube::Result<Body> {
        let params = WatchParams {
            label_selector: self.source.watch.labels.clone(),
            field_selector: self.source.watch.fields.clone(),
            ..params
        };
        let watch = if self.metadata_only { Request::watch_metadata } else { Request::watch };
        let request = watch(&self.requests, &params, version).map_err(kube::Error::BuildRequest)?;
        // A watch that never opens would look like a quiet one for five minutes.
        let (head, body) =
            in_time(self.source.client.send(request.map(Body::from))).await?.into_parts();
        if !head.status.is_success() {
            return Err(refusal(head.status, &in_time(body.collect_bytes()).await?));
        }
        Ok(body)
    }

    /// The server's current resource version, from the smallest list that the watch's role allows.
    async fn current_version(&mut self) -> kube::Result<String> {
        let field_selector = self.source.watch.fields.clone();
        let params = ListParams { field_selector, ..ListParams::default() }.limit(1);
        let request = self.requests.list_metadata(&params).map_err(kube::Error::BuildRequest)?;
        let list: ObjectList<IgnoredAny> = in_time(self.source.client.request(request)).await?;
        Ok(list.metadata.resource_version.unwrap_or_default())
    }

    async fn verify(&mut self) -> kube::Result<()> {
        let Some(verify) = &self.source.watch.verify else { return Ok(()) };
        verify().await.map_err(|problem| failure(412, "WrongCluster", &problem))
    }
}

/// `None` once the watch has ended. Our client gives each event as one frame. kube's reader would
/// keep a buffer of 8 KiB for each watch, and a syncer has twenty watches for each tenant.
async fn next_event(body: &mut Body) -> kube::Result<Option<WatchEvent<RawObject>>> {
    let Some(frame) = body.frame().await.transpose()? else { return Ok(None) };
    let line = frame.into_data().unwrap_or_default();
    serde_json::from_slice(&line).map(Some).map_err(kube::Error::SerdeError)
}

fn failure(code: u16, reason: &str, message: &str) -> kube::Error {
    kube::Error::Api(Status::failure(message, reason).with_code(code).boxed())
}

#[cfg(test)]
mod tests;
