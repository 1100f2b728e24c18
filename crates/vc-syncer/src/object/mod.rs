//! Objects as the caches keep them: compressed JSON, which is parsed when a plan needs it. A parsed
//! pod takes ten times the memory of its text.

mod compressed;

use std::collections::BTreeMap;
use std::ops::Deref;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use mc_core::ObjectKey;
use mc_runtime::cache::{Cached, ForeignKeys, Meta, ObjectVersion, Projection};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use self::compressed::Compressed;
use crate::conversion::{keys, names};
use crate::json::Json;

/// The fields of an object, each still unparsed.
pub(crate) type Fields = BTreeMap<String, Box<RawValue>>;

/// The fields of ConfigMaps and Secrets that are kept only as a hash, which is enough to compare.
pub(crate) const DATA: [&str; 2] = ["data", "binaryData"];

/// Our field manager, and those that upstream's syncer has had.
const MANAGERS: [&str; 3] = [env!("CARGO_PKG_NAME"), "syncer", "resource-syncer"];

#[derive(Clone, PartialEq)]
pub(crate) struct CachedObject {
    json: Compressed,
    is_terminating: bool,
    /// How many bytes its [`DATA`] takes in an API server's answer.
    data_len: u32,
}

/// A projection that plans can read.
pub(crate) trait AsObject: Projection {
    /// The fields that it has kept, but for name, namespace and uid.
    fn to_json(&self) -> Value;

    /// `is_terminating` and `data_len` need no parsing. A projection overrides them where they
    /// matter.
    fn is_terminating(&self) -> bool {
        false
    }

    fn data_len(&self) -> usize {
        0
    }
}

/// One version of an object, parsed.
#[derive(Clone)]
pub(crate) struct Object {
    pub target: ObjectVersion,
    pub json: Value,
    /// The labels and annotations that others have put on a copy. An object in a tenant has them
    /// only if it was read in full.
    pub foreign: ForeignKeys,
    /// `Null` unless it was read in full.
    pub managed_fields: Value,
}

/// The metadata that is kept, besides the [`ObjectVersion`].
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Kept<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    generate_name: &'a Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    generation: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deletion_timestamp: &'a Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deletion_grace_period_seconds: Option<i64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    labels: &'a BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    annotations: &'a BTreeMap<String, String>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    finalizers: &'a [String],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    owner_references: &'a [OwnerReference],
    /// The labels and the annotations of [`Object::foreign`].
    #[serde(skip_serializing_if = "Option::is_none")]
    foreign: Option<[BTreeMap<String, String>; 2]>,
}

impl CachedObject {
    pub(crate) fn new(meta: &Meta, mut fields: Fields) -> anyhow::Result<Self> {
        let is_ours =
            [keys::CLUSTER, keys::MANIFEST].iter().any(|it| meta.annotations.contains_key(*it));
        let foreign = is_ours.then(|| foreign_keys(meta));
        let foreign = foreign.filter(|foreign| *foreign != ForeignKeys::default());
        let kept = Kept {
            foreign: foreign.map(|foreign| [foreign.labels, foreign.annotations]),
            generate_name: &meta.generate_name,
            generation: meta.generation,
            deletion_timestamp: &meta.deletion_timestamp,
            deletion_grace_period_seconds: meta.deletion_grace_period_seconds,
            labels: &meta.labels,
            annotations: &meta.annotations,
            finalizers: &meta.finalizers,
            owner_references: &meta.owner_references,
        };
        fields.insert("metadata".to_owned(), to_raw_value(&kept)?);
        // List items lack these two fields and watch events have them. That must not look like a
        // change.
        fields.retain(|name, _| !["apiVersion", "kind"].contains(&name.as_str()));
        let mut data_len = 0;
        for (_, data) in fields.iter_mut().filter(|(name, _)| DATA.contains(&name.as_str())) {
            data_len += data.get().len();
            *data = to_raw_value(&names::sha256(data.get()))?;
        }
        Ok(Self {
            json: Compressed::new(&serde_json::to_vec(&fields)?)?,
            is_terminating: meta.deletion_timestamp.is_some(),
            data_len: data_len.try_into().unwrap_or(u32::MAX),
        })
    }
}

