//! Objects as they arrive, and the projections that a cache keeps of them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use mc_core::ObjectKey;
use serde::de::{DeserializeOwned, Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{CacheError, IndexKey};

/// The part of an object that a plan reads. Only a change to it enqueues a key.
pub trait Projection: Clone + PartialEq + Send + Sync + 'static {
    /// The fields to decode besides the metadata. All others are skipped.
    type Body: DeserializeOwned;

    /// What the cache is indexed by. Mostly that is an [`ObjectKey`].
    type Index: IndexKey;

    /// The object's index keys. Lookups use them, and subscribers get them when it changes. An
    /// object with no keys is neither decoded nor cached.
    ///
    /// It sees only metadata, so reads of the right keys fail if the object is undecodable.
    fn index(meta: &Meta) -> Vec<Self::Index> {
        Vec::from_iter(Self::Index::of_name(meta.key()))
    }

    /// Shrinks an object.
    ///
    /// # Errors
    ///
    /// If the object is invalid. Only the reads that include this object then fail.
    fn project(meta: Meta, body: Self::Body) -> anyhow::Result<Self>;

    /// Adds or removes index keys that depend on spec or status. An object left with no
    /// keys is not cached.
    fn index_by_body(&self, _index: &mut Vec<Self::Index>) {}

    /// About how many bytes it holds, for those who ask [`Cache::weight`](super::Cache::weight).
    fn weight(&self) -> usize {
        0
    }
}

/// The projection of an object of which only existence counts.
#[derive(Clone, PartialEq, Eq)]
pub struct Presence {
    /// Whether it has a deletion timestamp.
    pub is_terminating: bool,
}

impl Projection for Presence {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn project(meta: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        Ok(Self { is_terminating: meta.deletion_timestamp.is_some() })
    }
}

/// An object's metadata. It can be most of the object, so a projection keeps only parts of it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "these are the fields of Kubernetes' ObjectMeta")]
pub struct Meta {
    pub namespace: String,
    pub name: String,
    pub generate_name: Option<String>,
    pub uid: String,
    pub resource_version: String,
    pub generation: Option<i64>,
    pub creation_timestamp: Option<Time>,
    pub deletion_timestamp: Option<Time>,
    pub deletion_grace_period_seconds: Option<i64>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub finalizers: Vec<String>,
    pub owner_references: Vec<OwnerReference>,
    /// Decoded only on demand, as by [`Meta::foreign_keys`].
    pub managed_fields: Option<Box<RawValue>>,
}

impl Meta {
    /// The object's namespace and name.
    pub fn key(&self) -> ObjectKey {
        ObjectKey::new(&self.namespace, &self.name)
    }

    /// This version of the object, for a write.
    pub fn target(&self) -> ObjectVersion {
        ObjectVersion {
            key: self.key(),
            uid: self.uid.clone(),
            resource_version: self.resource_version.clone(),
        }
    }

    /// A ready-made index: the key of the object in the same namespace that `label` names.
    pub fn named_by(&self, label: &str) -> Vec<ObjectKey> {
        Vec::from_iter(self.labels.get(label).map(|name| ObjectKey::new(&self.namespace, name)))
    }

    /// The owner that controls the object.
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller == Some(true))
    }
}

/// One version of one object. A write uses it as its precondition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObjectVersion {
    /// The object's namespace and name.
    pub key: ObjectKey,
    /// Tells the object from earlier and later ones of its name.
    pub uid: String,
    /// The version that was read.
    pub resource_version: String,
}

/// A projection, with the object that it was made from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cached<P> {
    /// The identity and version of the object.
    pub target: ObjectVersion,
    /// The projection, also reached by dereferencing.
    pub value: P,
}

impl<P> Deref for Cached<P> {
    type Target = P;

    fn deref(&self) -> &P {
        &self.value
    }
}

/// An object with only its metadata decoded. Nothing in the rest can fail a list or a watch.
#[derive(Clone, Debug)]
pub(crate) struct RawObject {
    pub meta: Meta,
    /// A JSON object of all the other fields.
    body: String,
}

impl RawObject {
    /// The resource version, which orders the objects of one kind.
    pub(crate) fn version(&self) -> u64 {
        self.meta.resource_version.parse().unwrap_or(0)
    }

    /// [`RawObject::project`], with an error that names the object by `kind` and key.
    pub(super) fn decode<P: Projection>(self, kind: &str) -> Result<Cached<P>, CacheError> {
        let key = self.meta.key();
        self.project().map_err(|error| CacheError::undecodable(kind, &key, &format!("{error:#}")))
    }

    pub(crate) fn project<P: Projection>(self) -> anyhow::Result<Cached<P>> {
        let target = self.meta.target();
        let body = serde_json::from_str(&self.body)?;
        Ok(Cached { target, value: P::project(self.meta, body)? })
    }
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Splitter)
    }
}

/// Splits the metadata from the body in one pass, so that neither is scanned twice.
struct Splitter;

impl<'de> Visitor<'de> for Splitter {
    type Value = RawObject;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a Kubernetes object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<RawObject, A::Error> {
        let (mut meta, mut body) = (None::<Meta>, vec!["{"]);
        while let Some(name) = fields.next_key::<&RawValue>()? {
            if name.get() == r#""metadata""# {
                meta = Some(fields.next_value()?);
            } else {
                let comma = if body.len() > 1 { "," } else { "" };
                body.extend([comma, name.get(), ":", fields.next_value::<&RawValue>()?.get()]);
            }
        }
        body.push("}");
        let meta = meta.ok_or_else(|| A::Error::missing_field("metadata"))?;
        Ok(RawObject { meta, body: body.concat() })
    }
}
