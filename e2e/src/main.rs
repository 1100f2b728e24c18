//! The test bed's own command line. `cargo xtask` builds it and passes its commands on.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use mc_e2e::emulator::{Emulator, Settings};
use mc_e2e::programs::{Program, find};
use mc_e2e::{
    Bed, antrea_mc, bench, chaos, cloudmap_mcs, ingress_controller, kubean_infomanifest, nodes,
    upstream, vc_syncer,
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Show an operator at work on real control planes
    Demo {
        /// The operator to show
        #[arg(default_value = "cloudmap-mcs")]
        operator: Operator,
        /// Afterwards leave the clusters up until Ctrl-C, and print commands to try
        #[arg(long)]
        keep: bool,
    },
    /// Measure a release build against its targets, and beside the controller that it replaces
    Bench {
        /// The operator to measure [default: all]
        operator: Option<Operator>,
        #[command(flatten)]
        options: bench::Options,
    },
    /// Inject faults while an operator works, and check that nothing is lost
    Chaos {
        /// The operator to try [default: all]
        operator: Option<Operator>,
        #[command(flatten)]
        options: chaos::Options,
    },
    /// Have objects come and go, and check that a release build's memory stays flat
    Churn {
        /// The operator to try [default: all]
        operator: Option<Operator>,
        /// For how long
        #[arg(long = "for", value_name = "DURATION", default_value = "20m", value_parser = humantime::parse_duration)]
        duration: Duration,
    },
    /// Install the real images with Helm on real nodes, and send traffic through them
    E2e {
        /// Whose scenarios to run [default: all]
        scenarios: Vec<Operator>,
        #[command(flatten)]
        options: nodes::Options,
    },
    /// What the scenarios' pods run
    #[command(subcommand, hide = true)]
    Pod(nodes::pod::Role),
    /// Run the Cloud Map emulator by itself
    Emulator {
        /// Where to listen. It checks no credentials, so keep it off shared networks
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:4566")]
        listen: SocketAddr,
        #[command(flatten)]
        settings: Settings,
    },
    /// Print the paths of the programs that tests run, installing those that are missing
    Programs {
        /// Which ones [default: all that the API tests run]
        programs: Vec<Program>,
    },
}

