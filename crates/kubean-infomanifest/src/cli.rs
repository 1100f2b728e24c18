use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use mc_runtime::{App, Command, CommandLine, Flags, output};

use crate::flags::{Mode, Options};
use crate::{operator, status};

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

impl CommandLine for Cli {}

/// Runs the command line that the process was given.
pub fn main() -> ExitCode {
    let Cli { options, flags, command } = mc_runtime::parse_args();
    if options.omit_passwords && options.mode == Mode::Shared {
        let why = "--omit-passwords needs --mode=exclusive: kubean-operator would put them back";
        Cli::command().error(ErrorKind::ArgumentConflict, why).exit();
    }
    let app = App::new(NAME, NAME, flags);
    let set_up = async |runtime: &mut _| {
        operator::set_up(runtime, &options);
        Ok(())
    };
    match command {
        None => app.run(set_up),
        Some(Command::Diff) => app.diff(set_up),
        Some(Command::Status { output, .. }) => {
            app.inspect(async |runtime| status::print(runtime, &options, output).await)
        }
        Some(Command::Crds) => {
            output::print("# There are none: Kubean's chart installs its CRDs.\n");
            ExitCode::SUCCESS
        }
    }
}
