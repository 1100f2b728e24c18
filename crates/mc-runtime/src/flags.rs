//! The flags and subcommands that every operator has.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, ArgMatches, Args, Parser, Subcommand};
use clap_complete::Shell;

use crate::admin::BindAddress;
use crate::logs::LogFlags;
use crate::output::Format;
use crate::running::{self, CommandLine, Parse};

/// The flags of every operator.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Options of every operator")]
pub struct Flags {
    /// Kubeconfig file [default: $KUBECONFIG, ~/.kube/config, or the pod's credentials]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,

    /// Context of the kubeconfig [default: its current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) context: Option<String>,

    /// Namespace that the operator runs in and keeps its lease in [default: that of the credentials]
    #[arg(long, short, global = true, env = "POD_NAMESPACE")]
    pub(crate) namespace: Option<String>,

    // client-go's overrides of a kubeconfig.
    #[arg(long, global = true, hide = true)]
    pub(crate) cluster: Option<String>,
    #[arg(long, global = true, hide = true)]
    pub(crate) server: Option<axum::http::Uri>,

    /// Write nothing and take no lease; print each change as a diff instead
    #[arg(long, global = true)]
    pub(crate) dry_run: bool,

    /// Work only while holding the lease, so that replicas never write at once
    #[arg(long, global = true, switch = true)]
    pub(crate) leader_elect: bool,

    /// How long standbys wait for a leader that has gone silent
    #[arg(long, global = true, value_name = "DURATION", default_value = "15s", value_parser = lease_duration)]
    pub(crate) leader_elect_lease_duration: Duration,

    /// Where to serve /metrics; 0 turns it off
    #[arg(long, value_name = "ADDRESS", default_value = ":8080")]
    pub(crate) metrics_bind_address: BindAddress,

    /// Where to serve /healthz and /readyz; 0 turns them off
    #[arg(long, value_name = "ADDRESS", default_value = ":8081")]
    pub(crate) health_probe_bind_address: BindAddress,

    #[command(flatten)]
    pub(crate) logs: LogFlags,
}

/// A flag as Go has them: `--name`, or `--name=false`.
pub trait Switch {
    /// Use it as `#[arg(long, switch = false)]`.
    #[must_use]
    fn switch(self, default: bool) -> Self;
}

impl Switch for Arg {
    fn switch(self, default: bool) -> Self {
        self.value_name("BOOL")
            .action(ArgAction::Set)
            .value_parser(BoolishValueParser::new())
            .num_args(0..=1)
            .required(false)
            .require_equals(true)
            .hide_possible_values(true)
            .default_value(if default { "true" } else { "false" })
            .default_missing_value("true")
    }
}

impl Flags {
    /// Takes `namespace` as the operator's unless one was named.
    pub fn default_namespace(&mut self, namespace: &str) {
        self.namespace.take_if(|named| named.is_empty());
        self.namespace.get_or_insert_with(|| namespace.to_owned());
    }

    /// Has the effect of `--namespace`, for a replaced controller's spelling of that.
    pub fn set_namespace(&mut self, namespace: &str) {
        self.namespace = Some(namespace.to_owned());
    }

    /// Has the effect of `--kubeconfig` and `--server`. A `None` leaves that flag as it is.
    pub fn set_cluster(&mut self, kubeconfig: Option<PathBuf>, server: Option<axum::http::Uri>) {
        self.kubeconfig = kubeconfig.or(self.kubeconfig.take());
        self.server = server.or(self.server.take());
    }

    /// Has the effect of `--metrics-bind-address`, for a replaced controller's spelling of that.
    pub fn set_metrics_address(&mut self, address: BindAddress) {
        self.metrics_bind_address = address;
    }

    /// Has the effect of `--leader-elect=false`, for a replaced controller's spelling of that.
    pub fn disable_leader_election(&mut self) {
        self.leader_elect = false;
    }
}

/// The subcommands of every operator. `Subject` has the further arguments of its `status`.
#[derive(Subcommand, Clone, Debug)]
pub enum Command<Subject: Args = Everything> {
    /// Show what the operator would change, then exit 0 (nothing), 1 (changes) or 2 (error)
    Diff,
    /// Show what the operator manages, and why anything is not ready
    Status {
        /// How to print it
        #[arg(long, short, default_value = "table")]
        output: Format,
        /// What to show.
        #[command(flatten)]
        subject: Subject,
    },
    /// Print the CustomResourceDefinitions
    Crds,
}

/// The subject of a `status` that takes no argument.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Everything {}

/// Parses the process's arguments. Long flags may have one dash, as in Go programs, so that
/// the manifest of a replaced controller keeps working.
pub fn parse_args<Cli: CommandLine>() -> Cli {
    parse_args_with(&[])
}

/// [`parse_args`], with other `defaults` for those of these flags that the command has.
pub fn parse_args_with<Cli: CommandLine>(defaults: &[(&str, String)]) -> Cli {
    parse_from(std::env::args_os(), defaults, running::flags::<Cli>)
        .unwrap_or_else(|error| error.exit())
}

