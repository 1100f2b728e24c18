//! A Service's endpoints, in the shape of core/v1 Endpoints.
//!
//! Antrea's leader passes on every field of an address, and nothing else of an export. So the first
//! address of a subset has a `targetRef` that names the subset's member and zone. In such a subset,
//! `notReadyAddresses` are those that are terminating and still serve.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::ServicePort;
use k8s_openapi::api::discovery::v1::EndpointPort;
use mc_core::model::{Backend, ClusterId, Port, State};
use mc_core::names::{is_dns_label, is_label_value};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The most addresses times ports in one import. Planning slices takes memory for each such pair.
const MOST_PAIRS: usize = 200_000;

/// The `apiVersion` of the `targetRef`, which is the version of this format.
const FORMAT: &str = "mc-operators/v1";

/// Addresses by what they have in common, sorted and deduplicated. Antrea's member repeats
/// addresses thousands of times, so subsets can be compared only in this form.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subsets(BTreeMap<Common, Vec<Address>>);

/// What the addresses of one subset have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Common {
    /// The member that exports them. Antrea's controller does not say.
    pub cluster: Option<ClusterId>,
    /// Their zone.
    pub zone: Option<Box<str>>,
    /// Whether they are terminating and still serve. Otherwise they are ready.
    pub is_draining: bool,
    /// Their ports, sorted.
    pub ports: Vec<Port>,
}

/// One pod, or a ClusterIP that stands for all of a member's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Address {
    /// The address itself.
    pub ip: IpAddr,
    /// Its DNS label under a headless Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<Box<str>>,
}

