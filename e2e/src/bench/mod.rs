//! Measures an operator from outside, and the controller that it replaces (its *peer*) on the same
//! work.
//!
//! Each operator has a `Workload`. A `Comparison` runs one implementation through it on clusters of
//! its own, whose `AuditLog` records the writes. Replaying those without a controller gives the
//! *floor*: the time that the API servers alone need.

mod audit_log;
mod comparison;
mod expectation;
mod figures;
mod floor;
mod growth;
mod scorecard;
mod table;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;

pub(crate) use self::audit_log::{AUDIT_POLICY, Write};
pub(crate) use self::comparison::Comparison;
pub(crate) use self::expectation::Expectation;
use self::figures::Report;
pub(crate) use self::figures::{Outcome, percentile};
pub(crate) use self::scorecard::{Ratios, Scorecard};
use crate::{Bed, Cluster, Launcher, Process};

/// What `cargo xtask bench` takes besides the operator.
#[derive(clap::Args)]
#[group(id = "bench")]
pub struct Options {
    /// How many times the usual work. Most targets are judged only at 1. A run is also held against the
    /// saved one at a tenth of its scale
    #[arg(long, value_name = "N", default_value = "1", value_parser = scale)]
    scale: f64,

    /// A binary of the controller that it replaces, to do the same work; see docs/performance.md
    #[arg(long, value_name = "PATH", value_parser = program, requires = "operator")]
    peer: Option<PathBuf>,

    /// For ingress-controller: the load of the Gateway API's class, and not of Istio's
    #[arg(long, requires = "operator")]
    pub(crate) gateway_api: bool,

    /// For vc-syncer: pods that mount no token
    #[arg(long, requires = "operator", conflicts_with = "new_tenants")]
    pub(crate) no_tokens: bool,

    /// For vc-syncer: only the part that creates tenants on a real node
    #[arg(long, requires = "operator", conflicts_with_all = ["peer", "scale"])]
    pub(crate) new_tenants: bool,
}

impl Options {
    pub(crate) fn is_usual_scale(&self) -> bool {
        self.scale == 1.0
    }

    /// Whether a peer is to be measured too.
    pub fn has_peer(&self) -> bool {
        self.peer.is_some()
    }
}

fn scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale| (0.01..=100.0).contains(scale));
    scale.ok_or("expected a number from 0.01 to 100")
}

fn program(text: &str) -> Result<PathBuf, String> {
    let path = std::fs::canonicalize(text).map_err(|error| error.to_string())?;
    which::which(path).map_err(|_| "it is not an executable file".to_owned())
}

/// Which implementation to measure, and at what scale.
#[derive(Clone)]
pub(crate) struct Entry {
    /// `None` for our operator.
    pub peer: Option<Peer>,
    scale: f64,
}

impl Entry {
    /// The `usual` number of something, scaled.
    pub(crate) fn scaled(&self, usual: u32) -> u32 {
        (2..)
            .take_while(|&count| f64::from(count) <= f64::from(usual) * self.scale)
            .last()
            .unwrap_or(1)
    }
}

/// An upstream controller. It runs with its rate limits lifted.
#[derive(Clone)]
pub(crate) struct Peer {
    program: PathBuf,
}

impl Peer {
    /// More requests a second than any API server here can take.
    pub(crate) const NO_LIMIT: &str = "100000";

    /// A command that runs the peer as the administrator of `cluster`.
    pub(crate) fn command(&self, cluster: &Cluster) -> Command {
        let mut command = cluster.bed.command(&self.program);
        command.env("KUBECONFIG", cluster.kubeconfig());
        command.envs(["KUBE_API_QPS", "KUBE_API_BURST"].map(|name| (name, Self::NO_LIMIT)));
        command
    }
}

/// Starts one of our operators.
pub(crate) fn launch(operator: &Launcher, args: &[&str]) -> Result<Process> {
    Ok(operator.spawn(args)?.into_process())
}

/// Clusters with work for one operator, and how to tell from outside that it is done.
pub(crate) trait Workload: Sized {
    /// The operator's name.
    const NAME: &str;

    /// How often the load is run for a median, unless its scale makes it long.
    const ROUNDS: usize = 1;

    /// How many changes are under way at once.
    const LANES: u32 = 1;

    /// Whether one change concerns every object, so that its writes grow with the scale.
    const CHANGE_GROWS: bool = false;

    const AGAINST_PEER: Ratios = Ratios::USUAL;

    /// Starts the clusters, with no controller yet.
    async fn prepare(bed: &Bed, entry: &Entry) -> Result<Self>;

    /// The load, in words.
    fn describe(&self) -> String;

    fn clusters(&mut self) -> Vec<&mut Cluster>;

