//! Reads the objects in a file, and remembers where each one is for error messages.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, anyhow, bail, ensure};
use encoding_rs::UTF_8;
use mc_core::names::is_dns_subdomain;
use mc_runtime::cache::Meta;
use mc_runtime::yaml;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::Options;

use super::outline::Outline;
use crate::api::Invalid;

/// The largest input file, in bytes: some 30,000 Ingresses as kubectl prints them.
const LONGEST: u64 = 128 << 20;

pub(super) struct Object {
    value: Value,
    document: Rc<Document>,
    /// Where it is in a list, such as `items[2]`. Empty for a whole document.
    field: String,
}

struct Document {
    file: String,
    /// How many lines of the file come before the text that `outline` was made of.
    offset: usize,
    outline: Outline,
}

pub(super) fn read(path: &Path) -> anyhow::Result<Vec<Object>> {
    let (file, mut bytes) = (path.display().to_string(), Vec::new());
    let (file, read) = match &*file {
        "-" => ("<stdin>".to_owned(), std::io::stdin().take(LONGEST + 1).read_to_end(&mut bytes)),
        _ => {
            (file, File::open(path).and_then(|open| open.take(LONGEST + 1).read_to_end(&mut bytes)))
        }
    };
    let length = read.with_context(|| format!("cannot read {file}"))?;
    ensure!(length as u64 <= LONGEST, "{file} is larger than 128 MiB; render it in parts");
    objects_in(&file, &bytes)
}

pub(super) fn objects_in(file: &str, bytes: &[u8]) -> anyhow::Result<Vec<Object>> {
    // A byte order mark overrides UTF-8: PowerShell redirects in UTF-16.
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    if is_malformed {
        let line = text
            .split(char::REPLACEMENT_CHARACTER)
            .next()
            .unwrap_or_default()
            .matches('\n')
            .count()
            + 1;
        bail!("{file}:{line}: this is neither UTF-8 nor UTF-16 with a byte order mark");
    }
    // Concatenated files have byte order marks in the middle.
    let text = text.replace("\n\u{feff}", "\n");

    let mut objects = Vec::new();
    for (value, document) in json(file, &text).map_or_else(|| documents(file, &text), Ok)? {
        Object { value: without_nulls(value), document: Rc::new(document), field: String::new() }
            .unpack(&mut objects);
    }
    Ok(objects)
}

/// Parses a stream of JSON values, as jq prints them. Such a stream is not valid YAML.
fn json(file: &str, text: &str) -> Option<Vec<(Value, Document)>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut documents, mut start, mut offset) = (Vec::new(), 0, 0);
    while let Some(value) = values.next() {
        let (value, own) = (value.ok()?, &text[start..values.byte_offset()]);
        let outline = options(own).ok().and_then(|options| outlines(own, options).pop());
        let outline = outline.unwrap_or_default();
        documents.push((value, Document { file: file.to_owned(), offset, outline }));
        (start, offset) = (values.byte_offset(), offset + own.matches('\n').count());
    }
    Some(documents)
}

fn documents(file: &str, text: &str) -> anyhow::Result<Vec<(Value, Document)>> {
    let options = options(text).with_context(|| file.to_owned())?;
    let values = serde_saphyr::from_multiple_with_options::<Value>(text, options.clone());
    let values = values.map_err(|error| {
        let line = error.location().map_or(String::new(), |place| format!(":{}", place.line()));
        anyhow!(
            "{file}{line}: this is neither YAML nor JSON: {}",
            error.render_with_formatter(&serde_saphyr::UserMessageFormatter)
        )
    })?;
    let mut outlines = outlines(text, options).into_iter();
    let mut document = || Document {
        file: file.to_owned(),
        offset: 0,
        outline: outlines.next().unwrap_or_default(),
    };
    Ok(values.into_iter().map(|value| (value, document())).collect())
}

fn options(text: &str) -> Result<Options, yaml::Excess> {
    let mut options = yaml::options(text)?;
    options.strict_booleans = true;
    Ok(options)
}

