//! The HTTPS server that answers admission requests.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, Response, StatusCode, header};
use axum::response::IntoResponse;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use kube::core::DynamicObject;
use kube::core::admission::AdmissionReview;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::CertificateDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::{SemaphorePermit, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{Reviewer, Route};
use crate::admin::{BindAddress, bind};
use crate::{counter, https};

static REVIEWS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counter("mc_webhook_reviews_total", "Admission reviews answered.", &["path", "allowed"])
});

/// A request up to this size needs no permit, so callers that stall cannot hold it up.
const SMALL: usize = 128 << 10;

/// The key to answer with. Each handshake takes the newest.
#[derive(Debug, Default)]
pub(super) struct ServingKey(pub Mutex<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for ServingKey {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().clone()
    }
}

struct Server {
    reviewer: Arc<dyn Reviewer>,
    leaving: watch::Receiver<bool>,
}

/// Binds `address` and serves it in the background.
pub(super) async fn start(
    address: BindAddress,
    reviewer: Arc<dyn Reviewer>,
    key: Arc<ServingKey>,
    leaving: watch::Receiver<bool>,
) -> anyhow::Result<()> {
    let Some(listener) = bind("--webhook-bind-address", &address).await? else { return Ok(()) };
    let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(key);
    let tls = TlsAcceptor::from(Arc::new(config));
    let server = Server { reviewer, leaving };
    tokio::spawn(https::serve(listener, tls, server));
    Ok(())
}

impl https::Handler for Server {
    /// The API server's default timeout for a webhook.
    const TIMEOUT: Duration = Duration::from_secs(10);

    async fn respond(
        &self,
        _: &[CertificateDer<'_>],
        request: Request<Incoming>,
    ) -> Response<Body> {
        let answered = timeout(Self::TIMEOUT, self.answer(request)).await;
        let mut response = answered.unwrap_or_else(|_| StatusCode::REQUEST_TIMEOUT.into_response());
        // During shutdown, close the connection, or the API server would reuse it until we exit.
        if *self.leaving.borrow() {
            let close = header::HeaderValue::from_static("close");
            response.headers_mut().insert(header::CONNECTION, close);
        }
        response
    }
}

impl Server {
    async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        let path = request.uri().path().to_owned();
        let Some(route) = self.reviewer.route(&path) else {
            return (StatusCode::NOT_FOUND, "no webhook has this path\n").into_response();
        };
        let (body, _permit) = read(request.into_body(), &route).await.unwrap_or_default();
        let review = serde_json::from_slice::<AdmissionReview<DynamicObject>>(&body).ok();
        let Some(request) = review.and_then(|review| review.try_into().ok()) else {
            return (StatusCode::BAD_REQUEST, "expected an AdmissionReview\n").into_response();
        };
        let response = self.reviewer.review(&path, &request);
        REVIEWS.with_label_values(&[route.name, &response.allowed.to_string()]).inc();
        let body = serde_json::to_vec(&response.into_review()).unwrap_or_default();
        ([(header::CONTENT_TYPE, "application/json")], body).into_response()
    }
}

/// The whole `body`, with the permit that a large one needs.
async fn read<'a>(
    body: Incoming,
    route: &'a Route<'_>,
) -> Option<(Vec<u8>, Option<SemaphorePermit<'a>>)> {
    let (mut body, mut bytes, mut permit) =
        (Limited::new(body, route.body_limit), Vec::new(), None);
    while let Some(frame) = body.frame().await {
        let data = frame.ok()?.into_data().unwrap_or_default();
        if bytes.len() + data.len() > SMALL && permit.is_none() {
            permit = route.permits.acquire().await.ok();
        }
        bytes.extend_from_slice(&data);
    }
    Some((bytes, permit))
}
