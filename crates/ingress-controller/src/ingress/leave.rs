//! An Ingress that is being deleted, or has gone to another class.

use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{Cached, Meta, ObjectVersion, Projection};
use mc_runtime::writer::{Change, Rejection};
use serde::Deserialize;
use serde_json::{Value, json};

use super::serve::Reads;
use super::{Controller, Stored, children_of};
use crate::api::accessor_of;
use crate::children::{Server, deletes};
use crate::compat::{is_old_server, without_old_servers};

#[derive(Deserialize)]
struct Live {
    metadata: Meta,
    #[serde(default)]
    spec: Value,
}

impl Controller {
    /// Cleans up after an Ingress. `stored` is `None` if it is gone, or no longer of our class.
    pub(super) async fn leave(
        &self,
        key: &ObjectKey,
        stored: Option<&Cached<Stored>>,
    ) -> anyhow::Result<()> {
        self.prober.forget(key);
        self.served_by_defaults.lock().remove(key);
        self.keep_reading(key, &Reads::default());
        // Release its claims first, in case the cleanup below keeps failing.
        if self.claims.contains(key) {
            self.claims.set(key, Some(Vec::new()));
        }
        self.request_sweep();
        match stored {
            Some(stored) => self.finalize(stored).await?,
            None => self.disown(key).await?,
        }
        self.claims.withdraw(key);
        self.request_sweep();
        Ok(())
    }

    /// Removes the Ingress's old servers and our finalizer. The garbage collector then deletes its
    /// children, and a sweep deletes what only they used.
    async fn finalize(&self, stored: &Cached<Stored>) -> anyhow::Result<()> {
        let key = &stored.target.key;
        let prefix = accessor_of(key).old_server_prefix(key);
        let config = self.config.current()?;
        for gateway in config.iter().flat_map(|config| config.istio.all()) {
            let cache = &self.gateways.cache;
            let is_old = |server: &Server| is_old_server(&server.port.name, &prefix);
            if cache.named(&gateway.key)?.is_some_and(|cached| cached.servers.iter().any(is_old))
                && let Some(Live { metadata, spec }) = cache.fetch_as(&gateway.key).await?
            {
                let patch =
                    json!({"spec": {"servers": without_old_servers(&prefix, &spec["servers"])}});
                self.writer.apply(cache, Change::Patch(metadata.target(), patch)).await?;
            }
        }
        self.note_uses_of(key)?;
        let dropped = self.drop_finalizer(stored.target.clone(), &stored.finalizers).await;
        if let Err(error) = &dropped
            && let Some(rejection) = Rejection::of(error)
        {
            self.writer
                .raise_event(
                    self.ingresses.of(key),
                    &stored.target,
                    &Warning::new("InternalError", rejection.to_string()),
                )
                .await;
        }
        dropped
    }

    /// Cleans up an Ingress that has moved to another class. Other classes' controllers use the
    /// same finalizer, so it is removed only from an Ingress that we served. They then add it
    /// again.
    async fn disown(&self, key: &ObjectKey) -> anyhow::Result<()> {
        let routes = self.virtual_services.cache.list(&children_of(key))?;
        if routes.is_empty() && !self.claims.contains(key) {
            return Ok(());
        }
        let live = self.ingresses.of(key).fetch_as::<Live>(key).await?;
        let Some(live) =
            live.map(|live| live.metadata).filter(|live| Stored::index(live).is_empty())
        else {
            return Ok(());
        };
        // The routes go last: after a crash they are the proof that the Ingress was ours.
        self.drop_finalizer(live.target(), &live.finalizers).await?;
        self.gateways.delete(deletes(&self.gateways.cache.list(&children_of(key))?, &[])).await?;
        self.virtual_services.delete(deletes(&routes, &[])).await
    }

    async fn drop_finalizer(
        &self,
        ingress: ObjectVersion,
        finalizers: &[String],
    ) -> anyhow::Result<()> {
        let (cache, ours) =
            (self.ingresses.of(&ingress.key), accessor_of(&ingress.key).finalizer());
        if let Some(change) = Change::finalizer(&ingress, finalizers, ours, false) {
            self.writer.apply(cache, change).await?;
        }
        Ok(())
    }
}
