//! Which controller writes a ServiceExport's conditions, in a cluster that runs two of them.
//!
//! The controller that sets `Valid` first keeps the status, and the reason of that condition shows
//! which one it was. cloudmap-mcs and antrea-mc-member must agree on this to share a cluster.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::Warning;
use crate::conditions::Conditions;

/// The condition that says whether the Service can be exported.
pub const VALID: &str = "Valid";

/// The condition that says whether an export is published, or an import can be used.
pub const READY: &str = "Ready";

/// The message of an export that is Ready: `what` the registry has done, and what it lacks.
pub fn ready_message(what: &str, has_ready_pod: bool) -> String {
    let lack = ", but it has no ready pod; `status NAMESPACE/NAME` says why";
    format!("{what}{}", if has_ready_pod { "" } else { lack })
}

/// One implementation of the Multi-Cluster Services API.
pub struct ExportController {
    /// Its name, for messages.
    pub name: &'static str,
    /// The condition types that it sets.
    pub conditions: &'static [&'static str],
    /// Whether it, or the controller that it replaces, gives `Valid` this reason.
    pub has_reason: fn(&str) -> bool,
}

impl ExportController {
    /// The warning to raise instead of writing status, if another controller has set `Valid`.
    pub fn clash(&self, conditions: &Conditions) -> Option<Warning> {
        let reason =
            &conditions.get(VALID).filter(|valid| !(self.has_reason)(&valid.reason))?.reason;
        let message = format!(
            "another controller has set its condition Valid (reason {reason}), so {} sets none; \
             give each an export selector",
            self.name
        );
        Some(Warning::new("StatusClash", message))
    }

    /// The conditions to leave when this controller gives the export up. `None` if it has set none.
    pub fn without_ours(&self, conditions: &Conditions) -> Option<Vec<Condition>> {
        conditions.get(VALID).filter(|valid| (self.has_reason)(&valid.reason))?;
        let others = conditions.0.iter().filter(|it| !self.conditions.contains(&it.type_.as_str()));
        Some(others.cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;

    use super::*;
    use crate::conditions::ConditionUpdate;

    #[test]
    fn the_reason_of_valid_tells_whose_the_status_is() {
        let us = ExportController {
            name: "us",
            conditions: &[VALID, "Ready"],
            has_reason: |reason| reason == "Ours",
        };
        for (set, clashes, left) in [
            (&[][..], false, None),
            (&[("Other", "Theirs")], false, None),
            (&[(VALID, "Theirs"), ("Ready", "Theirs")], true, None),
            (&[(VALID, "Ours"), ("Ready", "Any"), ("Other", "Theirs")], false, Some(vec!["Other"])),
        ] {
            let updates = set.iter().map(|&(kind, why)| ConditionUpdate::new(kind, true, why, ""));
            let merged =
                Conditions::default().merge(&Vec::from_iter(updates), None, Timestamp::MIN);
            let conditions = Conditions(merged.unwrap_or_default());
            let others = us.without_ours(&conditions);
            let others = others.as_ref().map(|all| all.iter().map(|it| &*it.type_).collect());
            assert_eq!((us.clash(&conditions).is_some(), others), (clashes, left), "{set:?}");
        }
    }
}