fn parse_from<Cli: Parser>(
    args: impl Iterator<Item = OsString>,
    defaults: &[(&str, String)],
    operators_flags: impl FnOnce(&clap::Command, &ArgMatches, Parse) -> Vec<OsString>,
) -> Result<Cli, clap::Error> {
    let args = Vec::from_iter(args);
    // A subcommand would parse a bad default even though the flag overrides it.
    let is_given = |flag: &str| {
        let mut given = args.iter().filter_map(|arg| arg.to_str()?.strip_prefix('-'));
        given.any(|arg| arg.trim_start_matches('-').split('=').next() == Some(flag))
    };
    let command = Cli::command().mut_args(|arg| {
        match defaults.iter().find(|(flag, _)| arg.get_long() == Some(flag) && !is_given(flag)) {
            Some((_, value)) => arg.default_value(value),
            None => arg,
        }
    });
    let is_long = |flag: &str| {
        let name = flag.split_once('=').map_or(flag, |(name, _)| name);
        let names = |arg: &clap::Arg| {
            arg.get_long() == Some(name)
                || arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
        };
        // A single letter such as `-v` stays a short flag, even if a long flag has that name.
        name.len() > 1 && command.get_arguments().any(names)
    };
    let with_two_dashes = |arg: OsString| match arg.to_str().and_then(|arg| arg.strip_prefix('-')) {
        Some(flag) if is_long(flag) => format!("--{flag}").into(),
        _ => arg,
    };
    let mut args = Vec::from_iter(args.into_iter().map(with_two_dashes));
    let parse = |line: Vec<OsString>| {
        command.clone().try_get_matches_from(line.into_iter().map(with_two_dashes)).ok()
    };
    if args.iter().any(|arg| arg == "status" || arg == "diff")
        && let Some(own) = parse(args.clone())
        && matches!(own.subcommand_name(), Some("status" | "diff"))
    {
        args.splice(1..1, operators_flags(&command, &own, &parse));
    }
    let shell = Arg::new("SHELL").required(true).value_parser(clap::value_parser!(Shell));
    let completions = clap::Command::new("completions")
        .about("Print the script that completes these commands in a shell");
    let mut command = command.subcommand(completions.arg(shell));
    let matches = command.try_get_matches_from_mut(args)?;
    if let Some(&shell) =
        matches.subcommand_matches("completions").and_then(|it| it.get_one::<Shell>("SHELL"))
    {
        let (name, mut script) = (command.get_name().to_owned(), Vec::new());
        clap_complete::generate(shell, &mut command, name, &mut script);
        crate::output::print(&String::from_utf8_lossy(&script));
        std::process::exit(0);
    }
    Cli::from_arg_matches(&matches)
}

fn lease_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        // A Lease records whole seconds.
        Ok(time) if (3..=3600).contains(&time.as_secs()) && time.subsec_nanos() == 0 => Ok(time),
        _ => Err("expected whole seconds from 3s to 1h".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        flags: Flags,
        #[command(subcommand)]
        command: Option<Command>,
    }

    fn parse(line: &str) -> Result<Cli, clap::Error> {
        parse_with(line, &[])
    }

    fn parse_with(line: &str, defaults: &[(&str, String)]) -> Result<Cli, clap::Error> {
        parse_from(
            format!("operator {line}").split_whitespace().map(OsString::from),
            defaults,
            |_, _, _| Vec::new(),
        )
    }

    #[test]
    fn another_default_holds_unless_the_flag_is_given() {
        let defaults = [("leader-elect", "false".to_owned()), ("unknown", "1".to_owned())];
        for (line, expected) in
            [("", false), ("diff", false), ("-leader-elect", true), ("diff --leader-elect", true)]
        {
            assert_eq!(parse_with(line, &defaults).unwrap().flags.leader_elect, expected, "{line}");
        }
        let bad = [("leader-elect", "maybe".to_owned())];
        let error = parse_with("", &bad).err().unwrap();
        assert!(error.to_string().contains("maybe"), "{error}");
        assert!(parse_with("--leader-elect diff", &bad).unwrap().flags.leader_elect);
    }

    #[test]
    fn leader_election_is_on_unless_turned_off() {
        for (line, expected) in [
            ("", true),
            ("--leader-elect", true),
            ("--leader-elect diff", true),
            ("--leader-elect=false", false),
            ("-leader-elect=F", false),
        ] {
            assert_eq!(parse(line).unwrap().flags.leader_elect, expected, "{line}");
        }
    }

    #[test]
    fn an_alias_may_have_one_dash_too() {
        assert!(parse("-zap-encoder=json").is_ok());
    }

    #[test]
    fn in_the_operators_pod_status_takes_the_flags_that_it_is_not_given() {
        let words = |line: &str| Vec::from_iter(line.split(' ').map(OsString::from));
        let parse = |line| {
            let operator =
                words("operator --dry-run -kubeconfig k --context=a --leader-elect=false");
            let Cli { flags, .. } =
                parse_from(words(line).into_iter(), &[], |command, own, parse| {
                    running::of_process(command, own, parse(operator).as_ref())
                })
                .unwrap();
            (flags.kubeconfig, flags.context, flags.leader_elect, flags.dry_run)
        };
        assert_eq!(
            parse("operator status --context=b"),
            (Some("k".into()), Some("b".into()), false, false)
        );
        assert_eq!(parse("operator crds"), (None, None, true, false));
    }

    #[test]
    fn shared_flags_may_follow_a_subcommand() {
        let cli = parse("status -o json --kubeconfig k -n system").unwrap();
        assert!(matches!(cli.command, Some(Command::Status { output: Format::Json, .. })));
        assert_eq!(cli.flags.kubeconfig, Some("k".into()));
        assert_eq!(cli.flags.namespace.as_deref(), Some("system"));
    }

    #[test]
    fn a_lease_too_short_to_renew_is_refused() {
        let error = parse("--leader-elect-lease-duration 500ms").err().unwrap();
        assert!(error.to_string().contains("from 3s to 1h"), "{error}");
    }
}