/// One subset as it is stored.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Subset {
    addresses: Vec<StoredAddress>,
    not_ready_addresses: Vec<StoredAddress>,
    ports: Vec<EndpointPort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredAddress {
    ip: IpAddr,
    hostname: Option<Box<str>>,
    target_ref: Option<Box<Reference>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reference {
    api_version: String,
    name: String,
    field_path: String,
}

impl Subset {
    /// Its ready addresses, and its draining ones.
    fn read(self) -> Result<[(Common, Vec<Address>); 2], String> {
        let ports = self.ports.iter().map(Port::try_from).collect::<Result<Vec<_>, _>>();
        let ports = ports.map_err(|error| error.to_string())?;
        let read = |stored: Vec<StoredAddress>, is_draining: bool| {
            let origin = stored.first().and_then(|first| first.target_ref.as_ref());
            let origin = origin.filter(|origin| origin.api_version == FORMAT);
            let cluster: Option<ClusterId> = origin.and_then(|origin| origin.name.parse().ok());
            let zone = origin.map(|origin| &*origin.field_path);
            let zone =
                zone.filter(|zone| cluster.is_some() && is_label_value(zone)).map(Into::into);
            let is_used = !is_draining || cluster.is_some();
            let addresses = stored.into_iter().filter(|_| is_used).map(StoredAddress::read);
            let common = Common { cluster, zone, is_draining, ports: ports.clone() };
            Ok::<_, String>((common, addresses.collect::<Result<_, _>>()?))
        };
        Ok([read(self.addresses, false)?, read(self.not_ready_addresses, true)?])
    }
}

impl StoredAddress {
    fn read(self) -> Result<Address, String> {
        let Self { ip, hostname, .. } = self;
        if mc_core::model::Address::try_from(ip).is_err() {
            return Err(format!("{ip} cannot be an endpoint"));
        }
        match hostname.filter(|name| !name.is_empty()) {
            Some(name) if !is_dns_label(&name) => {
                Err(format!("the hostname of {ip} is no DNS label"))
            }
            hostname => Ok(Address { ip, hostname }),
        }
    }
}

impl Subsets {
    /// Validates and normalises the subsets of an export or import.
    ///
    /// # Errors
    ///
    /// If one has a port or an address that an API server would refuse in an EndpointSlice, or
    /// they are too many.
    pub fn read(subsets: Vec<Subset>) -> Result<Self, String> {
        let subsets = subsets.into_iter().map(Subset::read).collect::<Result<Vec<_>, _>>()?;
        let subsets = Self::from_iter(subsets.into_iter().flatten());
        subsets.check_size().map(|()| subsets)
    }

    /// Those of `backends`, which listen on `ports` in `cluster`, that are ready or draining.
    pub fn of_backends(
        cluster: Option<&ClusterId>,
        ports: &[Port],
        backends: impl IntoIterator<Item = Backend>,
    ) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for backend in backends.into_iter().filter(|it| it.ready || it.state == State::Draining) {
            let (ip, hostname) = (backend.address.ip(), backend.hostname.map(Into::into));
            groups
                .entry((backend.zone, !backend.ready))
                .or_default()
                .push(Address { ip, hostname });
        }
        let group = |((zone, is_draining), addresses)| {
            (
                Common { cluster: cluster.cloned(), zone, is_draining, ports: ports.to_vec() },
                addresses,
            )
        };
        groups.into_iter().map(group).collect()
    }

    /// Checks that the subsets are small enough for a member to import.
    ///
    /// # Errors
    ///
    /// If they are too many.
    pub fn check_size(&self) -> Result<(), String> {
        let pairs: usize = self.iter().map(|(common, all)| common.ports.len() * all.len()).sum();
        if pairs > MOST_PAIRS {
            return Err(format!("its addresses times its ports come to more than {MOST_PAIRS}"));
        }
        Ok(())
    }

    /// Each address, once for each subset that has it.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.0.values().flatten().map(|address| address.ip)
    }

    /// These subsets with only the addresses that `keep` accepts.
    #[must_use]
    pub fn only(&self, keep: impl Fn(&Common, IpAddr) -> bool) -> Self {
        let kept = |(common, all): (&Common, &Vec<Address>)| {
            (common.clone(), Vec::from_iter(all.iter().filter(|it| keep(common, it.ip)).cloned()))
        };
        self.iter().map(kept).collect()
    }

    /// The union of `all`.
    pub fn union(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().flat_map(|subsets| subsets.0).collect()
    }

    /// These subsets as the export of `cluster`. Without one, only what Antrea's controller has of
    /// them is left.
    #[must_use]
    pub fn of_cluster(&self, cluster: Option<&ClusterId>) -> Self {
        let kept = self.iter().filter(|(common, _)| cluster.is_some() || !common.is_draining);
        let moved = |(common, all): (&Common, &Vec<Address>)| {
            let zone = cluster.and(common.zone.clone());
            (Common { cluster: cluster.cloned(), zone, ..common.clone() }, all.clone())
        };
        kept.map(moved).collect()
    }

    /// These subsets without their hostnames.
    #[must_use]
    pub fn without_hostnames(mut self) -> Self {
        self.0.values_mut().flatten().for_each(|address| address.hostname = None);
        Self::union([self])
    }

    /// Each subset.
    pub fn iter(&self) -> impl Iterator<Item = (&Common, &Vec<Address>)> + Clone {
        self.0.iter()
    }

    /// By member, each address with each of its ports, for a plan of EndpointSlices.
    pub fn backends(&self) -> BTreeMap<Option<ClusterId>, Vec<(Backend, Port)>> {
        let mut clusters = BTreeMap::<_, Vec<_>>::new();
        for (Common { cluster, zone, is_draining, ports }, addresses) in self.iter() {
            let backends = clusters.entry(cluster.clone()).or_default();
            for Address { ip, hostname } in addresses {
                let Ok(address) = (*ip).try_into() else { continue };
                let backend = Backend {
                    ready: !is_draining,
                    state: if *is_draining { State::Draining } else { State::Running },
                    zone: zone.clone(),
                    hostname: hostname.clone().map(Into::into),
                    ..Backend::ready(address)
                };
                backends.extend(ports.iter().map(|port| (backend.clone(), port.clone())));
            }
        }
        clusters
    }

    /// Whether there is no address.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any address is ready.
    pub fn has_ready(&self) -> bool {
        self.0.keys().any(|common| !common.is_draining)
    }

    /// The subsets as JSON, in the form that exports and imports store.
    pub fn to_json(&self) -> Value {
        let subset = |(common, addresses): (&Common, &Vec<Address>)| {
            let mut addresses = json!(addresses);
            if let Some(cluster) = &common.cluster {
                let origin = &mut addresses[0]["targetRef"];
                *origin = json!({"apiVersion": FORMAT, "kind": "Member", "name": cluster.as_str()});
                if let Some(zone) = &common.zone {
                    origin["fieldPath"] = json!(zone);
                }
            }
            let field = if common.is_draining { "notReadyAddresses" } else { "addresses" };
            Value::from_iter([(field, addresses), ("ports", ports_json(&common.ports))])
        };
        self.iter().map(subset).collect()
    }
}

