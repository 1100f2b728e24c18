use anyhow::Result;
use xshell::cmd;

use crate::workspace::{OPERATORS, Workspace};
use crate::{generate, layers};

/// The quickest checks come first.
pub(crate) fn run(workspace: &Workspace) -> Result<()> {
    let shell = &workspace.shell;
    cmd!(shell, "cargo fmt --all --check").run()?;
    layers::check(shell)?;
    cmd!(shell, "cargo clippy --workspace --all-targets --locked -- --deny warnings").run()?;
    cmd!(shell, "cargo doc --workspace --lib --no-deps --document-private-items --locked")
        .env("RUSTDOCFLAGS", "--deny warnings")
        .run()?;
    generate::check(workspace)?;

    let helm = workspace.helm()?;
    for operator in OPERATORS {
        cmd!(shell, "{helm} lint --strict charts/{operator}").run()?;
    }
    Ok(())
}
