//! An endpoint as an instance, in the format of AWS's controller.

use std::fmt::Write;

use mc_core::model::{Address, Endpoint, InvalidValue, IpFamily, Port, State, TargetPort};
use mc_core::names;
use mc_core::slices::Backend;

use super::InstanceId;
use super::attributes::{Attributes, blame, from_pairs, number, parsed, text};
use super::ownership::{
    CLUSTERSET_ID, FORMAT, check_version, has_our_header, our_header, owner, shared_header,
};

const IPV4: &str = "AWS_INSTANCE_IPV4";
const IPV6: &str = "AWS_INSTANCE_IPV6";
const TARGET_PORT: &str = "SERVICE_TARGET_PORT";
const SERVICE_TYPE: &str = "SERVICE_TYPE";
const READY: &str = "READY";
const EXPORTED_AT: &str = "SERVICE_EXPORT_CREATION_TIMESTAMP";
const HOSTNAME: &str = "HOSTNAME";
const NODE_NAME: &str = "NODENAME";
/// Written for people and never read, so a takeover or an upgrade rewrites nothing.
const CONTROLLER: &str = "K8S_CONTROLLER";

// Version 2 adds these keys, which other readers ignore. They are absent where they say nothing.
const ZONE: &str = "MCS_V2_ZONE";
const SERVING: &str = "MCS_V2_SERVING";
const TERMINATING: &str = "MCS_V2_TERMINATING";

/// The format of an endpoint without a port, which a reader of version 1 must skip.
const PORTLESS_FORMAT: &str = "2";

/// The keys of a port's name, protocol and number.
type PortKeys = [&'static str; 3];
const ENDPOINT_PORT: PortKeys = ["ENDPOINT_PORT_NAME", "ENDPOINT_PROTOCOL", "AWS_INSTANCE_PORT"];
const SERVICE_PORT: PortKeys = ["SERVICE_PORT_NAME", "SERVICE_PROTOCOL", "SERVICE_PORT"];

/// Which importers find an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Audience {
    Everyone,
    /// Only this operator. AWS's controller would mishandle the instance, or has no use for it.
    OnlyUs,
}

impl Audience {
    pub(crate) fn of(attributes: &Attributes) -> Self {
        if attributes.contains_key(CLUSTERSET_ID) { Self::Everyone } else { Self::OnlyUs }
    }
}

/// The instance id of one port of one address. Importers treat ids as opaque.
pub(crate) fn endpoint_id(address: &Address, port: &Port) -> String {
    let protocol = port.protocol.to_string().to_lowercase();
    format!("{protocol}-{}-{}", address.to_string().replace(['.', ':'], "_"), port.number)
}

/// A hash of one cluster's endpoints of a service, which must come in the order of their ids.
pub(crate) fn endpoints_digest<'a>(
    endpoints: impl IntoIterator<Item = (&'a InstanceId, &'a Endpoint)>,
) -> String {
    let mut text = String::new();
    for (id, endpoint) in endpoints {
        let mut body = Vec::from_iter(body(endpoint));
        body.sort_unstable();
        let _ = writeln!(text, "{}", id.as_str());
        for (key, value) in body {
            let _ = writeln!(text, "{key}={value}");
        }
    }
    names::digest(&text)
}

/// Like [`endpoints_digest`], over what version 2 adds. `None` if no endpoint has any of that.
pub(crate) fn additions_digest<'a>(
    endpoints: impl IntoIterator<Item = (&'a InstanceId, &'a Endpoint)>,
) -> Option<String> {
    let mut text = String::new();
    for (id, endpoint) in endpoints {
        for (key, value) in additions(&endpoint.backend) {
            let _ = writeln!(text, "{} {key}={value}", id.as_str());
        }
    }
    (!text.is_empty()).then(|| names::digest(&text))
}

/// In the order of their keys.
fn additions(backend: &Backend) -> Vec<(&'static str, String)> {
    let mut all = Vec::new();
    if matches!(backend.state, State::Draining | State::Stopped) {
        all.push((SERVING, (backend.state == State::Draining).to_string()));
        all.push((TERMINATING, true.to_string()));
    }
    all.extend(backend.zone.as_deref().map(|zone| (ZONE, zone.to_owned())));
    all
}

pub(super) fn write(endpoint: &Endpoint, audience: Audience) -> Attributes {
    let header = match audience {
        Audience::Everyone => shared_header(&endpoint.owner),
        Audience::OnlyUs => our_header(&endpoint.owner),
    };
    let controller = concat!(env!("CARGO_PKG_NAME"), " ", env!("CARGO_PKG_VERSION")).to_owned();
    let format =
        (endpoint.endpoint_port == Port::NONE).then(|| (FORMAT, PORTLESS_FORMAT.to_owned()));
    let pairs = header.into_iter().chain(format).chain(body(endpoint));
    from_pairs(pairs.chain(additions(&endpoint.backend)).chain([(CONTROLLER, controller)]))
}

