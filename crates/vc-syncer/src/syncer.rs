//! Turns a change in any cluster into the keys that it bears on.

use std::collections::BTreeMap;
use std::sync::Arc;

use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Projection};
use mc_runtime::queue::{Next, Queue};
use mc_runtime::remote::Neighbour;
use mc_runtime::writer::Writer;

use crate::flags::Options;
use crate::held::Objects;
use crate::host::Host;
use crate::isolation::Policy;
use crate::isolation::reservations::Reservations;
use crate::json::Json;
use crate::key::{Key, Kind};
use crate::run::Run;
use crate::tenants::{Tenant, Tenants};
use crate::{claims, down, events, namespaces, nodes, pods, rules, service_ips, up};

pub(crate) struct Syncer {
    pub options: Options,
    pub policy: Policy,
    pub writer: Writer,
    pub host: Host,
    pub tenants: Tenants,
    pub reservations: Reservations,
    queues: BTreeMap<&'static str, Queue<Key>>,
}

/// A flood of a tenant's pods or Events must not hold up its Secrets, or let its leases lapse.
const QUEUES: [&str; 4] = ["pods", "events", "nodes", "objects"];

impl Syncer {
    /// Nothing runs yet, and tenants are connected only by the leader. `host` and `meta` are the
    /// super cluster and that of the VirtualClusters, where they are not our own.
    pub(crate) fn set_up(
        runtime: &mut Runtime,
        [host, meta]: [Option<Neighbour>; 2],
        options: Options,
        policy: Policy,
    ) -> Arc<Self> {
        let queue =
            |name| (name, runtime.queue(name).with_group_limit(options.workers_per_tenant.into()));
        let syncer = Arc::new(Self {
            queues: QUEUES.map(queue).into(),
            host: Host::watch(runtime, host.as_ref(), &options),
            tenants: Tenants::watch(runtime, meta.as_ref(), host.as_ref(), &options),
            writer: runtime.writer().clone(),
            reservations: Reservations::default(),
            options,
            policy,
        });
        syncer.follow_host();
        Tenants::work(runtime, &syncer);
        for queue in syncer.queues.values() {
            runtime.work(
                queue,
                syncer.options.workers.into(),
                Arc::clone(&syncer),
                Self::reconcile,
            );
        }
        syncer
    }

    pub(crate) fn wake(&self, tenant: &Tenant, kind: Kind, object: ObjectKey) {
        let queue = match kind {
            Kind::Pod => "pods",
            Kind::Event => "events",
            Kind::Node | Kind::Lease => "nodes",
            _ => "objects",
        };
        self.queues[queue].wake(Key { tenant: Arc::clone(&tenant.key), kind, object });
    }

    /// Wakes all that `tenant` has on either side. That is the whole of the periodic check: a run
    /// compares, and writes only what differs.
    pub(crate) fn wake_all(&self, tenant: &Tenant) {
        let homes = self.host.namespaces.keys_in(&tenant.key).into_iter().map(|home| home.name);
        for namespace in homes.chain(tenant.namespaces.keys().into_iter().map(|key| key.name)) {
            self.wake_namespace(tenant, &namespace);
        }
        for (&kind, copies) in
            tenant.objects.iter().filter(|(kind, _)| rules::upward(**kind).is_some())
        {
            for key in copies.keys().into_iter().chain(self.host.of(kind).keys()) {
                self.wake(tenant, kind, key);
            }
        }
        let used = self.host.pods.keys_in(&pods::placement(&tenant.key));
        for node in used.into_iter().chain(tenant.nodes.keys()) {
            self.wake(tenant, Kind::Node, ObjectKey::cluster_scoped(node.name));
        }
        // What was deleted while the tenant was away, and had no copy, is in no cache.
        for (kind, object) in tenant.notes.keys() {
            self.wake(tenant, kind, object);
        }
    }

    /// Something of `tenant`'s own has changed.
    pub(crate) fn on_original(&self, tenant: &Tenant, kind: Kind, key: &ObjectKey) {
        self.wake(tenant, kind, key.clone());
        match kind {
            Kind::Service => {
                self.wake(tenant, Kind::Endpoints, key.clone());
                for slice in tenant.of(Kind::EndpointSlice).keys_in(&key.namespace) {
                    self.wake(tenant, Kind::EndpointSlice, slice);
                }
            }
            Kind::PersistentVolumeClaim => claims::note_deletion(tenant, key),
            Kind::Endpoints if *key == rules::endpoints::api_server() => {
                self.wake(tenant, Kind::EndpointSlice, key.clone())
            }
            _ => {}
        }
    }

    fn wake_namespace(&self, tenant: &Tenant, namespace: &str) {
        let home = tenant.conversion.super_namespace(namespace);
        let wake = |kind: Kind, lists: &[Vec<ObjectKey>]| {
            for key in lists.iter().flatten() {
                self.wake(tenant, kind, ObjectKey::new(namespace, kind.tenant_name(&key.name)));
            }
        };
        let Host { pods, tokens, events, .. } = &self.host;
        self.wake(tenant, Kind::Namespace, ObjectKey::cluster_scoped(namespace));
        for (&kind, originals) in
            tenant.objects.iter().filter(|(kind, _)| rules::downward(**kind).is_some())
        {
            originals.keys_in(namespace).into_iter().for_each(|key| self.wake(tenant, kind, key));
            wake(kind, &[self.host.of(kind).keys_in(&home)]);
        }
        wake(
            Kind::Pod,
            &[tenant.pods.keys_in(namespace), pods.keys_in(&home), tokens.keys_in(&home)],
        );
        wake(Kind::Event, &[events.keys_in(&home)]);
    }

