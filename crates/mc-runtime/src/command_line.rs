//! Parses an operator's command line.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Parser};
use clap_complete::Shell;

use crate::running::{self, CommandLine, Parse};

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::output::Format;
    use crate::{Command, Flags};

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
