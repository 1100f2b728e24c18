//! Adjusts the list and watch requests of kube's watcher, where it has no option for what we need.
//!
//! Above all, kube resumes a watch on whatever server answers. An API server whose etcd was
//! restored or wiped accepts a version that it has not reached, and then stays silent. So a watch
//! is resumed only if there was no outage and the server has reached our version. Otherwise the
//! watcher gets a 410, and the cache relists.

use std::sync::Arc;
use std::time::Duration;

use axum::http::header::{ACCEPT, HeaderValue};
use axum::http::{Request, Response, Uri};
use kube::Client;
use kube::api::ObjectList;
use kube::client::Body;
use kube::core::Status;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep_until};

use super::pages::{Pager, parameter, with_limit};
use super::source::{Verify, Watch};
use crate::connect::in_time;

const LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const ONE: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

/// The reason of the 410 that this module returns when the server may have been restored.
pub(super) const RESTORED: &str = "MayBeRestored";

/// A watch that ends cleanly is opened again with no backoff, and a server may end each at once.
const BETWEEN_WATCHES: Duration = Duration::from_millis(250);

struct Requests {
    client: Client,
    metadata_only: bool,
    verify: Option<Verify>,
    pager: Pager,
    next_watch: Mutex<Instant>,
    since_list: Mutex<SinceList>,
}

/// What has happened since the last list.
#[derive(Clone, Copy, PartialEq)]
enum SinceList {
    Nothing,
    Watches,
    /// The server was unavailable. It may have been restored, and have passed our version again.
    Outage,
}

/// A client for the lists and watches of one cache alone.
pub(super) fn client(client: Client, watch: &Watch) -> Client {
    let namespace = client.default_namespace().to_owned();
    let requests = Arc::new(Requests {
        client,
        metadata_only: watch.metadata_only,
        verify: watch.verify.clone(),
        pager: Pager::new(),
        next_watch: Mutex::new(Instant::now()),
        since_list: Mutex::new(SinceList::Nothing),
    });
    Client::new(tower::service_fn(move |request| Arc::clone(&requests).send(request)), namespace)
}

impl Requests {
    async fn send(self: Arc<Self>, mut request: Request<Body>) -> kube::Result<Response<Body>> {
        let is_watch = parameter(request.uri(), "watch").is_some();
        // kube sets this header by the watched type, and a second type would compile a second
        // watcher into the binary.
        if self.metadata_only {
            let form = if is_watch { ONE } else { LIST };
            request.headers_mut().insert(ACCEPT, HeaderValue::from_static(form));
        }
        if is_watch { self.watch(request).await } else { self.list(request).await }
    }

    async fn list(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        let page = self.pager.fetch(&self.client, request).await?;
        if page.status().is_success() {
            self.verify().await?;
            *self.since_list.lock() = SinceList::Nothing;
        }
        Ok(page)
    }

    async fn watch(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        let allowed = *self.next_watch.lock();
        sleep_until(allowed).await;
        *self.next_watch.lock() = Instant::now() + BETWEEN_WATCHES;
        let since_list = *self.since_list.lock();
        if since_list != SinceList::Nothing {
            let is_overloaded =
                |error: &_| matches!(error, kube::Error::Api(status) if status.code == 429);
            let current = self.current_version(request.uri()).await.inspect_err(|error| {
                if !is_overloaded(error) {
                    *self.since_list.lock() = SinceList::Outage;
                }
            })?;
            let ours =
                parameter(request.uri(), "resourceVersion").and_then(|ours| ours.parse().ok());
            if since_list == SinceList::Outage || current < ours {
                return Err(failure(410, RESTORED, "the server may have been restored"));
            }
            self.verify().await?;
        }
        *self.since_list.lock() = SinceList::Watches;
        // A watch that never opens would look like a quiet one for five minutes.
        in_time(self.client.send(request)).await
    }

