//! An Antrea ClusterSet of control planes, without Antrea's data plane.

pub mod bench;
pub mod chaos;
pub mod demo;
pub mod objects;
pub mod scenario;

use std::collections::BTreeSet;
use std::ops::Deref;

use anyhow::Result;
use serde_json::{Value, json};

use self::objects::*;
use crate::ingress_controller::objects::loopback_slice;
use crate::programs::Program;
use crate::{
    Bed, Cluster, ClusterOptions, Kind, Launcher, Operator, Process, Release, Snapshot, free_port,
    kinds, run, token, until_eq, upstream,
};

/// The leader's Namespace.
pub const COMMON: &str = "antrea-multicluster";

/// The Namespace of a member's operator.
pub const SYSTEM: &str = "kube-system";

/// The ClusterSet's name.
pub const SET: &str = "set";

/// A cluster with the leader's or the member's chart installed.
pub struct AntreaCluster {
    /// The cluster, also reached by dereferencing. Its name is its ID.
    pub cluster: Cluster,
    /// Runs the operator.
    pub operator: Launcher,
    namespace: &'static str,
}

impl AntreaCluster {
    /// A leader with tokens for `east` and `west`. `values` are for its chart.
    pub async fn leader(bed: &Bed, values: &str) -> Result<Self> {
        let cluster = Cluster::start(bed, "leader", ClusterOptions::default()).await?;
        Self::install_leader(cluster, values).await
    }

    /// Installs the leader in `cluster`, which is empty.
    pub async fn install_leader(cluster: Cluster, values: &str) -> Result<Self> {
        add_upstreams_crds(
            &cluster,
            &["clustersets", "memberclusterannounces", "resourceexports", "resourceimports"],
        )
        .await?;
        let values = format!(
            "--set=clusterSet.name={SET},clusterSet.clusterID=leader,members={{east,west}},{values}"
        );
        Self::install(cluster, "antrea-mc-leader", COMMON, &[&values]).await
    }

    /// The member `east` or `west` of this leader, with the Namespace `app`.
    pub async fn member(&self, id: &str, values: &str) -> Result<Self> {
        self.member_named(id, id, values).await
    }

    /// Like `member`, but the cluster's `name` may differ from its `id`.
    pub async fn member_named(&self, name: &str, id: &str, values: &str) -> Result<Self> {
        let service_range = if id == "east" { "10.96.0.0/16" } else { "10.97.0.0/16" };
        let options = ClusterOptions { service_range, ..ClusterOptions::default() };
        self.install_member(Cluster::start(&self.bed, name, options).await?, id, values).await
    }

    /// Installs the member `id` of this leader in `cluster`, which is empty.
    pub async fn install_member(&self, cluster: Cluster, id: &str, values: &str) -> Result<Self> {
        let name = &cluster.name;
        add_upstreams_crds(
            &cluster,
            &[
                "clustersets",
                "gateways",
                "clusterinfoimports",
                "labelidentities",
                "serviceexports",
                "serviceimports",
            ],
        )
        .await?;
        cluster.add_namespace("app").await?;
        let (server, ca) = self.server();
        let leader = json!({"clusterID": "leader", "server": server, "ca": ca, "token": self.token_of(id).await?});
        let file = self.bed.write(
            &format!("{name}-values.json"),
            json!({"clusterSet": {"name": SET, "clusterID": id}, "leader": leader}).to_string(),
        )?;
        let args = [format!("--values={}", file.display()), format!("--set={values}")];
        Self::install(cluster, "antrea-mc-member", SYSTEM, &[&args[0], &args[1]]).await
    }

    /// Installs the chart `operator` in `cluster`.
    pub async fn install(
        cluster: Cluster,
        operator: &str,
        namespace: &'static str,
        helm_args: &[&str],
    ) -> Result<Self> {
        Ok(Self {
            operator: Release { operator, namespace, helm_args }.install(&cluster).await?,
            cluster,
            namespace,
        })
    }

