//! Plans the HTTPS listeners of the external Gateway, which all Ingresses share with its owner.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use mc_core::ObjectKey;
use serde_json::{Value, json};

use super::Gateway;
use crate::names;
use crate::translate::covers;

/// The API's limit for a Gateway, and for a ListenerSet.
pub(crate) const MOST: usize = 64;

/// How the names of our listeners, and of net-gateway-api's, begin.
const PREFIX: &str = "kni-";

const NAMESPACE_LABEL: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Listener {
    pub name: String,
    /// Empty for any host.
    pub hostname: String,
    pub port: u16,
    pub protocol: String,
    pub secret: Option<ObjectKey>,
    /// The namespaces whose routes it takes, if it selects them by name.
    namespaces: BTreeSet<String>,
    /// The Gateway's namespace, if it takes routes from no other.
    only_from: Option<String>,
}

/// A host that needs HTTPS.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TlsHost {
    pub host: String,
    pub secret: ObjectKey,
    /// The wildcard of its certificate that covers it.
    pub wildcard: Option<String>,
}

/// What one Ingress asks of the Gateway.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Wanted {
    pub uid: String,
    pub hosts: Vec<TlsHost>,
}

/// Why a host gets no listener.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Refusal {
    Full,
    Taken { host: String, listener: String },
}

pub(crate) struct Plan {
    pub listeners: Vec<Listener>,
    pub refusals: BTreeMap<ObjectKey, Refusal>,
}

impl Listener {
    pub(crate) fn read(json: &Value, gateway_namespace: &str) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let certificate = &json["tls"]["certificateRefs"][0];
        let namespace = certificate["namespace"].as_str().unwrap_or(gateway_namespace);
        let selector = &json["allowedRoutes"]["namespaces"]["selector"];
        let listed = selector["matchExpressions"][0]["values"].as_array().into_iter().flatten();
        Self {
            name: text(&json["name"]),
            hostname: text(&json["hostname"]),
            port: json["port"].as_u64().and_then(|port| port.try_into().ok()).unwrap_or(0),
            protocol: text(&json["protocol"]),
            only_from: (json["allowedRoutes"]["namespaces"]["from"] == "Same")
                .then(|| gateway_namespace.to_owned()),
            secret: certificate["name"].as_str().map(|name| ObjectKey::new(namespace, name)),
            namespaces: listed
                .chain(selector["matchLabels"].get(NAMESPACE_LABEL))
                .map(text)
                .collect(),
        }
    }

    /// A listener for one host, as a ListenerSet has it.
    pub(super) fn for_host(name: String, wanted: &TlsHost, port: u16, namespace: &str) -> Self {
        Self {
            name,
            hostname: wanted.host.clone(),
            port,
            protocol: "HTTPS".to_owned(),
            secret: Some(wanted.secret.clone()),
            namespaces: [namespace.to_owned()].into(),
            only_from: None,
        }
    }

    pub(crate) fn manifest(&self) -> Value {
        let selector = match Vec::from_iter(&self.namespaces)[..] {
            [only] => json!({"matchLabels": {NAMESPACE_LABEL: only}}),
            _ => {
                json!({"matchExpressions": [{"key": NAMESPACE_LABEL, "operator": "In", "values": self.namespaces}]})
            }
        };
        let certificates = self.secret.iter().map(|ObjectKey { namespace, name }| {
            json!({"group": "", "kind": "Secret", "namespace": namespace, "name": name})
        });
        json!({
            "name": self.name,
            "hostname": self.hostname,
            "port": self.port,
            "protocol": self.protocol,
            "tls": {"mode": "Terminate", "certificateRefs": Vec::from_iter(certificates)},
            "allowedRoutes": {"namespaces": {"from": "Selector", "selector": selector}},
        })
    }

    /// What a ListenerSet's listener was made for.
    pub(crate) fn into_host(self) -> Option<TlsHost> {
        Some(TlsHost { host: self.hostname, secret: self.secret?, wildcard: None })
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.name.starts_with(PREFIX) && self.is_https()
    }

    pub(crate) fn is_https(&self) -> bool {
        self.protocol == "HTTPS"
    }

    pub(crate) fn takes(&self, host: &str) -> bool {
        self.covers(host) || covers(host, &self.hostname)
    }

    fn covers(&self, host: &str) -> bool {
        self.hostname.is_empty() || covers(&self.hostname, host)
    }

    pub(super) fn admits(&self, namespace: &str) -> bool {
        match self.is_ours() {
            true => self.namespaces.contains(namespace),
            false => self.only_from.as_ref().is_none_or(|only| only == namespace),
        }
    }

    /// Whether its certificate can be taken to name `host`. A listener's wildcard covers any number
    /// of labels, and a certificate's only one.
    pub(super) fn is_for(&self, host: &str) -> bool {
        !self.is_ours()
            || self.hostname == host
            || wildcard_of(host).is_some_and(|it| it == self.hostname)
    }

    fn presents(&self, wanted: &TlsHost) -> bool {
        self.secret.as_ref() == Some(&wanted.secret) && self.is_for(&wanted.host)
    }

    /// Whether both are ours, and it could serve the single host of `other` as well.
    fn can_replace(&self, other: &Self) -> bool {
        self.is_ours()
            && other.is_ours()
            && self.secret == other.secret
            && self.hostname != other.hostname
            && self.is_for(&other.hostname)
    }
}

