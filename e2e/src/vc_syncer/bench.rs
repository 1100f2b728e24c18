//! Ten tenants create a thousand pods each, and the benchmark plays the super cluster's scheduler
//! and kubelets. A change is one more pod, timed until its tenant sees it run.

mod pods;
mod tenants;

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::time::Instant;

use super::objects::node;
use super::{OPERATOR, SuperCluster, tenant};
use crate::bench::{
    self, Comparison, Entry, Expectation, Outcome, Peer, Ratios, Scorecard, Workload, Write,
    percentile,
};
use crate::{Bed, Cluster, ClusterOptions, Process, free_port, kinds, nodes};

const TENANTS: u32 = 10;
const PODS: u32 = 1000;
const NODES: usize = 20;

/// How many pods each tenant creates at a time.
const WIDTH: usize = 8;

/// Returns whether every target was met.
pub async fn run(options: &bench::Options) -> Result<bool> {
    let mut is_clean = true;
    if options.no_tokens {
        return bench::run::<Setup<false>>(options).await;
    }
    if !options.new_tenants {
        eprintln!(
            "At scale 1 this takes about ten minutes for each contender, and 16 GB of memory."
        );
        is_clean = bench::run::<Setup<true>>(options).await?;
    }
    if options.new_tenants || options.is_usual_scale() {
        let outcome =
            nodes::run(&Bed::new()?, &nodes::Options::release(), &[tenants::SCENARIO], true).await;
        is_clean &= outcome.inspect_err(|error| eprintln!("error: {error:#}")).is_ok();
    }
    Ok(is_clean)
}

/// `TOKENS` is whether the pods mount one.
struct Setup<const TOKENS: bool> {
    super_cluster: SuperCluster,
    tenants: Vec<Cluster>,
    peer: Option<Peer>,
    /// The number of pods of each tenant.
    pods: u32,
}

impl<const TOKENS: bool> Setup<TOKENS> {
    fn tenant_of(&self, change: u32) -> &Cluster {
        &self.tenants[(change % TENANTS) as usize]
    }

    /// The seconds for listing the pods, their copies and their tokens, all at once.
    async fn plain_list(&self) -> Result<f64> {
        let began = Instant::now();
        let of_host = ["pods", "secrets"].map(|kind| (&self.super_cluster.cluster, kind));
        let lists = self.tenants.iter().map(|tenant| (tenant, "pods")).chain(of_host);
        try_join_all(
            lists.map(async |(cluster, kind)| {
                cluster.text(&format!("/api/v1/{kind}")).await.map(drop)
            }),
        )
        .await?;
        Ok(began.elapsed().as_secs_f64())
    }

    /// The second tenant creates one pod after another, for as long as the first floods. Gives
    /// the seconds that each took.
    async fn flood(&self, times: &mut Vec<f64>) -> Result<()> {
        let (noisy, quiet, count) = (&self.tenants[0], &self.tenants[1], 2 * self.pods);
        let sample = async {
            loop {
                let name = format!("quiet-{}", times.len());
                let (arrival, began) = (running(quiet, &name).watch().await?, Instant::now());
                tokio::try_join!(pods::create::<TOKENS>(quiet, &name), arrival)?;
                times.push(began.elapsed().as_secs_f64());
            }
        };
        let is_over = all_running(noisy).saying(r#""name":"flood-"#).times(count).appear();
        tokio::select! {
            failed = sample => failed,
            done = async { tokio::try_join!(create::<TOKENS>(noisy, "flood", count), is_over) } => done.map(drop),
        }
    }
}

impl<const TOKENS: bool> Workload for Setup<TOKENS> {
    const NAME: &str = if TOKENS { OPERATOR } else { "vc-syncer-no-tokens" };
    const AGAINST_PEER: Ratios =
        Ratios { cpu: 1.0 / 4.0, load: if TOKENS { 1.1 } else { 1.0 }, ..Ratios::LEAN };

    async fn prepare(bed: &Bed, entry: &Entry) -> Result<Self> {
        let super_cluster = SuperCluster::start(bed, &[]).await?;
        let start = async |number| {
            let tenant = tenant(bed, &format!("tenant{number}"), ClusterOptions::default()).await?;
            tenant
                .apply(&kinds::CONFIG_MAP.object(
                    "default/kube-root-ca.crt",
                    json!({"data": {"ca.crt": tenant.server().1}}),
                ))
                .await?;
            super_cluster.attach(&tenant).await.map(|()| tenant)
        };
        let tenants = stream::iter(0..TENANTS).map(start).buffered(2).try_collect().await?;
        for number in 0..NODES {
            super_cluster.apply(&node(&pods::node_of(number))).await?;
        }
        Ok(Self { super_cluster, tenants, peer: entry.peer.clone(), pods: entry.scaled(PODS) })
    }

