//! Lets Knative's activator reach a chosen pod of a Revision through the mesh. A request with the
//! header `K-Passthrough-Lb` bypasses Istio's load balancing.

use std::sync::Arc;

use mc_core::derived::controller_reference;
use mc_core::{ObjectKey, Warning};
use mc_runtime::Runtime;
use mc_runtime::cache::{Availability, Cache, Cached, Meta, Projection};
use mc_runtime::queue::Action;
use mc_runtime::writer::Writer;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::api::{self, Class, Classes, KNATIVE_VERSION};
use crate::children::{
    CachedRoute, Child, ChildKind, ChildReconciler, NotOwned, Pauses, RoutesPlan, confirm, deletes,
    owned_by, owner_in,
};
use crate::config::{ClusterSettings, LiveConfig};
use crate::twins::Twins;

const KIND: &str = "ServerlessService";
const WORKERS: usize = 4;

struct Controller {
    writer: Writer,
    config: Arc<LiveConfig>,
    twins: Arc<Twins>,
    services: Cache<Serverless>,
    rules: ChildReconciler<CachedRoute>,
    virtual_services: Arc<ChildReconciler<CachedRoute>>,
    /// Those of Istio's class.
    leases: Availability,
}

#[derive(Clone, PartialEq)]
struct Serverless {
    /// The Service that selects the Revision's pods.
    private_service: String,
}

#[derive(Deserialize)]
struct Body {
    status: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    private_service_name: String,
}

impl Projection for Serverless {
    type Body = Body;
    type Index = ObjectKey;

    /// A ServerlessService that is being deleted is not cached: the garbage collector takes its
    /// children.
    fn index(meta: &Meta) -> Vec<ObjectKey> {
        Vec::from_iter(meta.deletion_timestamp.is_none().then(|| meta.key()))
    }

    fn project(_: Meta, body: Body) -> anyhow::Result<Self> {
        let status = body.status.and_then(|status| Status::deserialize(&*status).ok());
        Ok(Self { private_service: status.map(|it| it.private_service_name).unwrap_or_default() })
    }
}

pub(crate) fn set_up(
    runtime: &mut Runtime,
    classes: &Classes,
    config: &Arc<LiveConfig>,
    twins: &Arc<Twins>,
    virtual_services: &Arc<ChildReconciler<CachedRoute>>,
    leases: Availability,
) {
    let queue = runtime.queue("serverlessservice");
    let controller = Controller {
        writer: runtime.writer().clone(),
        config: Arc::clone(config),
        twins: Arc::clone(twins),
        services: runtime
            .cache(api::knative("serverlessservices", KIND).only_if(classes.has(Class::Istio))),
        rules: ChildReconciler::new(
            runtime,
            classes.watch(Class::Istio, api::istio("destinationrules", "DestinationRule")),
        ),
        virtual_services: Arc::clone(virtual_services),
        leases,
    };
    controller.services.on_change(queue.enqueuer());
    for children in [&controller.rules.cache, &virtual_services.cache] {
        let queue = queue.clone();
        children.on_change(move |index| {
            if let Some(key) = owner_in(index, KIND) {
                queue.enqueue(key.clone());
            }
        });
    }
    let (services, all) = (controller.services.clone(), queue.clone());
    let enqueue_all = move || services.keys().iter().for_each(all.enqueuer());
    config.on_change(enqueue_all.clone());
    controller.leases.on_change(enqueue_all.clone());
    controller.rules.cache.availability().on_change(enqueue_all);
    runtime.work(&queue, WORKERS, Arc::new(controller), Controller::reconcile);
}

impl Controller {
    async fn reconcile(self: Arc<Self>, key: ObjectKey) -> anyhow::Result<Action> {
        // After a restore this cache may relist later than the caches of the children.
        self.services.synced().await;
        let Some((service, config)) = self.services.get(&key)?.zip(self.config.current()?) else {
            return Ok(Action::AwaitChange);
        };
        if !self.rules.cache.availability().is_available() || !self.leases.is_available() {
            return Ok(Action::AwaitChange);
        }
        self.twins.ensure_oldest()?;
        let (owner, mut pauses) = (owned_by(KIND, &key), Pauses::default());
        // The VirtualService refers to the DestinationRule's subsets, so it is created after the
        // rule and deleted before it.
        if !config.network.pod_addressability && !self.config.assumed()?.network {
            for reconciler in [&*self.virtual_services, &self.rules] {
                reconciler.delete(deletes(&reconciler.cache.list(&owner)?, &[])).await?;
            }
        } else if config.network.pod_addressability && !service.private_service.is_empty() {
            for (reconciler, child) in [&self.rules, &self.virtual_services]
                .into_iter()
                .zip(children(&service, &config.settings))
            {
                let plan = RoutesPlan::new(&reconciler.cache.list(&owner)?, vec![child]);
                if plan.creates_any() {
                    confirm(&self.services, &service.target).await?;
                }
                let kept = reconciler.apply(plan).await;
                if let Some(refusal) =
                    kept.as_ref().err().and_then(|error| error.downcast_ref::<NotOwned>())
                {
                    self.writer
                        .raise_event(
                            &self.services,
                            &service.target,
                            &Warning::new("InternalError", refusal.to_string()),
                        )
                        .await;
                }
                pauses.pass_over(kept)?;
            }
        }
        pauses.into_result().map(|()| Action::AwaitChange)
    }
}

/// The DestinationRule and the VirtualService.
fn children(service: &Cached<Serverless>, settings: &ClusterSettings) -> [Child; 2] {
    let key = service.target.key.sibling(&service.private_service);
    let host = settings.service_host(&key.namespace, &key.name);
    let subset =
        |name, policy| json!({"name": name, "trafficPolicy": {"loadBalancer": {"simple": policy}}});
    let to = |subset| json!([{"destination": {"host": host, "subset": subset}}]);
    let rule = json!({"host": host, "subsets": [subset("normal", "LEAST_REQUEST"), subset("direct", "PASSTHROUGH")]});
    let asks = json!([{"headers": {"K-Passthrough-Lb": {"exact": "true"}}}]);
    let routes = json!({"hosts": [host], "http": [{"match": asks, "route": to("direct")}, {"route": to("normal")}]});
    let owner =
        controller_reference(KNATIVE_VERSION, KIND, &service.target.key.name, &service.target.uid);
    [(ChildKind::DestinationRule, rule), (ChildKind::VirtualService, routes)]
        .map(|(kind, spec)| Child::owned(kind, key.clone(), owner.clone(), spec))
}
