//! YAML as a tree that knows its lines, with every scalar as the string that Go would make of it.

use std::fmt;

use mc_runtime::yaml;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

use super::Mistake;
use crate::api::LARGEST;

pub(super) struct Node {
    /// The node's line. For a value in a map, the line of its key.
    pub line: u64,
    pub content: Content,
}

pub(super) enum Content {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

/// The first document, which is all that kubean-operator reads, and whether another follows it.
pub(super) fn first_document(text: &str) -> Result<(Option<Node>, bool), Mistake> {
    if text.len() > LARGEST {
        return Err(Mistake::TooLarge);
    }
    let mut options = yaml::options(text)?;
    (options.duplicate_keys, options.legacy_octal_numbers) = (DuplicateKeyPolicy::LastWins, true);
    let mut bytes = text.as_bytes();
    let mut documents = serde_saphyr::read_with_options(&mut bytes, options);
    // The parser's error message can quote the text, which may hold a password.
    let first = documents.next().transpose().map_err(|error| {
        let (line, column) =
            error.location().map_or((1, 1), |place| (place.line(), place.column()));
        Mistake::Syntax { line, column }
    })?;
    Ok((first, documents.next().is_some()))
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let content = Spanned::<Content>::deserialize(deserializer)?;
        Ok(Self { line: content.referenced.line(), content: content.value })
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyContent)
    }
}

struct AnyContent;

impl<'de> Visitor<'de> for AnyContent {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: Error>(self) -> Result<Content, E> {
        Ok(Content::Null)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Content, E> {
        Ok(Content::Text(text.to_owned()))
    }

    fn visit_bool<E: Error>(self, truth: bool) -> Result<Content, E> {
        self.visit_str(&truth.to_string())
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Content, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Content, E> {
        self.visit_str(&number.to_string())
    }

    #[expect(clippy::cast_possible_truncation, reason = "Go's YAML library rounds it so")]
    fn visit_f64<E: Error>(self, number: f64) -> Result<Content, E> {
        let (number, scientific) = (number as f32, format!("{:e}", number as f32));
        match scientific
            .split_once('e')
            .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
        {
            Some((digits, power)) if !(-4..6).contains(&power) => {
                self.visit_str(&format!("{digits}e{power:+03}"))
            }
            _ => self.visit_str(&number.to_string()),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Content, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Content::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Content, A::Error> {
        let mut entries = Vec::new();
        while let Some((Node { line, content: key }, content)) = map.next_entry()? {
            let Content::Text(key) = key else {
                return Err(A::Error::custom("a key is no string"));
            };
            entries.push((key, Node { line, content }));
        }
        Ok(Content::Map(entries))
    }
}
