//! The commands of the init container that gives a tenant's pod its [hosts file](hosts).

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{fs, io, thread};

use clap::Subcommand;

use crate::conversion::pod::hosts;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write /etc/hosts, with this full name for the pod, to another file
    #[command(hide = true)]
    WriteHosts { name: String, file: PathBuf },
    /// Wait until the syncer has written this file for the pod's IPs
    #[command(hide = true)]
    AwaitHosts { name: String, file: PathBuf, ips: String },
}

impl Command {
    pub(crate) fn run(self) -> ExitCode {
        match self.try_run() {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("error: cannot prepare the pod's hosts file: {error}");
                ExitCode::FAILURE
            }
        }
    }

    fn try_run(self) -> io::Result<()> {
        match self {
            Self::WriteHosts { name, file } => {
                fs::write(file, hosts::with_full_name(&fs::read_to_string(hosts::PATH)?, &name))
            }
            Self::AwaitHosts { name, file, ips } => {
                println!("waiting for vc-syncer to give {ips} the name {name}");
                // The kubelet swaps the file, so a read can fail for an instant.
                while !fs::read_to_string(&file).is_ok_and(|text| hosts::is_for(&text, &ips)) {
                    thread::sleep(POLL_INTERVAL);
                }
                Ok(())
            }
        }
    }
}
