//! Compares JSON without decoding it. Decoded, one large VirtualService takes tens of megabytes.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::digest::digest;

/// The digest of a JSON value, whatever the order of its fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Content(u64);

impl Content {
    /// The digest of `json`, a `&Value` or a `&RawValue`. `None` if it is nested too deeply to
    /// read.
    pub(super) fn of<'de>(json: impl Deserializer<'de>) -> Option<Self> {
        Self::deserialize(json).ok()
    }
}

/// The merge patch from `live` to `desired`, unless they are equal.
pub(super) fn difference(live: Option<&RawValue>, desired: Value) -> Option<Value> {
    let Some(live) = live else { return Some(desired) };
    match (BTreeMap::<String, &RawValue>::deserialize(live), desired) {
        (Ok(mut live), Value::Object(fields)) => {
            let changed = fields.into_iter().filter_map(|(name, value)| {
                let patch = difference(live.remove(&name), value)?;
                Some((name, patch))
            });
            let mut patch: Map<_, _> = changed.collect();
            patch.extend(live.into_keys().map(|name| (name, Value::Null)));
            (!patch.is_empty()).then_some(patch.into())
        }
        (_, desired) => (Content::of(live) != Content::of(&desired)).then_some(desired),
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Digester).map(Self)
    }
}

struct Digester;

impl<'de> Visitor<'de> for Digester {
    type Value = u64;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<u64, E> {
        Ok(digest('n'))
    }

    fn visit_bool<E>(self, value: bool) -> Result<u64, E> {
        Ok(digest(('b', value)))
    }

    fn visit_u64<E>(self, value: u64) -> Result<u64, E> {
        Ok(digest(('i', i128::from(value))))
    }

    fn visit_i64<E>(self, value: i64) -> Result<u64, E> {
        Ok(digest(('i', i128::from(value))))
    }

    fn visit_f64<E>(self, value: f64) -> Result<u64, E> {
        Ok(digest(('f', value.to_bits())))
    }

    fn visit_str<E>(self, value: &str) -> Result<u64, E> {
        Ok(digest(('s', value)))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<u64, A::Error> {
        let mut so_far = digest('[');
        while let Some(item) = items.next_element::<Content>()? {
            so_far = digest((so_far, item));
        }
        Ok(so_far)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<u64, A::Error> {
        let mut sum = 0_u64;
        while let Some(field) = fields.next_entry::<Content, Content>()? {
            sum = sum.wrapping_add(digest(field));
        }
        Ok(digest(('{', sum)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_differs_is_in_the_patch() {
        let deep = format!(r#"{{"a": {}{}}}"#, "[".repeat(200), "]".repeat(200));
        for (live, desired, expected) in [
            (r#"{"b": [1, "\u003c"], "a": {}}"#, json!({"a": {}, "b": [1, "<"]}), None),
            (r#"{"a": [1, 2], "b": 1}"#, json!({"a": [2, 1], "b": 1}), Some(json!({"a": [2, 1]}))),
            (r#"{"a": 1, "b": 2}"#, json!({"a": 2, "b": 1}), Some(json!({"a": 2, "b": 1}))),
            (r#"{"a": {"x": 1, "y": 1}}"#, json!({"a": {"x": 1}}), Some(json!({"a": {"y": null}}))),
            (r#"{"a": []}"#, json!({"a": {}, "b": true}), Some(json!({"a": {}, "b": true}))),
            (&deep, json!({"a": []}), Some(json!({"a": []}))),
        ] {
            let raw: &RawValue = serde_json::from_str(live).unwrap();
            assert_eq!(difference(Some(raw), desired), expected, "{live}");
        }
    }
}
