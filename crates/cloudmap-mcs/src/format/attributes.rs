//! Reading typed values from an instance's attributes. Each error names the attribute.

use std::collections::HashMap;
use std::fmt::Display;
use std::str::FromStr;

use mc_core::model::InvalidValue;

pub(crate) type Attributes = HashMap<String, String>;

/// What can be registered. Attributes are bulky, so they are made only for the call.
pub(crate) trait ToAttributes: Sync {
    fn to_attributes(&self) -> Attributes;
}

impl ToAttributes for Attributes {
    fn to_attributes(&self) -> Attributes {
        self.clone()
    }
}

pub(super) fn from_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> Attributes {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

pub(super) fn text<'a>(attributes: &'a Attributes, key: &str) -> Result<&'a str, String> {
    attributes.get(key).map(String::as_str).ok_or_else(|| format!("{key} is missing"))
}

pub(super) fn parsed<T>(attributes: &Attributes, key: &str) -> Result<T, String>
where
    T: FromStr<Err = InvalidValue>,
{
    text(attributes, key)?.parse().map_err(blame(key))
}

pub(super) fn number<T: FromStr>(attributes: &Attributes, key: &str) -> Result<T, String> {
    let text = text(attributes, key)?;
    text.parse().map_err(|_| blame(key)(InvalidValue::new(text, "a number")))
}

pub(super) fn blame<E: Display>(key: &str) -> impl Fn(E) -> String {
    move |error| format!("{key}: {error}")
}
