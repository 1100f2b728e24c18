//! An admission webhook for pods to run. It denies an object that is labelled `deny`, and
//! annotates any other with `admitted`.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use data_encoding::BASE64;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, header};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::pod::PORT;

pub(super) async fn serve(folder: &Path) -> Result<()> {
    let certificate = CertificateDer::from_pem_file(folder.join("tls.crt"))?;
    let key = PrivateKeyDer::from_pem_file(folder.join("tls.key"))?;
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    let tls = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind(("0.0.0.0", PORT)).await?;
    loop {
        let handshake = tls.accept(listener.accept().await?.0);
        tokio::spawn(async move {
            let stream = TokioIo::new(handshake.await?);
            let server = auto::Builder::new(TokioExecutor::new());
            server.serve_connection(stream, service_fn(review)).await
        });
    }
}

async fn review(request: Request<Incoming>) -> Result<Response<String>> {
    let review: Value = serde_json::from_slice(&request.collect().await?.to_bytes())?;
    let mut response = if review["request"]["object"]["metadata"]["labels"]["deny"].is_string() {
        json!({"allowed": false, "status": {"code": 403, "message": "it is labelled deny"}})
    } else {
        let patch =
            json!([{"op": "add", "path": "/metadata/annotations", "value": {"admitted": "true"}}]);
        let patch = BASE64.encode(patch.to_string().as_bytes());
        json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})
    };
    response["uid"] = review["request"]["uid"].clone();
    let reply =
        json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response});
    Ok(Response::builder()
        .header(header::CONTENT_TYPE, "application/json")
        .body(reply.to_string())?)
}
