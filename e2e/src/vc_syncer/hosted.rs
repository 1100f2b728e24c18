//! A tenant that the `tenant` commands create and manage, on a super cluster with real nodes.

use std::ops::Deref;

use anyhow::{Context, Result};
use serde_json::json;

use super::OPERATOR;
use super::objects::VOLUME;
use crate::nodes::{NodeCluster, NodeEnv};
use crate::{Launcher, Output, kinds, run};

/// The namespace of the release, and of the VirtualClusters.
pub(super) const SYSTEM: &str = "mc-e2e-system";

/// Labels the volumes that [`reserve_volume`] makes.
pub(super) const VOLUMES: &str = "mc-e2e-volume";

pub(super) struct Hosted<'a> {
    env: &'a NodeEnv,
    site: NodeCluster,
}

impl<'a> Hosted<'a> {
    /// Runs `tenant create` with `flags`. Its etcd needs [a volume](reserve_volume).
    pub(super) async fn create(env: &'a NodeEnv, name: &str, flags: &str) -> Result<Self> {
        let super_cluster = &env.sites[0];
        let file =
            super_cluster.bed().dir().join(format!("{name}-{:x}.kubeconfig", fastrand::u32(..)));
        let tenant = Self { env, site: super_cluster.beside(name, &file) };
        tenant.run("create", &format!("--output={} {flags}", file.display())).await?;
        Ok(tenant)
    }

    /// Runs `vc-syncer tenant VERB NAME`, which must succeed, and returns its output.
    pub(super) async fn run(&self, verb: &str, more: &str) -> Result<String> {
        self.attempt(verb, more)
            .await?
            .success()
            .with_context(|| format!("tenant {verb} {}", self.name))
    }

    pub(super) async fn attempt(&self, verb: &str, more: &str) -> Result<Output> {
        let super_cluster = &self.env.sites[0];
        let mut command = super_cluster.client(&Launcher::binary(OPERATOR)?);
        command.current_dir(super_cluster.bed().dir()).args([
            "tenant",
            verb,
            &self.name,
            "--namespace",
            SYSTEM,
        ]);
        if !["kubeconfig", "snapshot"].contains(&verb) {
            command.arg("--timeout=170s");
        }
        run(command.args(more.split_whitespace())).await
    }

    /// Takes the kubeconfig that `tenant kubeconfig` prints.
    pub(super) async fn renew_kubeconfig(&self) -> Result<()> {
        Ok(std::fs::write(self.kubeconfig(), self.run("kubeconfig", "").await?)?)
    }
}

impl Deref for Hosted<'_> {
    type Target = NodeCluster;

    fn deref(&self) -> &NodeCluster {
        &self.site
    }
}

/// Makes a new, empty volume for the next claim `namespace/name`, since a node has no provisioner.
pub(super) async fn reserve_volume(env: &NodeEnv, namespace: &str, name: &str) -> Result<()> {
    let (super_cluster, id) = (&env.sites[0], format!("{VOLUMES}-{:08x}", fastrand::u32(..)));
    let path = format!("/var/lib/{id}");
    let volume = json!({"name": "folder", "hostPath": {"path": path, "type": "DirectoryOrCreate"}});
    let mounts = json!([{"name": "folder", "mountPath": "/folder"}]);
    let container = json!({"name": "main", "image": env.tools_image(), "command": ["true"], "volumeMounts": mounts});
    let maker =
        json!({"spec": {"restartPolicy": "Never", "containers": [container], "volumes": [volume]}});
    super_cluster.apply(&[kinds::POD.object(&format!("{SYSTEM}/{id}"), maker)]).await?;
    super_cluster
        .kubectl(&format!(
            "-n {SYSTEM} wait pod/{id} --for=jsonpath={{.status.phase}}=Succeeded --timeout=1m"
        ))
        .await?;
    let node =
        super_cluster.get(&format!("-n {SYSTEM} pod {id}")).await?["spec"]["nodeName"].take();
    super_cluster.kubectl(&format!("-n {SYSTEM} delete pod {id} --wait=false")).await?;

    let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "4Gi"},
        "claimRef": {"namespace": namespace, "name": name},
        "local": {"path": path},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    });
    super_cluster
        .apply(&[
            VOLUME.object(&id, json!({"metadata": {"labels": {VOLUMES: "true"}}, "spec": spec}))
        ])
        .await
}