    /// A second cluster from `snapshot` of this member, whose operator has yet to be started.
    pub async fn cloned_from(&self, name: &str, snapshot: &Snapshot) -> Result<Self> {
        let (cluster, mut operator) = (self.twin(name, snapshot).await?, self.operator.clone());
        operator.env("KUBECONFIG", cluster.kubeconfig_for("operator", &self.operator.token)?);
        Ok(Self { cluster, operator, namespace: self.namespace })
    }

    /// Issues a new token for `member`. Call it on the leader.
    pub async fn token_of(&self, member: &str) -> Result<String> {
        token(self, COMMON, &format!("antrea-mc-member-{member}")).await
    }

    /// Points the API server at a loopback `port` for this operator's webhooks.
    pub async fn route_webhooks(&self, port: u16) -> Result<()> {
        let service = format!("{}/antrea-mc-webhook-service", self.namespace);
        let configurations = self.configurations();
        self.redirect_webhooks(
            &service,
            &Vec::from_iter(configurations.iter().map(|(kind, name)| (*kind, name.as_str()))),
            port,
        )
        .await?;
        self.apply(&loopback_slice(&service, "operator", &[("", port)])).await.map(drop)
    }

    /// Its webhook configurations.
    pub fn configurations(&self) -> Vec<(Kind<'static>, String)> {
        let named = |prefix: &str, sort| format!("{prefix}antrea-mc-{sort}-webhook-configuration");
        match self.namespace {
            SYSTEM => vec![(kinds::VALIDATING_WEBHOOKS, named("", "validating"))],
            _ => vec![
                (kinds::VALIDATING_WEBHOOKS, named("antrea-multicluster-", "validating")),
                (kinds::MUTATING_WEBHOOKS, named("antrea-multicluster-", "mutating")),
            ],
        }
    }

    /// Starts the operator, and waits until the API server calls its webhooks.
    pub async fn start_with_webhooks(&self, args: &[&str]) -> Result<Operator> {
        let port = free_port()?;
        let operator = self
            .operator
            .start(&[args, &[&format!("--webhook-bind-address=127.0.0.1:{port}")]].concat())
            .await?;
        self.route_webhooks(port).await?;
        for (kind, name) in self.configurations() {
            until_eq("the rules", true, async || {
                Ok(self.get(kind, &name).await?["webhooks"][0]["rules"].is_array())
            })
            .await?;
        }
        until_eq("a call of the webhooks", true, async || {
            let line = format!(
                "patch clusterset {SET} -n {} --dry-run=server --type=merge",
                self.namespace
            );
            let patch = r#"--patch={"spec": {"namespace": "other"}}"#;
            run(self.tool(Program::Kubectl)?.args(line.split(' ')).arg(patch)).await?;
            Ok(operator.metric("mc_webhook_reviews_total").await? > 0.0)
        })
        .await?;
        Ok(operator)
    }

    /// Starts upstream's controller with `command`, as leader or member to match this cluster. It
    /// runs in PodIP mode with stretched network policies, and nothing calls its webhooks.
    pub fn spawn_upstream(&self, mut command: tokio::process::Command) -> Result<Process> {
        let config = json!({
            "apiVersion": "multicluster.crd.antrea.io/v1alpha1",
            "kind": "MultiClusterConfig",
            "health": {"healthProbeBindAddress": "0"},
            "metrics": {"bindAddress": "0"},
            "webhook": {"host": "127.0.0.1", "port": free_port()?},
            "endpointIPType": "PodIP",
            "enableStretchedNetworkPolicy": true,
        });
        let config = self.bed.write(&format!("{}-upstream.yaml", self.name), config.to_string())?;
        command
            .arg(if self.namespace == COMMON { "leader" } else { "member" })
            .arg("--config")
            .arg(config);
        command.env("KUBECONFIG", self.kubeconfig()).env("POD_NAMESPACE", self.namespace);
        self.bed.spawn(&format!("{}-upstream", self.name), &mut command)
    }

