//! What a ServiceImport's status says.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::api::ClusterStatus;
use crate::conditions::{ConditionUpdate, Conditions};
use crate::export::READY;
use crate::model::Port;

/// The reason of an import that is not `Ready` because none of its endpoints is.
pub const NO_ENDPOINTS: &str = "NoReadyEndpoints";

/// What to say of such an import.
pub const NO_READY_POD: &str = "no exporting cluster has a ready pod";

/// What the installed ServiceImport CRD can hold. A field that it lacks would be pruned from every
/// write, so it is never written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Schema {
    /// `None` if `spec.ips` is unbounded, as in the CRD of AWS's controller.
    pub most_ips: Option<usize>,
    /// The fields of the spec and of the status, whose names all differ.
    pub fields: std::collections::BTreeSet<String>,
}

impl Schema {
    /// The schema of one `version` of the CRD.
    pub fn of(version: &Value) -> Self {
        let root = &version["schema"]["openAPIV3Schema"]["properties"];
        let fields = ["spec", "status"].map(|part| root[part]["properties"].as_object());
        let most_ips = root["spec"]["properties"]["ips"]["maxItems"].as_u64();
        Self {
            most_ips: most_ips.and_then(|most| most.try_into().ok()),
            fields: fields
                .into_iter()
                .flatten()
                .flat_map(|fields| fields.keys().cloned())
                .collect(),
        }
    }

    /// Whether a write to this field would stay.
    pub fn keeps(&self, field: &str) -> bool {
        matches!(field, "type" | "ips" | "ports") || self.fields.contains(field)
    }
}

/// A ServiceImport's status, as a cache keeps it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    /// The exporting clusters, sorted.
    pub clusters: Vec<String>,
    /// Its conditions.
    pub conditions: Conditions,
    /// Whether it says that the import has EndpointSlices.
    pub has_slices: bool,
}

impl From<crate::api::ServiceImportStatus> for Status {
    fn from(status: crate::api::ServiceImportStatus) -> Self {
        let mut clusters = Vec::from_iter(status.clusters.into_iter().map(|entry| entry.cluster));
        clusters.sort();
        let has_slices = status.endpoint_slice_objects.is_some_and(|it| it == "Present");
        Self { clusters, conditions: Conditions(status.conditions), has_slices }
    }
}

impl Status {
    /// The patch that this status needs, if any. `clusters` are sorted. Without `ready`, the
    /// conditions are left alone.
    pub fn patch(
        &self,
        schema: &Schema,
        clusters: &[&str],
        ready: Option<ConditionUpdate>,
        now: Timestamp,
    ) -> Option<Value> {
        let mut patch = Value::Null;
        if self.clusters != clusters {
            let clusters = clusters.iter().map(|&id| ClusterStatus { cluster: id.to_owned() });
            patch["clusters"] = json!(Vec::from_iter(clusters));
        }
        if !self.has_slices && schema.keeps("endpointSliceObjects") {
            patch["endpointSliceObjects"] = "Present".into();
        }
        if let Some(ready) = ready.filter(|_| schema.keeps("conditions"))
            && let Some(conditions) = self.conditions.merge(&[ready], None, now)
        {
            patch["conditions"] = json!(conditions);
        }
        (!patch.is_null()).then_some(patch)
    }
}

/// The Ready condition of an import whose objects are all written.
///
/// `doubt` says why its ready endpoints may not be. The status is then Unknown, since a gateway may
/// take False for an order to stop using them. `remarks` are added to the message.
pub fn ready(has_ready: bool, doubt: Option<String>, remarks: &[String]) -> ConditionUpdate {
    let with_remarks = |first: &str| {
        first.to_owned() + &String::from_iter(remarks.iter().map(|it| format!("; {it}")))
    };
    match doubt {
        Some(doubt) if has_ready => {
            ConditionUpdate::unknown(READY, "Pending", with_remarks(&doubt))
        }
        _ if has_ready => {
            ConditionUpdate::new(READY, true, READY, with_remarks("the service is imported"))
        }
        _ => ConditionUpdate::new(READY, false, NO_ENDPOINTS, with_remarks(NO_READY_POD)),
    }
}

/// Which of an import's `ports` no ready endpoint `serves`, as a remark, if others are served.
pub fn unserved(ports: &[Port], serves: impl Fn(&Port) -> bool) -> Option<String> {
    let unserved =
        Vec::from_iter(ports.iter().filter(|port| !serves(port)).map(|port| &*port.name));
    (!unserved.is_empty() && unserved.len() < ports.len()).then(|| {
        format!(
            "no ready pod serves the port {}; check the exported Service's targetPort",
            unserved.join(" or ")
        )
    })
}

/// The remark about a silent `cluster` whose endpoints an import leaves out.
pub fn dropped(cluster: &str) -> String {
    format!("{cluster}'s heartbeat has stopped, so its endpoints are dropped")
}

/// The doubt about an import whose only ready endpoints are those of the `silent` clusters.
pub fn only_silent(silent: &[&str]) -> String {
    format!(
        "the heartbeat of {} has stopped, and no other cluster has a ready pod",
        silent.join(" and ")
    )
}
