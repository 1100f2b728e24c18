use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Tells the test bed where the operators are, and the API tests that they can run.
pub(crate) const BINARIES: &str = "MC_BINARIES";

/// The operators. Each has a crate, a binary and a chart of its name.
pub(crate) const OPERATORS: [&str; 6] = [
    "cloudmap-mcs",
    "ingress-controller",
    "kubean-infomanifest",
    "antrea-mc-leader",
    "antrea-mc-member",
    "vc-syncer",
];

/// The operators whose charts ship no CRDs, since other projects install the CRDs that they need.
pub(crate) const WITHOUT_CRDS: [&str; 2] = ["ingress-controller", "kubean-infomanifest"];

/// A build of the test bed.
#[derive(Clone, Copy)]
pub(crate) enum Driver {
    Plain,
    Optimised,
}

pub(crate) struct Workspace {
    /// Runs in the repository's root.
    pub shell: Shell,
    /// Where cargo put this program, and so puts the others.
    pub binaries: PathBuf,
}

impl Workspace {
    pub(crate) fn open() -> Result<Self> {
        let shell = Shell::new()?;
        shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
        let binaries =
            std::env::current_exe()?.parent().context("xtask is in no folder")?.to_owned();
        Ok(Self { shell, binaries })
    }

    /// Builds the whole workspace: building one package would select other features of its
    /// dependencies, and compile them all again.
    pub(crate) fn build(&self) -> Result<()> {
        if !self.binary("testbed").exists() {
            eprintln!("The first build takes a few minutes.");
        }
        Ok(cmd!(self.shell, "cargo build --workspace --exclude xtask --locked").run()?)
    }

    /// Cargo's target folder.
    pub(crate) fn target(&self) -> PathBuf {
        self.binaries.parent().unwrap_or(&self.binaries).to_owned()
    }

    /// Helm from `PATH`, or else the test bed's.
    pub(crate) fn helm(&self) -> Result<String> {
        if cmd!(self.shell, "helm version").quiet().output().is_ok() {
            return Ok("helm".to_owned());
        }
        self.build()?;
        Ok(self.shell.cmd(self.binary("testbed")).args(["programs", "helm"]).read()?)
    }

    pub(crate) fn binary(&self, name: &str) -> PathBuf {
        self.binaries.join(name)
    }

    /// Builds the test bed, and returns its path.
    pub(crate) fn build_testbed(&self, driver: Driver) -> Result<PathBuf> {
        if let Driver::Plain = driver {
            return self.build().map(|()| self.binary("testbed"));
        }
        cmd!(self.shell, "cargo build --locked --profile driver --package mc-e2e").run()?;
        Ok(self.target().join("driver/testbed"))
    }

    /// Runs a command of the test bed on the operators of a plain build.
    pub(crate) fn exec_testbed(&self, command: &str, args: &[String]) -> Result<()> {
        exec(&self.build_testbed(Driver::Plain)?, &self.binaries, command, args)
    }
}

/// Replaces this process with the test bed, so that Ctrl-C has one process to reach. `operators` is
/// the folder of their binaries.
pub(crate) fn exec(testbed: &Path, operators: &Path, command: &str, args: &[String]) -> Result<()> {
    Err(Command::new(testbed).arg(command).args(args).env(BINARIES, operators).exec().into())
}
