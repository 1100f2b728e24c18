//! Finds the tenants that a change in the super cluster concerns, and hands it to the router.

use std::sync::Arc;

use mc_core::ObjectKey;

use crate::cluster::{NamespaceKey, Placement};
use crate::kinds::node::{AGENTS, NODE};
use crate::kinds::pod::tokens::TOKENS;
use crate::kinds::pod::{API_SERVERS, POD};
use crate::plan::{Kind, Lookup, Scope, Side};
use crate::tenants::Tenants;

pub(super) fn subscribe(tenants: &Arc<Tenants>) {
    let super_cluster = &tenants.super_cluster;
    for (&kind, cache) in &super_cluster.caches {
        let tenants = Arc::clone(tenants);
        cache.on_change(Box::new(move |key| on_change(&tenants, kind, key)));
    }

    let all = Arc::clone(tenants);
    super_cluster.namespaces.on_change(move |index| {
        if let Some(NamespaceKey::InTenant { cluster_key, namespace }) = index.as_key()
            && let Some(tenant) = all.live(cluster_key)
        {
            all.router.enqueue_namespace(all.caches(&tenant), namespace);
        }
    });

    let all = Arc::clone(tenants);
    super_cluster.pods.on_change(move |index| {
        if let Some(Placement { cluster_key, node }) = index.as_key()
            && let Some(tenant) = all.live(cluster_key)
        {
            all.router.on_placement(all.caches(&tenant), node, all.super_cluster.pods.has(index));
        }
    });
}

fn on_change(tenants: &Tenants, kind: Kind, key: &ObjectKey) {
    let router = &tenants.router;
    if kind == &TOKENS {
        return on_copy(tenants, &POD, key);
    }
    if kind.scope == Scope::Namespaced {
        return on_copy(tenants, kind, key);
    }
    if kind == &API_SERVERS {
        return tenants
            .live(&key.namespace)
            .iter()
            .for_each(|tenant| router.enqueue_waiting(tenant));
    }
    for tenant in tenants.all_live() {
        let caches = tenants.caches(&tenant);
        if kind == &AGENTS {
            let nodes = caches.names(Side::Tenant, &NODE, None);
            nodes.into_iter().for_each(|node| router.enqueue(&tenant, &NODE, node));
        } else if kind == &NODE {
            if caches.has(Side::Tenant, &NODE, key) || caches.has_pods_on(&key.name).unwrap_or(true)
            {
                router.enqueue(&tenant, &NODE, key.clone());
            }
        } else if kind.scope == Scope::Shared && tenant.caches.contains_key(kind) {
            router.on_change(caches, (Side::Super, kind), key, key.clone());
        }
    }
}

/// Finds a copy's tenant by its super Namespace, since what a tenant puts on an object is
/// untrusted.
fn on_copy(tenants: &Tenants, kind: Kind, key: &ObjectKey) {
    let Ok(Some(namespace)) = tenants.super_cluster.namespace(&key.namespace) else { return };
    let Some(tenant) = tenants.live(&namespace.cluster) else { return };
    let original = ObjectKey::new(&namespace.namespace, (kind.tenant_name)(&key.name));
    tenants.router.on_change(tenants.caches(&tenant), (Side::Super, kind), key, original);
}
