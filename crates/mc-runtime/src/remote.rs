//! Other clusters. A [`Remote`] comes and goes while the process runs, and does not affect its
//! readiness. A [`RequiredCluster`] is needed as much as the operator's cluster.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use axum::http::Uri;
use futures::future::BoxFuture;
use kube::api::{ListParams, ObjectList};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::Request;
use kube::{Client, Config};
use mc_core::certificate::Certificate;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cache::{Cache, Projection, RawObject, SyncStatus, Verify, Watch};
use crate::connect;
pub use crate::connect::RequiredCluster;
use crate::health::Health;
use crate::problems::Problems;
use crate::responses::Bounds;
use crate::transport::Connections;

/// How to reach a cluster. It holds a token, so it has no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Access {
    /// The URL of its API server.
    pub server: String,
    /// The CAs to trust, in PEM.
    pub ca: Vec<u8>,
    /// A bearer token.
    pub token: String,
}

/// How to reach a cluster, by a kubeconfig that somebody else has written.
pub struct Credentials(Config);

impl Credentials {
    /// Reads the current context of `kubeconfig`. Unless it `is_trusted`, it may neither run a
    /// program nor name a file, which could be our own token, nor a proxy, behind which
    /// [`Credentials::host`] could be anything.
    ///
    /// # Errors
    ///
    /// If it is malformed, or asks for what it may not.
    pub async fn read(kubeconfig: &str, is_trusted: bool) -> anyhow::Result<Self> {
        let file = crate::kubeconfig::parse(kubeconfig, None)?;
        let mut clusters = file.clusters.iter().flat_map(|named| &named.cluster);
        ensure!(
            is_trusted || clusters.all(|cluster| cluster.proxy_url.is_none()),
            "it has `proxy-url`; give an address that can be reached without one"
        );
        if let Some(field) = reach_outside(&file).filter(|_| !is_trusted) {
            bail!(
                "it has `{field}`; embed the credentials, as `kubectl config view --flatten --minify` does"
            );
        }
        let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        Ok(Self(config.map_err(|error| anyhow!("{error}"))?))
    }

    /// The host of its API server.
    pub fn host(&self) -> &str {
        self.0.cluster_url.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    /// Dials `address`, which forwards to the server. The certificate must still be the server's.
    ///
    /// # Errors
    ///
    /// If `address` makes no URL.
    pub fn forward_through(&mut self, address: std::net::SocketAddr) -> anyhow::Result<()> {
        let host = self.host().to_owned();
        self.0.tls_server_name.get_or_insert(host);
        (self.0.cluster_url, self.0.proxy_url) = (format!("https://{address}").parse()?, None);
        Ok(())
    }

    /// The CAs that it trusts.
    pub fn authorities(&self) -> impl Iterator<Item = Certificate> {
        self.0.root_cert.iter().flatten().cloned().filter_map(Certificate::from_der)
    }
}

/// The first field of `file` that would run a program or read a file.
fn reach_outside(file: &Kubeconfig) -> Option<&'static str> {
    let clusters = file.clusters.iter().flat_map(|named| &named.cluster);
    let users = file.auth_infos.iter().flat_map(|named| &named.auth_info).flat_map(|user| {
        [
            ("exec", user.exec.is_some()),
            ("auth-provider", user.auth_provider.is_some()),
            ("tokenFile", user.token_file.is_some()),
            ("client-certificate", user.client_certificate.is_some()),
            ("client-key", user.client_key.is_some()),
        ]
    });
    let clusters =
        clusters.map(|cluster| ("certificate-authority", cluster.certificate_authority.is_some()));
    users.chain(clusters).find_map(|(field, is_set)| is_set.then_some(field))
}

/// Opens [`Remote`]s; see [`Runtime::connector`](crate::Runtime::connector).
#[derive(Clone)]
pub struct Connector {
    pub(crate) name: &'static str,
}

/// Another cluster. Dropping it ends its caches' watches. The one
/// [`Writer`](crate::writer::Writer) writes to those caches too. A response that is larger than
/// a real API server's can be fails its call.
pub struct Remote {
    client: Client,
    owner: Option<Arc<str>>,
    verify: Option<Verify>,
    caches: Vec<watch::Receiver<SyncStatus>>,
    watches: JoinSet<()>,
    problems: Problems,
}

impl Connector {
    /// Opens the cluster that `access` describes. It makes no API call yet.
    ///
    /// # Errors
    ///
    /// If `access` is malformed.
    pub fn connect(&self, access: &Access) -> anyhow::Result<Remote> {
        let url = access.server.parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("https"));
        let mut config = Config::new(url.with_context(|| {
            format!("the server must be an https URL, not {:?}", access.server)
        })?);
        let roots = Vec::from_iter(Certificate::all_in(&access.ca).map(|root| root.der));
        ensure!(!roots.is_empty(), "the CA is no PEM certificate");
        (config.root_cert, config.auth_info.token) =
            (Some(roots), Some(access.token.clone().into()));
        self.open(None, config)
    }

    /// [`Connector::connect`] for one of many similar clusters, which logs call `name`.
    ///
    /// # Errors
    ///
    /// If a key or certificate is malformed.
    pub fn connect_to(&self, name: &str, credentials: &Credentials) -> anyhow::Result<Remote> {
        self.open(Some(name.into()), credentials.0.clone())
    }

    /// The cluster of the file `kubeconfig`, at `server` if that is given.
    ///
    /// # Errors
    ///
    /// If the file cannot be used.
    pub async fn required_cluster(
        &self,
        kubeconfig: Option<&Path>,
        server: Option<&Uri>,
    ) -> anyhow::Result<RequiredCluster> {
        let mut config = connect::config(kubeconfig, KubeConfigOptions::default()).await?;
        config.cluster_url = server.cloned().unwrap_or(config.cluster_url);
        connect::client_of(self.name, config, None, Connections::OneForEachCall)
            .map(RequiredCluster)
    }

    fn open(&self, owner: Option<Arc<str>>, config: Config) -> anyhow::Result<Remote> {
        // With many clusters, a connection for each watch would be most of their memory.
        let connections =
            if owner.is_some() { Connections::Shared } else { Connections::OneForEachCall };
        Ok(Remote {
            client: connect::client_of(self.name, config, Some(Bounds::new()), connections)?,
            owner,
            verify: None,
            caches: Vec::new(),
            watches: JoinSet::new(),
            problems: Problems::default(),
        })
    }
}