    /// Starts the controllers, ours with `flags`. Each has a name for the table.
    fn launch(&self, flags: &[&str]) -> Result<Vec<(&'static str, Process)>>;

    /// Simulates other parts of a cluster, such as its scheduler, for as long as it is polled.
    async fn surroundings(&self) -> Result<()> {
        std::future::pending().await
    }

    /// Runs after the launch and before timing starts.
    async fn warm_up(&self) -> Result<()> {
        Ok(())
    }

    /// Creates the load, unless `prepare` has already done so.
    async fn load(&self) -> Result<()> {
        Ok(())
    }

    /// What shows that the load is done.
    fn load_expectations(&self) -> Vec<Expectation<'_>>;

    /// Makes one small change. The numbers count up from 0.
    async fn change(&self, number: u32) -> Result<()>;

    /// What shows that the change `number` has propagated.
    fn change_expectation(&self, number: u32) -> Expectation<'_>;

    /// Whether a write of ours serves a feature that upstream lacks.
    fn is_added(_write: &Write) -> bool {
        false
    }

    /// The writes so far to anything but an API server, as `(label, is_added, count)`.
    fn other_writes(&self) -> Vec<(String, bool, u64)> {
        Vec::new()
    }

    /// Checks `outcome` against this operator's targets, and measures whatever else they need.
    async fn judge(
        contest: Comparison<Self>,
        outcome: &Outcome,
        scores: &mut Scorecard,
    ) -> Result<()>;
}

/// How long the slowest peer may take for anything.
const PEER_TIMEOUT: Duration = Duration::from_secs(3600);

/// Prints the figures and saves them as JSON. Returns whether every target was met.
pub(crate) async fn run<W: Workload>(options: &Options) -> Result<bool> {
    let entry = |peer| Entry { peer, scale: options.scale };
    let mut scores = Scorecard::default();
    eprintln!("Measuring {}.", W::NAME);
    let (ours, load) = measure::<W>(&entry(None), &mut scores).await?;
    let smaller = saved_as(W::NAME, options.scale / growth::STEP)?;
    if let Ok(text) = std::fs::read(&smaller) {
        let saved = serde_json::from_slice::<Value>(&text).unwrap_or_default();
        eprintln!("Comparing with {}", smaller.display());
        let large = serde_json::to_value(&ours)?;
        growth::judge(&saved["outcomes"]["ours"], &large, W::CHANGE_GROWS, &mut scores);
    }
    let mut outcomes = vec![("ours", ours)];
    if let Some(program) = options.peer.clone() {
        eprintln!("Measuring the peer.");
        match measure::<W>(&entry(Some(Peer { program })), &mut scores).await {
            Ok((peer, _)) => outcomes.push(("peer", peer)),
            Err(error) => scores.fail(&format!("the peer is not measured: {error:#}")),
        }
    }
    if let [(_, ours), (_, peer)] = &outcomes[..]
        && options.is_usual_scale()
    {
        scores.compare(ours, peer, W::AGAINST_PEER);
    }

    let report = Report::new(W::NAME, options.scale, load, outcomes, scores);
    print!("{}", table::render(&report));
    let file = saved_as(W::NAME, options.scale)?;
    std::fs::create_dir_all(file.with_file_name(""))?;
    std::fs::write(&file, serde_json::to_string_pretty(&report)? + "\n")?;
    eprintln!("Saved in {}", file.display());
    Ok(report.targets.is_clean())
}

fn saved_as(operator: &str, scale: f64) -> Result<PathBuf> {
    let driver = std::env::current_exe()?;
    let target = driver.ancestors().nth(2).context("no target folder")?;
    Ok(target.join(format!("bench/{operator}-x{scale}.json")))
}

/// Runs every phase. Returns the outcome and a description of the load.
async fn measure<W: Workload>(entry: &Entry, scores: &mut Scorecard) -> Result<(Outcome, String)> {
    let (mut loads, mut floors) = (Vec::new(), Vec::new());
    let mut contest = loop {
        let mut contest = Comparison::<W>::prepare(entry).await?;
        loads.push(contest.load().await?);
        if entry.peer.is_none() {
            floors.push(contest.floor(entry).await?);
        }
        if entry.scale > 1.0 || loads.len() == W::ROUNDS {
            break contest;
        }
    };
    loads.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    floors.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));

    let mut load = loads.swap_remove(loads.len() / 2);
    eprintln!("  the load: {load}");
    load.changes = contest.changes().await?;
    let mut restart = contest.restart().await?;
    eprintln!("  a restart: {restart}");
    restart.changes = contest.changes().await?;
    let mut relist = contest.relist().await?;
    ensure!(entry.peer.is_some() || relist.lists > 0, "the relist could not be forced");
    eprintln!("  a relist: {relist}");
    relist.changes = contest.changes().await?;

    let floor = floors.get(floors.len() / 2).copied();
    let (outcome, words) = (Outcome { floor, load, restart, relist }, contest.site.describe());
    if entry.peer.is_none() {
        let judge = async {
            scores.note("resident pages of the binaries", contest.file_memory()?, "MiB");
            let writes = contest.needless_writes().await?;
            scores.at_most("writes of a restart with nothing to do", writes as f64, "", 0.0);
            if entry.scale == 1.0 { W::judge(contest, &outcome, scores).await } else { Ok(()) }
        };
        // What has been measured is still worth reporting.
        if let Err(error) = judge.await {
            scores.fail(&format!("the other targets are not measured: {error:#}"));
        }
    }
    Ok((outcome, words))
}
