//! Measures cloudmap-mcs from outside: `east` exports, `west` imports, and both run with the
//! chart's defaults.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::{ClusterSet, Member, describe_endpoints, http_service, slice};
use crate::emulator::Settings;
use crate::wait::retry;
use crate::{Bed, ClusterOptions, Operator, Part, Scorecard, kinds};

const OPERATION_TIME: Duration = Duration::from_millis(500);

/// The default of `--resync-interval`, so that the count takes in one read of everything.
const REST: Duration = Duration::from_secs(120);

/// Four to each service, one of each kind.
const CHANGES: usize = 400;

const IMPORT_LABEL: &str = "multicluster.kubernetes.io/service-name";

/// Runs all parts, or `only` one. Returns whether every target was met.
pub async fn run(bed: &Bed, only: Option<Part>) -> Result<bool> {
    let mut scores = Scorecard::default();
    if only != Some(Part::Memory) {
        eprintln!("Measuring speed and cost; this takes about four minutes.");
        Bench::start(bed, "speed", 1, 5).await?.speed(&mut scores).await?;
    }
    if only != Some(Part::Speed) {
        eprintln!("Measuring memory; at Cloud Map's pace this takes about five minutes.");
        Bench::start(bed, "memory", 10, 10).await?.memory(&mut scores).await?;
    }
    Ok(scores.is_clean())
}

struct Bench {
    set: ClusterSet,
    east: Member,
    west: Member,
    operators: [Operator; 2],
    namespaces: Vec<String>,
    /// Each Service of `east`, with its pods' addresses.
    services: Vec<(String, Vec<String>)>,
}

impl Bench {
    /// Each namespace gets 100 Services, which keeps it within Cloud Map's default quota.
    async fn start(bed: &Bed, name: &str, namespaces: u32, pods: u32) -> Result<Self> {
        let settings = Settings { operation_time: OPERATION_TIME, ..Settings::default() };
        let set = ClusterSet::start(bed, settings).await?;
        let [east, west] = ["east", "west"].map(|side| format!("{name}-{side}"));
        let options = ClusterOptions::default();
        let (east, west) = tokio::try_join!(set.add(&east, options), set.add(&west, options))?;

        let pod = |service: u32, pod: u32| {
            Ipv4Addr::from_bits(0x0a01_0001 + service * 16 + pod).to_string()
        };
        let service =
            |n| (format!("bench-{}/service-{n}", n / 100), (0..pods).map(|p| pod(n, p)).collect());
        let services: Vec<(_, Vec<_>)> = (0..namespaces * 100).map(service).collect();
        let namespaces: Vec<_> = (0..namespaces).map(|n| format!("bench-{n}")).collect();
        for namespace in &namespaces {
            tokio::try_join!(east.add_namespace(namespace), west.add_namespace(namespace))?;
        }
        for (key, pods) in &services {
            east.apply(&http_service(key)).await?;
            east.apply(&pods_slice(key, pods)).await?;
        }
        let (one, two) = tokio::try_join!(east.operator.start(&[]), west.operator.start(&[]))?;
        tokio::try_join!(one.await_leading(), two.await_leading())?;
        Ok(Self { set, east, west, operators: [one, two], namespaces, services })
    }

    async fn speed(mut self, scores: &mut Scorecard) -> Result<()> {
        let took = self.export_all(Duration::from_millis(250)).await?;
        scores.judge("100 new exports of 5 pods are imported", took.as_secs_f64(), "s", 15.0);

        sleep(Duration::from_secs(10)).await;
        let counts = || (self.set.cloud_map.discovery_calls(), self.set.cloud_map.writes());
        let before = counts();
        sleep(REST).await;
        let calls = (counts().0 - before.0) as f64 / 2.0 / REST.as_secs_f64();
        scores.judge("discovery calls at rest, for each cluster", calls, "/s", 3.0);
        scores.judge("writes to Cloud Map at rest", (counts().1 - before.1) as f64, "", 1.0);

        let before = self.set.cloud_map.discovery_calls();
        let latencies = self.change_endpoints().await?;
        let percentile =
            |percent: usize| latencies[(CHANGES * percent).div_ceil(100) - 1].as_secs_f64();
        scores.note("an endpoint change reaches the other cluster, median", percentile(50), "s");
        scores.judge("an endpoint change reaches the other cluster, p99", percentile(99), "s", 2.0);
        scores.note("an endpoint change reaches the other cluster, slowest", percentile(100), "s");
        let calls = (self.set.cloud_map.discovery_calls() - before) as f64 / 2.0 / CHANGES as f64;
        scores.note("discovery calls for a change, for each cluster", calls, "");
        Ok(())
    }

