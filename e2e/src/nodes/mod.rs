//! The node tier: real images, installed with Helm on real nodes, and real packets.
//!
//! A provider makes clusters whose pods can reach one another, and loads images into them. A
//! scenario gets them as a [`NodeEnv`], and does not know which provider it was.

mod actions;
mod api;
mod cluster;
mod env;
mod existing;
mod kind;
mod node;
pub mod pod;
mod relay;
mod webhook;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};

pub(crate) use self::api::Api;
pub use self::cluster::NodeCluster;
pub use self::env::{CONTROL_PLANE, NodeEnv, SHELL, TRAEFIK};
pub use self::kind::Kind as KindProvider;
use crate::{Bed, Step};

/// What one operator has to show on real nodes.
#[derive(Clone, Copy)]
pub struct Scenario {
    /// The operator's name.
    pub name: &'static str,
    /// The operators whose images it needs.
    pub operators: &'static [&'static str],
    /// How many clusters it needs.
    pub clusters: usize,
    /// The namespaces and CRDs that it makes. A cluster that has one of them is refused.
    pub namespaces: &'static [&'static str],
    /// See [`Scenario::namespaces`].
    pub crds: &'static [&'static str],
    /// Runs the scenario.
    pub run: for<'a> fn(&'a NodeEnv) -> futures::future::LocalBoxFuture<'a, Result<()>>,
}

/// Where the clusters come from.
#[derive(Parser, Debug)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// What makes the clusters [default: kind where it and a container engine work, else node]
    #[arg(long)]
    provider: Option<Choice>,

    /// Leave the clusters of the last scenario, or of one that fails, up until Ctrl-C
    #[arg(long)]
    keep: bool,

    /// Use the static binaries that ship, which take much longer to build
    #[arg(long)]
    release: bool,

    /// For vc-syncer: run only these behaviours of the parity suite
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    behaviours: Vec<String>,

    /// For `kind`: the image of its nodes
    #[arg(long, value_name = "IMAGE", default_value = "kindest/node:v1.34.3")]
    node_image: String,

    /// For `existing`: a cluster, by the current context of this file; repeat for each
    #[arg(long, value_name = "FILE", required_if_eq("provider", "existing"))]
    kubeconfig: Vec<PathBuf>,

    /// For `existing`: a shell command that gets the image $IMAGE, which is in the OCI archive
    /// $ARCHIVE, to where the cluster of $KUBECONFIG can pull it
    #[arg(long, value_name = "COMMAND", required_if_eq("provider", "existing"))]
    load: Option<String>,

    /// What the images' names begin with
    #[arg(long, value_name = "HOST[/PATH]", default_value = "localhost", value_parser = xtask::image::registry)]
    registry: String,
}

impl Options {
    /// The defaults, with the static binaries that ship.
    pub(crate) fn release() -> Self {
        Self::parse_from(["e2e", "--release"])
    }

    /// Checks what clap cannot, before the first of `scenarios` begins.
    pub async fn check(&self, scenarios: &[Scenario]) -> Result<()> {
        let is_existing = self.provider == Some(Choice::Existing);
        ensure!(
            is_existing || (self.kubeconfig.is_empty() && self.load.is_none()),
            "--kubeconfig and --load are for --provider existing"
        );
        for Scenario { name, clusters, .. } in scenarios {
            ensure!(
                !is_existing || self.kubeconfig.len() >= *clusters,
                "{name} needs {clusters} clusters: give --kubeconfig for each, or name other scenarios"
            );
        }
        if scenarios.iter().any(|scenario| scenario.operators.contains(&SHELL)) {
            env::busybox()?;
        }
        for file in &self.kubeconfig {
            std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        }
        self.choose(&Bed::new()?).await.map(drop)
    }

    /// Finds a provider that can work on this machine.
    async fn choose(&self, bed: &Bed) -> Result<Provider> {
        let kind = async || kind::Kind::find(bed, None, &self.node_image).await.map(Provider::Kind);
        let node = || node::Node::find(bed).map(Provider::Node);
        match self.provider {
            Some(Choice::Kind) => kind().await,
            Some(Choice::Node) => node(),
            Some(Choice::Existing) => Ok(Provider::Existing(existing::Existing::new(bed, self))),
            None => kind().await.or_else(|no_kind| {
                node().map_err(|no_node| {
                    anyhow!("no clusters can be made, since {no_kind:#}, and {no_node:#}. See docs/testbed.md#real-nodes")
                })
            }),
        }
    }
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
enum Choice {
    /// Clusters in containers
    Kind,
    /// Clusters in namespaces of this machine; it needs root and cgroup v1
    Node,
    /// Clusters of your own
    Existing,
}

/// A source of clusters. Each provider registers their clean-up with the [`Bed`].
enum Provider {
    Kind(kind::Kind),
    Node(node::Node),
    Existing(existing::Existing),
}

impl Provider {
    fn name(&self) -> &str {
        match self {
            Self::Kind(_) => "kind",
            Self::Node(_) => "node",
            Self::Existing(_) => "existing",
        }
    }

