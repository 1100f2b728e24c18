//! Lets `status` and `diff`, run in the operator's pod, take the operator's flags.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use clap::parser::ValueSource;
use clap::{ArgMatches, Command};

/// These say how the operator's process runs, and not what it does.
const OF_THE_PROCESS: [&str; 2] = ["dry-run", "log-format"];

/// The command line of the container's first process, if that is another run of this program.
pub(crate) fn operators_args() -> Option<Vec<OsString>> {
    let is_operator = std::process::id() != 1
        && std::fs::read_link("/proc/1/exe").ok()? == std::env::current_exe().ok()?;
    let line = std::fs::read("/proc/1/cmdline").ok().filter(|_| is_operator)?;
    let args = line.strip_suffix(b"\0")?.split(|&byte| byte == 0);
    Some(args.map(|arg| OsString::from_vec(arg.to_vec())).collect())
}

/// Those flags of the `operator` that the `own` command line does not give.
pub(crate) fn inherited(
    command: &Command,
    operator: &ArgMatches,
    own: &ArgMatches,
) -> Vec<OsString> {
    let mut flags = Vec::new();
    for arg in command.get_arguments().filter(|arg| arg.is_global_set()) {
        let id = arg.get_id().as_str();
        let is_given =
            |matches: &ArgMatches| matches.value_source(id) == Some(ValueSource::CommandLine);
        let Some(name) = arg.get_long().filter(|name| !OF_THE_PROCESS.contains(name)) else {
            continue;
        };
        for value in operator
            .get_raw(id)
            .filter(|_| is_given(operator) && !is_given(own))
            .into_iter()
            .flatten()
        {
            let mut flag = OsString::from(format!("--{name}"));
            if arg.get_action().takes_values() {
                flag.extend(["=".as_ref(), value]);
            }
            flags.push(flag);
        }
    }
    flags
}
