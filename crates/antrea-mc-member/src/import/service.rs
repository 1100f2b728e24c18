//! An imported Service: `antrea-mc-<name>`, its EndpointSlices, and the ServiceImport `<name>`.

use antrea_mc_api::exchange::{IMPORT_PREFIX, Payload, ResourceKind};
use antrea_mc_api::subsets::{Subsets, ports_json};
use mc_core::model::Port;
use mc_core::{ObjectKey, names};
use mc_runtime::cache::Cached;
use mc_runtime::queue::Action;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::Reconciliation;
use crate::watched::{IMPORTED_SERVICE, Import};
use crate::watched::{Service, ServiceImport};

impl Reconciliation<'_> {
    pub(super) async fn service(&self, exported: &ObjectKey) -> anyhow::Result<Action> {
        let imported = &self.member.imported;
        let live = imported.services.get(&self.key)?;
        let Some(import) = self.import(ResourceKind::Service) else {
            self.remove(&imported.service_imports, |import| is_ours(import, live.as_deref()))
                .await?;
            self.remove(&imported.slices, |slice| slice.is_ours).await?;
            self.remove(&imported.endpoints, |endpoints| endpoints.is_ours).await?;
            self.remove(&imported.services, |service| service.is_ours).await?;
            return Ok(Action::AwaitChange);
        };
        let key = exported.sibling(format!("{IMPORT_PREFIX}{}", exported.name));
        let ports = match &import.payload {
            Ok(Payload::Ports(ports)) if names::is_dns_label(&key.name) => ports,
            other => {
                let why = other.as_ref().err().map_or("its name is too long", String::as_str);
                self.skip(import, why).await?;
                return Ok(Action::AwaitChange);
            }
        };
        if self
            .member
            .namespaces
            .get(&ObjectKey::cluster_scoped(&key.namespace))?
            .is_none_or(|namespace| namespace.is_deleting)
        {
            return Ok(Action::AwaitChange);
        }
        if live.as_ref().is_some_and(|live| !live.is_ours)
            || imported.endpoints.get(&self.key)?.is_some_and(|live| !live.is_ours)
        {
            self.remove(&imported.slices, |slice| slice.is_ours).await?;
            self.skip(import, &format!("it has a Service or Endpoints {key} of its own")).await?;
            return Ok(Action::AwaitChange);
        }
        if live.is_none() || !imported.slices.has(&self.key) {
            self.await_heartbeat().await;
        }

        let spec = json!({"ports": ports_json(ports)});
        let change = match &live {
            None => Some(Change::Create(marked("Service", &key, &spec))),
            Some(live) if live.is_plain && live.ports == *ports => None,
            Some(live) => {
                let spec = json!({"type": "ClusterIP", "selector": null, "externalName": null, "ports": spec["ports"]});
                Some(Change::Patch(
                    live.target.clone(),
                    json!({"metadata": {"annotations": {IMPORTED_SERVICE: "true"}}, "spec": spec}),
                ))
            }
        };
        let written = match change {
            Some(change) => self.member.writer.apply(&imported.services, change).await?,
            None => None,
        };
        let Some(service) = written.as_ref().or(live.as_deref()) else {
            return Ok(Action::AwaitChange);
        };

        let next =
            match self.import(ResourceKind::Endpoints).map(|import| (import, &import.payload)) {
                Some((import, Err(why))) => {
                    self.skip(import, why).await.map(|()| Action::AwaitChange)?
                }
                Some((_, Ok(Payload::Endpoints(subsets)))) => {
                    self.slices(exported, service, subsets).await?
                }
                _ => self.slices(exported, service, &Subsets::default()).await?,
            };
        self.service_import(exported, import, service, ports).await.map(|()| next)
    }

    async fn service_import(
        &self,
        exported: &ObjectKey,
        import: &Cached<Import>,
        service: &Cached<Service>,
        ports: &[Port],
    ) -> anyhow::Result<()> {
        let imported = &self.member.imported;
        let spec = json!({"type": "ClusterSetIP", "ips": [service.ip], "ports": ports_json(ports)});
        let change = match imported.service_imports.get(&self.key)? {
            None => Change::Create(marked("ServiceImport", exported, &spec)),
            Some(live) if !is_ours(&live, Some(service)) => {
                let why = format!(
                    "another controller has the ServiceImport {exported}, so there is only the Service {}",
                    service.target.key
                );
                return self.skip(import, &why).await;
            }
            Some(live)
                if live.is_marked
                    && !live.is_headless
                    && live.ips == [&*service.ip]
                    && live.ports == ports =>
            {
                return Ok(());
            }
            Some(live) => Change::Patch(
                live.target.clone(),
                json!({"metadata": {"annotations": {IMPORTED_SERVICE: "true"}}, "spec": spec}),
            ),
        };
        self.write(&imported.service_imports, change).await
    }
}

/// One that Antrea's controller made is known by having the imported Service's address.
fn is_ours(import: &ServiceImport, service: Option<&Cached<Service>>) -> bool {
    import.is_marked
        || service.is_some_and(|service| service.is_ours && import.ips == [&*service.ip])
}

fn marked(kind: &str, key: &ObjectKey, spec: &Value) -> Value {
    json!({"kind": kind, "metadata": {"namespace": key.namespace, "name": key.name, "annotations": {IMPORTED_SERVICE: "true"}}, "spec": spec})
}
