//! Checks a request, passes it on, and after an upgrade passes bytes both ways.

use std::sync::LazyLock;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::response::IntoResponse;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::upgrade;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use mc_runtime::{counter, histogram, https};
use prometheus::{HistogramVec, IntCounterVec};
use rustls::pki_types::CertificateDer;
use tokio::time::timeout;
use tracing::warn;

use super::errors::{self, PodCopy};
use super::reload::Current;
use super::route::Route;
use super::tls::Callers;
use crate::conversion::{keys, names};

/// The headers that an upgrade needs. Any other might let a caller borrow or change our identity.
const HEADERS: [&str; 7] = [
    "connection",
    "upgrade",
    "x-stream-protocol-version",
    "sec-websocket-key",
    "sec-websocket-version",
    "sec-websocket-protocol",
    "sec-websocket-extensions",
];

/// The longest error that is passed on. An API server reads 50,000 bytes of one.
const LONGEST_ERROR: usize = 1 << 20;

static REQUESTS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counter("vn_agent_total_requests", "Requests answered.", &["code", "method"]));
static LATENCY: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram("vn_agent_request_latencies", "Seconds until the head of an answer.", &[])
});

pub(super) struct Proxy {
    pub callers: Callers,
    pub api_server: Client,
    pub kubelet: Current<Option<Client>>,
}

type Denial = (StatusCode, String);

impl https::Handler for Proxy {
    /// Also limits the wait for a response's headers. The stream after them may last for ever.
    const TIMEOUT: Duration = Duration::from_secs(30);

    async fn respond(
        &self,
        chain: &[CertificateDer<'_>],
        request: Request<Incoming>,
    ) -> Response<Body> {
        let method = ["get", "post"]
            .into_iter()
            .find(|name| request.method().as_str().eq_ignore_ascii_case(name));
        let _timer = LATENCY.with_label_values::<&str>(&[]).start_timer();
        let answer = timeout(Self::TIMEOUT, self.answer(chain, request)).await;
        let answer = answer.unwrap_or_else(|_| {
            Err((StatusCode::GATEWAY_TIMEOUT, "the super cluster does not answer".to_owned()))
        });
        let response = answer.unwrap_or_else(IntoResponse::into_response);
        REQUESTS.with_label_values(&[response.status().as_str(), method.unwrap_or("other")]).inc();
        response
    }
}

impl Proxy {
    async fn answer(
        &self,
        chain: &[CertificateDer<'_>],
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>, Denial> {
        let tenant =
            self.callers.identify(chain).map_err(|why| (StatusCode::FORBIDDEN, why.to_string()))?;
        let url = request.uri();
        let route = Route::parse(request.method(), url.path(), url.query().unwrap_or_default())
            .map_err(|(status, why)| (status, why.to_owned()))?;
        let copy = self.find_copy(&tenant, &route).await?;
        let kubelet = self.kubelet.borrow().clone();
        let (client, url) = match &kubelet {
            Some(kubelet) => (kubelet, route.at_kubelet(&copy.namespace, &copy.uid)),
            None => (&self.api_server, route.at_api_server(&copy.namespace)),
        };
        let headers = request.headers().iter().filter(|(name, _)| HEADERS.contains(&name.as_str()));
        let onward = headers
            .fold(Request::builder().method(request.method()).uri(url), |onward, (name, value)| {
                onward.header(name, value)
            });
        let mut response = client
            .send(onward.body(kube::client::Body::empty()).map_err(failure)?)
            .await
            .map_err(failure)?;

        if response.status().is_client_error() || response.status().is_server_error() {
            let (mut head, body) = response.into_parts();
            let body = to_bytes(Body::new(body), LONGEST_ERROR).await.map_err(failure)?;
            let text = errors::for_tenant(&route, &copy, head.status, &body);
            head.headers.remove(CONTENT_LENGTH);
            if route.is_for_logs() {
                head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
            }
            return Ok(Response::from_parts(head, text.into()));
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let ends = (upgrade::on(&mut request), upgrade::on(&mut response));
            tokio::spawn(async move {
                let (caller, pod) = tokio::try_join!(ends.0, ends.1)?;
                anyhow::Ok(
                    tokio::io::copy_bidirectional(
                        &mut TokioIo::new(caller),
                        &mut TokioIo::new(pod),
                    )
                    .await?,
                )
            });
        }
        Ok(response.map(Body::new))
    }

    /// The pod's copy. Its owner annotations are checked, since two tenants' namespaces
    /// can map to the same super Namespace name.
    async fn find_copy(&self, tenant: &str, route: &Route<'_>) -> Result<PodCopy, Denial> {
        let namespace = names::super_namespace(tenant, route.namespace);
        let pods = Api::<Pod>::namespaced(self.api_server.clone(), &namespace);
        let found = pods
            .get_metadata_opt(route.pod)
            .await
            .map_err(failure)?
            .map(|pod| pod.metadata)
            .unwrap_or_default();
        let stamp = |key| found.annotations.as_ref()?.get(key).map(String::as_str);
        let is_its_own = stamp(keys::CLUSTER) == Some(tenant)
            && stamp(keys::NAMESPACE) == Some(route.namespace)
            && route.uid.is_none_or(|uid| stamp(keys::UID) == Some(uid));
        // A kubelet says this of a pod that it does not have.
        let missing = || (StatusCode::NOT_FOUND, "pod does not exist".to_owned());
        let uid = found.uid.clone().filter(|_| is_its_own).ok_or_else(missing)?;
        let original_uid = stamp(keys::UID).unwrap_or(&uid).to_owned();
        Ok(PodCopy { namespace, uid, original_uid })
    }
}

fn failure(error: impl std::fmt::Display) -> Denial {
    warn!("cannot pass a request on: {error}");
    (StatusCode::BAD_GATEWAY, "vn-agent cannot reach the pod; its log says why".to_owned())
}
