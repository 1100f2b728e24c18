//! The caches of the super cluster, which all tenants share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, CacheError, Cached, Meta, NameOr, Watch};
use mc_runtime::remote::RequiredCluster;

use super::event::CachedEvent;
use super::node::CachedNode;
use super::pod::CachedPodCopy;
use super::tokens::CachedTokens;
use super::{NamespaceKey, ObjectCache, Placement, SuperNamespace};
use crate::conversion::Gate;
use crate::flags::Options;
use crate::kinds::class::{PRIORITY_CLASS, SHARED_CRD};
use crate::kinds::custom::route::is_route;
use crate::kinds::endpoints::SERVICE_RANGES;
use crate::kinds::event::EVENT;
use crate::kinds::hosts::{GATEWAYS, OTHER_INGRESSES};
use crate::kinds::ingress::INGRESS;
use crate::kinds::namespace::NAMESPACE;
use crate::kinds::node::{AGENTS, NODE};
use crate::kinds::pod::tokens::TOKENS;
use crate::kinds::pod::{API_SERVERS, POD};
use crate::kinds::service::SERVICE;
use crate::kinds::service::admission::IP_ADDRESSES;
use crate::object::CachedObject;
use crate::plan::{Kind, Side};

pub(crate) struct SuperCluster {
    pub caches: BTreeMap<Kind, Box<dyn ObjectCache>>,
    /// These are in `caches` too. The typed handles give their extra indexes and fields.
    pub namespaces: Cache<SuperNamespace>,
    pub pods: Cache<CachedPodCopy>,
    pub nodes: Cache<CachedNode>,
    tokens: Cache<CachedTokens>,
}

impl SuperCluster {
    /// `cluster` is the super cluster, if that is not the operator's own.
    pub(crate) fn watch(
        runtime: &mut Runtime,
        cluster: Option<&RequiredCluster>,
        options: &Options,
        has_webhook: bool,
    ) -> Self {
        let watch = |kind: Kind| kind.watch(Side::Super).at(cluster);
        let namespaces: Cache<SuperNamespace> = runtime.cache(watch(&NAMESPACE));
        let pods: Cache<CachedPodCopy> = runtime.cache(watch(&POD).non_blocking_at_start());
        let tokens: Cache<CachedTokens> = runtime.cache(watch(&TOKENS).non_blocking_at_start());
        let known = namespaces.clone();
        let is_a_tenants =
            move |meta: &Meta| known.has(&NameOr::Name(ObjectKey::cluster_scoped(&meta.namespace)));
        let events = watch(&EVENT).filter(is_a_tenants).after(&namespaces);

        let mut caches = BTreeMap::<Kind, Box<dyn ObjectCache>>::new();
        caches.insert(&NAMESPACE, Box::new(namespaces.clone()));
        caches.insert(&POD, Box::new(pods.clone()));
        caches.insert(&TOKENS, Box::new(tokens.clone()));
        caches.insert(&EVENT, Box::new(runtime.cache::<CachedEvent>(events)));
        let nodes: Cache<CachedNode> = runtime.cache(watch(&NODE));
        caches.insert(&NODE, Box::new(nodes.clone()));
        if let Some(agents) = agents(options) {
            caches.insert(&AGENTS, Box::new(runtime.cache::<CachedObject>(agents.at(cluster))));
        }
        if !options.custom_kinds().is_empty() {
            let names = Vec::from_iter(options.custom_kinds().iter().map(|kind| kind.name));
            let crds = watch(&SHARED_CRD).filter(move |meta| names.contains(&&*meta.name));
            caches.insert(&SHARED_CRD, Box::new(runtime.cache::<CachedObject>(crds)));
        }
        let has_routes = options.custom_kinds().iter().any(|kind| is_route(kind.name));
        let has_ingresses = options.kinds().any(|kind| kind == &INGRESS);
        let has_api_servers = options.gates().contains(&Gate::SuperClusterServiceNetwork);
        // Which priority classes are public matters even where they are not shown to tenants.
        let looked_up = [&PRIORITY_CLASS, &SERVICE_RANGES]
            .into_iter()
            .chain(has_api_servers.then_some(&API_SERVERS))
            .chain(has_webhook.then_some(&IP_ADDRESSES))
            .chain(has_routes.then_some(&GATEWAYS))
            .chain((has_routes && !has_ingresses).then_some(&OTHER_INGRESSES));
        for kind in
            options.kinds().filter(|kind| kind.sides.contains(&Side::Super)).chain(looked_up)
        {
            caches
                .entry(kind)
                .or_insert_with(|| Box::new(runtime.cache::<CachedObject>(watch(kind))));
        }
        Self { caches, namespaces, pods, nodes, tokens }
    }

