use std::process::ExitCode;

use clap::builder::BoolishValueParser;
use clap::error::ErrorKind;
use clap::{ArgAction, Args, CommandFactory, Parser, ValueEnum};
use mc_runtime::{App, Command, Flags, output};

use crate::{controller, status};

/// The binary's name, and the Lease's. Taking kubean-operator's Lease would halt cluster installs.
const NAME: &str = env!("CARGO_PKG_NAME");

/// Tells Kubean's manifests the site's mirrors, job image and on-site versions.
///
/// Without a command it runs the operator.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    flags: Flags,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Kubean")]
pub(crate) struct Options {
    /// Where Kubean's ConfigMaps are [default: the operator's namespace]
    #[arg(long, global = true, value_name = "NAMESPACE")]
    pub kubean_namespace: Option<String>,

    /// Whether kubean-operator writes to the manifests too
    #[arg(long, global = true, default_value = "shared")]
    pub mode: Mode,

    /// Keep manifest-global, a copy of the latest Manifest
    #[arg(long, global = true, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, hide_possible_values = true)]
    #[arg(default_value = "true", default_missing_value = "true")]
    pub global: bool,

    /// Leave the registries' passwords out of the manifests; needs --mode=exclusive
    #[arg(long, global = true)]
    pub omit_passwords: bool,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// It does, and is v0.24.2 or later: write the same as it does, or nothing
    Shared,
    /// It is absent, or may only read them: also mend older forms of the mirrors
    Exclusive,
}

/// Runs the command line that the process was given.
pub fn main() -> ExitCode {
    let Cli { options, flags, command } = mc_runtime::parse_args();
    if options.omit_passwords && options.mode == Mode::Shared {
        let why = "--omit-passwords needs --mode=exclusive: kubean-operator would put them back";
        Cli::command().error(ErrorKind::ArgumentConflict, why).exit();
    }
    let app = App::new(NAME, NAME, flags);
    let set_up = async |runtime: &mut _| {
        controller::set_up(runtime, &options);
        Ok(())
    };
    match command {
        None => app.run(set_up),
        Some(Command::Diff) => app.diff(set_up),
        Some(Command::Status { output }) => {
            app.inspect(async |runtime| status::print(runtime, &options, output).await)
        }
        Some(Command::Crds) => {
            output::print("# There are none: Kubean's chart installs its CRDs.\n");
            ExitCode::SUCCESS
        }
    }
}
