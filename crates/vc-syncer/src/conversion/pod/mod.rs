//! Pods. A new copy goes through [`STEPS`]. For an existing copy, only mutable fields are compared.

mod affinity;
mod dns;
mod env;
pub mod hosts;
mod references;
mod status;
#[cfg(test)]
mod tests;
pub mod tokens;
mod update;

use std::collections::{BTreeMap, BTreeSet};

use mc_core::Warning;
use serde_json::Value;

pub use self::references::{config_maps_named, secrets_named};
pub use self::status::{gate_conditions, has_ended, refuse_ephemeral_container, virtual_status};
pub use self::update::{add_ephemeral_container, missing_ephemeral_container, resize, update};
use super::{Conversion, keys};
use crate::json::{ANNOTATIONS, Json, LABELS};

/// What a pod's copy depends on besides its original.
#[derive(Clone, Debug)]
pub struct PodContext<'a> {
    /// Its tenant.
    pub conversion: &'a Conversion,
    /// The Service that [`Conversion::control_plane_service`] names.
    pub control_plane: Value,
    /// The variables that `envFrom` sets, each after the name of its container.
    pub from_sources: BTreeSet<(String, String)>,
    /// The IP of the copy of `kube-system/kube-dns`.
    pub nameserver: Option<String>,
    /// For each legacy token Secret that it names, the name of the copy.
    pub legacy_secrets: BTreeMap<String, String>,
    /// The tenant's Namespaces, if [`selects_namespaces`].
    pub namespaces: Vec<Value>,
}

/// One conversion step: it reads the original and edits the copy.
pub type Step = fn(&PodContext, &Value, &mut Value) -> Result<(), Warning>;

/// In seconds.
pub(crate) const DEFAULT_GRACE_PERIOD: u32 = 30;

/// The steps that the syncer takes.
pub const STEPS: [Step; 8] = [
    reset_admitted_fields,
    tokens::swap,
    references::rename,
    env::add_api_server,
    env::resolve_fields,
    affinity::confine,
    dns::point_at_tenant,
    hosts::add_full_name,
];

pub use self::affinity::selects_namespaces;

/// The lists of containers that a pod can have.
pub(crate) const CONTAINERS: [&str; 3] =
    ["spec.initContainers", "spec.containers", "spec.ephemeralContainers"];

/// The copy of `original` after `steps`.
///
/// # Errors
///
/// Returns the warning of the first step that rejects the pod.
pub fn convert(
    pod_context: &PodContext,
    original: &Value,
    steps: &[Step],
) -> Result<Value, Warning> {
    let mut copy = pod_context.conversion.super_object(original);
    steps.iter().try_for_each(|step| step(pod_context, original, &mut copy))?;
    Ok(copy)
}

/// Labels `copy` with the Deployment that owns `replica_set`, its original's first owner. The
/// syncer does not do this.
pub fn add_deployment(replica_set: &Value, copy: &mut Value) {
    if let Some(deployment) = replica_set.items("metadata.ownerReferences").first() {
        copy.put(LABELS, keys::DEPLOYMENT_NAME, deployment.text("name"));
        copy.put(LABELS, keys::DEPLOYMENT_UID, deployment.text("uid"));
    }
}

/// Whether a pod gets variables for the Services of its namespace.
pub fn has_links(conversion: &Conversion, original: &Value) -> bool {
    !conversion.settings.disables_links && original.at("spec.enableServiceLinks") != false
}

/// Clears what the tenant's admission filled in, which the super cluster's will fill in again. Also
/// applies the syncer's settings, label and annotations.
fn reset_admitted_fields(
    pod_context: &PodContext,
    original: &Value,
    copy: &mut Value,
) -> Result<(), Warning> {
    let Conversion { tenant, settings } = pod_context.conversion;
    copy.clear(
        "spec",
        &["nodeName", "priority", "preemptionPolicy", "overhead", "ephemeralContainers"],
    );
    copy.put(LABELS, keys::CLUSTER, &*tenant.key);
    if settings.disables_token {
        copy.set("spec.automountServiceAccountToken", false);
    }
    if settings.disables_links {
        copy.set("spec.enableServiceLinks", false);
    }
    let gates =
        Vec::from_iter(original.items("spec.schedulingGates").iter().map(|gate| gate.text("name")));
    copy.put(ANNOTATIONS, keys::GATES, (!gates.is_empty()).then(|| gates.join(",")));
    copy.put(ANNOTATIONS, keys::RESOURCES, update::resources_hash(original));
    Ok(())
}

fn each_container(pod: &mut Value, mut edit: impl FnMut(&mut Value)) {
    CONTAINERS.iter().for_each(|list| pod.items_mut(list).iter_mut().for_each(&mut edit));
}

/// Edits each volume and each projected source. Both have a field named after their type.
fn each_source(pod: &mut Value, mut edit: impl FnMut(&mut Value)) {
    for volume in pod.items_mut("spec.volumes") {
        edit(volume);
        volume.items_mut("projected.sources").iter_mut().for_each(&mut edit);
    }
}

pub(crate) fn is_daemon(original: &Value) -> bool {
    original.item("metadata.ownerReferences", "kind", "DaemonSet").is_some()
}
