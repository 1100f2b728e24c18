//! JSON merge patches.

use serde_json::{Map, Value, json};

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

/// The merge patch that takes `ours` out of `finalizers`, if it is there.
pub fn without_finalizer(finalizers: &[String], ours: &str) -> Option<Value> {
    let rest = Vec::from_iter(finalizers.iter().filter(|finalizer| *finalizer != ours));
    (rest.len() < finalizers.len()).then(|| json!({"metadata": {"finalizers": rest}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_finalizers_of_others_stay() {
        let both = ["ours", "theirs"].map(str::to_owned);
        let rest = json!({"metadata": {"finalizers": ["theirs"]}});
        assert_eq!(without_finalizer(&both, "ours"), Some(rest));
        assert_eq!(without_finalizer(&both[1..], "ours"), None);
    }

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
