use std::fmt;
use std::str::FromStr;

use k8s_openapi::api::core::v1::ServicePort;
use k8s_openapi::api::discovery::v1::EndpointPort;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Serialize};

use super::InvalidValue;
use crate::names;

/// A port of a Service, a ServiceImport or an EndpointSlice.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Port {
    /// The name, which matches a Service's port to its slices' port. A sole port's may be empty.
    pub name: String,
    /// The transport protocol.
    pub protocol: Protocol,
    /// The port number.
    pub number: u16,
    /// The `targetPort` of a Service's port. Other ports have none.
    pub target: Option<TargetPort>,
    /// The protocol spoken over it, such as `http`.
    pub app_protocol: Option<Box<str>>,
}

/// A transport protocol.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    /// TCP, which Kubernetes assumes when none is given.
    #[default]
    Tcp,
    /// UDP.
    Udp,
    /// SCTP.
    Sctp,
}

/// A container port, by number or by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TargetPort {
    /// The same number on every pod.
    Number(u16),
    /// A name, which each pod may give another number.
    Name(String),
}

/// The ports that one Service can hold, sorted. Where two share a name, or a protocol and
/// number, the earlier wins. So does the earlier of a named and an unnamed port, because
/// Kubernetes lets a port go unnamed only when it is alone.
pub fn merge_ports<'a>(ports: impl IntoIterator<Item = &'a Port>) -> Vec<Port> {
    let mut merged: Vec<Port> = Vec::new();
    for port in ports {
        if !merged.iter().any(|kept| kept.clashes_with(port)) {
            merged.push(port.clone());
        }
    }
    merged.sort();
    merged
}

/// Whether two lists hold the same whole ports, names included, in any order.
pub fn same_ports(left: &[Port], right: &[Port]) -> bool {
    let count = |ports: &[Port], port| ports.iter().filter(|&other| other == port).count();
    left.len() == right.len() && left.iter().all(|port| count(left, port) == count(right, port))
}

impl Port {
    /// Stands for the port of an endpoint of a headless Service that has none. No slice shows it.
    pub const NONE: Self = Self {
        name: String::new(),
        protocol: Protocol::Tcp,
        number: 0,
        target: None,
        app_protocol: None,
    };

    /// A port without a target.
    ///
    /// # Errors
    ///
    /// If Kubernetes would refuse the name or the number.
    pub fn new(name: &str, protocol: Protocol, number: i32) -> Result<Self, InvalidValue> {
        if !name.is_empty() && !names::is_dns_label(name) {
            return Err(InvalidValue::new(name, "a port name: a lower-case DNS label"));
        }
        let (name, number) = (name.to_owned(), port_number(number)?);
        Ok(Self { name, protocol, number, target: None, app_protocol: None })
    }

    /// This port with `target`, which defaults to the port's own number as in the API server.
    pub fn with_target(self, target: Option<TargetPort>) -> Self {
        Self { target: target.or(Some(TargetPort::Number(self.number))), ..self }
    }

    /// This port as a ServiceImport or a slice shows it.
    pub fn without_target(&self) -> Self {
        Self { target: None, ..self.clone() }
    }

    /// This port with an application protocol, or without.
    pub fn with_app_protocol(self, app_protocol: Option<&str>) -> Self {
        Self { app_protocol: app_protocol.map(Into::into), ..self }
    }

    /// Only the name, the protocol and the number.
    pub fn bare(&self) -> Self {
        self.without_target().with_app_protocol(None)
    }

    /// Whether a client could not tell the two apart: they have one protocol and number.
    pub fn same_number(&self, other: &Self) -> bool {
        (self.protocol, self.number) == (other.protocol, other.number)
    }

    fn clashes_with(&self, other: &Self) -> bool {
        self.name == other.name
            || self.name.is_empty()
            || other.name.is_empty()
            || self.same_number(other)
    }
}

fn port_number(number: i32) -> Result<u16, InvalidValue> {
    u16::try_from(number)
        .ok()
        .filter(|&number| number != 0)
        .ok_or_else(|| InvalidValue::new(number, "a port number from 1 to 65535"))
}

fn protocol_or_default(text: Option<&str>) -> Result<Protocol, InvalidValue> {
    text.map_or(Ok(Protocol::default()), str::parse)
}

impl TryFrom<&ServicePort> for Port {
    type Error = InvalidValue;

    fn try_from(port: &ServicePort) -> Result<Self, InvalidValue> {
        let target = port.target_port.as_ref().map(|target| match target {
            IntOrString::Int(number) => port_number(*number).map(TargetPort::Number),
            IntOrString::String(text) => text.parse(),
        });
        let name = port.name.as_deref().unwrap_or_default();
        let protocol = protocol_or_default(port.protocol.as_deref())?;
        let plain = Self::new(name, protocol, port.port)?.with_target(target.transpose()?);
        Ok(plain.with_app_protocol(port.app_protocol.as_deref()))
    }
}

