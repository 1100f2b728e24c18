//! Translates an Ingress into its children, without any I/O.
//!
//! Every name and byte matches net-istio's, except where net-istio has a bug. Any other difference
//! would rewrite routes at a takeover.

pub(crate) mod cors;
mod gateways;
pub(crate) mod hash;
mod hosts;
mod live;
mod overlap;
mod routes;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mc_core::ObjectKey;
use mc_runtime::cache::Cached;
use serde_json::Value;

pub(crate) use self::gateways::{LOCAL_HTTPS_PORT, has_wildcard, secret_of};
pub(crate) use self::hosts::{covers, expand, in_cluster};
pub(crate) use self::live::LiveRoutes;
use self::routes::Routes;
pub(crate) use self::routes::{backend, port};
use crate::api::{Ingress, Invalid, Spec, Visibility};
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

impl Needs {
    pub(crate) fn of_gateway_api(Ingress { spec, .. }: &Ingress) -> Self {
        let (secrets, services) = (spec.tls.iter().map(secret_of), backends_with_named_ports(spec));
        Self { secrets: secrets.collect(), services: services.collect(), ..Self::default() }
    }
}

fn backends_with_named_ports(spec: &Spec) -> impl Iterator<Item = ObjectKey> {
    spec.splits().filter(|(split, _)| split.port().is_err()).map(|(split, _)| backend(split))
}

impl References {
    /// The Secret of the entry `at` of `spec.tls`, and the names of its certificate.
    pub(crate) fn certificate(
        &self,
        at: usize,
        secret: &ObjectKey,
    ) -> Result<(&TlsSecret, &[String]), Invalid> {
        let bad =
            |why| Invalid::new(format!("spec.tls[{at}]"), format!("the Secret {secret} {why}"));
        let origin = self.secrets.get(secret).ok_or_else(|| bad("does not exist"))?;
        Ok((origin, origin.dns_names.as_ref().map_err(|why| bad(why))?))
    }

    /// Fails if a split names a port that its Service lacks.
    pub(crate) fn check_ports(&self, spec: &Spec) -> Result<(), Invalid> {
        for (split, field) in spec.splits() {
            port(split, self).map_err(|problem| Invalid::new(field() + ".servicePort", problem))?;
        }
        Ok(())
    }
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
        needs.services.extend(backends_with_named_ports(&self.ingress.spec));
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
}

pub(crate) fn json_size(value: &Value) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}
