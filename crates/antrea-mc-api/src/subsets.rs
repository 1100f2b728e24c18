//! A Service's endpoints, in the shape of core/v1 Endpoints.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::ServicePort;
use k8s_openapi::api::discovery::v1::EndpointPort;
use mc_core::model::{Backend, Port};
use serde::Deserialize;
use serde_json::{Value, json};

/// The most addresses times ports in one import. Planning slices takes memory for each such pair.
const MOST_PAIRS: usize = 200_000;

/// Each set of ports with its ready addresses, sorted and deduplicated. Antrea's member repeats
/// addresses thousands of times, so subsets can be compared only in this form.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subsets(BTreeMap<Vec<Port>, Vec<IpAddr>>);

/// One subset as it is stored.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Subset {
    addresses: Vec<Address>,
    ports: Vec<EndpointPort>,
}

#[derive(Deserialize)]
struct Address {
    ip: IpAddr,
}

impl Subsets {
    /// Validates and normalises the subsets of an export or import.
    ///
    /// # Errors
    ///
    /// If one has a port or an address that an API server would refuse in an EndpointSlice, or
    /// they are too many.
    pub fn read(subsets: Vec<Subset>) -> Result<Self, String> {
        let is_special = |ip: &IpAddr| mc_core::model::Address::try_from(*ip).is_err();
        let read = |Subset { addresses, ports }: Subset| {
            if let Some(Address { ip }) = addresses.iter().find(|address| is_special(&address.ip)) {
                return Err(format!("{ip} cannot be an endpoint"));
            }
            let ports = ports
                .iter()
                .map(Port::try_from)
                .collect::<Result<_, _>>()
                .map_err(|error| error.to_string())?;
            Ok((ports, addresses.into_iter().map(|address| address.ip).collect::<Vec<_>>()))
        };
        let subsets: Self = subsets.into_iter().map(read).collect::<Result<_, _>>()?;
        subsets.check_size().map(|()| subsets)
    }

    /// Checks that the subsets are small enough for a member to import.
    ///
    /// # Errors
    ///
    /// If they are too many.
    pub fn check_size(&self) -> Result<(), String> {
        let pairs: usize = self.iter().map(|(ports, ips)| ports.len() * ips.len()).sum();
        if pairs > MOST_PAIRS {
            return Err(format!("its addresses times its ports come to more than {MOST_PAIRS}"));
        }
        Ok(())
    }

    /// Each address, once for each set of ports that it has.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.0.values().flatten().copied()
    }

    /// These subsets with only the addresses that `keep` accepts.
    #[must_use]
    pub fn only(&self, keep: impl Fn(&IpAddr) -> bool) -> Self {
        self.iter().map(|(ports, ips)| (ports.clone(), ips.iter().copied().filter(&keep))).collect()
    }

    /// The union of these subsets and `others`.
    #[must_use]
    pub fn with(&self, others: &Self) -> Self {
        let both = self.iter().chain(others.iter());
        both.map(|(ports, ips)| (ports.clone(), ips.iter().copied())).collect()
    }

    /// Each set of ports, with its addresses.
    pub fn iter(&self) -> impl Iterator<Item = (&Vec<Port>, &Vec<IpAddr>)> {
        self.0.iter()
    }

    /// Each address with each of its ports, for a plan of EndpointSlices.
    pub fn backends(&self) -> Vec<(Backend, Port)> {
        let mut backends = Vec::new();
        for (ports, ips) in self.iter() {
            for backend in ips.iter().filter_map(|&ip| ip.try_into().ok()).map(Backend::ready) {
                backends.extend(ports.iter().map(|port| (backend.clone(), port.clone())));
            }
        }
        backends
    }

    /// Whether there is no address.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The subsets as JSON, in the form that exports and imports store.
    pub fn to_json(&self) -> Value {
        let subset = |(ports, ips): (&Vec<Port>, &Vec<IpAddr>)| {
            let addresses = ips.iter().map(|ip| json!({"ip": ip})).collect();
            Value::from_iter([("addresses", addresses), ("ports", ports_json(ports))])
        };
        self.iter().map(subset).collect()
    }
}

impl<Ips: IntoIterator<Item = IpAddr>> FromIterator<(Vec<Port>, Ips)> for Subsets {
    fn from_iter<All: IntoIterator<Item = (Vec<Port>, Ips)>>(all: All) -> Self {
        let mut subsets = BTreeMap::<_, Vec<_>>::new();
        for (mut ports, ips) in all {
            ports.sort();
            subsets.entry(ports).or_default().extend(ips);
        }
        subsets.retain(|_, ips| {
            ips.sort_unstable();
            ips.dedup();
            !ips.is_empty()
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
}
