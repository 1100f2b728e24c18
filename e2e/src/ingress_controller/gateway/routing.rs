//! From a connection and a request to a server, a route and an endpoint.

use std::net::SocketAddr;

use regex::Regex;
use serde_json::{Value, json};

use super::mesh::View;
use crate::ingress_controller::http::{Request, authority};
use crate::ingress_controller::items;
use crate::kinds;

/// A server of the Gateway `gateway`.
#[derive(Clone)]
pub(super) struct Server {
    pub gateway: String,
    pub spec: Value,
}

impl View {
    /// The servers on a `port` of the pod. One with TLS is dropped if an older one has one of its
    /// hosts.
    pub(super) fn servers(&self, port: u16) -> Vec<Server> {
        let gateways = self.all(kinds::GATEWAY).filter(|(_, gateway)| selects_us(gateway));
        let mut gateways = Vec::from_iter(gateways);
        gateways.sort_by_key(|&(_, gateway)| {
            ["creationTimestamp", "name", "namespace"].map(|it| gateway["metadata"][it].as_str())
        });
        let servers = gateways.into_iter().flat_map(|(key, gateway)| {
            items(&gateway["spec"]["servers"]).map(move |server| (key, server))
        });
        let here = servers.filter(|(_, server)| *self.pod_port(&server["port"]["number"]) == port);
        let mut kept = Vec::<Server>::new();
        for (key, server) in here {
            let taken = || kept.iter().flat_map(|older| items(&older.spec["hosts"]));
            let is_duplicate = taken().any(|host| items(&server["hosts"]).any(|it| it == host));
            if !is_duplicate || server["port"]["protocol"] != "HTTPS" {
                kept.push(Server { gateway: key.to_owned(), spec: server.clone() });
            }
        }
        kept
    }

    /// Translates a server's port `number` to the pod's port: the `targetPort` of a matching
    /// Service port, or else the number itself.
    fn pod_port<'a>(&'a self, number: &'a Value) -> &'a Value {
        let is_exempt = |service: &Value| {
            service["metadata"]["labels"]["experimental.istio.io/disable-gateway-port-translation"]
                == "true"
        };
        let services = self.all(kinds::SERVICE).map(|(_, service)| service);
        let ours = services.filter(|service| {
            selects_us(service)
                && service["metadata"]["namespace"] == self.namespace
                && !is_exempt(service)
        });
        let port = ours
            .flat_map(|service| items(&service["spec"]["ports"]))
            .find(|port| port["port"] == *number);
        port.map_or(number, |port| &port["targetPort"])
    }

    /// The first route that matches `request` on one of `servers`.
    pub(super) fn route(&self, servers: &[Server], request: &Request) -> Option<&Value> {
        let host = host_of(request);
        let is_here =
            |name: &Value| servers.iter().any(|server| *name == server.gateway && server.has(host));
        let routes_of = |(key, routes): (&str, &'_ Value)| {
            let is_us = |reader: &Value| {
                *reader == "*"
                    || *reader == self.namespace
                    || (*reader == "." && key.starts_with(&format!("{}/", self.namespace)))
            };
            let spec = &routes["spec"];
            let is_visible = spec.get("exportTo").is_none_or(|readers| items(readers).any(is_us));
            is_visible
                && items(&spec["gateways"]).any(is_here)
                && items(&spec["hosts"]).any(|pattern| covers(pattern, host))
        };
        let bound = self.all(kinds::VIRTUAL_SERVICE).filter(|&routes| routes_of(routes));
        bound.flat_map(|(_, routes)| items(&routes["spec"]["http"])).find(|route| {
            let applies = |matching: &Value| {
                matching.get("gateways").is_none_or(|names| items(names).any(is_here))
            };
            route.get("match").is_none_or(|any| {
                items(any).any(|matching| applies(matching) && matches(matching, request))
            })
        })
    }

    /// A ready endpoint of a route's `destination`, and whether its port's name asks for HTTP/2.
    pub(super) fn endpoint(&self, destination: &Value) -> Option<(SocketAddr, bool)> {
        let (name, namespace) =
            destination["host"].as_str()?.strip_suffix(".svc.cluster.local")?.split_once('.')?;
        let service = self.get(kinds::SERVICE, &format!("{namespace}/{name}"))?;
        let port = items(&service["spec"]["ports"])
            .find(|port| port["port"] == destination["port"]["number"])?;
        let is_its = |slice: &&Value| {
            slice["metadata"]["namespace"] == namespace
                && slice["metadata"]["labels"]["kubernetes.io/service-name"] == name
        };
        let addresses =
            self.all(kinds::SLICE).map(|(_, slice)| slice).filter(is_its).flat_map(|slice| {
                let number = items(&slice["ports"])
                    .find(|it| it["name"] == port["name"])
                    .and_then(|it| it["port"].as_u64());
                let ready = items(&slice["endpoints"])
                    .filter(|endpoint| endpoint["conditions"]["ready"] != false);
                ready.filter_map(move |it| {
                    Some(SocketAddr::new(
                        it["addresses"][0].as_str()?.parse().ok()?,
                        number?.try_into().ok()?,
                    ))
                })
            });
        Some((fastrand::choice(addresses.collect::<Vec<_>>())?, port["name"] == "http2"))
    }
}

impl Server {
    pub(super) fn has(&self, host: &str) -> bool {
        self.closeness(host).is_some()
    }

    /// The length of its longest host that covers `host`.
    fn closeness(&self, host: &str) -> Option<usize> {
        let covering = items(&self.spec["hosts"]).filter(|pattern| covers(pattern, host));
        covering.filter_map(|pattern| Some(pattern.as_str()?.trim_start_matches('*').len())).max()
    }
}

/// The most specific of `servers` for `host`.
pub(super) fn closest<'a>(servers: &'a [Server], host: &str) -> Option<&'a Server> {
    servers.iter().filter(|server| server.has(host)).max_by_key(|server| server.closeness(host))
}

pub(super) fn host_of(request: &Request) -> &str {
    authority(request).split(':').next().unwrap_or_default()
}

/// Picks one of a route's destinations by weight. A single destination needs no weight.
pub(super) fn pick(route: &Value) -> Option<&Value> {
    let lots = items(&route["route"])
        .flat_map(|split| (0..split["weight"].as_u64().unwrap_or(0)).map(move |_| split));
    fastrand::choice(lots.collect::<Vec<_>>()).or(route["route"].get(0))
}

fn selects_us(object: &Value) -> bool {
    object["spec"]["selector"] == json!({"istio": "ingressgateway"})
}

fn covers(pattern: &Value, host: &str) -> bool {
    pattern.as_str().is_some_and(|pattern| {
        pattern.strip_prefix('*').map_or(pattern == host, |end| host.ends_with(end))
    })
}

fn matches(matching: &Value, request: &Request) -> bool {
    let header = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
    let mut headers = matching["headers"].as_object().into_iter().flatten();
    fits(&matching["authority"], authority(request))
        && fits(&matching["uri"], request.uri().path())
        && headers.all(|(name, wanted)| header(name).is_some_and(|value| fits(wanted, value)))
}

fn fits(string_match: &Value, text: &str) -> bool {
    let is_whole =
        |pattern| Regex::new(&format!("^(?:{pattern})$")).is_ok_and(|regex| regex.is_match(text));
    string_match["exact"].as_str().is_none_or(|exact| text == exact)
        && string_match["prefix"].as_str().is_none_or(|prefix| text.starts_with(prefix))
        && string_match["regex"].as_str().is_none_or(is_whole)
}