    /// Waits for the long lists, which go on while the tenants are listed.
    pub(crate) async fn synced(&self) {
        self.pods.synced().await;
        self.tokens.synced().await;
    }

    /// Since when `node` has been cordoned.
    pub(crate) fn cordoned_since(&self, node: &str) -> Result<Option<Timestamp>, CacheError> {
        let node = self.nodes.named(&ObjectKey::cluster_scoped(node))?;
        Ok(node.and_then(|node| node.cordoned_since))
    }

    /// Whether a token of the pod whose copy is `pod` must be renewed before `time`, or is for a
    /// ServiceAccount whose uid is not among `accounts`.
    pub(crate) fn has_token_due(
        &self,
        pod: &ObjectKey,
        time: Timestamp,
        accounts: &BTreeSet<String>,
    ) -> bool {
        let is_due = |it: &Arc<Cached<CachedTokens>>| {
            it.renew_at < time || it.account_uid.as_deref().is_some_and(|it| !accounts.contains(it))
        };
        self.tokens.list(pod).map_or(true, |secrets| secrets.iter().any(is_due))
    }

    /// The Namespace `name`, if it is any tenant's.
    pub(crate) fn namespace(
        &self,
        name: &str,
    ) -> Result<Option<Arc<Cached<SuperNamespace>>>, CacheError> {
        self.namespaces.named(&ObjectKey::cluster_scoped(name))
    }

    /// The Namespaces that are annotated as those of a VirtualCluster.
    pub(crate) fn namespaces_of(
        &self,
        virtual_cluster: &ObjectKey,
    ) -> Result<Vec<Arc<Cached<SuperNamespace>>>, CacheError> {
        self.namespaces.list(&NamespaceKey::owned_by(virtual_cluster))
    }

    /// A tenant's names for the Namespaces that have its cluster key.
    pub(crate) fn tenant_namespaces(&self, tenant: &str) -> Vec<String> {
        self.namespaces.keys_from(&NamespaceKey::in_tenant(tenant, ""), |key| {
            match key.as_key()? {
                NamespaceKey::InTenant { cluster_key, namespace } if cluster_key == tenant => {
                    Some(namespace.clone())
                }
                _ => None,
            }
        })
    }

    /// The nodes with pods that have a tenant's cluster key.
    pub(crate) fn nodes_used_by(&self, tenant: &str) -> Vec<String> {
        let first = NameOr::Key(Placement { cluster_key: tenant.to_owned(), node: String::new() });
        self.pods.keys_from(&first, |key| {
            Some(key.as_key().filter(|it| it.cluster_key == tenant)?.node.clone())
        })
    }
}

/// The watch of vn-agent's Service or pods, if a feature gate asks for one.
fn agents(options: &Options) -> Option<Watch> {
    let (gates, service) = (options.gates(), &options.vn_agent_namespace_name);
    let watch = if gates.contains(&Gate::VNodeProviderService) {
        Watch::all(AGENTS.cache_name, (SERVICE.api)()).named(&service.name)
    } else if gates.contains(&Gate::VNodeProviderPodIP) {
        AGENTS.watch(Side::Super).label_selector(&options.vn_agent_label_selector.0)
    } else {
        return None;
    };
    Some(watch.namespace(&service.namespace))
}
