//! What Envoy would do with a connection.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::HttpBody;
use axum::http::{HeaderName, StatusCode, Version, header};
use axum::response::IntoResponse;
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use super::mesh::{Mesh, View};
use super::routing::{Server, closest, host_of, pick};
use crate::ingress_controller::http::{self, Body, Request, Response, Stream};
use crate::ingress_controller::objects::file_of;
use crate::kinds;

pub(super) async fn listen(listener: TcpListener, port: u16, mesh: Arc<Mesh>) {
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(connect(stream, port, Arc::clone(&mesh)));
    }
}

/// Serves one connection, or closes it if no Gateway server matches.
async fn connect(stream: TcpStream, port: u16, mesh: Arc<Mesh>) -> Result<()> {
    let (view, servers) = (mesh.view(), mesh.view().servers(port));
    if servers.first().context("nothing listens")?.spec["port"]["protocol"] != "HTTPS" {
        answer(stream, mesh, move |view| view.servers(port)).await;
        return Ok(());
    }
    let hello = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream).await?;
    let server = closest(&servers, hello.client_hello().server_name().context("no SNI")?)
        .context("no server")?
        .clone();
    let name = server.spec["tls"]["credentialName"].as_str().unwrap_or_default();
    let secret =
        view.get(kinds::SECRET, &format!("{}/{name}", view.namespace)).context("no Secret")?;
    let chain = vec![CertificateDer::from_pem_slice(&file_of(secret, "tls.crt")?)?];
    let key = PrivateKeyDer::from_pem_slice(&file_of(secret, "tls.key")?)?;
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?;
    let config = config.with_no_client_auth().with_single_cert(chain, key)?;
    answer(hello.into_stream(config.into()).await?, mesh, move |_| vec![server.clone()]).await;
    Ok(())
}

async fn answer(
    stream: impl Stream,
    mesh: Arc<Mesh>,
    servers: impl Fn(&View) -> Vec<Server> + Send + 'static,
) {
    let reply = move |request| {
        let view = mesh.view();
        let servers = servers(&view);
        async move { reply(&view, &servers, request).await }
    };
    http::answer(stream, reply).await;
}

async fn reply(view: &View, servers: &[Server], request: Request) -> Response {
    let host = host_of(&request);
    if closest(servers, host).is_some_and(|server| server.spec["tls"]["httpsRedirect"] == true) {
        let location = format!("https://{host}{}", request.uri().path());
        return (StatusCode::MOVED_PERMANENTLY, [(header::LOCATION, location)]).into_response();
    }
    let Some(route) = view.route(servers, &request) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let limit = route["timeout"].as_str().and_then(|time| humantime::parse_duration(time).ok());
    match timeout(limit.unwrap_or(Duration::MAX), forward(view, route, request)).await {
        Ok(Ok(response)) => response,
        Ok(Err(_)) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        Err(_) => StatusCode::GATEWAY_TIMEOUT.into_response(),
    }
}

async fn forward(view: &View, route: &Value, mut request: Request) -> Result<Response> {
    let split = pick(route).context("no destination")?;
    let (address, wants_http2) = view.endpoint(&split["destination"]).context("no endpoint")?;
    let host = route["rewrite"]["authority"].as_str().unwrap_or(http::authority(&request));
    let uri = format!(
        "http://{host}{}",
        request.uri().path_and_query().map_or("/", |path| path.as_str())
    );
    let client_side = hyper::upgrade::on(&mut request);

    let (mut head, body) = request.into_parts();
    (head.uri, head.version) =
        (uri.parse()?, if wants_http2 { Version::HTTP_2 } else { Version::HTTP_11 });
    head.headers.remove(header::HOST);
    for (name, value) in [route, split]
        .into_iter()
        .filter_map(|it| it["headers"]["request"]["set"].as_object())
        .flatten()
    {
        head.headers
            .insert(name.parse::<HeaderName>()?, value.as_str().unwrap_or_default().parse()?);
    }
    // Istio's default policy does not retry a 503.
    let mut conditions = route["retries"]["retryOn"].as_str().unwrap_or_default().split(',');
    let is_retried = conditions.any(|it| ["503", "5xx", "gateway-error"].contains(&it));
    let attempts = route["retries"]["attempts"].as_u64();
    let mut retries = attempts.filter(|_| is_retried && body.is_end_stream()).unwrap_or(0);
    let mut response = http::send(address, Request::from_parts(head.clone(), body)).await?;
    while response.status() == 503 && retries > 0 {
        retries -= 1;
        response = http::send(address, Request::from_parts(head.clone(), Body::empty())).await?;
    }

    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let backend_side = hyper::upgrade::on(&mut response);
        tokio::spawn(async {
            let (mut client, mut backend) =
                (TokioIo::new(client_side.await?), TokioIo::new(backend_side.await?));
            anyhow::Ok(tokio::io::copy_bidirectional(&mut client, &mut backend).await?)
        });
    }
    *response.version_mut() = Version::default();
    Ok(response)
}
