//! Generated files. They are committed, so that a checkout's charts and docs work without a build.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use crate::plot::{self, PICTURE};
use crate::workspace::{OPERATORS, WITHOUT_CRDS, Workspace};

type Files = BTreeMap<PathBuf, String>;

pub(crate) fn write(workspace: &Workspace) -> Result<()> {
    workspace.shell.write_file(PICTURE, plot::picture(workspace)?)?;
    workspace.build()?;
    for operator in OPERATORS {
        let files = crds(workspace, operator)?;
        workspace.shell.remove_path(folder(workspace, operator))?;
        for (path, contents) in files {
            workspace.shell.write_file(path, contents)?;
        }
    }
    Ok(())
}

pub(crate) fn check(workspace: &Workspace) -> Result<()> {
    ensure!(
        workspace.shell.read_file(PICTURE)? == plot::picture(workspace)?,
        "{PICTURE} is out of date; run `cargo xtask generate`"
    );
    workspace.build()?;
    for operator in OPERATORS {
        let mut committed = Files::new();
        for path in workspace.shell.read_dir(folder(workspace, operator)).unwrap_or_default() {
            committed.insert(path.clone(), workspace.shell.read_file(path)?);
        }
        ensure!(
            committed == crds(workspace, operator)?,
            "charts/{operator}/files/crds is out of date; run `cargo xtask generate`"
        );
    }
    Ok(())
}

fn folder(workspace: &Workspace, operator: &str) -> PathBuf {
    workspace.shell.current_dir().join("charts").join(operator).join("files/crds")
}

/// A file for each CRD, since a chart makes only those that are missing.
fn crds(workspace: &Workspace, operator: &str) -> Result<Files> {
    if WITHOUT_CRDS.contains(&operator) {
        return Ok(Files::new());
    }
    let binary = workspace.binary(operator);
    let printed = cmd!(workspace.shell, "{binary} crds").read()? + "\n";
    let file = |crd: &str| {
        let name = crd.lines().find_map(|line| line.strip_prefix("  name: "));
        let path = folder(workspace, operator)
            .join(format!("{}.yaml", name.context("a CRD has no name")?));
        Ok((path, format!("# Made by `cargo xtask generate` from the Rust types.\n{crd}")))
    };
    printed.split("---\n").skip(1).map(file).collect()
}
