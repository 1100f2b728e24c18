//! Writes the [hosts file](hosts) of each pod that waits for one. It needs no tenant, so a pod starts
//! again after a restart of its node even while its control plane is down.

use std::sync::Arc;

use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, IndexKey};
use mc_runtime::queue::Action;
use mc_runtime::writer::{Change, Writer};
use serde_json::{Value, json};

use crate::cluster::CachedPodCopy;
use crate::conversion::keys;
use crate::conversion::pod::hosts;
use crate::json::Json;

const WORKERS: usize = 8;

struct HostsFiles {
    pods: Cache<CachedPodCopy>,
    writer: Writer,
}

pub(crate) fn set_up(runtime: &mut Runtime, pods: &Cache<CachedPodCopy>) {
    let queue = runtime.queue("hosts-files");
    let (cache, enqueue) = (pods.clone(), queue.enqueuer());
    pods.on_change(move |key| {
        let may_wait = |key: &&ObjectKey| {
            cache.named(key).map_or(true, |pod| pod.is_some_and(|pod| pod.awaits_hosts))
        };
        key.as_name().filter(may_wait).into_iter().for_each(&enqueue);
    });
    let files = HostsFiles { pods: pods.clone(), writer: runtime.writer().clone() };
    runtime.work(&queue, WORKERS, Arc::new(files), HostsFiles::reconcile);
}

impl HostsFiles {
    async fn reconcile(self: Arc<Self>, key: ObjectKey) -> anyhow::Result<Action> {
        self.pods.synced().await;
        // The cache has only part of the spec.
        if let Some(pod) = self.pods.named(&key)?.filter(|pod| pod.awaits_hosts)
            && let Some(copy) = self.pods.fetch_as::<Value>(&key).await?
            && hosts::is_outdated(copy.annotation(keys::HOSTS), &copy["status"])
        {
            let patch = json!({"metadata": {"annotations": {keys::HOSTS: hosts::file(&copy)}}});
            self.writer.apply(&self.pods, Change::Patch(pod.target.clone(), patch)).await?;
        }
        Ok(Action::AwaitChange)
    }
}
