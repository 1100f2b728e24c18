//! Whoever changes a field becomes its manager, and a server-side apply, as by Helm 4, then fails
//! with a conflict. So after changing the spec of a tenant's Service, the syncer gives the fields
//! back. Meanwhile the managers are saved in [`keys::MANAGED_FIELDS`].

use anyhow::Result;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::SERVICE;
use crate::conversion::keys;
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::plan::{Input, Plan, Side, Step};

/// Whether a client has set this field of the spec, and not left it to the API server.
pub(super) fn has_manager(full: &Object, field: &str) -> bool {
    full.managed_fields.items("").iter().any(|entry| entry["fieldsV1"]["f:spec"].has(field))
}

/// Saves the managers of `full` in `desired`, which is about to replace it.
pub(super) fn save(full: &Object, desired: &mut Value) {
    desired.put(ANNOTATIONS, keys::MANAGED_FIELDS, full.managed_fields.to_string());
}

/// This must be a write of its own, since the fields that a write changes become the writer's.
pub(super) fn restore(input: &Input<'_>, plan: &mut Plan, original: &Object) -> Result<()> {
    let full = input.in_full(Side::Tenant, original)?;
    let saved: Value =
        serde_json::from_str(full.annotation(keys::MANAGED_FIELDS)).unwrap_or_default();
    let mut patch = json!({"metadata": {"annotations": {keys::MANAGED_FIELDS: null}}});
    patch.set_items(
        "metadata.managedFields",
        merged(saved.items(""), full.managed_fields.items("")),
    );
    plan.write(Side::Tenant, &SERVICE, Change::Patch(full.target.clone(), patch));
    plan.push(Step::Replan);
    Ok(())
}

/// A manager that has written since keeps its newer entry.
fn merged(saved: &[Value], current: &[Value]) -> Vec<Value> {
    let is_same = |one: &Value, other: &Value| {
        ["manager", "operation", "subresource"].iter().all(|field| one[field] == other[field])
    };
    let is_ours = |entry: &Value| entry["manager"] == env!("CARGO_PKG_NAME");
    let is_newer = |entry: &&Value| {
        is_ours(entry)
            || !saved.iter().any(|old| is_same(old, entry) && old["time"] == entry["time"])
    };
    let mut all = Vec::from_iter(current.iter().filter(is_newer).cloned());
    all.iter_mut()
        .filter(|entry| is_ours(entry))
        .for_each(|ours| ours.clear("fieldsV1", &["f:spec"]));
    let older = Vec::from_iter(saved.iter().filter(|old| !all.iter().any(|new| is_same(old, new))));
    all.extend(older.into_iter().cloned());
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spec_goes_back_to_its_managers_unless_they_have_written_since() {
        let entry = |manager, time, fields: Value| json!({"manager": manager, "time": time, "fieldsV1": fields});
        let (spec, none) = (json!({"f:spec": {"f:type": {}}}), json!({}));
        let saved = [
            entry("helm", 1, spec.clone()),
            entry("kubectl", 1, spec.clone()),
            entry("all-taken", 1, spec.clone()),
        ];
        let current = [
            entry("helm", 1, none.clone()),
            entry("kubectl", 2, none.clone()),
            entry("vc-syncer", 2, spec),
        ];
        let expected =
            [current[1].clone(), entry("vc-syncer", 2, none), saved[0].clone(), saved[2].clone()];
        assert_eq!(merged(&saved, &current), expected);
    }
}
