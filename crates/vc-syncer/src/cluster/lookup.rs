//! The caches as one tenant's plans see them.

use mc_core::ObjectKey;
use mc_runtime::cache::{CacheError, NameOr};

use super::{ObjectCache, Placement, SuperCluster, Tenant};
use crate::object::Object;
use crate::plan::{Kind, Lookup, Side, SyncState};

#[derive(Clone, Copy)]
pub(crate) struct Caches<'a> {
    pub super_cluster: &'a SuperCluster,
    pub tenant: &'a Tenant,
}

impl<'a> Caches<'a> {
    /// The cache of `kind` on `side`. Fails if the kind is not watched there.
    pub(crate) fn of(&self, side: Side, kind: Kind) -> Result<&'a dyn ObjectCache, CacheError> {
        let caches = match side {
            Side::Tenant => &self.tenant.caches,
            Side::Super => &self.super_cluster.caches,
        };
        caches.get(kind).map(|cache| &**cache).ok_or(CacheError::NotSynced)
    }
}

impl Lookup for Caches<'_> {
    fn list(&self, side: Side, kind: Kind, key: &ObjectKey) -> Result<Vec<Object>, CacheError> {
        self.of(side, kind)?.list(key)
    }

    fn has(&self, side: Side, kind: Kind, key: &ObjectKey) -> bool {
        self.of(side, kind).is_ok_and(|cache| cache.has(key))
    }

    fn names(&self, side: Side, kind: Kind, namespace: Option<&str>) -> Vec<ObjectKey> {
        self.of(side, kind).map(|cache| cache.names(namespace)).unwrap_or_default()
    }

    fn tenant_namespace(&self, super_namespace: &str) -> Result<Option<String>, CacheError> {
        let found = self.super_cluster.namespace(super_namespace)?;
        let own = found.filter(|found| found.belongs_to(&self.tenant.config));
        Ok(own.map(|own| own.namespace.clone()))
    }

    fn tenant_namespaces(&self) -> Vec<String> {
        self.super_cluster.tenant_namespaces(&self.tenant.key)
    }

    fn has_pods_on(&self, node: &str) -> Result<bool, CacheError> {
        let placement =
            Placement { cluster_key: self.tenant.key.to_string(), node: node.to_owned() };
        for pod in self.super_cluster.pods.list(&NameOr::Key(placement))? {
            if self.tenant_namespace(&pod.target.key.namespace)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_isolated(&self, super_namespace: &str) -> Result<bool, CacheError> {
        Ok(self.super_cluster.namespace(super_namespace)?.is_some_and(|found| found.is_isolated))
    }

    fn state(&self, kind: Kind, key: &ObjectKey) -> SyncState {
        self.tenant.states.get(kind, key)
    }
}
