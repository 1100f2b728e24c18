//! What a ServiceExport's conditions say.

use mc_core::ObjectKey;
use mc_core::conditions::Verdict;

use super::watched::Service;

pub(crate) const VALID: &str = "Valid";
pub(crate) const READY: &str = "Ready";

pub(super) fn valid(key: &ObjectKey, service: Option<&Service>) -> Verdict {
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
    Verdict::new(VALID, reason == "Valid", reason, message)
}

/// `outcome` has what the export had to do without. A whole export's message has no counts, so
/// scaling a service does not write to it.
pub(super) fn ready(valid: &Verdict, outcome: Result<&[String], &anyhow::Error>) -> Verdict {
    let (reason, message) = match outcome {
        _ if !valid.holds => ("Pending", valid.message.clone()),
        Err(error) => ("Failed", format!("{error:#}")),
        Ok([]) => ("Exported", "the Service is published in Cloud Map".to_owned()),
        Ok(omissions) => ("Failed", omissions.join("; ")),
    };
    Verdict::new(READY, reason == "Exported", reason, message)
}
