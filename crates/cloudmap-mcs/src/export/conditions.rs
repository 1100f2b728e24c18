//! What a ServiceExport's conditions say.

use mc_core::conditions::ConditionUpdate;
use mc_core::export::{ExportController, READY, VALID, ready_message};
use mc_core::{ObjectKey, conflict};

use super::watched::Service;

pub(super) static CONTROLLER: ExportController = ExportController {
    name: "cloudmap-mcs",
    conditions: &[VALID, READY, conflict::CONDITION],
    has_reason: |reason| ["Valid", "InvalidServiceType", "NoService"].contains(&reason),
};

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

/// The Ready condition. `outcome` lists what was left out of the export. The message of a complete
/// export has no counts, so only scaling to or from zero causes a status write.
pub(super) fn ready(
    valid: &ConditionUpdate,
    outcome: Result<&[String], &anyhow::Error>,
    outage: Option<String>,
    has_ready_pod: bool,
) -> ConditionUpdate {
    let (reason, message) = match outcome {
        _ if !valid.is_true() => ("Pending", valid.message.clone()),
        Err(error) => ("Failed", format!("{error:#}")),
        Ok([]) if let Some(why) = outage => return ConditionUpdate::unknown(READY, "Pending", why),
        Ok([]) => {
            ("Exported", ready_message("the Service is published in Cloud Map", has_ready_pod))
        }
        Ok(omissions) => ("Failed", omissions.join("; ")),
    };
    ConditionUpdate::new(READY, reason == "Exported", reason, message)
}
