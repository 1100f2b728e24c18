//! The controller of both kinds of Ingress.

mod claims;
mod defaults;
mod gateway_api;
mod hosts;
mod istio;
mod leave;
mod listeners;
mod outputs;
mod plan;
mod serve;
mod status;
mod sweep;
mod turns;
mod watched;
mod withdraw;

use std::collections::HashSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Secret, Service as KubeService};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use mc_core::ObjectKey;
use mc_core::labels::SERVICE_NAME;
use mc_runtime::cache::{Availability, NameOr, Tracker, Watch};
use mc_runtime::queue::{Action, Queue, Singleton};
use mc_runtime::writer::Writer;
use mc_runtime::{Kind, Runtime};
use parking_lot::Mutex;

use self::claims::Claims;
use self::listeners::Listeners;
use self::outputs::{Kinds, Outputs};
use self::serve::Reads;
use self::sweep::Restored;
use self::turns::Turns;
use self::watched::Use;
pub(crate) use self::watched::{Ingresses, Stored};
use crate::api::{self, Class, ORIGIN_NAME_LABEL, Visibility, accessor_of};
use crate::children::{
    CachedGateway, CachedRoute, CachedSecretCopy, ChildIndex, ChildKey, ChildKind, ChildReconciler,
    ingress_in, owned_by,
};
use crate::config::LiveConfig;
use crate::flags::Options;
use crate::probe::{Prober, Slice, Strictness};
use crate::referents::{Service, TlsSecret};
use crate::twins::Twins;

/// A reconcile mostly waits for the API server, which this many keep busy.
const WORKERS: usize = 16;

struct Controller {
    writer: Writer,
    config: Arc<LiveConfig>,
    twins: Arc<Twins>,
    ingresses: Ingresses,
    outputs: Outputs,

    secrets: Tracker<TlsSecret, ObjectKey>,
    services: Tracker<Service, ObjectKey>,
    slices: Tracker<Slice, ObjectKey>,

    copies: ChildReconciler<CachedSecretCopy>,
    gateways: ChildReconciler<CachedGateway>,
    virtual_services: Arc<ChildReconciler<CachedRoute>>,
    claims: Claims,
    restored: Restored,
    /// The Ingresses whose children this process has written using assumed defaults. Any other
    /// content in those children is an edit to undo, and not a sign of a missing ConfigMap.
    served_by_defaults: Mutex<HashSet<ObjectKey>>,

    gateway_api: gateway_api::Output,
    listeners: Listeners,

    prober: Prober,
    strictness: Strictness,

    turns: Turns,
    queue: Queue<ObjectKey>,
    sweeps: Queue<Singleton>,
}

/// Returns whether the Leases of Istio's class are held.
pub(crate) fn set_up(
    runtime: &mut Runtime,
    options: &Options,
    config: &Arc<LiveConfig>,
    twins: &Arc<Twins>,
    virtual_services: &Arc<ChildReconciler<CachedRoute>>,
) -> Availability {
    let (queue, sweeps) = (runtime.queue("ingress"), runtime.queue("sweep"));
    let classes = options.classes();
    let copies =
        Watch::all("secret-copies", Kind::built_in::<Secret>()).label_selector(ORIGIN_NAME_LABEL);
    let copies = ChildReconciler::new(runtime, copies.only_if(classes.has(Class::Istio)));
    let gateways: ChildReconciler<CachedGateway> = ChildReconciler::new(
        runtime,
        classes.watch(Class::Istio, api::istio("gateways", "Gateway")),
    );
    let gateway_api = gateway_api::Output::watch(runtime, &classes);
    let kinds = [
        (Class::Istio, gateways.cache.availability()),
        (Class::Istio, virtual_services.cache.availability()),
        (Class::GatewayApi, gateway_api.gateways.availability()),
        (Class::GatewayApi, gateway_api.routes.cache.availability()),
        (Class::GatewayApi, gateway_api.grants.cache.availability()),
    ];
    let kinds = Kinds(kinds.map(|(class, kind)| (class, kind.clone())).into());
    let slices = Kind::built_in::<EndpointSlice>();
    let controller = Arc::new(Controller {
        writer: runtime.writer().clone(),
        config: Arc::clone(config),
        twins: Arc::clone(twins),
        ingresses: Ingresses::watch(runtime, &classes),
        outputs: Outputs::new(runtime, kinds, classes.first(), config),
        secrets: runtime.tracker(Watch::all("secrets", Kind::built_in::<Secret>()), None, &queue),
        services: runtime.tracker(
            Watch::all("services", Kind::built_in::<KubeService>()),
            None,
            &queue,
        ),
        slices: runtime.tracker(Watch::all("gateway-pods", slices), Some(SERVICE_NAME), &queue),
        copies,
        gateways,
        gateway_api,
        listeners: Listeners::new(runtime.queue("listeners")),
        virtual_services: Arc::clone(virtual_services),
        claims: Claims::default(),
        restored: Restored::new(),
        served_by_defaults: Mutex::default(),
        prober: Prober::new(queue.clone(), options.longest_probe_pause()),
        strictness: options.probing,
        turns: Turns::new(queue.clone()),
        queue: queue.clone(),
        sweeps: sweeps.clone(),
    });
    subscribe(&controller);
    runtime.work(
        &controller.listeners.queue,
        1,
        Arc::clone(&controller),
        Controller::write_listeners,
    );
    runtime.work(&queue, WORKERS, Arc::clone(&controller), Controller::reconcile);
    runtime.work(&sweeps, 1, Arc::clone(&controller), Controller::sweep);
    controller.outputs.leases(Class::Istio).clone()
}

