//! Counts writes from the API servers' audit logs, so that we and a peer are measured alike.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::figures::Writes;
use crate::Cluster;
use crate::cluster::USER_AGENT;

/// Leases and announcements are left out: they are heartbeats, whose number only reflects the run's
/// length. So is the certificate that each new vc-syncer gives a tenant along with its Lease. An
/// EndpointSlice's reply is logged because only it has the generated name.
pub(crate) const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - {level: None, users: ['system:apiserver']}
  - level: None
    resources:
      - {group: coordination.k8s.io}
      - {group: multicluster.crd.antrea.io, resources: [memberclusterannounces]}
      - group: admissionregistration.k8s.io
        resources: [mutatingwebhookconfigurations]
        resourceNames: [vc-syncer-v1]
  - {level: RequestResponse, verbs: [create], resources: [{group: discovery.k8s.io}]}
  - {level: Request, verbs: [create, update, patch, delete, deletecollection]}
  - {level: Metadata, verbs: [list]}
  - {level: Metadata, verbs: [watch], omitStages: [ResponseComplete]}
";

/// An entry of an audit log.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Write {
    /// The cluster's index in [`Workload::clusters`](super::Workload::clusters).
    #[serde(skip)]
    pub cluster: usize,
    pub verb: String,
    #[serde(rename = "objectRef")]
    pub object: Object,
    #[serde(rename = "requestURI")]
    pub(super) uri: String,
    #[serde(rename = "requestObject")]
    pub(super) body: Option<Box<RawValue>>,
    #[serde(rename = "requestReceivedTimestamp")]
    pub(super) received: String,
    #[serde(default)]
    response_object: Reply,
    response_status: Status,
    #[serde(default)]
    user_agent: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Object {
    pub resource: String,
    pub subresource: String,
    pub namespace: String,
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    metadata: Object,
}

#[derive(Deserialize)]
struct Status {
    code: u16,
}

impl Write {
    pub(super) fn has_succeeded(&self) -> bool {
        self.response_status.code < 300
    }

    /// The object's name, even if the API server generated it.
    pub(super) fn name(&self) -> &str {
        let given = &self.response_object.metadata.name;
        if given.is_empty() { &self.object.name } else { given }
    }

    fn label(&self) -> String {
        let Object { resource, subresource, .. } = &self.object;
        let label = format!("{} {resource}/{subresource}", self.verb);
        label.trim_end_matches('/').to_owned() + if self.has_succeeded() { "" } else { ", refused" }
    }
}

pub(super) struct AuditLog {
    /// Each cluster's audit log, with the partial line that has been read so far.
    logs: Vec<(BufReader<File>, Vec<u8>)>,
    /// Every write, including the benchmark's own.
    writes: Vec<Write>,
    /// The controllers' writes among the first `counted` of `writes`.
    counts: Writes,
    counted: usize,
    pub lists: u64,
}

impl AuditLog {
    /// Opens the audit logs at their end, so that earlier writes are ignored.
    pub(super) fn open(clusters: &[&mut Cluster]) -> Result<Self> {
        let open = |cluster: &&mut Cluster| {
            let mut file = File::open(
                cluster.bed.audit_log(&cluster.name).context("the bed keeps no audit logs")?,
            )?;
            file.seek(SeekFrom::End(0))?;
            Ok((BufReader::new(file), Vec::new()))
        };
        let logs = clusters.iter().map(open).collect::<Result<_>>()?;
        Ok(Self { logs, writes: Vec::new(), counts: Writes::default(), counted: 0, lists: 0 })
    }

    /// Reads the new log entries, and returns every write so far.
    pub(super) fn catch_up(&mut self) -> Result<&[Write]> {
        for (cluster, (log, line)) in self.logs.iter_mut().enumerate() {
            while log.read_until(b'\n', line)? > 0 && line.ends_with(b"\n") {
                let entry: Write =
                    serde_json::from_slice(line).context("cannot read the audit log")?;
                line.clear();
                match entry.verb.as_str() {
                    "list" => self.lists += u64::from(entry.user_agent != USER_AGENT),
                    "watch" => self.lists += u64::from(entry.uri.contains("sendInitialEvents")),
                    _ if entry.uri.contains("dryRun=All") => {}
                    _ => self.writes.push(Write { cluster, ..entry }),
                }
            }
        }
        Ok(&self.writes)
    }

    /// The controllers' writes so far.
    pub(super) fn count(&mut self, is_added: impl Fn(&Write) -> bool) -> Result<Writes> {
        self.catch_up()?;
        let new = &self.writes[std::mem::replace(&mut self.counted, self.writes.len())..];
        for write in new.iter().filter(|write| write.user_agent != USER_AGENT) {
            self.counts.add(write.label(), is_added(write), 1);
        }
        Ok(self.counts.clone())
    }
}