    fn describe(&self) -> String {
        format!("{TENANTS} tenants create {} pods each, until all see them run", self.pods)
    }

    fn clusters(&mut self) -> Vec<&mut Cluster> {
        [&mut self.super_cluster.cluster].into_iter().chain(&mut self.tenants).collect()
    }

    fn launch(&self, flags: &[&str]) -> Result<Vec<(&'static str, Process)>> {
        let Some(peer) = &self.peer else {
            return Ok(vec![("the syncer", bench::launch(&self.super_cluster.operator, flags)?)]);
        };
        let mut command = peer.command(&self.super_cluster);
        command.arg("--super-master-kubeconfig").arg(self.super_cluster.kubeconfig());
        command.args([
            "--leader-elect=false",
            "--address=127.0.0.1",
            &format!("--port={}", free_port()?),
        ]);
        command.arg("--feature-gates=RootCACertConfigMapSupport=true");
        Ok(vec![("the syncer", self.super_cluster.bed.spawn("peer", &mut command)?)])
    }

    async fn surroundings(&self) -> Result<()> {
        pods::schedule_and_run(&self.super_cluster).await
    }

    /// Waits until one pod of every tenant runs.
    async fn warm_up(&self) -> Result<()> {
        let first = async |tenant| {
            pods::create::<TOKENS>(tenant, "first").await?;
            running(tenant, "first").appear().await
        };
        try_join_all(self.tenants.iter().map(first)).await.map(drop)
    }

    async fn load(&self) -> Result<()> {
        try_join_all(self.tenants.iter().map(|tenant| create::<TOKENS>(tenant, "burst", self.pods)))
            .await
            .map(drop)
    }

    fn load_expectations(&self) -> Vec<Expectation<'_>> {
        self.tenants.iter().map(|tenant| all_running(tenant).times(self.pods + 1)).collect()
    }

    async fn change(&self, number: u32) -> Result<()> {
        pods::create::<TOKENS>(self.tenant_of(number), &format!("change-{number}")).await
    }

    fn change_expectation(&self, number: u32) -> Expectation<'_> {
        running(self.tenant_of(number), &format!("change-{number}"))
    }

    /// Upstream leaves pods with the super cluster's tokens.
    fn is_added(write: &Write) -> bool {
        write.object.subresource == "token" || write.object.name.starts_with("vc-token-")
    }

    async fn judge(
        mut contest: Comparison<Self>,
        outcome: &Outcome,
        scores: &mut Scorecard,
    ) -> Result<()> {
        if !TOKENS {
            return Ok(());
        }
        let (peak, pods) = (outcome.peak_memory(), f64::from(TENANTS * PODS));
        scores.under("peak memory", peak, "MiB", 120.0);
        scores.note(
            "memory with the tenants and one pod each",
            outcome.load.starting_memory,
            "MiB",
        );
        let each = (peak - outcome.load.starting_memory) * 1024.0 * 1.024 / pods;
        scores.under("the rest, for each pod", each, "KB", 8.0);
        scores.under("time for the load, over the floor", outcome.over_floor(), "×", 1.3);

        let (mut lists, mut restarts) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            lists.push(contest.site.plain_list().await?);
            restarts.push(contest.restart().await?.seconds);
            // Let the API servers finish their Go garbage collection.
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        let [list, restart] = [lists, restarts].map(|times| percentile(&times, 50));
        scores.note("a plain list of the pods, their copies and tokens, median of 3", list, "s");
        scores.under("a restart, over that", restart / list, "×", 1.5);

        let mut times = Vec::new();
        contest.during(async |site| site.flood(&mut times).await).await?;
        let what = format!("a quiet tenant's pod while another floods, median of {}", times.len());
        scores.note(&what, percentile(&times, 50), "s");
        scores.under("the same, p99", percentile(&times, 99), "s", 1.0);

        let (agents, port) = (contest.site.super_cluster.agent().await?, free_port()?);
        let agent = agents.start(&["--bind-address=127.0.0.1", &format!("--port={port}")]).await?;
        scores.note("vn-agent's peak memory, with no stream open", agent.peak_memory()?, "MiB");
        Ok(())
    }
}

async fn create<const TOKENS: bool>(tenant: &Cluster, prefix: &str, count: u32) -> Result<()> {
    let create = async |number| pods::create::<TOKENS>(tenant, &format!("{prefix}-{number}")).await;
    stream::iter(0..count).map(Ok).try_for_each_concurrent(WIDTH, create).await
}

fn all_running(tenant: &Cluster) -> Expectation<'_> {
    Expectation::of(tenant, kinds::POD, "default").selected("status.phase=Running")
}

fn running<'a>(tenant: &'a Cluster, pod: &str) -> Expectation<'a> {
    Expectation::of(tenant, kinds::POD, "default")
        .selected(&format!("status.phase=Running,metadata.name={pod}"))
}
