//! What kube's watcher cannot be told about its own requests.

use axum::http::header::{ACCEPT, HeaderValue};
use axum::http::{Request, Uri};
use kube::Client;
use kube::client::Body;

use crate::connect::in_time;

const LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const ONE: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

/// A client for lists and watches alone.
pub(super) fn client(plain: Client, metadata_only: bool) -> Client {
    let namespace = plain.default_namespace().to_owned();
    let send = move |mut request: Request<Body>| {
        let (plain, is_watch) = (plain.clone(), is_watch(request.uri()));
        // kube chooses this by the watched type, which would put a second watcher into the binary.
        if metadata_only {
            let form = if is_watch { ONE } else { LIST };
            request.headers_mut().insert(ACCEPT, HeaderValue::from_static(form));
        }
        // A watch that never opens would look like a quiet one for five minutes.
        async move {
            let response = plain.send(request);
            if is_watch { in_time(response).await } else { response.await }
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

fn is_watch(uri: &Uri) -> bool {
    uri.query().unwrap_or_default().split('&').any(|pair| pair == "watch=true")
}
