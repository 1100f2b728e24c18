//! A super cluster with vc-syncer's chart, and tenants to attach to it.

pub mod bench;
pub mod chaos;
pub mod demo;
mod drain;
mod hosted;
mod lifecycle;
mod network_policy;
pub mod objects;
mod parity;
pub mod scenario;
mod sharing;

use std::ops::Deref;

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Bed, Cluster, ClusterOptions, Kind, Launcher, Release, kinds, release};

/// The binary and the chart.
pub const OPERATOR: &str = "vc-syncer";

/// Upstream's namespace.
pub const SYSTEM: &str = "vc-manager";

/// The Helm release. Upstream's own objects have the operator's name.
pub const RELEASE: &str = "mc";

/// The node that [`SuperCluster::run_pod`] chooses.
pub const NODE: &str = "node-1";

/// A super cluster without scheduler or kubelet. Its methods play those.
pub struct SuperCluster {
    /// The cluster, also reached by dereferencing.
    pub cluster: Cluster,
    /// Runs vc-syncer.
    pub operator: Launcher,
}

impl SuperCluster {
    /// Starts a super cluster with [`NODE`], and installs the chart with `helm_args`.
    pub async fn start(bed: &Bed, helm_args: &[&str]) -> Result<Self> {
        Self::on(Cluster::start(bed, "super", ClusterOptions::default()).await?, helm_args).await
    }

    /// Like `start`, and attaches a tenant for each of `names`, which are their cluster keys.
    pub async fn with_tenants<const N: usize>(
        bed: &Bed,
        helm_args: &[&str],
        names: [&str; N],
    ) -> Result<(Self, [Cluster; N])> {
        let tenants = futures::future::try_join_all(
            names.map(|name| tenant(bed, name, ClusterOptions::default())),
        );
        let (super_cluster, tenants) = tokio::try_join!(Self::start(bed, helm_args), tenants)?;
        for tenant in &tenants {
            super_cluster.attach(tenant).await?;
        }
        Ok((super_cluster, tenants.try_into().map_err(|_| anyhow::anyhow!("a tenant is missing"))?))
    }

    /// Makes `cluster` a super cluster: installs the chart and adds a node.
    pub async fn on(cluster: Cluster, helm_args: &[&str]) -> Result<Self> {
        let operator = Release { operator: OPERATOR, namespace: SYSTEM, helm_args }
            .install_as(&cluster, RELEASE)
            .await?;
        cluster.apply(&objects::node(NODE)).await?;
        cluster.patch_status(kinds::NODE, NODE, objects::node(NODE)["status"].take()).await?;
        Ok(Self { cluster, operator })
    }

    /// A launcher for vn-agent, configured like the chart's DaemonSet.
    pub async fn agent(&self) -> Result<Launcher> {
        let agents = self
            .get(Kind("apps/v1", "DaemonSet"), &format!("{SYSTEM}/{RELEASE}-{OPERATOR}-vn-agent"))
            .await?;
        release::launcher(self, "vn-agent", &agents).await
    }

    /// Attaches `tenant` from its kubeconfig, as the docs do.
    pub async fn attach(&self, tenant: &Cluster) -> Result<()> {
        for object in
            objects::attachment(&tenant.name, &std::fs::read_to_string(tenant.kubeconfig())?)
        {
            self.apply(&object).await?;
        }
        Ok(())
    }

    /// Waits for the pod `key`, schedules it and reports it as running. Returns it as it was made.
    pub async fn run_pod(&self, key: &str, ip: &str) -> Result<Value> {
        let pod = self.await_object(kinds::POD, key).await?;
        self.post(
            kinds::POD,
            key,
            "binding",
            &objects::binding(pod["metadata"]["name"].as_str().unwrap_or_default(), NODE),
        )
        .await?;
        self.patch_status(kinds::POD, key, objects::running(&pod, ip)).await?;
        Ok(pod)
    }

    /// Waits until a new pass with `flags` would write nothing.
    pub async fn await_settled(&self, flags: &[&str]) -> Result<()> {
        crate::until_eq("an empty diff", "", async || {
            self.operator.run(&[&["diff"], flags].concat()).await?.success()
        })
        .await
    }
}

impl Deref for SuperCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// Starts a control plane that takes pods in `default`.
pub async fn tenant(bed: &Bed, name: &str, options: ClusterOptions) -> Result<Cluster> {
    let cluster = Cluster::start(bed, name, options).await?;
    cluster.apply(&kinds::SERVICE_ACCOUNT.object("default/default", json!({}))).await?;
    Ok(cluster)
}