/// Empty values are written too: AWS's controller skips an instance that lacks a key.
fn body(endpoint: &Endpoint) -> impl Iterator<Item = (&'static str, String)> {
    let Endpoint { backend, endpoint_port, service_port, .. } = endpoint;
    let address_key = match backend.address.family() {
        IpFamily::V4 => IPV4,
        IpFamily::V6 => IPV6,
    };
    let port = |[name, protocol, number]: PortKeys, port: &Port| {
        let values = [port.name.clone(), port.protocol.to_string(), port.number.to_string()];
        [name, protocol, number].into_iter().zip(values)
    };
    let rest = [
        (address_key, backend.address.to_string()),
        (TARGET_PORT, service_port.target.as_ref().map(ToString::to_string).unwrap_or_default()),
        (SERVICE_TYPE, endpoint.service_type.as_str().to_owned()),
        (READY, backend.ready.to_string()),
        (EXPORTED_AT, endpoint.exported_at.to_string()),
        (HOSTNAME, backend.hostname.clone().unwrap_or_default()),
        (NODE_NAME, backend.node_name.clone().unwrap_or_default()),
    ];
    port(ENDPOINT_PORT, endpoint_port).chain(port(SERVICE_PORT, service_port)).chain(rest)
}

/// Refuses whatever the API server would, since one such value would block a whole slice.
pub(super) fn read(attributes: &Attributes) -> Result<Endpoint, String> {
    let is = |key, value| attributes.get(key).is_some_and(|found| found == value);
    let is_portless = has_our_header(attributes) && is(FORMAT, PORTLESS_FORMAT);
    if has_our_header(attributes) && !is_portless {
        check_version(attributes)?;
    }
    let backend = Backend {
        address: address(attributes)?,
        ready: ready(attributes)?,
        hostname: optional_name(attributes, HOSTNAME, names::is_dns_label)?,
        node_name: optional_name(attributes, NODE_NAME, names::is_dns_subdomain)?,
        zone: optional_name(attributes, ZONE, names::is_label_value)?.map(Into::into),
        state: match (is(TERMINATING, "true"), is(SERVING, "true")) {
            (false, _) => State::Running,
            (true, true) => State::Draining,
            (true, false) => State::Stopped,
        },
        is_hinted: false,
    };
    let target: Option<TargetPort> = match text(attributes, TARGET_PORT)? {
        "" | "0" => None,
        _ => Some(parsed(attributes, TARGET_PORT)?),
    };
    let (endpoint_port, service_port) = match is_portless {
        true if is(ENDPOINT_PORT[2], "0") => (Port::NONE, Port::NONE),
        true => return Err(format!("{FORMAT} 2 is only for the port 0")),
        false => {
            (port(attributes, ENDPOINT_PORT)?, port(attributes, SERVICE_PORT)?.with_target(target))
        }
    };
    Ok(Endpoint {
        owner: owner(attributes)?,
        backend,
        endpoint_port,
        service_port,
        service_type: text(attributes, SERVICE_TYPE)?.into(),
        exported_at: number(attributes, EXPORTED_AT)?,
    })
}

fn address(attributes: &Attributes) -> Result<Address, String> {
    let key = [IPV4, IPV6].into_iter().find(|key| attributes.contains_key(*key));
    parsed(attributes, key.ok_or_else(|| format!("{IPV4} and {IPV6} are both missing"))?)
}

fn port(attributes: &Attributes, [name, protocol, port]: PortKeys) -> Result<Port, String> {
    Port::new(text(attributes, name)?, parsed(attributes, protocol)?, number(attributes, port)?)
        .map_err(|error| format!("{name} or {port}: {error}"))
}

fn ready(attributes: &Attributes) -> Result<bool, String> {
    match text(attributes, READY)? {
        "true" | "True" | "TRUE" | "t" | "T" | "1" => Ok(true),
        "false" | "False" | "FALSE" | "f" | "F" | "0" => Ok(false),
        other => Err(blame(READY)(InvalidValue::new(other, "true or false"))),
    }
}

fn optional_name(
    attributes: &Attributes,
    key: &str,
    is_legal: fn(&str) -> bool,
) -> Result<Option<String>, String> {
    match attributes.get(key).filter(|name| !name.is_empty()) {
        Some(name) if !is_legal(name) => Err(blame(key)(InvalidValue::new(name, "a DNS name"))),
        name => Ok(name.cloned()),
    }
}

#[cfg(test)]
mod tests {
    use mc_core::model::Protocol;

    use super::*;
    use crate::fixtures::{attributes, endpoint, endpoint_instance};

