//! A cluster as ingress-controller finds it, with stand-ins for Istio's [gateway] and for
//! Knative's [revisions](revision).

pub mod bench;
pub mod chaos;
pub mod demo;
pub mod gateway;
pub mod gateway_api;
mod gateway_api_bench;
pub mod gateway_api_chaos;
pub mod http;
pub mod objects;
pub mod revision;
pub mod scenario;

use std::net::Ipv4Addr;
use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use axum::http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::gateway::Gateway;
use crate::chaos::key_of;
use crate::{Bed, Cluster, ClusterOptions, Kind, Launcher, Release, eventually, kinds};

/// The binary and the chart.
pub const OPERATOR: &str = "ingress-controller";

/// Knative Serving's namespace.
pub const SYSTEM: &str = "knative-serving";

/// The namespace of the Ingresses.
pub const APP: &str = "app";

/// The first of the Leases that net-istio and we take.
pub const LEASE: &str =
    "net-istio-controller.knative.dev.net-istio.pkg.reconciler.ingress.reconciler.00-of-01";

/// A cluster with Knative's and Istio's CRDs, the chart and the stock gateways, and no pod.
pub struct Knative {
    /// The cluster, also reached by dereferencing.
    pub cluster: Cluster,
    /// Runs ingress-controller.
    pub operator: Launcher,
    revisions: Mutex<JoinSet<std::io::Result<()>>>,
}

impl Knative {
    /// Starts the cluster and installs the chart with `helm_args`.
    pub async fn start(bed: &Bed, helm_args: &[&str]) -> Result<Self> {
        let cluster = Cluster::start(bed, "knative", ClusterOptions::default()).await?;
        for crd in objects::crds()? {
            cluster.add_crd(&crd).await?;
        }
        cluster.add_namespace("istio-system").await?;
        cluster.apply(&objects::gateway_service("istio-system")).await?;
        Self::install(cluster, &[&["--set=gateways.create=true"], helm_args].concat()).await
    }

    /// Like `start`, but with the Gateway API's CRDs and class in place of Istio's.
    pub async fn without_istio(bed: &Bed, helm_args: &[&str]) -> Result<Self> {
        let cluster = Cluster::start(bed, "knative", ClusterOptions::default()).await?;
        cluster.add_crd(&objects::crds()?[0]).await?;
        gateway_api::add_crds(&cluster).await?;
        let classes = "--set=istio.enabled=false,gatewayApi.enabled=true";
        Self::install(cluster, &[&[classes], helm_args].concat()).await
    }

    async fn install(cluster: Cluster, helm_args: &[&str]) -> Result<Self> {
        cluster.add_namespace(APP).await?;
        let helm_args = &[&["--set=clusterDomain=cluster.local"], helm_args].concat();
        let operator =
            Release { operator: OPERATOR, namespace: SYSTEM, helm_args }.install(&cluster).await?;
        Ok(Self { cluster, operator, revisions: Mutex::default() })
    }

    /// Starts a gateway pod on loopback, behind both stock Services.
    pub async fn add_gateway_pod(&self, pod: &str) -> Result<Gateway> {
        let gateway = Gateway::on_loopback(self.cluster.client.clone()).await?;
        for (service, ports) in
            [("istio-ingressgateway", gateway::PUBLIC), ("knative-local-gateway", gateway::LOCAL)]
        {
            let [plain, secure] = ports.map(|port| gateway.address(port).port());
            let ports = [("http2", plain), ("https", secure)];
            self.apply(&objects::loopback_slice(&format!("istio-system/{service}"), pod, &ports))
                .await?;
        }
        Ok(gateway)
    }

    /// Starts a Revision on loopback behind the Service `app/<name>`, which has HTTP/1.1 on port
    /// 80 and HTTP/2 on 81.
    pub async fn add_revision(&self, name: &str) -> Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        self.revisions.lock().spawn(revision::serve(listener, name.to_owned()));
        self.add_backend(name, port).await
    }

    /// Makes the Service `app/<name>` for whatever listens on a loopback `port`.
    pub async fn add_backend(&self, name: &str, port: u16) -> Result<()> {
        let (key, ports) = (
            format!("{APP}/{name}"),
            json!([{"name": "http", "port": 80}, {"name": "http2", "port": 81, "appProtocol": "kubernetes.io/h2c"}]),
        );
        self.apply(&kinds::SERVICE.object(&key, json!({"spec": {"ports": ports}}))).await?;
        self.apply(&objects::loopback_slice(&key, name, &[("http", port), ("http2", port)]))
            .await
            .map(drop)
    }

    /// Replaces the data of one of Knative's ConfigMaps.
    pub async fn configure(&self, name: &str, data: Value) -> Result<()> {
        self.apply(&kinds::CONFIG_MAP.object(&format!("{SYSTEM}/{name}"), json!({"data": data})))
            .await
            .map(drop)
    }

    /// Creates `object` as Velero does. `None` if one of its name exists, which is left as it is.
    pub async fn restore_object(&self, kind: Kind<'_>, object: &Value) -> Result<Option<Value>> {
        let path = kind.requests(object["metadata"]["namespace"].as_str()).url_path;
        if let Err(error) = self.call(Method::POST, &path, object.to_string()).await {
            let exists =
                matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 409);
            return if exists { Ok(None) } else { Err(error) };
        }
        let managers = json!({"metadata": {"managedFields": object["metadata"]["managedFields"]}});
        self.patch(kind, &key_of(object), managers).await.map(Some)
    }

    /// Applies an Ingress or a ClusterIngress, and returns it once it is Ready.
    pub async fn serve(&self, ingress: &Value) -> Result<Value> {
        let applied = self.apply(ingress).await?;
        let name = applied["metadata"]["name"].as_str().unwrap_or_default();
        let (kind, key) = match applied["metadata"]["namespace"].as_str() {
            Some(namespace) => (kinds::INGRESS, format!("{namespace}/{name}")),
            None => (kinds::CLUSTER_INGRESS, name.to_owned()),
        };
        self.await_status(kind, &key, "True", "").await
    }

    /// Waits until the Ingress `app/<name>` is Ready.
    pub async fn await_ready(&self, name: &str) -> Result<Value> {
        self.await_status(kinds::INGRESS, &format!("{APP}/{name}"), "True", "").await
    }

    /// Waits until that Ingress's Ready condition has `status`, and a message that contains
    /// `words`.
    pub async fn await_unready(&self, name: &str, status: &str, words: &str) -> Result<Value> {
        self.await_status(kinds::INGRESS, &format!("{APP}/{name}"), status, words).await
    }

    async fn await_status(
        &self,
        kind: Kind<'_>,
        key: &str,
        status: &str,
        words: &str,
    ) -> Result<Value> {
        eventually(&format!("{key} to be Ready={status} {words}"), async || {
            let ingress = self.get(kind, key).await?;
            let ready = readiness(&ingress).context("its status is of no or another generation")?;
            ensure!(
                ready["status"] == status
                    && ready["message"].as_str().unwrap_or_default().contains(words),
                "it is {ready}"
            );
            Ok(ingress)
        })
        .await
    }
}

/// The Ready condition, if the status is for the current generation.
pub fn readiness(ingress: &Value) -> Option<&Value> {
    let is_current = ingress["status"]["observedGeneration"] == ingress["metadata"]["generation"];
    items(&ingress["status"]["conditions"])
        .find(|condition| is_current && condition["type"] == "Ready")
}

fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

impl Deref for Knative {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
