//! Objects as the caches hold them: packed JSON, which is parsed when a run needs it. A parsed
//! pod takes ten times the memory of its text.

use std::collections::BTreeMap;
use std::ops::Deref;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, CacheError, Cached, ForeignKeys, Meta, Projection, Target};
use mc_runtime::queue::NotYet;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::conversion::{keys, names};
use crate::json::Json;
use crate::packed::Packed;

/// The fields of an object, each still unparsed.
pub(crate) type Fields = BTreeMap<String, Box<RawValue>>;

/// The fields of ConfigMaps and Secrets that are held only as a length and a hash, which is enough to compare.
pub(crate) const DATA: [&str; 2] = ["data", "binaryData"];

/// Our field manager, and those that upstream's syncer has had.
const MANAGERS: [&str; 3] = [env!("CARGO_PKG_NAME"), "syncer", "resource-syncer"];

#[derive(Clone, PartialEq)]
pub(crate) struct Held(Packed);

/// A projection that has JSON in it.
pub(crate) trait Holder: Projection {
    fn held(&self) -> &Held;
}

/// One version of an object, parsed.
#[derive(Clone)]
pub(crate) struct Object {
    pub target: Target,
    pub json: Value,
    /// The labels and annotations that others have put on a copy. For an object in a tenant, see
    /// [`Objects::foreign_keys`].
    pub foreign: ForeignKeys,
}

/// The metadata that is kept, besides the [`Target`].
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

/// An object of which only the metadata is decoded.
#[derive(Deserialize)]
struct Head {
    metadata: Meta,
}

impl Held {
    pub(crate) fn new(meta: &Meta, mut fields: Fields) -> anyhow::Result<Self> {
        let foreign = meta.annotations.contains_key(keys::CLUSTER).then(|| foreign_keys(meta));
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
        // A list leaves these two out and a watch does not, which is no change.
        fields.retain(|name, _| !["apiVersion", "kind"].contains(&name.as_str()));
        for (_, data) in fields.iter_mut().filter(|(name, _)| DATA.contains(&name.as_str())) {
            *data = to_raw_value(&format!("{} {}", data.get().len(), names::sha256(data.get())))?;
        }
        Packed::new(&serde_json::to_vec(&fields)?).map(Self)
    }
}

fn foreign_keys(meta: &Meta) -> ForeignKeys {
    let mut foreign = meta.foreign_keys(&MANAGERS);
    for map in [&mut foreign.labels, &mut foreign.annotations] {
        map.retain(|key, _| !keys::is_ours(key));
    }
    foreign
}

impl Projection for Held {
    type Body = Fields;

    /// The copy of a legacy token Secret is also found by the name of its original.
    fn index(meta: &Meta) -> Vec<ObjectKey> {
        let alias = meta.annotations.get(keys::SECRET_NAME).filter(|name| **name != meta.name);
        [meta.key()].into_iter().chain(alias.map(|name| meta.key().sibling(name))).collect()
    }

    fn project(meta: Meta, fields: Fields) -> anyhow::Result<Self> {
        Self::new(&meta, fields)
    }

    /// Unpacked, so that the limit also bounds what runs have to parse.
    fn weight(&self) -> usize {
        self.0.text_len()
    }
}

impl Holder for Held {
    fn held(&self) -> &Held {
        self
    }
}

impl Object {
    pub(crate) fn of<P: Holder>(cached: &Cached<P>) -> Self {
        let Target { key, uid, .. } = &cached.target;
        let mut json = cached.held().0.parse();
        json.set("metadata.name", &*key.name);
        json.set("metadata.namespace", Some(&*key.namespace).filter(|name| !name.is_empty()));
        json.set("metadata.uid", &**uid);
        let foreign = json.at_mut("metadata.foreign").map(Value::take);
        json.clear("metadata", &["foreign"]);
        let [labels, annotations] =
            foreign.and_then(|maps| serde_json::from_value(maps).ok()).unwrap_or_default();
        Self { target: cached.target.clone(), json, foreign: ForeignKeys { labels, annotations } }
    }

    /// A clone to edit, with a status of `Null`. That is most of a pod, and is seldom edited.
    pub(crate) fn draft(&self) -> Value {
        let unless_status =
            |name, value: &Value| if name == "status" { Value::Null } else { value.clone() };
        Value::from_iter(self.entries("").map(|(name, value)| (name, unless_status(name, value))))
    }

    /// Whether its data has been replaced by a hash.
    pub(crate) fn is_abridged(&self) -> bool {
        DATA.iter().any(|field| self.json[field].is_string())
    }

    /// How many bytes that data takes in an API server's answer.
    pub(crate) fn data_len(&self) -> usize {
        let len = |field: &&str| self.text(field).split_once(' ')?.0.parse::<usize>().ok();
        DATA.iter().filter_map(len).sum()
    }
}

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.json
    }
}

/// Reads [`Object`]s from a cache, or through it.
pub(crate) trait Objects {
    fn find(&self, key: &ObjectKey) -> Result<Option<Object>, CacheError>;

    /// All in one namespace.
    fn find_in(&self, namespace: &str) -> Result<Vec<Object>, CacheError>;

    /// From the API server.
    async fn find_live(&self, key: &ObjectKey) -> Result<Option<Object>, CacheError>;

    /// All of `object`, from the API server.
    async fn whole(&self, object: &Object) -> anyhow::Result<Object>;

    /// [`Object::foreign`] for an object in a tenant, from the API server. Most keys there are
    /// foreign and few are ever in question, so no cache holds them.
    async fn foreign_keys(&self, key: &ObjectKey) -> Result<ForeignKeys, CacheError>;
}

impl<P: Holder> Objects for Cache<P> {
    fn find(&self, key: &ObjectKey) -> Result<Option<Object>, CacheError> {
        Ok(self
            .list(key)?
            .iter()
            .find(|cached| cached.target.key == *key)
            .map(|cached| Object::of(cached)))
    }

    fn find_in(&self, namespace: &str) -> Result<Vec<Object>, CacheError> {
        self.keys_in(namespace).iter().filter_map(|key| self.find(key).transpose()).collect()
    }

    async fn find_live(&self, key: &ObjectKey) -> Result<Option<Object>, CacheError> {
        Ok(self.fetch(key).await?.as_ref().map(Object::of))
    }

    async fn whole(&self, object: &Object) -> anyhow::Result<Object> {
        let mut target = object.target.clone();
        let live =
            self.fetch_as::<Value>(&target.key).await?.filter(|live| live.uid() == target.uid);
        let mut json =
            live.ok_or_else(|| NotYet(format!("{} has just been deleted", target.key)))?;
        target.resource_version = json.text("metadata.resourceVersion").to_owned();
        let foreign = foreign_keys(&serde_json::from_str(&json["metadata"].to_string())?);
        json.clear("metadata", &["managedFields", "resourceVersion"]);
        json.clear("", &["apiVersion", "kind"]);
        Ok(Object { target, json, foreign })
    }

    async fn foreign_keys(&self, key: &ObjectKey) -> Result<ForeignKeys, CacheError> {
        let live = self.fetch_as::<Head>(key).await?;
        Ok(live.map(|live| foreign_keys(&live.metadata)).unwrap_or_default())
    }
}
