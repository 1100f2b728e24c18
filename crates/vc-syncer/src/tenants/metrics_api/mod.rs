//! Serves each tenant's API server the metrics of that tenant's pods, from the super cluster's
//! metrics-server. The API server has authorized its user already, so only its identity is checked.

mod query;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::response::IntoResponse;
use http::{Request, Response, StatusCode, header};
use hyper::body::Incoming;
use mc_core::certificate::Certificate;
use mc_runtime::cache::{Cache, Watch};
use mc_runtime::https::{self, Handler, ServerName};
use mc_runtime::remote::RequiredCluster;
use mc_runtime::{BindAddress, Kind, Runtime};
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use super::Tenants;
use super::connection::Connection;
use crate::client_certificates;
use crate::conversion::names::SYSTEM;
use crate::flags::Options;
use crate::json::Json;
use crate::object::CachedObject;
use crate::sharing::metrics::{self, GROUP, VERSION};

pub(super) struct MetricsApi {
    pub address: (Ipv4Addr, u16),
    /// The certificate, in PEM. It is its own CA, and its key never leaves the process.
    pub ca_bundle: String,
    /// The super cluster's PodMetrics.
    pub source: Cache<CachedObject>,
    acceptor: TlsAcceptor,
}

/// The certificates with which a tenant's API server calls aggregated APIs.
pub(super) struct FrontProxy {
    roots: Arc<RootCertStore>,
    /// Empty for any.
    names: Vec<String>,
}

/// An HTTP status, and the message of its `Status`.
type Failure = (StatusCode, String);

impl MetricsApi {
    /// `None` unless a tenant gets metrics, and this process has an address that one could be given.
    pub(super) fn new(
        runtime: &Runtime,
        host: Option<&RequiredCluster>,
        options: &Options,
    ) -> Result<Option<Self>> {
        let (BindAddress::Port(port) | BindAddress::Host(_, port), Some(IpAddr::V4(ip)), true) = (
            &options.sharing.metrics_api_bind_address,
            options.webhook.advertised_ip(),
            options.sharing.all().any(|it| it.metrics) && !runtime.writer().is_dry_run(),
        ) else {
            return Ok(None);
        };
        let made = rcgen::generate_simple_self_signed([format!("*.{SYSTEM}.svc")])?;
        let private = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        let key = CertifiedKey::from_der(
            vec![made.cert.der().clone()],
            private,
            &client_certificates::provider(),
        )?;
        let kind = Kind::of_crd(&format!("pods.{GROUP}"));
        Ok(Some(Self {
            address: (ip, *port),
            ca_bundle: made.cert.pem(),
            source: runtime.reader(Watch::all("pod-metrics", kind).at(host)),
            acceptor: client_certificates::acceptor(SingleCertAndKey::from(key))?,
        }))
    }
}

impl FrontProxy {
    /// Reads the ConfigMap `extension-apiserver-authentication`.
    pub(super) fn read(config_map: &Value) -> Option<Self> {
        let data = &config_map["data"];
        Some(Self {
            roots: client_certificates::roots(data["requestheader-client-ca-file"].as_str()?),
            names: serde_json::from_str::<Option<_>>(
                data["requestheader-allowed-names"].as_str().unwrap_or("[]"),
            )
            .ok()?
            .unwrap_or_default(),
        })
    }

    fn has_sent(&self, chain: &[CertificateDer<'_>]) -> bool {
        let name = chain.first().and_then(|leaf| Certificate::from_der(leaf.to_vec())?.common_name);
        (self.names.is_empty() || name.is_some_and(|name| self.names.contains(&name)))
            && client_certificates::is_signed_by(chain, Arc::clone(&self.roots))
    }
}

pub(super) fn serve(runtime: &mut Runtime, tenants: &Arc<Tenants>) {
    let Some(api) = &tenants.metrics_api else { return };
    let (acceptor, server) = (api.acceptor.clone(), Server(Arc::clone(tenants)));
    let address = tenants.options.sharing.metrics_api_bind_address.clone();
    runtime.listen("--metrics-api-bind-address", address, |listener| {
        https::serve(listener, acceptor, server)
    });
}

struct Server(Arc<Tenants>);

impl Handler for Server {
    const TIMEOUT: Duration = Duration::from_secs(10);

    async fn respond(
        &self,
        chain: &[CertificateDer<'_>],
        request: Request<Incoming>,
    ) -> Response<Body> {
        let (head, _) = request.into_parts();
        let answer = match self.caller(chain, head.extensions.get()) {
            // An API server's check of availability names no Service, and this answer is the same for all.
            _ if head.uri.path().trim_end_matches('/') == format!("/apis/{GROUP}/{VERSION}") => {
                Ok(metrics::discovery())
            }
            None => {
                Err((StatusCode::UNAUTHORIZED, "only a tenant's API server may call".to_owned()))
            }
            Some(_) if head.method != "GET" => {
                Err((StatusCode::METHOD_NOT_ALLOWED, "metrics can only be read".to_owned()))
            }
            Some(tenant) => query::answer(&self.0, &tenant, &head.uri).await,
        };
        let (code, body) = answer.map(|body| (StatusCode::OK, body)).unwrap_or_else(|(code, message)| {
            let mut status = json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code.as_u16(), "message": message});
            status.set("reason", code.canonical_reason().map(|reason| reason.replace(' ', "")));
            (code, status)
        });
        (code, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
    }
}

impl Server {
    fn caller(
        &self,
        chain: &[CertificateDer<'_>],
        name: Option<&ServerName>,
    ) -> Option<Arc<Connection>> {
        let service = name?.0.split('.').next()?;
        let mut all = self.0.all_live().into_iter().filter(|it| it.config.sharing.metrics);
        let tenant = all.find(|tenant| metrics::service_key(&tenant.key).name == service)?;
        let is_authentic = tenant.addons.front_proxy.lock().as_ref()?.has_sent(chain);
        is_authentic.then_some(tenant)
    }
}
