//! The admission webhook that gives a tenant's Service its IP. The leader registers itself in each
//! tenant, and answers from that tenant's caches. A call that fails is ignored, so that tenants can
//! create Services while the syncer is away.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use data_encoding::BASE64;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::core::admission::AdmissionResponse;
use mc_core::{ObjectKey, Warning};
use mc_runtime::Kind;
use mc_runtime::cache::{Cache, Watch};
use mc_runtime::queue::Action;
use mc_runtime::remote::Remote;
use mc_runtime::webhook::{DirectWebhook, Request, Reviewer, Route};
use mc_runtime::writer::Change;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tracing::debug;

use super::Tenants;
use super::reachability::Reachability;
use crate::api::ClusterKey;
use crate::cluster::Caches;
use crate::conversion::keys;
use crate::conversion::service::ips_of;
use crate::kinds::service::admission::{self, Review};
use crate::kinds::service::health_check;
use crate::object::{CachedObject, Object};

/// The configuration's name ends in its format version.
const NAME: &str = "vc-syncer-v1";

const ROUTE: &str = "/services";

/// How long an IP that was given out may be missing from the caches.
const CACHE_LAG: Duration = Duration::from_secs(30);

/// A tenant can call with any JSON, which takes many times its size when it is parsed.
const BODY_LIMIT: usize = 512 << 10;

/// How many of one tenant's large requests are read at a time.
const AT_A_TIME: usize = 8;

/// The most IPs that one tenant is given within [`CACHE_LAG`].
const MOST_RECENT: usize = 4096;

/// Keys the token in each tenant's path, so that nobody else can call in that tenant's name.
static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// The webhook's configuration in one tenant, and the IPs that the tenant has just been given.
pub(super) struct Registration {
    configurations: Cache<CachedObject>,
    recent: Mutex<Vec<(Instant, IpAddr)>>,
    permits: Arc<Semaphore>,
    pub(super) reachability: Reachability,
}

impl Registration {
    pub(super) fn of(remote: &Remote) -> Self {
        let kind = Kind::built_in::<MutatingWebhookConfiguration>();
        let configurations = remote.reader(Watch::all("tenant-webhooks", kind));
        Self {
            configurations,
            recent: Mutex::default(),
            permits: Arc::new(Semaphore::new(AT_A_TIME)),
            reachability: Reachability::of(remote),
        }
    }

    /// Gives the configuration these `webhooks`, or without any deletes it.
    pub(super) async fn set(&self, tenants: &Tenants, webhooks: Option<Value>) -> Result<()> {
        let live = self.configurations.fetch(&ObjectKey::cluster_scoped(NAME)).await?;
        let change = match (live.as_ref().map(Object::of), webhooks) {
            (None, None) => return Ok(()),
            (Some(live), Some(webhooks)) if live["webhooks"] == webhooks => return Ok(()),
            (Some(live), Some(webhooks)) => {
                Change::Patch(live.target, json!({"webhooks": webhooks}))
            }
            (None, Some(webhooks)) => {
                Change::Create(json!({"metadata": {"name": NAME}, "webhooks": webhooks}))
            }
            (Some(live), None) => Change::Delete(live.target),
        };
        tenants.writer.apply(&self.configurations, change).await.map(drop)
    }

    /// Gives `service` its first IP, and returns a warning for its creator.
    fn admit(
        &self,
        caches: Caches<'_>,
        request: &Request,
        service: &mut Value,
    ) -> Result<Option<Warning>> {
        let mut recent = self.recent.lock();
        recent.retain(|(given, _)| given.elapsed() < CACHE_LAG);
        if recent.len() >= MOST_RECENT {
            return Ok(None);
        }
        let review = Review {
            config: &caches.tenant.config,
            caches: &caches,
            key: &ObjectKey::new(request.namespace.as_deref().unwrap_or_default(), &request.name),
            is_new: request.old_object.is_none(),
            recent: &Vec::from_iter(recent.iter().map(|(_, ip)| *ip)),
            random: fastrand::u32(..),
        };
        let warning = review.give_ip(service)?;
        recent.extend(ips_of(service).filter(|_| !request.dry_run).map(|ip| (Instant::now(), ip)));
        Ok(warning)
    }
}

