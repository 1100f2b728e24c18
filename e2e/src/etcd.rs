//! The etcd under the test bed's API servers, and its backups.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use data_encoding::BASE64;
use serde_json::{Value, json};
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

/// etcd's JSON API, for callers that cannot await.
pub(crate) struct Gateway(String);

/// Every key, with its value in base64.
pub(crate) type Keys = BTreeMap<String, Value>;

/// The numbers of the version of the test bed's etcd.
pub(crate) async fn version(bed: &Bed) -> Result<Vec<u32>> {
    let about = run(bed.command(&find(Program::Etcd)?).arg("--version")).await?.success()?;
    let version = about.split_whitespace().nth(2).context("etcd gives no version")?;
    Ok(version.split('.').map_while(|part| part.parse().ok()).collect())
}

impl Bed {
    /// Whether its etcd lacks watch progress requests.
    pub async fn has_outdated_etcd(&self) -> Result<bool> {
        Ok(is_outdated(&version(self).await?))
    }
}

fn is_outdated(version: &[u32]) -> bool {
    matches!(version, [3, 4, 0..31] | [3, 5, 0..13])
}

impl Etcd {
    /// Starts an etcd that is empty, or else restored from `snapshot`.
    pub(crate) async fn start(bed: &Bed, snapshot: Option<&Snapshot>) -> Result<Self> {
        let (program, version) = (find(Program::Etcd)?, version(bed).await?);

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
            // A benchmark fills the default 2 GB within minutes, before anything compacts it.
            .arg("--quota-backend-bytes=8000000000")
            // Older releases refuse to start on Arm without this.
            .envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")))
            .args((version[..] >= [3, 4, 16][..]).then_some("--unsafe-no-fsync"));
        let process = bed.spawn("etcd", &mut command)?;
        process
            .await_start(async || Ok(TcpStream::connect(("127.0.0.1", port)).await.map(drop)?))
            .await?;
        Ok(Self { url, is_outdated: is_outdated(&version), _process: process })
    }

    pub(crate) fn gateway(&self) -> Gateway {
        Gateway(self.url.clone())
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

impl Gateway {
    /// The most operations that etcd takes in one transaction.
    const MOST_OPERATIONS: usize = 128;

    pub(crate) fn keys(&self) -> Result<Keys> {
        let all = json!({"key": BASE64.encode(b"/"), "range_end": BASE64.encode(b"0")});
        let mut reply = self.call("kv/range", &all)?;
        let entry = |pair: &mut Value| {
            let key = BASE64.decode(pair["key"].as_str().unwrap_or_default().as_bytes())?;
            Ok((String::from_utf8(key)?, pair["value"].take()))
        };
        reply["kvs"].as_array_mut().into_iter().flatten().map(entry).collect()
    }

    /// The size of its database, in bytes.
    pub(crate) fn size(&self) -> Result<u64> {
        let status = self.call("maintenance/status", &json!({}))?;
        Ok(status["dbSize"].as_str().context("etcd gives no size")?.parse()?)
    }

    /// Turns the `current` keys into `initial`.
    pub(crate) fn revert(&self, current: &Keys, initial: &Keys) -> Result<()> {
        let encode = |key: &String| BASE64.encode(key.as_bytes());
        let added = current.keys().filter(|key| !initial.contains_key(*key));
        let changed = initial.iter().filter(|&(key, value)| current.get(key) != Some(value));
        let deletes = added.map(|key| json!({"request_delete_range": {"key": encode(key)}}));
        let puts = changed
            .map(|(key, value)| json!({"request_put": {"key": encode(key), "value": value}}));
        for operations in Vec::from_iter(deletes.chain(puts)).chunks(Self::MOST_OPERATIONS) {
            self.call("kv/txn", &json!({"success": operations}))?;
        }
        Ok(())
    }

    fn call(&self, method: &str, request: &Value) -> Result<Value> {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let mut reply = agent.post(format!("{}/v3/{method}", self.0)).send(request.to_string())?;
        Ok(serde_json::from_slice(&reply.body_mut().read_to_vec()?)?)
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
