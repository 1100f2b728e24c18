//! Keeps a pod and its copy alike while both exist.

use anyhow::{Result, ensure};
use mc_core::{ObjectKey, Warning, patch};
use mc_runtime::queue::Pending;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::{HAS_SUPER_TOKEN, HAS_TENANT_TOKENS, POD, create, metadata, termination, tokens};
use crate::conversion::{pod, unsupported};
use crate::json::{Json, LABELS};
use crate::kinds::class::PRIORITY_CLASS;
use crate::kinds::node::NODE;
use crate::object::Object;
use crate::plan::{Input, LiveRead, MOST_REPORTS, Plan, Side, Step};
use crate::policy;

pub(super) fn plan(
    input: &Input<'_>,
    plan: &mut Plan,
    mut original: Object,
    mut copy: Object,
) -> Result<()> {
    let conversion = input.conversion();
    let has_tenant_tokens = copy[HAS_TENANT_TOKENS] == true;
    let mut reports = apply_policy(input, &mut original.json, Some(&copy))?;
    if copy[HAS_SUPER_TOKEN] == true && conversion.settings.disables_token {
        let why =
            "it has a token of the super cluster; its successor will have one of this cluster";
        reports.push(policy::kept_against_policy(why.to_owned()));
    }
    let mut desired = copy.draft();
    pod::update(conversion, &original, &mut desired);
    pod::resize(&original, &mut desired);
    let is_spec_synced = desired["spec"] == copy["spec"]
        && pod::missing_ephemeral_container(&original, &copy).is_none();

    let sent_up = send_up(input, plan, &mut original, &copy, is_spec_synced);
    plan.end_sequence(sent_up)?;
    let sent_down = if original.is_terminating() || copy.is_terminating() {
        termination::propagate(input, plan, &original, &copy);
        Ok(())
    } else {
        send_down(
            input,
            plan,
            (&original, &mut copy),
            is_spec_synced.then_some(desired),
            &mut reports,
        )
    };
    plan.end_sequence(sent_down)?;
    plan.report(reports);
    if has_tenant_tokens {
        tokens::maintain(input, plan, &original, &copy)?;
    }
    Ok(())
}

/// [`policy::pod::apply`] with this super cluster's classes.
pub(super) fn apply_policy(
    input: &Input<'_>,
    original: &mut Value,
    copy: Option<&Value>,
) -> Result<Vec<Warning>, Warning> {
    let is_public = |name: &str| {
        input.caches.has(Side::Super, &PRIORITY_CLASS, &ObjectKey::cluster_scoped(name))
    };
    // The copy has the pool's tolerations, so the pod's own need neither an allowance nor an Event.
    original
        .retain("spec.tolerations", |it| !input.config.sharing.node_pool.tolerates(it.text("key")));
    policy::pod::apply(&input.config.policy, is_public, original, copy)
}

fn send_up(
    input: &Input<'_>,
    plan: &mut Plan,
    original: &mut Object,
    copy: &Object,
    is_spec_synced: bool,
) -> Result<()> {
    let node = copy.text("spec.nodeName");
    match original.text("spec.nodeName") {
        // An unscheduled copy without conditions has no status to send up. If the tenant's pod is
        // bound, a restored copy may yet get the same node.
        _ if node.is_empty() && !copy.has("status.conditions") => return Ok(()),
        "" if node.is_empty() => {}
        "" => {
            bind(input, plan, original, node);
            return Ok(());
        }
        bound if bound != node => {
            // The cache may be from before the copy was scheduled.
            let live = input.get_live(Side::Super, &POD, &copy.target.key)?;
            let is_current = live.is_some_and(|live| live.text("spec.nodeName") == node);
            ensure!(is_current, Pending("its copy is changing".to_owned()));
            termination::evict(plan, original);
            return Ok(());
        }
        _ => {}
    }
    // Most reconciles find nothing to send, and that is quicker to see than to work out.
    let is_alike = |path| original.at(path) == copy.at(path);
    if is_alike("metadata.generation")
        && is_alike("status")
        && ![&*original, copy].iter().any(|pod| input.conversion().has_transparent_keys(pod))
    {
        return Ok(());
    }
    let mut desired = original.draft();
    input.conversion().copy_meta_up(copy, &mut desired);
    desired.set("status", pod::virtual_status(original, copy, is_spec_synced));
    plan.converge(input, (Side::Tenant, &POD), original, desired)
}

/// A binding's reply is not the pod, so the status is synced once the watch shows the pod bound.
fn bind(input: &Input<'_>, plan: &mut Plan, original: &Object, node: &str) {
    if original.is_terminating() {
        return;
    }
    // The tenant's controllers delete a pod whose node they do not know.
    if !input.caches.has(Side::Tenant, &NODE, &ObjectKey::cluster_scoped(node)) {
        plan.push(Step::WaitFor { what: format!("the virtual node {node}"), timeout: None });
    }
    let metadata = json!({"name": original.name(), "uid": original.uid()});
    let binding = json!({"metadata": metadata, "target": {"kind": "Node", "name": node}});
    plan.push(Step::Bind { pod: original.target.clone(), binding });
}

