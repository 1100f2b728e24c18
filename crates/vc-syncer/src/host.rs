//! The caches of the super cluster, which all tenants share.

use std::collections::BTreeMap;

use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Meta, Watch};
use mc_runtime::remote::Neighbour;

use crate::conversion::{Gate, keys, names};
use crate::events::Occurrence;
use crate::flags::Options;
use crate::held::Held;
use crate::key::Kind;
use crate::namespaces::Home;
use crate::nodes::Node;
use crate::pods::{PodCopy, Tokens};
use crate::rules::{self, endpoints};

pub(crate) struct Host {
    pub namespaces: Cache<Home>,
    pub pods: Cache<PodCopy>,
    pub tokens: Cache<Tokens>,
    pub events: Cache<Occurrence>,
    pub nodes: Cache<Node>,
    /// The kinds that have a rule.
    pub objects: BTreeMap<Kind, Cache<Held>>,
    pub service_ranges: Cache<Held>,
    /// The control planes' own Services, under their gate.
    pub api_servers: Option<Cache<Held>>,
    /// vn-agent's Service or its pods, under their gates.
    pub agents: Option<Cache<Held>>,
}

impl Host {
    pub(crate) fn watch(
        runtime: &mut Runtime,
        cluster: Option<&Neighbour>,
        options: &Options,
    ) -> Self {
        let all = |kind: Kind| kind.in_super().at(cluster);
        let namespaces: Cache<Home> = runtime.cache(all(Kind::Namespace));
        let homes = namespaces.clone();
        let is_in_a_home =
            move |meta: &Meta| homes.has(&ObjectKey::cluster_scoped(&meta.namespace));
        let is_stamped = |meta: &Meta| meta.annotations.contains_key(keys::CLUSTER);

        // Which priority classes are public matters even where they are not shown to tenants.
        let kinds =
            rules::kinds().filter(|&kind| options.syncs(kind) || kind == Kind::PriorityClass);
        let objects = kinds
            .map(|kind| {
                let watch = match kind {
                    Kind::StorageClass | Kind::PriorityClass | Kind::CustomResourceDefinition => {
                        all(kind).labelled(format!("{}=true", keys::PUBLIC))
                    }
                    // Anybody's Ingress can own a host.
                    Kind::PersistentVolume | Kind::Ingress => all(kind),
                    // Upstream does not label the `default` that it adopts.
                    Kind::ServiceAccount => all(kind).only(is_stamped),
                    // The slices that mirror our Endpoints inherit their stamps.
                    Kind::EndpointSlice => all(kind).labelled(format!(
                        "{}={}",
                        endpoints::MANAGED_BY,
                        endpoints::MANAGER
                    )),
                    _ => all(kind).labelled(keys::VC_NAME).only(is_stamped),
                };
                (kind, runtime.cache(watch))
            })
            .collect();

        let (gates, agent) = (options.gates(), &options.vn_agent_namespace_name);
        let agents = if gates.contains(&Gate::VNodeProviderService) {
            Some(all(Kind::Service).named(&agent.name))
        } else {
            gates
                .contains(&Gate::VNodeProviderPodIP)
                .then(|| all(Kind::Pod).labelled(&options.vn_agent_label_selector.0))
        };
        let api_servers = gates
            .contains(&Gate::SuperClusterServiceNetwork)
            .then(|| all(Kind::Service).named(names::API_SERVER));
        let ranges = mc_runtime::Kind::foreign(
            "Kubernetes 1.33",
            "networking.k8s.io",
            "ServiceCIDR",
            &["v1", "v1beta1"],
        );
        let tokens = all(Kind::Secret).called("tokens").labelled(keys::TOKENS_OF).metadata_only();
        Self {
            pods: runtime.cache(all(Kind::Pod).labelled(keys::CLUSTER)),
            tokens: runtime.cache(tokens),
            events: runtime.cache(all(Kind::Event).only(is_in_a_home).after(&namespaces)),
            nodes: runtime.cache(all(Kind::Node)),
            service_ranges: runtime
                .cache(Watch::all("service-ranges", ranges).at(cluster).optional()),
            api_servers: api_servers.map(|watch| runtime.cache(watch.called("api-servers"))),
            agents: agents
                .map(|watch| runtime.cache(watch.called("agents").within(&agent.namespace))),
            namespaces,
            objects,
        }
    }

    /// The cache of a kind that has a rule, and is synced.
    pub(crate) fn of(&self, kind: Kind) -> &Cache<Held> {
        &self.objects[&kind]
    }
}
