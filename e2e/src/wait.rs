use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, sleep};

/// Generous, since it only bounds how long a failure takes to show.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

const SHORTEST_PAUSE: Duration = Duration::from_millis(25);

/// Tries `probe` until it succeeds. If it never does, the error is its last one.
pub async fn eventually<T>(what: &str, probe: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    retry(what, WAIT_TIMEOUT, Duration::from_millis(200), probe).await
}

/// Like [`eventually`], for a step that takes many seconds of CPU. A test of memory must not fail
/// because the machine is slow.
pub async fn after_heavy_work<T>(what: &str, probe: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    retry(what, 5 * WAIT_TIMEOUT, Duration::from_secs(1), probe).await
}

/// Like [`eventually`], with a custom timeout and longest pause. The pause grows with the time
/// waited, since probes would otherwise take the CPU from what they wait for.
pub async fn retry<T>(
    what: &str,
    timeout: Duration,
    longest_pause: Duration,
    mut probe: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let began = Instant::now();
    loop {
        match probe().await {
            Err(_) if began.elapsed() < timeout => {
                sleep((began.elapsed() / 5).max(SHORTEST_PAUSE).min(longest_pause)).await;
            }
            outcome => return outcome.with_context(|| format!("gave up waiting for {what}")),
        }
    }
}

/// Waits until `probe` returns `expected`.
pub async fn until_eq<T: PartialEq<E> + Debug, E: Debug>(
    what: &str,
    expected: E,
    mut probe: impl AsyncFnMut() -> Result<T>,
) -> Result<()> {
    eventually(what, async || {
        let actual = probe().await?;
        ensure!(actual == expected, "expected {expected:?}, found {actual:?}");
        Ok(())
    })
    .await
}