    async fn create(&self, count: usize) -> Result<Vec<NodeCluster>> {
        match self {
            Self::Kind(kind) => kind.create(count).await,
            Self::Node(node) => node.create(count).await,
            Self::Existing(existing) => existing.create(count).await,
        }
    }

    async fn load(&self, site: &NodeCluster, image: &str, archive: &Path) -> Result<()> {
        match self {
            Self::Kind(kind) => kind.load(site, archive).await,
            Self::Node(node) => node.load(site, archive).await,
            Self::Existing(existing) => existing.load(site, image, archive).await,
        }
    }

    /// Saves the logs of the nodes that it has made, or begun to.
    async fn save_logs(&self, folder: &Path) -> Result<()> {
        match self {
            Self::Kind(kind) => kind.save_logs(folder).await,
            Self::Node(node) => node.save_logs(folder).await,
            Self::Existing(_) => Ok(()),
        }
    }
}

/// Runs `scenarios`, which need equally many clusters, one after another on the same clusters. If
/// `--keep` keeps those, it never returns.
pub async fn run(
    bed: &Bed,
    options: &Options,
    scenarios: &[Scenario],
    is_last: bool,
) -> Result<()> {
    let Some(first) = scenarios.first() else { return Ok(()) };
    let provider = options.choose(bed).await?;
    let what = format!("Get {} cluster(s) from the {} provider", first.clusters, provider.name());
    let step = Step::begin(&what);
    let sites = match provider.create(first.clusters).await {
        Ok(sites) => sites,
        Err(error) => return save_evidence(&provider, &[], first).await.and(Err(error)),
    };
    step.end("they are ready");
    for (number, scenario) in (1..).zip(scenarios) {
        // Dropping this bed removes what the scenario has made, and leaves the clusters.
        let own = Bed::new()?;
        let env = NodeEnv::new(&own, sites.iter().map(|site| site.in_bed(&own)).collect(), options);
        run_one(&provider, env, options, *scenario, is_last && number == scenarios.len())
            .await
            .inspect_err(|_| eprint!("{}", own.log_tails()))
            .with_context(|| format!("in the scenario {}", scenario.name))?;
    }
    Ok(())
}

async fn run_one(
    provider: &Provider,
    mut env: NodeEnv,
    options: &Options,
    scenario: Scenario,
    is_last: bool,
) -> Result<()> {
    let step = Step::begin(&format!("{}: load the images", scenario.name));
    for site in &env.sites {
        site.ensure_vacant(&scenario).await?;
    }
    let images = env.make_images(options, scenario.operators)?;
    let story = async {
        for (image, archive) in &images {
            for site in &env.sites {
                provider.load(site, image, archive).await?;
            }
        }
        step.end("they are loaded");
        (scenario.run)(&env).await
    };
    let outcome = story.await;
    if outcome.is_ok() {
        let skipped: String =
            env.skipped.lock().iter().map(|what| format!(", but skipped {what}")).collect();
        println!("\n{} passed{skipped}.", scenario.name);
    } else {
        save_evidence(provider, &env.sites, &scenario).await?;
    }
    if options.keep && (is_last || outcome.is_err()) {
        if let Err(error) = &outcome {
            eprintln!("error: {error:#}");
        }
        env.hand_over()?;
        std::future::pending::<()>().await;
    }
    outcome
}

/// Saves what explains a failure, as far as it can be had, and says where.
async fn save_evidence(
    provider: &Provider,
    sites: &[NodeCluster],
    scenario: &Scenario,
) -> Result<()> {
    let target =
        std::env::current_exe()?.ancestors().nth(2).context("no target folder")?.to_owned();
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    let folder = target.join(format!("e2e/{}-{now}", scenario.name));
    let mut saved = vec![provider.save_logs(&folder).await];
    for site in sites {
        saved.push(site.save_evidence(scenario, &folder.join(&site.name)).await);
    }
    saved
        .into_iter()
        .filter_map(Result::err)
        .for_each(|why| eprintln!("Some evidence is missing: {why:#}"));
    if folder.exists() {
        eprintln!("\nLogs, Events and objects are in {}", folder.display());
    }
    Ok(())
}