    /// The server's current resource version, from the smallest list that the watch's role allows.
    async fn current_version(&self, watch: &Uri) -> kube::Result<Option<u64>> {
        let request = Request::get(with_limit(watch, |name| name == "fieldSelector", 1)?);
        let request =
            request.header(ACCEPT, LIST).body(Vec::new()).map_err(kube::Error::HttpError)?;
        let list: ObjectList<IgnoredAny> = in_time(self.client.request(request)).await?;
        Ok(list.metadata.resource_version.and_then(|version| version.parse().ok()))
    }

    async fn verify(&self) -> kube::Result<()> {
        let Some(verify) = &self.verify else { return Ok(()) };
        verify().await.map_err(|problem| failure(412, "WrongCluster", &problem))
    }
}

fn failure(code: u16, reason: &str, message: &str) -> kube::Error {
    kube::Error::Api(Status::failure(message, reason).with_code(code).boxed())
}

#[cfg(test)]
mod tests {
    use std::io;

    use futures::FutureExt;
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;
    use crate::Kind;

    const LIST_PATH: &str = "/pods?limit=100";
    const WATCH_PATH: &str = "/pods?watch=true&resourceVersion=50";

    /// A server that answers every call with the version that it is at; `None` while it is away.
    struct Server {
        version: Arc<Mutex<Option<u64>>>,
        client: Client,
    }

    impl Server {
        fn new(verify: Option<Verify>) -> Self {
            let version = Arc::new(Mutex::new(Some(50_u64)));
            let shared = Arc::clone(&version);
            let answer = move |_: Request<Body>| {
                let list = shared.lock().map(
                    |at| json!({"metadata": {"resourceVersion": at.to_string()}, "items": []}),
                );
                let response =
                    list.map(|list| Response::new(Body::from(list.to_string().into_bytes())));
                async { response.ok_or(io::Error::from(io::ErrorKind::ConnectionRefused)) }
            };
            let watch = Watch::of(Kind::built_in::<Pod>()).of_remote(None, verify);
            Self {
                version,
                client: client(Client::new(tower::service_fn(answer), "default"), &watch),
            }
        }

        /// The status code of a call, or 0 for no answer.
        async fn call(&self, version: Option<u64>, path: &str) -> u16 {
            *self.version.lock() = version;
            match self.client.send(Request::get(path).body(Body::empty()).unwrap()).await {
                Ok(response) => response.status().as_u16(),
                Err(kube::Error::Api(status)) => status.code,
                Err(_) => 0,
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn watches_that_end_at_once_are_paced_and_lists_are_not() {
        let server = Server::new(None);
        for (path, paces) in [(LIST_PATH, 0), (WATCH_PATH, 3)] {
            let began = Instant::now();
            for _ in 0..4 {
                assert_eq!(server.call(Some(50), path).await, 200);
            }
            assert_eq!(began.elapsed().as_millis() / BETWEEN_WATCHES.as_millis(), paces);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_is_not_resumed_on_a_server_that_is_behind_it_or_was_away() {
        let server = Server::new(None);
        for (number, (version, path, code)) in [
            (Some(50), LIST_PATH, 200),
            (Some(50), WATCH_PATH, 200),
            (Some(60), WATCH_PATH, 200),
            (Some(49), WATCH_PATH, 410),
            (Some(50), LIST_PATH, 200),
            (Some(50), WATCH_PATH, 200),
            (None, WATCH_PATH, 0),
            (Some(60), WATCH_PATH, 410),
            (Some(60), LIST_PATH, 200),
            (Some(60), WATCH_PATH, 200),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(server.call(version, path).await, code, "call {number}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_wrong_cluster_is_neither_listed_nor_watched_again() {
        let server = Server::new(Some(Arc::new(|| async { Err("a stranger".to_owned()) }.boxed())));
        assert_eq!(server.call(Some(50), WATCH_PATH).await, 200);
        assert_eq!(server.call(Some(50), WATCH_PATH).await, 412);
        assert_eq!(server.call(Some(50), LIST_PATH).await, 412);
    }
}
