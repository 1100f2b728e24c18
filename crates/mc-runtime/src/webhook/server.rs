//! HTTPS in, an AdmissionReview out.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::{Request, Response, StatusCode, header};
use axum::response::IntoResponse;
use axum::serve::Listener;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use kube::core::DynamicObject;
use kube::core::admission::AdmissionReview;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use super::Webhooks;
use crate::admin::{BindAddress, bind};
use crate::counter;

/// A review holds an object twice, and the API server takes 3 MiB.
const BODY_LIMIT: usize = 7 << 20;

/// How many bodies are read at a time. Anything in the cluster can connect.
const BODIES: usize = 8;

/// The API server's own default patience with a webhook.
const PATIENCE: Duration = Duration::from_secs(10);

/// Longer than the API server's 90 s, so that it is the one to close an idle connection.
const IDLE_LIMIT: Duration = Duration::from_secs(120);

static REVIEWS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counter("mc_webhook_reviews_total", "Admission reviews answered.", &["path", "allowed"])
});

/// The key to answer with. Each handshake takes the newest.
#[derive(Debug, Default)]
pub(super) struct ServingKey(pub Mutex<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for ServingKey {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().clone()
    }
}

struct Server {
    webhooks: Arc<Webhooks>,
    tls: TlsAcceptor,
    bodies: Semaphore,
    leaving: watch::Receiver<bool>,
}

/// Binds `address` and serves it in the background.
pub(super) async fn start(
    address: BindAddress,
    webhooks: Arc<Webhooks>,
    key: Arc<ServingKey>,
    leaving: watch::Receiver<bool>,
) -> anyhow::Result<()> {
    let Some(mut listener) = bind("--webhook-bind-address", &address).await? else { return Ok(()) };
    let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(key);
    let tls = TlsAcceptor::from(Arc::new(config));
    let server = Arc::new(Server { webhooks, tls, bodies: Semaphore::new(BODIES), leaving });
    tokio::spawn(async move {
        loop {
            let (stream, peer) = Listener::accept(&mut listener).await;
            let server = Arc::clone(&server);
            tokio::spawn(async move {
                if let Err(error) = server.converse(stream).await {
                    debug!(%peer, "a webhook connection failed: {error:#}");
                }
            });
        }
    });
    Ok(())
}

impl Server {
    async fn converse(&self, stream: TcpStream) -> anyhow::Result<()> {
        stream.set_nodelay(true)?;
        let stream = timeout(PATIENCE, self.tls.accept(stream)).await??;
        let respond = |request| async {
            let answered = timeout(PATIENCE, self.answer(request)).await;
            let mut response =
                answered.unwrap_or_else(|_| StatusCode::REQUEST_TIMEOUT.into_response());
            // The API server would otherwise keep to this connection until we end under it.
            if *self.leaving.borrow() {
                let close = header::HeaderValue::from_static("close");
                response.headers_mut().insert(header::CONNECTION, close);
            }
            Ok::<_, Infallible>(response)
        };
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
        Ok(http.serve_connection(TokioIo::new(stream), service_fn(respond)).await?)
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        let path = request.uri().path();
        let Some(hook) = self.webhooks.hooks.iter().find(|hook| hook.path == path) else {
            return (StatusCode::NOT_FOUND, "no webhook has this path\n").into_response();
        };
        let _reading = self.bodies.acquire().await;
        let body = to_bytes(Body::new(request.into_body()), BODY_LIMIT).await.unwrap_or_default();
        let review = serde_json::from_slice::<AdmissionReview<DynamicObject>>(&body).ok();
        let Some(request) = review.and_then(|review| review.try_into().ok()) else {
            return (StatusCode::BAD_REQUEST, "expected an AdmissionReview\n").into_response();
        };
        let response = (hook.review)(&request);
        REVIEWS.with_label_values(&[&hook.path, &response.allowed.to_string()]).inc();
        let body = serde_json::to_vec(&response.into_review()).unwrap_or_default();
        ([(header::CONTENT_TYPE, "application/json")], body).into_response()
    }
}
