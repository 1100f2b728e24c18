//! Antrea's conditions, in which every field is optional.

use k8s_openapi::jiff::Timestamp;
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
    /// One that has no time yet.
    pub fn new(kind: &str, holds: bool, reason: &str, message: &str) -> Self {
        let status = if holds { "True" } else { "False" };
        let [kind, status, reason, message] = [kind, status, reason, message].map(str::to_owned);
        Self { kind, status, reason, message, last_transition_time: None }
    }

    /// Whether it is True.
    pub fn holds(&self) -> bool {
        self.status == "True"
    }

    /// The one of its kind and status among `old`, unless it says something else. So a reconcile that
    /// finds nothing new writes nothing, whoever has worded a success.
    #[must_use]
    pub fn succeeding(self, old: &[Self], now: Timestamp) -> Self {
        match old.iter().find(|old| old.kind == self.kind && old.status == self.status) {
            Some(old) if self.holds() => old.clone(),
            Some(old) => Self { last_transition_time: old.last_transition_time.clone(), ..self },
            None => Self { last_transition_time: Some(format!("{now:.0}")), ..self },
        }
    }
}

impl ClusterStatus {
    /// That of `cluster`, with each condition [succeeding](Condition::succeeding) its like in `old`.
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
            conditions: conditions.into_iter().map(|new| new.succeeding(old, now)).collect(),
        }
    }
}
