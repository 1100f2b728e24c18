//! Which pods to ask, on which ports, and for what.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use clap::ValueEnum;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cached, Meta, Projection};
use serde::Deserialize;

use crate::api::{HttpOption, Path, Strings, Visibility};
use crate::children::{CachedGateway, Server};
use crate::referents::{Service, ServicePort};
use crate::translate::{Children, GatewayRef, Translation, covers, expand};

/// What takes the place of a host's `*` in a probe.
pub(super) const UNDER_WILDCARD: &str = "knative-ingress-probe";

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Strictness {
    /// Every ready pod of every Gateway that the routes use, and each must have one
    Strict,
    /// As net-istio: only configured Gateways whose Service has their selector as labels, and no
    /// pods will do
    Lax,
}

/// A gateway to probe, with its cached Gateway, Service and EndpointSlices.
pub(crate) struct ProbeInput {
    pub gateway_ref: GatewayRef,
    pub gateway: Option<Arc<Cached<CachedGateway>>>,
    pub service: Option<Arc<Cached<Service>>>,
    pub slices: Vec<Arc<Cached<Slice>>>,
}

/// One port of one pod, and the request to send it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ProbeTarget {
    /// What messages call it.
    pub(super) pod: String,
    /// A host and a port.
    pub address: String,
    pub(super) is_https: bool,
    pub(super) wants_proxy_protocol: bool,
    pub(super) host: String,
    pub(super) server_port: i32,
    pub(super) path: String,
    pub(super) headers: Strings,
    pub(super) hash: String,
    pub(super) strictness: Strictness,
}

/// The ports and the ready pods of an EndpointSlice.
#[derive(Clone, PartialEq)]
pub(crate) struct Slice {
    ports: Vec<(String, u16)>,
    pods: Vec<(String, IpAddr)>,
}

#[derive(Deserialize)]
pub(crate) struct SliceBody {
    ports: Option<Vec<EndpointPort>>,
    endpoints: Option<Vec<Endpoint>>,
}

impl Projection for Slice {
    type Body = SliceBody;
    type Index = ObjectKey;

    fn project(meta: Meta, body: SliceBody) -> anyhow::Result<Self> {
        let port =
            |port: EndpointPort| Some((port.name.unwrap_or_default(), port.port?.try_into().ok()?));
        let pod = |endpoint: Endpoint| {
            let is_ready = endpoint.conditions.and_then(|it| it.ready).unwrap_or(true);
            let address: IpAddr = endpoint.addresses.first()?.parse().ok().filter(|_| is_ready)?;
            let name =
                endpoint.target_ref.and_then(|pod| pod.name).unwrap_or_else(|| address.to_string());
            Some((format!("{}/{name}", meta.namespace), address))
        };
        Ok(Self {
            ports: body.ports.into_iter().flatten().filter_map(port).collect(),
            pods: body.endpoints.into_iter().flatten().filter_map(pod).collect(),
        })
    }
}

impl Strictness {
    pub(crate) fn gateway_refs(
        self,
        translation: &Translation,
        children: &Children,
    ) -> Vec<GatewayRef> {
        if self == Self::Strict {
            return children.gateway_refs.clone();
        }
        // The plain HTTP server of an Ingress's own Gateway shares the configured Gateway's port.
        let has_plain = translation.ingress.spec.http_option != HttpOption::Unset;
        let sides = [Visibility::Public, Visibility::ClusterLocal];
        let mut configured = sides.map(|side| translation.configured_gateway_refs(side)).concat();
        configured.retain(|gateway_ref| has_plain || children.gateway_refs.contains(gateway_ref));
        configured
    }

    /// Everything to probe, or what is missing for that.
    pub(crate) fn targets(
        self,
        translation: &Translation,
        hash: &str,
        probe_inputs: &[ProbeInput],
    ) -> Result<BTreeSet<ProbeTarget>, String> {
        let mut targets = BTreeSet::new();
        for ProbeInput { gateway_ref, gateway, service, slices } in probe_inputs {
            let key = &gateway_ref.gateway;
            let gateway =
                gateway.as_ref().ok_or_else(|| format!("the Gateway {key} does not exist"))?;
            let Some(service) = self.service(gateway_ref, gateway, service.as_deref(), slices)?
            else {
                continue;
            };
            let open = Vec::from_iter(
                gateway.servers.iter().filter_map(|server| Some((server, is_https(server)?))),
            );
            let usable = Vec::from_iter(open.iter().filter_map(|&(server, is_https)| {
                let mut hosts =
                    translation.ingress.rules(gateway_ref.side).flat_map(|rule| &rule.hosts);
                let port = self
                    .port(service, slices, server.port.number)
                    .filter(|_| hosts.any(|host| has_host(server, host)))?;
                Some((server, is_https, port))
            }));
            if self == Self::Strict && usable.is_empty() && !open.is_empty() {
                let service = &gateway_ref.service;
                return Err(format!(
                    "no server of the Gateway {key} has both one of these hosts and a port of the Service {service}"
                ));
            }
            let mut seen = BTreeSet::new();
            for (server, is_https, port) in usable {
                let Some((host, path, route)) = request(translation, gateway_ref.side, server)
                else {
                    if self == Self::Lax {
                        continue;
                    }
                    return Err("no path was found that matches a `path`, so none can be probed; begin one with / or set probing=lax".to_owned());
                };
                // Each certificate may fail by itself.
                if !seen.insert((is_https, server.port.number, &server.tls.credential_name)) {
                    continue;
                }
                targets.extend(pods(service, port, slices).map(|(pod, address)| ProbeTarget {
                    pod,
                    wants_proxy_protocol: false,
                    address,
                    is_https,
                    host: host.replace('*', UNDER_WILDCARD),
                    server_port: server.port.number,
                    path: path.clone(),
                    headers: route.exact_headers(),
                    hash: hash.to_owned(),
                    strictness: self,
                }));
            }
        }
        Ok(targets)
    }

