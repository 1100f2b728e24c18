//! How the syncer witnesses the deletion of an object whose copy may hold data.
//!
//! Such an object can also vanish because its cluster was restored from a backup, so its copy is
//! deleted only if it has [`keys::DELETED`]. Our finalizer keeps the object until its copy has that
//! mark, however long the syncer is down.

use serde_json::Value;

use crate::conversion::keys;
use crate::json::Json;

const FINALIZERS: &str = "metadata.finalizers";

/// Whether the tenant has deleted what `copy` was made for. `seen` is the uid of an original that was
/// seen terminating.
pub(super) fn is_deleted(original: Option<&Value>, seen: Option<&str>, copy: &Value) -> bool {
    let owner_uid = copy.annotation(keys::UID);
    match original {
        // A restore can undo a deletion.
        Some(original) if original.uid() == owner_uid => original.is_terminating(),
        _ => seen == Some(owner_uid) || !copy.annotation(keys::DELETED).is_empty(),
    }
}

/// `original` with our finalizer added if it can have a copy, or removed if it is terminating.
/// Returns `None` if nothing changes.
pub(super) fn with_finalizer(original: &Value, can_have_copy: bool) -> Option<Value> {
    let (mut desired, ours) = (original.clone(), Value::from(keys::FINALIZER));
    match (original.is_terminating(), original.items(FINALIZERS).contains(&ours)) {
        (true, true) => desired.retain(FINALIZERS, |finalizer| *finalizer != ours),
        (false, false) if can_have_copy => {
            desired.set_items(FINALIZERS, original.items(FINALIZERS).iter().cloned().chain([ours]));
        }
        _ => return None,
    }
    Some(desired)
}
