//! Resolves conflicts between exports by the rules of KEP-1645: the oldest export wins,
//! and ports are merged.
//!
//! The result depends only on the exports, so all clusters reach it without coordinating.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use crate::conditions::ConditionUpdate;
use crate::model::{ClusterId, IpFamily, Port, Service, ServiceType, Settings, Source};

/// The type of the ServiceExport's condition that reports conflicts.
pub const CONDITION: &str = "Conflict";

/// A service as every cluster imports it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved<'a> {
    /// The exporting clusters, oldest export first.
    pub sources: Vec<Source<'a>>,
    /// The oldest export's type.
    pub service_type: ServiceType,
    /// The union of the ports, sorted. If two share a name, or a protocol and number, the older
    /// export's port wins.
    pub ports: Vec<Port>,
    /// Every exported family, the oldest export's first.
    pub families: Vec<IpFamily>,
    /// The settings of the oldest export that declares any.
    pub settings: Option<&'a Settings>,
    /// What the exports disagree about.
    pub conflicts: Vec<Conflict<'a>>,
}

/// One disagreement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict<'a> {
    /// The KEP's name for it, such as `PortConflict`.
    pub reason: &'static str,
    /// The field that differs.
    pub field: &'static str,
    /// The cluster with the oldest export that declares the field.
    pub oldest: &'a ClusterId,
    /// The cluster with the oldest export that disagrees with `oldest`.
    pub other: &'a ClusterId,
}

/// Merges the exports of `service`. `None` if no cluster exports it.
pub fn resolve(service: &Service) -> Option<Resolved<'_>> {
    merge(service.sources())
}

/// Merges `sources`, which are sorted oldest first. `None` if there is none.
pub fn merge(sources: Vec<Source<'_>>) -> Option<Resolved<'_>> {
    let mut families = Vec::new();
    for &family in sources.iter().flat_map(|source| &source.families) {
        if !families.contains(&family) {
            families.push(family);
        }
    }
    Some(Resolved {
        service_type: sources.first()?.service_type,
        ports: unite_ports(&sources),
        families,
        settings: sources.iter().find_map(|source| source.settings),
        conflicts: conflicts(&sources),
        sources,
    })
}

/// The Conflict condition for every export of a service that has these `conflicts`.
pub fn condition(conflicts: &[Conflict]) -> ConditionUpdate {
    explain(conflicts, "ports and IP families are united and the older export decides the rest")
}

/// [`condition`] for a registry that does `meanwhile` about the conflicts.
pub fn explain(conflicts: &[Conflict], meanwhile: &str) -> ConditionUpdate {
    if conflicts.is_empty() {
        return ConditionUpdate::new(CONDITION, false, "NoConflicts", "no other export disagrees");
    }
    let reasons: Vec<_> = conflicts.iter().map(|conflict| conflict.reason).collect();
    let describe = |Conflict { field, oldest, other, .. }: &Conflict| {
        format!("{other} differs from the older {oldest} in {field}")
    };
    let details: Vec<_> = conflicts.iter().map(describe).collect();
    let message = format!("{}; until they agree, {meanwhile}", details.join("; "));
    ConditionUpdate::new(CONDITION, true, reasons.join(","), message)
}

fn unite_ports(sources: &[Source]) -> Vec<Port> {
    let mut ports: Vec<Port> = Vec::new();
    for port in sources.iter().flat_map(|source| &source.ports) {
        if !ports.iter().any(|kept| kept.name == port.name || kept.same_number(port)) {
            ports.push(port.clone());
        }
    }
    // An older cluster that declares nothing has no say in the application protocol.
    let declaring = sources.iter().filter(|source| source.settings.is_some());
    for port in &mut ports {
        let mut declared = declaring.clone().flat_map(|source| &source.ports);
        let declared = declared.find(|declared| declared.same_number(port));
        port.app_protocol = declared.and_then(|declared| declared.app_protocol.clone());
    }
    ports.sort();
    ports
}

/// Finds the conflicts. A cluster that declares no settings is compared only on type and ports.
fn conflicts<'a>(sources: &[Source<'a>]) -> Vec<Conflict<'a>> {
    let ports = |source: &Source| Some(Vec::from_iter(source.ports.iter().map(Port::bare)));
    let declared_ports = |source: &Source| {
        source.settings?;
        Some(Vec::from_iter(source.ports.iter().map(Port::without_target)))
    };
    let families = |source: &Source| {
        source.settings?;
        Some(BTreeSet::from_iter(source.families.clone()))
    };
    let found = [
        (
            "PortConflict",
            "ports",
            first_disagreement(sources, ports).or(first_disagreement(sources, declared_ports)),
        ),
        ("TypeConflict", "being headless", first_disagreement(sources, |s| Some(s.service_type))),
        (
            "SessionAffinityConflict",
            "sessionAffinity",
            first_disagreement(sources, |s| Some(s.settings?.affinity.as_str())),
        ),
        (
            "SessionAffinityConfigConflict",
            "sessionAffinityConfig",
            first_disagreement(sources, |s| s.settings?.affinity.timeout()),
        ),
        (
            "LabelsConflict",
            "exportedLabels",
            first_disagreement(sources, |s| Some(&s.settings?.labels)),
        ),
        (
            "AnnotationsConflict",
            "exportedAnnotations",
            first_disagreement(sources, |s| Some(&s.settings?.annotations)),
        ),
        (
            "InternalTrafficPolicyConflict",
            "internalTrafficPolicy",
            first_disagreement(sources, |s| Some(s.settings?.traffic_policy)),
        ),
        (
            "TrafficDistributionConflict",
            "trafficDistribution",
            first_disagreement(sources, |s| Some(&s.settings?.traffic_distribution)),
        ),
        ("IPFamilyConflict", "ipFamilies", first_disagreement(sources, families)),
    ];
    let conflict = |(reason, field, first_disagreement): (_, _, Option<_>)| {
        first_disagreement.map(|(oldest, other)| Conflict { reason, field, oldest, other })
    };
    found.into_iter().filter_map(conflict).collect()
}

/// The oldest source that has an `opinion`, and the oldest whose opinion differs from it.
fn first_disagreement<'a, T: PartialEq>(
    sources: &[Source<'a>],
    opinion: impl Fn(&Source<'a>) -> Option<T>,
) -> Option<(&'a ClusterId, &'a ClusterId)> {
    let mut opinions = sources.iter().filter_map(|source| Some((source.cluster, opinion(source)?)));
    let (oldest, prevailing) = opinions.next()?;
    let (other, _) = opinions.find(|(_, opinion)| *opinion != prevailing)?;
    Some((oldest, other))
}
