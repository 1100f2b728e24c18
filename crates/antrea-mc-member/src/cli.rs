use std::process::ExitCode;

use antrea_mc_api::{config, crds};
use clap::{Parser, Subcommand};
use mc_runtime::webhook::WebhookFlags;
use mc_runtime::{App, CommandLine, Flags};

use crate::flags::Options;
use crate::member::NAME;
use crate::{handback, operator, status};

/// A member of an Antrea ClusterSet.
///
/// Without a command it runs the operator, for the ClusterSet in its namespace.
#[derive(Parser)]
#[command(version, mut_arg("webhook_bind_address", |arg| arg.default_value(":9443")))]
struct Cli {
    #[command(flatten)]
    options: Options,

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
    Shared(mc_runtime::Command<mc_runtime::mcs::Subject>),
    /// With the operator stopped, put the cluster back as Antrea's controller has it
    Handback,
    /// As Antrea's controller is run
    #[command(hide = true)]
    Member,
}

/// Runs the command line that the process was given.
pub fn main() -> ExitCode {
    use mc_runtime::Command::{Crds, Diff, Status};

    let Cli { options, webhooks, flags, command } =
        config::parse_args(|cli: &Cli| &cli.options.shared);
    let app = App::new(NAME, NAME, flags);
    let set_up = async |runtime: &mut _| {
        operator::set_up(runtime, &options, &webhooks);
        Ok(())
    };
    match command {
        None | Some(Command::Member) => app.run(set_up),
        Some(Command::Shared(Diff)) => app.diff(set_up),
        Some(Command::Shared(Status { output, subject })) => app.inspect(async |runtime| {
            status::print(runtime, &options, subject.service.as_ref(), output).await
        }),
        Some(Command::Shared(Crds)) => {
            let of_mcs = mc_core::api::crds()
                .into_iter()
                .filter(|crd| crd.spec.group == "multicluster.x-k8s.io");
            app.print_crds(&Vec::from_iter(crds::member().into_iter().chain(of_mcs)))
        }
        Some(Command::Handback) => app.while_stopped(handback::run),
    }
}
