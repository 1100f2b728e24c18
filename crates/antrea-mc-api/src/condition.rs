//! Antrea's conditions, in which every field is optional.

use k8s_openapi::jiff::Timestamp;
use mc_core::conditions::Transition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One thing that holds of an object, or does not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    /// What it is about.
    #[serde(rename = "type")]
    pub kind: String,
    /// True, False or Unknown.
    pub status: String,
    /// Why, in one word.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// Why, for people.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When the status last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<String>,
}

/// The conditions of one cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ClusterStatus {
    /// Its ID.
    #[serde(rename = "clusterID")]
    pub cluster: String,
    /// What holds of it.
    pub conditions: Vec<Condition>,
}

impl Condition {
    /// A condition without a transition time.
    pub fn new(kind: &str, is_true: bool, reason: &str, message: &str) -> Self {
        let status = if is_true { "True" } else { "False" };
        let [kind, status, reason, message] = [kind, status, reason, message].map(str::to_owned);
        Self { kind, status, reason, message, last_transition_time: None }
    }

    /// Whether it is True.
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }

    /// This condition as it replaces the one of its type in `old`. A condition that
    /// stays True keeps its old reason and message, so a takeover from Antrea's
    /// controller does not rewrite it.
    #[must_use]
    pub fn in_place_of(self, old: &[Self], now: Timestamp) -> Self {
        let success = old.iter().find(|old| self.is_true() && self.has_status_of(old)).cloned();
        success.unwrap_or_else(|| self.replacing(old, now))
    }
}

impl Transition for Condition {
    fn has_status_of(&self, other: &Self) -> bool {
        (&self.kind, &self.status) == (&other.kind, &other.status)
    }

    fn with_time(self, old: Option<&Self>, now: Timestamp) -> Self {
        let time = old.map_or(Some(format!("{now:.0}")), |old| old.last_transition_time.clone());
        Self { last_transition_time: time, ..self }
    }
}

impl ClusterStatus {
    /// The status of `cluster`, with each condition [in place of](Condition::in_place_of) the one
    /// of the same cluster and type in `old`.
    pub fn new(
        cluster: &str,
        conditions: impl IntoIterator<Item = Condition>,
        old: &[Self],
        now: Timestamp,
    ) -> Self {
        let old =
            old.iter().find(|old| old.cluster == cluster).map_or(&[][..], |old| &old.conditions);
        Self {
            cluster: cluster.to_owned(),
            conditions: conditions.into_iter().map(|new| new.in_place_of(old, now)).collect(),
        }
    }
}
