//! The line of each field of a document.

use std::fmt;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

#[derive(Default)]
pub(super) struct Outline {
    line: usize,
    /// The fields by their key, or the items by an index such as `[0]`.
    parts: Parts,
}

#[derive(Default)]
struct Parts(Vec<(String, Outline)>);

impl Outline {
    /// The line of a field such as `spec.rules[0].http`, or of its nearest parent if it is missing.
    pub(super) fn line_of(&self, field: &str) -> usize {
        let field = field.trim_start_matches('.');
        let below = self.parts.0.iter().filter_map(|(step, part)| {
            let rest = field.strip_prefix(step)?;
            (rest.is_empty() || rest.starts_with(['.', '['])).then_some((part, rest))
        });
        // A key may itself contain dots, so the longest match wins.
        below
            .min_by_key(|(_, rest)| rest.len())
            .map_or(self.line.max(1), |(part, rest)| part.line_of(rest))
    }
}

fn line<T>(spanned: &Spanned<T>) -> usize {
    spanned.referenced.line().try_into().unwrap_or_default()
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parts = Spanned::<Parts>::deserialize(deserializer)?;
        Ok(Self { line: line(&parts), parts: parts.value })
    }
}

impl<'de> Deserialize<'de> for Parts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! scalars {
    ($($visit:ident($($scalar:ty)?)),*) => {
        $(fn $visit<E: Error>(self $(, _: $scalar)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for Parts {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    scalars!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.0.push((format!("[{}]", self.0.len()), item));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, parts)) = fields.next_entry::<Spanned<String>, _>()? {
            let line = line(&key);
            self.0.push((key.value, Outline { line, parts }));
        }
        Ok(self)
    }
}
