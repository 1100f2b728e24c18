use std::process::ExitCode;

use antrea_mc_api::{config, crds};
use clap::{Parser, Subcommand};
use mc_runtime::webhook::WebhookFlags;
use mc_runtime::{App, CommandLine, Flags};

use crate::flags::{Quota, Timeouts};
use crate::{operator, status};

const NAME: &str = env!("CARGO_PKG_NAME");

/// The leader of an Antrea ClusterSet.
///
/// Without a command it runs the operator, for the ClusterSet in its namespace.
#[derive(Parser)]
#[command(version, mut_arg("webhook_bind_address", |arg| arg.default_value(":9443")))]
struct Cli {
    #[command(flatten)]
    shared: config::Shared,

    #[command(flatten)]
    timeouts: Timeouts,

    #[command(flatten)]
    quota: Quota,

    #[command(flatten)]
    webhooks: WebhookFlags,

    #[command(flatten)]
    flags: Flags,

    #[command(subcommand)]
    command: Option<Command>,
}

impl CommandLine for Cli {
    const FILES: &[&str] = &["config"];
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Shared(mc_runtime::Command),
    /// As Antrea's controller is run
    #[command(hide = true)]
    Leader,
}

/// Runs the command line that the process was given.
pub fn main() -> ExitCode {
    use mc_runtime::Command::{Crds, Diff, Status};

    let Cli { shared, timeouts, quota, webhooks, flags, command } =
        config::parse_args(|cli: &Cli| &cli.shared);
    let app = App::new(NAME, NAME, flags);
    let set_up = async |runtime: &mut _| {
        operator::set_up(runtime, &shared, timeouts, quota, &webhooks);
        Ok(())
    };
    match command {
        None | Some(Command::Leader) => app.run(set_up),
        Some(Command::Shared(Diff)) => app.diff(set_up),
        Some(Command::Shared(Status { output, .. })) => {
            app.inspect(async |runtime| status::print(runtime, output).await)
        }
        Some(Command::Shared(Crds)) => app.print_crds(&crds::leader()),
    }
}
