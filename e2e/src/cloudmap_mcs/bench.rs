//! `east` exports and `west` imports, both with the chart's defaults. A change is one of a
//! Service's pods coming, going, being replaced or changing its readiness.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tokio::time::sleep;

use super::{ClusterSet, Member, describe_endpoints, http_service, slice};
use crate::bench::{
    self, Comparison, Entry, Expectation, Outcome, Peer, Scorecard, Workload, Write,
};
use crate::emulator::Settings;
use crate::{Bed, Cluster, ClusterOptions, Process, documents, kinds, upstream};

const OPERATION_TIME: Duration = Duration::from_millis(500);

/// The default of `--resync-interval`, so that the count takes in one read of everything.
const REST: Duration = Duration::from_secs(120);

/// The number of Services at scale 1. It is also the most in one namespace, which keeps each
/// namespace within Cloud Map's default quota.
const SERVICES: u32 = 100;
const PODS: u32 = 5;

const IMPORT_LABEL: &str = "multicluster.kubernetes.io/service-name";

/// Returns whether every target was met.
pub async fn run(options: &bench::Options) -> Result<bool> {
    bench::run::<Setup>(options).await
}

struct Setup {
    set: ClusterSet,
    east: Member,
    west: Member,
    peer: Option<Peer>,
    services: u32,
    pods: u32,
}

impl Setup {
    async fn start(bed: &Bed, peer: Option<Peer>, services: u32, pods: u32) -> Result<Self> {
        let settings = Settings { operation_time: OPERATION_TIME, ..Settings::default() };
        let set = ClusterSet::start(bed, settings).await?;
        let member = async |name| {
            let cluster = Cluster::start(bed, name, ClusterOptions::default()).await?;
            if peer.is_none() {
                return set.install(cluster, &[]).await;
            }
            // The peer cannot write to the current CRDs, so install its own.
            for kind in ["exports", "imports"] {
                let file = format!("aws/crds/multicluster.x-k8s.io_service{kind}.yaml");
                cluster.add_crd(&documents(&upstream::file(Self::NAME, &file)?)?[0]).await?;
            }
            set.install(cluster, &[]).await
        };
        let (east, west) = tokio::try_join!(member("east"), member("west"))?;
        for first in (0..services).step_by(SERVICES as usize) {
            let namespace = namespace(first);
            tokio::try_join!(east.add_namespace(&namespace), west.add_namespace(&namespace))?;
        }
        let site = Self { set, east, west, peer, services, pods };
        let create = async |service| {
            site.east.apply(&http_service(&key(service))).await?;
            site.east.apply(&pods_slice(service, &site.pods_after(service, 0))).await.map(drop)
        };
        stream::iter(0..services).map(Ok).try_for_each_concurrent(8, create).await?;
        Ok(site)
    }

    /// The pods of a Service after it has been changed so many `times`.
    fn pods_after(&self, service: u32, times: u32) -> Vec<String> {
        let address = |bits| Ipv4Addr::from_bits(bits).to_string();
        let mut pods =
            Vec::from_iter((0..self.pods).map(|pod| address(0x0a01_0001 + service * 16 + pod)));
        for round in 0..times {
            let fresh = address(0x0a80_0001 + round * self.services + service);
            match (service + round) % 4 {
                0 => pods.push(fresh),
                1 => pods[0] = fresh,
                2 if pods[1].starts_with('!') => drop(pods[1].remove(0)),
                2 => pods[1].insert(0, '!'),
                _ => drop(pods.remove(2)),
            }
        }
        pods
    }

    /// The Service that a change goes to, and its pods afterwards.
    fn changed(&self, number: u32) -> (u32, Vec<String>) {
        let service = number % self.services;
        (service, self.pods_after(service, number / self.services + 1))
    }
}

impl Workload for Setup {
    const NAME: &str = "cloudmap-mcs";
    const LANES: u32 = 8;

    async fn prepare(bed: &Bed, entry: &Entry) -> Result<Self> {
        // With fewer Services, two concurrent changes could go to the same one.
        let services = entry.scaled(SERVICES).max(3 * Self::LANES);
        Self::start(bed, entry.peer.clone(), services, PODS).await
    }

    fn describe(&self) -> String {
        format!("{} new exports of {} pods", self.services, self.pods)
    }

    fn clusters(&mut self) -> Vec<&mut Cluster> {
        vec![&mut self.east.cluster, &mut self.west.cluster]
    }

    fn launch(&self, flags: &[&str]) -> Result<Vec<(&'static str, Process)>> {
        let launch = |member: &Member| {
            let Some(peer) = &self.peer else { return bench::launch(&member.operator, flags) };
            let mut command = peer.command(member);
            command.args(["--metrics-bind-address=0", "--health-probe-bind-address=0"]);
            // If the peer ignores AWS_ENDPOINT_URL, its calls end at a closed port on loopback.
            command.envs(self.set.cloud_map.environment()).env("HTTPS_PROXY", "http://127.0.0.1:1");
            member.bed.spawn("peer", &mut command)
        };
        Ok(vec![("the exporter", launch(&self.east)?), ("the importer", launch(&self.west)?)])
    }

