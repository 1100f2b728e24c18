//! Shows a tenant the super cluster's Events about its pods, Services and claims.

use anyhow::Result;
use k8s_openapi::api::core::v1::Event;
use mc_runtime::writer::Change;
use serde_json::json;

use super::claim::CLAIM;
use super::pod::POD;
use super::service::SERVICE;
use crate::conversion::{keys, upward};
use crate::json::Json;
use crate::plan::{Input, Kind, KindSpec, NamespaceState, Plan, Side};

/// An Event that expires in the tenant needs no reconcile, and `diff` leaves Events out.
pub(crate) static EVENT: KindSpec = KindSpec {
    queue: "events",
    super_watch: |watch| watch,
    follows_tenant: false,
    in_diff: false,
    ..KindSpec::downward::<Event>("events", plan)
};

/// The kind called `name`, if tenants see the Events about it.
pub(crate) fn subject_kind(name: &str) -> Option<Kind> {
    [&POD, &SERVICE, &CLAIM].into_iter().find(|kind| kind.name == name)
}

fn plan(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    let (caches, source_key) = (input.caches, input.copy_key());
    let Some(source) = caches.get(Side::Super, &EVENT, &source_key)? else { return Ok(()) };
    let (about, view) = (&source["involvedObject"], input.original()?);
    let is_current =
        view.as_ref().is_some_and(|view| view["count"].as_u64() >= source["count"].as_u64());
    let kind = subject_kind(about.text("kind"));
    let Some(kind) = kind.filter(|_| !is_current && input.namespace == NamespaceState::Active)
    else {
        return Ok(());
    };
    let original = caches.get(Side::Tenant, kind, &input.key.sibling(about.text("name")))?;
    let copy = caches.get(Side::Super, kind, &source_key.sibling(about.text("name")))?;
    let pair = original.zip(copy).filter(|(original, copy)| {
        copy.uid() == about.text("uid") && copy.annotation(keys::UID) == original.uid()
    });
    let Some((subject, _)) = pair else { return Ok(()) };
    let Some(full) = input.get_full(Side::Super, &EVENT, &source_key)? else { return Ok(()) };
    let event = upward::virtual_event(input.conversion(), full, &subject);
    let change = match view {
        // The tenant has an Event of this name about something else.
        None if input.state.may_have_conflict()
            && input.get_live(Side::Tenant, &EVENT, input.key)?.is_some() =>
        {
            return Ok(());
        }
        None => Change::Create(event),
        Some(view) => {
            let mut patch = json!({});
            for field in ["count", "series", "lastTimestamp", "message"] {
                patch.copy_from(&event, field);
            }
            Change::Patch(view.target, patch)
        }
    };
    plan.write(Side::Tenant, &EVENT, change);
    Ok(())
}
