//! Waits for Cloud Map's asynchronous operations, with few calls.

use std::time::Duration;

use aws_sdk_servicediscovery::types::{Operation, OperationStatus};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::rates::Call;
use super::{CloudMap, Error};

/// After this an operation's outcome is left to the next reconcile to find out.
const TIMEOUT: Duration = Duration::from_secs(60);

const SHORTEST_WAIT: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(3);

/// The wait before an operation is first polled. It adapts until two in three have ended by then.
#[derive(Default)]
pub(super) struct FirstWait(Mutex<Duration>);

impl FirstWait {
    fn get(&self) -> Duration {
        (*self.0.lock()).clamp(SHORTEST_WAIT, LONGEST_WAIT)
    }

    /// Scales `waited` and not the stored value, so that many concurrent operations count as one.
    fn learn(&self, waited: Duration, had_ended: bool) {
        *self.0.lock() = waited.mul_f64(if had_ended { 0.9 } else { 1.25 });
    }
}

impl CloudMap {
    /// Waits for an asynchronous operation, if there is one, in a namespace that `owner` owns.
    pub(super) async fn finish(
        &self,
        operation: Option<String>,
        owner: Option<&str>,
    ) -> Result<(), Error> {
        let Some(operation) = &operation else { return Ok(()) };
        let send = || {
            let request = self.client.get_operation().operation_id(operation);
            request.set_owner_account(owner.map(str::to_owned)).send()
        };
        let started = Instant::now();
        let mut first_wait = Some(self.first_wait.get());
        while started.elapsed() < TIMEOUT {
            // Waiting half as long again each time adds at most half to the operation's time.
            let next_wait = (started.elapsed() / 2).clamp(SHORTEST_WAIT, LONGEST_WAIT);
            sleep(first_wait.unwrap_or(next_wait)).await;
            let ended = match self.read(Call::GetOperation, send).await {
                Err(Error::NotFound(_)) => None,
                reply => reply?.operation.as_ref().and_then(outcome),
            };
            if let Some(waited) = first_wait.take() {
                self.first_wait.learn(waited, ended.is_some());
            }
            if let Some(outcome) = ended {
                return outcome;
            }
        }
        Err(Error::Failed("a Cloud Map operation is taking over a minute; still trying".to_owned()))
    }
}

/// The result of `operation`, or `None` while it is running.
fn outcome(operation: &Operation) -> Option<Result<(), Error>> {
    match operation.status()? {
        OperationStatus::Success => Some(Ok(())),
        OperationStatus::Fail => Some(Err(Error::Failed(format!(
            "a Cloud Map operation failed: {}: {}",
            operation.error_code().unwrap_or_default(),
            operation.error_message().unwrap_or_default()
        )))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first waits for `count` operations, one after another, that each take `time`.
    fn waits(first_wait: &FirstWait, time: Duration, count: usize) -> Vec<Duration> {
        let one = |_| {
            let waited = first_wait.get();
            first_wait.learn(waited, waited >= time);
            waited
        };
        (0..count).map(one).collect()
    }

    #[test]
    fn the_first_wait_follows_the_operations_also_after_a_slow_spell() {
        let (first_wait, usual) = (FirstWait::default(), Duration::from_millis(500));
        for spell in [Duration::ZERO, TIMEOUT] {
            let during = waits(&first_wait, spell, 100);
            assert_eq!(during[99], spell.clamp(SHORTEST_WAIT, LONGEST_WAIT));

            let settled = &waits(&first_wait, usual, 120)[20..];
            assert!(settled.iter().all(|wait| *wait < usual.mul_f64(1.25)), "{settled:?}");
            assert!(settled.iter().filter(|wait| **wait >= usual).count() > 60, "{settled:?}");
        }
    }
}