fn foreign_keys(meta: &Meta) -> ForeignKeys {
    let mut foreign = meta.foreign_keys(&MANAGERS);
    for map in [&mut foreign.labels, &mut foreign.annotations] {
        map.retain(|key, _| !keys::is_ours(key));
    }
    foreign
}

impl Projection for CachedObject {
    type Body = Fields;
    type Index = ObjectKey;

    /// The copy of a legacy token Secret is also found by the name of its original.
    fn index(meta: &Meta) -> Vec<ObjectKey> {
        let alias = meta.annotations.get(keys::SECRET_NAME).filter(|name| **name != meta.name);
        [meta.key()].into_iter().chain(alias.map(|name| meta.key().sibling(name))).collect()
    }

    fn project(meta: Meta, fields: Fields) -> anyhow::Result<Self> {
        Self::new(&meta, fields)
    }

    /// The uncompressed size, so that the memory limit also bounds what plans have to parse.
    fn weight(&self) -> usize {
        self.json.text_len()
    }
}

impl AsObject for CachedObject {
    fn to_json(&self) -> Value {
        self.json.parse()
    }

    fn is_terminating(&self) -> bool {
        self.is_terminating
    }

    fn data_len(&self) -> usize {
        self.data_len as usize
    }
}

/// An object whose `data` is kept as it is.
#[derive(Clone, PartialEq)]
pub(crate) struct WithData {
    object: CachedObject,
    data: Option<String>,
}

impl Projection for WithData {
    type Body = Fields;
    type Index = ObjectKey;

    fn project(meta: Meta, mut fields: Fields) -> anyhow::Result<Self> {
        let data = fields.remove("data").map(|data| data.get().to_owned());
        Ok(Self { object: CachedObject::new(&meta, fields)?, data })
    }
}

impl AsObject for WithData {
    fn to_json(&self) -> Value {
        let mut json = self.object.to_json();
        json.set("data", self.data.as_ref().and_then(|it| serde_json::from_str::<Value>(it).ok()));
        json
    }
}

impl Object {
    pub(crate) fn of<P: AsObject>(cached: &Cached<P>) -> Self {
        let ObjectVersion { key, uid, .. } = &cached.target;
        let mut json = cached.to_json();
        json.set("metadata.name", &*key.name);
        json.set("metadata.namespace", Some(&*key.namespace).filter(|name| !name.is_empty()));
        json.set("metadata.uid", &**uid);
        let foreign = json.at_mut("metadata.foreign").map(Value::take);
        json.clear("metadata", &["foreign"]);
        let [labels, annotations] =
            foreign.and_then(|maps| serde_json::from_value(maps).ok()).unwrap_or_default();
        let foreign = ForeignKeys { labels, annotations };
        Self { target: cached.target.clone(), json, foreign, managed_fields: Value::Null }
    }

    /// An API server's answer, with all of its fields.
    pub(crate) fn of_full(mut json: Value) -> Self {
        let target = ObjectVersion {
            key: ObjectKey::new(json.namespace(), json.name()),
            uid: json.uid().to_owned(),
            resource_version: json.text("metadata.resourceVersion").to_owned(),
        };
        let meta: Meta = serde_json::from_str(&json["metadata"].to_string()).unwrap_or_default();
        let managed_fields =
            json.at_mut("metadata.managedFields").map(Value::take).unwrap_or_default();
        json.clear("metadata", &["managedFields", "resourceVersion"]);
        json.clear("", &["apiVersion", "kind"]);
        Self { target, json, foreign: foreign_keys(&meta), managed_fields }
    }

    /// An object that an earlier step of the plan creates, so it has no uid yet.
    pub(crate) fn planned(json: Value) -> Self {
        Self::of_full(json)
    }

    /// A clone to edit, with a `Null` status. The status is most of a pod, and is seldom edited.
    pub(crate) fn draft(&self) -> Value {
        let unless_status =
            |name, value: &Value| if name == "status" { Value::Null } else { value.clone() };
        Value::from_iter(self.entries("").map(|(name, value)| (name, unless_status(name, value))))
    }

    /// Whether its data has been replaced by a hash.
    pub(crate) fn has_hashed_data(&self) -> bool {
        DATA.iter().any(|field| self.json[field].is_string())
    }
}

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.json
    }
}
