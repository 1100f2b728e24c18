//! The site's mirrors, from the ConfigMap's YAML to a manifest's `spec.localService`.

mod parse;
#[cfg(test)]
mod tests;
mod yaml;

use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use serde::Deserialize;
use serde_json::{Map, Value, json};

pub(crate) use self::parse::{Mistake, is_empty};
use crate::api::Data;
use crate::flags::Mode;

const KEY: &str = "localService";

/// The keys of `imageRepo` that Kubean knows.
const REGISTRIES: [&str; 5] =
    ["kubeImageRepo", "gcrImageRepo", "githubImageRepo", "dockerImageRepo", "quayImageRepo"];

/// The ConfigMap `kubean-localservice`.
#[derive(Clone, PartialEq)]
pub(crate) struct LocalService {
    pub mirrors: Result<Mirrors, Mistake>,
}

/// The fields of every release of Kubean, as its Go types would write them. They hold
/// passwords, so this has no `Debug`.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Mirrors {
    fields: Map<String, Value>,
    /// What parsing skipped, or found to be of no use.
    remarks: Vec<Mistake>,
}

/// The fields that the installed CRD has under `localService`, each with its default or null.
/// Six releases of Kubean differ in them, and an API server drops any other.
#[derive(Clone, PartialEq)]
pub(crate) struct Schema(pub Map<String, Value>);

/// [`Mirrors`] as one CRD stores them.
pub(crate) struct Fitted {
    pub value: Value,
    /// Messages about the parts of the ConfigMap that have no effect.
    pub remarks: Vec<String>,
}

impl Projection for LocalService {
    type Body = Data;
    type Index = ObjectKey;

    fn project(_: Meta, Data { data }: Data) -> anyhow::Result<Self> {
        let in_any_case =
            || data.iter().find(|(key, _)| key.eq_ignore_ascii_case(KEY)).map(|(_, text)| text);
        let text = data.get(KEY).or_else(in_any_case).ok_or(Mistake::NoKey);
        Ok(Self { mirrors: text.and_then(|text| parse::mirrors(text)) })
    }
}

#[derive(Deserialize)]
pub(crate) struct Crd {
    spec: Value,
}

impl Projection for Schema {
    type Body = Crd;
    type Index = ObjectKey;

    fn project(_: Meta, Crd { spec }: Crd) -> anyhow::Result<Self> {
        let version = spec["versions"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|version| version["name"] == "v1alpha1");
        let place = "/schema/openAPIV3Schema/properties/spec/properties/localService/properties";
        let fields =
            version.and_then(|version| version.pointer(place)?.as_object()).into_iter().flatten();
        Ok(Self(fields.map(|(name, field)| (name.clone(), field["default"].clone())).collect()))
    }
}

impl Schema {
    /// Whether the CRD stores `field`. A CRD that lists no fields stores any.
    fn has(&self, field: &str) -> bool {
        self.0.is_empty() || self.0.contains_key(field)
    }
}

impl Mirrors {
    /// The mirrors exactly as the API server would store them. Otherwise the desired and the
    /// current value would always differ.
    pub(crate) fn fit(&self, schema: &Schema, mode: Mode) -> Fitted {
        let mut fields = self.fields.clone();
        if mode == Mode::Exclusive {
            modernise(&mut fields, schema);
        }

        let mut remarks = Vec::from_iter(self.remarks.iter().map(Mistake::to_string));
        let registries =
            fields.get("imageRepo").and_then(Value::as_object).into_iter().flat_map(Map::keys);
        for (odd, known) in registries.filter_map(|key| Some((key, respelled(key)?))) {
            remarks.push(format!("imageRepo.{odd} is kept as it is; readers look for {known}"));
        }
        for name in fields.keys().filter(|name| !schema.has(name)) {
            remarks.push(match name.as_str() {
                "registryRepo" => {
                    "registryRepo is ignored: write imageRepo, or use exclusive mode".to_owned()
                }
                "yumRepo" => "yumRepo is ignored: write yumRepos, or use exclusive mode".to_owned(),
                _ => format!("{name} is ignored: the installed CRD is too old to have it"),
            });
        }

        fields.retain(|name, _| schema.has(name));
        for (name, default) in schema.0.iter().filter(|(_, default)| !default.is_null()) {
            fields.entry(name).or_insert_with(|| default.clone());
        }
        Fitted { value: fields.into(), remarks }
    }
}

/// Whether `mirrors` names any mirror. `imageRepoScheme` does not count: the API server
/// defaults it.
pub(crate) fn names_any(mirrors: &Value) -> bool {
    mirrors.as_object().is_some_and(|fields| fields.keys().any(|name| name != "imageRepoScheme"))
}

/// Moves fields that the CRD no longer has to their replacements, without overwriting a value.
fn modernise(fields: &mut Map<String, Value>, schema: &Schema) {
    if let Some(Value::Object(registries)) = fields.get_mut("imageRepo") {
        for (key, registry) in std::mem::take(registries) {
            registries.insert(respelled(&key).map_or(key, str::to_owned), registry);
        }
    }
    // The old `registryRepo` held the images of all five registries, under their own paths.
    for (old, new, keys) in
        [("registryRepo", "imageRepo", &REGISTRIES[..]), ("yumRepo", "yumRepos", &["external"])]
    {
        if !schema.has(old)
            && schema.has(new)
            && let Some(value) = fields.remove(old)
            && let Value::Object(map) = fields.entry(new).or_insert(json!({}))
        {
            for key in keys {
                map.entry(*key).or_insert_with(|| value.clone());
            }
        }
    }
}

/// The registry that `key` names in the wrong letter case.
fn respelled(key: &str) -> Option<&'static str> {
    REGISTRIES.into_iter().find(|known| *known != key && known.eq_ignore_ascii_case(key))
}
