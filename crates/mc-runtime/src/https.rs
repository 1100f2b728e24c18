//! An HTTPS server whose clients are API servers.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, Response};
use axum::serve::Listener;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::debug;

/// Longer than the API server's 90 s, so that the API server closes an idle connection first.
const IDLE_LIMIT: Duration = Duration::from_secs(120);

/// The most that a connection buffers, which also bounds a request's headers.
const BUFFER: usize = 64 << 10;

/// An extension of each request: the name that its client has asked for in the TLS handshake.
#[derive(Clone)]
pub struct ServerName(pub Arc<str>);

/// What answers the requests.
pub trait Handler: Send + Sync + 'static {
    /// How long a client has for its handshake.
    const TIMEOUT: Duration;

    /// Answers `request`. `chain` holds the client's certificates, if it sent any. A response with
    /// status 101 upgrades the connection.
    fn respond(
        &self,
        chain: &[CertificateDer<'_>],
        request: Request<Incoming>,
    ) -> impl Future<Output = Response<Body>> + Send;
}

/// Serves each connection in a task of its own, and never returns.
pub async fn serve(mut listener: TcpListener, tls: TlsAcceptor, handler: impl Handler) {
    let handler = Arc::new(handler);
    loop {
        let (stream, peer) = Listener::accept(&mut listener).await;
        let (tls, handler) = (tls.clone(), Arc::clone(&handler));
        tokio::spawn(async move {
            if let Err(error) = converse(stream, tls, &*handler).await {
                debug!(%peer, "a connection failed: {error:#}");
            }
        });
    }
}

async fn converse<H: Handler>(
    stream: TcpStream,
    tls: TlsAcceptor,
    handler: &H,
) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let stream = timeout(H::TIMEOUT, tls.accept(stream)).await??;
    let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
    let name = ServerName(stream.get_ref().1.server_name().unwrap_or_default().into());
    let respond = |mut request: Request<Incoming>| {
        request.extensions_mut().insert(name.clone());
        async { Ok::<_, Infallible>(handler.respond(&chain, request).await) }
    };
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT).max_buf_size(BUFFER);
    Ok(http.serve_connection(TokioIo::new(stream), service_fn(respond)).with_upgrades().await?)
}
