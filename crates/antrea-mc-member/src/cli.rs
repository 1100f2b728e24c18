use std::process::ExitCode;

use antrea_mc_api::{CONTROLLER, config, crds};
use clap::{Args, Parser, Subcommand, ValueEnum};
use ipnet::IpNet;
use mc_core::selector::Selector;
use mc_runtime::webhook::WebhookFlags;
use mc_runtime::{App, Flags, Runtime};

use crate::member::Member;
use crate::{handback, status, webhooks};

const NAME: &str = env!("CARGO_PKG_NAME");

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

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "This member")]
pub(crate) struct Options {
    /// Which addresses stand for an exported Service; all members must agree
    #[arg(long, global = true, value_name = "TYPE", default_value = "ClusterIP")]
    pub endpoint_ip_type: EndpointType,

    /// Export only the ServiceExports with these labels, such as via=antrea [default: all]
    #[arg(
        long,
        global = true,
        value_name = "SELECTOR",
        default_value = "",
        hide_default_value = true
    )]
    pub export_selector: Selector,

    /// Which of a Node's addresses other members reach it at
    #[arg(long, global = true, value_name = "WHICH", default_value = "private")]
    pub gateway_ip_precedence: Precedence,

    /// The range of this cluster's ClusterIPs [default: found out]
    #[arg(long, global = true, value_name = "CIDR")]
    pub service_cidr: Option<IpNet>,

    /// The ranges of its Pods, for other members to route to
    #[arg(long, global = true, value_name = "CIDR,…", value_delimiter = ',')]
    pub pod_cidrs: Vec<IpNet>,

    #[command(flatten)]
    pub shared: config::Shared,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EndpointType {
    #[value(name = "ClusterIP")]
    ClusterIp,
    #[value(name = "PodIP")]
    PodIp,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precedence {
    #[value(alias = "internal")]
    Private,
    #[value(alias = "external")]
    Public,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Shared(mc_runtime::Command),
    /// With the operator stopped, put the cluster back as Antrea's controller has it
    Handback,
    /// As Antrea's controller is run
    #[command(hide = true)]
    Member,
}

/// Runs the command line that the process was given.
pub fn main() -> ExitCode {
    use mc_runtime::Command::{Crds, Diff, Status};

    let Cli { options, webhooks: webhook_flags, flags, command } =
        config::parse_args(|cli: &Cli| &cli.options.shared);
    let app = App::new(NAME, NAME, flags);
    let set_up = async |runtime: &mut Runtime| {
        options.shared.warn_of_idle_flags();
        runtime.give_way_to(CONTROLLER);
        let member = Member::set_up(runtime, &options);
        webhooks::all(&member.sets).set_up(runtime, &webhook_flags);
        Ok(())
    };
    match command {
        None | Some(Command::Member) => app.run(set_up),
        Some(Command::Shared(Diff)) => app.diff(set_up),
        Some(Command::Shared(Status { output })) => {
            app.inspect(async |runtime| status::print(runtime, &options, output).await)
        }
        Some(Command::Shared(Crds)) => {
            let of_mcs = mc_core::api::crds()
                .into_iter()
                .filter(|crd| crd.spec.group == "multicluster.x-k8s.io");
            app.print_crds(&Vec::from_iter(crds::member().into_iter().chain(of_mcs)))
        }
        Some(Command::Handback) => app.while_stopped(handback::run),
    }
}
