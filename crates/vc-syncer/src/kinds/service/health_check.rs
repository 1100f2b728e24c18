//! A Service shows the `healthCheckNodePort` that answers. The field is immutable, but a Service
//! whose `externalTrafficPolicy` becomes `Local` can choose it. So the tenant's Service passes
//! through `Cluster`, marked with [`keys::FORMER_HEALTH_PORT`], while its copy stays as it is.

use anyhow::{Result, bail, ensure};
use mc_core::Warning;
use mc_runtime::queue::Pending;
use serde_json::Value;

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
    if !shown.is_number() || !working.is_number() || shown == working {
        return Ok(());
    }
    if input.state.paused_until.is_some() {
        let message = format!(
            "its health checks are answered on the node port {working}, which this cluster refuses it"
        );
        bail!(Warning { reason: "NotMirrored", message });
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
    desired.set(POLICY, "Cluster");
    desired.set(PORT, Value::Null);
    managed_fields::save(&full, &mut desired);
    plan.converge(input, (Side::Tenant, &SERVICE), &mut full, desired)?;
    plan.push(Step::Warn(port_changed(shown, working)));
    plan.push(Step::Replan);
    Ok(())
}

/// Restores the policy, unless the tenant has set it or the type meanwhile. The API server answers
/// 500 if it cannot give the port, so after a lasting failure any port will do.
pub(super) fn finish(
    input: &Input<'_>,
    plan: &mut Plan,
    mut original: Object,
    copy: Option<&Value>,
) -> Result<()> {
    let is_refused = input.state.has_failed && input.state.is_stuck(input.instant);
    let mut desired = original.json.clone();
    desired.put(ANNOTATIONS, keys::FORMER_HEALTH_PORT, Value::Null);
    if original.text("spec.type") == "LoadBalancer" && original.text(POLICY) == "Cluster" {
        desired.set(POLICY, "Local");
        desired.set(PORT, copy.filter(|_| !is_refused).map(|it| it.at(PORT).clone()));
    }
    plan.converge(input, (Side::Tenant, &SERVICE), &mut original, desired)?;
    plan.push(if is_refused { Step::Pause(mirror::PAUSE) } else { Step::Replan });
    Ok(())
}

/// Keeps the port of a Service whose manifest is applied again, and still names the one that it did
/// not get.
pub(crate) fn keep_port(old: &Value, service: &mut Value) -> Option<Warning> {
    let asked = Value::from(old.annotation(keys::ASKED_HEALTH_PORT).parse::<u16>().ok()?);
    // `kubectl replace` would drop the annotation.
    service.put(ANNOTATIONS, keys::ASKED_HEALTH_PORT, asked.to_string());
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
