//! What kube's watcher cannot be told about its own requests.

use std::sync::Arc;
use std::time::Duration;

use axum::http::header::{ACCEPT, HeaderValue};
use axum::http::{Request, Uri};
use kube::Client;
use kube::client::Body;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::connect::in_time;

const LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const ONE: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

/// A watch that ends cleanly is opened again with no backoff, and a server may end each at once.
const BETWEEN_WATCHES: Duration = Duration::from_millis(250);

/// A client for the lists and watches of one cache alone.
pub(super) fn client(plain: Client, metadata_only: bool) -> Client {
    let namespace = plain.default_namespace().to_owned();
    let next_watch = Arc::new(Mutex::new(Instant::now()));
    let send = move |mut request: Request<Body>| {
        let (plain, is_watch) = (plain.clone(), is_watch(request.uri()));
        // kube chooses this by the watched type, which would put a second watcher into the binary.
        if metadata_only {
            let form = if is_watch { ONE } else { LIST };
            request.headers_mut().insert(ACCEPT, HeaderValue::from_static(form));
        }
        let next_watch = Arc::clone(&next_watch);
        async move {
            if !is_watch {
                return plain.send(request).await;
            }
            let allowed = *next_watch.lock();
            sleep_until(allowed).await;
            *next_watch.lock() = Instant::now() + BETWEEN_WATCHES;
            // A watch that never opens would look like a quiet one for five minutes.
            in_time(plain.send(request)).await
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

fn is_watch(uri: &Uri) -> bool {
    uri.query().unwrap_or_default().split('&').any(|pair| pair == "watch=true")
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use axum::http::Response;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn watches_that_end_at_once_are_paced_and_lists_are_not() {
        let end = async |_: Request<Body>| Ok::<_, Infallible>(Response::new(Body::empty()));
        let client = client(Client::new(tower::service_fn(end), "default"), false);
        for (path, paces) in [("/pods?limit=1", 0), ("/pods?watch=true", 3)] {
            let began = Instant::now();
            for _ in 0..4 {
                client.send(Request::get(path).body(Body::empty()).unwrap()).await.unwrap();
            }
            assert_eq!(began.elapsed().as_millis() / BETWEEN_WATCHES.as_millis(), paces);
        }
    }
}
