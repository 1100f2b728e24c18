//! Bounds how long a tenant's pod can hold a cordoned node. It needs no tenant, so one that is down,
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
use crate::kinds::pod::DEFAULT_GRACE_PERIOD;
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

/// The next change to `copy`, or how long until there may be one.
fn plan(
    copy: &Object,
    cordoned_since: Option<Timestamp>,
    timeout: Duration,
    now: Timestamp,
) -> (Option<Change>, Option<Duration>) {
    let left = |since: Timestamp| {
        timeout.saturating_sub(now.duration_since(since).try_into().unwrap_or_default())
    };
    let until_overdue = cordoned_since.map(left);
    let is_overdue = until_overdue == Some(Duration::ZERO);
    if is_overdue == copy.label(keys::DRAIN_OVERDUE).is_empty() {
        let labels = json!({keys::DRAIN_OVERDUE: is_overdue.then_some("true")});
        let patch = Change::Patch(copy.target.clone(), json!({"metadata": {"labels": labels}}));
        return (Some(patch), until_overdue.filter(|_| !is_overdue));
    }
    if !is_overdue {
        return (None, until_overdue);
    }
    match terminating_slowly_since(copy).map(left) {
        Some(Duration::ZERO) => {
            (Some(Change::DeleteWithGracePeriod(copy.target.clone(), DEFAULT_GRACE_PERIOD)), None)
        }
        wait => (None, wait),
    }
}

/// When `copy` was deleted, if that was with more than the usual grace period.
fn terminating_slowly_since(copy: &Object) -> Option<Timestamp> {
    let grace = copy.at("metadata.deletionGracePeriodSeconds").as_u64();
    let grace = grace.filter(|grace| *grace > DEFAULT_GRACE_PERIOD.into())?;
    let end: Timestamp = copy.text("metadata.deletionTimestamp").parse().ok()?;
    end.checked_sub(Duration::from_secs(grace)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budgets_and_long_grace_periods_end_at_the_timeout() {
        let minutes_ago = |minutes: i64| Timestamp::from_second(-minutes * 60).unwrap();
        for (cordoned, is_labelled, deleted, expected) in [
            (None, false, Some(120), ""),
            (None, true, None, "unlabel"),
            (Some(20), false, Some(120), "in 40"),
            (Some(20), true, None, "unlabel in 40"),
            (Some(60), false, None, "label"),
            (Some(120), true, None, ""),
            (Some(120), true, Some(10), "in 50"),
            (Some(120), true, Some(60), "delete in 30 s"),
        ] {
            let copy = Object::of_full(json!({"metadata": {
                "labels": {keys::DRAIN_OVERDUE: if is_labelled { "true" } else { "" }},
                "deletionTimestamp": deleted.map(|ago| minutes_ago(ago - 1440)),
                "deletionGracePeriodSeconds": deleted.map(|_| 1440 * 60),
            }}));
            let hour = Duration::from_secs(3600);
            let (change, wait) = plan(&copy, cordoned.map(minutes_ago), hour, minutes_ago(0));
            let change = change.map(|change| match change {
                Change::Patch(_, patch) if patch.label(keys::DRAIN_OVERDUE).is_empty() => {
                    "unlabel".to_owned()
                }
                Change::DeleteWithGracePeriod(_, grace) => format!("delete in {grace} s"),
                _ => "label".to_owned(),
            });
            let wait = wait.map(|wait| format!("in {}", wait.as_secs() / 60));
            assert_eq!(Vec::from_iter(change.into_iter().chain(wait)).join(" "), expected);
        }
    }
}
