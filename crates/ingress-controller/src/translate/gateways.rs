//! The Gateways that an Ingress is served on, and the certificates that they need.
//!
//! An Ingress without TLS or a redirect uses the configured Gateways. Any other gets its own, one
//! for each Service of gateway pods. Istio cannot serve one wildcard certificate from two servers,
//! so all the Ingresses that use such a certificate share one Gateway.

use std::collections::BTreeSet;

use mc_core::ObjectKey;
use serde_json::{Value, json};

use super::{Children, Copy, GatewayRef, Needs, References, Translation, overlap};
use crate::api::Visibility::{ClusterLocal, Public};
use crate::api::{
    CERTIFICATE_LABEL, HttpOption, Invalid, ORIGIN_NAME_LABEL, ORIGIN_NAMESPACE_LABEL, Strings,
    Tls, Visibility,
};
use crate::children::{Child, ChildKind, compact};
use crate::config::Gateway;
use crate::names;
use crate::referents::{Service, TlsSecret};

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;
pub(crate) const LOCAL_HTTPS_PORT: u16 = 8444;

/// A `tls` entry whose Secret has a usable certificate.
struct Certificate<'a> {
    hosts: &'a [String],
    secret: ObjectKey,
    origin: &'a TlsSecret,
    dns_names: &'a [String],
}

/// The gateway pods behind one Service.
struct Pods<'a> {
    side: Visibility,
    key: &'a ObjectKey,
    service: &'a Service,
}

pub(crate) fn secret_of(tls: &Tls) -> ObjectKey {
    ObjectKey::new(&tls.secret_namespace, &tls.secret_name)
}