impl Gateway {
    /// Whether it presents the certificate of `wanted`, for routes of `namespace`.
    pub(crate) fn serves(&self, wanted: &TlsHost, namespace: &str) -> bool {
        self.https_listener(&wanted.host)
            .is_some_and(|listener| listener.presents(wanted) && listener.admits(namespace))
    }

    /// The listener that gets the requests for `host` over HTTPS.
    pub(crate) fn https_listener(&self, host: &str) -> Option<&Listener> {
        closest(&self.listeners, host).map(|at| &self.listeners[at])
    }

    /// The listeners that a route for `host` over HTTPS names: its own, and one that may replace that.
    pub(super) fn https_listeners(&self, host: &str) -> impl Iterator<Item = &Listener> {
        let own = self.https_listener(host);
        own.into_iter().chain(
            self.listeners.iter().filter(move |it| own.is_some_and(|own| it.can_replace(own))),
        )
    }

    /// The port for new listeners: that of those we have, or else of the owner's.
    pub(crate) fn https_port(&self, configured: Option<u16>) -> u16 {
        let known = self.listeners.iter().filter(|it| it.is_https()).max_by_key(|it| it.is_ours());
        configured.or(known.map(|listener| listener.port)).unwrap_or(443)
    }
}

/// The name in a wildcard certificate that would cover `host`.
pub(super) fn wildcard_of(host: &str) -> Option<String> {
    host.split_once('.').map(|(_, parent)| format!("*.{parent}"))
}

fn position(listeners: &[Listener], hostname: &str) -> Option<usize> {
    listeners.iter().position(|listener| listener.is_https() && listener.hostname == hostname)
}

/// The HTTPS listener that a gateway would choose for `host`.
fn closest(listeners: &[Listener], host: &str) -> Option<usize> {
    let all = listeners.iter().enumerate().filter(|(_, it)| it.is_https() && it.covers(host));
    all.max_by_key(|(_, it)| (it.hostname == host, it.hostname.len())).map(|(at, _)| at)
}

