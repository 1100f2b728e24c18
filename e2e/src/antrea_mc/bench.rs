//! A leader with its webhooks on; `east` exports in PodIP mode, and `west` imports.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::objects::*;
use super::{Half, SET, SYSTEM};
use crate::wait::retry;
use crate::{Bed, Part, Scorecard, kinds};

const CHANGES: u32 = 100;
const PODS: u32 = 10_000;
const LABELS: u32 = 1000;
const PATIENCE: Duration = Duration::from_secs(300);

/// Runs all parts, or `only` one. Returns whether every target was met.
pub async fn run(_: &Bed, only: Option<Part>) -> Result<bool> {
    eprintln!("This takes about two minutes.");
    let mut scores = Scorecard::default();
    for part in
        [Part::Speed, Part::Memory].into_iter().filter(|&part| only.is_none_or(|only| only == part))
    {
        let (bed, values) = (Bed::new()?, "endpointIPType=PodIP,enableStretchedNetworkPolicy=true");
        let leader = Half::leader(&bed, "enableStretchedNetworkPolicy=true").await?;
        let east = leader.member("east", values).await?;
        let (leading, exporting) =
            (leader.start_guarded(&[]).await?, east.operator.start(&[]).await?);
        if part == Part::Speed {
            speed(&leader, &east, &leader.member("west", values).await?, &mut scores).await?;
            scores.note(
                "the exporting member's peak memory with that Service",
                exporting.peak_memory()?,
                "MiB",
            );
        } else {
            add_pods(&east).await?;
            scores.judge(
                "the member's peak memory, 10,000 Pods with 1,000 identities",
                exporting.peak_memory()?,
                "MiB",
                30.0,
            );
        }
        scores.note("the leader's", leading.peak_memory()?, "MiB");
    }
    Ok(scores.is_clean())
}

async fn add_pods(east: &Half) -> Result<()> {
    east.apply(&kinds::SERVICE_ACCOUNT.object("app/default", json!({}))).await?;
    let labels = |number: u32| json!({"app.kubernetes.io/name": format!("service-{}", number % LABELS), "pod-template-hash": "7c5ddbdf54"});
    let create = async |number: u32| {
        east.apply(&pod(
            &format!("app/service-{}-7c5ddbdf54-{number:05}", number % LABELS),
            &labels(number),
        ))
        .await
        .map(drop)
    };
    stream::iter(0..PODS).map(Ok).try_for_each_concurrent(16, create).await?;
    retry("the identities", PATIENCE, Duration::from_secs(1), async || {
        ensure!(east.list(LABEL_IDENTITY, "", "").await?.len() == LABELS as usize);
        Ok(())
    })
    .await
}

async fn speed(leader: &Half, east: &Half, west: &Half, scores: &mut Scorecard) -> Result<()> {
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
    scores.judge("from joining to the first import", began.elapsed().as_secs_f64(), "s", 1.0);

    let mut changes = pin!(west.watch(kinds::SLICE, "app", "").await?);
    let mut times = Vec::new();
    for number in 0..CHANGES {
        sleep(Duration::from_millis(100)).await;
        let (pods, began) = (addresses(number, 10), Instant::now());
        east.apply(&slice("app/web", 0, &pods)).await?;
        let newest = format!("\"{}\"", pods[9]);
        while !timeout(PATIENCE, changes.try_next())
            .await??
            .context("the watch has ended")?
            .to_string()
            .contains(&newest)
        {}
        times.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    times.sort_by(f64::total_cmp);
    scores.judge(
        "an endpoint change, member to member, median",
        times[times.len() / 2],
        "ms",
        100.0,
    );
    scores.note("the slowest of 100", times[times.len() - 1], "ms");

    let began = Instant::now();
    for number in 0..PODS / 100 {
        east.apply(&slice("app/web", number, &addresses(number * 100, 100))).await?;
    }
    retry("all pods", PATIENCE, Duration::from_millis(500), async || {
        ensure!(west.imported("web").await? == addresses(0, PODS).into_iter().collect());
        Ok(())
    })
    .await?;
    scores.note(
        "a Service grows to 10,000 pods, and is imported whole",
        began.elapsed().as_secs_f64(),
        "s",
    );
    Ok(())
}
