//! The Ingresses of our classes, as the caches hold them.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, CacheError, Cached, IndexKey, Meta, NameOr, Projection};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::api::{self, Class, Classes, Ingress, Invalid, Status, Tls, accessor_of, limits};
use crate::digest::digest;
use crate::translate::secret_of;

/// In bytes. We never write a longer status, so a longer one counts as missing.
const LONGEST_STATUS: usize = 32 << 10;

/// The caches of the two kinds.
pub(crate) struct Ingresses {
    pub(super) namespaced: Cache<Stored>,
    cluster_scoped: Cache<Stored>,
}

/// An Ingress, mostly as JSON. That takes less room than a decoded one, and a spec that makes no
/// sense can still be given a status and be finalized.
#[derive(Clone, PartialEq)]
pub(crate) struct Stored {
    pub class: Class,
    pub created: Option<Timestamp>,
    pub generation: Option<i64>,
    pub is_deleting: bool,
    pub finalizers: Vec<String>,
    pub status: Status,
    /// An error, in place of the JSON, if the Ingress exceeds the size limits.
    json: Result<Json, Box<Invalid>>,
}

#[derive(Clone, PartialEq)]
struct Json {
    labels_and_annotations: Box<str>,
    spec: Box<str>,
}

/// What Ingresses are indexed by, besides their names.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Use {
    /// The digest of a rule's host.
    Host(u64),
    /// A TLS host, and its Secret.
    Certificate(Box<(String, ObjectKey)>),
}

/// The part of a spec that is indexed.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Indexed {
    rules: Vec<Hosts>,
    tls: Vec<Tls>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Hosts {
    hosts: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct Body {
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

impl Ingresses {
    pub(crate) fn watch(runtime: &mut Runtime, classes: &Classes) -> Self {
        let (has_istio, classes) = (classes.has(Class::Istio), classes.clone());
        let is_allowed = move |meta: &Meta| class_of(meta).is_some_and(|class| classes.has(class));
        Self {
            namespaced: runtime.cache(api::knative("ingresses", "Ingress").filter(is_allowed)),
            cluster_scoped: runtime
                .cache(api::knative("clusteringresses", "ClusterIngress").only_if(has_istio)),
        }
    }

    /// The cache that would hold `key`.
    pub(crate) fn of(&self, key: &ObjectKey) -> &Cache<Stored> {
        if key.namespace.is_empty() { &self.cluster_scoped } else { &self.namespaced }
    }

    pub(crate) fn keys(&self) -> Vec<ObjectKey> {
        let names = |cache: &Cache<Stored>| {
            cache.keys_from(&NameOr::Name(ObjectKey::cluster_scoped("")), |key| {
                key.as_name().cloned()
            })
        };
        [names(&self.cluster_scoped), names(&self.namespaced)].concat()
    }

    /// The Ingresses, not ClusterIngresses, with a rule for `host`.
    pub(super) fn with_host(&self, host: &str) -> Result<Vec<Arc<Cached<Stored>>>, CacheError> {
        self.namespaced.list(&NameOr::Key(Use::host(host)))
    }

    /// Whether any names `secret` for `host`.
    pub(super) fn have_certificate(&self, host: &str, secret: &ObjectKey) -> bool {
        let key = NameOr::Key(Use::Certificate((host.to_owned(), secret.clone()).into()));
        self.namespaced.has(&key) || self.cluster_scoped.has(&key)
    }

    pub(super) fn on_change(&self, enqueue: impl Fn(&NameOr<Use>) + Clone + Send + Sync + 'static) {
        self.namespaced.on_change(enqueue.clone());
        self.cluster_scoped.on_change(enqueue);
    }
}

impl Projection for Stored {
    type Body = Body;
    type Index = NameOr<Use>;

    fn index(meta: &Meta) -> Vec<Self::Index> {
        Vec::from_iter(class_of(meta).map(|_| NameOr::Name(meta.key())))
    }

    fn index_by_body(&self, index: &mut Vec<Self::Index>) {
        let spec = self.json.as_ref().ok().and_then(|json| serde_json::from_str(&json.spec).ok());
        let Indexed { rules, tls } = spec.unwrap_or_default();
        let hosts = rules.iter().flat_map(|rule| &rule.hosts).map(|host| Use::host(host));
        let certificates = tls.iter().flat_map(|tls| {
            tls.hosts.iter().map(|host| Use::Certificate((host.clone(), secret_of(tls)).into()))
        });
        let uses = hosts.take(limits::HOSTS).chain(certificates.take(limits::HOSTS));
        index.extend(BTreeSet::from_iter(uses).into_iter().map(NameOr::Key));
    }

    fn project(meta: Meta, Body { spec, status }: Body) -> anyhow::Result<Self> {
        let spec: Box<str> = spec.map_or("{}".into(), Into::into);
        let metadata = [&meta.labels, &meta.annotations];
        let json = limits::check_object(spec.len(), metadata)
            .map(|()| Json { labels_and_annotations: json!(metadata).to_string().into(), spec });
        Ok(Self {
            class: class_of(&meta).unwrap_or(Class::Istio),
            created: meta.creation_timestamp.map(|time| time.0),
            generation: meta.generation,
            is_deleting: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers,
            status: status
                .filter(|json| json.get().len() <= LONGEST_STATUS)
                .and_then(|json| serde_json::from_str(json.get()).ok())
                .unwrap_or_default(),
            json: json.map_err(Box::new),
        })
    }
}

pub(super) fn class_of(meta: &Meta) -> Option<Class> {
    accessor_of(&meta.key()).class(&meta.annotations)
}

impl Use {
    fn host(host: &str) -> Self {
        Self::Host(digest(host.to_ascii_lowercase()))
    }
}

impl Stored {
    /// How many bytes [`Stored::decode`] would read.
    pub(super) fn size(&self) -> usize {
        self.json.as_ref().map_or(0, |json| json.labels_and_annotations.len() + json.spec.len())
    }

    /// The spec as JSON, unless it is too large to be cached.
    pub(super) fn spec(&self) -> Option<&str> {
        self.json.as_ref().ok().map(|json| &*json.spec)
    }

    pub(crate) fn decode(this: &Cached<Self>) -> Result<Ingress, Invalid> {
        let json = this.json.as_ref().map_err(|refusal| Invalid::clone(refusal))?;
        let (labels, annotations) =
            serde_json::from_str(&json.labels_and_annotations).unwrap_or_default();
        let spec =
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&json.spec));
        let spec = spec.map_err(|error| Invalid::undecodable("spec", error))?;
        let (key, uid) = (this.target.key.clone(), this.target.uid.clone());
        Ingress { key, uid, labels, annotations, spec }.completed()
    }
}
