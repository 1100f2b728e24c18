//! Reads the YAML as kubean-operator does, since in shared mode both must write the same.

use data_encoding::BASE64;
use serde_json::{Map, Value};

use super::Mirrors;
use super::yaml::{self, Content, Node};
use crate::api::LARGEST;

/// A mistake in the ConfigMap. Its message never quotes a value, which could be a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Mistake {
    #[error("there is no key localService")]
    NoKey,
    #[error("localService sets nothing; to clear the mirrors, write {{}}")]
    Blank,
    #[error(
        "line {line}, column {column}: this is not valid YAML; check the quotes, and indent with plain spaces"
    )]
    Syntax { line: u64, column: u64 },
    #[error("localService is larger than {} KiB", LARGEST >> 10)]
    TooLarge,
    #[error(transparent)]
    Excess(#[from] mc_runtime::yaml::Excess),
    #[error("line {line}: {field} must be {expected}")]
    Misshapen { line: u64, field: String, expected: &'static str },
    #[error("line {line}: {what} is unknown")]
    Unknown { line: u64, what: String },
    #[error(
        "all that follows a second --- or a ... is ignored, as by kubean-operator; remove that line"
    )]
    SecondDocument,
    #[error("imageRepoScheme is copied as it is, but must be just http or https")]
    Scheme,
    #[error("a passwordBase64 is copied as it is, but is not base64 of any text; encode it")]
    PlainPassword,
}

enum Form {
    Text,
    List(&'static Form),
    /// A map with arbitrary keys, whose letter case is kept.
    Map(&'static Form),
    /// A struct with these fields, whose names match in any letter case.
    Record(&'static [(&'static str, Form, IfEmpty)]),
}

/// What Go writes for a field without content.
enum IfEmpty {
    Omit,
    /// An empty string, even if the field is missing.
    Write,
    /// An empty string, if one was given.
    AsGiven,
}

const LOGIN: Form = Form::Record(&[
    ("imageRepoAddress", Form::Text, IfEmpty::Write),
    ("userName", Form::Text, IfEmpty::Write),
    ("passwordBase64", Form::Text, IfEmpty::Write),
]);

const HOST: Form =
    Form::Record(&[("domain", Form::Text, IfEmpty::Omit), ("address", Form::Text, IfEmpty::Omit)]);

const DOCUMENT: Form = Form::Record(&[
    ("registryRepo", Form::Text, IfEmpty::Omit),
    ("imageRepo", Form::Map(&Form::Text), IfEmpty::Omit),
    ("imageRepoAuth", Form::List(&LOGIN), IfEmpty::Omit),
    ("imageRepoScheme", Form::Text, IfEmpty::AsGiven),
    ("filesRepo", Form::Text, IfEmpty::Omit),
    ("yumRepo", Form::List(&Form::Text), IfEmpty::Omit),
    ("yumRepos", Form::Map(&Form::List(&Form::Text)), IfEmpty::Omit),
    ("hostsMap", Form::List(&HOST), IfEmpty::Omit),
]);

pub(super) fn mirrors(text: &str) -> Result<Mirrors, Mistake> {
    let (document, has_more) = yaml::first_document(text)?;
    let document = document.ok_or(Mistake::Blank)?;
    let mut remarks = Vec::from_iter(has_more.then_some(Mistake::SecondDocument));
    let Value::Object(fields) = read(&document, &DOCUMENT, super::KEY, &mut remarks)? else {
        return Err(Mistake::Blank);
    };
    // YAML aliases can make the result larger than its text.
    if serde_json::to_vec(&fields).is_ok_and(|json| json.len() > LARGEST) {
        return Err(Mistake::TooLarge);
    }
    // Only `{}` may clear the mirrors, and not a misspelling or a template left unfilled.
    let is_deliberate = matches!(&document.content, Content::Map(entries) if entries.is_empty());
    if !super::names_any(&fields.clone().into()) && !is_deliberate {
        return Err(remarks.into_iter().next().unwrap_or(Mistake::Blank));
    }
    remarks.extend(unusable_values(&fields));
    Ok(Mirrors { fields, remarks })
}

