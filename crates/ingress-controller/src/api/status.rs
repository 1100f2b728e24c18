//! The status of both kinds. The doc comments are ClusterIngress's schema.

use k8s_openapi::jiff::Timestamp;
use mc_core::conditions::Transition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Whether the routes are served, and where.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    /// LoadBalancerReady, NetworkConfigured and Ready.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The generation that the conditions speak of.
    pub observed_generation: Option<i64>,
    /// Where the ExternalIP rules are served.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub public_load_balancer: Option<LoadBalancer>,
    /// Where the ClusterLocal rules are served.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub private_load_balancer: Option<LoadBalancer>,
    /// One of those two, by spec.visibility.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load_balancer: Option<LoadBalancer>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: ConditionStatus,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub severity: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<String>,
}

/// Ordered from worst to best.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[schemars(description = "")]
pub(crate) enum ConditionStatus {
    False,
    #[default]
    Unknown,
    True,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct LoadBalancer {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ingress: Vec<Address>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Address {
    /// The gateway's Service.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub domain_internal: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(skip)]
    pub ip: String,
    /// There is no gateway: only the mesh has the routes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mesh_only: bool,
}

impl Transition for Condition {
    fn has_status_of(&self, other: &Self) -> bool {
        (&self.kind, self.status) == (&other.kind, other.status)
    }

    /// We never set the severity, so it is copied from `old` along with the transition time.
    fn with_time(self, old: Option<&Self>, now: Timestamp) -> Self {
        let time = old.map_or(Some(format!("{now:.0}")), |old| old.last_transition_time.clone());
        let severity = old.and_then(|old| old.severity.clone());
        Self { last_transition_time: time, severity, ..self }
    }
}

impl Status {
    pub(crate) const READY: &str = "Ready";

    /// Whether Ready is true and the observed generation is `generation`.
    pub(crate) fn is_ready_at(&self, generation: Option<i64>) -> bool {
        let is_ready =
            self.condition(Self::READY).is_some_and(|ready| ready.status == ConditionStatus::True);
        is_ready && self.observed_generation == generation
    }

    pub(crate) fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }
}
