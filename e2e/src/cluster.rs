//! A real control plane: etcd, kube-apiserver and, on request, kube-controller-manager.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use data_encoding::BASE64;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::api_server::ApiServer;
use crate::chaos::key_of;
use crate::etcd::{Etcd, Snapshot};
use crate::programs::{Program, find};
use crate::{Authority, Bed, Kind, Process, free_port, kinds, pool};

/// Enough for Deployments, Services and deletion. None of them dials a node or a pod.
const CONTROLLERS: &str = "deployment,replicaset,endpointslice,endpointslicemirroring,garbagecollector,namespace,serviceaccount";

const VOLUME_CONTROLLERS: &str =
    "persistentvolume-binder,persistentvolume-expander,pvc-protection,pv-protection,serviceaccount";

/// Tells the test bed's own calls from those of controllers.
pub(crate) const USER_AGENT: &str = "testbed";

/// How a [`Cluster`] is set up.
#[derive(Clone, Copy, Debug)]
pub struct ClusterOptions {
    /// The range of Service IPs; for dual stack, two with a comma between.
    pub service_range: &'static str,
    /// Whether to run kube-controller-manager. Without it nothing makes pods or slices,
    /// collects garbage, or finishes deleting a namespace.
    pub controllers: bool,
    /// Whether its API server is [the older one](Program::OlderApiServer).
    pub is_older: bool,
}

impl Default for ClusterOptions {
    fn default() -> Self {
        Self { service_range: "10.96.0.0/16", controllers: false, is_older: false }
    }
}

/// A running control plane without nodes, and an administrator's access to it.
pub struct Cluster {
    /// The cluster's name in its bed.
    pub name: String,
    /// The CA of its API server.
    pub authority: Authority,
    pub(crate) bed: Bed,
    pub(crate) client: Client,
    kubeconfig: PathBuf,
    certificate: String,
    api_server: Arc<ApiServer>,
    controllers: Option<Process>,
    /// The cluster's own etcd after a restore, which replaces the bed's shared one.
    own_etcd: Option<Etcd>,
}

impl Cluster {
    /// Starts a cluster and waits until it is ready.
    pub async fn start(bed: &Bed, name: &str, options: ClusterOptions) -> Result<Self> {
        let mut cluster = if bed.borrows_servers() {
            let pooled = pool::take(options).await?;
            let cluster = Self::around(bed, name, Arc::clone(&pooled.server), None).await?;
            pooled.lend_to(bed)?;
            cluster
        } else {
            Self::around(bed, name, ApiServer::spawn(bed, name, options).await?.into(), None)
                .await?
        };
        if options.controllers {
            cluster.start_controllers().await?;
        }
        Ok(cluster)
    }

    /// The cluster of `api_server`, once that is ready.
    async fn around(
        bed: &Bed,
        name: &str,
        api_server: Arc<ApiServer>,
        own_etcd: Option<Etcd>,
    ) -> Result<Self> {
        let authority = api_server.config.authority.clone();
        let (address, certificate) = (format!("127.0.0.1:{}", api_server.port), authority.pem());
        let config = kubeconfig(name, &address, &certificate, &api_server.config.token);
        let kubeconfig = bed.write(&format!("{name}-admin.kubeconfig"), config)?;
        let cluster = Self {
            name: name.to_owned(),
            authority,
            bed: bed.clone(),
            client: Client::try_from(client_config(&kubeconfig).await?)?,
            kubeconfig,
            certificate,
            api_server,
            controllers: None,
            own_etcd,
        };
        cluster.await_api_server().await.map(|()| cluster)
    }

    /// The administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The URL of its API server, and the certificate to trust for that.
    pub fn server(&self) -> (String, &str) {
        (format!("https://127.0.0.1:{}", self.api_server.port), &self.certificate)
    }

    /// Helm or kubectl, pointed at this cluster as its administrator.
    pub fn tool(&self, program: Program) -> Result<Command> {
        let mut command = self.bed.command(&find(program)?);
        command.env("KUBECONFIG", &self.kubeconfig);
        Ok(command)
    }

    /// Kills the API server, runs `meanwhile`, and starts it again.
    pub async fn restart_api_server(
        &mut self,
        meanwhile: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        self.api_server.process.signal(rustix::process::Signal::KILL)?;
        self.api_server.process.exit_code().await?;
        meanwhile.await?;
        let ApiServer { config, port, .. } = &*self.api_server;
        self.api_server = config.spawn(&self.bed, &self.name, self.etcd().await?, *port)?.into();
        self.await_api_server().await
    }

