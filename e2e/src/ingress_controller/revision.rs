//! Stands in for a Knative Revision with its queue-proxy.
//!
//! | Request | Answer |
//! |---|---|
//! | a probe | the hash that it came with |
//! | an upgrade | the Revision's name and a newline, then whatever it is sent |
//! | gRPC | the request's own messages, and the name as a trailer |
//! | `/flaky` | 503 every other time, beginning with the first |
//! | `/slow` | the name, after ten seconds |
//! | any other | the name, with each request header again as `seen-<header>` |

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use super::http::{self, Body, Request, Response};

struct Revision {
    name: String,
    has_failed: AtomicBool,
}

/// Serves until it is dropped.
pub async fn serve(listener: TcpListener, name: String) -> std::io::Result<()> {
    let revision = Arc::new(Revision { name, has_failed: false.into() });
    loop {
        let revision = Arc::clone(&revision);
        let reply = move |request| {
            let revision = Arc::clone(&revision);
            async move {
                revision.reply(request).await.map_err(|_| StatusCode::BAD_REQUEST).into_response()
            }
        };
        tokio::spawn(http::answer(listener.accept().await?.0, reply));
    }
}

impl Revision {
    async fn reply(&self, mut request: Request) -> Result<Response> {
        let (name, headers) = (self.name.clone(), request.headers().clone());
        let mut response = hyper::Response::builder();
        if let Some(hash) =
            headers.get("k-network-hash").filter(|_| headers.contains_key("k-network-probe"))
        {
            return Ok(response.header("k-network-hash", hash).body(Body::empty())?);
        }
        if let Some(protocol) = headers.get(header::UPGRADE) {
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async move {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await?));
                to.write_all(format!("{name}\n").as_bytes()).await?;
                anyhow::Ok(tokio::io::copy(&mut from, &mut to).await?)
            });
            let response = response.status(101).header(header::CONNECTION, "upgrade");
            return Ok(response.header(header::UPGRADE, protocol).body(Body::empty())?);
        }
        if headers.get(header::CONTENT_TYPE).is_some_and(|sort| sort == "application/grpc") {
            let trailers = HeaderMap::from_iter([
                ("grpc-status".parse()?, 0.into()),
                ("grpc-message".parse()?, name.parse()?),
            ]);
            return Ok(response.body(Body::new(
                request.into_body().with_trailers(async { Some(Ok(trailers)) }),
            ))?);
        }
        match request.uri().path() {
            "/flaky" if !self.has_failed.fetch_not(Ordering::Relaxed) => {
                response = response.status(503)
            }
            "/slow" => tokio::time::sleep(Duration::from_secs(10)).await,
            _ => {}
        }
        for (name, value) in &headers {
            response = response.header(format!("seen-{name}"), value);
        }
        Ok(response.header("seen-version", format!("{:?}", request.version())).body(name.into())?)
    }
}
