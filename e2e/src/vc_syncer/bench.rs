//! Ten tenants of a thousand pods. The benchmark plays the super cluster's scheduler and kubelets.

mod calls;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::{try_join, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::calls::Samples;
use super::objects::{node, pod};
use super::{Host, tenant};
use crate::wait::retry;
use crate::{Bed, Cluster, ClusterOptions, Operator, Scorecard, kinds};

const TENANTS: usize = 10;
const PODS: f64 = 1000.0;
const NODES: usize = 20;

/// How many pods each tenant creates at a time.
const WIDTH: usize = 8;

const STATUS_WRITES: &str = r#"mc_writes_total{kind="Pod",result="ok",verb="patch-status"}"#;

struct Site {
    host: Host,
    tenants: Vec<Cluster>,
}

/// Returns whether every target was met. Each tenant has `scale` times a thousand pods.
pub async fn run(bed: &Bed, scale: f64) -> Result<bool> {
    let pods = (1..).take_while(|&count| f64::from(count) <= PODS * scale).count();
    ensure!(pods >= 10, "--scale must be at least 0.01");
    eprintln!("At full scale this takes about a quarter of an hour, and 12 GB of memory.");
    let (mut scores, all) = (Scorecard::default(), (TENANTS * pods) as f64);
    let site = Site::start(bed).await?;
    let operator = site.start_syncer().await?;
    let (idle, idle_cpu) = (operator.peak_memory()?, operator.cpu_seconds()?);

    let began = Instant::now();
    let burst = async {
        try_join_all(site.tenants.iter().map(|tenant| create(tenant, "burst", pods))).await?;
        await_metric(&operator, STATUS_WRITES, all).await
    };
    site.while_scheduling(burst).await?;
    let burst = began.elapsed().as_secs_f64();
    for tenant in &site.tenants {
        let stragglers = tenant.text("/api/v1/pods?fieldSelector=status.phase!=Running").await?;
        ensure!(stragglers.contains(r#""items":[]"#), "{} has pods that do not run", tenant.name);
    }
    let peak = operator.peak_memory()?;
    scores.note(&format!("{all} pods created, until all are Running in their tenants"), burst, "s");
    scores.note("the syncer's CPU for that", operator.cpu_seconds()? - idle_cpu, "s");
    scores.note("its writes a pod, leases aside", writes(&operator).await? / all, "");
    scores.note("memory with the tenants and no pods", idle, "MiB");
    scores.judge("peak memory", peak, "MiB", 120.0);
    scores.judge("of that, for each pod", (peak - idle) * 1024.0 * 1.024 / all, "KB", 8.0);

    operator.stop().await?;
    let operator = restart(&site, all, &mut scores).await?;
    site.while_scheduling(flood(&site, pods, &mut scores)).await?;
    let samples = Samples::take(&site.host, &site.tenants[0], "burst-0").await?;
    drop((operator, site));

    // New clusters, as empty as the first were.
    let bed = Bed::new()?;
    let site = Site::start(&bed).await?;
    site.start_syncer().await?.stop().await?;
    let (began, own_cpu) = (Instant::now(), crate::process::cpu_seconds_of(std::process::id())?);
    let each = site.tenants.iter().map(|tenant| {
        let (host, samples) = (&site.host, &samples);
        stream::iter(0..pods)
            .map(Ok)
            .try_for_each_concurrent(WIDTH, move |number| samples.replay(host, tenant, number))
    });
    try_join_all(each).await?;
    let floor = began.elapsed().as_secs_f64();
    scores.note("the same writes without the syncer", floor, "s");
    scores.note(
        "the CPU that sending them took",
        crate::process::cpu_seconds_of(std::process::id())? - own_cpu,
        "s",
    );
    scores.judge("the burst against that", burst / floor, "×", 1.3);
    Ok(scores.is_clean())
}

async fn restart(site: &Site, pods: f64, scores: &mut Scorecard) -> Result<Operator> {
    let began = Instant::now();
    let of_host = ["pods", "secrets"].map(|kind| (&site.host.cluster, kind));
    let lists = site.tenants.iter().map(|tenant| (tenant, "pods")).chain(of_host);
    try_join_all(
        lists.map(async |(cluster, kind)| cluster.text(&format!("/api/v1/{kind}")).await.map(drop)),
    )
    .await?;
    let plain = began.elapsed().as_secs_f64();

    let began = Instant::now();
    let operator = site.host.operator.spawn(&[])?;
    await_metric(&operator, r#"mc_reconciles_total{queue="pods"}"#, pods).await?;
    let time = began.elapsed().as_secs_f64();
    scores.note("a restart, until every pod has been compared", time, "s");
    scores.note("the syncer's CPU for that", operator.cpu_seconds()?, "s");
    scores.note("a plain list of those pods, their copies and their tokens", plain, "s");
    scores.judge("the restart against that", time / plain, "×", 1.5);
    sleep(Duration::from_secs(3)).await;
    scores.judge("its writes, leases aside", writes(&operator).await?, "", 1.0);
    scores.note("its peak memory", operator.peak_memory()?, "MiB");
    Ok(operator)
}

/// The second tenant creates one pod after another, for as long as the first floods.
async fn flood(site: &Site, pods: usize, scores: &mut Scorecard) -> Result<()> {
    let (noisy, quiet) = (&site.tenants[0], &site.tenants[1]);
    let mut changes = std::pin::pin!(quiet.watch(kinds::POD, "default", "quiet").await?);
    let mut times = Vec::new();
    let sample = async {
        for number in 0.. {
            let (mut one, began) =
                (pod(&format!("default/quiet-{number}"), json!({})), Instant::now());
            one["metadata"]["labels"]["quiet"] = "yes".into();
            quiet.apply(&one).await?;
            loop {
                let seen = changes.try_next().await?.context("the watch has ended")?;
                if seen["metadata"]["name"] == one["metadata"]["name"]
                    && seen["status"]["phase"] == "Running"
                {
                    break;
                }
            }
            times.push(began.elapsed().as_secs_f64());
        }
        anyhow::Ok(())
    };
    let last = format!("default/flood-{}", 2 * pods - 1);
    let is_over = async || {
        (noisy.get(kinds::POD, &last).await?["status"]["phase"] == "Running")
            .then_some(())
            .context("it goes on")
    };
    tokio::select! {
        failed = sample => failed?,
        done = try_join(create(noisy, "flood", 2 * pods), retry("the flood", Duration::from_secs(3600), Duration::from_millis(250), is_over)) => drop(done?),
    }
    times.sort_by(f64::total_cmp);
    let at = |percent: usize| {
        times
            .get((times.len() * percent).div_ceil(100).saturating_sub(1))
            .copied()
            .context("no pod ran during the flood")
    };
    scores.note(
        &format!("a quiet tenant's pod, until Running, during a flood: median of {}", times.len()),
        at(50)?,
        "s",
    );
    scores.judge("the same, p99", at(99)?, "s", 1.0);
    Ok(())
}

impl Site {
    async fn start(bed: &Bed) -> Result<Self> {
        let host = Host::start(bed, &[]).await?;
        let names = Vec::from_iter((0..TENANTS).map(|number| format!("tenant{number}")));
        let tenants: Vec<_> = stream::iter(&names)
            .map(|name| tenant(bed, name, ClusterOptions::default()))
            .buffered(2)
            .try_collect()
            .await?;
        for number in 0..NODES {
            host.apply(&node(&calls::node_of(number))).await?;
        }
        try_join_all(tenants.iter().map(|tenant| host.attach(tenant))).await?;
        Ok(Self { host, tenants })
    }

    async fn start_syncer(&self) -> Result<Operator> {
        let operator = self.host.operator.start(&[]).await?;
        self.host.await_settled(&[]).await?;
        Ok(operator)
    }

    async fn while_scheduling(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            failed = calls::schedule_and_run(&self.host) => failed,
            done = work => done,
        }
    }
}

async fn create(tenant: &Cluster, prefix: &str, count: usize) -> Result<()> {
    let create =
        async |number| calls::create_pod(tenant, &format!("{prefix}-{number}")).await.map(drop);
    stream::iter(0..count).map(Ok).try_for_each_concurrent(WIDTH, create).await
}

async fn await_metric(operator: &Operator, series: &str, count: f64) -> Result<()> {
    retry(series, Duration::from_secs(3600), Duration::from_millis(100), async || {
        let now = operator.metric(series).await?;
        ensure!(now >= count, "it is {now}");
        Ok(())
    })
    .await
}

async fn writes(operator: &Operator) -> Result<f64> {
    let (all, leases) = ("mc_writes_total", r#"mc_writes_total{kind="Lease""#);
    let text = operator.metrics().await?;
    let counted = text.lines().filter(|line| line.starts_with(all) && !line.starts_with(leases));
    Ok(counted
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        .fold(0.0, |sum, one| sum + one))
}
