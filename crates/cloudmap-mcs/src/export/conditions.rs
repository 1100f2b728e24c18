//! What a ServiceExport's conditions say.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use mc_core::ObjectKey;
use mc_core::conditions::{ConditionUpdate, Conditions};

use super::watched::Service;

pub(crate) const VALID: &str = "Valid";
pub(crate) const READY: &str = "Ready";

/// The reason that another implementation has given Valid, if one has. Whichever writes that
/// condition first has the status.
pub(super) fn foreign_reason(conditions: &Conditions) -> Option<&str> {
    let reason = conditions.get(VALID).map(|valid| valid.reason.as_str());
    reason.filter(|reason| !["Valid", "InvalidServiceType", "NoService"].contains(reason))
}

/// The others, if we have set any.
pub(super) fn without_ours(conditions: &Conditions) -> Option<Vec<&Condition>> {
    let is_ours = conditions.get(VALID).is_some() && foreign_reason(conditions).is_none();
    is_ours.then(|| {
        conditions.0.iter().filter(|it| ![VALID, READY, "Conflict"].contains(&&*it.type_)).collect()
    })
}

pub(super) fn valid(key: &ObjectKey, service: Option<&Service>) -> ConditionUpdate {
    let (reason, message) = match service {
        Some(Service::Exportable(_)) => ("Valid", "the Service can be exported".to_owned()),
        Some(Service::ExternalName) => (
            "InvalidServiceType",
            format!(
                "the Service {key} has spec.type ExternalName and so no endpoints to export; \
                 change its type, or delete this ServiceExport"
            ),
        ),
        None => (
            "NoService",
            format!("there is no Service {key}; create it, or name the ServiceExport after one"),
        ),
    };
    ConditionUpdate::new(VALID, reason == "Valid", reason, message)
}

/// `outcome` has what the export had to do without. A whole export's message has no counts, so
/// scaling a service does not write to it.
pub(super) fn ready(
    valid: &ConditionUpdate,
    outcome: Result<&[String], &anyhow::Error>,
) -> ConditionUpdate {
    let (reason, message) = match outcome {
        _ if !valid.holds => ("Pending", valid.message.clone()),
        Err(error) => ("Failed", format!("{error:#}")),
        Ok([]) => ("Exported", "the Service is published in Cloud Map".to_owned()),
        Ok(omissions) => ("Failed", omissions.join("; ")),
    };
    ConditionUpdate::new(READY, reason == "Exported", reason, message)
}
