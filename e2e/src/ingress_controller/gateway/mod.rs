//! Stands in for istiod and one gateway pod with the label `istio: ingressgateway`. It follows
//! Gateways and VirtualServices as Istio's reference describes them, as far as we use them.

mod mesh;
mod proxy;
mod routing;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use kube::Client;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::mesh::Mesh;
use super::http;

/// The pod's ports for HTTP and HTTPS from outside.
pub const PUBLIC: [u16; 2] = [8080, 8443];

/// The pod's ports for HTTP and HTTPS from within the cluster.
pub const LOCAL: [u16; 2] = [8081, 8444];

/// A running gateway. It stops when it is dropped.
pub struct Gateway {
    mesh: Arc<Mesh>,
    addresses: BTreeMap<u16, SocketAddr>,
    _tasks: JoinSet<()>,
}

impl Gateway {
    /// Starts a gateway in `istio-system`, with a free loopback port for each of the pod's ports.
    pub(super) async fn on_loopback(client: Client) -> Result<Self> {
        Self::start(client, "istio-system", Ipv4Addr::LOCALHOST.into(), |_| 0).await
    }

    async fn start(
        client: Client,
        namespace: &str,
        ip: IpAddr,
        bound: fn(u16) -> u16,
    ) -> Result<Self> {
        let (mut tasks, mut addresses) = (JoinSet::new(), BTreeMap::new());
        let mesh = Mesh::follow(&client, namespace, &mut tasks).await;
        for port in [PUBLIC, LOCAL].concat() {
            let listener = TcpListener::bind((ip, bound(port))).await?;
            addresses.insert(port, listener.local_addr()?);
            tasks.spawn(proxy::listen(listener, port, Arc::clone(&mesh)));
        }
        Ok(Self { mesh, addresses, _tasks: tasks })
    }

    /// The address at which the pod's `port` listens.
    pub fn address(&self, port: u16) -> SocketAddr {
        self.addresses[&port]
    }

    /// A lagging gateway keeps its old configuration, like a pod that istiod has not updated.
    pub fn set_lagging(&self, is_lagging: bool) {
        self.mesh.set_lagging(is_lagging);
    }

    /// The [outcome](http::outcome) of a GET from outside.
    pub async fn public(&self, url: &str) -> Result<String> {
        http::outcome(http::send(self.address(PUBLIC[0]), http::get(url, &[])?).await?).await
    }

    /// The outcome of a GET from within the cluster.
    pub async fn local(&self, url: &str) -> Result<String> {
        http::outcome(http::send(self.address(LOCAL[0]), http::get(url, &[])?).await?).await
    }

    /// The outcome of a GET to an HTTPS `port`, which must present the certificate in `secret`.
    pub async fn secure(&self, port: u16, secret: &serde_json::Value, url: &str) -> Result<String> {
        http::outcome(http::send_securely(self.address(port), secret, http::get(url, &[])?).await?)
            .await
    }
}

pub(crate) async fn run_as_pod() -> Result<()> {
    let client = Client::try_from(kube::Config::incluster()?)?;
    let namespace = client.default_namespace().to_owned();
    let _gateway =
        Gateway::start(client, &namespace, Ipv4Addr::UNSPECIFIED.into(), |port| port).await?;
    std::future::pending().await
}
