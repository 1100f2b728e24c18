//! `tenant upgrade`.

use anyhow::{Error, Result};
use mc_runtime::output;
use serde_json::json;

use super::tenant::{Tenant, Waiting, pending};
use crate::control_plane::versions;

pub(super) async fn run(tenant: &Tenant<'_>, version: &str, waiting: Waiting) -> Result<()> {
    let found = tenant.get_hosted().await?;
    let version = versions::kubernetes(version, found.version.as_deref()).map_err(Error::msg)?;
    tenant.patch(json!({"spec": {"controlPlane": {"version": version}}})).await?;
    let is_pending = async || {
        let found = tenant.get().await?;
        let is_older = found.version.as_ref() != Some(&version);
        Ok(pending(&found).or_else(|| is_older.then(|| format!("It does not run {version} yet."))))
    };
    if tenant.wait(waiting, is_pending).await? {
        output::print(&format!("{} runs {version}.\n", tenant.key.name));
    }
    Ok(())
}
