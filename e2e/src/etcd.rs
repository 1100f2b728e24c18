//! The etcd under the test bed's API servers, and its backups.

use std::path::PathBuf;

use anyhow::{Context, Result};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::programs::{Program, find};
use crate::{Bed, Process, free_port, run};

pub(crate) struct Etcd {
    pub url: String,
    /// Whether it lacks the watch progress requests that streaming lists need.
    pub is_outdated: bool,
    _process: Process,
}

/// A backup of a [`Cluster`](crate::Cluster).
pub struct Snapshot(PathBuf);

impl Etcd {
    /// Starts one that is empty, or else restored from `snapshot`.
    pub(crate) async fn start(bed: &Bed, snapshot: Option<&Snapshot>) -> Result<Self> {
        let program = find(Program::Etcd)?;
        let about = run(bed.command(&program).arg("--version")).await?.success()?;
        let version = about.split_whitespace().nth(2).context("etcd gives no version")?;
        let version: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();

        let (port, peer_port) = (free_port()?, free_port()?);
        let [url, peer_url] = [port, peer_port].map(|port| format!("http://127.0.0.1:{port}"));
        let member = [
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--initial-cluster=default={peer_url}"),
            format!("--data-dir={}", bed.dir().join(format!("etcd-{port}")).display()),
        ];
        if let Some(Snapshot(file)) = snapshot {
            run(etcdctl(bed)?.args(["snapshot", "restore"]).arg(file).args(&member))
                .await?
                .success()?;
        }
        let mut command = bed.command(&program);
        command
            .args(["--listen-client-urls", &url, "--advertise-client-urls", &url])
            .args(["--listen-peer-urls", &peer_url])
            .args(member)
            // Nothing compacts it in the minutes that a benchmark takes to fill the usual 2 GB.
            .arg("--quota-backend-bytes=8000000000")
            // Older releases refuse to start on Arm without this.
            .envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")))
            .args((version[..] >= [3, 4, 16][..]).then_some("--unsafe-no-fsync"));
        let process = bed.spawn("etcd", &mut command)?;
        process
            .await_start(async || Ok(TcpStream::connect(("127.0.0.1", port)).await.map(drop)?))
            .await?;
        let is_outdated = matches!(version[..], [3, 4, 0..31] | [3, 5, 0..13]);
        Ok(Self { url, is_outdated, _process: process })
    }

    pub(crate) async fn put(&self, bed: &Bed, key: &str, value: &str) -> Result<()> {
        run(etcdctl(bed)?.args(["--endpoints", &self.url, "put", key, value]))
            .await?
            .success()
            .map(drop)
    }

    pub(crate) async fn snapshot(&self, bed: &Bed) -> Result<Snapshot> {
        let file = bed.dir().join(format!("snapshot-{:016x}.db", fastrand::u64(..)));
        run(etcdctl(bed)?.args(["--endpoints", &self.url, "snapshot", "save"]).arg(&file))
            .await?
            .success()?;
        Ok(Snapshot(file))
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

fn etcdctl(bed: &Bed) -> Result<Command> {
    Ok(bed.command(&find(Program::Etcdctl)?))
}
