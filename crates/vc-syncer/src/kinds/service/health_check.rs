//! A Service shows the `healthCheckNodePort` that answers. The field is immutable, but a Service
//! whose `externalTrafficPolicy` becomes `Local` can choose it. So the tenant's Service passes
//! through `Cluster`, marked with [`keys::FORMER_HEALTH_PORT`], while its copy stays as it is.

use anyhow::{Result, bail, ensure};
use mc_core::Warning;
use mc_runtime::queue::Pending;
use serde_json::{Value, json};

use super::{SERVICE, managed_fields, mirror};
use crate::conversion::keys;
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::plan::{Input, Plan, Side, Step};

pub(super) const PORT: &str = "spec.healthCheckNodePort";
const POLICY: &str = "spec.externalTrafficPolicy";

/// Takes its port from `original`, if `copy` has another.
pub(super) fn begin(
    input: &Input<'_>,
    plan: &mut Plan,
    original: &Object,
    copy: &Value,
) -> Result<()> {
    let (shown, working) = (original.at(PORT), copy.at(PORT));
    if shown.is_null() && !original.annotation(keys::ASKED_HEALTH_PORT).is_empty() {
        let mut desired = original.json.clone();
        desired.put(ANNOTATIONS, keys::ASKED_HEALTH_PORT, Value::Null);
        return plan.converge(input, (Side::Tenant, &SERVICE), &mut original.clone(), desired);
    }
    if !shown.is_number() || !working.is_number() || shown == working {
        return Ok(());
    }
    if input.state.paused_until.is_some() {
        bail!(not_mirrored(working, "this cluster refuses it that port"));
    }
    let mut full = input.in_full(Side::Tenant, original)?.clone();
    ensure!(full["spec"] == original["spec"], Pending("it is changing".to_owned()));
    let mut desired = full.json.clone();
    desired.put(ANNOTATIONS, keys::FORMER_HEALTH_PORT, shown.to_string());
    // After an earlier change, the manifest still names the port that was recorded then.
    if managed_fields::has_manager(&full, "f:healthCheckNodePort")
        && full.annotation(keys::ASKED_HEALTH_PORT).is_empty()
    {
        desired.put(ANNOTATIONS, keys::ASKED_HEALTH_PORT, shown.to_string());
    }
    // Without the mark, the next write would pass for the tenant's.
    plan.converge(input, (Side::Tenant, &SERVICE), &mut full, desired.clone())?;
    plan.push(Step::Require {
        key: full.target.key.clone(),
        annotation: keys::FORMER_HEALTH_PORT,
        otherwise: not_mirrored(
            working,
            &format!("a webhook removes {}", keys::FORMER_HEALTH_PORT),
        ),
    });
    desired.set(POLICY, "Cluster");
    desired.set(PORT, Value::Null);
    managed_fields::save(&full, &mut desired);
    plan.converge(input, (Side::Tenant, &SERVICE), &mut full, desired)?;
    plan.push(Step::Replan);
    Ok(())
}

/// Restores the policy, unless the tenant has set it or the type meanwhile. If the copy's port is
/// rejected, it asks for the former one, and then for any. The API server answers 500 if a port is
/// taken, so after a lasting failure any port will do too.
pub(super) fn finish(
    input: &Input<'_>,
    plan: &mut Plan,
    mut original: Object,
    copy: Option<&Value>,
) -> Result<()> {
    let former = json!(original.annotation(keys::FORMER_HEALTH_PORT).parse::<u16>().ok());
    let is_failing = input.state.has_failed && input.state.is_stuck(input.instant);
    let refusals = if is_failing { 2 } else { input.rejections.len() };
    let port = match refusals {
        0 => copy.map_or(&former, |copy| copy.at(PORT)),
        1 => &former,
        _ => &Value::Null,
    };
    let mut desired = original.json.clone();
    desired.put(ANNOTATIONS, keys::FORMER_HEALTH_PORT, Value::Null);
    let is_between =
        original.text("spec.type") == "LoadBalancer" && original.text(POLICY) == "Cluster";
    if is_between {
        desired.set(POLICY, "Local");
        desired.set(PORT, port.clone());
    }
    plan.attempt_if(refusals < 2, |plan| {
        plan.converge(input, (Side::Tenant, &SERVICE), &mut original, desired)
    })?;
    if is_between && refusals == 0 {
        plan.push(Step::Warn(port_changed(&former, port)));
    }
    plan.push(if refusals == 0 { Step::Replan } else { Step::Pause(mirror::PAUSE) });
    Ok(())
}

/// Keeps the port of a Service whose manifest is applied again, and still names the one that it did
/// not get.
pub(crate) fn keep_port(old: &Value, service: &mut Value) -> Option<Warning> {
    let asked = Value::from(old.annotation(keys::ASKED_HEALTH_PORT).parse::<u16>().ok()?);
    // `kubectl replace` would drop the annotation.
    if old.has(PORT) {
        service.put(ANNOTATIONS, keys::ASKED_HEALTH_PORT, asked.to_string());
    }
    let given = Some(old.at(PORT)).filter(|given| given.is_number() && **given != asked)?;
    (*service.at(PORT) == asked).then(|| {
        service.copy_from(old, PORT);
        port_changed(&asked, given)
    })
}

fn port_changed(asked: &Value, given: &Value) -> Warning {
    let message = format!(
        "the super cluster cannot give it the health check port {asked}, so it has {given}"
    );
    Warning { reason: "NodePortChanged", message }
}

fn not_mirrored(working: &Value, why: &str) -> Warning {
    Warning::new(
        "NotMirrored",
        format!("its health checks are answered on the node port {working}, but {why}"),
    )
}
