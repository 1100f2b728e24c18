//! vc-syncer and vn-agent. The tests play the super cluster's scheduler and kubelet.

mod agent;
mod control_planes;
mod csi;
mod drains;
mod isolation;
mod manager;
mod neighbours;
mod network;
mod objects;
mod oversized;
mod pods;
mod quotas;
mod refusals;
mod restores;
mod services;
mod sharing;
mod storage;
mod takeover;
mod tenants;
mod tokens;
mod twins;
mod webhook;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::vc_syncer::objects::{CLAIM, INGRESS, STORAGE_CLASS, VOLUME, claim, volume};
use mc_e2e::{Cluster, Kind, Operator, eventually, kinds};
use serde_json::{Value, json};

const VC: Kind = kinds::VIRTUAL_CLUSTER;
const PRIORITY_CLASS: Kind = Kind("scheduling.k8s.io/v1", "PriorityClass");

const PUBLIC: &str = "tenancy.x-k8s.io/super.public";
const FINALIZER: &str = "tenancy.x-k8s.io/v1.vc-syncer";
const TENANT_LEASE: &str = "kube-node-lease/vc-syncer-v1";
const UID: &str = "/metadata/uid";
const ORIGINAL_UID: &str = "/metadata/annotations/tenancy.x-k8s.io~1uid";

/// Counts the periodic checks, here and upstream.
const CHECKS: &str = "syncer_checker_scan_duration_seconds_count";
/// Has every object looked at again each second.
const OFTEN: &[&str] = &["--check-interval=1s"];

pub(crate) fn all() -> Vec<Trial> {
    [
        agent::all,
        control_planes::all,
        drains::all,
        csi::all,
        isolation::all,
        manager::all,
        neighbours::all,
        network::all,
        objects::all,
        oversized::all,
        pods::all,
        tokens::all,
        quotas::all,
        refusals::all,
        restores::all,
        services::all,
        sharing::all,
        storage::all,
        takeover::all,
        tenants::all,
        twins::all,
        webhook::all,
    ]
    .into_iter()
    .flat_map(|tests| tests())
    .collect()
}

fn config_map(key: &str, value: &str) -> Value {
    kinds::CONFIG_MAP.object(key, json!({"data": {"value": value}}))
}

fn ingress(key: &str, hostname: &str) -> Value {
    INGRESS.object(key, json!({"spec": {"rules": [{"host": hostname}]}}))
}

fn endpoints(key: &str, ips: &[&str]) -> Value {
    let addresses = Value::from_iter(ips.iter().map(|ip| json!({"ip": ip})));
    kinds::ENDPOINTS.object(
        key,
        json!({"subsets": [{"addresses": addresses, "ports": [{"name": "http", "port": 80}]}]}),
    )
}

/// Waits for the condition `kind` of the VirtualCluster `name/name`, and returns its message.
async fn await_condition(
    cluster: &Cluster,
    name: &str,
    kind: &str,
    status: &str,
) -> Result<String> {
    eventually(&format!("{kind}={status}"), async || {
        let all = cluster.get(VC, &format!("{name}/{name}")).await?["status"]["conditions"].take();
        let is_it = |it: &&Value| it["type"] == kind && it["status"] == status;
        let found = all.as_array().into_iter().flatten().find(is_it);
        found.map(|it| it["message"].to_string()).ok_or_else(|| anyhow::anyhow!("it has {all}"))
    })
    .await
}

/// The Events in `default`, but for those of the API server's own IP repair loop, which races with
/// any Service that changes its type.
async fn events(cluster: &Cluster) -> Result<Vec<Value>> {
    let mut events = cluster.list(kinds::EVENT, "default", "").await?;
    events.retain(|event| event["reportingController"] != "ipallocator-repair-controller");
    Ok(events)
}

async fn is_terminating(cluster: &Cluster, kind: Kind<'_>, key: &str) -> Result<bool> {
    Ok(cluster.get(kind, key).await?["metadata"]["deletionTimestamp"].is_string())
}

async fn await_terminating(cluster: &Cluster, kind: Kind<'_>, key: &str) -> Result<()> {
    mc_e2e::until_eq(&format!("the deletion of {key}"), true, async || {
        is_terminating(cluster, kind, key).await
    })
    .await
}

/// Its writes so far, leases aside.
async fn writes(operator: &Operator) -> Result<Vec<String>> {
    let text = operator.metrics().await?;
    Ok(text
        .lines()
        .filter(|line| line.starts_with("mc_writes_total") && !line.contains("Lease"))
        .map(str::to_owned)
        .collect())
}

/// Waits until an operator that runs [`OFTEN`] has looked at everything `count` more times.
async fn await_checks(operator: &Operator, count: f64) -> Result<()> {
    operator.await_more(CHECKS, count).await
}

/// Waits until three checks in a row have written nothing.
async fn await_rest(operator: &Operator) -> Result<()> {
    eventually("the writes to stop", async || {
        let before = writes(operator).await?;
        await_checks(operator, 3.0).await?;
        let after = writes(operator).await?;
        anyhow::ensure!(after == before, "they went from {before:#?} to {after:#?}");
        Ok(())
    })
    .await
}
