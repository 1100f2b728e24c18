//! Relists all caches of the operator's cluster together, after its server may have been restored.
//!
//! By themselves they would do so one by one, and a plan would compare objects from before the
//! restore with objects from after it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::source::Blocks;
use super::{Source, SyncStatus};

/// The longest that reconciles pause. Heartbeats pause too, and must resume even if a list fails.
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Relist {
    requested: Notify,
    phase: watch::Sender<Phase>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Done,
    /// No reconcile starts, and nothing is deleted in the operator's cluster.
    Paused,
    /// Reconciles run again, but deletes in the operator's cluster are still refused.
    Overdue,
}

impl Relist {
    pub(crate) fn request(&self) {
        self.phase.send_replace(Phase::Paused);
        self.requested.notify_one();
    }

    /// Whether some cache may still hold objects from before a restore.
    pub(crate) fn is_in_progress(&self) -> bool {
        *self.phase.borrow() != Phase::Done
    }

    /// Waits until reconciles may start.
    pub(crate) async fn unpaused(&self) {
        // `self` owns the sender, so this cannot fail.
        let _ = self.phase.subscribe().wait_for(|phase| *phase != Phase::Paused).await;
    }

    /// Relists `sources` whenever a relist is requested. It never returns.
    pub(crate) async fn run(self: Arc<Self>, sources: Vec<Arc<Source>>) {
        self.requested.notified().await;
        loop {
            sources.iter().for_each(|source| source.start_over());
            tokio::select! {
                biased;
                () = self.requested.notified() => continue,
                () = self.await_lists(&sources) => {}
            }
            self.requested.notified().await;
        }
    }

    async fn await_lists(&self, sources: &[Arc<Source>]) {
        let listed = async || {
            for source in sources.iter().filter(|source| source.watch.blocks != Blocks::Never) {
                let _ =
                    source.sync_status.subscribe().wait_for(|it| *it == SyncStatus::Synced).await;
            }
        };
        if timeout(LONGEST_PAUSE, listed()).await.is_err() {
            self.phase.send_replace(Phase::Overdue);
            listed().await;
        }
        self.phase.send_replace(Phase::Done);
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use axum::http::{Request, Response};
    use k8s_openapi::api::core::v1::Pod;
    use kube::Client;
    use kube::client::Body;
    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::Kind;
    use crate::cache::Watch;

    const SECOND: Duration = Duration::from_secs(1);

    /// Returns after how many seconds reconciles, and then deletes, go on.
    async fn resumed_after(list_seconds: [u32; 2]) -> [u64; 2] {
        let unused = |_: Request<Body>| async { Err::<Response<Body>, _>(io::Error::other("")) };
        let client = Client::new(tower::service_fn(unused), "default");
        let sources = list_seconds.map(|seconds| {
            let source = Arc::new(Source::new(client.clone(), Watch::of(Kind::built_in::<Pod>())));
            source.sync_status.send_replace(SyncStatus::Synced);
            let reflector = Arc::clone(&source);
            tokio::spawn(async move {
                reflector.outdated.notified().await;
                sleep(SECOND * seconds).await;
                reflector.sync_status.send_replace(SyncStatus::Synced);
            });
            source
        });
        let relist = Arc::new(Relist::default());
        tokio::spawn(Arc::clone(&relist).run(sources.into()));
        let began = Instant::now();
        relist.request();
        relist.unpaused().await;
        let unpaused = began.elapsed();
        while relist.is_in_progress() {
            sleep(SECOND / 10).await;
        }
        [unpaused, began.elapsed()].map(|time| time.as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn work_waits_a_while_for_the_slowest_list_and_deletes_wait_to_the_end() {
        assert_eq!(resumed_after([1, 5]).await, [5, 5]);
        assert_eq!(resumed_after([90, 5]).await, [20, 90]);
    }
}
