//! Stands between an operator and an API server or Cloud Map, and makes calls go wrong. The
//! operator's own credentials pass through it.

use std::mem::take;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use axum::body::Body;
use axum::http::{Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use kube::Client;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use super::call::{Call, reply, status};
use super::faults::{CallFault, Fault, Stall};
use super::network::{CallOutcome, Caller, InjectedBug, Network};
use super::replacement::Replacement;
use super::script::key_of;
use super::watches;
use crate::emulator::Emulator;
use crate::{Cluster, free_port};

const REPETITION: Duration = Duration::from_millis(100);

struct Proxy {
    network: Arc<Network>,
    caller: Caller,
    /// A client without credentials, so that the operator's own are used.
    server: Client,
    admin: Option<Client>,
}

impl Network {
    /// Starts a proxy from `role` to a cluster other than its own, and returns its address.
    pub(crate) async fn proxy_to(
        self: &Arc<Self>,
        role: usize,
        to: &Cluster,
    ) -> Result<SocketAddr> {
        self.to_cluster(Caller { role, replica: None }, to).await
    }

    pub(super) async fn to_cluster(
        self: &Arc<Self>,
        caller: Caller,
        cluster: &Cluster,
    ) -> Result<SocketAddr> {
        let (url, authority) = cluster.server();
        let server =
            client(&url, vec![CertificateDer::from_pem_slice(authority.as_bytes())?.to_vec()])?;
        let tls = cluster.authority.issue("proxy", &["127.0.0.1"])?;
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let tls = rustls::ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_slice(tls.certificate.as_bytes())?],
                PrivateKeyDer::from_pem_slice(tls.key.as_bytes())?,
            )?;
        let admin = Some(cluster.client.clone());
        Proxy { network: Arc::clone(self), caller, server, admin }
            .listen(Some(Arc::new(tls).into()))
            .await
    }

    pub(super) async fn to_cloud_map(
        self: &Arc<Self>,
        caller: Caller,
        cloud_map: &Emulator,
    ) -> Result<SocketAddr> {
        let server = client(&cloud_map.url(), Vec::new())?;
        Proxy { network: Arc::clone(self), caller, server, admin: None }.listen(None).await
    }
}

fn client(url: &str, roots: Vec<Vec<u8>>) -> Result<Client> {
    let mut config = kube::Config::new(url.parse()?);
    (config.root_cert, config.default_retry) = (Some(roots), false);
    Ok(config.try_into()?)
}

