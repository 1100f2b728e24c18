use std::process::ExitCode;

use clap::{Parser, Subcommand};
use mc_runtime::{App, CommandLine, Flags};

use crate::cloudmap::Access;
use crate::flags::Options;
use crate::identity::LEASE;
use crate::leave::Leave;
use crate::{handback, operator, status};

/// Kubernetes Multi-Cluster Services over AWS Cloud Map.
///
/// Without a command it runs the operator. The Region, the credentials and AWS_ENDPOINT_URL
/// are read as by the AWS CLI.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    access: Access,

    #[command(flatten)]
    flags: Flags,

    #[command(subcommand)]
    command: Option<Command>,
}

impl CommandLine for Cli {
    const VARIABLES: &[(&str, &str)] = &[("AWS_REGION", "registry-region")];
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Shared(mc_runtime::Command<mc_runtime::mcs::Subject>),
    /// With the operator stopped: prepare this cluster to go back to AWS's controller
    Handback,
    /// Show everything that one cluster has registered in Cloud Map, then withdraw it
    Leave(Leave),
}

/// Runs the command line that the process was given.
pub fn main() -> ExitCode {
    use mc_runtime::Command::{Crds, Diff, Status};

    let Cli { options, access, flags, command } = mc_runtime::parse_args();
    let (app, access) = (App::new(env!("CARGO_PKG_NAME"), LEASE, flags), &access);
    let set_up = async |runtime: &mut _| operator::set_up(runtime, access, options.clone()).await;
    match command {
        None => app.run(set_up),
        Some(Command::Shared(Diff)) => app.diff(set_up),
        Some(Command::Shared(Status { output, subject })) => app.inspect(async |runtime| {
            status::print(runtime, access, subject.service.as_ref(), output).await
        }),
        Some(Command::Shared(Crds)) => app.print_crds(&mc_core::api::crds()),
        Some(Command::Handback) => {
            app.while_stopped(async |runtime| handback::run(runtime, access, options.pace).await)
        }
        Some(Command::Leave(leave)) => match leave.named() {
            Some(who) => app.without_cluster(async |writer| leave.run(writer, access, &who).await),
            None => app.while_stopped(async |runtime| leave.run_here(runtime, access).await),
        },
    }
}
