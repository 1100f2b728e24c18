//! Keeps creating and deleting objects with new names, and checks that the operators' memory does
//! not grow.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::Instant;

use super::harness::Harness;
use crate::bench::percentile;

/// Objects are created in batches of `BATCH`, at most one batch every `PACE`.
const BATCH: u32 = 10;
const PACE: Duration = Duration::from_millis(2500);

/// Each measure's unit, its decimals, and the growth from the second quarter of the run to the last
/// that fails it. The first quarter is warm-up. Cached objects are counted because a few leaked
/// ones would not show in the memory.
const MEASURES: [(&str, usize, f64); 2] = [("MiB", 2, 1.0), ("cached objects", 0, BATCH as f64)];

/// Prints each role's memory. Returns whether it stayed flat.
pub(super) async fn measure(harness: &Harness, duration: Duration) -> Result<bool> {
    let (replicas, scenario) = (&harness.network.replicas, &harness.scenario);
    replicas.start(None);
    for step in &scenario.steps[..2] {
        harness.perform(step).await?;
        harness.run_until(async || harness.check_effect(step)).await?;
    }
    let (began, mut count, mut samples) = (Instant::now(), 0, Vec::new());
    while began.elapsed() < duration || samples.len() < 4 {
        let round = Instant::now();
        let batch = (count..count + BATCH).map(|number| format!("churn-{number:06}"));
        let batch = Vec::from_iter(batch.map(|name| (scenario.churn)(&name)));
        for half in 0..2 {
            for steps in &batch {
                harness.perform(&steps[half]).await?;
            }
            harness
                .run_until(async || {
                    batch.iter().try_for_each(|steps| harness.check_effect(&steps[half]))
                })
                .await?;
        }
        harness.run_for(PACE.saturating_sub(round.elapsed())).await?;
        harness.observer.take_losses();
        let mut sample = Vec::new();
        for role in 0..scenario.roles.len() {
            let process = replicas.process((role, 0)).context("it is not running")?;
            sample.push([process.data_memory()?, process.metric("mc_cache_objects").await?]);
        }
        samples.push(sample);
        count += BATCH;
    }

    println!("  {count} came and went in {:.0?}; the median of each quarter:", began.elapsed());
    let mut is_flat = true;
    for (number, role) in scenario.roles.iter().enumerate() {
        for (measure, (unit, decimals, most_growth)) in MEASURES.into_iter().enumerate() {
            let quarter = |which: usize| {
                let part = &samples[samples.len() * which / 4..samples.len() * (which + 1) / 4];
                percentile(&Vec::from_iter(part.iter().map(|sample| sample[number][measure])), 50)
            };
            let (quarters, name) =
                ([0, 1, 2, 3].map(quarter), &scenario.clusters[role.cluster].name);
            let is_met = quarters[3] - quarters[1] < most_growth;
            let verdict = if is_met { "flat" } else { "GROWING" };
            println!("  {name}: {quarters:.decimals$?} {unit}: {verdict}");
            is_flat &= is_met;
        }
    }
    replicas.stop().await.map(|()| is_flat)
}
