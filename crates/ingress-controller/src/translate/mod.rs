//! Translates an Ingress into its children, without any I/O.
//!
//! Every name and byte matches net-istio's, except where net-istio has a bug. Any other difference
//! would rewrite routes at a takeover.

mod cors;
mod gateways;
pub(crate) mod hash;
mod hosts;
mod overlap;
mod routes;
#[cfg(test)]
mod tests;
mod wildcards;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use mc_core::ObjectKey;
use mc_core::derived::controller_reference;
use mc_runtime::cache::Cached;
use serde_json::Value;

pub(crate) use self::gateways::{LOCAL_HTTPS_PORT, has_wildcard, secret_of};
pub(crate) use self::hosts::{covers, expand, in_cluster};
use self::routes::Routes;
use crate::api::{Ingress, Invalid, KNATIVE_VERSION, Strings, Visibility};
use crate::children::{CachedGateway, Child};
use crate::config::{Config, Gateway};
use crate::names;
use crate::referents::{Service, TlsSecret};

/// What an Ingress becomes. Each list is to be written before the next.
#[derive(Debug, Default)]
pub(crate) struct Children {
    pub copies: Vec<Copy>,
    pub gateways: Vec<Child>,
    pub virtual_services: Vec<Child>,
    /// The Gateways that the routes use, configured or made.
    pub gateway_refs: Vec<GatewayRef>,
    /// More Gateways that the public routes use, since Istio may give them the requests.
    pub overlapping: BTreeSet<ObjectKey>,
    pub hash: String,
}

/// [`Children`] that are within the limits, before their routes are built.
pub(crate) struct Draft<'a> {
    children: Children,
    routes: Routes<'a>,
}

impl Draft<'_> {
    /// The size of the specs of the VirtualServices and Gateways, in bytes of JSON.
    pub(crate) fn size(&self) -> usize {
        self.routes.size
    }

    pub(crate) fn build(self) -> Children {
        Children { virtual_services: self.routes.build(), ..self.children }
    }
}

/// A copy of a Secret for the gateway pods, which read only their own namespace.
#[derive(Debug)]
pub(crate) struct Copy {
    /// Its body is empty. The original Secret's data is read only when the copy must be written.
    pub child: Child,
    pub origin: ObjectKey,
    /// The digest of the original Secret's data.
    pub digest: u64,
}

/// A Gateway, and the Service of its pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GatewayRef {
    pub side: Visibility,
    pub gateway: ObjectKey,
    pub service: ObjectKey,
}

/// The names of the [`References`] that a translation reads.
#[derive(Default)]
pub(crate) struct Needs {
    pub secrets: BTreeSet<ObjectKey>,
    pub services: BTreeSet<ObjectKey>,
    pub copies: BTreeSet<names::CopyKey>,
}

/// Those of the needed objects that exist.
#[derive(Default)]
pub(crate) struct References {
    pub secrets: BTreeMap<ObjectKey, TlsSecret>,
    pub services: BTreeMap<ObjectKey, Service>,
    /// The names of the copies under each [`names::copy_index`].
    pub copies: BTreeMap<names::CopyKey, BTreeSet<String>>,
    /// The wildcard Gateways that have one of the Ingress's TLS hosts, or a name of its
    /// certificates, or are its own.
    pub wildcard_gateways: BTreeMap<ObjectKey, Arc<Cached<CachedGateway>>>,
    /// Each of those Gateways' hosts for which some Ingress names a Secret that this one does.
    pub tls_hosts: BTreeSet<(ObjectKey, String)>,
}

/// One Ingress under one configuration.
pub(crate) struct Translation<'a> {
    pub ingress: &'a Ingress,
    pub config: &'a Config,
}

impl<'a> Translation<'a> {
    pub(crate) fn new(ingress: &'a Ingress, config: &'a Config) -> Self {
        Self { ingress, config }
    }

    pub(crate) fn needs(&self) -> Needs {
        let mut needs = self.gateway_needs();
        let by_name = self.ingress.spec.splits().filter(|(split, _)| split.port().is_err());
        needs.services.extend(by_name.map(|(split, _)| routes::backend(split)));
        needs
    }

    pub(crate) fn draft(&'a self, references: &'a References) -> Result<Draft<'a>, Invalid> {
        let Ingress { spec, key, .. } = self.ingress;
        let mut children = Children { hash: hash::of(spec, key), ..Children::default() };
        self.add_gateways(references, &mut children)?;
        Ok(Draft { routes: self.routes(references, &children)?, children })
    }

    /// The configured gateways that the Ingress gets on one side.
    pub(crate) fn selected(&self, side: Visibility) -> Vec<&'a Gateway> {
        self.config.istio.selected(side, &self.ingress.labels)
    }

    /// The namespace of the Ingress's own children.
    fn child_namespace(&self) -> &str {
        match &*self.ingress.key.namespace {
            "" => &self.config.settings.namespace,
            namespace => namespace,
        }
    }

    fn owner(&self) -> OwnerReference {
        let Ingress { key, uid, .. } = self.ingress;
        controller_reference(KNATIVE_VERSION, self.ingress.accessor().kind(), &key.name, uid)
    }

    fn own_labels(&self) -> Strings {
        [(self.ingress.accessor().label().to_owned(), names::label_value(&self.ingress.key.name))]
            .into()
    }
}

fn json_size(value: &Value) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}
