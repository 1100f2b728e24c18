//! The benchmark's own calls. Their bodies are text and their replies are not parsed, so that
//! they take little of the CPU that is being measured.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use axum::http::{Method, Request};
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::NODES;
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
    let mut pod = pod("default/$NAME", json!({"containers": [container]}));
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

/// Returns its uid.
pub(super) async fn create_pod(tenant: &Cluster, name: &str) -> Result<String> {
    let created = call(tenant, Method::POST, "default/pods", POD.replace("$NAME", name)).await?;
    field(&created, "uid").map(str::to_owned)
}

/// Gives every new pod of `host` a node and a status, for as long as it is polled.
pub(super) async fn schedule_and_run(host: &Cluster) -> Result<()> {
    let watch =
        Request::get("/api/v1/pods?watch=true&fieldSelector=spec.nodeName=&timeoutSeconds=7200")
            .body(Vec::new())?;
    let mut lines = host.client.request_stream(watch).await?.lines();
    // The server hangs up on a watcher that lags.
    let (found, mut pending) = tokio::sync::mpsc::unbounded_channel();
    let read = async {
        while let Some(line) = lines.try_next().await? {
            if line.starts_with(r#"{"type":"ADDED""#) {
                found.send(format!(
                    "{}/pods/{}",
                    field(&line, "namespace")?,
                    field(&line, "name")?
                ))?;
            }
        }
        anyhow::bail!("the watch of new pods has ended")
    };
    let pods = futures::stream::poll_fn(|context| pending.poll_recv(context)).enumerate().map(Ok);
    let start =
        pods.try_for_each_concurrent(64, async |(number, pod)| start(host, &pod, number).await);
    tokio::try_join!(read, start).map(|((), ())| ())
}

/// What the syncer has written for one pod.
pub(super) struct Samples {
    copy: String,
    secret: String,
}

impl Samples {
    pub(super) async fn take(host: &Cluster, tenant: &Cluster, name: &str) -> Result<Self> {
        let namespace = format!("{}-default", tenant.name);
        let mut copy = host.get(kinds::POD, &format!("{namespace}/{name}")).await?;
        let uid = copy["metadata"]["annotations"]["tenancy.x-k8s.io/uid"]
            .as_str()
            .context("the copy has no stamp")?
            .to_owned();
        let mut secret = host.get(kinds::SECRET, &format!("{namespace}/vc-token-{uid}")).await?;
        (copy["status"], copy["spec"]["nodeName"]) = (Value::Null, Value::Null);
        let [copy, secret] = [&mut copy, &mut secret].map(|object| {
            let held = object["metadata"].take();
            object["metadata"] = json!({"name": held["name"], "labels": held["labels"], "annotations": held["annotations"]});
            object.to_string().replace(name, "$NAME").replace(&uid, "$UID")
        });
        Ok(Self { copy, secret })
    }

    /// All nine writes that a pod takes: the tenant's, the syncer's six, and the node's two.
    pub(super) async fn replay(
        &self,
        host: &Cluster,
        tenant: &Cluster,
        number: usize,
    ) -> Result<()> {
        let (name, home) = (format!("burst-{number}"), format!("{}-default", tenant.name));
        let uid = create_pod(tenant, &name).await?;
        let fill = |sample: &str| sample.replace("$NAME", &name).replace("$UID", &uid);
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid});
        let request = json!({"spec": {"expirationSeconds": 3607, "boundObjectRef": bound}});
        call(tenant, Method::POST, "default/serviceaccounts/default/token", request.to_string())
            .await?;
        call(host, Method::POST, &format!("{home}/secrets"), fill(&self.secret)).await?;
        let copy = call(
            host,
            Method::POST,
            &format!("{home}/pods?fieldValidation=Strict"),
            fill(&self.copy),
        )
        .await?;
        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": field(&copy, "uid")?});
        call(
            host,
            Method::PATCH,
            &format!("{home}/secrets/vc-token-{uid}"),
            json!({"metadata": {"ownerReferences": [owner]}}).to_string(),
        )
        .await?;
        start(host, &format!("{home}/pods/{name}"), number).await?;
        start(tenant, &format!("default/pods/{name}"), number).await
    }
}

async fn start(cluster: &Cluster, pod: &str, number: usize) -> Result<()> {
    let name = pod.rsplit('/').next().unwrap_or_default();
    call(
        cluster,
        Method::POST,
        &format!("{pod}/binding"),
        binding(name, &node_of(number)).to_string(),
    )
    .await?;
    call(cluster, Method::PATCH, &format!("{pod}/status"), RUNNING.clone()).await.map(drop)
}

async fn call(cluster: &Cluster, method: Method, path: &str, body: String) -> Result<String> {
    let format =
        if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let request = Request::builder()
        .method(method)
        .uri(format!("/api/v1/namespaces/{path}"))
        .header("content-type", format);
    Ok(cluster.client.request_text(request.body(body.into_bytes())?).await?)
}

/// The first text of this name, which for these is that of the metadata.
fn field<'a>(json: &'a str, name: &str) -> Result<&'a str> {
    json.split_once(&format!("\"{name}\":\""))
        .and_then(|(_, rest)| rest.split('"').next())
        .with_context(|| format!("an object has no {name}"))
}
