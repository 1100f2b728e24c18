//! What the syncer installs in a tenant: CoreDNS for a control plane of its own, and the objects that
//! stand for shared Services and metrics. It also finds what `SharingReady` has to say.

mod metrics;
mod services;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::{apps, core, rbac};
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use mc_core::{ObjectKey, Warning};
use mc_runtime::Kind;
use mc_runtime::cache::{Cache, Watch};
use mc_runtime::queue::{Action, Pending, is_transient};
use mc_runtime::remote::Remote;
use mc_runtime::writer::Change;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Semaphore;

pub(super) use self::metrics::unregister as unregister_metrics;
pub(super) use self::services::Sources;
use super::Tenants;
use super::conditions::Finding;
use super::connection::Connection;
use super::metrics_api::FrontProxy;
use crate::api::ClusterKey;
use crate::control_plane::dns;
use crate::conversion::keys;
use crate::conversion::names::SYSTEM;
use crate::json::Json;
use crate::kinds::class::SHARED_CRD;
use crate::kinds::pod::dependencies;
use crate::kinds::service::SERVICE;
use crate::manifest;
use crate::object::{CachedObject, Object};
use crate::plan::{Lookup, Side};

/// How soon a problem is looked at again.
const RETRY: Duration = Duration::from_secs(5);

/// What is known of one connection's add-ons.
pub(super) struct Addons {
    pub front_proxy: Mutex<Option<FrontProxy>>,
    pub metrics_turns: Semaphore,
    /// What is wrong with what is shared, once that is known.
    problems: Mutex<Option<Vec<String>>>,
    has_dns: AtomicBool,
}

impl Addons {
    pub(super) fn new() -> Self {
        let (front_proxy, problems, has_dns) = Default::default();
        Self { front_proxy, metrics_turns: Semaphore::new(4), problems, has_dns }
    }

    pub(super) fn finding(&self) -> Finding {
        self.problems.lock().as_ref().map(|problems| match problems.is_empty() {
            true => (true, "It has all that is shared with it.".to_owned()),
            false => (false, problems.join("; ")),
        })
    }
}

pub(super) fn subscribe(tenants: &Arc<Tenants>) {
    let all = Arc::clone(tenants);
    tenants.sources.on_change(move |source| {
        for tenant in all.all_live() {
            if tenant.config.sharing.services.iter().any(|it| it.from == *source) {
                all.check_sharing(&tenant);
            }
        }
    });
}

pub(super) async fn reconcile(tenants: Arc<Tenants>, key: ClusterKey) -> Result<Action> {
    let Some(tenant) = tenants.live(&key.0) else { return Ok(Action::AwaitChange) };
    let (sharing, addons) = (&tenant.config.sharing, &tenant.addons);
    let dns = install_dns(&tenants, &tenant).await;
    if let Some(error) = dns.as_ref().err().filter(|error| !is_transient(error)) {
        let warning = Warning::new("FailedCreate", format!("cannot install CoreDNS: {error:#}"));
        tenants.warn(&tenant.config.virtual_cluster, &warning).await;
    }

    let mut outcomes = vec![metrics::register(&tenants, &tenant).await];
    // The values change only with a restart.
    if addons.problems.lock().is_none() {
        services::remove_unshared(&tenants, &tenant).await?;
    }
    for service in &sharing.services {
        outcomes.push(services::share(&tenants, &tenant, service).await);
    }
    outcomes
        .extend(sharing.custom_resources.iter().map(|it| check_crd(&tenants, &tenant, &it.name)));
    let mut problems = sharing.mistakes.clone();
    for error in outcomes.into_iter().filter_map(Result::err) {
        problems.push(if is_transient(&error) { return Err(error) } else { format!("{error:#}") });
    }
    if tenants.writer.is_dry_run() {
        problems
            .iter()
            .for_each(|it| tenants.writer.print_note(&format!("NotSharingReady: {key}: {it}")));
    }
    let may_pass = problems.len() > sharing.mistakes.len();
    *addons.problems.lock() = Some(problems);
    tenants.update_conditions(&tenant);
    dns.map(|()| if may_pass { Action::Requeue(RETRY) } else { Action::AwaitChange })
}

/// The tenant may edit these objects. They are written again only if their manifest has changed, and
/// the Corefile never is.
async fn install_dns(tenants: &Tenants, tenant: &Connection) -> Result<()> {
    let has_service = tenants.caches(tenant).has(Side::Tenant, &SERVICE, &dependencies::dns());
    if !tenant.config.is_hosted || (has_service && tenant.addons.has_dns.load(Ordering::Relaxed)) {
        return Ok(());
    }
    let domain = &tenant.config.conversion.tenant.cluster_domain;
    for (kind, wanted) in
        dns::manifests(&tenants.options.control_planes, domain, &tenant.authorities)
    {
        let (cache, key) = (reader(&tenant.remote, kind)?, key_of(&wanted));
        let current = fetch(&cache, &key).await?;
        let stays = |it: &Object| {
            kind == "ConfigMap"
                || it.annotation(keys::MANIFEST).is_empty()
                || manifest::is_applied(&wanted, it)
        };
        if !current.as_ref().is_some_and(stays)
            && let Some(change) = manifest::apply(wanted, current.as_ref(), &[])
        {
            if kind == "Deployment" && current.is_some() {
                check_published_ca(tenant).await?;
            }
            tenants.writer.apply(&cache, change).await?;
        }
    }
    tenant.addons.has_dns.store(true, Ordering::Relaxed);
    Ok(())
}

