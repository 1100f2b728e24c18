//! Bounds a page of a list in bytes. The API server counts only objects, and a page is held whole
//! while it is decoded.

use axum::http::{Request, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::Client;
use kube::client::Body;
use kube::core::{Status, request};
use serde::de::DeserializeOwned;

use crate::connect::too_large;
use crate::responses::MaxBytes;

/// The largest page that is accepted, unless it holds a single object.
const MAX_PAGE_BYTES: usize = 4 << 20;

/// The most objects in a page.
pub(super) const MOST_OBJECTS: u32 = 500;

/// etcd counts all remaining objects for each page, so the pages of a long list grow. One may have
/// this fraction of the objects before it, which keeps it small beside the cache.
const GROWTH: u32 = 16;

/// How many objects to ask for, going by the pages so far.
pub(super) struct Pager {
    limit: u32,
    usual: u32,
    fetched: u32,
}

impl Pager {
    pub(super) fn new(usual: u32) -> Self {
        Self { limit: usual, usual, fetched: 0 }
    }

    pub(super) fn begin_list(&mut self) {
        (self.limit, self.fetched) = (self.limit.min(self.usual), 0);
    }

    /// Sends the `request` for a limit, and retries with a lower one while the page is too large.
    pub(super) async fn fetch<Page: DeserializeOwned>(
        &mut self,
        client: &Client,
        request: impl Fn(u32) -> Result<Request<Vec<u8>>, request::Error>,
    ) -> kube::Result<Page> {
        loop {
            let limit = self.limit;
            let allowed = if limit > 1 { MAX_PAGE_BYTES } else { usize::MAX };
            let mut request = request(limit).map_err(kube::Error::BuildRequest)?.map(Body::from);
            if limit > 1 {
                request.extensions_mut().insert(MaxBytes(allowed));
            }
            // A remote cluster's client reads the body, and applies the limit itself.
            let (head, body) = match client.send(request).await {
                Err(error) if limit > 1 && too_large(&error).is_some() => {
                    self.limit = limit.div_ceil(8);
                    continue;
                }
                response => response?.into_parts(),
            };
            match Limited::new(body, allowed).collect().await.map(|page| page.to_bytes()) {
                Ok(page) if !head.status.is_success() => return Err(refusal(head.status, &page)),
                Ok(page) => {
                    self.fetched = self.fetched.saturating_add(limit);
                    if page.len() < MAX_PAGE_BYTES / 2 {
                        let most = (self.fetched / GROWTH).clamp(self.usual, MOST_OBJECTS);
                        self.limit = most.min(limit * 2);
                    }
                    return serde_json::from_slice(&page).map_err(kube::Error::SerdeError);
                }
                Err(error) if error.is::<LengthLimitError>() => self.limit = limit.div_ceil(8),
                Err(error) => return Err(kube::Error::Service(error)),
            }
        }
    }
}

/// A proxy, or a path that is not served, answers in plain text.
pub(super) fn refusal(code: StatusCode, body: &[u8]) -> kube::Error {
    let as_text = |_| Status::failure(String::from_utf8_lossy(body).trim(), "");
    let status: Status = serde_json::from_slice(body).unwrap_or_else(as_text);
    kube::Error::Api(status.with_code(code.as_u16()).boxed())
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use axum::http::Response;

    use super::*;

    /// The number of objects in each page of a list whose objects have these sizes.
    async fn pages(sizes: &[usize]) -> Vec<usize> {
        let all = sizes.to_vec();
        let serve = move |request: Request<Body>| {
            let &(done, limit) = request.extensions().get::<(usize, usize)>().unwrap();
            let page = Vec::from_iter(all.iter().skip(done).take(limit));
            let body = " ".repeat(page.iter().copied().sum()) + &page.len().to_string();
            async { Ok::<_, Infallible>(Response::new(Body::from(body.into_bytes()))) }
        };
        let (client, mut pager) =
            (Client::new(tower::service_fn(serve), "default"), Pager::new(100));
        let mut pages = Vec::new();
        while let done = pages.iter().sum::<usize>()
            && done < sizes.len()
        {
            let request = |limit| {
                Ok(Request::get("/pods")
                    .extension((done, limit as usize))
                    .body(Vec::new())
                    .unwrap())
            };
            pages.push(pager.fetch(&client, request).await.unwrap());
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

    #[tokio::test]
    async fn the_pages_of_a_long_list_grow() {
        let pages = pages(&[10; 10_000]).await;
        assert_eq!((pages.len(), pages[16], pages[17], pages[45]), (47, 100, 106, 500));
    }
}
