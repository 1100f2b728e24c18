//! Keeps the external Gateway's listeners. One reconcile writes them for all Ingresses, which would
//! otherwise conflict over that one list.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::ensure;
use mc_core::ObjectKey;
use mc_runtime::cache::Cached;
use mc_runtime::queue::{Action, Pending, Queue, Singleton};
use mc_runtime::writer::{Change, Rejection};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Controller;
use super::gateway_api::Output;
use crate::api::{Class, Visibility};
use crate::children::ingress_in;
use crate::gateway_api::Gateway;
use crate::gateway_api::listeners::{self, Listener, Refusal, TlsHost, Wanted};

pub(super) struct Listeners {
    pub queue: Queue<Singleton>,
    wanted: Mutex<BTreeMap<ObjectKey, Wanted>>,
    refusals: Mutex<BTreeMap<ObjectKey, Refusal>>,
    /// Why the API server has rejected the last write.
    rejection: Mutex<Option<String>>,
}

impl Listeners {
    pub(super) fn new(queue: Queue<Singleton>) -> Self {
        Self {
            queue,
            wanted: Mutex::default(),
            refusals: Mutex::default(),
            rejection: Mutex::default(),
        }
    }

    /// Records what an Ingress wants, or with `None` forgets it.
    pub(super) fn set(&self, ingress: &ObjectKey, wanted: Option<Wanted>) {
        let mut all = self.wanted.lock();
        if all.get(ingress) != wanted.as_ref() {
            self.refusals.lock().remove(ingress);
            match wanted {
                Some(wanted) => all.insert(ingress.clone(), wanted),
                None => all.remove(ingress),
            };
            self.queue.enqueue(Singleton);
        }
    }

    /// The hosts that an Ingress last asked for.
    pub(super) fn hosts(&self, ingress: &ObjectKey) -> Vec<TlsHost> {
        self.wanted.lock().get(ingress).map(|it| it.hosts.clone()).unwrap_or_default()
    }

    pub(super) fn refusal(&self, ingress: &ObjectKey) -> Option<Refusal> {
        self.refusals.lock().get(ingress).cloned()
    }

    pub(super) fn rejection(&self) -> Option<String> {
        self.rejection.lock().clone()
    }
}

impl Controller {
    pub(super) async fn write_listeners(self: Arc<Self>, _: Singleton) -> anyhow::Result<Action> {
        self.twins.ensure_oldest()?;
        let config = self.config.current()?.and_then(|config| config.gateway_api);
        let Some(config) = config.filter(|_| self.outputs.serves(Class::GatewayApi)) else {
            return Ok(Action::AwaitChange);
        };
        // A dry run shows each change once, so it waits for all that go into this one.
        if self.writer.is_dry_run() && !self.claims.are_complete() {
            return Ok(Action::AwaitChange);
        }
        let (external, mut outcome) = (config.of(Visibility::Public), Ok(()));
        for gateway in self.gateway_api.gateways.all()? {
            let is_external = gateway.target.key == external.key;
            let has_ours = gateway.listeners.iter().any(Listener::is_ours);
            // Listeners on another Gateway are from before a change of the configuration.
            if is_external || has_ours && !self.config.assumed()?.gateway_api {
                let port = gateway.https_port(external.https_port.filter(|_| is_external));
                outcome = outcome.and(self.converge_listeners(&gateway, is_external, port).await);
            }
        }
        let rejection = outcome.as_ref().err().and_then(Rejection::of).map(ToString::to_string);
        if std::mem::replace(&mut *self.listeners.rejection.lock(), rejection.clone()) != rejection
        {
            let wanted = self.listeners.wanted.lock();
            wanted
                .iter()
                .filter(|(_, it)| !it.hosts.is_empty())
                .for_each(|(key, _)| self.queue.enqueue(key.clone()));
        }
        outcome.map(|()| Action::AwaitChange)
    }

    async fn converge_listeners(
        &self,
        gateway: &Cached<Gateway>,
        is_external: bool,
        port: u16,
    ) -> anyhow::Result<()> {
        let plan = {
            let (wanted, none) = (self.listeners.wanted.lock(), BTreeMap::new());
            let Output { routes, grants, .. } = &self.gateway_api;
            let mut unknown = Vec::new();
            if gateway.listeners.iter().any(Listener::is_ours) {
                for owner in routes.cache.keys() {
                    if let Some(key) = ingress_in(&owner).filter(|key| !wanted.contains_key(key)) {
                        unknown.push((
                            key.clone(),
                            routes.cache.list(&owner)?,
                            grants.cache.list(&owner)?,
                        ));
                    }
                }
            }
            let keeps = |Listener { hostname, secret, .. }: &Listener, namespace: &str| {
                let mut there = unknown.iter().filter(|(key, ..)| key.namespace == namespace);
                there.any(|(key, routes, grants)| {
                    // An Ingress that has failed shows by its grants which certificates it uses.
                    let may_share = !self.claims.contains(key)
                        || grants.iter().any(|it| it.secret.as_deref() == secret.as_ref());
                    routes.iter().any(|it| it.value.as_ref().has_host(hostname))
                        || (hostname.starts_with('*') && may_share)
                })
            };
            let wanted = if is_external { &*wanted } else { &none };
            listeners::plan(&gateway.listeners, wanted, keeps, port)
        };
        if is_external {
            let old =
                std::mem::replace(&mut *self.listeners.refusals.lock(), plan.refusals.clone());
            let new =
                plan.refusals.into_iter().filter(|(key, refusal)| old.get(key) != Some(refusal));
            new.for_each(|(key, _)| self.queue.enqueue(key));
        }
        if plan.listeners == gateway.listeners {
            return Ok(());
        }
        // The cache has too little of the owner's listeners to write them back.
        let (cache, key) = (&self.gateway_api.gateways, &gateway.target.key);
        let live = cache.fetch_as::<Value>(key).await?.unwrap_or_default();
        let listeners = live["spec"]["listeners"].as_array().map_or(&[][..], Vec::as_slice);
        let is_current = listeners
            .iter()
            .map(|it| Listener::read(it, &key.namespace))
            .eq(gateway.listeners.clone());
        ensure!(is_current, Pending("a watch is behind the API server".to_owned()));
        let manifests = plan.listeners.iter().map(|listener| {
            let unchanged = gateway.listeners.iter().position(|it| it == listener);
            unchanged.map_or_else(|| listener.manifest(), |at| listeners[at].clone())
        });
        let mut target = gateway.target.clone();
        live["metadata"]["resourceVersion"]
            .as_str()
            .unwrap_or_default()
            .clone_into(&mut target.resource_version);
        let patch = json!({"spec": {"listeners": Vec::from_iter(manifests)}});
        self.writer.apply(cache, Change::Patch(target, patch)).await.map(drop)
    }
}
