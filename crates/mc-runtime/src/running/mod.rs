//! Lets `status` and `diff` take the settings of the operator that runs.

mod deployment;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, Parser};

pub use self::deployment::mounted_file;

/// These say how the operator's process runs, and not what it does.
const OF_THE_PROCESS: [&str; 2] = ["dry-run", "log-format"];

/// Reads a command line, unless it has a mistake.
pub(crate) type Parse<'a> = &'a dyn Fn(Vec<OsString>) -> Option<ArgMatches>;

/// An operator's command line, and how to take it from the operator's Deployment.
pub trait CommandLine: Parser {
    /// Variables of the pod, each with the flag that has the same effect.
    const VARIABLES: &[(&str, &str)] = &[];
    /// Flags that name a file which is read through [`mounted_file`].
    const FILES: &[&str] = &[];
    /// Flags that a cluster must not set on the user's machine. Nor may it set a file or a URL.
    const UNSAFE: &[&str] = &[];
}

/// The operator's flags that the `own` command line does not give.
pub(crate) fn flags<Cli: CommandLine>(
    command: &Command,
    own: &ArgMatches,
    parse: Parse<'_>,
) -> Vec<OsString> {
    match first_process() {
        Some(line) => of_process(command, own, parse(line).as_ref()),
        None => deployment::flags::<Cli>(command, own, parse),
    }
}

/// In the pod, every flag of the `operator` holds.
pub(crate) fn of_process(
    command: &Command,
    own: &ArgMatches,
    operator: Option<&ArgMatches>,
) -> Vec<OsString> {
    let values = operator.iter().flat_map(|operator| inherited(command, operator, own));
    values.map(|(arg, value)| flag(arg, &value)).collect()
}

/// The command line of the container's first process, if that is another run of this program.
fn first_process() -> Option<Vec<OsString>> {
    let is_operator = std::process::id() != 1
        && std::fs::read_link("/proc/1/exe").ok()? == std::env::current_exe().ok()?;
    let line = std::fs::read("/proc/1/cmdline").ok().filter(|_| is_operator)?;
    let args = line.strip_suffix(b"\0")?.split(|&byte| byte == 0);
    Some(args.map(|arg| OsString::from_vec(arg.to_vec())).collect())
}

/// The flags that say what the operator does.
fn settings(command: &Command) -> impl Iterator<Item = &Arg> {
    let is_setting =
        |arg: &&Arg| arg.get_long().is_some_and(|name| !OF_THE_PROCESS.contains(&name));
    command
        .get_arguments()
        .filter(|arg| arg.is_global_set() || !arg.is_hide_set())
        .filter(is_setting)
}

/// The values that a command line gives `arg`.
fn given(matches: &ArgMatches, arg: &Arg) -> Vec<OsString> {
    let id = arg.get_id().as_str();
    let is_given = matches.value_source(id) == Some(ValueSource::CommandLine);
    matches.get_raw(id).filter(|_| is_given).into_iter().flatten().map(OsString::from).collect()
}

/// Each value that the `operator` has for a flag which the `own` command line does not give.
fn inherited<'a>(
    command: &'a Command,
    operator: &ArgMatches,
    own: &ArgMatches,
) -> impl Iterator<Item = (&'a Arg, OsString)> {
    let open = settings(command).filter(|arg| given(own, arg).is_empty());
    open.flat_map(|arg| given(operator, arg).into_iter().map(move |value| (arg, value)))
}

fn flag(arg: &Arg, value: &OsString) -> OsString {
    let mut flag = OsString::from(format!("--{}", arg.get_long().unwrap_or_default()));
    if arg.get_action().takes_values() {
        flag.extend(["=".as_ref(), value.as_os_str()]);
    }
    flag
}