/// A pod that started before the controller manager has published a new CA would get the old one.
async fn check_published_ca(tenant: &Connection) -> Result<()> {
    let key = ObjectKey::new(SYSTEM, "kube-root-ca.crt");
    let published = fetch(&reader(&tenant.remote, "ConfigMap")?, &key).await?;
    let published = published.as_ref().and_then(|it| it["data"]["ca.crt"].as_str());
    let unwrapped = |pem: &str| String::from_iter(pem.split_whitespace());
    ensure!(
        published.map(unwrapped) == Some(unwrapped(&tenant.authorities)),
        Pending("its new CA is not published yet".to_owned())
    );
    Ok(())
}

fn check_crd(tenants: &Tenants, tenant: &Connection, name: &str) -> Result<()> {
    let (caches, key) = (tenants.caches(tenant), ObjectKey::cluster_scoped(name));
    if caches.has(Side::Tenant, &SHARED_CRD, &key) && caches.has(Side::Super, &SHARED_CRD, &key) {
        return Ok(());
    }
    match (caches.get(Side::Super, &SHARED_CRD, &key)?, caches.state(&SHARED_CRD, &key).blocked) {
        (None, _) => bail!("the super cluster has no CRD {name}"),
        (Some(crd), _) if crd.text("spec.scope") != "Namespaced" => {
            bail!("{name} cannot be shared, since it is not namespaced")
        }
        (_, Some((_, why))) => bail!("the tenant's CRD {name} is not the super cluster's: {why}"),
        _ if tenants.writer.is_dry_run() => Ok(()),
        _ => bail!("the CRD {name} is being installed"),
    }
}

/// Gives the tenant's object of `kind` the fields of `wanted`, unless it is the tenant's own.
/// Returns the object as it was.
async fn apply(
    tenants: &Tenants,
    remote: &Remote,
    (kind, wanted): (&str, Value),
    owned: &[&str],
) -> Result<Option<Object>> {
    let (cache, key) = (reader(remote, kind)?, key_of(&wanted));
    let current = fetch(&cache, &key).await?;
    ensure!(
        current.as_deref().is_none_or(is_shared),
        "the tenant has a {kind} {key} of its own, which is left alone"
    );
    if let Some(change) = manifest::apply(wanted, current.as_ref(), owned) {
        tenants.writer.apply(&cache, change).await?;
    }
    Ok(current)
}

/// Deletes the tenant's object `key`, unless it is the tenant's own.
async fn remove(tenants: &Tenants, remote: &Remote, kind: &str, key: &ObjectKey) -> Result<()> {
    let cache = reader(remote, kind)?;
    if let Some(current) = fetch(&cache, key).await?.filter(|it| is_shared(it)) {
        tenants.writer.apply(&cache, Change::Delete(current.target)).await?;
    }
    Ok(())
}

fn is_shared(object: &Value) -> bool {
    !object.label(keys::SHARED).is_empty()
}

async fn fetch(cache: &Cache<CachedObject>, key: &ObjectKey) -> Result<Option<Object>> {
    Ok(cache.fetch_as(key).await?.map(Object::of_full))
}

fn key_of(object: &Value) -> ObjectKey {
    ObjectKey::new(object.namespace(), object.name())
}

/// These few objects are read live, which spares each tenant a watch of every such kind.
fn reader(remote: &Remote, kind: &str) -> Result<Cache<CachedObject>> {
    let api = match kind {
        "APIService" => Kind::built_in::<APIService>(),
        "ClusterRole" => Kind::built_in::<rbac::v1::ClusterRole>(),
        "ClusterRoleBinding" => Kind::built_in::<rbac::v1::ClusterRoleBinding>(),
        "ConfigMap" => Kind::built_in::<core::v1::ConfigMap>(),
        "Deployment" => Kind::built_in::<apps::v1::Deployment>(),
        "Endpoints" => Kind::built_in::<core::v1::Endpoints>(),
        "Namespace" => Kind::built_in::<core::v1::Namespace>(),
        "Service" => Kind::built_in::<core::v1::Service>(),
        "ServiceAccount" => Kind::built_in::<core::v1::ServiceAccount>(),
        _ => bail!("no add-on has a {kind}"),
    };
    Ok(remote.reader(Watch::all("tenant-addons", api)))
}
