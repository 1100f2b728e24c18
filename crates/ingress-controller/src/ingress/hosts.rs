//! A host belongs to one namespace. Within a namespace Ingresses may share it, as Serving's do for
//! a certificate's challenge.

use std::sync::Arc;

use mc_runtime::cache::{CacheError, Cached};

use super::{Controller, Stored, children_of};
use crate::api::{Class, Ingress, Invalid, Visibility};
use crate::children::Digests;
use crate::config::Config;
use crate::translate::{Translation, in_cluster};

impl Controller {
    /// Fails if another namespace has one of the Ingress's hosts. A ClusterIngress is the
    /// administrator's, and may have any.
    pub(super) fn check_hosts(
        &self,
        ingress: &Ingress,
        class: Class,
        config: &Config,
    ) -> anyhow::Result<()> {
        let (namespace, translation) = (&ingress.key.namespace, &Translation::new(ingress, config));
        let rules = ingress.spec.rules.iter().enumerate();
        for (at, rule) in rules.filter(|_| !namespace.is_empty()) {
            for host in &rule.hosts {
                let mut users = self.ingresses.with_host(host)?;
                let is_neighbour = |user: &Cached<Stored>| user.target.key.namespace == *namespace;
                if users.iter().all(|user| is_neighbour(user)) {
                    continue;
                }
                users.retain(|it| {
                    is_neighbour(it)
                        || it.class == class && meets(translation, it, rule.visibility, host)
                });
                // Routes count before age, or an old Ingress could be edited to take a host.
                let ranks = users.iter().map(|user| {
                    Ok((!self.is_routed(user, class, host)?, user.created, &user.target.key))
                });
                let first = ranks.collect::<Result<Vec<_>, CacheError>>()?.into_iter().min();
                if let Some((.., holder)) = first.filter(|(.., key)| key.namespace != *namespace) {
                    let problem = format!(
                        "the Ingress {holder} has the host {host}; remove it there, or choose another"
                    );
                    return Err(Invalid::new(format!("spec.rules[{at}].hosts"), problem).into());
                }
            }
        }
        Ok(())
    }

    fn is_routed(
        &self,
        ingress: &Cached<Stored>,
        class: Class,
        host: &str,
    ) -> Result<bool, CacheError> {
        fn has<P: AsRef<Digests>>(routes: &[Arc<Cached<P>>], host: &str) -> bool {
            routes.iter().any(|it| it.value.as_ref().has_host(host))
        }
        let owner = children_of(&ingress.target.key);
        Ok(match class {
            Class::Istio => has(&self.virtual_services.cache.list(&owner)?, host),
            Class::GatewayApi => has(&self.gateway_api.routes.cache.list(&owner)?, host),
        })
    }
}

/// Whether `other` would get its routes for `host` to the same pods.
fn meets(translation: &Translation, other: &Cached<Stored>, side: Visibility, host: &str) -> bool {
    let (config, ours) = (translation.config, translation.selected(side));
    let (Class::Istio, Ok(other)) = (other.class, Stored::decode(other)) else { return true };
    let mut theirs = config.istio.selected(side, &other.labels).into_iter();
    in_cluster(host, &config.settings.domain).is_some()
        || theirs.any(|theirs| ours.iter().any(|ours| ours.service == theirs.service))
}
