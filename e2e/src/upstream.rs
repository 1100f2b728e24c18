//! Files of the projects that we replace; see CONTRIBUTING.md.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// The variable that names their folder.
pub const DATA: &str = "UPSTREAM_DATA";

/// The path of one of `operator`'s files there.
pub fn file(operator: &str, name: &str) -> Result<PathBuf> {
    Ok(PathBuf::from(std::env::var_os(DATA).context(DATA)?).join(operator).join(name))
}
