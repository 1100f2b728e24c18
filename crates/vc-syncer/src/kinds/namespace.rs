//! Super Namespaces: one for each of a tenant's.

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::Namespace;
use mc_core::{ObjectKey, Warning};
use mc_runtime::queue::Pending;
use mc_runtime::writer::Change;
use serde_json::Value;

use super::claim::CLAIM;
use super::isolation::{self, ISOLATION};
use super::{custom, network_policy};
use crate::conversion::keys;
use crate::conversion::names::SYSTEM;
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::object::Object;
use crate::plan::{Input, KindSpec, LiveRead, MOST_REPORTS, Plan, Scope, Side, Step};
use crate::policy::{self, ENFORCE};

/// No cluster works without these, so no quota refuses them.
const BUILT_IN: [&str; 4] = ["default", SYSTEM, "kube-public", "kube-node-lease"];

pub(crate) static NAMESPACE: KindSpec = KindSpec {
    scope: Scope::Special,
    super_watch: |watch| watch,
    is_dependency: true,
    // The copy of a NetworkPolicy names the Namespaces that its original selects.
    related: |caches, _, _, _| network_policy::keys(caches, None),
    ..KindSpec::downward::<Namespace>("namespaces", plan)
};

fn plan(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    let (name, conversion) = (&input.key.name, input.conversion());
    let key = ObjectKey::cluster_scoped(conversion.super_namespace(name));
    let original = input.original()?;
    let mut copy = input.caches.get(Side::Super, &NAMESPACE, &key)?;
    if copy.is_none() && original.is_some() && input.state.may_have_conflict() {
        copy = input.get_live(Side::Super, &NAMESPACE, &key)?;
    }
    match (original, copy) {
        (Some(_), Some(copy)) if !is_ours(input, &copy) => bail!(taken()),
        (_, Some(copy)) if !is_ours(input, &copy) || copy.is_terminating() => Ok(()),
        // The uid annotation on the copy of `kube-system` records the tenant's identity. Only an
        // administrator changes it.
        (Some(original), Some(copy))
            if name == SYSTEM && copy.annotation(keys::UID) != original.uid() =>
        {
            Ok(())
        }
        (Some(original), Some(copy)) => update(input, plan, &original, copy),
        (None, Some(copy)) => delete_unless_it_has_claims(input, plan, copy),
        (Some(original), None) if !original.is_terminating() => {
            let mut copy = conversion.super_namespace_object(&original);
            apply_metadata_policy(input, plan, (&original, &Value::Null), &mut copy)?;
            policy::label_namespace(&input.config.policy, &mut copy);
            isolation::mark(input, None, &mut copy)?;
            if !BUILT_IN.contains(&name.as_str()) {
                plan.check_quota(input, &Value::Null, &copy);
            }
            plan.write(Side::Super, &NAMESPACE, Change::Create(copy));
            Ok(())
        }
        (_, None) => Ok(()),
    }
}

fn is_ours(input: &Input<'_>, copy: &Value) -> bool {
    let owner = ObjectKey::new(copy.annotation(keys::VC_NAMESPACE), copy.annotation(keys::VC_NAME));
    copy.annotation(keys::NAMESPACE) == input.key.name
        && input.config.owns(copy.annotation(keys::CLUSTER), &owner, copy.annotation(keys::VC_UID))
}

fn update(input: &Input<'_>, plan: &mut Plan, original: &Value, mut copy: Object) -> Result<()> {
    if let Some(warning) = input.config.policy.lacks_pod_security(&copy) {
        plan.push(Step::WarnAdministrator(warning));
    }
    let mut desired = copy.json.clone();
    if copy.annotation(keys::UID) != original.uid() {
        let is_current = input.original_exists(original.uid())?;
        ensure!(is_current, Pending("the tenant's Namespace is changing".to_owned()));
        plan.push(Step::LogAdoption(copy.target.key.clone()));
        desired.put(ANNOTATIONS, keys::UID, original.uid());
    }
    input.conversion().copy_meta_down(original, &mut desired);
    apply_metadata_policy(input, plan, (original, &copy), &mut desired)?;
    desired.put(LABELS, keys::CLUSTER, &*input.conversion().tenant.key);
    // A level that an administrator has set stays, and an adopted Namespace gets none.
    if !copy.label(ENFORCE).is_empty() && !copy.foreign.labels.contains_key(ENFORCE) {
        policy::label_namespace(&input.config.policy, &mut desired);
    }
    isolation::mark(input, Some(&copy), &mut desired)?;
    plan.converge(input, (Side::Super, &NAMESPACE), &mut copy, desired)?;
    for name in isolation::PER_NAMESPACE {
        plan.push(Step::Enqueue(&ISOLATION, ObjectKey::new(original.name(), name)));
    }
    Ok(())
}

/// The keys still have their effect within the tenant, so the Namespace does not count as blocked.
fn apply_metadata_policy(
    input: &Input<'_>,
    plan: &mut Plan,
    (original, current): (&Value, &Value),
    copy: &mut Value,
) -> Result<()> {
    let warnings = input.apply_metadata_policy(original, current, copy)?;
    warnings.into_iter().take(MOST_REPORTS).for_each(|warning| plan.push(Step::Warn(warning)));
    Ok(())
}

/// Each claim's or custom resource's own reconcile deletes or holds it, and its removal enqueues its
/// Namespace.
fn delete_unless_it_has_claims(input: &Input<'_>, plan: &mut Plan, copy: Object) -> Result<()> {
    if !input.is_orphan(&copy)? {
        return Ok(());
    }
    let name = copy.name().to_owned();
    let claims = input.read(LiveRead::List(&CLAIM, name.clone()))?;
    let custom = custom::copies_in(input, &name)?;
    let claims = Vec::from_iter(claims.iter().chain(&custom).filter(|it| !it.is_terminating()));
    if claims.is_empty() {
        plan.delete_orphan(Side::Super, &NAMESPACE, Change::Delete(copy.target));
    } else if claims.iter().any(|claim| claim.annotation(keys::DELETED).is_empty()) {
        let why = format!(
            "its tenant no longer has this namespace, and was not seen to delete the claims or custom resources in it; have the tenant create them again, or run `kubectl delete namespace {name}` in the super cluster, which deletes their data"
        );
        plan.push(Step::HoldDeletion { side: Side::Super, target: copy.target, why });
    }
    Ok(())
}

pub(super) fn taken() -> Warning {
    let message = "somebody else has this namespace's name in the super cluster, so nothing in it is synced; choose another name";
    Warning { reason: "NameTaken", message: message.to_owned() }
}
