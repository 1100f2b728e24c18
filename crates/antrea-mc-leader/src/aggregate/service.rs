//! Merges the members' exports of one Service.

use std::collections::BTreeMap;

use antrea_mc_api::exchange::ExchangeResource;
use antrea_mc_api::service::ServiceSpec;
use antrea_mc_api::subsets::Subsets;
use mc_core::conditions::ConditionUpdate;
use mc_core::conflict;
use mc_core::liveness::drops_silent;
use mc_core::model::{ClusterId, Settings, Source, TrafficPolicy};

/// The spec of the import of `services`, which are sorted oldest first and agree on the ports.
pub(super) fn spec(services: &[&ExchangeResource]) -> Option<ServiceSpec> {
    let ids = ids(services);
    let Some(merged) = conflict::merge(sources(&ids)) else {
        return services.first()?.service().cloned();
    };
    // No member has nodes in the others, so an import always uses all pods.
    let settings =
        |it: &Settings| Settings { traffic_policy: TrafficPolicy::Cluster, ..it.clone() };
    Some(ServiceSpec {
        ports: merged.ports,
        service_type: merged.service_type,
        families: merged.families,
        settings: merged.settings.map(settings),
    })
}

/// The Conflict condition of each of `services`, which are sorted oldest first.
pub(super) fn conflict(services: &[&ExchangeResource]) -> ConditionUpdate {
    let ids = ids(services);
    let conflicts = conflict::merge(sources(&ids)).map(|merged| merged.conflicts);
    conflict::explain(
        &conflicts.unwrap_or_default(),
        "a member with other ports than the import gets no traffic, IP families are united, and the \
         older export decides the rest",
    )
}

/// The endpoints of the import. Each subset names the member whose export has it, whatever that
/// export says.
pub(super) fn subsets(
    endpoints: &[&ExchangeResource],
    sources: &BTreeMap<String, bool>,
) -> Subsets {
    let is_silent = |export: &&ExchangeResource| sources.get(&export.cluster) == Some(&true);
    let drops =
        drops_silent(endpoints, is_silent, |it| it.subsets().is_some_and(Subsets::has_ready));
    let kept = endpoints.iter().filter(|export| !(drops && is_silent(export)));
    Subsets::union(
        kept.filter_map(|it| Some(it.subsets()?.of_cluster(it.cluster.parse().ok().as_ref()))),
    )
}

fn ids<'a>(services: &[&'a ExchangeResource]) -> Vec<(ClusterId, &'a ServiceSpec)> {
    services.iter().filter_map(|it| Some((it.cluster.parse().ok()?, it.service()?))).collect()
}

fn sources<'a>(services: &'a [(ClusterId, &ServiceSpec)]) -> Vec<Source<'a>> {
    let source = |(cluster, spec): &'a (ClusterId, &ServiceSpec)| Source {
        cluster,
        service_type: spec.service_type,
        families: spec.families.clone(),
        ports: spec.ports.clone(),
        settings: spec.settings.as_ref(),
        exported_at: 0,
        endpoints: Vec::new(),
    };
    services.iter().map(source).collect()
}
