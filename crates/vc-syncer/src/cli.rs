use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use mc_runtime::{App, CommandLine, Flags, Runtime};

use crate::flags::Options;
use crate::policy::Policies;
use crate::{api, commands, init_container, operator, status, tenants};

const NAME: &str = env!("CARGO_PKG_NAME");

/// Runs the pods of VirtualCluster tenants on this cluster.
///
/// Without a command it runs the operator.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    policies: Policies,

    #[command(flatten)]
    flags: Flags,

    #[command(subcommand)]
    command: Option<Command>,
}

impl CommandLine for Cli {
    // A trusted kubeconfig can run a program.
    const UNSAFE: &[&str] = &["trust-kubeconfigs"];
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Shared(mc_runtime::Command),
    /// With the syncer stopped: remove its finalizers from VirtualClusters and tenants' claims
    Handback,
    /// Create and manage tenants
    #[command(subcommand)]
    Tenant(commands::Command),
    #[command(flatten)]
    InitContainer(init_container::Command),
}

/// The `tenant` commands without the syncer's own flags, which would bury theirs in `--help`.
#[derive(Parser)]
#[command(name = NAME)]
#[command(mut_args = |arg| match arg.get_long() {
    Some("namespace") => arg.help("Namespace of the VirtualCluster [default: that of the credentials]"),
    Some("leader-elect" | "leader-elect-lease-duration") => arg.hide(true),
    _ => arg,
})]
struct TenantCli {
    #[command(flatten)]
    flags: Flags,

    #[command(subcommand)]
    command: OnlyTenant,
}

impl CommandLine for TenantCli {}

#[derive(Subcommand)]
enum OnlyTenant {
    /// Create and manage tenants
    #[command(subcommand)]
    Tenant(commands::Command),
}

/// Runs the command line that the process was given.
pub fn main() -> ExitCode {
    use mc_runtime::Command::{Crds, Diff, Status};

    if std::env::args_os().nth(1).is_some_and(|first| first == "tenant") {
        let TenantCli { flags, command: OnlyTenant::Tenant(command) } = mc_runtime::parse_args();
        return command.run(App::new(NAME, "", flags.clone()), &flags);
    }
    let Cli { options, policies, mut flags, command } = mc_runtime::parse_args();
    if options.deployment_on_meta && options.other_cluster().is_none() {
        let why = "--deployment-on-meta needs --super-master-kubeconfig";
        Cli::command().error(ErrorKind::MissingRequiredArgument, why).exit();
    }
    options.translate(&mut flags);
    let app = App::new(NAME, options.lease().leak(), flags.clone());
    let set_up = async |runtime: &mut Runtime| operator::set_up(runtime, options, policies).await;
    match command {
        None => app.run(async |runtime| set_up(runtime).await.map(drop)),
        Some(Command::Shared(Diff)) => app.diff(async |runtime| set_up(runtime).await.map(drop)),
        Some(Command::Shared(Status { output, .. })) => app.inspect(async |runtime| {
            let all = set_up(runtime).await?;
            status::print(runtime, &all, output).await
        }),
        Some(Command::Shared(Crds)) => app.print_crds(&[api::crd()]),
        Some(Command::Tenant(command)) => command.run(app, &flags),
        Some(Command::InitContainer(command)) => command.run(),
        Some(Command::Handback) => app.while_stopped(async |runtime| {
            let all = set_up(runtime).await?;
            tenants::hand_back(runtime, &all).await
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conversion::Gate;
    use crate::kinds::ingress::INGRESS;

    fn parse(line: &str) -> Result<Options, String> {
        let words = ["vc-syncer"].into_iter().chain(line.split_whitespace());
        Cli::try_parse_from(words).map(|cli| cli.options).map_err(|error| error.to_string())
    }

    #[test]
    fn the_flags_and_the_library_have_the_same_defaults() {
        let options = parse("").unwrap();
        assert_eq!(options.settings(), Default::default());
        assert_eq!(options.lease(), "vc-syncer-leaderelection-lock");
        assert!(
            !options.kinds().any(|kind| kind == &INGRESS)
                && options.kinds().any(|kind| kind.name == "StorageClass")
        );
    }

    #[test]
    fn upstreams_flags_are_accepted() {
        let options = parse(
            "--super-master-timeout=30s --syncer-name a --disable-service-account-token=false --disable-service-links \
             --default-opaque-meta-domains= --extra-syncing-resources=priorityclass,ingress --port=81 --cert-file c \
             --leader-elect-resource-lock=configmaps --lock-object-name x -v=4 --logtostderr --log_dir=/tmp \
             --feature-gates=VServiceExternalIP=true,KubeAPIAccessSupport=false,SuperClusterPooling=false",
        )
        .unwrap();
        let settings = options.settings();
        assert!(
            settings.opaque_domains.is_empty()
                && !settings.disables_token
                && settings.disables_links
        );
        assert_eq!(settings.gates, [Gate::VServiceExternalIP].into());
        assert!(
            options.kinds().any(|kind| kind == &INGRESS) && options.lease().starts_with("a-syncer")
        );
    }

    #[test]
    fn a_gate_that_we_lack_is_fatal() {
        assert!(parse("--feature-gates=Novel=true").unwrap_err().contains("no such gate"));
        assert!(
            parse("--feature-gates=SuperClusterPooling=true")
                .unwrap_err()
                .contains("not supported")
        );
    }

    #[test]
    fn one_tenant_can_have_a_policy_of_its_own() {
        let own = |flags: &str| {
            let own = format!("--tenant-isolation=tenants/blue {flags}");
            Cli::try_parse_from(["vc-syncer", "--allow-tolerations=all", &own])
        };
        let policies = own("--allow-tolerations=gpu").unwrap().policies;
        let allowed =
            |name| policies.of(&mc_core::ObjectKey::new("tenants", name)).allow_tolerations.clone();
        assert_eq!([allowed("blue"), allowed("green")], [["gpu"], ["all"]]);
        assert!(own("--workers=1").is_err_and(|error| error.to_string().contains("'--workers'")));
    }

    #[test]
    fn each_selector_has_its_own_lease() {
        let leases = ["", "--tenant-selector=a=1", "--tenant-selector=a=2"]
            .map(|line| parse(line).unwrap().lease());
        assert_eq!(std::collections::BTreeSet::from(leases).len(), 3);
    }
}
