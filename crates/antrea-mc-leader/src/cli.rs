use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use antrea_mc_api::{CONTROLLER, config, crds};
use clap::{Args, Parser, Subcommand};
use mc_runtime::webhook::WebhookFlags;
use mc_runtime::{App, Flags, Runtime};

use crate::watched::Caches;
use crate::{fold, members, status, webhooks};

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
    patience: Patience,

    #[command(flatten)]
    webhooks: WebhookFlags,

    #[command(flatten)]
    flags: Flags,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Args, Clone, Copy)]
#[command(about = None, long_about = None, next_help_heading = "Members")]
pub(crate) struct Patience {
    /// How long a member stays Ready without a heartbeat; it sends one every 10s
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    pub member_timeout: Duration,

    /// After how long without one it is removed, with its exports
    #[arg(long, global = true, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
    pub remove_member_after: Duration,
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

    let Cli { shared, patience, webhooks: webhook_flags, flags, command } =
        config::parse_args(|cli: &Cli| &cli.shared);
    let app = App::new(NAME, NAME, flags);
    let set_up = async |runtime: &mut Runtime| {
        shared.warn_of_idle_flags();
        runtime.give_way_to(CONTROLLER);
        let caches = Arc::new(Caches::watch(runtime));
        fold::set_up(runtime, &caches, shared.enable_stretched_network_policy);
        members::set_up(runtime, &caches, patience);
        webhooks::all(runtime, &caches).set_up(runtime, &webhook_flags);
        Ok(())
    };
    match command {
        None | Some(Command::Leader) => app.run(set_up),
        Some(Command::Shared(Diff)) => app.diff(set_up),
        Some(Command::Shared(Status { output })) => {
            app.inspect(async |runtime| status::print(runtime, output).await)
        }
        Some(Command::Shared(Crds)) => app.print_crds(&crds::leader()),
    }
}
