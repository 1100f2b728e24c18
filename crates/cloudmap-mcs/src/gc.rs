//! Deletes the Cloud Map services and namespaces that this clusterset made, once they have been
//! empty for a while. Nothing else gets a namespace off the account's quota of 50.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, Once};
use std::time::Duration;

use mc_runtime::Runtime;
use mc_runtime::queue::{Action, Key, Queue};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::cloudmap::{Error, Namespace, or_empty, owner_marker};
use crate::context::Context;
use crate::format::{RECORDS_SERVICE, exported_name};

const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

struct GarbageCollector {
    context: Arc<Context>,
    after: Duration,
    started: Instant,
    queue: Queue<Job>,
    /// For each namespace, since when each of its services has been empty at every check. The key
    /// `None` stands for the namespace itself.
    empty: Mutex<HashMap<String, EmptySince>>,
    denied: Once,
}

type EmptySince = HashMap<Option<String>, Instant>;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Job {
    All,
    Namespace(String),
}

pub(crate) fn set_up(runtime: &mut Runtime, context: &Arc<Context>, after: Duration) {
    let queue = runtime.queue("tidy");
    queue.enqueue(Job::All);
    let collector = GarbageCollector {
        context: Arc::clone(context),
        after,
        started: Instant::now(),
        queue: queue.clone(),
        empty: Mutex::default(),
        denied: Once::new(),
    };
    // One worker hands out the namespaces, and the other checks them.
    runtime.work(&queue, 2, Arc::new(collector), GarbageCollector::run);
}

impl GarbageCollector {
    async fn run(self: Arc<Self>, job: Job) -> anyhow::Result<Action> {
        let interval = (self.after / 2).min(LONGEST_INTERVAL);
        if job == Job::All && self.started.elapsed() < interval {
            // A start has more urgent lists to make.
            return Ok(Action::Requeue(interval));
        }
        let identity = self.context.properties.identity()?;
        let mark = owner_marker(&identity.clusterset);
        let (cloud_map, now) = (&self.context.cloud_map, Instant::now());
        let Job::Namespace(name) = job else {
            let namespaces = cloud_map.namespaces(now).await?;
            self.empty.lock().retain(|name, _| namespaces.contains_key(name));
            for name in namespaces.keys() {
                cloud_map.wait_for_routine_list().await;
                self.queue.enqueue(Job::Namespace(name.clone()));
            }
            return Ok(Action::Requeue(interval));
        };
        // The entry is removed first, so that a failed check resets the timers.
        let before = self.empty.lock().remove(&name).unwrap_or_default();
        if self.context.id_ownership.check(&identity).is_ok()
            && let Some(namespace) = cloud_map.find_namespace(&name, now).await?
        {
            let empty = match or_empty(self.gc(&namespace, &mark, &before).await) {
                // This is on by default, so a role that lacks the right is no error.
                Err(error @ Error::Denied(_)) => {
                    self.denied.call_once(|| {
                        warn!("empty services and namespaces stay in Cloud Map: {error}")
                    });
                    return Ok(Action::AwaitChange);
                }
                empty => empty?,
            };
            self.empty.lock().insert(name, empty);
        }
        Ok(Action::AwaitChange)
    }

    async fn gc(
        &self,
        namespace: &Arc<Namespace>,
        mark: &str,
        before: &EmptySince,
    ) -> Result<EmptySince, Error> {
        let (cloud_map, now) = (&self.context.cloud_map, Instant::now());
        let is_ours = |description: &Option<String>| description.as_deref() == Some(mark);
        let mut empty = EmptySince::new();
        let mut is_due = |name: Option<String>| {
            let since = before.get(&name).copied().unwrap_or(now);
            empty.insert(name, since);
            now - since >= self.after
        };

        let services = cloud_map.services(namespace, now).await?;
        // The service of an export without pods is empty, and still wanted.
        let mut exported = BTreeSet::new();
        if let Some(records) = services.get(RECORDS_SERVICE) {
            for (_, record) in cloud_map.list_instances(records).await? {
                exported.extend(exported_name(RECORDS_SERVICE, &record).map(str::to_owned));
            }
        }
        let (mut in_use, mut remaining) = (false, services.len());
        for (name, service) in &*services {
            if !is_ours(&service.description)
                || exported.contains(name)
                || !cloud_map.list_instances(service).await?.is_empty()
            {
                in_use = true;
            } else if is_due(Some(name.clone())) && cloud_map.delete_service(service).await? {
                info!(service = %service.key, "removed from Cloud Map, being empty");
                remaining -= 1;
            }
        }
        if is_ours(&namespace.description)
            && !in_use
            && is_due(None)
            && remaining == 0
            && cloud_map.delete_namespace(namespace).await?
        {
            info!(namespace = namespace.name, "removed from Cloud Map, being empty");
        }
        Ok(empty)
    }
}

impl Key for Job {}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("namespaces"),
            Self::Namespace(name) => write!(f, "services in {name}"),
        }
    }
}
