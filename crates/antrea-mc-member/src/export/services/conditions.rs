//! What a ServiceExport's conditions say.

use antrea_mc_api::condition::Condition;
use antrea_mc_api::service::ServiceSpec;
use mc_core::conditions::{ConditionUpdate, Conditions};
use mc_core::export::{ExportController, READY, VALID, ready_message};
use mc_core::model::{Affinity, IpFamily};
use mc_core::{Warning, conflict};

use crate::member::OUTAGE;

/// Each reason that we or Antrea's controller give the condition Valid. Any other is another
/// implementation's.
const REASONS: [&str; 16] = [
    "Succeed",
    "ServiceNotFound",
    "ServiceTypeNotSupported",
    "ImportedService",
    "ServiceWithoutEndpoints",
    "ServiceNoClusterIP",
    "NameTooLong",
    "NameCollision",
    "ExportTooLarge",
    "ExportRejected",
    "IPFamilyNotSupported",
    "FieldNotSupported",
    "NotSupportedByLeader",
    "OverlappingCIDRs",
    "EndpointIPTypeMismatch",
    "Disconnected",
];

pub(crate) static CONTROLLER: ExportController = ExportController {
    name: "antrea-mc-member",
    conditions: &[VALID, READY, conflict::CONDITION],
    // Before 1.13, Antrea's reasons were in snake case.
    has_reason: |reason| REASONS.contains(&reason) || reason.contains('_'),
};

/// The conditions of an export that has `problem`. `on_leader` are those of its ResourceExport.
pub(super) fn all(
    problem: Option<Warning>,
    on_leader: &[Condition],
    has_ready_pod: bool,
) -> [ConditionUpdate; 3] {
    let conflict = match conflict_in(on_leader).filter(|it| it.is_true()) {
        Some(it) => ConditionUpdate::new(conflict::CONDITION, true, &it.reason, &it.message),
        None => conflict::condition(&[]),
    };
    let exported =
        ConditionUpdate::new(VALID, true, "Succeed", "The Service is exported successfully");
    let (valid, ready) = match problem {
        Some(Warning { reason, message }) => (
            ConditionUpdate::new(VALID, false, reason, &message),
            ConditionUpdate::new(READY, false, "Failed", message),
        ),
        None if on_leader.is_empty() => {
            let why = "the leader has not handled the export yet; check that its operator runs";
            (exported, ConditionUpdate::new(READY, false, "Pending", why))
        }
        None => (
            exported,
            ConditionUpdate::new(
                READY,
                true,
                "Exported",
                ready_message("the leader has accepted it", has_ready_pod),
            ),
        ),
    };
    [valid, ready, conflict]
}

/// What changes in `current` conditions while the leader is away.
pub(super) fn during_outage(current: &Conditions) -> Vec<ConditionUpdate> {
    let unknown = |condition| ConditionUpdate::unknown(condition, "Disconnected", OUTAGE);
    match current.get(VALID) {
        None => vec![unknown(VALID), unknown(READY)],
        Some(valid) => Vec::from_iter((valid.status == "True").then(|| unknown(READY))),
    }
}

/// What of `spec` the leader drops, if it carries only ports. Such a leader reports no Conflict.
pub(super) fn not_carried(spec: &ServiceSpec, on_leader: &[Condition]) -> Option<Warning> {
    let fields = [
        ("being headless", spec.is_headless()),
        ("IPv6", spec.families.contains(&IpFamily::V6)),
        ("sessionAffinity", spec.affinity() != Affinity::None),
        ("trafficDistribution", spec.distribution().is_some()),
        ("appProtocol", spec.ports.iter().any(|port| port.app_protocol.is_some())),
    ];
    let dropped =
        Vec::from_iter(fields.iter().filter(|(_, is_set)| *is_set).map(|(name, _)| *name));
    let is_dropped =
        !(dropped.is_empty() || on_leader.is_empty() || conflict_in(on_leader).is_some());
    is_dropped.then(|| {
        let why = format!(
            "the Service is exported without {}, since the leader carries only ports; upgrade it to \
             the current antrea-mc-leader",
            dropped.join(" and ")
        );
        Warning::new("NotSupportedByLeader", why)
    })
}

fn conflict_in(conditions: &[Condition]) -> Option<&Condition> {
    conditions.iter().find(|condition| condition.kind == conflict::CONDITION)
}
