//! Lists a kind and then watches it.
//!
//! kube's watcher resumes a watch on whatever server answers. An API server whose etcd was restored
//! or wiped accepts a version that it has not reached, and then stays silent. So this one resumes a
//! watch only if there was no outage and the server has reached our version. Otherwise it yields a
//! 410, and the cache relists.

use std::sync::Arc;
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
use crate::connect::in_time;

/// The reason of the 410 that is yielded when the server may have been restored.
pub(super) const RESTORED: &str = "MayBeRestored";

/// A page is held whole while it is decoded, so small pages keep the peak memory low.
const PAGE_SIZE: u32 = 100;

/// etcd counts all remaining objects for each page, so small objects come in larger pages.
const METADATA_PAGE_SIZE: u32 = 500;

/// A watch that ends cleanly is opened again with no backoff, and a server may end each at once.
const BETWEEN_WATCHES: Duration = Duration::from_millis(250);

/// kube asks the server to end a watch after 290 s, so a watch that is silent for longer has hung.
const IDLE_LIMIT: Duration = Duration::from_secs(295);

/// Most names are those of kube's watcher. A list is `Init`, its objects, and `InitDone`.
pub(super) enum Event {
    /// The server has forgotten our version, and shows no sign of a restore. A list follows.
    Expired,
    Init,
    InitApply(RawObject),
    InitDone,
    Apply(RawObject),
    Delete(RawObject),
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
        is_empty: false,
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
    /// Whether neither the last list nor a watch since has had an object.
    is_empty: bool,
    next_watch: Instant,
}

