//! What a member tells the others of its gateway and its networks.

use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// How to reach a member's Services and Pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterInfo {
    /// Its ID.
    #[serde(rename = "clusterID")]
    pub cluster: String,
    /// The range of its ClusterIPs.
    #[serde(rename = "serviceCIDR")]
    pub service_cidr: String,
    /// Antrea uses the first.
    pub gateway_infos: Vec<GatewayInfo>,
    /// The ranges of its Pods.
    #[serde(rename = "podCIDRs", skip_serializing_if = "Vec::is_empty")]
    pub pod_cidrs: Vec<String>,
    #[serde(skip_serializing_if = "WireGuard::is_off")]
    #[expect(missing_docs, reason = "its type has the schema's description")]
    pub wire_guard: WireGuard,
}

/// A tunnel's end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GatewayInfo {
    /// The address that other members reach it at.
    #[serde(rename = "gatewayIP")]
    pub ip: String,
}

/// Set where the tunnels are encrypted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WireGuard {
    /// The Antrea agent writes it.
    pub public_key: String,
}

/// The Node at which a member's tunnels end. It has that Node's name.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Gateway {
    /// The address that other members reach it at.
    #[serde(rename = "gatewayIP")]
    pub gateway_ip: String,
    /// The one that its own cluster does.
    #[serde(rename = "internalIP")]
    pub internal_ip: String,
    /// The range of the cluster's ClusterIPs.
    #[serde(rename = "serviceCIDR")]
    pub service_cidr: String,
    #[serde(rename = "wireGuard")]
    #[expect(missing_docs, reason = "its type has the schema's description")]
    pub wire_guard: WireGuard,
}

impl mc_runtime::cache::Projection for Gateway {
    type Body = Self;
    type Index = mc_core::ObjectKey;

    fn project(_: mc_runtime::cache::Meta, gateway: Self) -> anyhow::Result<Self> {
        Ok(gateway)
    }
}

impl Gateway {
    /// The ClusterInfo that the member `cluster` exports when this is its Gateway.
    pub fn cluster_info(&self, cluster: &str, pod_cidrs: &[IpNet]) -> ClusterInfo {
        ClusterInfo {
            cluster: cluster.to_owned(),
            service_cidr: self.service_cidr.clone(),
            gateway_infos: vec![GatewayInfo { ip: self.gateway_ip.clone() }],
            pod_cidrs: pod_cidrs.iter().map(ToString::to_string).collect(),
            wire_guard: self.wire_guard.clone(),
        }
    }
}

impl WireGuard {
    fn is_off(&self) -> bool {
        self.public_key.is_empty()
    }
}

impl ClusterInfo {
    /// The merge patch that turns any ClusterInfo into this one.
    pub fn merge_patch(&self) -> Value {
        let mut patch = json!(self);
        for optional in ["podCIDRs", "wireGuard"] {
            patch[optional] = patch[optional].take();
        }
        patch
    }

    /// Its first gateway's address.
    pub fn gateway(&self) -> &str {
        self.gateway_infos.first().map_or("", |gateway| &gateway.ip)
    }

    /// Validates the gateway address, the ranges and the WireGuard key. One malformed range stops
    /// the Antrea agent from routing to any member.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.gateway().parse::<IpAddr>().is_err() {
            return Err(format!(
                "gatewayInfos[0].gatewayIP must be an address, not {:?}",
                self.gateway()
            ));
        }
        if let Some((field, cidr)) = self.ranges().find(|(_, cidr)| cidr.parse::<IpNet>().is_err())
        {
            return Err(format!("{field} must be a CIDR, not {cidr:?}"));
        }
        let key = data_encoding::BASE64.decode(self.wire_guard.public_key.as_bytes());
        key.is_ok_and(|key| matches!(key.len(), 0 | 32))
            .then_some(())
            .ok_or("wireGuard.publicKey is no WireGuard key".to_owned())
    }

    fn ranges(&self) -> impl Iterator<Item = (&'static str, &String)> {
        [("serviceCIDR", &self.service_cidr)]
            .into_iter()
            .chain(self.pod_cidrs.iter().map(|cidr| ("podCIDRs", cidr)))
    }
}

/// A message for each pair of overlapping ranges of different members. Antrea routes to only one
/// range of such a pair.
pub fn overlaps(members: &[ClusterInfo]) -> Vec<String> {
    let ranges = members.iter().flat_map(|member| {
        member
            .ranges()
            .filter_map(|(field, cidr)| Some((&member.cluster, field, cidr.parse::<IpNet>().ok()?)))
    });
    let (ranges, mut lines) = (Vec::from_iter(ranges), Vec::new());
    for (at, (one, its_field, its)) in ranges.iter().enumerate() {
        let clashing = ranges[at..].iter().filter(|(other, _, theirs)| {
            other != one && (its.contains(theirs) || theirs.contains(its))
        });
        lines.extend(clashing.map(|(other, field, theirs)| {
            format!("{its} ({its_field} of {one}) overlaps {theirs} ({field} of {other})")
        }));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn info(cluster: &str, services: &str, pods: &str) -> ClusterInfo {
        let gateway_infos = vec![GatewayInfo { ip: "192.0.2.1".to_owned() }];
        ClusterInfo {
            cluster: cluster.to_owned(),
            service_cidr: services.to_owned(),
            pod_cidrs: vec![pods.to_owned()],
            gateway_infos,
            ..ClusterInfo::default()
        }
    }

    #[test]
    fn only_what_the_agent_can_route_passes() {
        let good = info("a", "10.96.0.0/16", "10.1.0.0/16");
        assert_eq!(good.check(), Ok(()));
        assert!(info("a", "", "10.1.0.0/16").check().unwrap_err().starts_with("serviceCIDR"));
        assert!(info("a", "10.96.0.0/16", "10.1.0.0").check().unwrap_err().starts_with("podCIDRs"));
        assert!(ClusterInfo { gateway_infos: Vec::new(), ..good.clone() }.check().is_err());
        assert!(
            ClusterInfo { wire_guard: WireGuard { public_key: "YQ==".to_owned() }, ..good }
                .check()
                .is_err()
        );
    }

    #[test]
    fn ranges_of_two_members_must_not_overlap() {
        let members =
            [info("a", "10.96.0.0/16", "10.96.1.0/24"), info("b", "10.97.0.0/16", "10.96.2.0/24")];
        assert_eq!(
            overlaps(&members),
            ["10.96.0.0/16 (serviceCIDR of a) overlaps 10.96.2.0/24 (podCIDRs of b)"]
        );
    }
}
