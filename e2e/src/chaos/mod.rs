//! The fault driver. It shows that faults lose nothing.
//!
//! ```text
//! steps ──▶ API servers, Cloud Map ◀── proxies ◀── the operators' real binaries
//!                    │                    ▲                 ▲
//!                 observer                └───── faults ────┘
//! ```
//!
//! Each operator has a `Scenario`, whose steps end where they began, so that one set of clusters
//! serves any number of runs. A [`Runner`] makes one without faults, and holds the others against it.

mod call;
mod churn;
mod disasters;
mod facts;
mod failover;
mod faults;
mod harness;
mod labeller;
mod network;
mod observer;
mod proxy;
mod replacement;
mod replicas;
mod runner;
mod script;
mod stored;
mod watches;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::LocalBoxFuture;

use self::harness::Harness;
pub use self::network::InjectedBug;
pub(crate) use self::network::Network;
pub use self::runner::Runner;
pub(crate) use self::script::{Act, Counterpart, DisasterConfig, Role, Scenario, Step, key_of};
pub use self::stored::upgrade;
use crate::Bed;

/// Starts an operator's scenario.
#[derive(Clone, Copy)]
pub struct ScenarioFactory(
    pub(crate) for<'a> fn(&'a Bed, &'a Arc<Network>) -> LocalBoxFuture<'a, Result<Scenario>>,
);

/// What `cargo xtask chaos` takes besides the operator. With none of these it makes every sort of
/// run, with 50 seeds.
#[derive(clap::Args)]
#[group(id = "chaos")]
pub struct Options {
    /// Make this many runs with random faults
    #[arg(long, value_name = "N")]
    seeds: Option<u64>,

    /// The seed of the first of those
    #[arg(long, value_name = "SEED", default_value = "1", requires = "seeds")]
    from: u64,

    /// Kill the operator after each of its writes in turn, or only after the K-th of each step
    #[arg(long, value_name = "K", num_args = 0..=1, require_equals = true)]
    kills: Option<Option<u32>>,

    /// End each step with a handover to a standby whose watches lag
    #[arg(long)]
    handovers: bool,

    /// Have each disaster strike in turn, or only the one of this name
    #[arg(long, value_name = "NAME", num_args = 0..=1, require_equals = true)]
    disasters: Option<Option<String>>,

    /// Have another controller label all that the operator makes
    #[arg(long)]
    labeller: bool,

    /// Only write what the operator stores to FILE, for the tests of upgrades
    #[arg(long, value_name = "FILE", requires = "operator")]
    record: Option<PathBuf>,

    /// Time how long a standby takes to get to work
    #[arg(long)]
    failover: bool,

    /// For ingress-controller: the Gateway API's class, and not Istio's
    #[arg(long, requires = "operator")]
    pub gateway_api: bool,
}

enum Run {
    Seed(u64),
    Kill(u32),
    Handovers,
    Disaster(String),
    Labeller,
}

/// Prints each run's outcome. Returns whether all passed.
pub async fn run(operator: &str, prepare: ScenarioFactory, options: &Options) -> Result<bool> {
    if let Some(file) = &options.record {
        return stored::record(&Bed::new()?, prepare, file).await.map(|()| true);
    }
    let does_all = options.seeds.is_none()
        && options.disasters.is_none()
        && !options.labeller
        && options.kills.is_none()
        && !options.handovers
        && !options.failover;
    let start = async || {
        let bed = Bed::new()?;
        let trial =
            Runner::new(&bed, prepare).await.inspect_err(|_| eprint!("{}", bed.log_tails()));
        anyhow::Ok((trial?, bed))
    };
    let (mut trial, mut bed) = start().await?;
    let writes = trial.writes();
    println!("{operator}: without faults its steps take {:?} writes", &writes[1..]);

    let kills = match options.kills {
        Some(Some(write)) => write..=write,
        Some(None) => 1..=writes[1..].iter().copied().max().unwrap_or(0),
        None => 1..=writes[1..].iter().copied().max().filter(|_| does_all).unwrap_or(0),
    };
    let seeds = options.seeds.unwrap_or(if does_all { 50 } else { 0 });
    let seeds = options.from..options.from.saturating_add(seeds);
    let mut failures = 0;
    let handovers = (options.handovers || does_all).then_some(Run::Handovers);
    let labeller = (options.labeller || does_all).then_some(Run::Labeller);
    let disasters = match &options.disasters {
        Some(Some(name)) => vec![name.clone()],
        None if !does_all => Vec::new(),
        _ => trial.disasters(),
    };
    let runs = kills.map(Run::Kill).chain(handovers).chain(labeller);
    for run in runs.chain(disasters.into_iter().map(Run::Disaster)).chain(seeds.map(Run::Seed)) {
        let began = Instant::now();
        let (flags, outcome) = match run {
            Run::Seed(seed) => (format!("--seeds 1 --from {seed}"), trial.run_seed(seed).await),
            Run::Kill(write) => (format!("--kills={write}"), trial.run_kill(write).await),
            Run::Handovers => ("--handovers".to_owned(), trial.run_handovers().await),
            Run::Disaster(name) => (format!("--disasters={name}"), trial.run_disaster(&name).await),
            Run::Labeller => ("--labeller".to_owned(), trial.run_labelled().await),
        };
        let Err(error) = outcome else {
            println!("  {flags}: passed in {:.0?}", began.elapsed());
            continue;
        };
        eprint!("{}", bed.log_tails());
        println!("  {flags}: FAILED: {error:#}\n  To replay: cargo xtask chaos {operator} {flags}");
        failures += 1;
        // A failed run leaves the clusters in an unknown state, so start new ones.
        drop((trial, bed));
        (trial, bed) = start().await?;
    }
    println!("  faults that struck since the last failure, or the start: {:?}", trial.injected());
    let is_quick = !(options.failover || does_all) || failover::measure(&trial.harness).await?;
    println!("{operator}: {failures} runs failed");
    Ok(failures == 0 && is_quick)
}

/// Has objects come and go for `duration`. Returns whether memory stayed flat.
pub async fn churn(operator: &str, prepare: ScenarioFactory, duration: Duration) -> Result<bool> {
    println!("{operator}:");
    let bed = Bed::new()?;
    let outcome = async { churn::measure(&harness(&bed, prepare).await?, duration).await };
    outcome.await.inspect_err(|_| eprint!("{}", bed.log_tails()))
}

async fn harness(bed: &Bed, ScenarioFactory(prepare): ScenarioFactory) -> Result<Harness> {
    let network = Arc::new(Network::new());
    Harness::new(bed, prepare(bed, &network).await?, network).await
}