    async fn memory(self, scores: &mut Scorecard) -> Result<()> {
        let took = self.export_all(Duration::from_secs(5)).await?;
        scores.note("1,000 new exports of 10 pods are imported", took.as_secs_f64(), "s");
        let sides = [(&self.east, "exporting"), (&self.west, "importing")];
        for ((member, side), operator) in sides.into_iter().zip(&self.operators) {
            let what = format!("peak memory at 1,000 services, {side} cluster");
            scores.judge(&what, operator.peak_memory()?, "MiB", 35.0);

            operator.stop().await?;
            let restarted = member.operator.start(&[]).await?;
            let caught_up = async || {
                let imports = restarted.metric("mc_reconciles_total{queue=\"import\"}").await?;
                let reads =
                    restarted.metric("mc_reconciles_total{queue=\"cloudmap-read\"}").await?;
                ensure!(imports > 1000.0 && reads > 1000.0, "{imports} imports and {reads} reads");
                // Every namespace is being polled, and so has been read.
                let polls = "cloudmap_mcs_calls_total{operation=\"DiscoverInstancesRevision\"";
                let before = restarted.metric(polls).await?;
                sleep(Duration::from_secs(4)).await;
                let rate = (restarted.metric(polls).await? - before) / 4.0;
                ensure!(rate > self.namespaces.len() as f64 - 0.5, "{rate} polls a second");
                Ok(())
            };
            retry("the restart", Duration::from_secs(300), Duration::from_secs(1), caught_up)
                .await?;
            sleep(Duration::from_secs(10)).await;
            scores.judge("  the same after a restart", restarted.peak_memory()?, "MiB", 35.0);
            scores.judge(
                "  writes after the restart",
                restarted.metric("mc_writes_total").await?,
                "",
                1.0,
            );
        }
        Ok(())
    }

    /// The time from the first ServiceExport until `west` has every IP and every endpoint.
    async fn export_all(&self, pause: Duration) -> Result<Duration> {
        let started = Instant::now();
        let exports = stream::iter(&self.services).map(|(key, _)| self.east.export(key));
        exports.buffer_unordered(8).try_for_each(async |_| Ok(())).await?;

        let wanted: usize = self.services.iter().map(|(_, pods)| pods.len()).sum();
        let imported = async || {
            let (mut ips, mut endpoints) = (0, 0);
            for namespace in &self.namespaces {
                let imports = self.west.list(kinds::IMPORT, namespace, "").await?;
                ips += imports.iter().filter(|import| import["spec"]["ips"][0].is_string()).count();
            }
            ensure!(ips == self.services.len(), "{ips} imports have an IP");
            for namespace in &self.namespaces {
                endpoints +=
                    describe_endpoints(&self.west.list(kinds::SLICE, namespace, "").await?).len();
            }
            ensure!(endpoints == wanted, "{endpoints} endpoints are imported");
            Ok(())
        };
        retry("the imports", Duration::from_secs(900), pause, imported).await?;
        Ok(started.elapsed())
    }

    /// Makes about five changes a second, at seeded random times. Returns how long each took to
    /// show in a watch on `west`, sorted.
    async fn change_endpoints(&mut self) -> Result<Vec<Duration>> {
        let awaited: Mutex<HashMap<String, (BTreeSet<String>, Instant)>> = Mutex::default();
        let mut slices =
            pin!(self.west.watch(kinds::SLICE, &self.namespaces[0], IMPORT_LABEL).await?);
        let observe = async {
            let mut latencies = Vec::new();
            while latencies.len() < CHANGES {
                let next = timeout(Duration::from_secs(60), slices.try_next()).await;
                let slice = next.context("a change never arrived")??.context("the watch ended")?;
                let name = slice["metadata"]["labels"][IMPORT_LABEL]
                    .as_str()
                    .unwrap_or_default()
                    .to_owned();
                let (shown, mut awaited) =
                    (BTreeSet::from_iter(describe_endpoints(&[slice])), awaited.lock());
                if awaited.get(&name).is_some_and(|(pods, _)| *pods == shown) {
                    latencies.extend(awaited.remove(&name).map(|(_, since)| since.elapsed()));
                }
            }
            latencies.sort();
            Ok(latencies)
        };
        let change = async {
            let (mut random, count) = (fastrand::Rng::with_seed(1645), self.services.len());
            for n in 0..CHANGES {
                let (key, pods) = &mut self.services[n % count];
                let fresh = Ipv4Addr::from_bits(0x0a02_0001 + u32::try_from(n)?).to_string();
                match (n + n / count) % 4 {
                    0 => pods.push(fresh),
                    1 => pods[0] = fresh,
                    2 => pods[1].insert(0, '!'),
                    _ => drop(pods.remove(2)),
                }
                let name = key.rsplit('/').next().unwrap_or_default().to_owned();
                let overtaken =
                    awaited.lock().insert(name, (pods.iter().cloned().collect(), Instant::now()));
                ensure!(overtaken.is_none(), "the last change to {key} has not arrived");
                self.east.apply(&pods_slice(key, pods)).await?;
                sleep(Duration::from_millis(random.u64(0..400))).await;
            }
            Ok(())
        };
        Ok(tokio::try_join!(observe, change)?.0)
    }
}

/// With node names as long as those of EKS, since each is kept in memory.
fn pods_slice(service: &str, pods: &[String]) -> Value {
    let mut slice = slice(service, "pods", pods);
    for endpoint in slice["endpoints"].as_array_mut().into_iter().flatten() {
        let address = endpoint["addresses"][0].as_str().unwrap_or_default().replace('.', "-");
        endpoint["nodeName"] = format!("ip-{address}.eu-west-1.compute.internal").into();
    }
    slice
}