impl FromIterator<(Common, Vec<Address>)> for Subsets {
    fn from_iter<All: IntoIterator<Item = (Common, Vec<Address>)>>(all: All) -> Self {
        let mut subsets = BTreeMap::<_, Vec<_>>::new();
        for (mut common, addresses) in all {
            // Neither Endpoints nor slices store a target.
            common.ports.iter_mut().for_each(|port| port.target = None);
            common.ports.sort();
            subsets.entry(common).or_default().extend(addresses);
        }
        subsets.retain(|_, addresses| {
            addresses.sort_unstable();
            addresses.dedup_by_key(|address| address.ip);
            addresses.shrink_to_fit();
            !addresses.is_empty()
        });
        Self(subsets)
    }
}

/// `ports` as JSON, in a form that Endpoints, Services and ServiceImports all accept.
pub fn ports_json(ports: &[Port]) -> Value {
    ports.iter().map(|port| json!(ServicePort::from(port))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(subsets: Value) -> Result<Value, String> {
        Subsets::read(serde_json::from_value(subsets).unwrap()).map(|read| read.to_json())
    }

    #[test]
    fn a_small_object_that_would_multiply_out_is_refused() {
        let square = |side: u32| {
            let ip = |at| json!({"ip": std::net::Ipv4Addr::from_bits(0x0a00_0001 + at)});
            let port = |at: u32| json!({"name": format!("p{at}"), "port": at + 1});
            let (ips, ports) =
                (Value::from_iter((0..side).map(ip)), Value::from_iter((0..side).map(port)));
            read(json!([{"addresses": ips, "ports": ports}]))
        };
        assert!(square(400).is_ok() && square(500).unwrap_err().contains("more than 200000"));
    }

    #[test]
    fn repeats_and_order_are_dropped() {
        let (a, b, http, dns) = (
            json!({"ip": "10.0.0.9"}),
            json!({"ip": "10.0.0.10"}),
            json!({"name": "http", "port": 80, "protocol": "TCP"}),
            json!({"name": "dns", "port": 53, "protocol": "UDP"}),
        );
        let growing = json!([{"addresses": [b], "ports": [http, dns]}, {"addresses": [b, a], "ports": [dns, http]}, {"ports": [dns]}]);
        assert_eq!(read(growing), Ok(json!([{"addresses": [a, b], "ports": [dns, http]}])));
        assert!(read(json!([{"addresses": [{"ip": "127.0.0.1"}]}])).is_err());
        assert!(read(json!([{"addresses": [a], "ports": [{"port": 70000}]}])).is_err());
    }

    #[test]
    fn a_subset_names_its_member_and_zone_and_only_then_may_drain() {
        let origin =
            json!({"apiVersion": FORMAT, "kind": "Member", "name": "east", "fieldPath": "a"});
        let ports = json!([{"port": 80, "protocol": "TCP"}]);
        let ours = json!([
            {"addresses": [{"ip": "10.0.0.1", "hostname": "db-0", "targetRef": origin}, {"ip": "fd00::1"}], "ports": ports},
            {"notReadyAddresses": [{"ip": "10.0.0.2", "targetRef": origin}], "ports": ports},
        ]);
        assert_eq!(read(ours.clone()), Ok(ours));
        let pod = json!({"kind": "Pod", "name": "web-0"});
        let antreas = json!([{"addresses": [{"ip": "10.0.0.1", "targetRef": pod}], "notReadyAddresses": [{"ip": "10.0.0.2"}], "ports": ports}]);
        assert_eq!(read(antreas), Ok(json!([{"addresses": [{"ip": "10.0.0.1"}], "ports": ports}])));
        assert!(read(json!([{"addresses": [{"ip": "10.0.0.1", "hostname": "a.b"}]}])).is_err());
    }
}
