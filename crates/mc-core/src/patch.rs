//! JSON merge patches.

use serde_json::{Map, Value};

/// The merge patch from `old` to `new`, unless they are equal. It removes what `new` lacks, at any depth.
pub fn difference(old: &Value, new: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return (old != new).then(|| new.clone());
    };
    let dropped = old.keys().filter(|key| !new.contains_key(*key));
    let changed = new.iter().filter_map(|(key, new)| {
        Some((key.clone(), difference(old.get(key).unwrap_or(&Value::Null), new)?))
    });
    let patch: Map<_, _> = dropped.map(|key| (key.clone(), Value::Null)).chain(changed).collect();
    (!patch.is_empty()).then_some(patch.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_has_only_what_differs_and_removes_the_rest() {
        let old = json!({"same": 1, "map": {"kept": 1, "gone": 2}, "list": [1, 2]});
        let new = json!({"same": 1, "map": {"kept": 1}, "list": [1], "added": {}});
        assert_eq!(
            difference(&old, &new),
            Some(json!({"map": {"gone": null}, "list": [1], "added": {}}))
        );
        assert_eq!(difference(&new, &new), None);
    }
}
