//! An Ingress that is being deleted, or has gone to another class.

use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{CacheError, Cached, Meta, ObjectVersion};
use mc_runtime::writer::{Change, Rejection};
use serde::Deserialize;
use serde_json::{Value, json};

use super::serve::Reads;
use super::watched::class_of;
use super::{Controller, Stored, children_of};
use crate::api::{Class, accessor_of};
use crate::children::{Server, deletes};
use crate::compat::{is_old_server, without_old_servers};
use crate::gateway_api::listeners::Wanted;

#[derive(Deserialize)]
struct Live {
    metadata: Meta,
    #[serde(default)]
    spec: Value,
}

impl Controller {
    /// Whether the controller that has the Leases of the Ingress's class has yet to serve it. Until
    /// then it keeps the routes of the class that it has come from.
    pub(super) fn awaits_other_controller(
        &self,
        stored: &Cached<Stored>,
    ) -> Result<bool, CacheError> {
        let is_served = self.has_routes(&stored.target.key, stored.class)?
            && stored.status.is_ready_at(stored.generation);
        Ok(self.outputs.kinds.exist_for(stored.class) && !is_served)
    }

    /// Cleans up after an Ingress. `stored` is `None` if it is gone, or no longer of a class that we serve.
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
        let has_routes = self.has_routes(key, Class::GatewayApi)?;
        // Its routes may linger, and must not keep its listeners.
        let is_leaving = stored.is_some() || self.claims.contains(key);
        if is_leaving || !has_routes {
            self.listeners.set(key, has_routes.then(Wanted::default));
        }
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
        self.delete_grants_elsewhere(key).await?;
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
        let mut served_as = Vec::new();
        for class in Class::ALL {
            let is_ours = self.has_routes(key, class)? && self.outputs.serves(class);
            served_as.extend(is_ours.then_some(class));
        }
        let has_grants = self.outputs.serves(Class::GatewayApi)
            && self.gateway_api.grants.cache.has(&children_of(key));
        if served_as.is_empty() && !has_grants && !self.claims.contains(key) {
            return Ok(());
        }
        let Some(Live { metadata: live, .. }) = self.ingresses.of(key).fetch_as(key).await? else {
            return self.delete_grants_elsewhere(key).await;
        };
        let class = class_of(&live);
        served_as.retain(|earlier| class != Some(*earlier));
        if class.is_some_and(|class| served_as.is_empty() || self.outputs.serves(class)) {
            return Ok(());
        }
        // The routes go last: after a crash they are the proof that the Ingress was ours.
        self.drop_finalizer(live.target(), &live.finalizers).await?;
        for earlier in Class::ALL.into_iter().filter(|earlier| class != Some(*earlier)) {
            self.remove_children(key, earlier).await?;
        }
        Ok(())
    }

    pub(super) fn has_routes(&self, key: &ObjectKey, class: Class) -> Result<bool, CacheError> {
        Ok(match class {
            Class::Istio => !self.virtual_services.cache.list(&children_of(key))?.is_empty(),
            Class::GatewayApi => !self.gateway_api.routes.cache.list(&children_of(key))?.is_empty(),
        })
    }

    /// Deletes what an Ingress had under a `class` that it has left.
    pub(super) async fn remove_children(
        &self,
        key: &ObjectKey,
        class: Class,
    ) -> anyhow::Result<()> {
        let owner = children_of(key);
        if class == Class::GatewayApi {
            for children in self.gateway_api.children() {
                children.delete(deletes(&children.cache.list(&owner)?, &[])).await?;
            }
            self.listeners.set(key, None);
            return Ok(());
        }
        if self.claims.contains(key) && self.claims.set(key, Some(Vec::new())) {
            self.request_sweep();
        }
        self.gateways.delete(deletes(&self.gateways.cache.list(&owner)?, &[])).await?;
        self.virtual_services.delete(deletes(&self.virtual_services.cache.list(&owner)?, &[])).await
    }

    /// The garbage collector deletes only the grants in the Ingress's own namespace.
    async fn delete_grants_elsewhere(&self, key: &ObjectKey) -> anyhow::Result<()> {
        let mut grants = self.gateway_api.grants.cache.list(&children_of(key))?;
        grants.retain(|grant| !grant.has_owner);
        self.gateway_api.grants.delete(deletes(&grants, &[])).await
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
