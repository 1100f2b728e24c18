//! Which pods of a Gateway API's Gateway to ask, and on which ports.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use mc_runtime::cache::Cached;

use super::targets::{ProbeTarget, UNDER_WILDCARD, pods};
use super::{Slice, Strictness};
use crate::config::SharedGateway;
use crate::gateway_api::{Gateway, Request};
use crate::referents::{Service, ServicePort};

/// A configured Gateway, with its cached self, Service and EndpointSlices.
pub(crate) struct GatewayPods<'a> {
    pub configured: &'a SharedGateway,
    pub gateway: &'a Gateway,
    pub service: Option<Arc<Cached<Service>>>,
    pub slices: Vec<Arc<Cached<Slice>>>,
}

impl GatewayPods<'_> {
    /// Where to send `request`, or what is missing for that.
    pub(crate) fn targets(
        &self,
        request: &Request,
        strictness: Strictness,
    ) -> Result<Vec<ProbeTarget>, String> {
        self.targets_on(self.listener(request)?, request, strictness)
    }

    /// The same for a listener of our choice, given by whether it has TLS and by its port.
    pub(crate) fn targets_on(
        &self,
        (is_https, port): (bool, u16),
        request: &Request,
        strictness: Strictness,
    ) -> Result<Vec<ProbeTarget>, String> {
        let target = |(pod, address)| ProbeTarget {
            pod,
            address,
            is_https,
            wants_proxy_protocol: self.configured.wants_proxy_protocol,
            host: request.host.replace('*', UNDER_WILDCARD),
            server_port: port.into(),
            path: request.path.clone(),
            headers: request.headers.clone(),
            hash: request.hash.clone(),
            strictness,
        };
        Ok(self.addresses(is_https, port)?.into_iter().map(target).collect())
    }

    /// An address at which both this Gateway's listener on `port` and the `other`'s answer, or what
    /// is missing to tell.
    pub(crate) fn shared_address(&self, other: &Self, port: u16) -> Result<Option<String>, String> {
        // A pod's address cannot be compared with a Gateway's.
        if self.configured.service.is_none() || other.configured.service.is_none() {
            let (ours, theirs) = (self.own_address(port)?, other.own_address(port)?);
            return Ok((ours == theirs).then_some(ours));
        }
        let (ours, theirs) = (self.addresses(false, port)?, other.addresses(false, port)?);
        // Only Services that both have the listeners' port can lead it to two ports of one pod.
        let is_mapped = self.service_port(port).is_some() && other.service_port(port).is_some();
        let [ours, theirs] = [&ours, &theirs].map(|all| all.iter().map(|(_, it)| it.as_str()));
        let pod = |address: &str| address.parse::<SocketAddr>().ok().map(|it| it.ip());
        let mut shared = theirs.filter(|it| {
            ours.clone().any(|ours| ours == *it || !is_mapped && pod(ours) == pod(it))
        });
        Ok(shared.next().map(str::to_owned))
    }

    /// The port of the Service that has a listener's `port` as its own, or as its target.
    fn service_port(&self, port: u16) -> Option<&ServicePort> {
        Strictness::Strict.port(self.service.as_ref()?, &self.slices, port.into())
    }

    fn own_address(&self, port: u16) -> Result<String, String> {
        let missing = || format!("the Gateway {} has no address", self.configured.key);
        let host = self.gateway.address.as_ref().ok_or_else(missing)?;
        Ok(match host.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, port).to_string(),
            Err(_) => format!("{host}:{port}"),
        })
    }

    /// Whether the listener for `request` has TLS, and its port. One without is preferred.
    fn listener(&self, request: &Request) -> Result<(bool, u16), String> {
        let all = self.gateway.listeners.iter().filter(|it| it.takes(&request.host));
        let usable =
            all.filter(|it| it.is_https() || it.protocol == "HTTP" && !request.needs_https);
        match usable.max_by_key(|it| (!it.is_https(), it.hostname.len())) {
            Some(listener) => Ok((listener.is_https(), listener.port)),
            // It is in a ListenerSet.
            None if request.needs_https => {
                Ok((true, self.gateway.https_port(self.configured.https_port)))
            }
            None => Err(format!(
                "no listener of the Gateway {} takes {}",
                self.configured.key, request.host
            )),
        }
    }

    /// What to call each place to probe, and its address.
    pub(crate) fn addresses(
        &self,
        is_https: bool,
        port: u16,
    ) -> Result<Vec<(String, String)>, String> {
        let gateway = &self.configured.key;
        let Some(key) = &self.configured.service else {
            return Ok(vec![(format!("the Gateway {gateway}"), self.own_address(port)?)]);
        };
        let service =
            self.service.as_ref().ok_or(format!("the gateway's Service {key} does not exist"))?;
        // Implementations name the ports alike, where a Service's numbers differ from the listeners'.
        let names: &[&str] =
            if is_https { &["https", "https-443"] } else { &["http", "http2", "http-80"] };
        let by_name =
            || service.ports.iter().find(|it: &&ServicePort| names.contains(&it.name.as_str()));
        let found = self.service_port(port).or_else(by_name);
        let found = found.ok_or(format!(
            "the gateway's Service {key} has no port for the listener's port {port}"
        ))?;
        let all = Vec::from_iter(pods(service, found, &self.slices));
        Some(all)
            .filter(|all| !all.is_empty())
            .ok_or(format!("the gateway's Service {key} has no ready pod"))
    }
}
