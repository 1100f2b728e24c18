//! The benchmark's pods, and their scheduler and kubelets. Bodies are text and replies are not
//! parsed, so that they take little of the CPU that is being measured.

use std::sync::LazyLock;

use anyhow::Result;
use axum::http::Method;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::NODES;
use crate::bench::Expectation;
use crate::vc_syncer::objects::{binding, pod, running};
use crate::{Cluster, kinds};

/// What a Deployment's pod is like.
static POD: LazyLock<String> = LazyLock::new(|| {
    let container = json!({
        "name": "main",
        "image": "registry.test/web:1",
        "ports": [{"containerPort": 8080}],
        "resources": resources(),
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}},
    });
    let mut pod = pod(
        "default/$NAME",
        json!({"containers": [container], "automountServiceAccountToken": "$TOKENS"}),
    );
    pod["metadata"]["labels"]["pod-template-hash"] = "5d8f7c9b64".into();
    pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d8f7c9b64", "uid": "0b1c8c0e-6f0d-4d55-9a53-1f6f1f1c2d3e", "controller": true, "blockOwnerDeletion": true}]);
    pod.to_string()
});

static RUNNING: LazyLock<String> = LazyLock::new(|| {
    let mount = json!({"name": "kube-api-access-abcde", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
    let container = json!({"name": "main", "image": "registry.test/web:1", "resources": resources(), "volumeMounts": [mount]});
    json!({"status": running(&json!({"metadata": {"generation": 1}, "spec": {"containers": [container]}}), "10.244.0.7")}).to_string()
});

fn resources() -> Value {
    json!({"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"memory": "128Mi"}})
}

pub(super) fn node_of(number: usize) -> String {
    format!("worker-{}", number % NODES)
}

pub(super) async fn create<const TOKENS: bool>(tenant: &Cluster, name: &str) -> Result<()> {
    let pod =
        POD.replace("$NAME", name).replace(r#""$TOKENS""#, if TOKENS { "null" } else { "false" });
    tenant.call(Method::POST, "/api/v1/namespaces/default/pods", pod).await.map(drop)
}

/// Gives every new pod of `super_cluster` a node and a status, for as long as it is polled.
pub(super) async fn schedule_and_run(super_cluster: &Cluster) -> Result<()> {
    // A channel decouples reading from scheduling, since the server drops a watcher that lags.
    let (found, mut pending) = tokio::sync::mpsc::unbounded_channel();
    let unscheduled = Expectation::of(super_cluster, kinds::POD, "").selected("spec.nodeName=");
    let read = unscheduled
        .follow(|namespace, name| found.send(format!("{namespace}/pods/{name}")).is_ok());
    let pods = futures::stream::poll_fn(|context| pending.poll_recv(context)).enumerate().map(Ok);
    let start = pods.try_for_each_concurrent(64, async |(number, pod)| {
        start(super_cluster, &pod, number).await
    });
    tokio::try_join!(read, start).map(|((), ())| ())
}

async fn start(super_cluster: &Cluster, pod: &str, number: usize) -> Result<()> {
    let binding = binding(pod.rsplit('/').next().unwrap_or_default(), &node_of(number));
    super_cluster
        .call(Method::POST, &format!("/api/v1/namespaces/{pod}/binding"), binding.to_string())
        .await?;
    super_cluster
        .call(Method::PATCH, &format!("/api/v1/namespaces/{pod}/status"), status())
        .await
        .map(drop)
}

/// A running pod's status, with random digests and times that compress no better than real ones.
fn status() -> String {
    let digest = || String::from_iter((0..64).map(|_| fastrand::digit(16)));
    let time = || format!("T00:{}:{}Z", fastrand::u8(10..60), fastrand::u8(10..60));
    let status = RUNNING.replace(&"5".repeat(64), &digest()).replace(&"c".repeat(64), &digest());
    let times = status.split("T00:00:00Z").map(str::to_owned);
    times.reduce(|before, after| before + &time() + &after).unwrap_or_default()
}