/// The values that have the right form, and would fail only once a cluster is installed.
fn unusable_values(fields: &Map<String, Value>) -> impl Iterator<Item = Mistake> {
    let scheme = fields.get("imageRepoScheme").and_then(Value::as_str);
    let logins = fields.get("imageRepoAuth").and_then(Value::as_array).into_iter().flatten();
    let is_plain = |password: &str| {
        let encoded = String::from_iter(password.split_ascii_whitespace());
        !BASE64.decode(encoded.as_bytes()).is_ok_and(|bytes| str::from_utf8(&bytes).is_ok())
    };
    let has_plain = logins.filter_map(|login| login["passwordBase64"].as_str()).any(is_plain);
    let is_odd = scheme.is_some_and(|scheme| !["", "http", "https"].contains(&scheme));
    is_odd.then_some(Mistake::Scheme).into_iter().chain(has_plain.then_some(Mistake::PlainPassword))
}

fn read(
    node: &Node,
    form: &Form,
    field: &str,
    remarks: &mut Vec<Mistake>,
) -> Result<Value, Mistake> {
    let misshapen =
        |expected| Err(Mistake::Misshapen { line: node.line, field: field.to_owned(), expected });
    match (form, &node.content) {
        (Form::Text, Content::Null) => Ok("".into()),
        (Form::Record(fields), Content::Null) => {
            Ok(Some(record(&[], fields, field, remarks)?).filter(|it| !is_empty(it)).into())
        }
        (_, Content::Null) => Ok(Value::Null),
        (Form::Text, Content::Text(text)) => Ok(text.as_str().into()),
        (Form::List(form), Content::List(items)) => {
            let items = items
                .iter()
                .map(|item| read(item, form, &format!("each item of {field}"), remarks));
            items.filter(|item| *item != Ok(Value::Null)).collect()
        }
        (Form::Map(form), Content::Map(entries)) => {
            let mut map = Map::new();
            for (key, node) in entries {
                map.insert(
                    key.clone(),
                    read(node, form, &format!("each value of {field}"), remarks)?,
                );
            }
            map.retain(|_, value| !value.is_null());
            Ok(map.into())
        }
        (Form::Record(fields), Content::Map(entries)) => record(entries, fields, field, remarks),
        (Form::Text, _) => misshapen("a string"),
        (Form::List(_), _) => misshapen("a list"),
        (Form::Map(_) | Form::Record(_), _) => misshapen("a map"),
    }
}

fn record(
    entries: &[(String, Node)],
    fields: &[(&str, Form, IfEmpty)],
    of: &str,
    remarks: &mut Vec<Mistake>,
) -> Result<Value, Mistake> {
    for (key, node) in entries
        .iter()
        .filter(|(key, _)| !fields.iter().any(|(name, ..)| name.eq_ignore_ascii_case(key)))
    {
        // A misplaced colon or space can make a password part of a key.
        let is_safe = !of.contains("Auth")
            && key.chars().all(|c| c.is_ascii_alphabetic() || "-_".contains(c));
        let what = if is_safe { format!("the key {key}") } else { "the key there".to_owned() };
        remarks.push(Mistake::Unknown { line: node.line, what });
    }
    let mut record = Map::new();
    for (name, form, if_empty) in fields {
        // Of several spellings of a field, Go takes the one that sorts last.
        let spellings = entries.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name));
        let given = spellings.max_by_key(|(key, _)| key);
        let given = given.filter(|(_, node)| !matches!(node.content, Content::Null));
        let value = given.map(|(_, node)| read(node, form, name, remarks)).transpose()?;
        let value = match if_empty {
            IfEmpty::Omit => value.filter(|value| !is_empty(value)),
            IfEmpty::Write => value.or(Some("".into())),
            IfEmpty::AsGiven => value,
        };
        record.extend(value.map(|value| ((*name).to_owned(), value)));
    }
    Ok(record.into())
}

/// Whether Go's `omitempty` omits `value`.
pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}
