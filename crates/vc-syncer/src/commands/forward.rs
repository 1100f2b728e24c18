//! Keeps a port of loopback forwarded to a control plane, for the kubeconfig that names it.

use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::tenant::Tenant;
use crate::port_forward::pass_on;

/// For how long the forwarding outlasts its last connection.
pub(super) const IDLE_TIME: Duration = Duration::from_secs(120);

/// A port below those of outgoing connections, since a kubeconfig keeps it for long.
pub(super) fn free_port() -> Result<u16> {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(11_000..20_000)).take(100);
    ports
        .find(|&port| std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .context("loopback has no free port")
}

/// Unless `port` is served, starts this program with `arguments` in the background to do so.
pub(super) async fn ensure_running(port: u16, arguments: &[String]) -> Result<()> {
    let is_served = async || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_ok();
    if is_served().await {
        return Ok(());
    }
    // kubectl waits for its plugin's output to close, and Ctrl-C must not end other clients' calls.
    let mut command = Command::new(std::env::current_exe()?);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command.process_group(0).spawn().context("cannot start the forwarding")?;
    for _ in 0..500 {
        sleep(Duration::from_millis(20)).await;
        if is_served().await {
            return Ok(());
        }
    }
    bail!("the forwarding has not started; `vc-syncer {}` says why", arguments.join(" "))
}

pub(super) async fn serve(tenant: &Tenant<'_>, port: u16) -> Result<()> {
    let cluster_key = tenant.get_hosted().await?.tenant.key.clone();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                connections.spawn(pass_on(accepted?.0, tenant.runtime.client().clone(), cluster_key.clone()));
            }
            // Our credentials may have expired, and the next client then starts a new process.
            Some(ended) = connections.join_next() => if connections.is_empty() { ended?? },
            ended = linger(tenant), if connections.is_empty() => return ended,
        }
    }
}

/// Ends early once the tenant or its super cluster is gone.
async fn linger(tenant: &Tenant<'_>) -> Result<()> {
    for _ in 0..24 {
        sleep(IDLE_TIME / 24).await;
        tenant.get().await?;
    }
    Ok(())
}
