//! A wildcard Gateway is owned by its Secret, so the garbage collector deletes it with the Secret.
//! The Secret's copy has all that is needed to recreate the Gateway.

use mc_core::ObjectKey;
use serde_json::json;

use super::gateways::{secret_of, wildcard_spec};
use super::{References, Translation};
use crate::api::Visibility::Public;
use crate::children::{Child, ChildKind};
use crate::names;
use crate::referents::Service;

/// The Gateway that a missing Secret would have had, if its certificate had a wildcard.
pub(crate) struct Orphan<'a> {
    pub gateway: ObjectKey,
    pub copy: ObjectKey,
    service: &'a Service,
}

impl Translation<'_> {
    pub(crate) fn orphans<'a>(&self, references: &'a References) -> Vec<Orphan<'a>> {
        let secrets = self.tls(Public).into_iter().map(|(_, tls)| secret_of(tls));
        let mut orphans = Vec::new();
        for secret in secrets.filter(|secret| !references.secrets.contains_key(secret)) {
            orphans.extend(self.selected(Public).into_iter().filter_map(|configured| {
                Some(Orphan {
                    gateway: secret
                        .sibling(names::wildcard_gateway(&secret.name, &configured.service)),
                    copy: configured.service.sibling(names::wildcard_copy(&secret)),
                    service: references.services.get(&configured.service)?,
                })
            }));
        }
        orphans
    }
}

impl Orphan<'_> {
    /// The Gateway for the `dns_names` of the copy. It has no owner until the Secret is back.
    pub(crate) fn child(&self, dns_names: &[String]) -> Child {
        let (labels, annotations) = Default::default();
        let body = json!({"spec": wildcard_spec(self.service, dns_names, &self.copy.name)});
        Child {
            kind: ChildKind::Gateway,
            key: self.gateway.clone(),
            owner: None,
            labels,
            annotations,
            body,
        }
    }
}
