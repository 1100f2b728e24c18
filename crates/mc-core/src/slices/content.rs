use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::discovery::v1::{
    Endpoint, EndpointConditions, EndpointHints, EndpointPort, EndpointSlice, ForZone,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;

use crate::model::{Backend, IpFamily, Port, State};
use crate::names::is_label_value;

/// Once a slice has this many addresses, only the first of each further endpoint is kept.
const MOST_ADDRESSES: usize = 1000;

impl Backend {
    fn to_endpoint(&self, target: Option<&ObjectReference>) -> Endpoint {
        let (serving, terminating) = match self.state {
            State::Running => (self.ready, false),
            State::Draining => (true, true),
            State::Stopped => (false, true),
            State::Standby => (true, false),
        };
        let conditions = EndpointConditions {
            ready: Some(self.ready),
            serving: Some(serving),
            terminating: Some(terminating),
        };
        Endpoint {
            addresses: vec![self.address.to_string()],
            conditions: Some(conditions),
            zone: self.zone.clone().map(Into::into),
            hints: self.is_hinted.then(|| hints(self.zone.as_deref())),
            hostname: self.hostname.clone(),
            node_name: self.node_name.clone(),
            target_ref: target.cloned(),
            ..Endpoint::default()
        }
    }
}

/// A proxy ignores all hints if one ready endpoint has none, so one without a zone gets a made-up
/// zone, and is used only by clients whose own zone has no endpoint.
fn hints(zone: Option<&str>) -> EndpointHints {
    let zone = ForZone { name: zone.unwrap_or("unknown").to_owned() };
    EndpointHints { for_zones: Some(vec![zone]), ..Default::default() }
}

fn state(conditions: &EndpointConditions) -> State {
    match (conditions.terminating, conditions.serving, conditions.ready) {
        (Some(true), Some(false), _) => State::Stopped,
        (Some(true), ..) => State::Draining,
        (_, Some(true), Some(false)) => State::Standby,
        _ => State::Running,
    }
}

/// What an EndpointSlice says: each of `backends` listens on each of `ports`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SliceContent {
    /// The slice's `addressType`, which can never change.
    pub family: IpFamily,
    /// The ports, sorted.
    pub ports: Vec<Port>,
    /// The addresses, sorted.
    pub backends: Vec<Backend>,
}

/// The fields of an EndpointSlice that make its [`SliceContent`], for decoding.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SliceFields {
    address_type: String,
    ports: Option<Vec<EndpointPort>>,
    endpoints: Option<Vec<Endpoint>>,
}

impl SliceFields {
    /// `None` for a slice of host names (`FQDN`). A port without a number and an address
    /// that no pod can have are left out, and an unset `ready` means ready.
    pub fn into_content(self) -> Option<SliceContent> {
        let family = self.address_type.parse().ok()?;
        let ports = self.ports.iter().flatten();
        let mut ports: Vec<Port> = ports.filter_map(|port| port.try_into().ok()).collect();
        let mut backends = Vec::new();
        for endpoint in self.endpoints.unwrap_or_default() {
            let conditions = endpoint.conditions.unwrap_or_default();
            // A hint takes only such a name.
            let zone = endpoint.zone.as_deref().filter(|zone| is_label_value(zone));
            let addresses = endpoint.addresses.iter().filter_map(|text| text.parse().ok());
            // Kubernetes uses only an endpoint's first address, but allows a hundred.
            let addresses = addresses.take(MOST_ADDRESSES.saturating_sub(backends.len()).max(1));
            backends.extend(addresses.map(|address| Backend {
                address,
                ready: conditions.ready.unwrap_or(true),
                state: state(&conditions),
                zone: zone.map(Into::into),
                is_hinted: endpoint.hints.as_ref().is_some_and(|own| *own == hints(zone)),
                hostname: endpoint.hostname.clone(),
                node_name: endpoint.node_name.clone(),
            }));
        }
        ports.sort();
        backends.sort();
        Some(SliceContent { family, ports, backends })
    }
}

impl SliceContent {
    /// The EndpointSlice with this content, each endpoint's `targetRef` being `target`.
    pub fn to_slice(
        &self,
        metadata: ObjectMeta,
        target: Option<&ObjectReference>,
    ) -> EndpointSlice {
        let endpoints: Vec<_> = self.backends.iter().map(|b| b.to_endpoint(target)).collect();
        EndpointSlice {
            metadata,
            address_type: self.family.as_str().to_owned(),
            ports: Some(self.ports.iter().map(Into::into).collect()),
            endpoints,
        }
    }
}