fn outlines(text: &str, options: Options) -> Vec<Outline> {
    serde_saphyr::from_multiple_with_options(text, options).unwrap_or_default()
}

/// Drops null fields, as an API server does.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name, without_nulls(value)))
            .collect(),
        scalar => scalar,
    }
}

impl Object {
    fn unpack(mut self, objects: &mut Vec<Self>) {
        let (list, field) = match &self.value {
            Value::Null => return,
            Value::Array(_) => (self.value.take(), self.field.clone()),
            _ if self.kind().ends_with("List") => {
                (self.value["items"].take(), format!("{}.items", self.field))
            }
            _ => return objects.push(self),
        };
        let items = if let Value::Array(items) = list { items } else { Vec::new() };
        for (at, value) in items.into_iter().enumerate() {
            Self { value, document: Rc::clone(&self.document), field: format!("{field}[{at}]") }
                .unpack(objects);
        }
    }

    pub(super) fn kind(&self) -> &str {
        self.value["kind"].as_str().unwrap_or_default()
    }

    pub(super) fn group(&self) -> &str {
        self.value["apiVersion"]
            .as_str()
            .and_then(|both| both.split_once('/'))
            .unwrap_or_default()
            .0
    }

    pub(super) fn name(&self) -> &str {
        self.value["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub(super) fn namespace(&self) -> &str {
        self.value["metadata"]["namespace"].as_str().unwrap_or_default()
    }

    /// Its metadata, with the namespace that kubectl would give it.
    pub(super) fn meta(&self) -> Result<Meta, Invalid> {
        let mut meta = self.field::<Option<Meta>>("metadata")?.unwrap_or_default();
        if meta.name.is_empty()
            || (self.kind().ends_with("Ingress") && !is_dns_subdomain(&meta.name))
        {
            return Err(Invalid::new("metadata.name", "must be a DNS name in lower case"));
        }
        if self.kind() == "ClusterIngress" {
            meta.namespace.clear();
        } else if meta.namespace.is_empty() {
            meta.namespace = "default".to_owned();
        }
        Ok(meta)
    }

    /// The size of one of its top fields, in bytes of JSON.
    pub(super) fn size_of(&self, name: &str) -> usize {
        self.value[name].to_string().len()
    }

    /// One of its top fields, or with an empty `name`, all of it.
    pub(super) fn field<T: DeserializeOwned>(&self, name: &str) -> Result<T, Invalid> {
        let value = if name.is_empty() { &self.value } else { &self.value[name] };
        serde_path_to_error::deserialize(value).map_err(|error| Invalid::undecodable(name, error))
    }

    /// Like `field`, but a field that `T` lacks is an error, since it is most likely a misspelling.
    pub(super) fn strictly<T: DeserializeOwned>(&self, name: &str) -> Result<T, Invalid> {
        let value = self.value.get(name).ok_or(Invalid::new(name, "is missing"))?;
        let mut unknown = None;
        let _: Result<T, _> = serde_ignored::deserialize(value, |path| {
            unknown.get_or_insert(spelled(name, &path));
        });
        unknown.map_or_else(
            || self.field(name),
            |field| Err(Invalid::new(field, "there is no such field")),
        )
    }

    /// A line with the file, the line there, the object and the field.
    pub(super) fn explain(&self, mistake: &Invalid) -> String {
        format!("{}: {} {}: {mistake}", self.place(&mistake.field), self.kind(), self.name())
    }

    pub(super) fn place(&self, field: &str) -> String {
        let Document { file, offset, outline } = &*self.document;
        format!("{file}:{}", offset + outline.line_of(&format!("{}.{field}", self.field)))
    }
}

fn spelled(root: &str, path: &serde_ignored::Path) -> String {
    use serde_ignored::Path;
    match path {
        Path::Root => root.to_owned(),
        Path::Seq { parent, index } => format!("{}[{index}]", spelled(root, parent)),
        Path::Map { parent, key } => format!("{}.{key}", spelled(root, parent)),
        Path::Some { parent }
        | Path::NewtypeStruct { parent }
        | Path::NewtypeVariant { parent } => spelled(root, parent),
    }
}