    /// Installs the CRDs of Antrea's own policies, without which upstream's member does not run.
    pub async fn add_policy_crds(&self) -> Result<()> {
        for file in ["crds/clusternetworkpolicy.yaml", "crds/tier.yaml"] {
            self.add_crd(&crate::documents(&upstream::file("antrea-mc", file)?)?[0]).await?;
        }
        Ok(())
    }

    /// Makes the Service `key` with one TCP `port` and these pods, and exports it.
    pub async fn export(&self, key: &str, port: u16, pods: &[&str]) -> Result<()> {
        self.apply(&kinds::SERVICE.object(
            key,
            json!({"spec": {"ports": [{"name": "http", "port": port, "targetPort": 8080}]}}),
        ))
        .await?;
        self.apply(&slice(key, 0, pods)).await?;
        self.apply(&kinds::EXPORT.object(key, json!({}))).await.map(drop)
    }

    /// The addresses in the slices of the import of `app/<name>`.
    pub async fn imported(&self, name: &str) -> Result<BTreeSet<String>> {
        let slices = self
            .list(kinds::SLICE, "app", &format!("kubernetes.io/service-name=antrea-mc-{name}"))
            .await?;
        let endpoints = slices.iter().filter_map(|slice| slice["endpoints"].as_array()).flatten();
        Ok(endpoints
            .filter_map(|endpoint| Some(endpoint["addresses"][0].as_str()?.to_owned()))
            .collect())
    }

    /// Waits until the import of `app/<name>` has exactly `addresses`.
    pub async fn await_imported(&self, name: &str, addresses: &[&str]) -> Result<()> {
        let expected = BTreeSet::from_iter(addresses.iter().map(|&address| address.to_owned()));
        until_eq(&format!("{name} in {}", self.name), expected, async || self.imported(name).await)
            .await
    }

    /// Waits until the objects of `kind` in all Namespaces are those `named`.
    pub async fn await_names(&self, kind: Kind<'_>, named: &[&str]) -> Result<()> {
        let names = async || {
            Ok(Value::from_iter(
                self.list(kind, "", "")
                    .await?
                    .iter()
                    .map(|object| object["metadata"]["name"].clone()),
            ))
        };
        until_eq(&format!("each {} in {}", kind.1, self.name), json!(named), names).await
    }

    /// Makes a Node that offers to be the gateway.
    pub async fn add_gateway_node(&self, name: &str, ip: &str) -> Result<()> {
        self.apply(&NODE.object(
            name,
            json!({"metadata": {"annotations": {"multicluster.antrea.io/gateway": "true"}}}),
        ))
        .await?;
        let status = json!({"addresses": [{"type": "InternalIP", "address": ip}], "conditions": [{"type": "Ready", "status": "True"}]});
        self.patch_status(NODE, name, status).await.map(drop)
    }
}

/// A leader, `east` and `west`, in PodIP mode and with stretched network policies.
async fn cluster_set(bed: &Bed) -> Result<(AntreaCluster, AntreaCluster, AntreaCluster)> {
    const VALUES: &str = "endpointIPType=PodIP,enableStretchedNetworkPolicy=true";
    let leader = AntreaCluster::leader(bed, "enableStretchedNetworkPolicy=true").await?;
    let (east, west) =
        tokio::try_join!(leader.member("east", VALUES), leader.member("west", VALUES))?;
    Ok((leader, east, west))
}

async fn add_upstreams_crds(cluster: &Cluster, plurals: &[&str]) -> Result<()> {
    for plural in plurals {
        let group = if plural.starts_with("service") { "x-k8s.io" } else { "crd.antrea.io" };
        if let Ok(file) =
            upstream::file("antrea-mc", &format!("crds/multicluster.{group}_{plural}.yaml"))
        {
            cluster.add_crd(&crate::documents(&file)?[0]).await?;
        }
    }
    Ok(())
}

impl Deref for AntreaCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