fn subscribe(controller: &Arc<Controller>) {
    let this = Arc::clone(controller);
    let enqueue_all = move || this.enqueue_all();
    controller.config.on_change(enqueue_all.clone());
    controller.outputs.on_change(enqueue_all);

    let this = Arc::clone(controller);
    controller.gateway_api.gateways.on_change(move |key| this.on_gateway_change(key));
    for children in controller.gateway_api.children() {
        let queue = controller.queue.clone();
        children
            .cache
            .on_change(move |index| ingress_in(index).into_iter().for_each(queue.enqueuer()));
    }

    let this = Arc::clone(controller);
    controller.ingresses.on_change(move |index| this.on_ingress_change(index));

    let on_child = |kind| {
        let this = Arc::clone(controller);
        move |key: &ChildIndex| this.on_child_change(kind, key)
    };
    let on_copy = on_child(ChildKind::Secret);
    controller.copies.cache.on_change(move |index| {
        if let NameOr::Name(key) = index {
            on_copy(&NameOr::Name(key.clone()));
        }
    });
    controller.gateways.cache.on_change(on_child(ChildKind::Gateway));
    controller.virtual_services.cache.on_change(on_child(ChildKind::VirtualService));
}

/// The index key of the children that the Ingress named `key` controls.
fn children_of(key: &ObjectKey) -> ChildIndex {
    owned_by(accessor_of(key).kind(), key)
}

impl Controller {
    async fn reconcile(self: Arc<Self>, key: ObjectKey) -> anyhow::Result<Action> {
        let ticket = self.turns.ticket(&key);
        self.twins.ensure_oldest()?;
        let outcome = match self.ingresses.of(&key).named(&key) {
            Ok(Some(stored)) if self.outputs.serves(stored.class) => match stored.is_deleting {
                true => self.leave(&key, Some(&stored)).await,
                false => self.serve(stored, &ticket).await,
            },
            Ok(Some(stored)) if self.awaits_other_controller(&stored)? => {
                self.serve(stored, &ticket).await
            }
            Ok(_) => self.leave(&key, None).await,
            Err(error) => Err(error.into()),
        };
        // Whatever the outcome, the sweep stops waiting for this Ingress. The sweep still keeps the
        // objects that its children refer to.
        if self.claims.stop_expecting(&key) {
            self.request_sweep();
        }
        if self.writer.is_dry_run() {
            self.listeners.queue.enqueue(Singleton);
        }
        outcome.map(|()| Action::AwaitChange)
    }

    fn enqueue_all(&self) {
        self.ingresses.keys().iter().for_each(|key| self.enqueue(key));
        self.listeners.queue.enqueue(Singleton);
        self.request_sweep();
    }

    fn enqueue(&self, ingress: &ObjectKey) {
        // An earlier leader may have made shared objects for it, so the sweep must wait.
        if !self.claims.contains(ingress) {
            self.claims.expect(ingress);
        }
        self.queue.enqueue(ingress.clone());
    }

    fn on_gateway_change(&self, key: &ObjectKey) {
        let config = self.config.current().ok().flatten().and_then(|config| config.gateway_api);
        let sides = [Visibility::Public, Visibility::ClusterLocal];
        if config.is_some_and(|config| sides.iter().any(|side| config.of(*side).key == *key)) {
            self.enqueue_all();
        }
    }

    fn on_ingress_change(&self, index: &NameOr<Use>) {
        match index {
            NameOr::Name(key) => self.enqueue(key),
            NameOr::Key(Use::Host(_)) => {
                let users = self.ingresses.namespaced.list(index).unwrap_or_default();
                users.iter().for_each(|user| self.queue.enqueue(user.target.key.clone()));
            }
            NameOr::Key(Use::Certificate(used)) => {
                if !self.ingresses.have_certificate(&used.0, &used.1) {
                    self.enqueue_overlapping(&used.0);
                }
            }
        }
    }

    fn on_child_change(&self, kind: ChildKind, index: &ChildIndex) {
        match (index, ingress_in(index)) {
            (_, Some(ingress)) => self.queue.enqueue(ingress.clone()),
            (NameOr::Name(key), _) => {
                self.claims.claimants(kind, key).iter().for_each(self.queue.enqueuer())
            }
            (NameOr::Key(ChildKey::Host(host)), _) => return self.enqueue_overlapping(host),
            (NameOr::Key(ChildKey::Owner(_)), _) => return,
        }
        self.request_sweep();
    }

    /// Enqueues the Ingresses whose wildcard Gateways may now get `host`, or lose it.
    fn enqueue_overlapping(&self, host: &str) {
        let index = NameOr::Key(ChildKey::Host(host.to_owned()));
        for gateway in self.gateways.cache.list(&index).unwrap_or_default() {
            let users = self.claims.claimants(ChildKind::Gateway, &gateway.target.key);
            users.iter().for_each(self.queue.enqueuer());
        }
        if host.starts_with('*') {
            self.claims.all_settled().iter().for_each(self.queue.enqueuer());
        }
    }

    fn keep_reading(&self, reader: &ObjectKey, reads: &Reads) {
        self.secrets.release(reader, |key| reads.secrets.contains(key));
        self.services.release(reader, |key| reads.services.contains(key));
        self.slices.release(reader, |key| reads.slices.contains(key));
    }
}
