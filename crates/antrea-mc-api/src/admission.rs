//! Admission webhook helpers that the leader and the member share.

use kube::core::DynamicObject;
use kube::core::admission::{AdmissionResponse, Operation};
use mc_runtime::webhook::{Hook, Request, Webhooks};
use serde::Deserialize;
use serde_json::json;

use crate::GROUP;
use crate::cluster_set::{ClusterSets, Spec};

/// The `hooks`, served behind Antrea's webhook Service, with their certificate in `secret`.
pub fn webhooks(secret: &'static str, hooks: Vec<Hook>) -> Webhooks {
    Webhooks { service: "antrea-mc-webhook-service", secret, keeps_other_cas: true, hooks }
}

/// A webhook with Antrea's name and path for `kind`, which is in lower case. Its configuration's
/// name begins with `prefix`.
pub fn hook(
    prefix: &str,
    mutating: bool,
    kind: &str,
    operations: &[&str],
    review: impl Fn(&Request) -> AdmissionResponse + Send + Sync + 'static,
) -> Hook {
    let version = if kind == "clusterset" { "v1alpha2" } else { "v1alpha1" };
    let (verb, adjective) =
        if mutating { ("mutate", "mutating") } else { ("validate", "validating") };
    Hook {
        configuration: format!("{prefix}antrea-mc-{adjective}-webhook-configuration"),
        name: format!("{}{kind}.kb.io", &verb[..1]),
        mutating,
        path: format!("/{verb}-multicluster-crd-antrea-io-{version}-{kind}"),
        rules: json!([{"apiGroups": [GROUP], "apiVersions": [version], "operations": operations, "resources": [format!("{kind}s")], "scope": "*"}]),
        review: Box::new(review),
    }
}

/// Allows `request`, or denies it with the error.
pub fn answer(request: &Request, outcome: anyhow::Result<()>) -> AdmissionResponse {
    let response = AdmissionResponse::from(request);
    match outcome {
        Ok(()) => response,
        Err(why) => response.deny(why),
    }
}

/// The Namespace and name of the caller, if it is a ServiceAccount.
pub fn service_account(request: &Request) -> Option<(&str, &str)> {
    request.user_info.username.as_deref()?.strip_prefix("system:serviceaccount:")?.split_once(':')
}

/// Checks that a Namespace has at most one ClusterSet, and that its cluster IDs do not change.
///
/// # Errors
///
/// If `request` would break that.
pub fn check_cluster_set(request: &Request, sets: &ClusterSets) -> anyhow::Result<()> {
    let spec = |set: &DynamicObject| Spec::deserialize(&set.data["spec"]).unwrap_or_default();
    if let Some((old, new)) =
        request.old_object.as_ref().map(spec).zip(request.object.as_ref().map(spec))
    {
        anyhow::ensure!(
            old.cluster.is_empty() || old.cluster == new.cluster,
            "spec.clusterID cannot change"
        );
        anyhow::ensure!(old.leader_id() == new.leader_id(), "the leader's clusterID cannot change");
    }
    match sets.cache.all()?.iter().map(|set| &set.target.key).find(|key| key.name != request.name) {
        Some(other) if request.operation == Operation::Create => {
            anyhow::bail!("there is the ClusterSet {other} already")
        }
        _ => Ok(()),
    }
}