    fn follow_host(self: &Arc<Self>) {
        let host = &self.host;
        self.on(&host.namespaces, |this, key| {
            // Filed under its tenant's cluster key, and the tenant's name for it.
            this.tenants
                .live(&key.namespace)
                .inspect(|tenant| this.wake_namespace(tenant, &key.name));
        });
        self.on(&host.pods, |this, key| match pods::placed_for(key) {
            Some(tenant) => {
                this.tenants.live(tenant).iter().for_each(|tenant| nodes::on_use(this, tenant, key))
            }
            None => this.on_copy(Kind::Pod, key),
        });
        self.on(&host.tokens, |this, key| this.on_copy(Kind::Pod, key));
        self.on(&host.events, |this, key| this.on_copy(Kind::Event, key));
        self.on(&host.nodes, |this, key| {
            for tenant in this.tenants.all_live() {
                if tenant.nodes.has(key) || nodes::is_used(this, &tenant, &key.name) {
                    this.wake(&tenant, Kind::Node, key.clone());
                }
            }
        });
        for (&kind, cache) in host.objects.iter().filter(|(kind, _)| self.options.syncs(**kind)) {
            self.on(cache, move |this, key| match rules::upward(kind) {
                Some(_) => this
                    .tenants
                    .all_live()
                    .iter()
                    .for_each(|tenant| this.wake(tenant, kind, key.clone())),
                None => this.on_copy(kind, key),
            });
        }
        if let Some(api_servers) = &host.api_servers {
            self.on(api_servers, |this, key| {
                this.tenants
                    .live(&key.namespace)
                    .iter()
                    .for_each(|tenant| this.wake_waiting(tenant))
            });
        }
        if let Some(agents) = &host.agents {
            self.on(agents, |this, _| {
                for tenant in this.tenants.all_live() {
                    tenant
                        .nodes
                        .keys()
                        .into_iter()
                        .for_each(|key| this.wake(&tenant, Kind::Node, key));
                }
            });
        }
    }

    fn on<P: Projection>(
        self: &Arc<Self>,
        cache: &Cache<P>,
        wake: impl Fn(&Self, &ObjectKey) + Send + Sync + 'static,
    ) {
        let this = Arc::clone(self);
        cache.on_change(move |key| wake(&this, key));
    }

    /// Whose a copy is, only its Namespace can say: a tenant's objects are untrusted.
    fn on_copy(&self, kind: Kind, key: &ObjectKey) {
        let Ok(Some(home)) = self.host.namespaces.get(&ObjectKey::cluster_scoped(&key.namespace))
        else {
            return;
        };
        let Some(tenant) = self.tenants.live(&home.cluster) else { return };
        let original = ObjectKey::new(&home.namespace, kind.tenant_name(&key.name));
        match kind {
            Kind::Pod => pods::note_ending(self, &tenant, key, &original),
            Kind::PersistentVolumeClaim => {
                // A Namespace waits for the last of its claims.
                let namespace = ObjectKey::cluster_scoped(&home.namespace);
                if !tenant.namespaces.has(&namespace) {
                    self.wake(&tenant, Kind::Namespace, namespace);
                }
                let volume = self
                    .host
                    .of(kind)
                    .find(key)
                    .ok()
                    .flatten()
                    .filter(|claim| claim.has("spec.volumeName"));
                volume.inspect(|claim| {
                    self.wake(
                        &tenant,
                        Kind::PersistentVolume,
                        ObjectKey::cluster_scoped(claim.text("spec.volumeName")),
                    )
                });
            }
            _ => {}
        }
        self.wake(&tenant, kind, original);
    }

    fn wake_waiting(&self, tenant: &Tenant) {
        tenant.notes.take_waiting().into_iter().for_each(|pod| self.wake(tenant, Kind::Pod, pod));
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> anyhow::Result<Next> {
        // All of its keys are woken when a tenant is back.
        let Some(tenant) = self.tenants.live(&key.tenant) else { return Ok(Next::WhenWoken) };
        let mut run = Run::begin(&self, &tenant, &key);
        let done = |()| Next::WhenWoken;
        let outcome = match (key.kind, rules::downward(key.kind), rules::upward(key.kind)) {
            (Kind::Service, Some(rule), _) => service_ips::sync(&mut run, rule).await.map(done),
            (Kind::Endpoints | Kind::EndpointSlice, Some(rule), _) => {
                service_ips::sync_addresses(&mut run, rule).await.map(done)
            }
            (Kind::PersistentVolumeClaim, Some(rule), _) => {
                claims::sync(&mut run, rule).await.map(done)
            }
            (_, Some(rule), _) => down::sync(&mut run, rule).await.map(done),
            (_, _, Some(rule)) => up::sync(&mut run, rule).await.map(done),
            (Kind::Namespace, ..) => namespaces::sync(&mut run).await.map(done),
            (Kind::Event, ..) => events::sync(&mut run).await.map(done),
            (Kind::Node, ..) => nodes::sync(&mut run).await,
            (Kind::Lease, ..) => nodes::renew_lease(&mut run).await,
            _ => pods::sync(&mut run).await,
        };
        let next = run.finish(outcome).await;
        if matches!(key.kind, Kind::Namespace | Kind::Service | Kind::ServiceAccount | Kind::Node) {
            self.wake_waiting(&tenant);
        }
        next
    }
}
