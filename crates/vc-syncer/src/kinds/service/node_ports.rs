//! A Service shows the node ports that answer. Its copy asks for the tenant's, and where it gets
//! others, those go up. [`keys::NODE_PORTS`] tells a new wish of the tenant's from a refused one.

use anyhow::{Result, ensure};
use mc_core::Warning;
use mc_runtime::queue::Pending;
use serde_json::Value;

use super::{SERVICE, health_check, managed_fields};
use crate::conversion::keys;
use crate::conversion::service::same_port;
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::plan::downward::RuleContext;
use crate::plan::{Input, Plan, Side, Step};

/// After this many rejections a copy asks for no port, since a reconcile plans only so often.
const MOST_REJECTIONS: usize = 4;

/// Whether `original` has node ports that its `copy` has not asked for yet.
pub(super) fn have_changed(original: &Value, copy: &Value) -> bool {
    record(original) != copy.annotation(keys::NODE_PORTS)
}

/// Has `copy` ask for the new node ports of `original`, but for those that were rejected.
pub(super) fn ask(context: &mut RuleContext<'_>, original: &Value, copy: &mut Value) {
    let (asked, rejections) =
        (copy.annotation(keys::NODE_PORTS).to_owned(), context.input.rejections);
    let are_about_allocations = rejections.len() < MOST_REJECTIONS
        && rejections.iter().all(|it| {
            it.invalid_field("spec.clusterIP").or(it.invalid_field("spec.ports")).is_some()
        });
    let pairs = original.items("spec.ports").iter().zip(copy.items_mut("spec.ports"));
    for (position, (ours, theirs)) in pairs.enumerate().filter(|_| are_about_allocations) {
        let field = format!("spec.ports[{position}].nodePort");
        let is_new = entry(ours).is_some_and(|entry| !asked.split(',').any(|old| old == entry));
        // The port of an adopted copy may be in use, and the tenant's has never worked.
        let is_adopted = asked.is_empty() && theirs.has("nodePort");
        if is_new && !is_adopted && rejections.iter().all(|it| it.invalid_field(&field).is_none()) {
            theirs.copy_from(ours, "nodePort");
            context.has_fallback = true;
        }
    }
    // The API server answers 500 if this port is taken, so after a failure any port will do.
    if !copy.has(health_check::PORT) && are_about_allocations && !context.input.state.has_failed {
        copy.copy_from(original, health_check::PORT);
    }
    copy.put(ANNOTATIONS, keys::NODE_PORTS, Some(record(original)).filter(|it| !it.is_empty()));
}

/// Gives `original` the node ports of `copy`, but for that of [`health_check`].
pub(super) fn send_up(
    input: &Input<'_>,
    plan: &mut Plan,
    original: &Object,
    copy: &Value,
) -> Result<()> {
    if record(&with_ports_of(original, copy)) == record(original) {
        return Ok(());
    }
    let mut full = input.in_full(Side::Tenant, original)?.clone();
    ensure!(full["spec"] == original["spec"], Pending("it is changing".to_owned()));
    let mut desired = with_ports_of(&full, copy);
    let message = format!(
        "the super cluster cannot give it the node ports {}, so it has {}",
        record(original),
        record(&desired)
    );
    managed_fields::save(&full, &mut desired);
    plan.converge(input, (Side::Tenant, &SERVICE), &mut full, desired)?;
    plan.push(Step::Warn(Warning { reason: "NodePortChanged", message }));
    plan.push(Step::Replan);
    Ok(())
}

fn with_ports_of(original: &Value, copy: &Value) -> Value {
    let mut desired = original.clone();
    for ours in desired.items_mut("spec.ports").iter_mut().filter(|port| port.has("nodePort")) {
        if let Some(theirs) =
            same_port(copy.items("spec.ports"), ours).filter(|it| it.has("nodePort"))
        {
            ours.copy_from(theirs, "nodePort");
        }
    }
    desired
}

fn record(service: &Value) -> String {
    Vec::from_iter(service.items("spec.ports").iter().filter_map(entry)).join(",")
}

/// A port as kubectl shows it.
fn entry(port: &Value) -> Option<String> {
    let node_port = port["nodePort"].as_u64()?;
    Some(format!("{}:{node_port}/{}", port["port"], port.text("protocol")))
}
