//! A pod and its copy, from creation to the end of both.
//!
//! ```text
//! tenant:  created ───────────────────▶ bound ─▶ status … ─▶ deleted ───────────▶ gone
//!             │                           ▲        ▲            │                  ▲
//! super:   the copy, with tokens ─▶ scheduled ─▶ running … ─▶ deleted ─▶ ended ─▶ gone
//! ```

mod create;
mod daemon;
pub(crate) mod dependencies;
mod metadata;
mod termination;
pub(crate) mod tokens;
mod update;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Pod, Service};
use mc_runtime::queue::Pending;
use mc_runtime::writer::Change;

use super::{namespace, node};
use crate::conversion::pod::{DEFAULT_GRACE_PERIOD, has_ended};
use crate::conversion::{Gate, keys, names};
use crate::json::Json;
use crate::object::Object;
use crate::plan::{Input, KindSpec, NamespaceState, Plan, Side};

pub(crate) static POD: KindSpec = KindSpec {
    queue: "pods",
    super_watch: |watch| watch.label_selector(keys::CLUSTER),
    // A kubelet deletes a pod right after its last status.
    keeps_last_seen: |side, pod| side == Side::Super && has_ended(pod),
    ..KindSpec::downward::<Pod>("pods", plan)
};

/// The Services of the tenants' API servers, watched only under `SuperClusterServiceNetwork`.
pub(crate) static API_SERVERS: KindSpec = KindSpec {
    super_watch: |watch| watch.named(names::API_SERVER),
    ..KindSpec::looked_up::<Service>("api-servers")
};

/// A cached copy has no volumes. These synthetic fields say which cluster's tokens it mounts.
pub(crate) const HAS_TENANT_TOKENS: &str = "hasTenantTokens";
pub(crate) const HAS_SUPER_TOKEN: &str = "hasSuperToken";

fn plan(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    let original = input.original()?;
    let may_opt_out = input.conversion().has(Gate::TenantAllowResourceNoSync);
    if original.as_ref().is_some_and(|pod| may_opt_out && pod.label(keys::IGNORE) == "true") {
        return Ok(());
    }
    if input.namespace == NamespaceState::NotOwned {
        ensure!(original.is_none(), namespace::taken());
        return Ok(());
    }
    let existing = existing(input, original.as_ref())?;
    let is_name_taken = existing.as_ref().is_some_and(|pod| !input.is_a_copy(pod));
    let mut copy = existing.filter(|_| !is_name_taken);
    let stale = copy.take_if(|copy| {
        original.as_ref().is_none_or(|original| copy.annotation(keys::UID) != original.uid())
    });
    if let Some(stale) = &stale
        && input.is_orphan(stale)?
    {
        let deletion = Change::DeleteWithGracePeriod(stale.target.clone(), DEFAULT_GRACE_PERIOD);
        plan.delete_orphan(Side::Super, &POD, deletion);
    }
    let swept = tokens::sweep(input, plan, original.as_ref());
    plan.end_sequence(swept)?;

    match (original, copy) {
        (Some(original), Some(copy)) => update::plan(input, plan, original, copy),
        (Some(original), None) if node::is_tenants_own(input, original.text("spec.nodeName"))? => {
            Ok(())
        }
        (Some(original), None) if termination::is_bound_or_terminating(&original) => {
            termination::remove(input, plan, original)
        }
        // The removal of a stale copy enqueues this key again.
        (Some(original), None) if stale.is_none() => {
            create::plan(input, plan, &original, is_name_taken)
        }
        _ => {
            termination::forget_last_status(input, plan);
            Ok(())
        }
    }
}

/// The pod that has the copy's name.
fn existing(input: &Input<'_>, original: Option<&Object>) -> Result<Option<Object>> {
    let cached = input.caches.get(Side::Super, &POD, &input.copy_key())?;
    let needs_proof =
        |pod: &Object| input.state.may_have_conflict() || termination::is_bound_or_terminating(pod);
    if cached.is_some() || !original.is_some_and(needs_proof) {
        return Ok(cached);
    }
    // Only the API server can say that a copy is gone, or what else has its name.
    let live = input.get_live(Side::Super, &POD, &input.copy_key())?;
    // Wait for the watch. It will deliver older versions of this pod first, and reconciling those
    // would undo what we wrote from the live one.
    let is_watched = live.as_ref().is_some_and(|copy| !copy.label(keys::CLUSTER).is_empty());
    ensure!(!is_watched, Pending("its copy has yet to show in the cache".to_owned()));
    Ok(live)
}
