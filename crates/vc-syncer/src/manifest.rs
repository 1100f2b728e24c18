//! Objects that the syncer writes from a manifest of its own, and not as the copy of a tenant's.

use mc_core::patch;
use mc_runtime::writer::Change;
use serde_json::Value;

use crate::conversion::{keys, names};
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::quantity;

/// The change that gives `current` the fields of `manifest`. The fields at the paths `owned` lose
/// what the manifest no longer has; elsewhere the API server's defaults stay.
pub(crate) fn apply(
    mut manifest: Value,
    current: Option<&Object>,
    owned: &[&str],
) -> Option<Change> {
    manifest.put(ANNOTATIONS, keys::MANIFEST, hash(&manifest));
    let Some(current) = current else { return Some(Change::Create(manifest)) };
    if is_within(&manifest, current) {
        return None;
    }
    let mut desired = current.json.clone();
    json_patch::merge(&mut desired, &manifest);
    owned.iter().chain(&[ANNOTATIONS]).for_each(|path| desired.copy_from(&manifest, path));
    current.foreign.add_to(&mut desired);
    Some(Change::Patch(current.target.clone(), patch::difference(current, &desired)?))
}

/// Whether `current` was last written from `manifest`, however it has been edited since.
pub(crate) fn is_applied(manifest: &Value, current: &Value) -> bool {
    current.annotation(keys::MANIFEST) == hash(manifest)
}

pub(crate) fn hash(value: &Value) -> String {
    names::sha256(&value.to_string())[..16].to_owned()
}

/// Whether `whole` has all of `part`. An API server fills in defaults, and drops empty values.
fn is_within(part: &Value, whole: &Value) -> bool {
    match part {
        Value::Null => true,
        Value::Object(fields) => fields.iter().all(|(name, it)| is_within(it, &whole[name])),
        Value::Array(items) => {
            items.iter().all(|item| whole.items("").iter().any(|it| is_within(item, it)))
        }
        _ if whole.is_null() => *part == "",
        _ => part == whole || amount(part).is_some_and(|it| Some(it) == amount(whole)),
    }
}

/// An API server rewrites a quantity such as `0.5` in its own way.
fn amount(value: &Value) -> Option<u128> {
    quantity::thousandths(value.to_string().trim_matches('"'))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn defaults_stay_and_edits_are_undone() {
        let manifest = json!({"spec": {"ports": [{"port": 1}], "selector": {"a": "b", "c": "d"}}});
        let Some(Change::Create(mut stored)) = apply(manifest.clone(), None, &[]) else { panic!() };
        stored["spec"]["ports"][0]["protocol"] = "TCP".into();
        let patch = |manifest: &Value, stored: &Value| {
            let stored = Object::of_full(stored.clone());
            match apply(manifest.clone(), Some(&stored), &["spec.selector"]) {
                Some(Change::Patch(_, patch)) => patch["spec"].clone(),
                _ => Value::Null,
            }
        };
        assert_eq!(patch(&manifest, &stored), Value::Null);

        let mut shorter = manifest.clone();
        shorter.clear("spec.selector", &["c"]);
        assert_eq!(patch(&shorter, &stored)["selector"], json!({"c": null}));
        stored.set("spec.selector.a", "edited");
        assert_eq!(patch(&manifest, &stored)["selector"], json!({"a": "b"}));
    }
}
