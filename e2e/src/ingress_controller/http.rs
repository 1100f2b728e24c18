//! HTTP/1.1 and HTTP/2, with upgrades and TLS, for the stand-ins and their clients.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
pub use axum::body::Body;
use axum::http::{Version, header};
use hyper::client::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::objects::file_of;

/// A request.
pub type Request = axum::http::Request<Body>;

/// A response.
pub type Response = axum::http::Response<Body>;

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

/// The request's host, with any port.
pub(super) fn authority(request: &Request) -> &str {
    let named = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    named.or(request.uri().authority().map(|authority| authority.as_str())).unwrap_or_default()
}

/// Answers the requests on one connection.
pub(super) async fn answer<Reply>(
    stream: impl Stream,
    reply: impl Fn(Request) -> Reply + Send + 'static,
) where
    Reply: Future<Output = Response> + Send + 'static,
{
    let service = service_fn(move |request: hyper::Request<_>| {
        let reply = reply(request.map(Body::new));
        async { Ok::<_, Infallible>(reply.await) }
    });
    let server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    // A client may hang up at any time.
    let _ = server.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
}

/// Sends `request` to `address` on a new connection, in the request's own HTTP version. Its URI
/// gives the host.
pub async fn send(address: SocketAddr, request: Request) -> Result<Response> {
    exchange(TcpStream::connect(address).await?, request).await
}

/// Like `send`, but over TLS, trusting only the certificate in `secret`.
pub async fn send_securely(
    address: SocketAddr,
    secret: &Value,
    request: Request,
) -> Result<Response> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(&file_of(secret, "tls.crt")?)?)?;
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?;
    let config = config.with_root_certificates(roots).with_no_client_auth();
    let name =
        ServerName::try_from(request.uri().host().context("the URI has no host")?.to_owned())?;
    let stream =
        TlsConnector::from(Arc::new(config)).connect(name, TcpStream::connect(address).await?);
    exchange(stream.await?, request).await
}

async fn exchange(stream: impl Stream, mut request: Request) -> Result<Response> {
    let stream = TokioIo::new(stream);
    if request.version() == Version::HTTP_2 {
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
        tokio::spawn(connection);
        return Ok(sender.send_request(request).await?.map(Body::new));
    }
    let host = authority(&request).parse()?;
    request.headers_mut().insert(header::HOST, host);
    *request.uri_mut() =
        request.uri().path_and_query().map_or("/", |path| path.as_str()).parse()?;
    let (mut sender, connection) = http1::handshake(stream).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender.send_request(request).await?.map(Body::new))
}

/// A GET of `url`.
pub fn get(url: &str, headers: &[(&str, &str)]) -> Result<Request> {
    let request = headers
        .iter()
        .fold(hyper::Request::get(url), |request, &(name, value)| request.header(name, value));
    Ok(request.body(Body::empty())?)
}

/// The body of a 200, or else the status.
pub async fn outcome(response: Response) -> Result<String> {
    if response.status() != 200 {
        return Ok(response.status().as_str().to_owned());
    }
    Ok(String::from_utf8(axum::body::to_bytes(response.into_body(), usize::MAX).await?.into())?)
}
