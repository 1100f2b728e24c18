//! Creates a pod's copy once all of its dependencies exist, since a pod spec is mostly immutable.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use mc_core::ObjectKey;
use mc_runtime::cache::CacheError;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::{API_SERVERS, POD, tokens, update};
use crate::conversion::pod::{self, PodContext};
use crate::conversion::secret::{is_legacy_token, legacy_name};
use crate::conversion::service::cluster_ip;
use crate::conversion::{Gate, keys, unsupported, virtual_owner};
use crate::json::Json;
use crate::kinds::endpoints::api_server;
use crate::kinds::namespace::{self, NAMESPACE};
use crate::kinds::secret::SECRET;
use crate::kinds::service::SERVICE;
use crate::kinds::service_account::SERVICE_ACCOUNT;
use crate::object::Object;
use crate::plan::{FailureReport, Input, NamespaceState, Plan, Side, Step, name_taken};

/// How long a pod waits for a dependency before an Event says why.
const DEPENDENCY_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn plan(
    input: &Input<'_>,
    plan: &mut Plan,
    original: &Object,
    is_name_taken: bool,
) -> Result<()> {
    // The owner gets the Event too, since a controller may replace its pod before anybody looks.
    let owner = original.items("metadata.ownerReferences").first().cloned();
    plan.report_failure(FailureReport::AtOnce { owner });
    ensure!(
        !original.has("spec.nodeName"),
        unsupported("a pod cannot choose its node with spec.nodeName")
    );
    ensure!(!is_name_taken, name_taken());
    let mut allowed = original.json.clone();
    let reports = update::apply_policy(input, &mut allowed, None)?;
    if let Some(missing) = missing_dependency(input, original)? {
        let what = format!("{missing} in the super cluster");
        plan.push(Step::WaitFor { what, timeout: Some(DEPENDENCY_TIMEOUT) });
        if !input.plans_past_waits {
            return Ok(());
        }
    }
    let copy = pod::convert(&pod_context(input, original)?, &allowed, &pod::STEPS)?;
    plan.report(reports);
    if tokens::are_due(input, original)? {
        tokens::issue(input, plan, original, None)?;
    }
    // The create is strict, since an older cluster would silently drop fields that it does not
    // know.
    plan.write(Side::Super, &POD, Change::CreateStrict(copy));
    Ok(())
}

/// Describes the first dependency that has no copy in the super cluster yet, if any.
fn missing_dependency(input: &Input<'_>, original: &Value) -> Result<Option<String>> {
    let (caches, namespace) = (input.caches, &input.key.namespace);
    if input.namespace != NamespaceState::Active {
        let blocked = caches.state(&NAMESPACE, &ObjectKey::cluster_scoped(namespace)).blocked;
        let taken = namespace::taken();
        ensure!(blocked.is_none_or(|(_, why)| why != taken.message), taken);
        return Ok(Some("its namespace".to_owned()));
    }
    let account = original.text("spec.serviceAccountName");
    if !account.is_empty()
        && !caches.has(Side::Super, &SERVICE_ACCOUNT, &input.copy_key().sibling(account))
    {
        return Ok(Some(format!("the ServiceAccount {account}")));
    }
    if control_plane(input)?.is_none() {
        return Ok(Some("the Service of its API server".to_owned()));
    }
    let mut services = Vec::new();
    if pod::has_links(input.conversion(), original) {
        services = caches.names(Side::Tenant, &SERVICE, Some(namespace));
    }
    services.extend(Some(dns()).filter(|dns| caches.has(Side::Tenant, &SERVICE, dns)));
    let is_awaited = |service: &ObjectKey| {
        // A pod goes without the variables of a stuck Service, but it always waits for DNS.
        let is_stuck = *service != dns() && caches.state(&SERVICE, service).is_stuck(input.instant);
        !is_stuck && !caches.has(Side::Super, &SERVICE, &input.config.copy_key(&SERVICE, service))
    };
    Ok(services.into_iter().find(is_awaited).map(|service| format!("the Service {service}")))
}

pub(super) fn pod_context<'a>(input: &Input<'a>, original: &Value) -> Result<PodContext<'a>> {
    let (conversion, copy_key) = (input.conversion(), input.copy_key());
    let mut legacy_secrets = BTreeMap::new();
    for name in pod::secrets_named(original) {
        let secret = input.caches.get(Side::Tenant, &SECRET, &input.key.sibling(&name))?;
        let Some(secret) = secret.filter(|secret| is_legacy_token(secret)) else { continue };
        let copies = input.caches.list(Side::Super, &SECRET, &copy_key.sibling(&name))?;
        let copy = copies.into_iter().find(|copy| copy.label(keys::SECRET_UID) == secret.uid());
        let copy_name = copy.map_or_else(|| legacy_name(&secret), |copy| copy.target.key.name);
        legacy_secrets.insert(name, copy_name);
    }
    let all_if = |is_needed: bool, side, kind, namespace| -> Result<Vec<Value>, CacheError> {
        let objects = is_needed.then(|| input.each(side, kind, namespace));
        objects.into_iter().flatten().map(|object| Ok(object?.json)).collect()
    };
    let has_links = pod::has_links(conversion, original);
    Ok(PodContext {
        conversion,
        control_plane: control_plane(input)?.map_or(json!({}), |service| service.json),
        services: all_if(has_links, Side::Super, &SERVICE, Some(&*copy_key.namespace))?,
        nameserver: own_service(input, &dns())?.as_deref().and_then(cluster_ip).map(str::to_owned),
        namespaces: all_if(pod::selects_namespaces(original), Side::Tenant, &NAMESPACE, None)?,
        legacy_secrets,
    })
}

fn control_plane(input: &Input<'_>) -> Result<Option<Object>> {
    let conversion = input.conversion();
    let service = if conversion.has(Gate::SuperClusterServiceNetwork) {
        input.caches.get(Side::Super, &API_SERVERS, &conversion.control_plane_service())?
    } else {
        own_service(input, &api_server())?
    };
    Ok(service.filter(|service| cluster_ip(service).is_some()))
}

/// The copy of one of the tenant's Services. The owner is checked, since the super Namespace may be
/// another tenant's.
fn own_service(input: &Input<'_>, key: &ObjectKey) -> Result<Option<Object>> {
    let copy = input.caches.get(Side::Super, &SERVICE, &input.config.copy_key(&SERVICE, key))?;
    let owner = (&*input.conversion().tenant.key, &*key.namespace);
    Ok(copy.filter(|copy| virtual_owner(copy) == owner))
}

fn dns() -> ObjectKey {
    ObjectKey::new("kube-system", "kube-dns")
}
