//! Reaches a port of a control plane's pod through the super cluster's API server.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::TryFutureExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tracing::warn;

use crate::control_plane::{API_PORT, POD};

pub(crate) async fn connect(
    client: &Client,
    cluster_key: &str,
    port: u16,
) -> Result<impl AsyncRead + AsyncWrite + Unpin + Send + use<>> {
    let pods = Api::<Pod>::namespaced(client.clone(), cluster_key);
    let forwarded = timeout(Duration::from_secs(15), pods.portforward(POD, &[port])).await?;
    let mut forwarded = forwarded
        .with_context(|| format!("cannot forward a port of the pod {cluster_key}/{POD}"))?;
    forwarded.take_stream(port).context("the port was not forwarded")
}

/// An address on loopback that leads to the API server, for as long as this process runs.
pub(crate) async fn listen(client: Client, cluster_key: String) -> Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((local, _)) = listener.accept().await {
            let forwarding = pass_on(local, client.clone(), cluster_key.clone());
            tokio::spawn(forwarding.unwrap_or_else(|error| warn!("{error:#}")));
        }
    });
    Ok(address)
}

pub(crate) async fn pass_on(
    mut local: TcpStream,
    client: Client,
    cluster_key: String,
) -> Result<()> {
    // A check of the port sends nothing.
    if local.peek(&mut [0]).await.is_ok_and(|count| count > 0) {
        local.set_nodelay(true)?;
        let _ =
            copy_bidirectional(&mut local, &mut connect(&client, &cluster_key, API_PORT).await?)
                .await;
    }
    Ok(())
}