/// Each of its parts is a sequence, so that one which is rejected holds up no other.
/// `updated` is the copy after [`pod::update`], if that has left its spec as it is.
fn send_down(
    input: &Input<'_>,
    plan: &mut Plan,
    (original, copy): (&Object, &mut Object),
    updated: Option<Value>,
    reports: &mut Vec<Warning>,
) -> Result<()> {
    let is_spec_synced = updated.is_some();
    let mut desired = match updated {
        Some(updated) => updated,
        // A merge patch replaces a whole list, and the cache has only part of each container.
        None => {
            *copy = input.in_full(Side::Super, copy)?.clone();
            let mut desired = copy.draft();
            pod::update(input.conversion(), original, &mut desired);
            desired
        }
    };
    reports.extend(metadata::apply(input, original, copy, &mut desired)?);
    if original.has("spec.readinessGates") {
        desired.copy_from(copy, "status");
        pod::gate_conditions(original, &mut desired);
    }
    let relabelled =
        (desired.at(LABELS) != copy.at(LABELS)).then(|| (copy.clone(), desired.at(LABELS).clone()));
    plan.converge(input, (Side::Super, &POD), copy, desired)?;
    if let Some((before, labels)) = relabelled {
        plan.end_sequence(Ok(()))?;
        relabel(input, plan, &before, &labels)?;
    }
    if is_spec_synced {
        return Ok(());
    }
    plan.end_sequence(Ok(()))?;
    let resized = resize(input, plan, original, copy);
    plan.end_sequence(resized)?;
    add_ephemeral_container(input, plan, original, copy)
}

/// Services and policies select by the labels, so those must not wait for the rest of an update to
/// be allowed. Nor must one label wait for another.
fn relabel(input: &Input<'_>, plan: &mut Plan, copy: &Object, labels: &Value) -> Result<()> {
    let changes = patch::difference(copy.at(LABELS), labels).unwrap_or_default();
    let (removed, set): (Vec<_>, Vec<_>) = changes.entries("").partition(|(_, it)| it.is_null());
    for group in [&removed[..]].into_iter().chain(set.chunks(set.len() / MOST_REPORTS + 1)) {
        let mut desired = copy.json.clone();
        group.iter().for_each(|&(key, value)| desired.put(LABELS, key, value.clone()));
        plan.fall_back(|plan| {
            plan.converge(input, (Side::Super, &POD), &mut copy.clone(), desired)
        })?;
    }
    Ok(())
}

fn resize(input: &Input<'_>, plan: &mut Plan, original: &Object, copy: &Object) -> Result<()> {
    let mut desired = copy.json.clone();
    pod::resize(original, &mut desired);
    ensure!(
        desired == copy.json || input.ask(LiveRead::HasSubresource(&POD, "resize"))?,
        unsupported("the super cluster cannot resize a running pod; replace the pod")
    );
    plan.check_quota(input, copy, &desired);
    patch_subresource(plan, "resize", copy, &desired);
    Ok(())
}

/// Sends one container at a time, so that it is known which one has been rejected.
fn add_ephemeral_container(
    input: &Input<'_>,
    plan: &mut Plan,
    original: &Object,
    copy: &Object,
) -> Result<()> {
    let Some(container) = pod::missing_ephemeral_container(original, copy) else { return Ok(()) };
    if let Some(rejection) = input.rejections.first() {
        let why = input.conversion().tenant_message(&rejection.to_string(), original.namespace());
        let mut desired = original.json.clone();
        pod::refuse_ephemeral_container(container, &why, &mut desired);
        plan.converge(input, (Side::Tenant, &POD), &mut original.clone(), desired)?;
        plan.push(Step::Warn(Warning::new("FailedUpdate", why)));
    } else {
        let (full, mut desired) = (input.in_full(Side::Tenant, original)?, copy.json.clone());
        pod::add_ephemeral_container(&create::pod_context(input, full)?, full, &mut desired)?;
        plan.attempt(|plan| {
            patch_subresource(plan, "ephemeralcontainers", copy, &desired);
            Ok(())
        })?;
        if pod::hosts::is_mounted(copy) {
            plan.push(Step::Warn(unsupported(format!(
                "`hostname -f` is short in {}, since an ephemeral container cannot mount the pod's /etc/hosts",
                container.text("name")
            ))));
        }
    }
    plan.push(Step::Replan);
    Ok(())
}

fn patch_subresource(plan: &mut Plan, subresource: &'static str, copy: &Object, desired: &Value) {
    if let Some(patch) = patch::difference(copy, desired) {
        plan.write(
            Side::Super,
            &POD,
            Change::PatchSubresource(subresource, copy.target.clone(), patch),
        );
    }
}
