//! A leader and two members in PodIP mode, with stretched network policies. `east` has the Pods
//! and the exports. A change replaces one pod of a Service.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::time::Instant;

use super::objects::*;
use super::{AntreaCluster, COMMON, SET, SYSTEM, cluster_set};
use crate::bench::{
    self, Comparison, Entry, Expectation, Outcome, Peer, Scorecard, Workload, Write,
};
use crate::wait::retry;
use crate::{Bed, Cluster, Process, free_port, kinds};

const PODS: u32 = 10_000;
const IDENTITIES: u32 = 1000;
const SERVICES: u32 = 100;

/// The number of endpoints in each Service.
const ENDPOINTS_EACH: u32 = 10;

/// Returns whether every target was met.
pub async fn run(options: &bench::Options) -> Result<bool> {
    bench::run::<Setup>(options).await
}

struct Setup {
    leader: AntreaCluster,
    east: AntreaCluster,
    west: AntreaCluster,
    peer: Option<Peer>,
    /// The port of our leader's webhooks. Nothing calls a peer's webhooks.
    webhook_port: u16,
    pods: u32,
    identities: u32,
    services: u32,
}

impl Setup {
    /// Writes the EndpointSlice that a Service has after `changes` changes.
    async fn set_pods(&self, service: u32, changes: u32) -> Result<()> {
        let mut slice = slice(&format!("app/web-{service}"), 0, &self.pods_of(service, changes));
        for endpoint in slice["endpoints"].as_array_mut().into_iter().flatten() {
            endpoint["conditions"] = json!({"ready": true});
        }
        self.east.apply(&slice).await.map(drop)
    }

    fn pods_of(&self, service: u32, changes: u32) -> Vec<String> {
        addresses(service * 1000 + changes, ENDPOINTS_EACH)
    }

    /// Upstream imports into Endpoints, and leaves the slices to Kubernetes.
    fn imports(&self) -> Expectation<'_> {
        Expectation::of(
            &self.west,
            if self.peer.is_some() { ENDPOINTS } else { kinds::SLICE },
            "app",
        )
    }
}

impl Workload for Setup {
    const NAME: &str = "antrea-mc";
    const AGAINST_PEER: bench::Ratios = bench::Ratios::LEAN;

    async fn prepare(bed: &Bed, entry: &Entry) -> Result<Self> {
        let (leader, east, west) = cluster_set(bed).await?;
        let [pods, identities, services] =
            [PODS, IDENTITIES, SERVICES].map(|usual| entry.scaled(usual));
        let site = Self {
            leader,
            east,
            west,
            peer: entry.peer.clone(),
            webhook_port: free_port()?,
            pods,
            identities,
            services,
        };
        match site.peer {
            Some(_) => tokio::try_join!(site.east.add_policy_crds(), site.west.add_policy_crds())
                .map(drop)?,
            None => site.leader.route_webhooks(site.webhook_port).await?,
        }

        site.east.apply(&kinds::SERVICE_ACCOUNT.object("app/default", json!({}))).await?;
        let add_pod = async |number: u32| {
            let name = format!("service-{}", number % identities);
            let labels = json!({"app.kubernetes.io/name": name, "pod-template-hash": "7c5ddbdf54"});
            site.east
                .apply(&pod(&format!("app/{name}-7c5ddbdf54-{number:05}"), &labels))
                .await
                .map(drop)
        };
        stream::iter(0..pods).map(Ok).try_for_each_concurrent(16, add_pod).await?;
        let export = async |service: u32| {
            site.east.export(&format!("app/web-{service}"), 80, &[]).await?;
            site.set_pods(service, 0).await
        };
        stream::iter(0..services).map(Ok).try_for_each_concurrent(16, export).await?;
        Ok(site)
    }

    fn describe(&self) -> String {
        let Self { pods, identities, services, .. } = self;
        format!(
            "a cold start on {pods} Pods with {identities} label identities, and {services} exports of {ENDPOINTS_EACH} pods"
        )
    }

    fn clusters(&mut self) -> Vec<&mut Cluster> {
        [&mut self.leader, &mut self.east, &mut self.west].map(|half| &mut half.cluster).into()
    }

