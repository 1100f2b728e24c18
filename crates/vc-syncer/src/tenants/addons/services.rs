//! Keeps a tenant's names for [shared Services](crate::sharing::services) current.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Watch};
use mc_runtime::remote::RequiredCluster;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::{apply, is_shared, reader, remove};
use crate::flags::Options;
use crate::kinds::endpoints::ENDPOINTS;
use crate::kinds::namespace::NAMESPACE;
use crate::kinds::service::SERVICE;
use crate::object::{CachedObject, Object};
use crate::plan::{Lookup, Side};
use crate::sharing::{SharedService, metrics, services};
use crate::tenants::Tenants;
use crate::tenants::connection::Connection;

/// The caches of each shared Service and of its Endpoints.
pub(in crate::tenants) struct Sources(BTreeMap<ObjectKey, [Cache<CachedObject>; 2]>);

impl Sources {
    pub(in crate::tenants) fn watch(
        runtime: &mut Runtime,
        cluster: Option<&RequiredCluster>,
        options: &Options,
    ) -> Self {
        let keys = BTreeSet::from_iter(
            options.sharing.all().flat_map(|it| &it.services).map(|it| &it.from),
        );
        let watch = |key: &ObjectKey| {
            let caches = [&SERVICE, &ENDPOINTS].map(|kind| {
                let watch = Watch::all(&format!("shared-{}", kind.cache_name), (kind.api)());
                runtime.cache(watch.at(cluster).namespace(&key.namespace).named(&key.name))
            });
            (key.clone(), caches)
        };
        Self(keys.into_iter().map(watch).collect())
    }

    pub(super) fn on_change(&self, notify: impl Fn(&ObjectKey) + Clone + Send + Sync + 'static) {
        self.0.values().flatten().for_each(|cache| cache.on_change(notify.clone()));
    }

    /// The Service `key` and its Endpoints, each `Null` if it is missing.
    fn get(&self, key: &ObjectKey) -> Result<[Value; 2]> {
        let mut found = [Value::Null, Value::Null];
        for (place, cache) in found.iter_mut().zip(self.0.get(key).into_iter().flatten()) {
            *place = cache.get(key)?.map(|it| Object::of(&it).json).unwrap_or_default();
        }
        Ok(found)
    }
}

pub(super) async fn share(
    tenants: &Tenants,
    tenant: &Connection,
    SharedService { from, to }: &SharedService,
) -> Result<()> {
    let ([source, addresses], remote) = (tenants.sources.get(from)?, &tenant.remote);
    if source.is_null() {
        // Its IP may be another Service's by now.
        remove(tenants, remote, "Endpoints", to).await?;
        bail!("the super cluster has no Service {from}");
    }
    if !tenants.caches(tenant).has(
        Side::Tenant,
        &NAMESPACE,
        &ObjectKey::cluster_scoped(&to.namespace),
    ) {
        let namespace = json!({"metadata": {"name": to.namespace}});
        tenants.writer.apply(&reader(remote, "Namespace")?, Change::Create(namespace)).await?;
    }
    apply(tenants, remote, ("Service", services::service(to, &source)), &["spec"]).await?;
    let endpoints = services::endpoints(to, &source, &addresses);
    apply(tenants, remote, ("Endpoints", endpoints), &["subsets"]).await.map(drop)
}

pub(super) async fn remove_unshared(tenants: &Tenants, tenant: &Connection) -> Result<()> {
    let caches = tenants.caches(tenant);
    let wanted = tenant.config.sharing.services.iter().map(|it| it.to.clone());
    let wanted = Vec::from_iter(wanted.chain([metrics::service_key(&tenant.key)]));
    for key in caches.names(Side::Tenant, &SERVICE, None) {
        if !wanted.contains(&key)
            && caches.get(Side::Tenant, &SERVICE, &key)?.is_some_and(|it| is_shared(&it))
        {
            remove(tenants, &tenant.remote, "Endpoints", &key).await?;
            remove(tenants, &tenant.remote, "Service", &key).await?;
        }
    }
    Ok(())
}
