//! What an operator brings to the fault driver: clusters, its processes, and what its users do.

use std::any::Any;

use anyhow::{Context, Result};
use axum::http::Method;
use futures::future::LocalBoxFuture;
use serde_json::{Value, json};

use crate::emulator::Emulator;
use crate::{Cluster, Kind, Launcher, kinds};

/// An operator's scenario under faults. Clusters are identified by their index in `clusters`.
pub(crate) struct Scenario {
    pub clusters: Vec<Cluster>,
    pub cloud_map: Option<Emulator>,
    /// The kinds that make up the state, in each cluster.
    pub observed: Vec<Vec<Kind<'static>>>,
    pub roles: Vec<Role>,
    /// The first step only starts the operators. The last must return to the state after the first.
    pub steps: Vec<Step>,
    pub risks: DisasterConfig,
    /// Gives a step that creates objects of this name, and one that deletes them. They run after
    /// `steps[1]`.
    pub churn: fn(&str) -> [Step; 2],
    /// Removes the scenario's own fields that may differ between two correct runs.
    pub normalize: fn(&mut Value),
    /// What a scheduler or a kubelet would do about an object of that cluster.
    pub react: fn(usize, &Value) -> Vec<Act>,
    /// Stand-ins that must be kept alive while the scenario runs.
    pub stand_ins: Vec<Box<dyn Any>>,
}

/// What the [disasters](super::disasters) must know of a scenario.
#[derive(Default)]
pub(crate) struct DisasterConfig {
    /// The name of the step after which there is most to lose.
    pub peak_step: &'static str,
    pub counterpart: Option<Counterpart>,
    /// Prefixes of the subjects that hold data or an address. These must survive when the
    /// counterpart loses its data.
    pub outlives: &'static [&'static str],
    /// The role to clone in the twin disaster. Its clone would reach the same counterpart.
    pub twin: Option<usize>,
    /// Restarts the scenario's real programs, whose watches hang once a snapshot is restored.
    pub after_restore: Option<Restart>,
}

type Restart = fn(&mut Scenario) -> LocalBoxFuture<'_, Result<()>>;

/// The other party that the operators depend on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Counterpart {
    CloudMap,
    /// A cluster that the operators fill again once it has lost what they wrote.
    Registry(usize),
    /// A cluster that only a restore brings back once it is wiped.
    Tenant(usize),
}

impl Counterpart {
    pub(super) fn cluster(self) -> Option<usize> {
        match self {
            Self::CloudMap => None,
            Self::Registry(cluster) | Self::Tenant(cluster) => Some(cluster),
        }
    }
}

/// One Deployment's worth of an operator.
pub(crate) struct Role {
    pub launcher: Launcher,
    pub cluster: usize,
    /// Flags that replace the chart's.
    pub args: Vec<&'static str>,
}

/// Something that users do, and how to tell that it has had its effect.
#[derive(Default)]
pub(crate) struct Step {
    pub name: String,
    pub acts: Vec<Act>,
    /// For each entry, some [fact](super::facts) must contain all of its words.
    pub has: Vec<String>,
    /// For each entry, no fact may contain all of its words.
    pub lacks: Vec<String>,
    /// Whether it recreates what the previous step deleted, so that both can run in one phase.
    pub is_successor: bool,
    /// What an administrator does if a restore of the act's cluster has undone the step there.
    pub repairs: Vec<Act>,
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

    pub(crate) fn after_restore(mut self, repair: Act) -> Self {
        self.repairs.push(repair);
        self
    }

    pub(crate) fn successor(self) -> Self {
        Self { is_successor: true, ..self }
    }
}

/// One write, which may be sent twice.
pub(crate) enum Act {
    /// Applies an object. An older one of that name that is still terminating is force-deleted.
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

    /// Where it writes; `None` for Cloud Map.
    pub(super) fn cluster(&self) -> Option<usize> {
        match self {
            Self::Apply(cluster, ..)
            | Self::Status(cluster, ..)
            | Self::Delete(cluster, ..)
            | Self::Call(cluster, ..) => Some(*cluster),
            Self::CloudMap(_) => None,
        }
    }
}

impl Scenario {
    /// The number of the step after which there is most to lose.
    pub(super) fn peak_step(&self) -> Result<usize> {
        let found = self.steps.iter().position(|step| step.name == self.risks.peak_step);
        found.with_context(|| format!("no step is called {:?}", self.risks.peak_step))
    }

    /// The operators' names, which are those of their field managers.
    pub(super) fn operators(&self) -> Vec<String> {
        let names = self.roles.iter().filter_map(|role| role.launcher.program.file_name());
        names.map(|name| name.to_string_lossy().into_owned()).collect()
    }

    pub(super) fn operator_namespaces(&self) -> Vec<String> {
        let names =
            self.roles.iter().filter_map(|role| role.launcher.variables.get("POD_NAMESPACE"));
        names.map(|name| name.to_string_lossy().into_owned()).collect()
    }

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

/// Whether `object` comes with a control plane or with an operator's chart.
pub(super) fn is_installed(object: &Value, operator_namespaces: &[String]) -> bool {
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    // Match the name in any namespace, since vc-syncer copies a tenant's objects into another.
    name.starts_with("kube-apiserver-")
        || key_of(object) == "default/kubernetes"
        || (object["apiVersion"] == "v1" && is_system(namespace, operator_namespaces))
}

pub(super) fn is_system(namespace: &str, operator_namespaces: &[String]) -> bool {
    namespace.starts_with("kube-") || operator_namespaces.iter().any(|own| own == namespace)
}

/// Force-deletes the object that has `successor`'s name, if it is terminating.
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
