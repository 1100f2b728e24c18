//! Bounds how long a tenant's budgets can hold a cordoned node. It needs no tenant, so one that is down,
//! or has had itself suspended, cannot hold a node either.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::NameOr;
use mc_runtime::queue::Action;
use mc_runtime::writer::Change;
use serde_json::json;

use crate::cluster::Placement;
use crate::conversion::keys;
use crate::json::Json;
use crate::object::Object;
use crate::tenants::Tenants;

const WORKERS: usize = 4;

/// The keys are those of nodes.
pub(crate) fn set_up(runtime: &mut Runtime, tenants: &Arc<Tenants>) {
    let (queue, all) = (runtime.queue("drains"), Arc::clone(tenants));
    tenants.super_cluster.nodes.on_change(queue.enqueuer());
    let enqueue = queue.enqueuer();
    tenants.super_cluster.pods.on_change(move |index| {
        if let Some(Placement { cluster_key, node }) = index.as_key()
            && cluster_key.is_empty()
            && all.super_cluster.cordoned_since(node) != Ok(None)
        {
            enqueue(&ObjectKey::cluster_scoped(node));
        }
    });
    runtime.work(&queue, WORKERS, Arc::clone(tenants), reconcile);
}

async fn reconcile(tenants: Arc<Tenants>, node: ObjectKey) -> anyhow::Result<Action> {
    let super_cluster = &tenants.super_cluster;
    super_cluster.pods.synced().await;
    let cordoned_since = super_cluster.cordoned_since(&node.name)?;
    let (now, mut changes, mut waits) = (Timestamp::now(), Vec::new(), Vec::new());
    for pod in super_cluster.pods.list(&NameOr::Key(Placement::of_any_tenant(&node.name)))? {
        if (cordoned_since.is_some() || pod.is_drain_overdue)
            && let Some(timeout) = tenants.drain_timeout(&pod.target.key.namespace)?
        {
            let (change, wait) = plan(&Object::of(&pod), cordoned_since, timeout, now);
            changes.extend(change);
            waits.extend(wait);
        }
    }
    tenants.writer.apply_each(&super_cluster.pods, changes).await?;
    Ok(waits.into_iter().min().map_or(Action::AwaitChange, Action::Requeue))
}

/// The change to the label of `copy`, and how long until there may be another.
fn plan(
    copy: &Object,
    cordoned_since: Option<Timestamp>,
    timeout: Duration,
    now: Timestamp,
) -> (Option<Change>, Option<Duration>) {
    let left = cordoned_since.map(|since| {
        timeout.saturating_sub(now.duration_since(since).try_into().unwrap_or_default())
    });
    let is_overdue = left == Some(Duration::ZERO);
    let change = (is_overdue == copy.label(keys::DRAIN_OVERDUE).is_empty()).then(|| {
        let labels = json!({keys::DRAIN_OVERDUE: is_overdue.then_some("true")});
        Change::Patch(copy.target.clone(), json!({"metadata": {"labels": labels}}))
    });
    (change, left.filter(|_| !is_overdue))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budgets_end_at_the_timeout() {
        let minutes_ago = |minutes: i64| Timestamp::from_second(-minutes * 60).unwrap();
        for (cordoned, is_labelled, expected) in [
            (None, false, ""),
            (None, true, "unlabel"),
            (Some(20), false, "in 40"),
            (Some(20), true, "unlabel in 40"),
            (Some(60), false, "label"),
            (Some(120), true, ""),
        ] {
            let labels = json!({keys::DRAIN_OVERDUE: if is_labelled { "true" } else { "" }});
            let copy = Object::of_full(json!({"metadata": {"labels": labels}}));
            let hour = Duration::from_secs(3600);
            let (change, wait) = plan(&copy, cordoned.map(minutes_ago), hour, minutes_ago(0));
            let change = change.map(|change| match change {
                Change::Patch(_, patch) if patch.label(keys::DRAIN_OVERDUE).is_empty() => {
                    "unlabel".to_owned()
                }
                _ => "label".to_owned(),
            });
            let wait = wait.map(|wait| format!("in {}", wait.as_secs() / 60));
            assert_eq!(Vec::from_iter(change.into_iter().chain(wait)).join(" "), expected);
        }
    }
}
