//! Adds up what a tenant's copies use of its quota.

use std::collections::BTreeMap;

use mc_core::ObjectKey;
use mc_runtime::cache::{CacheError, ObjectVersion};

use super::Caches;
use crate::plan::{Kind, Lookup, Scope, Side};
use crate::policy::quota::Limit;

/// Each copy's usage of each resource, so that a copy is parsed again only once it has changed.
#[derive(Default)]
pub(crate) struct Usage(BTreeMap<&'static str, BTreeMap<ObjectKey, (ObjectVersion, u128)>>);

impl Usage {
    /// How much the tenant's copies of `kind` use, but for the copy `except`.
    pub(crate) fn total(
        &mut self,
        caches: Caches<'_>,
        (kind, limit): (Kind, &Limit),
        except: &ObjectKey,
    ) -> Result<u128, CacheError> {
        let (cache, mut keys) = (caches.of(Side::Super, kind)?, Vec::new());
        // An unsynced cache lists no names, and that must not pass for no usage.
        cache.list(except)?;
        for namespace in caches.tenant_namespaces() {
            let name = caches.tenant.config.conversion.super_namespace(&namespace);
            match kind.scope {
                _ if caches.tenant_namespace(&name)?.is_none() => {}
                Scope::Namespaced => keys.extend(cache.names(Some(&name))),
                _ => keys.push(ObjectKey::cluster_scoped(name)),
            }
        }
        let known = self.0.entry(limit.resource).or_default();
        let mut earlier = std::mem::take(known);
        for key in keys.into_iter().filter(|key| key != except) {
            match earlier
                .remove(&key)
                .filter(|(version, _)| cache.version(&key).as_ref() == Some(version))
            {
                Some(unchanged) => known.extend([(key, unchanged)]),
                None => known.extend(caches.get(Side::Super, kind, &key)?.map(|copy| {
                    let amount = limit.usage(&copy);
                    (key, (copy.target, amount))
                })),
            }
        }
        Ok(known.values().fold(0, |total, (_, amount)| amount.saturating_add(total)))
    }
}