    async fn load(&self) -> Result<()> {
        let export = async |service| self.east.export(&key(service)).await.map(drop);
        stream::iter(0..self.services).map(Ok).try_for_each_concurrent(8, export).await
    }

    fn load_expectations(&self) -> Vec<Expectation<'_>> {
        let is_whole = |slice: &str| slice.matches(r#""addresses":"#).count() == self.pods as usize;
        vec![
            Expectation::of(&self.west, kinds::IMPORT, "")
                .saying(r#""ips":[""#)
                .times(self.services),
            Expectation::of(&self.west, kinds::SLICE, "").when(is_whole).times(self.services),
        ]
    }

    async fn change(&self, number: u32) -> Result<()> {
        let (service, pods) = self.changed(number);
        self.east.apply(&pods_slice(service, &pods)).await.map(drop)
    }

    fn change_expectation(&self, number: u32) -> Expectation<'_> {
        let ready = |pods: Vec<String>| {
            BTreeSet::from_iter(pods.into_iter().filter(|pod| !pod.starts_with('!')))
        };
        let (service, pods) = self.changed(number);
        let wanted = ready(pods);
        Expectation::of(&self.west, kinds::SLICE, &namespace(service))
            .labelled(&format!("{IMPORT_LABEL}=service-{service}"))
            .when(move |event| {
                let mut event: Value = serde_json::from_str(event).unwrap_or_default();
                ready(describe_endpoints(&[event["object"].take()])) == wanted
            })
    }

    /// Upstream reports no conditions.
    fn is_added(write: &Write) -> bool {
        write.object.resource == "serviceexports" && write.object.subresource == "status"
    }

    fn other_writes(&self) -> Vec<(String, bool, u64)> {
        let writes = self.set.cloud_map.writes_by_service().into_iter();
        // Heartbeats and claims are Cloud Map's leases.
        writes
            .filter(|((_, service), _)| !["heartbeats", "claims"].contains(&&**service))
            .map(|((operation, service), count)| {
                (operation, ["_mcs-exports", "_mcs-clusters"].contains(&&*service), count)
            })
            .collect()
    }

    async fn judge(
        mut contest: Comparison<Self>,
        outcome: &Outcome,
        scores: &mut Scorecard,
    ) -> Result<()> {
        scores.under("time for the load", outcome.load.seconds, "s", 15.0);
        scores.under(
            "a change reaches the other cluster, p99",
            outcome.latency(99) / 1000.0,
            "s",
            2.0,
        );

        let pause = |time| {
            async move |_: &Self| {
                sleep(time).await;
                Ok(())
            }
        };
        // The lists stay quick for half a minute after a start.
        contest.during(pause(Duration::from_secs(40))).await?;
        let lists = |site: &Self| -> u64 {
            ["ListNamespaces", "ListServices"]
                .map(|list| site.set.cloud_map.calls(list))
                .iter()
                .sum()
        };
        let lists_before = lists(&contest.site);
        let before = contest.site.set.cloud_map.discovery_calls();
        let rest = contest.during(pause(REST)).await?;
        let calls = (contest.site.set.cloud_map.discovery_calls() - before) as f64;
        scores.under(
            "discovery calls at rest, for each cluster",
            calls / 2.0 / rest.seconds,
            "/s",
            3.0,
        );
        let calls = (lists(&contest.site) - lists_before) as f64;
        scores.under("list calls at rest, for each cluster", calls / 2.0 / rest.seconds, "/s", 0.2);
        scores.at_most("writes at rest", rest.writes.total() as f64, "", 0.0);
        drop(contest);

        eprintln!(
            "Measuring 1,000 services of 10 pods; at Cloud Map's pace this takes five minutes."
        );
        let mut large =
            Comparison::of(true, async |bed| Self::start(bed, None, 1000, 10).await).await?;
        let load = large.load().await?;
        scores.note("1,000 new exports of 10 pods are imported", load.seconds, "s");
        large.restart().await?;
        // Rereading Cloud Map is rate-limited and so looks idle. Keep measuring for a while.
        let restart = large.during(pause(Duration::from_secs(45))).await?;
        for (when, phase) in [("with those", load), ("after a restart", restart)] {
            for (controller, memory) in phase.peak_memory {
                scores.under(&format!("peak memory of {controller} {when}"), memory, "MiB", 35.0);
            }
        }
        Ok(())
    }
}

fn namespace(service: u32) -> String {
    format!("bench-{}", service / SERVICES)
}

fn key(service: u32) -> String {
    format!("{}/service-{service}", namespace(service))
}

/// A Service's slice. Its node names are as long as those of EKS, since each is kept in memory.
fn pods_slice(service: u32, pods: &[String]) -> Value {
    let mut slice = slice(&key(service), "pods", pods);
    for endpoint in slice["endpoints"].as_array_mut().into_iter().flatten() {
        let address = endpoint["addresses"][0].as_str().unwrap_or_default().replace('.', "-");
        endpoint["nodeName"] = format!("ip-{address}.eu-west-1.compute.internal").into();
    }
    slice
}