    fn launch(&self, flags: &[&str]) -> Result<Vec<(&'static str, Process)>> {
        let launch = |half: &AntreaCluster, args: &[&str]| match &self.peer {
            Some(peer) => half.spawn_upstream(peer.command(half)),
            None => bench::launch(&half.operator, &[args, flags].concat()),
        };
        let webhooks = format!("--webhook-bind-address=127.0.0.1:{}", self.webhook_port);
        Ok(vec![
            ("the leader", launch(&self.leader, &[&webhooks])?),
            ("the exporter", launch(&self.east, &[])?),
            ("the importer", launch(&self.west, &[])?),
        ])
    }

    fn load_expectations(&self) -> Vec<Expectation<'_>> {
        let is_whole = |import: &str| import.matches(r#""10.1"#).count() >= ENDPOINTS_EACH as usize;
        let identities = |half| Expectation::of(half, LABEL_IDENTITY, "").times(self.identities);
        vec![
            self.imports().when(is_whole).times(self.services),
            identities(&self.east),
            identities(&self.west),
        ]
    }

    async fn change(&self, number: u32) -> Result<()> {
        self.set_pods(number % self.services, number / self.services + 1).await
    }

    fn change_expectation(&self, number: u32) -> Expectation<'_> {
        let (service, changes) = (number % self.services, number / self.services + 1);
        let newest = self.pods_of(service, changes).pop().unwrap_or_default();
        let name = format!("antrea-mc-web-{service}");
        let imports = match self.peer {
            Some(_) => self.imports().selected(&format!("metadata.name={name}")),
            None => self.imports().labelled(&format!("kubernetes.io/service-name={name}")),
        };
        imports.saying(format!("\"{newest}\""))
    }

    /// Only we write the leader's webhook certificate and rules, and a new import's list of
    /// exporters, which upstream leaves empty.
    fn is_added(write: &Write) -> bool {
        let object = &write.object;
        object.resource.ends_with("webhookconfigurations")
            || (object.resource == "resourceimports" && object.subresource == "status")
            || (object.resource == "secrets" && [COMMON, SYSTEM].contains(&&*object.namespace))
    }

    async fn judge(
        contest: Comparison<Self>,
        outcome: &Outcome,
        scores: &mut Scorecard,
    ) -> Result<()> {
        drop(contest);
        scores.under("a change, member to member, median", outcome.latency(50), "ms", 100.0);
        let memory = outcome.phases().map(|(_, phase)| phase.peak_memory["the exporter"]);
        scores.under(
            "peak memory of the member with the Pods",
            memory.into_iter().fold(0.0, f64::max),
            "MiB",
            30.0,
        );
        join_and_grow(scores).await
    }
}

/// In a new ClusterSet with one export, `west` joins, and then the Service grows.
async fn join_and_grow(scores: &mut Scorecard) -> Result<()> {
    let (leader, east, west) = cluster_set(&Bed::new()?).await?;
    let (leading, exporting) =
        (leader.start_with_webhooks(&[]).await?, east.operator.start(&[]).await?);
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    leader.await_names(RESOURCE_IMPORT, &["app-web-endpoints", "app-web-service"]).await?;
    let key = format!("{SYSTEM}/{SET}");
    let spec = west.get(CLUSTER_SET, &key).await?["spec"].take();
    west.delete(CLUSTER_SET, &key).await?;
    let importing = west.operator.start(&[]).await?;
    importing.await_leading().await?;
    let began = Instant::now();
    west.apply(&CLUSTER_SET.object(&key, json!({"spec": spec}))).await?;
    west.await_imported("web", &["10.1.0.1"]).await?;
    scores.under("from joining to the first import", began.elapsed().as_secs_f64(), "s", 1.0);

    let began = Instant::now();
    for number in 0..PODS / 100 {
        east.apply(&slice("app/web", number, &addresses(number * 100, 100))).await?;
    }
    retry("all pods", Duration::from_secs(300), Duration::from_millis(500), async || {
        ensure!(west.imported("web").await? == addresses(0, PODS).into_iter().collect());
        Ok(())
    })
    .await?;
    scores.note(
        "a Service grows to 10,000 pods, and is imported whole",
        began.elapsed().as_secs_f64(),
        "s",
    );
    scores.note("the exporter's peak memory with that Service", exporting.peak_memory()?, "MiB");
    scores.note("the leader's", leading.peak_memory()?, "MiB");
    Ok(())
}
