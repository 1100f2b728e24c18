use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::body::Bytes;
use axum::http::{self, Response};
use futures::FutureExt;
use http_body_util::StreamBody;
use hyper::body::Frame;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};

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
            let is_refused = request.uri().to_string().contains("sendInitialEvents");
            let body = shared.lock().map(|at| {
                let object = json!({"metadata": {"resourceVersion": at.to_string()}, "items": []});
                let is_watch = request.uri().to_string().contains("watch=true");
                match (is_watch, at) {
                    (true, 0) => String::new(),
                    (true, _) => format!(r#"{{"type": "ADDED", "object": {object}}}"#) + "\n",
                    (false, _) => object.to_string(),
                }
            });
            let head = Response::builder().status(if is_refused { 422 } else { 200 });
            let response = body.map(|it| head.body(Body::from(it.into_bytes())).unwrap());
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
        for (version, expected) in [[(Some(50), "listed"), (Some(50), "event")], story].concat() {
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
    for (stranger, expected) in [(true, "412"), (false, "listed"), (false, "event"), (true, "412")]
    {
        is_stranger.store(stranger, Ordering::Relaxed);
        assert_eq!(bed.next(Some(50)).await, expected);
    }
}

fn event(kind: &str, object: &Value) -> String {
    format!(r#"{{"type": "{kind}", "object": {object}}}"#)
}

fn added(version: u64) -> String {
    event("ADDED", &json!({"metadata": {"resourceVersion": version.to_string()}}))
}

fn bookmark(version: u64, annotations: &Value) -> String {
    let metadata = json!({"resourceVersion": version.to_string(), "annotations": annotations});
    event("BOOKMARK", &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}))
}

fn end_of_list(version: u64) -> String {
    bookmark(version, &json!({END_OF_LIST: "true"}))
}

/// A watcher of a server at version 60, whose pages are empty. Each watch sends the next of `watches`,
/// and then stays silent.
fn scripted(watches: Vec<Vec<String>>) -> (Arc<Source>, Events) {
    let mut watches = watches.into_iter();
    let answer = move |request: http::Request<Body>| {
        let frames = match request.uri().to_string().contains("watch=true") {
            true => stream::iter(watches.next().unwrap()).chain(stream::pending()).boxed(),
            false => stream::iter([
                json!({"metadata": {"resourceVersion": "60"}, "items": []}).to_string()
            ])
            .boxed(),
        };
        let frames = frames.map(|it| Ok::<_, io::Error>(Frame::data(Bytes::from(it))));
        async { Ok::<_, io::Error>(Response::new(StreamBody::new(frames))) }
    };
    let client = Client::new(tower::service_fn(answer), "default");
    let source = Arc::new(Source::new(client, Watch::of(Kind::built_in::<Pod>())));
    (Arc::clone(&source), watcher(source, Request::new("/pods"), Start::WithList))
}

/// The next `count` things that `events` yields.
async fn story(events: &mut Events, count: usize) -> String {
    let word = |event| match event {
        Ok(Event::Init) => "init",
        Ok(Event::InitApply(_)) => "listed",
        Ok(Event::InitDone) => "done",
        Ok(Event::CaughtUp) => "current",
        Ok(_) => "event",
        Err(kube::Error::Api(status)) if status.code == 410 => "relist",
        Err(error) => panic!("{error}"),
    };
    events.take(count).map(word).collect::<Vec<_>>().await.join(" ")
}

#[tokio::test(start_paused = true)]
async fn a_streamed_list_counts_only_with_its_end_and_pages_replace_one_that_fails() {
    let error = event("ERROR", &json!({"code": 500}));
    for (stream, expected) in [
        (vec![added(5), end_of_list(50), added(51)], "init listed done event"),
        (vec![added(5), bookmark(50, &json!({}))], "init listed init done"),
        (vec![added(5), error], "init listed init done"),
    ] {
        assert_eq!(story(&mut scripted(vec![stream]).1, 4).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_has_caught_up_only_at_the_servers_version() {
    for (resumed, expected) in [
        (vec![added(55), bookmark(60, &json!({}))], "event current"),
        (vec![added(55), added(61)], "event event current"),
        (vec![added(55), bookmark(59, &json!({}))], "event relist"),
        (vec![added(55)], "event relist"),
    ] {
        let (source, mut events) = scripted(vec![vec![added(5), end_of_list(50)], resumed]);
        assert_eq!(story(&mut events, 3).await, "init listed done");
        source.may_lag.send_replace(true);
        assert_eq!(story(&mut events, expected.split(' ').count()).await, expected);
        assert_eq!(*source.may_lag.borrow(), expected.ends_with("relist"));
    }
}
