//! The cached form of children. It is mostly a digest, since a VirtualService is large and is only
//! compared.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, NameOr, Projection};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::content::Content;
use super::digests::{Digests, spec_digest};
use crate::api::{
    CERTIFICATE_LABEL, CLASS_ANNOTATION, Class, KNATIVE_GROUP, MANAGERS, ORIGIN_NAME_LABEL,
    ORIGIN_NAMESPACE_LABEL, Strings, accessor_of,
};
use crate::digest::digest;
use crate::names::{self, CopyKey};
use crate::referents::SecretBody;

/// The object that controls a child.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Owner {
    kind: String,
    key: ObjectKey,
}

/// What the caches of children are indexed by, besides names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum ChildKey {
    Owner(Owner),
    /// A host of a wildcard Gateway.
    Host(String),
}

pub(crate) type ChildIndex = NameOr<ChildKey>;

/// The `kind` of owner that `index` names, if it names one.
pub(crate) fn owner_in<'a>(index: &'a ChildIndex, kind: &str) -> Option<&'a ObjectKey> {
    match index.as_key()? {
        ChildKey::Owner(owner) if owner.kind == kind => Some(&owner.key),
        _ => None,
    }
}

/// The Ingress or ClusterIngress that `index` names, if it names one.
pub(crate) fn ingress_in(index: &ChildIndex) -> Option<&ObjectKey> {
    owner_in(index, "Ingress").or_else(|| owner_in(index, "ClusterIngress"))
}

/// The index key of the children of the `kind` named `owner`.
pub(crate) fn owned_by(kind: &str, owner: &ObjectKey) -> ChildIndex {
    NameOr::Key(ChildKey::Owner(Owner { kind: kind.to_owned(), key: owner.clone() }))
}

/// The index key of an object's Knative owner. A restored child has lost its owner reference, so
/// its label is used, but only if `has_name` confirms its name: people copy objects with their
/// labels.
pub(crate) fn knative_owner(
    meta: &Meta,
    has_name: impl Fn(&ObjectKey) -> bool,
) -> Option<ChildIndex> {
    let Some(owner) = meta.controller() else {
        return [&*meta.namespace, ""].into_iter().find_map(|namespace| {
            let accessor = accessor_of(&ObjectKey::new(namespace, ""));
            let ingress = ObjectKey::new(namespace, meta.labels.get(accessor.label())?);
            has_name(&ingress).then(|| owned_by(accessor.kind(), &ingress))
        });
    };
    let namespace = if owner.kind == "ClusterIngress" { "" } else { &meta.namespace };
    let is_knatives = owner.api_version.starts_with(KNATIVE_GROUP);
    is_knatives.then(|| owned_by(&owner.kind, &ObjectKey::new(namespace, &owner.name)))
}

/// The creation time of an object that was restored, and not made by this operator or net-istio.
fn restored_at(meta: &Meta) -> Option<Timestamp> {
    meta.creation_timestamp.as_ref().filter(|_| meta.is_restored(&MANAGERS)).map(|time| time.0)
}

/// Decodes any Istio object, so that somebody else's malformed one cannot block the sweep.
#[derive(Deserialize)]
pub(crate) struct IstioBody {
    spec: Option<Box<RawValue>>,
}

/// The fields of a spec that are read, and not only compared.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields<'a> {
    #[serde(borrow)]
    gateways: Option<&'a RawValue>,
    export_to: Option<IgnoredAny>,
    #[serde(borrow)]
    hosts: Option<&'a RawValue>,
    #[serde(borrow)]
    selector: Option<&'a RawValue>,
    #[serde(borrow)]
    servers: Option<&'a RawValue>,
}

impl IstioBody {
    fn fields(&self) -> Fields<'_> {
        leniently(self.spec.as_deref())
    }
}

pub(crate) fn leniently<'a, T: Deserialize<'a> + Default>(json: Option<&'a RawValue>) -> T {
    json.and_then(|json| T::deserialize(json).ok()).unwrap_or_default()
}

/// A VirtualService or a DestinationRule. Somebody else's is cached only if it uses a wildcard
/// Gateway, and is then indexed by its own name.
#[derive(Clone, PartialEq)]
pub(crate) struct CachedRoute {
    digests: Digests,
    /// Its `spec.gateways`, less the mesh.
    pub gateways: Vec<String>,
    pub has_export_to: bool,
    is_ours: bool,
}

impl CachedRoute {
    /// The index key of the owner, unless that is of another ingress class. A child carries its
    /// owner's annotations, and so its class.
    fn owner(meta: &Meta) -> Option<ChildIndex> {
        let is_our_class = meta
            .annotations
            .get(CLASS_ANNOTATION)
            .is_none_or(|class| class == Class::Istio.annotation());
        let has_name = |ingress: &ObjectKey| {
            accessor_of(ingress).virtual_service_names(&ingress.name).contains(&meta.name)
        };
        knative_owner(meta, has_name).filter(|_| is_our_class)
    }

    /// The bare names of its wildcard Gateways. Istio takes `namespace/name`, `name` and a host.
    pub(crate) fn wildcard_gateways(&self) -> impl Iterator<Item = &str> {
        let names = self
            .gateways
            .iter()
            .filter_map(|gateway| gateway.rsplit('/').next()?.split('.').next());
        names.filter(|name| name.starts_with(names::WILDCARD_GATEWAY_PREFIX))
    }
}

impl AsRef<Digests> for CachedRoute {
    fn as_ref(&self) -> &Digests {
        &self.digests
    }
}

impl Projection for CachedRoute {
    type Body = IstioBody;
    type Index = ChildIndex;

    fn index(meta: &Meta) -> Vec<Self::Index> {
        vec![Self::owner(meta).unwrap_or_else(|| NameOr::Name(meta.key()))]
    }

