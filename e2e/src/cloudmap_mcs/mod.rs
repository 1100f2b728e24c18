//! A clusterset for cloudmap-mcs: the emulator, and clusters that have the chart installed.

pub mod bench;
pub mod chaos;
pub mod demo;
pub mod scenario;

use std::net::Ipv4Addr;
use std::ops::Deref;

use anyhow::Result;
use serde_json::{Value, json};

use crate::emulator::{Emulator, Settings};
use crate::{Bed, Cluster, ClusterOptions, Launcher, Release, free_port, kinds};

/// The namespace that AWS's controller runs in, and so the one that a takeover installs into.
pub const SYSTEM_NAMESPACE: &str = "cloud-map-mcs-system";

/// The clusterset's id.
pub const CLUSTERSET: &str = "demo-set";

/// Clusters that share one Cloud Map.
pub struct ClusterSet {
    /// Their Cloud Map.
    pub cloud_map: Emulator,
    bed: Bed,
}

impl ClusterSet {
    /// Starts the emulator.
    pub async fn start(bed: &Bed, settings: Settings) -> Result<Self> {
        let cloud_map =
            Emulator::start((Ipv4Addr::LOCALHOST, free_port()?).into(), settings).await?;
        Ok(Self { cloud_map, bed: bed.clone() })
    }

    /// Starts a cluster and [installs](Self::install) the chart in it.
    pub async fn add(&self, name: &str, options: ClusterOptions) -> Result<Member> {
        self.install(Cluster::start(&self.bed, name, options).await?, &[]).await
    }

    /// Installs the chart, with the cluster's name as its id, and adds the namespace `demo`.
    pub async fn install(&self, cluster: Cluster, helm_args: &[&str]) -> Result<Member> {
        let identity = format!("--set=clusterId={},clusterSetId={CLUSTERSET}", cluster.name);
        let helm_args = &[&[identity.as_str()], helm_args].concat();
        let release = Release { operator: "cloudmap-mcs", namespace: SYSTEM_NAMESPACE, helm_args };
        let mut operator = release.install(&cluster).await?;
        for (name, value) in self.cloud_map.environment() {
            operator.env(name, value);
        }
        cluster.add_namespace("demo").await?;
        Ok(Member { cluster, operator })
    }
}

/// A cluster of a [`ClusterSet`]. Services are named `namespace/name`.
pub struct Member {
    /// The cluster, also reached by dereferencing.
    pub cluster: Cluster,
    /// Runs cloudmap-mcs against it.
    pub operator: Launcher,
}

impl Member {
    /// Creates a ServiceExport.
    pub async fn export(&self, service: &str) -> Result<Value> {
        self.apply(&kinds::EXPORT.object(service, json!({}))).await
    }

    /// The derived Services or EndpointSlices of an import.
    pub async fn derived(&self, kind: crate::Kind<'_>, import: &str) -> Result<Vec<Value>> {
        let (namespace, name) = import.split_once('/').unwrap_or_default();
        self.list(kind, namespace, &format!("multicluster.kubernetes.io/service-name={name}")).await
    }

    /// The addresses in an import's slices; see [`describe_endpoints`].
    pub async fn imported(&self, import: &str) -> Result<Vec<String>> {
        Ok(describe_endpoints(&self.derived(kinds::SLICE, import).await?))
    }
}

impl Deref for Member {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// A Service with the port `http`, from 80 to 8080, and no selector.
pub fn http_service(key: &str) -> Value {
    let ports = json!([{"name": "http", "port": 80, "targetPort": 8080}]);
    kinds::SERVICE.object(key, json!({"spec": {"ports": ports}}))
}

/// The slice `<service>-<suffix>`, on the port `http`. `!` before an address makes it unready.
pub fn slice(service: &str, suffix: &str, addresses: &[impl AsRef<str>]) -> Value {
    let addresses: Vec<&str> = addresses.iter().map(AsRef::as_ref).collect();
    let endpoint = |address: &&str| {
        let ready = !address.starts_with('!');
        json!({"addresses": [address.trim_start_matches('!')], "conditions": {"ready": ready}})
    };
    let fields = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": service.rsplit('/').next()}},
        "addressType": if addresses.iter().any(|address| address.contains(':')) { "IPv6" } else { "IPv4" },
        "ports": [{"name": "http", "port": 8080}],
        "endpoints": addresses.iter().map(endpoint).collect::<Vec<_>>(),
    });
    kinds::SLICE.object(&format!("{service}-{suffix}"), fields)
}

/// The addresses in `slices`, sorted, with `!` before each that is not ready.
pub fn describe_endpoints(slices: &[Value]) -> Vec<String> {
    let endpoints = slices.iter().filter_map(|slice| slice["endpoints"].as_array()).flatten();
    let describe = |endpoint: &Value| {
        let mark = if endpoint["conditions"]["ready"] == true { "" } else { "!" };
        format!("{mark}{}", endpoint["addresses"][0].as_str().unwrap_or_default())
    };
    let mut addresses: Vec<_> = endpoints.map(describe).collect();
    addresses.sort_by(|a, b| a.trim_start_matches('!').cmp(b.trim_start_matches('!')));
    addresses
}
