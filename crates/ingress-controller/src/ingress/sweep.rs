//! Deletes the copies and wildcard Gateways that are of no more use. Neither belongs to one
//! Ingress, so the garbage collector does not.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, Cached, Projection};
use mc_runtime::queue::Next;
use mc_runtime::writer::Change;

use super::Controller;
use crate::children::ChildKind;

/// A sweep reads whole caches, so one should answer many changes.
const GATHERING: Duration = Duration::from_secs(1);

impl Controller {
    pub(super) fn request_sweep(&self) {
        self.sweeps.wake(ObjectKey::cluster_scoped("unused"));
    }

    /// What a live object names stays even without a claim: neither a broken Ingress nor
    /// somebody's own VirtualService makes one, and their routes go on working.
    pub(super) async fn sweep(self: Arc<Self>, _: ObjectKey) -> anyhow::Result<Next> {
        if !self.writer.is_dry_run() {
            tokio::time::sleep(GATHERING).await;
        }
        if !self.claims.are_complete() {
            return Ok(Next::WhenWoken);
        }
        let (routes, mut gateways) =
            (self.virtual_services.cache.all()?, self.gateways.cache.all()?);
        let routed: HashSet<_> =
            routes.iter().flat_map(|routes| routes.wildcard_gateways()).collect();
        let idle = gateways.extract_if(.., |gateway| {
            let key = &gateway.target.key;
            gateway.is_wildcard
                && !routed.contains(key.name.as_str())
                && !self.claims.is_claimed(ChildKind::Gateway, key)
        });
        let idle = idle.collect();
        self.delete(ChildKind::Gateway, &self.gateways.cache, idle).await?;

        let tls = gateways.iter().flat_map(|gateway| &gateway.servers).map(|server| &server.tls);
        let served: HashSet<_> =
            tls.flat_map(|tls| tls.credential_names.iter().chain([&tls.credential_name])).collect();
        let mut copies = self.copies.cache.all()?;
        copies.retain(|copy| !served.contains(&copy.target.key.name));
        self.delete(ChildKind::Secret, &self.copies.cache, copies).await?;
        Ok(Next::WhenWoken)
    }

    async fn delete<P: Projection>(
        &self,
        kind: ChildKind,
        cache: &Cache<P>,
        idle: Vec<Arc<Cached<P>>>,
    ) -> anyhow::Result<()> {
        for object in idle {
            // A claim may have come during the delete before.
            if !self.claims.is_claimed(kind, &object.target.key) {
                self.writer.apply(cache, Change::Delete(object.target.clone())).await?;
            }
        }
        Ok(())
    }
}