impl Translation<'_> {
    pub(super) fn gateway_needs(&self) -> Needs {
        let mut needs = Needs::default();
        for side in [Public, ClusterLocal].into_iter().filter(|&side| self.has_own_gateways(side)) {
            for (_, tls) in self.tls(side) {
                let secret = secret_of(tls);
                let selected = self.selected(side).into_iter();
                needs.copies.extend(selected.map(|it| self.copy_index(&it.service, &secret)));
                needs.secrets.insert(secret);
            }
            // A local Gateway may be named after an external Service.
            let gateways = self.selected(side).into_iter().chain(self.selected(Public));
            needs.services.extend(gateways.map(|gateway| gateway.service.clone()));
        }
        needs
    }

    pub(super) fn add_gateways(
        &self,
        references: &References,
        children: &mut Children,
    ) -> Result<(), Invalid> {
        for side in [Public, ClusterLocal] {
            let (selected, has_own) = (self.selected(side), self.has_own_gateways(side));
            if !(has_own && side == Public) {
                children.gateway_refs.extend(self.configured_gateway_refs(side));
            }
            if !has_own {
                continue;
            }
            let certificates = self.certificates(side, references)?;
            for key in BTreeSet::from_iter(selected.iter().map(|gateway| &gateway.service)) {
                let missing =
                    || Invalid::new("spec", format!("the gateway's Service {key} does not exist"));
                let pods =
                    Pods { side, key, service: references.services.get(key).ok_or_else(missing)? };
                self.add_own_gateways(&pods, &certificates, references, children);
            }
        }
        Ok(())
    }

    /// The configured Gateways of one side, if it has a rule.
    pub(crate) fn configured_gateway_refs(&self, side: Visibility) -> Vec<GatewayRef> {
        let has_rule = self.ingress.rules(side).next().is_some();
        let gateway_ref = |gateway: &Gateway| GatewayRef {
            side,
            gateway: gateway.key.clone(),
            service: gateway.service.clone(),
        };
        self.selected(side).into_iter().filter(|_| has_rule).map(gateway_ref).collect()
    }

    fn has_own_gateways(&self, side: Visibility) -> bool {
        let redirects = side == Public && self.ingress.spec.http_option == HttpOption::Redirected;
        let is_served =
            self.ingress.rules(side).next().is_some() && !self.selected(side).is_empty();
        is_served && (redirects || !self.tls(side).is_empty())
    }

    /// The `tls` entries for one side, each once and with its index. Entries that cover a whole
    /// rule come first, in rule order: net-istio serves only those, and numbers its servers in that
    /// order.
    pub(super) fn tls(&self, side: Visibility) -> Vec<(usize, &Tls)> {
        let mut found: Vec<(usize, &Tls)> = Vec::new();
        if side == ClusterLocal && !self.config.network.cluster_local_tls {
            return found;
        }
        for whole in [true, false] {
            for rule in self.ingress.rules(side) {
                for (at, tls) in self.ingress.spec.tls.iter().enumerate() {
                    let covered = rule.hosts.iter().filter(|host| tls.hosts.contains(host)).count();
                    let counts = covered > 0 && (!whole || covered == rule.hosts.len());
                    if counts && found.iter().all(|(seen, _)| *seen != at) {
                        found.push((at, tls));
                    }
                }
            }
        }
        found
    }

    fn certificates<'a>(
        &'a self,
        side: Visibility,
        references: &'a References,
    ) -> Result<Vec<Certificate<'a>>, Invalid> {
        let read = |(at, tls): (usize, &'a Tls)| {
            let secret = secret_of(tls);
            let (origin, dns_names) = references.certificate(at, &secret)?;
            Ok(Certificate { hosts: &tls.hosts, secret, origin, dns_names })
        };
        self.tls(side).into_iter().map(read).collect()
    }

    fn add_own_gateways(
        &self,
        pods: &Pods,
        certificates: &[Certificate],
        references: &References,
        children: &mut Children,
    ) {
        let name = &self.ingress.key.name;
        let (wildcards, ordinary): (Vec<_>, Vec<_>) = certificates
            .iter()
            .partition(|certificate| pods.side == Public && certificate.is_wildcard());

        for Certificate { secret, origin, dns_names, .. } in &wildcards {
            // Even beside the pods it is copied, so that deleting it does not end HTTPS for all.
            let credential = children.add_copy(pods, secret, origin, names::wildcard_copy(secret));
            let key = secret.sibling(names::wildcard_gateway(&secret.name, pods.key));
            let entries = wildcards.iter().filter(|other| other.secret == *secret);
            let hosts = Vec::from_iter(entries.flat_map(|entry| entry.hosts));
            let share = overlap::share(&key, secret, dns_names, &hosts, pods.service, references);
            let spec = wildcard_spec(pods.service, &share.hosts, &credential);
            // With the Secret as its owner, it would go with that Secret while it is in use.
            let (kind, labels, body) =
                (ChildKind::Gateway, origin_labels(secret), json!({"spec": spec}));
            let annotations = Strings::new();
            children.add_gateway(
                pods,
                Child { kind, key: key.clone(), owner: None, labels, annotations, body },
            );
            children.overlapping.extend(share.overlapping);
            if let Some(other) = share.served_by {
                let ours = children.gateway_refs.iter_mut().filter(|it| it.gateway == key);
                ours.for_each(|gateway_ref| gateway_ref.gateway = other.clone());
                children.overlapping.insert(key);
            }
        }

        let port = if pods.side == Public { HTTPS_PORT } else { LOCAL_HTTPS_PORT };
        let mut servers = Vec::new();
        for (at, Certificate { hosts, secret, origin, .. }) in ordinary.into_iter().enumerate() {
            let credential = if secret.namespace == pods.key.namespace {
                secret.name.clone()
            } else {
                let copy = self.copy_name(pods, secret, origin, references);
                children.add_copy(pods, secret, origin, copy)
            };
            let port_name = format!("{}:{at}", names::server_prefix(self.child_namespace(), name));
            servers.push(https_server(hosts, &port_name, port, &credential));
        }
        servers.sort_by_cached_key(|server| server["port"]["name"].to_string());
        servers.extend(self.http_server().filter(|_| pods.side == Public));
        if !servers.is_empty() {
            let name = names::own_gateway(
                name,
                self.namesake(pods, references),
                pods.side == ClusterLocal,
            );
            let key = ObjectKey::new(self.child_namespace(), name);
            let gateway =
                Child::owned(ChildKind::Gateway, key, self.ingress.as_owner(), pods.spec(&servers));
            children.add_gateway(pods, Child { labels: self.ingress.own_labels(), ..gateway });
        }
    }

    fn copy_index(&self, service: &ObjectKey, secret: &ObjectKey) -> names::CopyKey {
        let label = names::label_value(&secret.name);
        names::copy_index(&service.sibling(&self.ingress.key.name), &secret.namespace, &label)
    }

    /// The name of a Secret's copy. A new copy is named after the original's uid. A restore changes
    /// that uid, and the existing copy then stays in use.
    fn copy_name(
        &self,
        pods: &Pods,
        secret: &ObjectKey,
        origin: &TlsSecret,
        references: &References,
    ) -> String {
        let new = names::copy(&self.ingress.key.name, &origin.uid);
        let existing = references.copies.get(&self.copy_index(pods.key, secret));
        existing
            .filter(|names| !names.contains(&new))
            .and_then(BTreeSet::first)
            .cloned()
            .unwrap_or(new)
    }

    /// Whether the configuration accounts for the Gateway that a VirtualService calls `reference`,
    /// under any spec that the Ingress may have had.
    pub(crate) fn could_use(&self, reference: &str) -> bool {
        let own = |service, is_local| {
            let name = names::own_gateway(&self.ingress.key.name, service, is_local);
            ObjectKey::new(self.child_namespace(), name)
        };
        let mut keys = self.config.istio.all().flat_map(|gateway| {
            [gateway.key.clone(), own(&gateway.service, false), own(&gateway.service, true)]
        });
        let name = reference.rsplit('/').next().unwrap_or_default();
        name.starts_with(names::WILDCARD_GATEWAY_PREFIX)
            || keys.any(|key| key.to_string() == reference)
    }

    /// The Service that an Ingress's own Gateway is named after. net-istio uses the external
    /// Service for the local side too, so we do the same if both Services select the same pods.
    fn namesake<'a>(&'a self, pods: &Pods<'a>, references: &References) -> &'a ObjectKey {
        let has_same_pods = |key: &&ObjectKey| {
            let selector = references.services.get(key).map(|service| &service.selector);
            key.namespace == pods.key.namespace && selector == Some(&pods.service.selector)
        };
        let external =
            self.selected(Public).into_iter().map(|gateway| &gateway.service).find(has_same_pods);
        external.filter(|_| pods.side == ClusterLocal).unwrap_or(pods.key)
    }

    fn http_server(&self) -> Option<Value> {
        let option = self.ingress.spec.http_option;
        let mut hosts: BTreeSet<_> =
            self.ingress.rules(Public).flat_map(|rule| &rule.hosts).collect();
        if option == HttpOption::Unset {
            // Hosts without a certificate still get plain HTTP, or they would have no server at
            // all.
            hosts.retain(|host| self.ingress.spec.tls.iter().all(|tls| !tls.hosts.contains(host)));
        }
        (!hosts.is_empty()).then(|| {
            compact(json!({
                "hosts": hosts,
                "port": {"name": "http-server", "number": HTTP_PORT, "protocol": "HTTP"},
                "tls": (option == HttpOption::Redirected).then(|| json!({"httpsRedirect": true})),
            }))
        })
    }
}

