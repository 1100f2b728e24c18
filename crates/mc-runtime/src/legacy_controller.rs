//! A replaced controller that takes no lease. We work only while its Deployment has no pods.

use k8s_openapi::api::apps::v1::Deployment;
use mc_core::ObjectKey;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;

use crate::Kind;
use crate::cache::{Cache, Meta, Projection, Watch};

pub(crate) struct LegacyController {
    pub name: String,
    deployments: Cache<Running>,
    changes: watch::Receiver<()>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Running(bool);

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Body {
    spec: Value,
    status: Value,
}

impl Projection for Running {
    type Body = Body;
    type Index = ObjectKey;

    fn project(_: Meta, Body { spec, status }: Body) -> anyhow::Result<Self> {
        let counts = [&spec["replicas"], &status["replicas"], &status["terminatingReplicas"]];
        Ok(Self(counts.iter().any(|count| count.as_u64() > Some(0))))
    }
}

impl LegacyController {
    /// What to watch of the Deployment `name`.
    pub(crate) fn deployment(namespace: &str, name: &str) -> Watch {
        let watch = Watch::all("replaced-controller", Kind::built_in::<Deployment>());
        watch.namespace(namespace).named(name)
    }

    pub(crate) fn new(name: &str, deployments: Cache<Running>) -> Self {
        let (changed, changes) = watch::channel(());
        deployments.on_change(move |_| changed.send_replace(()));
        Self { name: name.to_owned(), deployments, changes }
    }

    pub(crate) fn is_installed(&self) -> bool {
        !self.deployments.keys().is_empty()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.deployments.all().is_ok_and(|all| all.iter().any(|deployment| deployment.0))
    }

    pub(crate) async fn until_running(&mut self, running: bool) {
        while self.is_running() != running && self.changes.changed().await.is_ok() {}
    }
}