    fn project(meta: Meta, body: IstioBody) -> anyhow::Result<Self> {
        let fields = body.fields();
        let mut gateways: Vec<String> = leniently(fields.gateways);
        gateways.retain(|gateway| gateway != "mesh");
        Ok(Self {
            digests: Digests::of(&meta, body.spec.as_deref(), leniently(fields.hosts)),
            gateways,
            has_export_to: fields.export_to.is_some(),
            is_ours: Self::owner(&meta).is_some(),
        })
    }

    fn index_by_body(&self, index: &mut Vec<Self::Index>) {
        index.retain(|_| self.is_ours || self.wildcard_gateways().next().is_some());
    }
}

/// A Gateway. All are cached, since any may be named in `config-istio` or use a Secret copy. It is
/// indexed by its own name and by its owner, and a wildcard Gateway by its hosts.
#[derive(Clone, PartialEq)]
pub(crate) struct CachedGateway {
    pub digest: u64,
    pub created: Option<Timestamp>,
    pub is_wildcard: bool,
    pub restored_at: Option<Timestamp>,
    pub selector: Vec<(String, String)>,
    pub servers: Vec<Server>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Server {
    pub hosts: Vec<String>,
    pub port: Port,
    pub tls: ServerTls,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Port {
    pub name: String,
    pub number: i32,
    pub protocol: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ServerTls {
    pub mode: String,
    pub https_redirect: bool,
    pub credential_name: String,
    pub credential_names: Vec<String>,
}

impl CachedGateway {
    pub(crate) fn hosts(&self) -> impl Iterator<Item = &String> {
        self.servers.iter().flat_map(|server| &server.hosts)
    }

    pub(crate) fn selector_in(spec: &Value) -> Vec<(String, String)> {
        Strings::deserialize(&spec["selector"]).into_iter().flatten().collect()
    }
}

impl Projection for CachedGateway {
    type Body = IstioBody;
    type Index = ChildIndex;

    fn index(meta: &Meta) -> Vec<Self::Index> {
        let has_name = |ingress: &ObjectKey| names::is_own_gateway(&meta.name, &ingress.name);
        [NameOr::Name(meta.key())].into_iter().chain(knative_owner(meta, has_name)).collect()
    }

    fn project(meta: Meta, body: IstioBody) -> anyhow::Result<Self> {
        let fields = body.fields();
        let servers = leniently::<Vec<&RawValue>>(fields.servers).into_iter();
        let servers = servers.filter_map(|server| Server::deserialize(server).ok());
        let servers = Vec::from_iter(servers.filter(|server| *server != Server::default()));
        let serves_a_copy = matches!(&servers[..], [server] if names::is_wildcard_copy(&server.tls.credential_name));
        let is_marked = serves_a_copy || meta.labels.contains_key(ORIGIN_NAME_LABEL);
        let is_of_a_secret = meta.controller().map_or(is_marked, |owner| owner.kind == "Secret");
        Ok(Self {
            digest: spec_digest(meta.controller(), body.spec.as_deref().and_then(Content::of)),
            created: meta.creation_timestamp.as_ref().map(|time| time.0),
            is_wildcard: is_of_a_secret && names::is_wildcard_gateway(&meta.name),
            restored_at: meta.controller().is_none().then(|| restored_at(&meta)).flatten(),
            selector: leniently::<Strings>(fields.selector).into_iter().collect(),
            servers,
        })
    }

    fn index_by_body(&self, index: &mut Vec<Self::Index>) {
        let hosts = BTreeSet::from_iter(self.hosts().filter(|_| self.is_wildcard));
        index.extend(hosts.into_iter().map(|host| NameOr::Key(ChildKey::Host(host.clone()))));
    }
}

/// A Secret that is labelled and named as a copy. It is indexed by its own name, and
/// [by its origin](CachedSecretCopy::index_by_origin).
#[derive(Clone, PartialEq)]
pub(crate) struct CachedSecretCopy {
    pub digest: u64,
    pub restored_at: Option<Timestamp>,
}

impl CachedSecretCopy {
    pub(crate) fn digest_of(labels: &Strings, data_digest: u64) -> u64 {
        let ours = [ORIGIN_NAMESPACE_LABEL, ORIGIN_NAME_LABEL, CERTIFICATE_LABEL];
        digest((ours.map(|label| labels.get(label)), data_digest))
    }

    /// The [`names::copy_index`] of a copy that has its origin's uid in its name.
    pub(crate) fn index_by_origin(meta: &Meta) -> Option<CopyKey> {
        let user = ObjectKey::new(&meta.namespace, names::ingress_of_copy(&meta.name)?);
        let [namespace, name] =
            [ORIGIN_NAMESPACE_LABEL, ORIGIN_NAME_LABEL].map(|label| meta.labels.get(label));
        Some(names::copy_index(&user, namespace?, name?))
    }
}

impl Projection for CachedSecretCopy {
    type Body = SecretBody;
    type Index = NameOr<CopyKey>;

    /// Labels alone prove little: people and tools duplicate Secrets with their labels on.
    fn index(meta: &Meta) -> Vec<Self::Index> {
        if !names::is_copy_name(&meta.name) || !meta.owner_references.is_empty() {
            return Vec::new();
        }
        [NameOr::Name(meta.key())]
            .into_iter()
            .chain(Self::index_by_origin(meta).map(NameOr::Key))
            .collect()
    }

    fn project(meta: Meta, secret: SecretBody) -> anyhow::Result<Self> {
        let digest = Self::digest_of(&meta.labels, secret.digest());
        Ok(Self { digest, restored_at: restored_at(&meta) })
    }
}
