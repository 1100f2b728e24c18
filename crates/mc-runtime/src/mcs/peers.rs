use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use crate::output::table;

/// A cluster that a registry knows, as `status` shows it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    /// Its id.
    pub cluster: String,
    /// Its clusterset.
    pub cluster_set: String,
    /// When it last sent a heartbeat, by its own clock.
    pub last_heartbeat: Option<Timestamp>,
    /// Whether that is longer ago than its timeout.
    pub silent: bool,
    /// The Services that it exports.
    pub exports: Vec<String>,
}

impl Peer {
    /// A peer that exports nothing. `heartbeat` is the time of its last one, and its timeout.
    pub fn new(cluster: &str, cluster_set: &str, heartbeat: Option<(Timestamp, Duration)>) -> Self {
        Self {
            cluster: cluster.to_owned(),
            cluster_set: cluster_set.to_owned(),
            last_heartbeat: heartbeat.map(|(at, _)| at),
            silent: heartbeat.is_some_and(|(at, timeout)| age(at) > timeout),
            exports: Vec::new(),
        }
    }

    /// What is wrong with the operator of the `cluster` in `set`, if `peers` show it as silent.
    pub fn own_silence(peers: &[Self], (cluster, set): (&str, &str)) -> Option<String> {
        let is_silent = |it: &Self| it.silent && it.cluster == cluster && it.cluster_set == set;
        let why = "this cluster's heartbeat has stopped, so its operator is down or cannot write to the registry; see its pods and their logs";
        peers.iter().any(is_silent).then(|| why.to_owned())
    }

    /// Lays `peers` out. `own_set` is the clusterset of the cluster that asks.
    pub(super) fn table(peers: &[Self], own_set: &str) -> String {
        let row = |peer: &Self| {
            let note = match peer.last_heartbeat {
                _ if peer.cluster_set != own_set => {
                    "in another clusterset, so nothing of it is imported"
                }
                None => "it sends no heartbeats, so its endpoints stay if it dies",
                Some(_) if peer.silent => "its heartbeat has stopped",
                Some(_) => "",
            };
            [
                peer.cluster.clone(),
                peer.cluster_set.clone(),
                ago(peer.last_heartbeat),
                peer.exports.len().to_string(),
                note.to_owned(),
            ]
        };
        table(["PEER", "CLUSTERSET", "LAST HEARTBEAT", "EXPORTS", "NOTE"], peers.iter().map(row))
    }
}

/// The table cell for the time of a last heartbeat.
pub fn ago(at: Option<Timestamp>) -> String {
    at.map_or("none".to_owned(), |at| format!("{} ago", humantime::format_duration(age(at))))
}

/// In whole seconds.
pub(super) fn age(at: Timestamp) -> Duration {
    Duration::from_secs(Timestamp::now().duration_since(at).as_secs().try_into().unwrap_or(0))
}
