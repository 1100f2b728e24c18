//! Records on an announce that the webhook is refusing its heartbeats, so that the member is not
//! mistaken for silent. Every replica does this, since the API server may call any of them.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::queue::{Action, Queue};
use mc_runtime::writer::Change;
use serde_json::json;

use crate::flags::Timeouts;
use crate::watched::{Caches, REFUSED, SILENCE};

/// Returns the queue on which the webhook enqueues each announce whose heartbeat it refuses.
pub(crate) fn set_up(
    runtime: &mut Runtime,
    caches: &Arc<Caches>,
    timeouts: Timeouts,
) -> Queue<ObjectKey> {
    let queue = runtime.queue("refusals");
    let context = Arc::new((Arc::clone(caches), runtime.writer().without_lease()));
    runtime.work_without_lease(&queue, context, move |context, key: ObjectKey| async move {
        let ((caches, writer), now) = (&*context, Timestamp::now());
        let Some(announce) = caches.announces.get(&key)? else { return Ok(Action::AwaitChange) };
        let is_noted = announce
            .refusal()
            .is_some_and(|at| now.duration_since(at).unsigned_abs() < timeouts.step() / 2);
        if !is_noted {
            let note = json!({"at": now, "after": announce.touched}).to_string();
            let patch = json!({"metadata": {"annotations": {REFUSED: note, SILENCE: null}}});
            writer.apply(&caches.announces, Change::Patch(announce.target.clone(), patch)).await?;
        }
        Ok(Action::AwaitChange)
    });
    queue
}
