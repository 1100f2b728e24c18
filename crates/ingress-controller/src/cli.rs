use std::process::ExitCode;

use clap::{Parser, Subcommand};
use kube::CustomResourceExt;
use mc_runtime::webhook::WebhookFlags;
use mc_runtime::{App, CommandLine, Flags};

use crate::api::ClusterIngress;
use crate::flags::Options;
use crate::render::Render;
use crate::{operator, status};

const USUAL_NAMESPACE: &str = "knative-serving";

/// Knative Ingress and ClusterIngress to Istio or the Gateway API.
///
/// Without a command it runs the operator. Its namespace is Knative Serving's: --namespace,
/// else $SYSTEM_NAMESPACE, else knative-serving.
#[derive(Parser)]
#[command(version)]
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

impl CommandLine for Cli {}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Shared(mc_runtime::Command),
    /// Print the objects that the Ingresses in some files become, with no cluster
    Render(Render),
}

/// Runs the command line that the process was given.
pub fn main() -> ExitCode {
    use mc_runtime::Command::{Crds, Diff, Status};

    let Cli { options, webhooks, mut flags, command } = mc_runtime::parse_args();
    let system = options.system_namespace.as_deref().filter(|name| !name.is_empty());
    flags.default_namespace(system.unwrap_or(USUAL_NAMESPACE));
    if options.disable_ha {
        flags.disable_leader_election();
    }
    let app = App::new(env!("CARGO_PKG_NAME"), options.classes().first().first_lease(), flags);
    let set_up = async |runtime: &mut _| {
        operator::set_up(runtime, &options, &webhooks);
        Ok(())
    };
    match command {
        None => app.run(set_up),
        Some(Command::Shared(Diff)) => app.diff(set_up),
        Some(Command::Shared(Status { output, .. })) => {
            app.inspect(async |runtime| status::print(runtime, &options, output).await)
        }
        Some(Command::Shared(Crds)) => app.print_crds(&[ClusterIngress::crd()]),
        Some(Command::Render(render)) => app.offline(|namespace| {
            render.run(options.settings(namespace.unwrap_or(USUAL_NAMESPACE)), &options.classes())
        }),
    }
}