    /// Backs it up with `etcdctl snapshot save`.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.etcd().await?.snapshot(&self.bed).await
    }

    /// Puts `object` straight into etcd, so that it keeps its uid, status and managers.
    pub(crate) async fn store(&self, object: &Value) -> Result<()> {
        let text = |field| object[field].as_str().unwrap_or_default();
        let resource = Kind(text("apiVersion"), text("kind")).resource();
        let is_custom =
            self.has(kinds::CRD, &format!("{}.{}", resource.plural, resource.group)).await?;
        let folder = match resource.plural.as_str() {
            plural if is_custom => &format!("{}/{plural}", resource.group),
            "services" => "services/specs",
            "endpoints" => "services/endpoints",
            "nodes" => "minions",
            "ingresses" => "ingress",
            plural => plural,
        };
        let key = format!("{}/{folder}/{}", self.api_server.config.etcd_prefix, key_of(object));
        self.etcd().await?.put(&self.bed, &key, &object.to_string()).await
    }

    async fn etcd(&self) -> Result<&Etcd> {
        match &self.own_etcd {
            Some(etcd) => Ok(etcd),
            None => self.api_server.config.bed.etcd().await,
        }
    }

    /// Goes back to `snapshot` with `etcdctl snapshot restore`, and restarts the control plane.
    pub async fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.move_to(Etcd::start(&self.bed, Some(snapshot)).await?).await
    }

    /// Restarts the cluster on an empty etcd, with the same address, CA and administrator.
    pub async fn wipe(&mut self) -> Result<()> {
        self.move_to(Etcd::start(&self.bed, None).await?).await
    }

    /// Starts a second cluster from `snapshot`, as somebody does who tries out a backup. It has
    /// another address, no controllers, and accepts the same tokens.
    pub async fn twin(&self, name: &str, snapshot: &Snapshot) -> Result<Self> {
        let etcd = Etcd::start(&self.bed, Some(snapshot)).await?;
        let api_server = self.api_server.config.spawn(&self.bed, name, &etcd, free_port()?)?;
        Self::around(&self.bed, name, api_server.into(), Some(etcd)).await
    }

    /// Runs `meanwhile` with kube-controller-manager stopped.
    pub(crate) async fn without_controllers<T>(
        &mut self,
        meanwhile: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let had_controllers = self.controllers.take().is_some();
        let outcome = meanwhile(self).await?;
        if had_controllers {
            self.start_controllers().await?;
        }
        Ok(outcome)
    }

    async fn move_to(&mut self, etcd: Etcd) -> Result<()> {
        let _old = self.own_etcd.replace(etcd);
        self.without_controllers(async |this| this.restart_api_server(async { Ok(()) }).await).await
    }

    /// Sends its API server a signal, such as one that makes it hang.
    pub fn signal_api_server(&self, signal: rustix::process::Signal) -> Result<()> {
        self.api_server.process.signal(signal)
    }

    /// Writes a kubeconfig for `user`, who has `token`.
    pub fn kubeconfig_for(&self, user: &str, token: &str) -> Result<PathBuf> {
        let contents = kubeconfig(
            &self.name,
            &format!("127.0.0.1:{}", self.api_server.port),
            &self.certificate,
            token,
        );
        self.bed.write(&format!("{}-{user}.kubeconfig", self.name), contents)
    }

    /// An API server makes its own Service only once it is ready. The pool must not record its keys
    /// before that: an IPAddress without its Service would keep the Service from coming back.
    async fn await_api_server(&self) -> Result<()> {
        let is_ready = async || {
            self.text("/readyz").await?;
            self.get(kinds::SERVICE, "default/kubernetes").await.map(drop)
        };
        self.api_server.process.await_start(is_ready).await
    }

    /// Starts kube-controller-manager. Its garbage collector is slow to notice CRDs added later.
    pub async fn start_controllers(&mut self) -> Result<()> {
        self.controllers = Some(self.run_controllers(CONTROLLERS, &[]).await?);
        Ok(())
    }

    /// Runs the controllers that bind, expand and protect volumes, for as long as the process is
    /// kept.
    pub async fn run_volume_controllers(&self) -> Result<Process> {
        self.run_controllers(VOLUME_CONTROLLERS, &[]).await
    }

    /// Runs the controller that fills ServiceAccounts' token Secrets, for as long as the process is
    /// kept.
    pub async fn run_token_controller(&self) -> Result<Process> {
        let ca = self.bed.write(&format!("{}-root-ca.crt", self.name), &self.certificate)?;
        let flags = [
            format!("--service-account-private-key-file={}", self.api_server.config.signing_key()),
            format!("--root-ca-file={}", ca.display()),
        ];
        self.run_controllers("serviceaccount,serviceaccount-token", &flags).await
    }

    async fn run_controllers(&self, controllers: &str, flags: &[String]) -> Result<Process> {
        let mut command = self.bed.command(&find(Program::ControllerManager)?);
        command
            .args(["--secure-port=0", "--leader-elect=false", "--controllers", controllers])
            .args(["--kube-api-qps=200", "--pvclaimbinder-sync-period=1s", "--kubeconfig"])
            .arg(&self.kubeconfig)
            .args(flags)
            // As root it would otherwise create a folder under /usr.
            .arg("--flex-volume-plugin-dir")
            .arg(self.bed.dir().join("flex"));
        let process =
            self.bed.spawn(&format!("{}-kube-controller-manager", self.name), &mut command)?;
        let account = async || self.get(kinds::SERVICE_ACCOUNT, "default/default").await.map(drop);
        process.await_start(account).await.map(|()| process)
    }
}

pub(crate) async fn client_config(kubeconfig: &Path) -> Result<Config> {
    let loaded = Kubeconfig::read_from(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(loaded, &KubeConfigOptions::default()).await?;
    config.proxy_url = None;
    config.headers.push((axum::http::header::USER_AGENT, USER_AGENT.parse()?));
    Ok(config)
}

pub(crate) fn kubeconfig(name: &str, address: &str, certificate: &str, token: &str) -> String {
    let cluster = json!({
        "server": format!("https://{address}"),
        "certificate-authority-data": BASE64.encode(certificate.as_bytes()),
    });
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": {"token": token}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    });
    format!("{config:#}\n")
}
