//! Turns a change in any cluster into the keys that it bears on, and enqueues them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::queue::{self, Queue};

use crate::cluster::{Caches, Tenant};
use crate::flags::Options;
use crate::kinds::namespace::NAMESPACE;
use crate::kinds::node::NODE;
use crate::kinds::pod::POD;
use crate::kinds::pod::tokens::TOKENS;
use crate::plan::{Kind, Lookup, Scope, Side};

/// One object, by the name that its tenant knows it under. One reconcile syncs it both down and up.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    /// The cluster key.
    pub tenant: Arc<str>,
    pub kind: Kind,
    pub object: ObjectKey,
}

pub(crate) struct Router {
    pub queues: BTreeMap<&'static str, Queue<Key>>,
    kinds: Vec<Kind>,
}

impl Router {
    pub(crate) fn new(runtime: &Runtime, options: &Options) -> Self {
        let mut queues = BTreeMap::new();
        for kind in options.kinds() {
            let new =
                || runtime.queue(kind.queue).with_group_limit(options.workers_per_tenant.into());
            queues.entry(kind.queue).or_insert_with(new);
        }
        Self { queues, kinds: options.kinds().collect() }
    }

    pub(crate) fn enqueue(&self, tenant: &Tenant, kind: Kind, object: ObjectKey) {
        if let Some((queue, key)) = self.route(tenant, kind, object) {
            queue.enqueue(key);
        }
    }

    /// The queue of an object and its key there, unless its kind is not synced.
    pub(crate) fn route(
        &self,
        tenant: &Tenant,
        kind: Kind,
        object: ObjectKey,
    ) -> Option<(&Queue<Key>, Key)> {
        Some((self.queues.get(kind.queue)?, Key { tenant: Arc::clone(&tenant.key), kind, object }))
    }

    /// The object `changed` has changed on `side`. The tenant knows it as `key`.
    pub(crate) fn on_change(
        &self,
        caches: Caches<'_>,
        (side, kind): (Side, Kind),
        changed: &ObjectKey,
        key: ObjectKey,
    ) {
        let tenant = caches.tenant;
        // Keep a terminating object now, since it may be gone by the time of the reconcile.
        let terminating = caches.of(side, kind).ok().and_then(|cache| cache.terminating(changed));
        if let Some(object) = terminating.filter(|object| (kind.keeps_last_seen)(side, object)) {
            tenant.states.set_last_seen(kind, &key, object);
        }
        let related = (kind.related)(&caches, side, changed, &key);
        self.enqueue(tenant, kind, key);
        related.into_iter().for_each(|(kind, key)| self.enqueue(tenant, kind, key));
    }

    /// Handles a change of a tenant's pods on `node`. Most such changes leave the virtual node as
    /// it is.
    pub(crate) fn on_placement(&self, caches: Caches<'_>, node: &str, has_pods: bool) {
        let key = ObjectKey::cluster_scoped(node);
        let is_settled = has_pods
            && caches.has(Side::Tenant, &NODE, &key)
            && caches.state(&NODE, &key).idle_since.is_none();
        if !is_settled {
            self.enqueue(caches.tenant, &NODE, key);
        }
    }

    /// Enqueues all that a tenant has on either side.
    pub(crate) fn enqueue_all(&self, caches: Caches<'_>) {
        let tenant = caches.tenant;
        // After a restart, the pods that were created meanwhile must not wait for all that run.
        for pod in caches.names(Side::Tenant, &POD, None) {
            if !caches.has(Side::Super, &POD, &tenant.config.copy_key(&POD, &pod)) {
                self.enqueue(tenant, &POD, pod);
            }
        }
        self.all(caches).into_iter().for_each(|(kind, key)| self.enqueue(tenant, kind, key));
    }

    /// Enqueues one of a tenant's namespaces, and all that is in it on either side.
    pub(crate) fn enqueue_namespace(&self, caches: Caches<'_>, namespace: &str) {
        for (kind, key) in self.in_namespace(caches, namespace) {
            self.enqueue(caches.tenant, kind, key);
        }
    }

    /// All keys of a tenant. An object that is on both sides comes twice.
    pub(crate) fn all(&self, caches: Caches<'_>) -> Vec<(Kind, ObjectKey)> {
        let tenant = caches.tenant;
        let own = caches.names(Side::Tenant, &NAMESPACE, None).into_iter().map(|key| key.name);
        let namespaces = BTreeSet::from_iter(caches.tenant_namespaces().into_iter().chain(own));
        let mut all =
            Vec::from_iter(namespaces.iter().flat_map(|it| self.in_namespace(caches, it)));

        for &kind in tenant.caches.keys().filter(|kind| kind.scope == Scope::Shared) {
            let names = [Side::Tenant, Side::Super].map(|side| caches.names(side, kind, None));
            all.extend(names.into_iter().flatten().map(|key| (kind, key)));
        }
        let used = caches.super_cluster.nodes_used_by(&tenant.key).into_iter();
        let nodes =
            used.map(ObjectKey::cluster_scoped).chain(caches.names(Side::Tenant, &NODE, None));
        all.extend(nodes.map(|node| (&NODE, node)));
        // A deleted object that had no copy is in no cache, but may have left a sync state behind.
        all.extend(tenant.states.keys());
        all
    }

    fn in_namespace(&self, caches: Caches<'_>, namespace: &str) -> Vec<(Kind, ObjectKey)> {
        let super_namespace = caches.tenant.config.conversion.super_namespace(namespace);
        let copies = |cached: Kind, kind: Kind| {
            let names = caches.names(Side::Super, cached, Some(&super_namespace)).into_iter();
            names.map(move |copy| (kind, ObjectKey::new(namespace, (kind.tenant_name)(&copy.name))))
        };
        let mut all = vec![(&NAMESPACE, ObjectKey::cluster_scoped(namespace))];
        for &kind in self.kinds.iter().filter(|kind| kind.scope == Scope::Namespaced) {
            if kind.follows_tenant {
                let originals = caches.names(Side::Tenant, kind, Some(namespace));
                all.extend(originals.into_iter().map(|key| (kind, key)));
            }
            all.extend(copies(kind, kind));
        }
        all.extend(copies(&TOKENS, &POD));
        all
    }

    /// Enqueues the keys that wait for a dependency.
    pub(crate) fn enqueue_waiting(&self, tenant: &Tenant) {
        tenant
            .states
            .take_waiting()
            .into_iter()
            .for_each(|(kind, key)| self.enqueue(tenant, kind, key));
    }
}

/// Keys are grouped by tenant, so that tenants take turns in the queue.
impl queue::Key for Key {
    fn group(&self) -> &str {
        &self.tenant
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} of {}", self.kind, self.object, self.tenant)
    }
}
