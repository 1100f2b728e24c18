//! Four manifests, their global, and one artifact set.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use tokio::time::{Instant, sleep, timeout};

use super::objects::{FILES, Generation, IMAGE, config, small_site};
use super::{GLOBAL, Kubean, SYSTEM};
use crate::{Bed, Part, Scorecard, kinds};

const EDITS: usize = 100;
const MANIFESTS: usize = 5;
const REST: Duration = Duration::from_secs(60);

/// Runs all parts, or `only` one. Returns whether every target was met.
pub async fn run(bed: &Bed, only: Option<Part>) -> Result<bool> {
    eprintln!("This takes about two minutes.");
    let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
    kubean.apply_all(&small_site()).await?;
    kubean.apply(&config(SYSTEM, "mirror.test")).await?;
    let operator = kubean.operator.start(&[]).await?;
    kubean.await_field(GLOBAL, IMAGE, "mirror.test/kubean-io/spray-job:v0.35.1").await?;

    let mut scores = Scorecard::default();
    for (what, more) in [
        ("a ConfigMap edit reaches every manifest", "imageRepoScheme: http"),
        ("the same without imageRepoScheme", ""),
    ] {
        let times = edit(&kubean, more).await?;
        if only != Some(Part::Memory) {
            scores.note(&format!("{what}, median"), times[EDITS / 2], "ms");
            scores.judge(&format!("{what}, slowest of {EDITS}"), times[EDITS - 1], "ms", 100.0);
        }
    }
    if only != Some(Part::Memory) {
        let before = operator.metric("mc_writes_total").await?;
        sleep(REST).await;
        scores.judge(
            "writes in a minute at rest",
            operator.metric("mc_writes_total").await? - before,
            "",
            1.0,
        );
    }
    if only != Some(Part::Speed) {
        scores.judge("peak memory", operator.peak_memory()?, "MiB", 15.0);
    }
    Ok(scores.is_clean())
}

/// The milliseconds from sending each edit until a watch has shown it in every manifest, sorted.
async fn edit(kubean: &Kubean, more: &str) -> Result<Vec<f64>> {
    let mut changes = pin!(kubean.watch(kinds::MANIFEST, "", "").await?);
    let mut times = Vec::new();
    for number in 0..EDITS {
        sleep(Duration::from_millis(100)).await;
        let (files, began) =
            (format!("http://mirror.test/{}/{number}", more.len()), Instant::now());
        kubean
            .set_mirrors(&format!(
                "imageRepo: {{kubeImageRepo: mirror.test}}\nfilesRepo: {files}\n{more}"
            ))
            .await?;
        let mut reached = BTreeSet::new();
        while reached.len() < MANIFESTS {
            let next = timeout(REST, changes.try_next())
                .await
                .with_context(|| format!("it reached only {reached:?}"))?;
            let manifest = next?.context("the watch has ended")?;
            if manifest.pointer(FILES).is_some_and(|has| *has == files) {
                reached.insert(manifest["metadata"]["name"].to_string());
            }
        }
        times.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    times.sort_by(f64::total_cmp);
    Ok(times)
}