impl Command {
    /// Checks what clap cannot.
    async fn check(&self) -> Result<()> {
        match self {
            Self::E2e { scenarios, options } => options.check(&scenarios_of(scenarios)).await,
            // These two peers need upstream's CRDs. The others also run on schemaless ones.
            Self::Bench {
                operator: Some(operator @ (Operator::CloudmapMcs | Operator::AntreaMc)),
                options,
            } if options.has_peer() => {
                let data = upstream::folder().context("this peer needs its own CRDs")?;
                let (name, variable) = (operator.name(), upstream::DATA);
                ensure!(data.join(&name).is_dir(), "{variable} has no folder {name}");
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Operator {
    CloudmapMcs,
    IngressController,
    KubeanInfomanifest,
    AntreaMc,
    VcSyncer,
}

impl Operator {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn under_faults(self, gateway_api: bool) -> chaos::ScenarioFactory {
        match self {
            Self::CloudmapMcs => cloudmap_mcs::chaos::SCENARIO,
            Self::IngressController if gateway_api => {
                ingress_controller::gateway_api_chaos::SCENARIO
            }
            Self::IngressController => ingress_controller::chaos::SCENARIO,
            Self::KubeanInfomanifest => kubean_infomanifest::chaos::SCENARIO,
            Self::AntreaMc => antrea_mc::chaos::SCENARIO,
            Self::VcSyncer => vc_syncer::chaos::SCENARIO,
        }
    }

    fn scenario(&self) -> nodes::Scenario {
        match self {
            Self::CloudmapMcs => cloudmap_mcs::scenario::SCENARIO,
            Self::IngressController => ingress_controller::scenario::SCENARIO,
            Self::KubeanInfomanifest => kubean_infomanifest::scenario::SCENARIO,
            Self::AntreaMc => antrea_mc::scenario::SCENARIO,
            Self::VcSyncer => vc_syncer::scenario::SCENARIO,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let command = Command::parse();
    if let Err(error) = command.check().await {
        eprintln!("error: {error:#}");
        return ExitCode::from(2);
    }
    // `cargo xtask` asks for this before it starts a long build.
    if std::env::var_os(xtask::ONLY_CHECK).is_some() {
        return ExitCode::SUCCESS;
    }
    let outcome = match command {
        Command::E2e { scenarios, options } => e2e(&scenarios, &options).await,
        Command::Pod(role) => role.play().await.map(|()| ExitCode::SUCCESS),
        Command::Demo { operator, keep } => {
            let demo = async |bed: &Bed| match operator {
                Operator::CloudmapMcs => cloudmap_mcs::demo::run_demo(bed, keep).await,
                Operator::IngressController => ingress_controller::demo::run(bed, keep).await,
                Operator::KubeanInfomanifest => kubean_infomanifest::demo::run(bed, keep).await,
                Operator::AntreaMc => antrea_mc::demo::run(bed, keep).await,
                Operator::VcSyncer => vc_syncer::demo::run(bed, keep).await,
            };
            in_bed("the demo", async |bed| demo(bed).await.map(|()| true)).await
        }
        Command::Bench { operator, options } => {
            let run = async |one| measure(one, &options).await;
            in_bed("the benchmark", async |_| for_each(operator, run).await).await
        }
        Command::Chaos { operator, options } => {
            let run = async |one: Operator| {
                chaos::run(&one.name(), one.under_faults(options.gateway_api), &options).await
            };
            in_bed("the fault driver", async |_| for_each(operator, run).await).await
        }
        Command::Churn { operator, duration } => {
            let run = async |one: Operator| {
                chaos::churn(&one.name(), one.under_faults(false), duration).await
            };
            in_bed("the churn", async |_| for_each(operator, run).await).await
        }
        Command::Emulator { listen, settings } => emulator(listen, settings).await,
        Command::Programs { programs } => print_paths(&programs),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// Returns whether `run` found all well for the `chosen` operator, or else for each.
async fn for_each(
    chosen: Option<Operator>,
    run: impl AsyncFn(Operator) -> Result<bool>,
) -> Result<bool> {
    let mut is_clean = true;
    for &operator in if chosen.is_some() { chosen.as_slice() } else { Operator::value_variants() } {
        is_clean &= run(operator).await?;
    }
    Ok(is_clean)
}

async fn measure(operator: Operator, options: &bench::Options) -> Result<bool> {
    match operator {
        Operator::CloudmapMcs => cloudmap_mcs::bench::run(options).await,
        Operator::IngressController => ingress_controller::bench::run(options).await,
        Operator::KubeanInfomanifest => kubean_infomanifest::bench::run(options).await,
        Operator::AntreaMc => antrea_mc::bench::run(options).await,
        Operator::VcSyncer => vc_syncer::bench::run(options).await,
    }
}

/// By default the scenarios that need equally many clusters come in a row, so that they share them.
fn scenarios_of(chosen: &[Operator]) -> Vec<nodes::Scenario> {
    if !chosen.is_empty() {
        return chosen.iter().map(Operator::scenario).collect();
    }
    let mut all = Vec::from_iter(Operator::value_variants().iter().map(Operator::scenario));
    all.sort_by_key(|scenario| std::cmp::Reverse(scenario.clusters));
    all
}

async fn e2e(chosen: &[Operator], options: &nodes::Options) -> Result<ExitCode> {
    let scenarios = scenarios_of(chosen);
    let mut groups = scenarios.chunk_by(|one, next| one.clusters == next.clusters).peekable();
    while let Some(group) = groups.next() {
        let is_last = groups.peek().is_none();
        let run = async |bed: &Bed| nodes::run(bed, options, group, is_last).await.map(|()| true);
        let code = in_bed("the end-to-end test", run).await?;
        if code != ExitCode::SUCCESS {
            return Ok(code);
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs `work` in a new bed until it ends or Ctrl-C is pressed. `work` returns whether it passed.
async fn in_bed(what: &str, work: impl AsyncFnOnce(&Bed) -> Result<bool>) -> Result<ExitCode> {
    for program in Program::CONTROL_PLANE {
        find(program)?;
    }
    let bed = Bed::new()?;
    // The bed is cleaned up even if Ctrl-C kills us, but this finishes before the prompt returns.
    tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => {
            eprintln!("\nStopping and removing everything.");
            Ok(ExitCode::from(130))
        }
        done = work(&bed) => {
            let done = done.inspect_err(|_| eprint!("{}", bed.log_tails()));
            Ok(ExitCode::from(u8::from(!done.with_context(|| format!("{what} failed"))?)))
        }
    }
}

async fn emulator(listen: SocketAddr, settings: Settings) -> Result<ExitCode> {
    let emulator = Emulator::start(listen, settings).await?;
    eprintln!("Emulating Cloud Map until Ctrl-C. To point cloudmap-mcs at it:\n");
    for (name, value) in emulator.environment() {
        println!("export {name}={value}");
    }
    std::future::pending().await
}

fn print_paths(programs: &[Program]) -> Result<ExitCode> {
    for &program in if programs.is_empty() { &Program::CONTROL_PLANE[..] } else { programs } {
        println!("{}", find(program)?.display());
    }
    Ok(ExitCode::SUCCESS)
}
