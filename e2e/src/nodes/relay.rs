//! A forwarded port that lasts. kubectl gives up its port as soon as any one connection is
//! reset, so each connection gets a kubectl of its own.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

/// `forward` is a `kubectl port-forward` that chooses its own local port.
pub(super) async fn serve(port: u16, forward: Vec<OsString>) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    println!("Forwarding from {}", listener.local_addr()?);
    loop {
        let ((client, _), forward) = (listener.accept().await?, forward.clone());
        tokio::spawn(async move {
            relay(client, &forward).await.unwrap_or_else(|error| eprintln!("{error:#}"));
        });
    }
}

async fn relay(mut client: TcpStream, forward: &[OsString]) -> Result<()> {
    let (program, args) = forward.split_first().context("there is no command")?;
    let mut kubectl =
        Command::new(program).args(args).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(kubectl.stdout.take().context("it has no output")?).lines();
    // kubectl prints a line such as "Forwarding from 127.0.0.1:40123 -> 6443".
    let line = lines.next_line().await?.context("kubectl forwards nothing")?;
    let address = line.split(' ').nth(2).with_context(|| format!("kubectl says {line}"))?;
    copy_bidirectional(&mut client, &mut TcpStream::connect(address).await?).await?;
    Ok(())
}