/// Registers this process in a tenant. It runs at each check, which also undoes a tenant's edits.
pub(super) async fn register(tenants: Arc<Tenants>, key: ClusterKey) -> Result<Action> {
    // The configuration is about this process, so a dry run does not show it as a change.
    let Some(tenant) = tenants.live(&key.0).filter(|_| !tenants.writer.is_dry_run()) else {
        return Ok(Action::AwaitChange);
    };
    let webhooks = tenants.webhook.as_ref().map(|server| webhooks(server, &key.0));
    tenant.registration.set(&tenants, webhooks).await?;
    if tenants.webhook.is_none() {
        return Ok(Action::AwaitChange);
    }
    let action = tenant.registration.reachability.check().await;
    tenants.update_conditions(&tenant);
    Ok(action)
}

impl Reviewer for Tenants {
    fn route(&self, path: &str) -> Option<Route<'_>> {
        let permits = Arc::clone(&self.get(tenant_in(path)?)?.registration.permits);
        Some(Route { name: ROUTE, body_limit: BODY_LIMIT, permits })
    }

    fn review(&self, path: &str, request: &Request) -> AdmissionResponse {
        let mut response = AdmissionResponse::from(request);
        let (old, before) = (json!(request.old_object), json!(request.object));
        let mut service = before.clone();
        let tenant = tenant_in(path).and_then(|key| self.live(key));
        tenant.iter().for_each(|tenant| tenant.registration.reachability.note_call());
        let outcome = match tenant {
            Some(tenant) if admission::needs_ip(&old) => {
                tenant.registration.admit(self.caches(&tenant), request, &mut service)
            }
            _ => Ok(admission::keep_ip(&old, &mut service)),
        };
        let Ok(warning) = outcome.inspect_err(|error| debug!("choosing no IP: {error:#}")) else {
            return response;
        };
        let warnings = warning.into_iter().chain(health_check::keep_port(&old, &mut service));
        response.warnings = Some(warnings.map(|warning| warning.message).collect());
        response.clone().with_patch(json_patch::diff(&before, &service)).unwrap_or(response)
    }
}

fn path_of(tenant: &str) -> String {
    format!("{ROUTE}/{tenant}/{:016x}", SECRET.hash_one(tenant))
}

fn tenant_in(path: &str) -> Option<&str> {
    path.split('/').nth(2).filter(|tenant| path == path_of(tenant))
}

/// Every field that the API server would default is given, so that what is stored compares equal.
fn webhooks(server: &DirectWebhook, tenant: &str) -> Value {
    // Few updates are of interest, and the others should not wait for a syncer that is away.
    let is_of_interest = format!(
        "oldObject == null || oldObject.spec.type == 'ExternalName' \
         ? object.spec.type != 'ExternalName' && object.spec.?clusterIP.orValue('') != 'None' \
         : ['{}', '{}'].exists(key, oldObject.metadata.?annotations[?key].hasValue())",
        keys::ASKED_IP,
        keys::ASKED_HEALTH_PORT
    );
    json!([{
        "name": "service-ips.tenancy.x-k8s.io",
        "clientConfig": {
            "url": format!("{}{}", server.origin, path_of(tenant)),
            "caBundle": BASE64.encode(server.ca_bundle.as_bytes()),
        },
        "rules": [{
            "operations": ["CREATE", "UPDATE"],
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "resources": ["services"],
            "scope": "Namespaced",
        }],
        "matchConditions": [{"name": "needs-an-ip", "expression": is_of_interest}],
        "failurePolicy": "Ignore",
        "timeoutSeconds": 1,
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        "matchPolicy": "Equivalent",
        "reinvocationPolicy": "Never",
        "namespaceSelector": {},
        "objectSelector": {},
    }])
}