enum State {
    Unlisted,
    /// The rest of a page, and the token of the next, which is empty for the first page.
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
                    self.state = State::Listing(Default::default(), Some(String::new()));
                    self.is_empty = true;
                    self.pager.begin_list();
                    return Ok(Event::Init);
                }
                State::Listing(objects, next_page) => {
                    if let Some(object) = objects.next() {
                        self.is_empty = false;
                        return Ok(Event::InitApply(object));
                    }
                    let Some(token) = next_page.take() else {
                        (self.state, self.since_list) = (State::Closed, SinceList::Nothing);
                        return Ok(Event::InitDone);
                    };
                    self.state = State::Unlisted;
                    self.state = Box::pin(self.list(token)).await?;
                }
                State::Closed => self.state = Box::pin(self.open()).await?,
                State::Open(events) => {
                    let read = timeout(IDLE_LIMIT, next_event(events)).await.unwrap_or(Ok(None));
                    // An event that cannot be decoded would only come again.
                    if !matches!(read, Ok(Some(_)) | Err(kube::Error::SerdeError(_))) {
                        self.state = State::Closed;
                    }
                    let Some(event) = read? else { continue };
                    let (object, event): (_, fn(_) -> _) = match event {
                        WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                            (object, Event::Apply)
                        }
                        WatchEvent::Deleted(object) => (object, Event::Delete),
                        WatchEvent::Bookmark(bookmark) => {
                            self.version = bookmark.metadata.resource_version;
                            continue;
                        }
                        WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
                    };
                    self.version.clone_from(&object.meta.resource_version);
                    self.is_empty = false;
                    return Ok(event(object));
                }
            }
        }
    }

    async fn list(&mut self, token: String) -> kube::Result<State> {
        let (source, requests) = (&self.source, &self.requests);
        let params = ListParams {
            label_selector: source.watch.labels.clone(),
            field_selector: source.watch.fields.clone(),
            continue_token: Some(token).filter(|token| !token.is_empty()),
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
        if self.since_list != SinceList::Nothing {
            // An empty list costs no more than the check below. But caches that relist together
            // must first learn of a restore.
            if self.is_empty && self.source.watch.relist.is_none() {
                self.next_watch = Instant::now();
                return Ok(State::Unlisted);
            }
            let current = self.current_version().await.inspect_err(|error| {
                if !matches!(error, kube::Error::Api(status) if status.code == 429) {
                    self.since_list = SinceList::Outage;
                }
            })?;
            let is_behind = current.parse::<u64>().ok() < self.version.parse().ok();
            if self.since_list == SinceList::Outage || is_behind {
                return Err(failure(410, RESTORED, "the server may have been restored"));
            }
            self.verify().await?;
        }
        self.since_list = SinceList::Watches;
        let params = WatchParams {
            label_selector: self.source.watch.labels.clone(),
            field_selector: self.source.watch.fields.clone(),
            ..WatchParams::default()
        };
        let watch = if self.metadata_only { Request::watch_metadata } else { Request::watch };
        let request = watch(&self.requests, &params, &self.version);
        let request = request.map_err(kube::Error::BuildRequest)?;
        // A watch that never opens would look like a quiet one for five minutes.
        let (head, body) =
            in_time(self.source.client.send(request.map(Body::from))).await?.into_parts();
        if !head.status.is_success() {
            return Err(refusal(head.status, &in_time(body.collect_bytes()).await?));
        }
        Ok(State::Open(body))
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
mod tests {
    use std::io;
    use std::sync::atomic::{AtomicBool, Ordering};

    use axum::http::{self, Response};
    use futures::FutureExt;
    use k8s_openapi::api::core::v1::Pod;
    use kube::Client;
    use parking_lot::Mutex;
    use serde_json::json;

    use super::*;
    use crate::Kind;
    use crate::cache::{Verify, Watch};

    /// A watcher of a server whose lists are empty, and whose watches end after one event, or at
    /// version 0 with none.
    struct Bed {
        /// The server's resource version, or `None` while it is away.
        version: Arc<Mutex<Option<u64>>>,
        events: Events,
    }

    impl Bed {
        fn new(verify: Option<Verify>) -> Self {
            let version = Arc::new(Mutex::new(Some(50_u64)));
            let shared = Arc::clone(&version);
            let answer = move |request: http::Request<Body>| {
                let body = shared.lock().map(|at| {
                    let object =
                        json!({"metadata": {"resourceVersion": at.to_string()}, "items": []});
                    let is_watch = request.uri().to_string().contains("watch=true");
                    match (is_watch, at) {
                        (true, 0) => String::new(),
                        (true, _) => format!(r#"{{"type": "ADDED", "object": {object}}}"#) + "\n",
                        (false, _) => object.to_string(),
                    }
                });
                let response = body.map(|it| Response::new(Body::from(it.into_bytes())));
                async { response.ok_or(io::Error::from(io::ErrorKind::ConnectionRefused)) }
            };
            let watch = Watch::of(Kind::built_in::<Pod>()).of_remote(None, verify);
            let source = Source::new(Client::new(tower::service_fn(answer), "default"), watch);
            Self { version, events: watcher(source.into(), Request::new("/pods"), Start::WithList) }
        }

        /// What it yields next, with the server at `version`.
        async fn next(&mut self, version: Option<u64>) -> String {
            *self.version.lock() = version;
            loop {
                return match self.events.next().await.unwrap() {
                    Ok(Event::Init) => continue,
                    Ok(Event::InitDone) => "listed".to_owned(),
                    Ok(_) => "event".to_owned(),
                    Err(kube::Error::Api(status)) => status.code.to_string(),
                    Err(_) => "no answer".to_owned(),
                };
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn watches_that_end_at_once_are_paced() {
        let (mut bed, began) = (Bed::new(None), Instant::now());
        for expected in ["listed", "event", "event", "event", "event"] {
            assert_eq!(bed.next(Some(50)).await, expected);
        }
        assert_eq!(began.elapsed().as_millis() / BETWEEN_WATCHES.as_millis(), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn an_empty_cache_lists_again_in_place_of_resuming() {
        let (mut bed, began) = (Bed::new(None), Instant::now());
        for _ in 0..3 {
            assert_eq!(bed.next(Some(0)).await, "listed");
        }
        assert_eq!(began.elapsed().as_millis() / BETWEEN_WATCHES.as_millis(), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_is_not_resumed_on_a_server_that_is_behind_it_or_was_away() {
        let behind = [(Some(60), "event"), (Some(59), "410")];
        let away = [(None, "no answer"), (Some(60), "410")];
        for story in [behind, away] {
            let mut bed = Bed::new(None);
            for (version, expected) in [[(Some(50), "listed"), (Some(50), "event")], story].concat()
            {
                assert_eq!(bed.next(version).await, expected, "{story:?}");
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_wrong_cluster_is_neither_listed_nor_watched_again() {
        let is_stranger = Arc::new(AtomicBool::new(true));
        let shared = Arc::clone(&is_stranger);
        let mut bed = Bed::new(Some(Arc::new(move || {
            let is_stranger = shared.load(Ordering::Relaxed);
            async move { if is_stranger { Err("a stranger".to_owned()) } else { Ok(()) } }.boxed()
        })));
        for (stranger, expected) in
            [(true, "412"), (false, "listed"), (false, "event"), (true, "412")]
        {
            is_stranger.store(stranger, Ordering::Relaxed);
            assert_eq!(bed.next(Some(50)).await, expected);
        }
    }
}