impl TryFrom<&EndpointPort> for Port {
    type Error = InvalidValue;

    fn try_from(port: &EndpointPort) -> Result<Self, InvalidValue> {
        let name = port.name.as_deref().unwrap_or_default();
        let protocol = protocol_or_default(port.protocol.as_deref())?;
        let plain = Self::new(name, protocol, port.port.unwrap_or(0))?;
        Ok(plain.with_app_protocol(port.app_protocol.as_deref()))
    }
}

impl From<&Port> for ServicePort {
    fn from(port: &Port) -> Self {
        Self {
            name: Some(port.name.clone()).filter(|name| !name.is_empty()),
            protocol: Some(port.protocol.to_string()),
            port: port.number.into(),
            target_port: port.target.as_ref().map(|target| match target {
                TargetPort::Number(number) => IntOrString::Int((*number).into()),
                TargetPort::Name(name) => IntOrString::String(name.clone()),
            }),
            app_protocol: port.app_protocol.clone().map(Into::into),
            ..Self::default()
        }
    }
}

impl From<&Port> for EndpointPort {
    fn from(port: &Port) -> Self {
        Self {
            name: Some(port.name.clone()),
            protocol: Some(port.protocol.to_string()),
            port: Some(port.number.into()),
            app_protocol: port.app_protocol.clone().map(Into::into),
        }
    }
}

impl FromStr for Protocol {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text {
            "TCP" | "" => Ok(Self::Tcp),
            "UDP" => Ok(Self::Udp),
            "SCTP" => Ok(Self::Sctp),
            _ => Err(InvalidValue::new(text, "TCP, UDP or SCTP")),
        }
    }
}

impl FromStr for TargetPort {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.parse() {
            Ok(number) => port_number(number).map(Self::Number),
            Err(_) if names::is_container_port_name(text) => Ok(Self::Name(text.to_owned())),
            Err(_) => Err(InvalidValue::new(text, "a port number or a container port's name")),
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

impl fmt::Display for TargetPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::ServiceImportPort;

    fn tcp(name: &str, number: i32) -> Port {
        Port::new(name, Protocol::Tcp, number).unwrap()
    }

    #[test]
    fn only_a_service_port_carries_the_target() {
        for (text, wire) in
            [("8053", IntOrString::Int(8053)), ("dns", IntOrString::String("dns".into()))]
        {
            let bare = Port::new("dns", Protocol::Udp, 53).unwrap().with_app_protocol(Some("dns"));
            let port = bare.clone().with_target(text.parse().ok());
            assert_eq!(ServicePort::from(&port).target_port, Some(wire));
            assert_eq!(Port::try_from(&ServicePort::from(&port)).as_ref(), Ok(&port));
            assert_eq!(Port::try_from(&ServiceImportPort::from(&port)).as_ref(), Ok(&bare));
            assert_eq!(Port::try_from(&EndpointPort::from(&port)).as_ref(), Ok(&bare));
        }
    }

    #[test]
    fn omitted_fields_take_the_api_servers_defaults() {
        let port = Port::try_from(&ServicePort { port: 80, ..ServicePort::default() }).unwrap();
        assert_eq!(port, Port { target: Some(TargetPort::Number(80)), ..tcp("", 80) });
    }

    #[test]
    fn ports_that_kubernetes_refuses_are_errors() {
        assert!(Port::try_from(&EndpointPort::default()).is_err());
        assert!(Port::new("http", Protocol::Tcp, 65536).is_err());
        assert!(Port::new("HTTP", Protocol::Tcp, 80).is_err());
        assert!("ICMP".parse::<Protocol>().is_err());
        for target in ["0", "-1", "70000", "two words"] {
            assert!(target.parse::<TargetPort>().is_err(), "{target}");
        }
    }

    #[test]
    fn merging_lets_the_earlier_port_win() {
        let udp = Port::new("b", Protocol::Udp, 80).unwrap();
        assert_eq!(merge_ports(&[udp.clone(), tcp("a", 80)]), [tcp("a", 80), udp]);
        assert_eq!(merge_ports(&[tcp("a", 81), tcp("a", 80)]), [tcp("a", 81)]);
        assert_eq!(merge_ports(&[tcp("b", 80), tcp("a", 80)]), [tcp("b", 80)]);
        assert_eq!(merge_ports(&[tcp("", 80), tcp("a", 81)]), [tcp("", 80)]);
        assert_eq!(merge_ports(&[tcp("a", 81), tcp("", 80)]), [tcp("a", 81)]);
    }

    #[test]
    fn comparison_ignores_order_but_not_names_or_repeats() {
        let (a, b) = (tcp("a", 80), tcp("b", 81));
        assert!(same_ports(&[a.clone(), b.clone()], &[b.clone(), a.clone()]));
        assert!(!same_ports(&[tcp("a", 80)], &[tcp("renamed", 80)]));
        assert!(!same_ports(&[a.clone(), a.clone(), b.clone()], &[a, b.clone(), b]));
    }
}
