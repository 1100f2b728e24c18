//! Translates an Ingress into the Gateway API's objects, without any I/O.
//!
//! Names and specs match net-gateway-api's wherever that works, so that a takeover rewrites nothing.

mod cached;
pub(crate) mod listeners;
mod live;
mod routes;
#[cfg(test)]
mod tests;
mod tls;
mod trial;
mod warm_up;

use mc_core::ObjectKey;

pub(crate) use self::cached::{CachedChild, Gateway, Verdict};
pub(crate) use self::live::LiveRoute;
pub(crate) use self::routes::{Attachments, Request, Route};
pub(crate) use crate::api::GATEWAY_API_GROUP as GROUP;
use crate::api::{Ingress, Visibility};
use crate::children::{Child, ChildKind, inheritable};
use crate::config::{GatewayApi, SharedGateway};
use crate::translate::References;

/// One Ingress under one configuration.
pub(crate) struct Translation<'a> {
    pub ingress: &'a Ingress,
    pub config: &'a GatewayApi,
    pub references: &'a References,
}

impl Translation<'_> {
    fn external(&self) -> &SharedGateway {
        self.config.of(Visibility::Public)
    }

    pub(crate) fn has_rules(&self, side: Visibility) -> bool {
        self.ingress.rules(side).next().is_some()
    }

    /// A child in the Ingress's namespace, with its labels and annotations.
    fn child(&self, kind: ChildKind, name: &str, spec: serde_json::Value) -> Child {
        let key = ObjectKey::new(&self.ingress.key.namespace, name);
        let mut labels = inheritable(&self.ingress.labels);
        labels.extend(self.ingress.own_labels());
        let annotations = inheritable(&self.ingress.annotations);
        Child { labels, annotations, ..Child::owned(kind, key, self.ingress.as_owner(), spec) }
    }
}
