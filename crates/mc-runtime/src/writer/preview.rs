//! Changes as diffs, for `--dry-run`.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::atomic::{AtomicBool, Ordering};

use mc_core::redact;
use parking_lot::Mutex;
use serde_json::Value;
use similar::{ChangeTag, TextDiff};

use crate::output;

/// Remembers which diffs have been shown. A dry run never converges, so it plans the same
/// changes over and over.
#[derive(Default)]
pub(super) struct Preview {
    shown: Mutex<HashSet<u64>>,
    hasher: RandomState,
    is_quiet: AtomicBool,
}

impl Preview {
    /// The diff between two states of an object, `Null` being its absence, unless there is
    /// none or it has been shown.
    pub(super) fn diff(
        &self,
        kind: &str,
        name: &str,
        before: Value,
        after: Value,
    ) -> Option<String> {
        let [before, after] = self.presentable(kind, [before, after]);
        let diff = TextDiff::from_lines(&before, &after);
        let changed: Vec<_> = diff
            .iter_all_changes()
            .filter(|line| line.tag() != ChangeTag::Equal)
            // A planned condition gets a new time on each reconcile.
            .filter(|line| !line.value().contains("lastTransitionTime:"))
            .map(|line| (line.tag(), line.value()))
            .collect();
        let new = !changed.is_empty()
            && self.shown.lock().insert(self.hasher.hash_one((kind, name, changed)));
        let [live, planned] = ["live", "planned"].map(|side| format!("{side} {kind} {name}"));
        new.then(|| diff.unified_diff().header(&live, &planned).to_string())
    }

    pub(super) fn print_note(&self, text: &str) {
        if self.shown.lock().insert(self.hasher.hash_one(text)) {
            self.print(&format!("# {text}\n"));
        }
    }

    pub(super) fn quiet(&self) {
        self.is_quiet.store(true, Ordering::Relaxed);
    }

    pub(super) fn print(&self, text: &str) {
        if !self.is_quiet.load(Ordering::Relaxed) {
            output::print(text);
        }
    }

    pub(super) fn has_shown(&self) -> bool {
        !self.shown.lock().is_empty()
    }

    fn presentable(&self, kind: &str, states: [Value; 2]) -> [String; 2] {
        states.map(|mut state| {
            if let Some(Value::Object(metadata)) = state.get_mut("metadata") {
                metadata.remove("managedFields");
                metadata.remove("resourceVersion");
            }
            if kind == "Secret" {
                self.mask_secret(&mut state);
            }
            redact::passwords(&mut state, &|password| self.mask(password));
            match state {
                Value::Null => String::new(),
                state => serde_saphyr::to_string(&state).unwrap_or_else(|_| format!("{state:#}\n")),
            }
        })
    }

    /// A hash under this process's random key shows that a value changes, and no more.
    fn mask(&self, value: impl Hash) -> String {
        format!("(hidden {:08x})", self.hasher.hash_one(value) >> 32)
    }

    /// Annotations are masked too: tools copy the data into them.
    fn mask_secret(&self, secret: &mut Value) {
        for place in ["/data", "/stringData", "/metadata/annotations"] {
            let Some(Value::Object(values)) = secret.pointer_mut(place) else { continue };
            for value in values.values_mut() {
                *value = self.mask(&*value).into();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_is_shown_once() {
        let preview = Preview::default();
        let diff = |size: u32, time: &str| {
            let after = json!({"lastTransitionTime": time, "size": size});
            preview.diff("Thing", "ns/a", json!({"lastTransitionTime": "a", "size": 1}), after)
        };
        assert_eq!((diff(1, "a"), preview.has_shown()), (None, false));
        let expected = "--- live Thing ns/a\n+++ planned Thing ns/a\n@@ -1,2 +1,2 @@\n \
                        lastTransitionTime: a\n-size: 1\n+size: 2\n";
        assert_eq!(diff(2, "a").as_deref(), Some(expected));
        assert_eq!(diff(2, "b"), None);
        assert!(diff(3, "b").is_some());
    }

    #[test]
    fn a_secrets_values_never_show() {
        let secret = |value: &str| json!({"metadata": {"annotations": {"applied": value}}, "data": {"password": value}});
        let diff = Preview::default().diff("Secret", "ns/a", secret("hunter2"), secret("hunter3"));
        let diff = diff.unwrap();
        assert!(diff.contains("+  password:") && !diff.contains("hunter"), "{diff}");
    }
}
