//! One probe, as Knative's activator and queue-proxy expect it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::{Request, Response, header};
use hyper_util::rt::TokioIo;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{ProbeTarget, Strictness};
use crate::api::{HASH_HEADER, HASH_WANTED};

const TIMEOUT: Duration = Duration::from_secs(1);

static TLS: LazyLock<Result<TlsConnector, rustls::Error>> = LazyLock::new(|| {
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions()?.dangerous();
    let mut config =
        config.with_custom_certificate_verifier(Arc::new(AnyCertificate)).with_no_client_auth();
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config).into())
});

pub(super) async fn send(target: &ProbeTarget) -> anyhow::Result<Response<()>> {
    let response =
        tokio::time::timeout(TIMEOUT, dial(target)).await.context("no answer within 1s")?;
    response.map_err(|error| anyhow!("{}", error.root_cause()))
}

/// An answer that says nothing of the routes passes, so that a filter in front of them, such
/// as one that wants a login, cannot hold readiness back.
pub(super) fn check(
    response: &Response<()>,
    hash: &str,
    strictness: Strictness,
) -> anyhow::Result<()> {
    match (response.status().as_u16(), response.headers().get(HASH_HEADER)) {
        (200, Some(served)) if served != hash => bail!("it still serves older routes"),
        (404, _) => bail!("it answers 404: it has no such route"),
        (503, _) => bail!("it answers 503: it cannot reach the backend"),
        (code @ (400 | 500..), _) if strictness == Strictness::Strict => bail!("it answers {code}"),
        _ => Ok(()),
    }
}

async fn dial(target: &ProbeTarget) -> anyhow::Result<Response<()>> {
    let mut request = Request::get(&target.path)
        .header(header::HOST, format!("{}:{}", target.host, target.server_port))
        .header(header::USER_AGENT, "Knative-Ingress-Probe")
        .header("K-Network-Probe", "probe")
        .header(HASH_HEADER, HASH_WANTED);
    for (name, value) in &target.headers {
        request = request.header(name, value);
    }
    let request = request.body(String::new())?;
    let mut stream = TcpStream::connect(&target.address).await?;
    let (from, to) = (stream.local_addr()?, stream.peer_addr()?);
    if target.wants_proxy_protocol {
        let family = if to.is_ipv4() { "TCP4" } else { "TCP6" };
        let line =
            format!("PROXY {family} {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port());
        stream.write_all(line.as_bytes()).await?;
    }
    if !target.is_https {
        return exchange(stream, request).await;
    }
    let name = ServerName::try_from(target.host.clone()).unwrap_or(to.ip().into());
    exchange(TLS.clone()?.connect(name, stream).await?, request).await
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<String>,
) -> anyhow::Result<Response<()>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let mut response = std::pin::pin!(sender.send_request(request));
    let response = tokio::select! {
        response = &mut response => response,
        // The connection may close after the response has arrived.
        _ = connection => response.await,
    };
    Ok(response?.map(drop))
}

/// Accepts any certificate. A probe carries nothing secret, and only asks what a pod serves.
#[derive(Debug)]
struct AnyCertificate;

type Verified<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verified<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_that_shows_missing_routes_fails() {
        let passes = |status: u16, hash: Option<&str>| {
            let mut response = Response::builder().status(status);
            if let Some(hash) = hash {
                response = response.header(HASH_HEADER, hash);
            }
            check(&response.body(()).unwrap(), "new", Strictness::Strict).is_ok()
        };
        let broken = Response::builder().status(500).body(()).unwrap();
        assert!(
            !passes(400, None)
                && !passes(500, None)
                && check(&broken, "new", Strictness::Lax).is_ok()
        );
        assert!(
            passes(200, Some("new")) && passes(200, None) && passes(301, None) && passes(403, None)
        );
        assert!(!passes(200, Some("old")) && !passes(404, None) && !passes(503, Some("new")));
    }
}
