//! Other clusters, which come and go while the process runs. None has a say in its readiness.

use anyhow::{Context, bail, ensure};
use kube::{Client, Config};
use mc_core::certificate::Certificate;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cache::{Cache, Progress, Projection, Watch};
use crate::connect;
use crate::health::Health;
use crate::problems::Problems;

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

/// Opens [`Remote`]s; see [`Runtime::connector`](crate::Runtime::connector).
#[derive(Clone)]
pub struct Connector {
    pub(crate) name: &'static str,
}

/// Another cluster. Dropping it ends its caches' watches. The one
/// [`Writer`](crate::writer::Writer) writes to those caches too.
pub struct Remote {
    client: Client,
    caches: Vec<watch::Receiver<Progress>>,
    watches: JoinSet<()>,
    problems: Problems,
}

impl Connector {
    /// It makes no call yet.
    ///
    /// # Errors
    ///
    /// If `access` is malformed.
    pub fn connect(&self, access: &Access) -> anyhow::Result<Remote> {
        let url = access
            .server
            .parse::<axum::http::Uri>()
            .ok()
            .filter(|url| url.scheme_str() == Some("https"));
        let mut config = Config::new(url.with_context(|| {
            format!("the server must be an https URL, not {:?}", access.server)
        })?);
        let roots = Vec::from_iter(Certificate::all_in(&access.ca).map(|root| root.der));
        ensure!(!roots.is_empty(), "the CA is no PEM certificate");
        ensure!(access.token.bytes().all(|byte| byte.is_ascii_graphic()), "the token is malformed");
        (config.root_cert, config.auth_info.token) =
            (Some(roots), Some(access.token.clone().into()));
        Ok(Remote {
            client: connect::client_of(self.name, config)?,
            caches: Vec::new(),
            watches: JoinSet::new(),
            problems: Problems::default(),
        })
    }
}

impl Remote {
    /// A cache. Its watch starts when the caller next awaits, so subscribe to it before.
    pub fn cache<P: Projection>(&mut self, watch: Watch) -> Cache<P> {
        let cache = Cache::new(self.client.clone(), watch.of_remote());
        self.caches.push(cache.progress());
        self.watches.spawn(cache.follow(Health::default(), Some(self.problems.clone())));
        cache
    }

    /// Waits until every cache is synced.
    ///
    /// # Errors
    ///
    /// The first one's problem, as soon as it has one. It goes on trying.
    pub async fn synced(&self) -> anyhow::Result<()> {
        for mut cache in self.caches.clone() {
            if let Progress::Failing(problem) =
                &*cache.wait_for(|progress| *progress != Progress::Starting).await?
            {
                bail!("{problem}");
            }
        }
        Ok(())
    }
}
