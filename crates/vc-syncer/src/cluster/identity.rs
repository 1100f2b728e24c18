//! Which control plane answers at a tenant's address. Each is known by the uid of its `kube-system`.

use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, CacheError};
use mc_runtime::remote::Remote;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::conversion::names::SYSTEM;
use crate::json::Json;
use crate::kinds::namespace::NAMESPACE;
use crate::object::CachedObject;
use crate::plan::Side;

/// The control plane that first answered on a connection.
pub(crate) struct Identity {
    namespaces: Cache<CachedObject>,
    uid: OnceLock<String>,
    /// When the last read was sent, and what it found. It is locked during a read.
    last_read: Mutex<Option<(Instant, Found)>>,
}

/// The uid of `kube-system`, if there is one.
type Found = Result<Option<String>, CacheError>;

#[derive(Debug, thiserror::Error)]
#[error("another control plane than before answers at its address")]
pub(crate) struct Replaced;

impl Identity {
    pub(crate) fn of(remote: &Remote) -> Self {
        let namespaces = remote.reader(NAMESPACE.watch(Side::Tenant));
        Self { namespaces, uid: OnceLock::new(), last_read: Mutex::default() }
    }

    /// The uid of `kube-system`, or `None` until the control plane has answered.
    pub(crate) fn known(&self) -> Option<&str> {
        self.uid.get().map(String::as_str)
    }

    /// Reads the uid of `kube-system` live, and fails if it has changed. All of a tenant's caches ask
    /// at once, so a read serves everybody who asked before it was sent.
    pub(crate) async fn confirm(&self) -> Result<&str> {
        let asked = Instant::now();
        let mut last_read = self.last_read.lock().await;
        let (_, found) = match &*last_read {
            Some(read @ (sent, _)) if *sent > asked => read,
            _ => last_read.insert((Instant::now(), self.read().await)),
        };
        let found = found.clone()?.context("it has no kube-system yet")?;
        let known = self.uid.get_or_init(|| found.clone());
        ensure!(*known == found, Replaced);
        Ok(known)
    }

    async fn read(&self) -> Found {
        let system = self.namespaces.fetch_as::<Value>(&ObjectKey::cluster_scoped(SYSTEM)).await?;
        Ok(system.map(|system| system.uid().to_owned()))
    }
}