impl Certificate<'_> {
    /// Whether the certificate gets a shared wildcard Gateway. Its names become that Gateway's
    /// hosts, and Istio refuses a host without a dot.
    fn is_wildcard(&self) -> bool {
        has_wildcard(self.dns_names)
    }
}

pub(crate) fn has_wildcard(dns_names: &[String]) -> bool {
    dns_names.iter().any(|name| name.starts_with("*."))
        && dns_names.iter().all(|name| name.contains('.'))
}

impl Pods<'_> {
    fn spec(&self, servers: &[Value]) -> Value {
        compact(json!({"selector": self.service.selector, "servers": servers}))
    }
}

impl Children {
    fn add_gateway(&mut self, pods: &Pods, gateway: Child) {
        if self.gateways.iter().all(|other| other.key != gateway.key) {
            self.gateway_refs.push(GatewayRef {
                side: pods.side,
                gateway: gateway.key.clone(),
                service: pods.key.clone(),
            });
            self.gateways.push(gateway);
        }
    }

    /// Adds a copy of `secret` for `pods`, and returns its name, which is `copy`.
    fn add_copy(
        &mut self,
        pods: &Pods,
        secret: &ObjectKey,
        origin: &TlsSecret,
        copy: String,
    ) -> String {
        let key = pods.key.sibling(&copy);
        if self.copies.iter().all(|other| other.child.key != key) {
            let mut labels = origin_labels(secret);
            let whole_name = (labels[ORIGIN_NAME_LABEL] != secret.name)
                .then(|| (ORIGIN_NAME_LABEL.to_owned(), secret.name.clone()));
            labels.insert(CERTIFICATE_LABEL.to_owned(), origin.certificate_uid.clone());
            let annotations = whole_name.into_iter().collect();
            let child = Child {
                kind: ChildKind::Secret,
                key,
                owner: None,
                labels,
                annotations,
                body: json!({}),
            };
            self.copies.push(Copy { child, origin: secret.clone(), digest: origin.digest });
        }
        copy
    }
}

fn origin_labels(secret: &ObjectKey) -> Strings {
    Strings::from([
        (ORIGIN_NAMESPACE_LABEL.to_owned(), secret.namespace.clone()),
        (ORIGIN_NAME_LABEL.to_owned(), names::label_value(&secret.name)),
    ])
}

fn wildcard_spec(service: &Service, dns_names: &[String], credential: &str) -> Value {
    let server = https_server(dns_names, "https", HTTPS_PORT, credential);
    compact(json!({"selector": service.selector, "servers": [server]}))
}

fn https_server(hosts: &[String], port_name: &str, port: u16, credential: &str) -> Value {
    json!({
        "hosts": hosts,
        "port": {"name": port_name, "number": port, "protocol": "HTTPS"},
        "tls": {"mode": "SIMPLE", "credentialName": credential},
    })
}
