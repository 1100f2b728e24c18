//! Calls to a cluster's API without a kubectl for each. One `kubectl proxy` serves them on a Unix
//! socket, which is reachable from any network namespace.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use axum::body::{Body, to_bytes};
use axum::http::{Method, Request, header};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::time::{Duration, timeout};

use super::NodeCluster;
use crate::Process;

const PATIENCE: Duration = Duration::from_secs(60);

/// A cluster's API, as its administrator.
pub(crate) struct Api {
    socket: PathBuf,
    _proxy: Process,
}

impl Api {
    pub(crate) async fn of(site: &NodeCluster) -> Result<Self> {
        let socket = site.bed().dir().join(format!("{:08x}.sock", fastrand::u32(..)));
        let proxy = site.spawn_kubectl(&format!("proxy --unix-socket={}", socket.display()))?;
        proxy.await_start(async || Ok(UnixStream::connect(&socket).await.map(drop)?)).await?;
        Ok(Self { socket, _proxy: proxy })
    }

    /// Returns the reply's body. The error of a refused call is its status code and message.
    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<String> {
        let content_type = match method {
            Method::PATCH => "application/strategic-merge-patch+json",
            _ => "application/json",
        };
        let request = (Request::builder().method(method).uri(path))
            .header(header::HOST, "localhost")
            .header(header::CONTENT_TYPE, content_type)
            .body(Body::from(body.map(Value::to_string).unwrap_or_default()))?;
        timeout(PATIENCE, self.send(request)).await.context("there is no reply")?
    }

    async fn send(&self, request: Request<Body>) -> Result<String> {
        let stream = TokioIo::new(UnixStream::connect(&self.socket).await?);
        let (mut sender, connection) = http1::handshake(stream).await?;
        tokio::spawn(connection);
        let (reply, body) = sender.send_request(request).await?.into_parts();
        let text = String::from_utf8(to_bytes(Body::new(body), usize::MAX).await?.into())?;
        ensure!(reply.status.is_success(), "{} {}", reply.status.as_u16(), message(&text));
        Ok(text)
    }
}

fn message(body: &str) -> String {
    let status: Value = serde_json::from_str(body).unwrap_or_default();
    status["message"].as_str().unwrap_or(body).to_owned()
}
