//! Reconciles the keys of a queue, and turns each outcome into a log line, metrics and a retry.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures::FutureExt;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::debug;

use super::schedule::Turn;
use super::{Action, Key, Queue};
use crate::backoff::Backoff;
use crate::cache::Relist;
use crate::error::{is_slow_to_pass, is_transient};
use crate::metrics;
use crate::problems::Problems;

const RETRY: Backoff =
    Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(30) };

/// A transient failure that repeats this often in a row is logged like any other.
const MAX_QUIET_RETRIES: u32 = 6;

/// The same, for an error that may last half a minute.
const MAX_SLOW_QUIET_RETRIES: u32 = 10;

#[derive(Clone)]
pub(crate) struct Workers {
    pub concurrency: usize,
    pub one_pass: bool,
    pub problems: Problems,
    pub relist: Arc<Relist>,
}

impl Workers {
    pub(crate) async fn serve<K: Key, Run>(self, queue: Queue<K>, reconcile: impl Fn(K) -> Run)
    where
        Run: Future<Output = anyhow::Result<Action>> + Send + 'static,
    {
        let mut runs = JoinSet::new();
        loop {
            self.relist.unpaused().await;
            queue.update(|schedule| schedule.fire_timers(Instant::now()));
            while runs.len() < self.concurrency
                && let Some(turn) = queue.update(|schedule| schedule.start())
            {
                let run = reconcile(turn.key.clone()).boxed();
                runs.spawn(self.clone().run(queue.clone(), turn, run));
            }
            let timer = queue.update(|schedule| schedule.next_timer());
            tokio::select! {
                () = queue.0.enqueued.notified() => {}
                Some(_) = runs.join_next() => {}
                () = sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {}
            }
        }
    }

    async fn run<K: Key>(
        self,
        queue: Queue<K>,
        turn: Turn<K>,
        run: impl Future<Output = anyhow::Result<Action>>,
    ) {
        let name = [queue.0.name];
        let waited = turn.due_since.elapsed();
        metrics::QUEUE_WAIT.with_label_values(&name).observe(waited.as_secs_f64());
        let timer = metrics::RECONCILE_DURATION.with_label_values(&name).start_timer();
        let outcome = AssertUnwindSafe(run).catch_unwind().await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("a bug made this reconcile panic")));
        timer.observe_duration();
        metrics::RECONCILES.with_label_values(&name).inc();

        let subject = format!("{} {}", queue.0.name, turn.key);
        let failures = if outcome.is_ok() { 0 } else { turn.failures.saturating_add(1) };
        let delay = match outcome {
            Ok(next) => {
                self.problems.clear(&subject);
                match next {
                    Action::Requeue(delay) if !self.one_pass => Some(delay),
                    _ => None,
                }
            }
            Err(error) if is_transient(&error) && failures < quiet_retries(&error) => {
                debug!(subject, "retrying: {error:#}");
                if self.one_pass {
                    // Wait here: a key on a timer does not count as busy, so the pass
                    // could end first.
                    sleep(RETRY.after(failures)).await;
                }
                Some(if self.one_pass { Duration::ZERO } else { RETRY.after(failures) })
            }
            Err(error) => {
                metrics::RECONCILE_ERRORS.with_label_values(&name).inc();
                self.problems.report(&subject, &format!("{error:#}"));
                (!self.one_pass).then(|| RETRY.after(failures))
            }
        };
        let now = Instant::now();
        let again = delay.and_then(|delay| now.checked_add(delay));
        queue.update(|schedule| schedule.finish(turn.key, failures, again, now));
    }
}

fn quiet_retries(error: &anyhow::Error) -> u32 {
    if is_slow_to_pass(error) { MAX_SLOW_QUIET_RETRIES } else { MAX_QUIET_RETRIES }
}
