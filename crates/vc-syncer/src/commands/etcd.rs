//! A control plane's etcd, through a forwarded port and etcd's JSON gateway.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use data_encoding::BASE64;
use http::{Request, header};
use http_body_util::BodyExt;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use kube::Client;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::client_certificates;
use crate::control_plane::ETCD_PORT;
use crate::control_plane::pki::Pki;
use crate::json::Json;

/// The keys of an API server lie between these two.
pub(super) const FIRST: &[u8] = b"/registry/";
const END: &[u8] = b"/registry0";

const TIMEOUT: Duration = Duration::from_secs(120);

/// etcd's limits on a transaction are 128 operations and 1.5 MiB.
const MOST_ENTRIES: usize = 100;
const MOST_BYTES: usize = 1 << 20;

pub(super) struct Etcd(SendRequest<String>);

/// A key and its value, both in base64.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub(super) struct Entry {
    pub key: String,
    pub value: String,
}

impl Etcd {
    pub(super) async fn connect(client: &Client, cluster_key: &str, pki: &Pki) -> Result<Self> {
        let (certificate, key) = (pki.get("etcd.crt"), pki.get("etcd.key"));
        let config = ClientConfig::builder_with_provider(client_certificates::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(client_certificates::roots(certificate))
            .with_client_auth_cert(
                vec![CertificateDer::from_pem_slice(certificate.as_bytes())?],
                PrivateKeyDer::from_pem_slice(key.as_bytes())?,
            )?;
        let stream = crate::port_forward::connect(client, cluster_key, ETCD_PORT).await?;
        let handshake =
            TlsConnector::from(Arc::new(config)).connect("localhost".try_into()?, stream);
        let stream = timeout(Duration::from_secs(10), handshake)
            .await
            .map_err(Into::into)
            .flatten()
            .context("etcd does not answer")?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// Passes on every entry as of one moment, but for those that expire, such as Events.
    pub(super) async fn read_all(
        &mut self,
        mut take: impl FnMut(Entry) -> Result<()>,
    ) -> Result<()> {
        let mut range = json!({"key": BASE64.encode(FIRST), "range_end": BASE64.encode(END), "limit": MOST_ENTRIES});
        loop {
            let page = self.call("range", &range).await?;
            for entry in page.items("kvs").iter().filter(|it| ["", "0"].contains(&it.text("lease")))
            {
                take(Entry {
                    key: entry.text("key").to_owned(),
                    value: entry.text("value").to_owned(),
                })?;
            }
            let Some(last) = page.items("kvs").last().filter(|_| page["more"] == true) else {
                return Ok(());
            };
            range["key"] = BASE64
                .encode(&[BASE64.decode(last.text("key").as_bytes())?, vec![0]].concat())
                .into();
            if !range.has("revision") {
                range["revision"] = page.at("header.revision").clone();
            }
        }
    }

    /// Writing, unlike a restore of etcd's own files, moves the revision on. No client's watch is left
    /// waiting in the future.
    pub(super) async fn replace_all(
        &mut self,
        entries: impl Iterator<Item = Result<Entry>>,
    ) -> Result<()> {
        self.call(
            "deleterange",
            &json!({"key": BASE64.encode(FIRST), "range_end": BASE64.encode(END)}),
        )
        .await?;
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for entry in entries {
            let entry = entry?;
            let size = entry.key.len() + entry.value.len();
            if batch.len() == MOST_ENTRIES || bytes + size > MOST_BYTES {
                self.call("txn", &json!({"success": std::mem::take(&mut batch)})).await?;
                bytes = 0;
            }
            bytes += size;
            batch.push(json!({"request_put": entry}));
        }
        self.call("txn", &json!({"success": batch})).await.map(drop)
    }

    async fn call(&mut self, method: &str, body: &Value) -> Result<Value> {
        let request = Request::post(format!("/v3/kv/{method}"))
            .header(header::HOST, "localhost")
            .body(body.to_string())?;
        let exchange = async {
            self.0.ready().await?;
            let (head, body) = self.0.send_request(request).await?.into_parts();
            let body = body.collect().await?.to_bytes();
            ensure!(head.status.is_success(), "{}", String::from_utf8_lossy(&body));
            Ok(serde_json::from_slice(&body)?)
        };
        timeout(TIMEOUT, exchange)
            .await
            .map_err(Into::into)
            .flatten()
            .context("a call to etcd has failed")
    }
}
