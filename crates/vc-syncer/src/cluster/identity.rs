//! Which control plane answers at a tenant's address. Each is known by the uid of its `kube-system`.

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use mc_core::ObjectKey;
use mc_runtime::cache::Cache;
use mc_runtime::remote::Remote;
use serde_json::Value;

use crate::conversion::names::SYSTEM;
use crate::json::Json;
use crate::kinds::namespace::NAMESPACE;
use crate::object::CachedObject;
use crate::plan::Side;

/// The control plane that first answered on a connection.
pub(crate) struct Identity {
    namespaces: Cache<CachedObject>,
    uid: OnceLock<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("another control plane than before answers at its address")]
pub(crate) struct Replaced;

impl Identity {
    pub(crate) fn of(remote: &Remote) -> Self {
        Self { namespaces: remote.reader(NAMESPACE.watch(Side::Tenant)), uid: OnceLock::new() }
    }

    /// The uid of `kube-system`, or `None` until the control plane has answered.
    pub(crate) fn known(&self) -> Option<&str> {
        self.uid.get().map(String::as_str)
    }

    /// Reads the uid of `kube-system` live, and fails if it has changed.
    pub(crate) async fn confirm(&self) -> Result<&str> {
        let system = self.namespaces.fetch_as::<Value>(&ObjectKey::cluster_scoped(SYSTEM)).await?;
        let system = system.context("it has no kube-system yet")?;
        let known = self.uid.get_or_init(|| system.uid().to_owned());
        ensure!(known == system.uid(), Replaced);
        Ok(known)
    }
}
