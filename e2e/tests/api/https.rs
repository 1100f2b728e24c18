//! HTTPS on loopback: what stands in for a kubelet or in front of an API server, and a slow caller.

use std::sync::Arc;

use anyhow::Result;
use axum::body::Body;
use axum::http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use mc_e2e::Authority;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// Serves with a certificate from `authority`, and returns the port. With `callers`, a client needs
/// a certificate from that CA.
pub(crate) async fn serve<F: Future<Output = Result<Response<Body>>> + Send>(
    authority: &Authority,
    callers: Option<&Authority>,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) -> Result<u16> {
    let verifier = match callers {
        Some(callers) => {
            let mut roots = RootCertStore::empty();
            roots.add(der(&callers.pem())?)?;
            WebPkiClientVerifier::builder_with_provider(roots.into(), default_provider().into())
                .build()?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let own = authority.issue("server", &["127.0.0.1"])?;
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(
            vec![der(&own.certificate)?],
            PrivateKeyDer::from_pem_slice(own.key.as_bytes())?,
        )?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (port, tls) = (listener.local_addr()?.port(), TlsAcceptor::from(Arc::new(config)));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (tls, service) = (tls.clone(), service_fn(answer.clone()));
            tokio::spawn(async move {
                let stream = TokioIo::new(tls.accept(stream).await?);
                anyhow::Ok(http1::Builder::new().serve_connection(stream, service).await?)
            });
        }
    });
    Ok(port)
}

/// Begins a request, and sends `length` bytes of a body that never ends. Returns the first status
/// code, which is 100 once the server waits for the body.
pub(crate) async fn stall(
    port: u16,
    (name, ca): (&str, &[u8]),
    path: &str,
    length: usize,
) -> Result<(String, TlsStream<TcpStream>)> {
    let mut stream = connect(port, name, ca).await?;
    let head = format!(
        "POST {path} HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        length + 1
    );
    stream.write_all(head.as_bytes()).await?;
    let mut answer = [0; 12];
    stream.read_exact(&mut answer).await?;
    stream.write_all(&vec![b' '; length]).await?;
    stream.flush().await?;
    Ok((String::from_utf8_lossy(&answer[9..]).into_owned(), stream))
}

/// Connects to a `port` of loopback whose certificate is signed by the PEM in `ca`.
async fn connect(port: u16, name: &str, ca: &[u8]) -> Result<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(ca)?)?;
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let socket = TcpStream::connect(("127.0.0.1", port)).await?;
    Ok(TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into()?, socket).await?)
}

/// For a client without credentials that trusts `authority`, or else any server.
pub(crate) fn client_config(url: &str, authority: Option<&Authority>) -> Result<kube::Config> {
    let mut config = kube::Config::new(url.parse()?);
    config.default_retry = false;
    match authority {
        Some(authority) => config.root_cert = Some(vec![der(&authority.pem())?.to_vec()]),
        None => config.accept_invalid_certs = true,
    }
    Ok(config)
}

fn der(pem: &str) -> Result<CertificateDer<'static>> {
    Ok(CertificateDer::from_pem_slice(pem.as_bytes())?)
}