/// The listeners that serve `wanted`. Those of others stay, and one of ours `keeps` a
/// namespace where an Ingress may need it that has not said what it wants.
pub(crate) fn plan(
    current: &[Listener],
    wanted: &BTreeMap<ObjectKey, Wanted>,
    keeps: impl Fn(&Listener, &str) -> bool,
    port: u16,
) -> Plan {
    let mut listeners = current.to_vec();
    for listener in listeners.iter_mut().filter(|listener| listener.is_ours()) {
        let kept = listener.namespaces.iter().filter(|namespace| keeps(listener, namespace));
        listener.namespaces = kept.cloned().collect();
        listener.port = port;
    }
    let all =
        wanted.iter().flat_map(|(key, it)| it.hosts.iter().map(move |host| (key, &it.uid, host)));
    // Whoever has a listener keeps it, before any is given out.
    let unserved =
        Vec::from_iter(all.clone().filter(|(key, _, host)| !join(&mut listeners, host, key)));
    listeners.retain(|listener| !listener.is_ours() || !listener.namespaces.is_empty());

    let mut refusals = BTreeMap::new();
    for (key, uid, host) in unserved {
        // Routes may name the host's own listener, so it outlives a change of certificate.
        let had_own =
            position(current, &host.host).is_some() && position(&listeners, &host.host).is_none();
        if !had_own && join(&mut listeners, host, key) {
            continue;
        }
        let mut new = Listener::for_host(String::new(), host, port, &key.namespace);
        if let Some(at) = position(&listeners, &host.host) {
            let (host, listener) = (host.host.clone(), listeners[at].name.clone());
            refusals.insert(key.clone(), Refusal::Taken { host, listener });
            continue;
        }
        if let Some(wildcard) =
            host.wildcard.as_ref().filter(|it| !had_own && is_free(&listeners, it))
        {
            new.hostname.clone_from(wildcard);
            if listeners.len() >= MOST && widen(&mut listeners, &new) {
                continue;
            }
        }
        if listeners.len() >= MOST && !make_room(&mut listeners, current) {
            refusals.entry(key.clone()).or_insert(Refusal::Full);
            // Until there is room, it stays on the listener that it shares, with the old certificate.
            let before = closest(current, &host.host).map(|at| &current[at]);
            if let Some(before) = before.filter(|it| it.is_ours() && it.admits(&key.namespace))
                && let Some(at) = position(&listeners, &before.hostname)
            {
                listeners[at].namespaces.insert(key.namespace.clone());
            }
            continue;
        }
        new.name = name(&new, uid, current, &listeners);
        listeners.push(new);
    }
    // A wildcard's listener also takes the routes of the hosts that it may have to take over.
    for (key, _, host) in all {
        let at = host.wildcard.as_ref().and_then(|wildcard| position(&listeners, wildcard));
        if let Some(at) = at.filter(|at| listeners[*at].is_ours() && listeners[*at].presents(host))
        {
            listeners[at].namespaces.insert(key.namespace.clone());
        }
    }
    Plan { listeners, refusals }
}

/// Removes one listener whose routes a wildcard's takes already, on the `current` Gateway.
fn make_room(listeners: &mut Vec<Listener>, current: &[Listener]) -> bool {
    let found = listeners.iter().enumerate().find_map(|(at, own)| {
        let heir = listeners.iter().position(|it| it.can_replace(own))?;
        let is_ready =
            |it: &Listener| it.can_replace(own) && it.namespaces.is_superset(&own.namespaces);
        current.iter().any(is_ready).then_some((at, heir))
    });
    let Some((at, heir)) = found else { return false };
    let namespaces = std::mem::take(&mut listeners[at].namespaces);
    listeners[heir].namespaces.extend(namespaces);
    listeners.remove(at);
    true
}

/// Whether a listener for `wildcard` would take no host from another.
fn is_free(listeners: &[Listener], wildcard: &str) -> bool {
    let is_broader = |it: &Listener| it.is_https() && it.covers(wildcard);
    position(listeners, wildcard).is_none()
        && !listeners.iter().any(|it| !it.is_ours() && is_broader(it))
}

/// Lets the Ingress `key` use the listener that has the host and its certificate, if there is one.
fn join(listeners: &mut [Listener], wanted: &TlsHost, key: &ObjectKey) -> bool {
    let listener = closest(listeners, &wanted.host).map(|at| &mut listeners[at]);
    let Some(listener) = listener.filter(|it| it.presents(wanted)) else { return false };
    if listener.is_ours() {
        listener.namespaces.insert(key.namespace.clone());
    }
    listener.admits(&key.namespace)
}

/// Gives the hosts of `wildcard` to a listener that has its certificate for a single one, if there is
/// such a listener. Its name and the other listeners stay, since routes may name them.
fn widen(listeners: &mut [Listener], wildcard: &Listener) -> bool {
    let named = Listener { name: PREFIX.to_owned(), ..wildcard.clone() };
    let Some(listener) = listeners.iter_mut().find(|it| named.can_replace(it)) else {
        return false;
    };
    listener.hostname.clone_from(&wildcard.hostname);
    listener.namespaces.extend(wildcard.namespaces.iter().cloned());
    true
}

/// Routes may name a listener, so one that replaces another keeps its name. An Ingress's first has
/// the name that net-gateway-api would give it.
fn name(new: &Listener, uid: &str, before: &[Listener], now: &[Listener]) -> String {
    let checksum = names::short_hash(&new.hostname);
    let earlier = position(before, &new.hostname).map(|at| before[at].name.clone());
    let plain = Some(format!("{PREFIX}{uid}")).filter(|plain| {
        !new.hostname.starts_with('*') && before.iter().chain(now).all(|it| it.name != *plain)
    });
    earlier.or(plain).unwrap_or_else(|| format!("{PREFIX}{checksum}"))
}
