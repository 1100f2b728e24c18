//! Bounds a page of a list in bytes. The API server counts only objects, and a page is held whole
//! while it is decoded.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::http::{Request, Response, Uri};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::Client;
use kube::client::Body;

use crate::connect::too_large;
use crate::responses::MaxBytes;

/// The largest page that is accepted, unless it holds a single object.
const MAX_PAGE_BYTES: usize = 4 << 20;

/// The most objects in a page of a live list. A cache's own list has its own page size.
pub(super) const MOST_OBJECTS: u32 = 500;

/// A client that bounds the pages of one live list.
pub(super) fn client(client: Client) -> Client {
    let (namespace, pager) = (client.default_namespace().to_owned(), Arc::new(Pager::new()));
    let send = move |request| {
        let (client, pager) = (client.clone(), Arc::clone(&pager));
        async move { pager.fetch(&client, request).await }
    };
    Client::new(tower::service_fn(send), namespace)
}

/// How many objects to ask for, going by the pages so far.
pub(super) struct Pager(AtomicU32);

impl Pager {
    pub(super) fn new() -> Self {
        Self(AtomicU32::new(u32::MAX))
    }

    /// Sends a list request, and retries with a lower limit while the response is too large.
    pub(super) async fn fetch(
        &self,
        client: &Client,
        request: Request<Body>,
    ) -> kube::Result<Response<Body>> {
        let (head, _) = request.into_parts();
        let most = parameter(&head.uri, "limit").and_then(|limit| limit.parse().ok());
        loop {
            let limit = self.0.load(Ordering::Relaxed).min(most.unwrap_or(u32::MAX));
            let mut request = Request::from_parts(head.clone(), Body::empty());
            *request.uri_mut() = with_limit(&head.uri, |_| true, limit)?;
            if limit > 1 {
                request.extensions_mut().insert(MaxBytes(MAX_PAGE_BYTES));
            }
            let shrink = || self.0.store(limit.div_ceil(8), Ordering::Relaxed);
            // A remote cluster's client reads the body, and applies the limit itself.
            let (reply, body) = match client.send(request).await {
                Err(error) if limit > 1 && too_large(&error).is_some() => {
                    shrink();
                    continue;
                }
                response => response?.into_parts(),
            };
            let allowed = if limit > 1 { MAX_PAGE_BYTES } else { usize::MAX };
            match Limited::new(body, allowed).collect().await {
                Ok(page) => {
                    let page = page.to_bytes();
                    let has_room = page.len() < MAX_PAGE_BYTES / 2;
                    self.0.store(
                        limit.saturating_mul(if has_room { 2 } else { 1 }),
                        Ordering::Relaxed,
                    );
                    return Ok(Response::from_parts(reply, page.into()));
                }
                Err(error) if error.is::<LengthLimitError>() => shrink(),
                Err(error) => return Err(kube::Error::Service(error)),
            }
        }
    }
}

/// The value of a query parameter.
pub(super) fn parameter(uri: &Uri, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

/// `uri` with this `limit`, and of its other parameters those that it `keeps`.
pub(super) fn with_limit(uri: &Uri, keeps: fn(&str) -> bool, limit: u32) -> kube::Result<Uri> {
    let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(pairs.filter(|(key, _)| key != "limit" && keeps(key)))
        .append_pair("limit", &limit.to_string())
        .finish();
    format!("{}?{query}", uri.path())
        .parse::<Uri>()
        .map_err(|error| kube::Error::HttpError(error.into()))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    /// The number of objects in each page of a list whose objects have these sizes.
    async fn pages(sizes: &[usize]) -> Vec<usize> {
        let all = sizes.to_vec();
        let serve = move |request: Request<Body>| {
            let number = |name| parameter(request.uri(), name).unwrap().parse::<usize>().unwrap();
            let page = Vec::from_iter(all.iter().skip(number("continue")).take(number("limit")));
            let body = Body::from(vec![b' '; page.iter().copied().sum()]);
            let response = Response::builder().extension(page.len()).body(body).unwrap();
            async { Ok::<_, Infallible>(response) }
        };
        let (client, pager) = (Client::new(tower::service_fn(serve), "default"), Pager::new());
        let mut pages = Vec::new();
        while let done = pages.iter().sum::<usize>()
            && done < sizes.len()
        {
            let request = Request::get(format!("/pods?limit=100&continue={done}"));
            let page = pager.fetch(&client, request.body(Body::empty()).unwrap()).await.unwrap();
            pages.push(*page.extensions().get::<usize>().unwrap());
        }
        pages
    }

    #[tokio::test]
    async fn pages_shrink_for_large_objects_and_grow_again() {
        assert_eq!(pages(&[1000; 250]).await, [100, 100, 50]);
        assert_eq!(pages(&[1 << 20; 6]).await, [2, 2, 2]);
        let one_giant_first = [&[MAX_PAGE_BYTES + 1][..], &[1000; 300]].concat();
        assert_eq!(pages(&one_giant_first).await, [1, 1, 2, 4, 8, 16, 32, 64, 100, 73]);
    }
}
