//! JSON merge patches.

use serde_json::{Map, Value, json};

/// The merge patch from `old` to `new`, unless they are equal. It removes what `new` lacks, at any depth.
pub fn difference(old: &Value, new: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return (old != new).then(|| new.clone());
    };
    let dropped = old.keys().filter(|key| !new.contains_key(*key));
    let changed = new.iter().filter_map(|(key, new)| {
        difference(old.get(key).unwrap_or(&Value::Null), new).map(|patch| (key.clone(), patch))
    });
    let patch: Map<_, _> = dropped.map(|key| (key.clone(), Value::Null)).chain(changed).collect();
    (!patch.is_empty()).then_some(patch.into())
}

/// The merge patch that adds `ours` to `finalizers` or removes it. `None` if nothing would change.
pub fn finalizer(finalizers: &[String], ours: &str, is_wanted: bool) -> Option<Value> {
    let others = finalizers.iter().map(String::as_str).filter(|finalizer| *finalizer != ours);
    let wanted = Vec::from_iter(others.chain(is_wanted.then_some(ours)));
    let is_there = finalizers.iter().any(|finalizer| finalizer == ours);
    (is_there != is_wanted).then(|| json!({"metadata": {"finalizers": wanted}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_finalizers_of_others_stay() {
        let both = ["ours", "theirs"].map(str::to_owned);
        let rest = json!({"metadata": {"finalizers": ["theirs"]}});
        assert_eq!(finalizer(&both, "ours", false), Some(rest));
        assert_eq!(finalizer(&both[1..], "ours", false), None);
        let added = json!({"metadata": {"finalizers": ["theirs", "ours"]}});
        assert_eq!(finalizer(&both[1..], "ours", true), Some(added));
        assert_eq!(finalizer(&both, "ours", true), None);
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
