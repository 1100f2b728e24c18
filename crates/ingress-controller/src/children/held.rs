//! Children as caches hold them: mostly as a digest, since a VirtualService is large and
//! is only compared.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use serde::Deserialize;
use serde_json::Value;

use super::digest;
use crate::api::{
    CERTIFICATE_LABEL, CLASS, CLASS_ANNOTATION, KNATIVE_GROUP, ORIGIN_NAME_LABEL,
    ORIGIN_NAMESPACE_LABEL, Strings,
};
use crate::referents::SecretBody;
use crate::translate::names;

/// The index key of the children of the `kind` named `owner`. No object has such a name.
pub(crate) fn owned_by(kind: &str, owner: &ObjectKey) -> ObjectKey {
    owner.sibling(format!("{kind}/{}", owner.name))
}

/// The reverse of [`owned_by`].
pub(crate) fn owner_in(index: &ObjectKey) -> Option<(&str, ObjectKey)> {
    index.name.split_once('/').map(|(kind, name)| (kind, index.sibling(name)))
}

fn knative_owner(meta: &Meta) -> Option<ObjectKey> {
    let owner = meta.controller().filter(|owner| owner.api_version.starts_with(KNATIVE_GROUP))?;
    let namespace = if owner.kind == "ClusterIngress" { "" } else { &meta.namespace };
    Some(owned_by(&owner.kind, &ObjectKey::new(namespace, &owner.name)))
}

pub(super) fn istio_digest(
    owner: Option<&OwnerReference>,
    tags: Option<[&Strings; 2]>,
    spec: &Value,
) -> u64 {
    digest((owner.map(|owner| &owner.uid), tags, spec))
}

#[derive(Deserialize)]
pub(crate) struct IstioBody {
    #[serde(default)]
    spec: Value,
}

/// A VirtualService or a DestinationRule. One of somebody else's is kept, under its own name,
/// only if it uses a wildcard Gateway.
#[derive(Clone, PartialEq)]
pub(crate) struct HeldRouting {
    pub digest: u64,
    /// Its `spec.gateways`, less the mesh.
    pub gateways: Vec<String>,
    is_ours: bool,
}

impl HeldRouting {
    /// It has its owner's annotations, which tell what the controller of another class made.
    fn owner(meta: &Meta) -> Option<ObjectKey> {
        let is_our_class =
            meta.annotations.get(CLASS_ANNOTATION).is_none_or(|class| class == CLASS);
        knative_owner(meta).filter(|_| is_our_class)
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

impl Projection for HeldRouting {
    type Body = IstioBody;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        vec![Self::owner(meta).unwrap_or_else(|| meta.key())]
    }

    fn project(meta: Meta, IstioBody { spec }: IstioBody) -> anyhow::Result<Self> {
        let mut gateways = Vec::<String>::deserialize(&spec["gateways"]).unwrap_or_default();
        gateways.retain(|gateway| gateway != "mesh");
        let digest =
            istio_digest(meta.controller(), Some([&meta.labels, &meta.annotations]), &spec);
        Ok(Self { digest, gateways, is_ours: Self::owner(&meta).is_some() })
    }

    fn refile(&self, index: &mut Vec<ObjectKey>) {
        index.retain(|_| self.is_ours || self.wildcard_gateways().next().is_some());
    }
}

/// Any Gateway, since any may be configured or use a copy. It is filed under its own name too.
#[derive(Clone, PartialEq)]
pub(crate) struct HeldGateway {
    pub digest: u64,
    pub is_wildcard: bool,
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

impl HeldGateway {
    pub(crate) fn selector_in(spec: &Value) -> Vec<(String, String)> {
        Strings::deserialize(&spec["selector"]).into_iter().flatten().collect()
    }
}

impl Projection for HeldGateway {
    type Body = IstioBody;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        [meta.key()].into_iter().chain(knative_owner(meta)).collect()
    }

    /// It never fails: a stranger's malformed Gateway must not hold up the sweep.
    fn project(meta: Meta, IstioBody { spec }: IstioBody) -> anyhow::Result<Self> {
        let servers = spec["servers"].as_array().into_iter().flatten();
        let of_a_secret = meta.controller().is_some_and(|owner| owner.kind == "Secret");
        Ok(Self {
            digest: istio_digest(meta.controller(), None, &spec),
            is_wildcard: of_a_secret && meta.name.starts_with(names::WILDCARD_GATEWAY_PREFIX),
            selector: Self::selector_in(&spec),
            servers: servers.filter_map(|server| Server::deserialize(server).ok()).collect(),
        })
    }
}

/// A Secret that is labelled and named as a copy.
#[derive(Clone, PartialEq)]
pub(crate) struct HeldCopy {
    pub digest: u64,
}

impl HeldCopy {
    pub(crate) fn of(labels: &Strings, data_digest: u64) -> Self {
        let ours = [ORIGIN_NAMESPACE_LABEL, ORIGIN_NAME_LABEL, CERTIFICATE_LABEL];
        Self { digest: digest((ours.map(|label| labels.get(label)), data_digest)) }
    }
}

impl Projection for HeldCopy {
    type Body = SecretBody;

    /// Labels alone prove little: people and tools duplicate Secrets with their labels on.
    fn index(meta: &Meta) -> Vec<ObjectKey> {
        let is_copy = names::is_copy_name(&meta.name) && meta.owner_references.is_empty();
        Vec::from_iter(is_copy.then(|| meta.key()))
    }

    fn project(meta: Meta, secret: SecretBody) -> anyhow::Result<Self> {
        Ok(Self::of(&meta.labels, secret.digest()))
    }
}
