//! The project's commands: `cargo xtask <command>`. It links neither kube nor the AWS SDK, so it
//! builds in seconds.

mod generate;
mod layers;
mod lint;
mod plot;
mod ship;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};
use xshell::cmd;

use self::ship::Shipment;
use self::workspace::{Driver, OPERATORS, Workspace, exec};

/// Builds, checks and shows mc-operators.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Show an operator at work on real control planes
    #[command(disable_help_flag = true)]
    Demo(Passed),
    /// Run every test, those on real API servers included
    Test {
        /// Only tests whose name contains this
        filter: Option<String>,
        /// Only build them
        #[arg(long)]
        no_run: bool,
    },
    /// Measure a release build against its targets, and beside the controller that it replaces
    #[command(disable_help_flag = true)]
    Bench(Passed),
    /// Inject faults while an operator works, and check that nothing is lost
    #[command(disable_help_flag = true)]
    Chaos(Passed),
    /// Have objects come and go, and check that a release build's memory stays flat
    #[command(disable_help_flag = true)]
    Churn(Passed),
    /// Install the real images with Helm on real nodes, and send traffic through them
    #[command(disable_help_flag = true)]
    E2e(Passed),
    /// Build an OCI archive for each operator, into target/images
    Images(Shipment),
    /// Build images, packaged charts, binaries and checksums, into target/dist
    Dist(Shipment),
    /// Check formatting, clippy, rustdoc, the charts and the generated files
    Lint,
    /// Rewrite the generated files
    Generate,
    /// Run the Cloud Map emulator by itself
    #[command(disable_help_flag = true)]
    Emulator(Passed),
    /// Print the paths of the programs that tests run, installing those that are missing
    #[command(disable_help_flag = true)]
    Programs(Passed),
}

/// Arguments for the test bed, which also answers `--help`.
#[derive(Args)]
struct Passed {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<String>,
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    let workspace = Workspace::open()?;
    match command {
        Command::Demo(passed) => workspace.exec_testbed("demo", &passed.args),
        Command::Test { filter, no_run } => test(&workspace, filter.as_deref(), no_run),
        Command::Bench(passed) => on_static(&workspace, Driver::Optimised, "bench", &passed.args),
        Command::Chaos(passed) => workspace.exec_testbed("chaos", &passed.args),
        Command::Churn(passed) => on_static(&workspace, Driver::Optimised, "churn", &passed.args),
        Command::E2e(passed) if passed.args.iter().any(|arg| arg == "--release") => {
            on_static(&workspace, Driver::Plain, "e2e", &passed.args)
        }
        Command::E2e(passed) => workspace.exec_testbed("e2e", &passed.args),
        Command::Images(shipment) => shipment.images(&workspace),
        Command::Dist(shipment) => shipment.dist(&workspace),
        Command::Lint => lint::run(&workspace),
        Command::Generate => generate::write(&workspace),
        Command::Emulator(passed) => workspace.exec_testbed("emulator", &passed.args),
        Command::Programs(passed) => workspace.exec_testbed("programs", &passed.args),
    }
}

/// Runs a command of the test bed on static binaries: those that `args` name, or all.
fn on_static(workspace: &Workspace, driver: Driver, command: &str, args: &[String]) -> Result<()> {
    if args.iter().any(|arg| arg == "--help" || arg == "-h") {
        return workspace.exec_testbed(command, args);
    }
    // Check the arguments first, so that a typo or a missing tool fails before the release build.
    let testbed = workspace.build_testbed(driver)?;
    let check = workspace.shell.cmd(&testbed).arg(command).args(args);
    let check = check.env(xtask::ONLY_CHECK, "1").quiet().ignore_status().output()?;
    if !check.status.success() {
        eprint!("{}", String::from_utf8_lossy(&check.stderr));
        std::process::exit(check.status.code().unwrap_or(1));
    }
    let named: Vec<_> =
        OPERATORS.into_iter().filter(|name| args.iter().any(|arg| is_of(name, arg))).collect();
    for operator in if named.is_empty() { &OPERATORS[..] } else { &named } {
        ship::build_release(workspace, operator)?;
    }
    exec(&testbed, &ship::release_binaries(workspace), command, args)
}

fn test(workspace: &Workspace, filter: Option<&str>, no_run: bool) -> Result<()> {
    workspace.build()?;
    // Installing first keeps its progress, and any advice, apart from the tests' output.
    let testbed = workspace.binary("testbed");
    cmd!(workspace.shell, "{testbed} programs").quiet().ignore_stdout().run()?;
    let test = cmd!(
        workspace.shell,
        "cargo test --workspace --exclude xtask --locked --no-fail-fast {filter...}"
    );
    Ok(test
        .args(no_run.then_some("--no-run"))
        .env(workspace::BINARIES, &workspace.binaries)
        .run()?)
}

/// Whether `arg` names `operator`. `antrea-mc` names both the leader and the member.
fn is_of(operator: &str, arg: &str) -> bool {
    operator == arg || operator.rsplit_once('-').is_some_and(|(both, _)| both == arg)
}