impl Proxy {
    /// It serves until the tokio runtime ends.
    async fn listen(self, tls: Option<TlsAcceptor>) -> Result<SocketAddr> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, free_port()?)).await?;
        let (address, proxy) = (listener.local_addr()?, Arc::new(self));
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (proxy, tls) = (Arc::clone(&proxy), tls.clone());
                tokio::spawn(async move {
                    stream.set_nodelay(true)?;
                    match tls {
                        Some(tls) => proxy.serve(tls.accept(stream).await?).await,
                        None => proxy.serve(stream).await,
                    }
                });
            }
        });
        Ok(address)
    }

    async fn serve(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
        let service = hyper::service::service_fn(|request| Arc::clone(&self).answer(request));
        let http = hyper::server::conn::http1::Builder::new();
        Ok(http.serve_connection(TokioIo::new(stream), service).await?)
    }

    /// An error breaks the connection.
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let call = Call { head, body: body.collect().await?.to_bytes() };
        let lease_of = self.caller.replica.filter(|_| call.is_about_a_lease());
        let applies = |call_fault| match call_fault {
            CallFault::LostReply => call.is_write(),
            CallFault::Conflict => call.is_write() && call.operation().is_none(),
            _ => true,
        };
        let network = Arc::clone(&self.network);
        let call_outcome =
            network.call_outcome(lease_of.map(|replica| (self.caller.role, replica)), applies);
        let delay = match call_outcome {
            CallOutcome::Hang => return std::future::pending().await,
            CallOutcome::Unauthorized => return Ok(call.refuse(401)),
            CallOutcome::Inject(CallFault::Conflict) => return Ok(call.refuse(409)),
            CallOutcome::Inject(CallFault::Throttled) => return Ok(call.refuse(429)),
            CallOutcome::Inject(CallFault::ServerError) => {
                return Ok(call.refuse([500, 502, 503, 504][usize::try_from(network.roll(4))?]));
            }
            CallOutcome::Inject(CallFault::Late) => Duration::from_millis(network.roll(1000)),
            CallOutcome::Inject(CallFault::LostReply) | CallOutcome::Pass => Duration::ZERO,
        };
        let timed_out = call.refuse(504);
        // Forward in a task, so that the call arrives even if its sender disconnects.
        let response = tokio::spawn(async move {
            sleep(delay).await;
            self.pass(call).await
        });
        let response = response.await??;
        match call_outcome {
            CallOutcome::Inject(CallFault::LostReply) if network.roll(2) == 0 => Ok(timed_out),
            CallOutcome::Inject(CallFault::LostReply) => bail!("the reply is lost"),
            _ => Ok(response),
        }
    }

    async fn pass(self: &Arc<Self>, mut call: Call) -> Result<Response<Body>> {
        if let Some(response) = self.sabotage(&mut call).await? {
            return Ok(response);
        }
        if call.releases_a_lease() && take(&mut self.network.state.lock().overtakes_release) {
            return Ok(call.refuse(409));
        }
        if call.is_write() {
            return self.write(&call).await;
        }
        let selection = (self.caller, call.selection());
        if !call.is_watch() {
            return Ok(self.server.send(call.to_request()).await?.map(Body::new));
        }
        let expired = self.network.state.lock().expired.remove(&selection);
        Ok(match expired {
            Some(Stall::Gone) => call.refuse(410),
            Some(_) => reply(200, &json!({"type": "ERROR", "object": status(410, "Expired")})),
            None => (self.server.send(call.to_request()).await?)
                .map(|events| watches::relay(Arc::clone(&self.network), selection, events)),
        })
    }

    async fn write(&self, call: &Call) -> Result<Response<Body>> {
        let network = &*self.network;
        let is_replaced = call.head.method == Method::DELETE
            && network.faults.borrow().contains(&Fault::ReplaceBeforeDelete);
        let replacement = match self.admin.as_ref().filter(|_| is_replaced) {
            Some(admin) => Replacement::strike(admin, call.path()).await.unwrap_or_default(),
            None => None,
        };
        let response = self.server.send(call.to_request()).await;
        let has_succeeded = response.as_ref().is_ok_and(|response| response.status().is_success());
        if let Some(replacement) = replacement {
            network.state.lock().note(Fault::ReplaceBeforeDelete);
            if has_succeeded {
                let violation = format!("a stranger's object was deleted: {}", call.path());
                network.state.lock().offences.push(violation);
            }
            // This may fail: the operator can adopt the replacement, and delete it by its uid.
            let _ = replacement.leave().await;
        }
        if let Some(replica) = self.caller.replica.filter(|_| call.is_about_a_lease())
            && has_succeeded
            && call.says("renewTime")
        {
            network.replicas.note_renewal((self.caller.role, replica));
        }
        if !call.is_heartbeat() && network.count_write(self.caller) {
            bail!("its sender is dead");
        }
        Ok(response?.map(Body::new))
    }

    /// Changes `call`, or answers it.
    async fn sabotage(self: &Arc<Self>, call: &mut Call) -> Result<Option<Response<Body>>> {
        let (sabotage, is_delete) =
            (self.network.state.lock().sabotage, call.head.method == Method::DELETE);
        match sabotage {
            Some(InjectedBug::BlindDeletes) if is_delete => call.body = "{}".into(),
            Some(InjectedBug::Orphans) if is_delete => return Ok(Some(call.refuse(404))),
            Some(InjectedBug::HotLoop) if call.head.method == Method::PATCH => {
                self.network.state.lock().sabotage = None;
                let (this, call) = (Arc::clone(self), call.clone());
                tokio::spawn(async move {
                    sleep(REPETITION).await;
                    while this.write(&call).await.is_ok() {
                        sleep(REPETITION).await;
                    }
                });
            }
            Some(InjectedBug::Unlisted(_)) if call.is_streamed_list() => {
                return Ok(Some(call.refuse(422)));
            }
            Some(InjectedBug::Unlisted(prefix)) if call.is_list() => {
                let list = self.server.send(call.to_request()).await?.into_body();
                let mut list: Value = serde_json::from_slice(&list.collect_bytes().await?)?;
                let is_listed = |item: &Value| !key_of(item).starts_with(prefix);
                list["items"].as_array_mut().into_iter().for_each(|items| items.retain(is_listed));
                return Ok(Some(reply(200, &list)));
            }
            _ => {}
        }
        Ok(None)
    }
}