    /// The Service whose pods are to be probed, if any are.
    fn service<'a>(
        self,
        gateway_ref: &GatewayRef,
        gateway: &CachedGateway,
        service: Option<&'a Cached<Service>>,
        slices: &[Arc<Cached<Slice>>],
    ) -> Result<Option<&'a Service>, String> {
        let (key, service) = (&gateway_ref.service, service.map(|service| &service.value));
        if self == Self::Lax {
            let is_labelled = |service: &&Service| {
                gateway.selector.iter().all(|(name, value)| service.labels.get(name) == Some(value))
            };
            return Ok(service.filter(is_labelled));
        }
        match service {
            None => Err(format!("the gateway's Service {key} does not exist")),
            Some(_) if slices.iter().all(|slice| slice.pods.is_empty()) => {
                Err(format!("the gateway's Service {key} has no ready pod"))
            }
            found => Ok(found),
        }
    }

    /// The Service port for a server's or a listener's port `number`. That is a port of the
    /// Service, or failing that a port of the pod.
    pub(super) fn port<'a>(
        self,
        service: &'a Service,
        slices: &[Arc<Cached<Slice>>],
        number: i32,
    ) -> Option<&'a ServicePort> {
        let leads_there = |port: &&ServicePort| {
            // If `targetPort` is a name, only the slices have its number.
            let mut of_pods = slices.iter().flat_map(|slice| &slice.ports);
            let by_name =
                of_pods.any(|(name, target)| *name == port.name && i32::from(*target) == number);
            self == Self::Strict && (by_name || port.target_port == Some(IntOrString::Int(number)))
        };
        service
            .ports
            .iter()
            .find(|port| port.port == number)
            .or_else(|| service.ports.iter().find(leads_there))
    }
}

/// Whether to probe `server` over HTTPS. `None` if a probe cannot reach its routes, as with a
/// redirect or a required client certificate.
fn is_https(server: &Server) -> Option<bool> {
    match (&*server.port.protocol.to_ascii_uppercase(), &*server.tls.mode) {
        ("HTTP" | "HTTP2", _) if !server.tls.https_redirect => Some(false),
        ("HTTPS", "SIMPLE" | "OPTIONAL_MUTUAL") => Some(true),
        _ => None,
    }
}

/// The host, request path and route with which to probe `server`. The most general route is chosen.
fn request<'a>(
    translation: &Translation<'a>,
    side: Visibility,
    server: &Server,
) -> Option<(&'a str, String, &'a Path)> {
    let ingress = translation.ingress;
    let candidates = ingress.rules(side).flat_map(|rule| {
        let host = expand(&rule.hosts, &translation.config.settings.domain)
            .into_iter()
            .find(|host| has_host(server, host));
        rule.http.paths.iter().filter_map(move |route| {
            Some((host?, ingress.accessor().example_of(&route.path)?, route))
        })
    });
    candidates.min_by_key(|(host, path, route)| (route.headers.len(), path.len(), *host))
}

fn has_host(server: &Server, host: &str) -> bool {
    let mut patterns = server.hosts.iter().filter_map(|pattern| pattern.rsplit('/').next());
    patterns.any(|pattern| covers(pattern, host))
}

/// Each ready pod once, though a Service of two families lists it twice.
pub(super) fn pods<'a>(
    service: &Service,
    port: &'a ServicePort,
    slices: &'a [Arc<Cached<Slice>>],
) -> impl Iterator<Item = (String, String)> {
    let wants_v6 = service.ip_families.first().map(|family| family == "IPv6");
    slices.iter().flat_map(move |slice| {
        let number =
            slice.ports.iter().find(|(name, _)| *name == port.name).map(|(_, number)| *number);
        let pods =
            slice.pods.iter().filter(move |(_, ip)| wants_v6.is_none_or(|v6| v6 == ip.is_ipv6()));
        pods.filter_map(move |(pod, ip)| {
            Some((format!("pod {pod}"), SocketAddr::new(*ip, number?).to_string()))
        })
    })
}

impl fmt::Display for ProbeTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pod, address, host, path, .. } = self;
        let scheme = if self.is_https { "https" } else { "http" };
        write!(f, "{pod} at {address}, asked for {scheme}://{host}{path}")
    }
}
