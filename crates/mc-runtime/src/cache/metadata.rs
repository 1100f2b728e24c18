//! Has the API server leave out all but the metadata. kube chooses that by the watched type, which
//! would put a second watcher into the binary.

use axum::http::header::{ACCEPT, HeaderValue};
use axum::http::{Request, Uri};
use kube::Client;
use kube::client::Body;

const LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const ONE: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

/// A client for lists and watches alone.
pub(super) fn client(whole: Client) -> Client {
    let namespace = whole.default_namespace().to_owned();
    let send = move |mut request: Request<Body>| {
        let (whole, form) = (whole.clone(), if is_watch(request.uri()) { ONE } else { LIST });
        request.headers_mut().insert(ACCEPT, HeaderValue::from_static(form));
        async move { whole.send(request).await }
    };
    Client::new(tower::service_fn(send), namespace)
}

fn is_watch(uri: &Uri) -> bool {
    uri.query().unwrap_or_default().split('&').any(|pair| pair == "watch=true")
}
