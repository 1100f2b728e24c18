//! What an Ingress needs for HTTPS: listeners, and the Gateway's right to read its certificates.

use std::collections::{BTreeMap, BTreeSet};

use mc_core::ObjectKey;
use serde_json::json;

use super::listeners::{self, Listener, TlsHost, Wanted};
use super::{GROUP, Gateway, Translation};
use crate::api::{INGRESS_ANNOTATION, Invalid, Visibility};
use crate::children::{Child, ChildKind};
use crate::names;
use crate::translate::{covers, secret_of};

impl Translation<'_> {
    /// The public hosts that have a certificate. Of two entries for a host, the first counts.
    pub(crate) fn tls_hosts(&self) -> Result<Vec<TlsHost>, Invalid> {
        let public =
            BTreeSet::from_iter(self.ingress.rules(Visibility::Public).flat_map(|it| &it.hosts));
        let mut hosts = BTreeMap::new();
        for (at, tls) in self.ingress.spec.tls.iter().enumerate() {
            let secret = secret_of(tls);
            for &host in public.iter().filter(|host| tls.hosts.iter().any(|it| covers(it, host))) {
                let (_, dns_names) = self.references.certificate(at, &secret)?;
                let wildcard = listeners::wildcard_of(host);
                let wildcard = wildcard.filter(|wildcard| dns_names.contains(wildcard));
                hosts.entry(host).or_insert(TlsHost {
                    host: host.clone(),
                    secret: secret.clone(),
                    wildcard,
                });
            }
        }
        // The first gets the listener's plain name. After a rollback, net-gateway-api puts the last
        // host there, and a second listener for that host would be refused.
        let last = self
            .ingress
            .spec
            .tls
            .iter()
            .flat_map(|tls| &tls.hosts)
            .rfind(|host| public.contains(host));
        let first = last.and_then(|host| hosts.remove(host));
        Ok(first.into_iter().chain(hosts.into_values()).collect())
    }

    /// A grant for each Secret. Those `in_set` are read by the Ingress's ListenerSet.
    pub(crate) fn grants(&self, hosts: &[TlsHost], in_set: &[TlsHost]) -> Vec<Child> {
        let (ingress, gateway) = (&self.ingress.key, &self.external().key);
        let grant = |secret: &ObjectKey| {
            let reader =
                |kind, namespace| json!({"group": GROUP, "kind": kind, "namespace": namespace});
            let mut from = vec![reader("Gateway", &gateway.namespace)];
            let is_beside = secret.namespace == ingress.namespace;
            if !is_beside && in_set.iter().any(|host| host.secret == *secret) {
                from.push(reader("ListenerSet", &ingress.namespace));
            }
            let spec =
                json!({"from": from, "to": [{"group": "", "kind": "Secret", "name": secret.name}]});
            let suffix = format!("-{}-{}", secret.name, gateway.namespace);
            let owned = |parent: &str| {
                let key = secret.sibling(names::child(parent, &suffix));
                Child::owned(ChildKind::ReferenceGrant, key, self.ingress.as_owner(), spec.clone())
            };
            if is_beside {
                return owned(&ingress.name);
            }
            // The garbage collector deletes an object whose owner is in another namespace.
            let annotations = [(INGRESS_ANNOTATION.to_owned(), ingress.to_string())].into();
            let parent = names::short_hash(&ingress.to_string());
            Child { owner: None, annotations, ..owned(&parent) }
        };
        BTreeSet::from_iter(hosts.iter().map(|host| &host.secret)).into_iter().map(grant).collect()
    }

    /// Gives `gateway` the listeners that it would get if no other Ingress changed.
    pub(crate) fn add_listeners(&self, gateway: &mut Gateway, wanted: Wanted) {
        let (wanted, port) = (
            [(self.ingress.key.clone(), wanted)].into(),
            gateway.https_port(self.external().https_port),
        );
        gateway.listeners =
            listeners::plan(&gateway.listeners, &wanted, |_, _| true, port).listeners;
    }

    /// The ListenerSets for the `hosts` that `gateway` has no room for.
    pub(crate) fn listener_sets(&self, hosts: &[TlsHost], gateway: &Gateway) -> Vec<Child> {
        let ObjectKey { namespace, name } = &self.external().key;
        let parent =
            json!({"group": GROUP, "kind": "Gateway", "namespace": namespace, "name": name});
        let port = gateway.https_port(self.external().https_port);
        let listener = |host: &TlsHost| {
            let name = names::short_hash(&host.host);
            Listener::for_host(name, host, port, &self.ingress.key.namespace).manifest()
        };
        let set = |(key, hosts): (ObjectKey, &[TlsHost])| {
            let listeners = Vec::from_iter(hosts.iter().map(listener));
            let spec = json!({"parentRef": parent, "listeners": listeners});
            self.child(ChildKind::ListenerSet, &key.name, spec)
        };
        self.sets_of(hosts).map(set).collect()
    }

    /// The key of each ListenerSet, with its share of `hosts`.
    pub(super) fn sets_of<'h>(
        &self,
        hosts: &'h [TlsHost],
    ) -> impl Iterator<Item = (ObjectKey, &'h [TlsHost])> {
        let first = &self.ingress.key;
        hosts.chunks(listeners::MOST).enumerate().map(move |(number, hosts)| {
            let suffix = format!("-listeners-{}", number + 1);
            let later = || first.sibling(names::child(&first.name, &suffix));
            (if number == 0 { first.clone() } else { later() }, hosts)
        })
    }
}
