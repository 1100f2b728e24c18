//! What must be in the super cluster before a pod's copy is.

use std::time::Duration;

use anyhow::{Result, ensure};
use mc_core::ObjectKey;
use serde_json::Value;

use super::API_SERVERS;
use crate::conversion::names::ROOT_CA;
use crate::conversion::service::cluster_ip;
use crate::conversion::{Gate, keys, pod, virtual_owner};
use crate::json::Json;
use crate::kinds::claim::CLAIM;
use crate::kinds::config_map::CONFIG_MAP;
use crate::kinds::endpoints::api_server;
use crate::kinds::isolation::{self, ISOLATION};
use crate::kinds::namespace::{self, NAMESPACE};
use crate::kinds::network_policy::NETWORK_POLICY;
use crate::kinds::secret::{SECRET, is_view};
use crate::kinds::service::SERVICE;
use crate::kinds::service_account::SERVICE_ACCOUNT;
use crate::object::{DATA, Object};
use crate::plan::{Input, Kind, NamespaceState, Side};

/// How long a pod waits before an Event says why.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);

/// Describes the first dependency that is missing or out of date, if any.
pub(super) fn missing(input: &Input<'_>, original: &Value) -> Result<Option<String>> {
    let (caches, namespace, copy_key) = (input.caches, &input.key.namespace, input.copy_key());
    if input.namespace != NamespaceState::Active {
        let blocked = caches.state(&NAMESPACE, &ObjectKey::cluster_scoped(namespace)).blocked;
        let taken = namespace::taken();
        ensure!(blocked.is_none_or(|(_, why)| why != taken.message), taken);
        return Ok(Some("its namespace".to_owned()));
    }
    let account = original.text("spec.serviceAccountName");
    if !account.is_empty() && !caches.has(Side::Super, &SERVICE_ACCOUNT, &copy_key.sibling(account))
    {
        return Ok(Some(format!("the ServiceAccount {account}")));
    }
    let exists = |name: &&str| caches.has(Side::Super, &ISOLATION, &copy_key.sibling(*name));
    if caches.is_isolated(&copy_key.namespace)? && !isolation::PER_NAMESPACE.iter().all(exists) {
        return Ok(Some("the NetworkPolicies that isolate its namespace".to_owned()));
    }
    if control_plane(input)?.is_none() {
        return Ok(Some("the Service of its API server".to_owned()));
    }
    let has_dns = input.config.is_hosted || caches.has(Side::Tenant, &SERVICE, &dns());
    if has_dns && !has_copy(input, &SERVICE, &dns()) {
        return Ok(Some(format!("the Service {}", dns())));
    }
    // The kubelet makes variables only for the Services that exist when a container starts.
    let has_links = pod::has_links(input.conversion(), original);
    for kind in [&NETWORK_POLICY].into_iter().chain(has_links.then_some(&SERVICE)) {
        let mut all = caches.names(Side::Tenant, kind, Some(namespace)).into_iter();
        if let Some(key) =
            all.find(|key| !has_copy(input, kind, key) && !is_stuck(input, kind, key))
        {
            return Ok(Some(format!("the {kind} {key}")));
        }
    }
    for volume in original.items("spec.volumes") {
        if let Some(claim) = missing_claim(input, original, volume)? {
            return Ok(Some(format!("the {CLAIM} {claim}")));
        }
    }
    for (kind, names) in
        [(&CONFIG_MAP, pod::config_maps_named(original)), (&SECRET, pod::secrets_named(original))]
    {
        for name in names {
            if is_out_of_date(input, kind, &input.key.sibling(&name))? {
                return Ok(Some(format!("the {kind} {name}")));
            }
        }
    }
    Ok(None)
}

fn has_copy(input: &Input<'_>, kind: Kind, key: &ObjectKey) -> bool {
    input.caches.has(Side::Super, kind, &input.config.copy_key(kind, key))
}

/// A pod goes ahead without an object whose copy is rejected or keeps failing.
fn is_stuck(input: &Input<'_>, kind: Kind, key: &ObjectKey) -> bool {
    input.caches.state(kind, key).is_stuck(input.instant)
}

/// The claim that `volume` names, if what has that name in the super cluster is not its copy.
fn missing_claim(input: &Input<'_>, pod: &Value, volume: &Value) -> Result<Option<String>> {
    let name = match volume.at("persistentVolumeClaim.claimName").as_str() {
        Some(name) => name.to_owned(),
        None if volume.has("ephemeral") => format!("{}-{}", pod.name(), volume.text("name")),
        None => return Ok(None),
    };
    let claim = input.caches.get(Side::Tenant, &CLAIM, &input.key.sibling(&name))?;
    let copy = input.caches.get(Side::Super, &CLAIM, &input.copy_key().sibling(&name))?;
    let is_ready = match (claim, copy) {
        (Some(claim), Some(copy)) => {
            // A StatefulSet's pods have one name, so an ephemeral claim may be a predecessor's.
            let is_its_own = claim.item("metadata.ownerReferences", "uid", pod.uid()).is_some();
            copy.annotation(keys::UID) == claim.uid()
                && !claim.is_terminating()
                && (is_its_own || !volume.has("ephemeral"))
        }
        // With no claim of that name, the super cluster's scheduler waits for it and says so.
        (_, copy) => copy.is_none(),
    };
    Ok((!is_ready).then_some(name))
}

/// Whether the tenant has this ConfigMap or Secret, and its copy lacks some of its data.
fn is_out_of_date(input: &Input<'_>, kind: Kind, key: &ObjectKey) -> Result<bool> {
    // Its watch may lag behind that of the pods. Every pod names the CA, which hardly changes.
    let original = match key.name == ROOT_CA {
        true => input.caches.get(Side::Tenant, kind, key)?,
        false => input.get_live(Side::Tenant, kind, key)?,
    };
    let needs_copy =
        |it: &Object| !(is_stuck(input, kind, key) || (kind == &SECRET && is_view(it)));
    let Some(original) = original.filter(needs_copy) else { return Ok(false) };
    // A webhook in the super cluster may change the data, which then never agrees.
    let has_waited = input.state.blocked.as_ref().is_some_and(|(since, why)| {
        let is_for_data =
            [&CONFIG_MAP, &SECRET].iter().any(|kind| why.contains(&format!("for the {kind} ")));
        is_for_data && input.instant.duration_since(*since) >= TIMEOUT
    });
    let copies = input.caches.list(Side::Super, kind, &input.config.copy_key(kind, key))?;
    Ok(!copies.iter().any(|copy| {
        copy.annotation(keys::UID) == original.uid()
            && (has_waited || DATA.iter().all(|field| copy[field] == original[field]))
    }))
}

pub(super) fn control_plane(input: &Input<'_>) -> Result<Option<Object>> {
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
pub(super) fn own_service(input: &Input<'_>, key: &ObjectKey) -> Result<Option<Object>> {
    let copy = input.caches.get(Side::Super, &SERVICE, &input.config.copy_key(&SERVICE, key))?;
    let owner = (&*input.conversion().tenant.key, &*key.namespace);
    Ok(copy.filter(|copy| virtual_owner(copy) == owner))
}

pub(crate) fn dns() -> ObjectKey {
    ObjectKey::new("kube-system", "kube-dns")
}