impl Remote {
    /// Has each cache that is opened from now on run `check` before it takes in a list, and before
    /// it resumes a watch. While that fails, the cache keeps what it has and reports the reason.
    /// It is for telling this cluster from another that answers at its address.
    pub fn verify_with(
        &mut self,
        check: impl Fn() -> BoxFuture<'static, Result<(), String>> + Send + Sync + 'static,
    ) {
        self.verify = Some(Arc::new(check));
    }

    /// A cache that is never filled, for live reads such as [`Cache::fetch`].
    pub fn reader<P: Projection>(&self, watch: Watch) -> Cache<P> {
        Cache::new(self.client.clone(), watch.of_remote(self.owner.clone(), self.verify.clone()))
    }

    /// A cache of this cluster. Its watch starts when the caller next awaits, so subscribe first.
    pub fn cache<P: Projection>(&mut self, watch: Watch) -> Cache<P> {
        let cache = self.reader(watch);
        if !cache.source().is_non_blocking() {
            self.caches.push(cache.sync_status());
        }
        // With many clusters, the caller logs which one fails, and each cache would only repeat it.
        let problems = self.owner.is_none().then(|| self.problems.clone());
        self.watches.spawn(cache.follow(Health::default(), problems));
        cache
    }

    /// Asks the API server for its version.
    ///
    /// # Errors
    ///
    /// If it does not answer in time.
    pub async fn probe(&self) -> anyhow::Result<()> {
        let answer = connect::in_time(self.client.apiserver_version()).await;
        answer.map(drop).map_err(|error| anyhow!(connect::explain(&error)))
    }

    /// Whether the cluster has any object of a custom resource, in any namespace.
    ///
    /// # Errors
    ///
    /// If they cannot be listed.
    pub async fn has_objects(
        &self,
        group: &str,
        version: &str,
        plural: &str,
    ) -> anyhow::Result<bool> {
        let requests = Request::new(format!("/apis/{group}/{version}/{plural}"));
        let request = requests.list_metadata(&ListParams::default().limit(1))?;
        let list = connect::in_time(self.client.request::<ObjectList<RawObject>>(request)).await;
        Ok(!list.map_err(|error| anyhow!(connect::explain(&error)))?.items.is_empty())
    }

    /// Waits until every cache is synced, but for the [non-blocking](Watch::non_blocking) ones.
    ///
    /// # Errors
    ///
    /// The problem of the first cache that is failing. That cache keeps retrying.
    pub async fn synced(&self) -> anyhow::Result<()> {
        for mut cache in self.caches.clone() {
            if let SyncStatus::Failing(problem) =
                &*cache.wait_for(|sync_status| *sync_status != SyncStatus::Starting).await?
            {
                bail!("{problem}");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: &str = "hunter2";

    /// It dials nothing.
    fn open(kubeconfig: &str) -> anyhow::Result<()> {
        let tokio = tokio::runtime::Builder::new_current_thread().build().unwrap();
        tokio.block_on(async {
            let credentials = Credentials::read(kubeconfig, false).await?;
            let auth = &credentials.0.auth_info;
            assert!(auth.exec.is_none() && auth.token_file.is_none() && auth.client_key.is_none());
            Connector { name: "test" }.connect_to("team", &credentials).map(drop)
        })
    }

    fn kubeconfig(user: &str) -> String {
        let authority = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap().cert.pem();
        let authority = serde_json::json!(k8s_openapi::ByteString(authority.into()));
        format!(
            "current-context: c
contexts: [{{name: c, context: {{cluster: a, user: u, namespace: n}}}}]
clusters:
- name: a
  cluster:
    server: https://127.0.0.1:6443/prefix
    tls-server-name: api.test
    certificate-authority-data: {authority}
users:
- name: u
  user: {{{user}}}
"
        )
    }

    #[test]
    fn fuzz_a_tenants_kubeconfig() {
        let users = [
            format!("token: {TOKEN}, as: me, as-groups: [us]"),
            format!("username: me, password: {TOKEN}"),
            "tokenFile: /nonexistent".to_owned(),
            "client-certificate-data: AAAA, client-key-data: AAAA".to_owned(),
        ];
        let samples = users.map(|user| kubeconfig(&user));
        mc_fuzz::text(&samples.each_ref().map(String::as_str), |text| {
            let error = open(text).err().map(|error| format!("{error:#}"));
            assert!(error.as_ref().is_none_or(|error| !error.contains(TOKEN)), "{error:?}");
            error.is_none()
        });
    }

    #[test]
    fn a_kubeconfig_is_read_as_saved_and_refused_when_it_blows_up() {
        let plain = kubeconfig("token: t");
        open(&format!("\u{feff}{}", plain.replace('\n', "\r\n"))).unwrap();
        for bomb in mc_fuzz::alias_bombs() {
            assert!(open(&(plain.clone() + &bomb)).unwrap_err().to_string().contains("aliases"));
        }
    }
}
