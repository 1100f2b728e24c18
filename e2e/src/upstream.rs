//! Files of the projects that we replace; see CONTRIBUTING.md.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// The variable that names their folder.
pub const DATA: &str = "UPSTREAM_DATA";

/// That folder.
pub fn folder() -> Result<PathBuf> {
    let folder = std::env::var_os(DATA).map(PathBuf::from);
    folder.with_context(|| format!("set {DATA}; see CONTRIBUTING.md"))
}

/// The path of one of `operator`'s files there.
pub fn file(operator: &str, name: &str) -> Result<PathBuf> {
    Ok(folder()?.join(operator).join(name))
}
