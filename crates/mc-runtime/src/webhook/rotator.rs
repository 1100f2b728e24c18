//! Keeps the certificate, the configurations and the serving key in step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::jiff::Timestamp;
use mc_core::{ObjectKey, labels};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::Webhooks;
use super::registration::{Reachable, Registration};
use super::renewal::{Keys, Update};
use super::server::ServingKey;
use crate::cache::{Cache, Cached, Watch};
use crate::health::Health;
use crate::queue::Action;
use crate::writer::{Change, Writer};
use crate::{Kind, Runtime};

/// How long every API server is given to learn of a new bundle.
const SETTLING: Duration = Duration::from_secs(5);

/// How often the certificate's age is looked at.
const CHECK: Duration = Duration::from_secs(600);

const PART: &str = "webhook certificate";

struct CertRotator {
    webhooks: Arc<Webhooks>,
    writer: Writer,
    health: Health,
    secrets: Cache<Keys>,
    slices: Cache<Reachable>,
    /// A cache for each webhook configuration, by its name.
    registrations: BTreeMap<String, Cache<Registration>>,
    key: Arc<ServingKey>,
    /// The bundle that all configurations have, and since when we have seen that.
    registered: Mutex<Option<(Vec<u8>, Instant)>>,
}

pub(super) fn set_up(runtime: &mut Runtime, webhooks: &Arc<Webhooks>) -> Arc<ServingKey> {
    let secret = ObjectKey::new(runtime.namespace(), webhooks.secret);
    let queue = runtime.queue("webhooks");
    queue.enqueue(secret.clone());
    let enqueue = {
        let (queue, secret) = (queue.clone(), secret.clone());
        move |_: &ObjectKey| queue.enqueue(secret.clone())
    };

    let watch = Watch::all("webhook-secret", Kind::built_in::<Secret>());
    let secrets = runtime.cache(watch.namespace(&secret.namespace).named(&secret.name));
    secrets.on_change(enqueue.clone());
    let watch = Watch::all("webhook-endpoints", Kind::built_in::<EndpointSlice>());
    let ours = format!("{}={}", labels::SERVICE_NAME, webhooks.service);
    let slices = runtime.cache(watch.namespace(&secret.namespace).label_selector(ours));
    slices.on_change(enqueue.clone());
    let mut registrations = BTreeMap::new();
    for hook in &webhooks.hooks {
        registrations.entry(hook.configuration.clone()).or_insert_with(|| {
            let watch = match hook.mutating {
                true => Watch::all(
                    "mutating-webhooks",
                    Kind::built_in::<MutatingWebhookConfiguration>(),
                ),
                false => Watch::all(
                    "validating-webhooks",
                    Kind::built_in::<ValidatingWebhookConfiguration>(),
                ),
            };
            let cache = runtime.cache(watch.named(&hook.configuration));
            cache.on_change(enqueue.clone());
            cache
        });
    }

    runtime.health.set_unready(PART, "not loaded yet");
    let rotator = Arc::new(CertRotator {
        webhooks: Arc::clone(webhooks),
        writer: runtime.writer().without_lease(),
        health: runtime.health.clone(),
        secrets,
        slices,
        registrations,
        key: Arc::default(),
        registered: Mutex::default(),
    });
    let key = Arc::clone(&rotator.key);
    runtime.work_without_lease(&queue, rotator, async |rotator, secret| rotator.run(secret).await);
    key
}

impl CertRotator {
    async fn run(&self, secret: ObjectKey) -> anyhow::Result<Action> {
        let mut installed = Vec::new();
        for (name, cache) in &self.registrations {
            let hooks = Vec::from_iter(
                self.webhooks.hooks.iter().filter(|hook| hook.configuration == *name),
            );
            let ours = cache.all()?.pop().filter(|found| !found.leads_outside(&secret.namespace));
            installed.extend(ours.map(|registration| (hooks, cache, registration)));
        }
        if installed.is_empty() {
            self.health.set_ready(PART);
            return Ok(Action::AwaitChange);
        }

        let host = format!("{}.{}.svc", self.webhooks.service, secret.namespace);
        let current = self.secrets.get(&secret)?;
        let mut keys = current.as_ref().map(|current| current.value.clone()).unwrap_or_default();
        self.serve(&keys, &host);
        let trusted = (self.registered.lock().as_ref())
            .is_some_and(|(bundle, since)| bundle == keys.bundle() && since.elapsed() >= SETTLING);
        if let Some(update) = keys.step(&host, trusted, Timestamp::now())? {
            let written =
                self.writer.apply(&self.secrets, change(&secret, current.as_deref(), &update));
            keys = written.await?.map_or(keys, |written| written.value);
            self.serve(&keys, &host);
        }

        let slices = self.slices.list(&secret.sibling(self.webhooks.service))?;
        let reachable = slices.iter().any(|slice| slice.0);
        for (hooks, cache, registration) in installed {
            if let Some(patch) =
                registration.patch(&hooks, keys.bundle(), self.webhooks.keeps_other_cas, reachable)
            {
                *self.registered.lock() = None;
                self.writer.apply(cache, Change::Patch(registration.target.clone(), patch)).await?;
            }
        }

        let mut registered = self.registered.lock();
        registered.take_if(|(bundle, _)| bundle != keys.bundle());
        let (_, since) = registered.get_or_insert_with(|| (keys.bundle().to_vec(), Instant::now()));
        // A dry run does not requeue: it stores nothing, and would show a new key each time.
        Ok(match self.writer.is_dry_run() {
            true => Action::AwaitChange,
            false => Action::Requeue(SETTLING.checked_sub(since.elapsed()).unwrap_or(CHECK)),
        })
    }

    fn serve(&self, keys: &Keys, host: &str) {
        if let Some(key) = keys.serving(host, Timestamp::now()) {
            *self.key.0.lock() = Some(Arc::new(key));
            self.health.set_ready(PART);
        }
    }
}

fn change(secret: &ObjectKey, current: Option<&Cached<Keys>>, update: &Update) -> Change {
    match current {
        Some(current) => Change::Patch(current.target.clone(), json!({"data": update})),
        None => Change::Create(json!({
            "kind": "Secret",
            "metadata": {"namespace": secret.namespace, "name": secret.name},
            "data": update,
        })),
    }
}
