//! Plans the HTTPS listeners of the external Gateway, which all Ingresses share with its owner.

use std::collections::{BTreeMap, BTreeSet};

use mc_core::ObjectKey;
use serde_json::{Value, json};

use super::Gateway;
use crate::names;
use crate::translate::covers;

/// The API's limit for a Gateway.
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
    secret: Option<ObjectKey>,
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

    fn has_secret_of(&self, wanted: &TlsHost) -> bool {
        self.secret.as_ref() == Some(&wanted.secret)
    }
}

impl Gateway {
    /// Whether it presents the certificate of `wanted`, for routes of `namespace`.
    pub(crate) fn serves(&self, wanted: &TlsHost, namespace: &str) -> bool {
        self.https_listener(&wanted.host)
            .is_some_and(|listener| listener.has_secret_of(wanted) && listener.admits(namespace))
    }

    /// The listener that gets the requests for `host` over HTTPS.
    pub(crate) fn https_listener(&self, host: &str) -> Option<&Listener> {
        closest(&self.listeners, host).map(|at| &self.listeners[at])
    }

    /// The port for new listeners: that of those we have, or else of the owner's.
    pub(crate) fn https_port(&self, configured: Option<u16>) -> u16 {
        let known = self.listeners.iter().filter(|it| it.is_https()).max_by_key(|it| it.is_ours());
        configured.or(known.map(|listener| listener.port)).unwrap_or(443)
    }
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
    keeps: impl Fn(&str, &str) -> bool,
    port: u16,
) -> Plan {
    let mut listeners = current.to_vec();
    for listener in listeners.iter_mut().filter(|listener| listener.is_ours()) {
        listener.namespaces.retain(|namespace| keeps(&listener.hostname, namespace));
        listener.port = port;
    }
    let all =
        wanted.iter().flat_map(|(key, it)| it.hosts.iter().map(move |host| (key, &it.uid, host)));
    // Whoever has a listener keeps it, before any is given out.
    let unserved = Vec::from_iter(all.filter(|(key, _, host)| !join(&mut listeners, host, key)));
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
        if listeners.len() >= MOST {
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
    Plan { listeners, refusals }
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
    let Some(listener) = listener.filter(|it| it.has_secret_of(wanted)) else { return false };
    if listener.is_ours() {
        listener.namespaces.insert(key.namespace.clone());
    }
    listener.admits(&key.namespace)
}

/// Gives the hosts of `wildcard` to a listener that has its certificate for a single one, if there is
/// such a listener. Its name and the other listeners stay, since routes may name them.
fn widen(listeners: &mut [Listener], wildcard: &Listener) -> bool {
    let is_covered = |it: &&mut Listener| {
        let label = it.hostname.strip_suffix(&wildcard.hostname[1..]);
        it.is_ours() && it.secret == wildcard.secret && label.is_some_and(|it| !it.contains('.'))
    };
    let Some(listener) = listeners.iter_mut().find(is_covered) else { return false };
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

#[cfg(test)]
mod tests {
    use super::*;

    /// `hosts` are `namespace/host=secret`, and a secret that begins with `w` has `*.test`.
    fn step(current: &[Listener], hosts: &[&str], unknown: &[&str]) -> Plan {
        let wanted = hosts.iter().map(|text| {
            let [namespace, host, secret] = Vec::from_iter(text.split(['/', '=']))[..] else {
                panic!()
            };
            let wildcard = secret.starts_with('w').then(|| "*.test".to_owned());
            let tls = TlsHost {
                host: format!("{host}.test"),
                secret: ObjectKey::new("s", secret),
                wildcard,
            };
            (ObjectKey::new(namespace, host), Wanted { uid: host.to_owned(), hosts: vec![tls] })
        });
        let (wanted, keeps) =
            (wanted.collect(), |_: &str, namespace: &str| unknown.contains(&namespace));
        let made = plan(current, &wanted, keeps, 443);
        let stored =
            Vec::from_iter(made.listeners.iter().map(|it| Listener::read(&it.manifest(), "")));
        assert_eq!(plan(&stored, &wanted, keeps, 443).listeners, stored, "it has converged");
        assert_eq!(BTreeSet::from_iter(stored.iter().map(|it| &it.name)).len(), stored.len());
        made
    }

    fn brief(plan: &Plan) -> String {
        let brief = |it: &Listener| {
            let namespaces = Vec::from_iter(it.namespaces.iter().cloned()).join("+");
            format!("{}={} {namespaces}", it.hostname, it.secret.as_ref().unwrap().name)
        };
        Vec::from_iter(plan.listeners.iter().map(brief)).join(", ")
    }

    #[test]
    fn a_wildcard_is_shared_and_a_listener_goes_with_its_last_user() {
        let first = step(&[], &["x/a=own", "x/b=wild", "y/c=wild"], &[]);
        assert_eq!(brief(&first), "a.test=own x, *.test=wild x+y");
        assert_eq!(first.listeners[0].name, "kni-a");
        assert_eq!(brief(&step(&first.listeners, &["y/c=wild"], &[])), "*.test=wild y");
        assert_eq!(brief(&step(&first.listeners, &[], &["x"])), "a.test=own x, *.test=wild x");
        assert_eq!(brief(&step(&first.listeners, &[], &[])), "");
    }

    #[test]
    fn a_certificate_changes_in_place_unless_another_ingress_needs_it() {
        let first = step(&[], &["x/a=own", "x/b=wild", "x/c=wild"], &[]);
        let second = step(&first.listeners, &["x/a=new", "x/b=wnew", "x/c=wild"], &[]);
        assert_eq!(brief(&second), "*.test=wild x, a.test=new x, b.test=wnew x");
        assert_eq!(second.listeners[1].name, first.listeners[0].name);

        let to_wildcard = step(&first.listeners, &["x/a=wild", "x/b=wild"], &[]);
        assert_eq!(brief(&to_wildcard), "*.test=wild x, a.test=wild x");
        let for_any = Listener {
            name: "any".to_owned(),
            hostname: String::new(),
            ..first.listeners[0].clone()
        };
        assert_eq!(brief(&step(&[for_any], &["y/b=wild"], &[])), "=own x, b.test=wild y");

        let theirs = [Listener { name: "theirs".to_owned(), ..first.listeners[0].clone() }];
        let refused = step(&theirs, &["y/a=new"], &[]);
        let refusal = Refusal::Taken { host: "a.test".to_owned(), listener: "theirs".to_owned() };
        assert_eq!(
            (refused.listeners, Vec::from_iter(refused.refusals.into_values())),
            (theirs.into(), vec![refusal])
        );
    }

    #[test]
    fn a_full_gateway_refuses_the_newcomer_unless_a_wildcard_makes_room() {
        let hosts = Vec::from_iter((0..MOST).map(|number| format!("x/h{number}=own")));
        let mut hosts = Vec::from_iter(hosts.iter().map(String::as_str));
        let mut full = step(&[], &hosts, &[]).listeners;
        hosts.push("a/first=own");
        let refused = step(&full, &hosts, &[]);
        assert_eq!(refused.listeners, full);
        assert_eq!(refused.refusals, [(ObjectKey::new("a", "first"), Refusal::Full)].into());

        // net-gateway-api makes a listener for each host, whatever the certificate.
        full.iter_mut().for_each(|listener| listener.secret = Some(ObjectKey::new("s", "wild")));
        assert_eq!(step(&full, &[], &["x"]).listeners, full);
        let widened = step(&full, &["y/new=wild"], &["x"]);
        assert!(brief(&widened).starts_with("*.test=wild x+y, h1.test=wild x, "));
        let names = |all: &[Listener]| Vec::from_iter(all.iter().map(|it| it.name.clone()));
        assert_eq!(names(&widened.listeners), names(&full), "redirected routes name them");
    }

    #[test]
    fn a_listener_of_the_owner_is_used_if_it_has_the_certificate_and_takes_the_namespace() {
        let ours = step(&[], &["x/a=wild"], &[]).listeners.remove(0);
        let theirs = |hostname: &str, only_from: Option<&str>| Listener {
            name: "theirs".to_owned(),
            hostname: hostname.to_owned(),
            only_from: only_from.map(str::to_owned),
            ..ours.clone()
        };
        let wanted = TlsHost {
            host: "a.test".into(),
            secret: ObjectKey::new("s", "wild"),
            wildcard: Some("*.test".into()),
        };
        let wanted =
            [(ObjectKey::new("x", "a"), Wanted { uid: "a".into(), hosts: vec![wanted] })].into();
        for (theirs, listeners, refusals) in [
            (theirs("", None), 1, 0),
            (theirs("*.test", Some("x")), 1, 0),
            (theirs("*.test", Some("edge")), 2, 0),
            (theirs("a.test", Some("edge")), 1, 1),
        ] {
            let made = plan(std::slice::from_ref(&theirs), &wanted, |_, _| false, 443);
            assert_eq!(
                (made.listeners.len(), made.refusals.len()),
                (listeners, refusals),
                "{theirs:?}"
            );
        }
    }

    #[test]
    fn more_hosts_than_listeners_move_to_a_new_wildcard_certificate_and_keep_https() {
        let hosts = |moved| {
            let secret = |number| if number < moved { "wnew" } else { "wild" };
            Vec::from_iter((0..70).map(|number| format!("n{number}/h{number}={}", secret(number))))
        };
        let mut gateway = Gateway::default();
        for moved in 0..=70 {
            let hosts = hosts(moved);
            let made =
                step(&gateway.listeners, &Vec::from_iter(hosts.iter().map(String::as_str)), &[]);
            gateway.listeners = made.listeners;
            for number in 0..70 {
                let listener = gateway.https_listener(&format!("h{number}.test")).unwrap();
                assert!(listener.admits(&format!("n{number}")), "h{number} after {moved}");
            }
            assert!(moved < 70 || made.refusals.is_empty());
        }
    }
}
