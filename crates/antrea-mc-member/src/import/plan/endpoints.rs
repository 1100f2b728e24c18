//! The endpoints that an imported Service should have.
//!
//! This cluster's own come straight from the exported Service, so that they are right while the
//! leader is away, and a failover does not wait for it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use antrea_mc_api::subsets::{Common, Subsets};
use ipnet::IpNet;
use mc_core::locality::{self, ClusterAffinity};
use mc_core::model::{Backend, ClusterId, IpFamily, Port};

use crate::watched::Service;

/// A member, if it is known, and its endpoints.
pub(in crate::import) type OfMember = (Option<ClusterId>, Vec<(Backend, Port)>);

/// What this cluster has to do with an import.
pub(in crate::import) struct Own {
    pub cluster: ClusterId,
    /// The exported Service's endpoints, or `None` to go by the import.
    pub current: Option<Subsets>,
    /// Addresses that are or lately were ours. A leader may list them without naming their member.
    pub known: BTreeSet<IpAddr>,
    pub affinity: ClusterAffinity,
    /// The range of this cluster's ClusterIPs.
    pub service_cidr: Option<IpNet>,
}

pub(in crate::import) struct Desired {
    pub subsets: Subsets,
    /// Whether another member's address was left out, because here it is some other Service's.
    pub has_overlap: bool,
}

impl Own {
    pub(in crate::import) fn has(&self, common: &Common, ip: IpAddr) -> bool {
        common.cluster.as_ref().map_or_else(|| self.known.contains(&ip), |id| *id == self.cluster)
    }

    /// The endpoints of `service`, given those that the leader has `imported`.
    pub(in crate::import) fn merge(&self, imported: &Subsets, service: &Service) -> Desired {
        let is_local = |ip: IpAddr| self.service_cidr.is_some_and(|cidr| cidr.contains(&ip));
        let is_usable = |ip| service.is_headless || service.families.contains(&IpFamily::of(ip));
        let others = imported.only(|common, ip| !self.has(common, ip) && is_usable(ip));
        let has_overlap = others.addresses().any(is_local);
        let listed = || imported.only(|common, ip| self.has(common, ip));
        let own = self.current.clone().unwrap_or_else(listed).of_cluster(Some(&self.cluster));
        let own = own.only(|_, ip| is_usable(ip));
        Desired { subsets: Subsets::union([others.only(|_, ip| !is_local(ip)), own]), has_overlap }
    }

    /// Each member's endpoints in `subsets`, marked for this cluster's clients, in the order in which
    /// to write them. `distribution` is the import's `trafficDistribution`.
    pub(in crate::import) fn place(
        &self,
        subsets: &Subsets,
        service: &Service,
        distribution: Option<&str>,
    ) -> Vec<OfMember> {
        let mut all = Vec::from_iter(subsets.backends());
        if !service.is_headless {
            let is_own = |cluster: &Option<ClusterId>| cluster.as_ref() == Some(&self.cluster);
            locality::arrange(&self.affinity, distribution, &mut all, is_own);
        }
        all
    }
}
