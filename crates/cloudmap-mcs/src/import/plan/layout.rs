//! Which derived Services an import has, and which existing Service plays each part.

use clap::ValueEnum;
use mc_core::derived::{derived_name, fallback_name};
use mc_core::import::Schema;
use mc_core::model::{ClusterId, IpFamily, ServiceType, Source};
use mc_runtime::cache::Cached;

use super::DesiredImport;
use crate::import::watched::Derived;

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    /// single-ip if the installed CRD bounds an import's IPs, else per-cluster
    Auto,
    /// One Service for all exporting clusters, as the MCS API has it
    SingleIp,
    /// A Service for each exporting cluster, as AWS's controller has it
    PerCluster,
}

impl Layout {
    pub(super) fn is_single_ip(self, schema: &Schema) -> bool {
        self == Self::SingleIp || (self == Self::Auto && schema.most_ips.is_some())
    }
}

/// A derived Service that the import should have.
#[derive(Debug)]
pub(in crate::import) struct ServicePlan<'a> {
    pub role: Role<'a>,
    pub name: String,
    pub current: Option<Cached<Derived>>,
    /// The IPs to give the Service when it is created, because clients already use them.
    pub inherited: Vec<String>,
    /// The Service that must be deleted first, since this one replaces it.
    pub predecessor: Option<Cached<Derived>>,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::import) enum Role<'a> {
    /// The Service routes to every exporting cluster.
    Whole,
    /// The Service routes to one cluster.
    Cluster(&'a Source<'a>),
    /// The Service routed to one cluster before the move to a single IP. Clients may still use its
    /// IP, so it keeps working until that cluster leaves, but the import no longer lists it.
    Retired(&'a Source<'a>),
}

impl ServicePlan<'_> {
    /// The IPs that it has, or is to get.
    pub(super) fn ips(&self) -> &[String] {
        self.current.as_ref().map_or(&self.inherited, |service| &service.ips)
    }
}

impl<'a> Role<'a> {
    pub(in crate::import) fn source(self) -> Option<&'a Source<'a>> {
        match self {
            Self::Whole => None,
            Self::Cluster(source) | Self::Retired(source) => Some(source),
        }
    }

    pub(in crate::import) fn cluster(self) -> Option<&'a ClusterId> {
        self.source().map(|source| source.cluster)
    }
}

impl DesiredImport<'_> {
    /// The names that a Service in `role` may have, the usual one first.
    pub(in crate::import) fn names_for(&self, role: Role) -> [String; 2] {
        let cluster = role.cluster().map_or("", ClusterId::as_str);
        [derived_name, fallback_name].map(|name| name(self.key, cluster))
    }

    /// The exporting clusters behind a Service in `role`.
    pub(in crate::import) fn sources_of<'a>(&'a self, role: Role<'a>) -> &'a [Source<'a>] {
        role.source().map_or(&self.service.sources, std::slice::from_ref)
    }

    /// The Services that the import should have. It has `owned`, and lists the IPs `listed`.
    pub(in crate::import) fn service_plans(
        &self,
        listed: &[String],
        mut owned: Vec<Cached<Derived>>,
    ) -> Vec<ServicePlan<'_>> {
        // Prefer the Service whose IP the import lists first, then one without a cluster label.
        // Both show which Service an earlier reconcile chose.
        owned.sort_by_cached_key(|service| {
            let place = listed.iter().position(|ip| service.ips.contains(ip));
            (
                place.unwrap_or(usize::MAX),
                service.cluster_label.is_some(),
                service.target.key.clone(),
            )
        });
        let mut unheld = listed.to_vec();
        unheld.retain(|ip| !owned.iter().any(|service| service.ips.contains(ip)));
        let mut take = |accept: &dyn Fn(&Cached<Derived>) -> bool| {
            owned.iter().position(accept).map(|at| owned.remove(at))
        };
        let service_plan = |role, current: Option<Cached<Derived>>| {
            let [usual, _] = self.names_for(role);
            let name = current.as_ref().map_or(usual, |service| service.target.key.name.clone());
            ServicePlan { role, name, current, inherited: Vec::new(), predecessor: None }
        };
        let has_ip = |service: &Cached<Derived>| service.service_type == ServiceType::ClusterSetIP;

        let mut service_plans =
            Vec::from_iter(self.single_ip.then(|| service_plan(Role::Whole, take(&has_ip))));
        for source in &self.service.sources {
            let names = self.names_for(Role::Cluster(source));
            let own = take(&|service| names.contains(&service.target.key.name));
            if !self.single_ip {
                service_plans.push(service_plan(Role::Cluster(source), own));
            } else if own.as_ref().is_some_and(has_ip) {
                service_plans.push(service_plan(Role::Retired(source), own));
            }
        }
        if self.service.service_type == ServiceType::ClusterSetIP {
            // On the way back from a single IP, that IP moves to a name that AWS's controller
            // knows. An IP whose Service is gone stays listed until a new one has it.
            let mut whole = take(&|service| has_ip(service) && service.cluster_label.is_none());
            for replacement in
                service_plans.iter_mut().filter(|service_plan| service_plan.current.is_none())
            {
                let mut ips = whole.as_ref().map(|whole| whole.ips.clone()).unwrap_or_default();
                replacement.inherited = take_one_of_each(self.families(replacement.role), &mut ips);
                if replacement.inherited.is_empty() {
                    replacement.inherited =
                        take_one_of_each(self.families(replacement.role), &mut unheld);
                } else {
                    replacement.predecessor = whole.take();
                }
            }
            // Velero restores a Service without its owner and with a new IP. Clients still use the
            // old IP, so the Service is recreated with it.
            for service_plan in service_plans
                .iter_mut()
                .filter(|service_plan| !matches!(service_plan.role, Role::Retired(_)))
            {
                let is_readdressed = service_plan.current.as_ref().is_some_and(|service| {
                    service.controller.is_none()
                        && !service.ips.iter().any(|ip| listed.contains(ip))
                });
                if is_readdressed {
                    service_plan.inherited =
                        take_one_of_each(self.families(service_plan.role), &mut unheld);
                    service_plan.predecessor =
                        service_plan.current.take_if(|_| !service_plan.inherited.is_empty());
                }
            }
        }
        service_plans
    }

    /// The families of the endpoints behind a Service in `role`.
    pub(super) fn families<'a>(&'a self, role: Role<'a>) -> &'a [IpFamily] {
        role.source().map_or(&self.service.families, |source| &source.families)
    }
}

fn take_one_of_each(families: &[IpFamily], ips: &mut Vec<String>) -> Vec<String> {
    let mut lacking = families.to_vec();
    let fills_a_lack = |ip: &mut String| {
        let at = lacking.iter().position(|&family| ip.parse().map(IpFamily::of) == Ok(family));
        at.map(|at| lacking.remove(at)).is_some()
    };
    ips.extract_if(.., fills_a_lack).collect()
}
