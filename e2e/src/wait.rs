use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, sleep};

/// Generous, since it only bounds how long a failure takes to show.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Tries `probe` until it succeeds. If it never does, the error is its last one.
pub async fn eventually<T>(what: &str, probe: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    retry(what, WAIT_TIMEOUT, Duration::from_millis(40), probe).await
}

/// Like [`eventually`], for a step that takes many seconds of CPU. A test of memory must not fail
/// because the machine is slow.
pub async fn after_heavy_work<T>(what: &str, probe: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    retry(what, 5 * WAIT_TIMEOUT, Duration::from_millis(250), probe).await
}

/// Like [`eventually`], with a custom timeout and interval.
pub async fn retry<T>(
    what: &str,
    patience: Duration,
    pause: Duration,
    mut probe: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + patience;
    loop {
        match probe().await {
            Err(_) if Instant::now() < deadline => sleep(pause).await,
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