    fn wire(changes: &[(&str, &str)]) -> Attributes {
        let usual = [
            ("AWS_INSTANCE_IPV4", "10.0.0.1"),
            ("AWS_INSTANCE_PORT", "8080"),
            ("ENDPOINT_PORT_NAME", "http"),
            ("ENDPOINT_PROTOCOL", "TCP"),
            ("SERVICE_PORT", "80"),
            ("SERVICE_PORT_NAME", "http"),
            ("SERVICE_PROTOCOL", "TCP"),
            ("SERVICE_TARGET_PORT", "8080"),
            ("SERVICE_TYPE", "ClusterSetIP"),
            ("CLUSTER_ID", "east"),
            ("CLUSTERSET_ID", "set"),
            ("READY", "true"),
            ("SERVICE_EXPORT_CREATION_TIMESTAMP", "1000"),
            ("HOSTNAME", ""),
            ("NODENAME", ""),
        ];
        attributes(&[&usual, changes].concat())
    }

    #[test]
    fn ids_are_those_of_existing_instances() {
        let id = |address: &str, protocol, number| {
            endpoint_id(&address.parse().unwrap(), &Port::new("", protocol, number).unwrap())
        };
        assert_eq!(id("192.168.0.1", Protocol::Tcp, 80), "tcp-192_168_0_1-80");
        assert_eq!(id("2001:db8::1", Protocol::Udp, 53), "udp-2001_db8__1-53");
        assert_eq!(
            id("2001:0db8:0001:0000:0000:0ab9:C0A8:0102", Protocol::Tcp, 80),
            "tcp-2001_0db8_0001_0000_0000_0ab9_C0A8_0102-80"
        );
    }

    #[test]
    fn every_key_is_written_even_if_empty() {
        let mut written = write(&endpoint("east", "10.0.0.1"), Audience::Everyone);
        assert!(written.remove("K8S_CONTROLLER").unwrap().starts_with("cloudmap-mcs "));
        assert_eq!(written, wire(&[]));
    }

    #[test]
    fn what_is_written_reads_back() {
        let mut endpoint = endpoint("east", "fd00::1");
        endpoint.backend.hostname = Some("web-0".into());
        endpoint.backend.node_name = Some("node.example".into());
        endpoint.service_port.target = Some(TargetPort::Name("web".into()));
        for audience in [Audience::Everyone, Audience::OnlyUs] {
            let written = write(&endpoint, audience);
            assert_eq!(written["AWS_INSTANCE_IPV6"], "fd00::1");
            assert_eq!((read(&written), Audience::of(&written)), (Ok(endpoint.clone()), audience));
        }
    }

    #[test]
    fn version_1_hides_an_endpoint_by_renaming_one_key() {
        let mut hidden = wire(&[("MCS_FORMAT", "1"), ("MCS_CLUSTERSET", "set")]);
        hidden.remove("CLUSTERSET_ID");
        let mut written = write(&endpoint("east", "10.0.0.1"), Audience::OnlyUs);
        written.remove("K8S_CONTROLLER");
        assert_eq!(written, hidden);
        hidden.insert("MCS_FORMAT".into(), "2".into());
        assert!(read(&hidden).unwrap_err().starts_with("MCS_FORMAT"));
    }

    #[test]
    fn the_digest_is_that_of_existing_records() {
        let endpoint = endpoint("east", "10.0.0.1");
        let (id, _) = endpoint_instance(endpoint.clone());
        let digest = endpoints_digest([(&id, &endpoint)]);
        assert_eq!(digest, "43e1ooe0smuuaef3812qprb1tbjvbruaucfdvkq159t6jis4c7rg");
    }

    #[test]
    fn other_writers_spellings_mean_the_same() {
        let mut attributes = wire(&[
            ("READY", "T"),
            ("AWS_INSTANCE_IPV6", "fd00::1"),
            ("K8S_CONTROLLER", "aws-cloud-map-mcs-controller-for-k8s 0.0.1 (abcd)"),
            ("TEAM", "payments"),
        ]);
        attributes.retain(|key, _| key != "HOSTNAME" && key != "NODENAME");
        assert_eq!(read(&attributes), Ok(endpoint("east", "10.0.0.1")));
    }

    #[test]
    fn a_missing_or_bad_attribute_is_named() {
        for key in wire(&[]).into_keys() {
            let problem = read(&wire(&[(&key, "?! ")])).err();
            assert_eq!(problem.is_some_and(|p| p.contains(&key)), key != "SERVICE_TYPE", "{key}");

            let mut without = wire(&[]);
            without.remove(&key);
            let required = key != "HOSTNAME" && key != "NODENAME";
            assert_eq!(read(&without).is_err_and(|p| p.contains(&key)), required, "{key}");
        }
        assert!(read(&wire(&[("SERVICE_PORT", "0")])).is_err());
    }
}
