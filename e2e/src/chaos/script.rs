//! What an operator brings to the fault driver: clusters, its processes, and what its users do.

use std::any::Any;

use anyhow::Result;
use axum::http::Method;
use serde_json::{Value, json};

use crate::emulator::Emulator;
use crate::{Cluster, Kind, Launcher, kinds};

/// A cluster is known by its place in `clusters`.
pub(crate) struct Scenario {
    pub clusters: Vec<Cluster>,
    pub cloud_map: Option<Emulator>,
    /// The kinds that make up the state, in each cluster.
    pub observed: Vec<Vec<Kind<'static>>>,
    pub roles: Vec<Role>,
    /// The first is only the operators' start. The last must restore what that left.
    pub steps: Vec<Step>,
    /// Makes the objects of this name, and removes them again, once `steps[1]` is done.
    pub churn: fn(&str) -> [Step; 2],
    /// Takes out of an object what may differ between two good runs, beyond the usual.
    pub blur: fn(&mut Value),
    /// What a scheduler or a kubelet would do about an object of that cluster.
    pub react: fn(usize, &Value) -> Option<Act>,
    /// Stand-ins, which only have to live.
    pub _stand_ins: Vec<Box<dyn Any>>,
}

/// One Deployment's worth of an operator.
pub(crate) struct Role {
    pub launcher: Launcher,
    pub home: usize,
    /// In place of the chart's.
    pub args: Vec<&'static str>,
}

/// Something that users do, and how to tell that it has had its effect.
#[derive(Default)]
pub(crate) struct Step {
    pub name: String,
    pub acts: Vec<Act>,
    /// For each, one [fact](super::facts) has all of its words.
    pub has: Vec<String>,
    /// For each, none has.
    pub lacks: Vec<String>,
    /// Whether it makes anew what the step before deleted, so that the two can be one.
    pub is_successor: bool,
}

impl Step {
    pub(crate) fn new(name: &str, acts: impl IntoIterator<Item = Act>) -> Self {
        Self { name: name.to_owned(), acts: Vec::from_iter(acts), ..Self::default() }
    }

    pub(crate) fn has(mut self, words: impl Into<String>) -> Self {
        self.has.push(words.into());
        self
    }

    pub(crate) fn lacks(mut self, words: impl Into<String>) -> Self {
        self.lacks.push(words.into());
        self
    }

    pub(crate) fn successor(self) -> Self {
        Self { is_successor: true, ..self }
    }
}

/// One write, which may be sent twice.
pub(crate) enum Act {
    /// A predecessor that is still terminating is forced out first.
    Apply(usize, Value),
    Status(usize, Kind<'static>, String, Value),
    Delete(usize, Kind<'static>, String),
    /// Any other call, with its path and body.
    Call(usize, Method, String, Value),
    CloudMap(fn(&Emulator) -> Result<()>),
}

impl Act {
    pub(crate) fn delete(cluster: usize, kind: Kind<'static>, key: impl Into<String>) -> Self {
        Self::Delete(cluster, kind, key.into())
    }
}

impl Scenario {
    pub(super) async fn perform(&self, act: &Act) -> Result<()> {
        let unless_gone = |outcome: Result<()>| match outcome {
            Err(error) if is_not_found(&error) => Ok(()),
            other => other,
        };
        match act {
            Act::Apply(cluster, object) => {
                unless_gone(force_out(&self.clusters[*cluster], object).await)?;
                self.clusters[*cluster].apply(object).await.map(drop)
            }
            Act::Status(cluster, kind, key, status) => {
                self.clusters[*cluster].patch_status(*kind, key, status.clone()).await.map(drop)
            }
            Act::Delete(cluster, kind, key) => {
                unless_gone(self.clusters[*cluster].delete(*kind, key).await)
            }
            Act::Call(cluster, method, path, body) => {
                self.clusters[*cluster].call(method.clone(), path, body.to_string()).await.map(drop)
            }
            Act::CloudMap(act) => self.cloud_map.iter().try_for_each(act),
        }
    }
}

/// An object's `namespace/name`, or its name.
pub(crate) fn key_of(object: &Value) -> String {
    let parts = ["namespace", "name"].map(|field| object["metadata"][field].as_str());
    Vec::from_iter(parts.into_iter().flatten()).join("/")
}

/// As an impatient user does.
async fn force_out(cluster: &Cluster, successor: &Value) -> Result<()> {
    let text = |field| successor[field].as_str().unwrap_or_default();
    let (kind, key) = (Kind(text("apiVersion"), text("kind")), key_of(successor));
    let Some(old) = cluster.find(kind, &key).await? else { return Ok(()) };
    if old["metadata"]["deletionTimestamp"].is_null() {
        return Ok(());
    }
    if kind.1 == kinds::POD.1 {
        return cluster.delete_within(kind, &key, 0).await;
    }
    cluster.patch(kind, &key, json!({"metadata": {"finalizers": null}})).await.map(drop)
}

fn is_not_found(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404)
}
