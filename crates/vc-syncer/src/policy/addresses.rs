//! Keeps hand-written Endpoints from pointing a Service, and so a balancer, at somebody else.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::conversion::pod::has_ended;
use crate::json::Json;

const PRIVATE: [&str; 5] =
    ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"];

/// Where a tenant's Endpoints may point.
#[derive(Default)]
pub(crate) struct AllowedRanges {
    /// The super cluster's pods, Services and nodes.
    pub protected: Vec<IpNet>,
    /// Where pods may be, if nothing says where they are.
    pub guessed: Vec<IpNet>,
    /// The tenant's own addresses, which are allowed even inside those ranges.
    pub own: BTreeSet<IpAddr>,
}

impl AllowedRanges {
    pub(crate) fn protect_node(&mut self, node: &Value) {
        self.protect(node.items("spec.podCIDRs"));
        let addresses = node
            .items("status.addresses")
            .iter()
            .filter_map(|address| parse(address.text("address")));
        self.protected.extend(addresses.map(IpNet::from));
    }

    pub(crate) fn protect(&mut self, ranges: &[Value]) {
        self.protected.extend(parse_ranges(ranges));
    }

    /// Such pods get addresses of the nodes' network, or from a private range. Call this while only
    /// the nodes' own addresses are protected.
    pub(crate) fn guess_pod_ranges(&mut self) {
        let network =
            |node: &IpNet| IpNet::new(node.addr(), if node.addr().is_ipv4() { 16 } else { 56 });
        self.guessed = self.protected.iter().flat_map(network).collect();
        if !self.guessed.is_empty() {
            self.guessed.extend(PRIVATE.iter().flat_map(|range| range.parse::<IpNet>()));
        }
    }

    /// Whether `address` is forbidden by nothing but [`Self::guess_pod_ranges`].
    pub(crate) fn only_guesses(&self, address: &str) -> bool {
        parse(address).is_some_and(|ip| contain(&self.guessed, ip) && !contain(&self.protected, ip))
    }

    pub(crate) fn add_pod(&mut self, pod: &Value) {
        // The address of a pod that has ended may be another's by now.
        if !has_ended(pod) {
            self.own
                .extend(pod.items("status.podIPs").iter().filter_map(|ip| parse(ip.text("ip"))));
        }
    }

    /// An address that we cannot parse, such as `010.0.0.1`, is refused: others may read it as a
    /// protected one.
    pub(crate) fn allows(&self, address: &str) -> bool {
        parse(address).is_some_and(|ip| {
            self.own.contains(&ip) || !(contain(&self.protected, ip) || contain(&self.guessed, ip))
        })
    }
}

fn contain(ranges: &[IpNet], ip: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&ip))
}

pub(crate) fn parse_ranges(ranges: &[Value]) -> impl Iterator<Item = IpNet> {
    ranges.iter().filter_map(|range| range.as_str()?.parse().ok())
}

pub(crate) fn parse(address: &str) -> Option<IpAddr> {
    address.parse::<IpAddr>().ok().map(|ip| ip.to_canonical())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_spelling_reaches_a_protected_address() {
        let mut ranges = AllowedRanges::default();
        ranges.protect_node(&json!({"spec": {"podCIDRs": ["10.1.0.0/24"]}, "status": {"addresses": [{"address": "10.0.0.1"}]}}));
        for (phase, ip) in [("Running", "10.1.0.2"), ("Failed", "10.1.0.3")] {
            ranges.add_pod(&json!({"status": {"phase": phase, "podIPs": [{"ip": ip}]}}));
        }
        assert!(["10.1.0.2", "192.0.2.1", "10.0.0.2"].iter().all(|address| ranges.allows(address)));
        for address in
            ["10.1.0.3", "10.1.0.4", "10.0.0.1", "::ffff:10.1.0.4", "010.1.0.4", "db.test"]
        {
            assert!(!ranges.allows(address), "{address}");
        }
    }
}
