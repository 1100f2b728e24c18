//! An imported Service: `antrea-mc-<name>`, its EndpointSlices, and the ServiceImport `<name>`.

use antrea_mc_api::exchange::{IMPORT_PREFIX, Payload, Sort};
use antrea_mc_api::subsets::{Subsets, ports_json};
use mc_core::model::Port;
use mc_core::slices::{Backend, EndpointSlicePlan, SliceContent};
use mc_core::{ObjectKey, labels, names};
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::watched::{MANAGER, Service, ServiceImport};
use super::{IMPORTED_SERVICE, Run, SKIP_MIRROR};

impl Run<'_> {
    pub(super) async fn service(&self, exported: &ObjectKey) -> anyhow::Result<()> {
        let imported = &self.member.imported;
        let live = imported.services.get(&self.key)?;
        let Some(import) = self.import(Sort::Service) else {
            self.remove(&imported.service_imports, |import| is_ours(import, live.as_deref()))
                .await?;
            self.remove(&imported.slices, |slice| slice.is_ours).await?;
            self.remove(&imported.endpoints, |endpoints| endpoints.is_ours).await?;
            return self.remove(&imported.services, |service| service.is_ours).await;
        };
        let key = exported.sibling(format!("{IMPORT_PREFIX}{}", exported.name));
        let ports = match &import.payload {
            Ok(Payload::Ports(ports)) if names::is_dns_label(&key.name) => ports,
            other => {
                return self
                    .skip(
                        import,
                        other.as_ref().err().map_or("its name is too long", String::as_str),
                    )
                    .await;
            }
        };
        if self
            .member
            .namespaces
            .get(&ObjectKey::cluster_scoped(&key.namespace))?
            .is_none_or(|namespace| namespace.is_deleting)
        {
            return Ok(());
        }
        if live.as_ref().is_some_and(|live| !live.is_ours)
            || imported.endpoints.get(&self.key)?.is_some_and(|live| !live.is_ours)
        {
            self.remove(&imported.slices, |slice| slice.is_ours).await?;
            return self
                .skip(import, &format!("it has a Service or Endpoints {key} of its own"))
                .await;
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
        let Some(service) = written.as_ref().or(live.as_deref()) else { return Ok(()) };

        match self.import(Sort::Endpoints).map(|import| (import, &import.payload)) {
            Some((import, Err(why))) => self.skip(import, why).await?,
            Some((_, Ok(Payload::Endpoints(subsets)))) => self.slices(service, subsets).await?,
            _ => self.slices(service, &Subsets::default()).await?,
        }
        let spec = json!({"type": "ClusterSetIP", "ips": [service.ip], "ports": spec["ports"]});
        let change = match imported.service_imports.get(&self.key)? {
            None => Change::Create(marked("ServiceImport", exported, &spec)),
            Some(live) if !is_ours(&live, Some(service)) => {
                return self.skip(import, &format!("another controller has the ServiceImport {exported}, so there is only the Service {key}")).await;
            }
            Some(live)
                if live.is_marked
                    && !live.is_headless
                    && live.ips == [&*service.ip]
                    && live.ports == *ports =>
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

    async fn slices(&self, service: &Cached<Service>, subsets: &Subsets) -> anyhow::Result<()> {
        let imported = &self.member.imported;
        let (mut live, mut orphans) = (imported.slices.list(&self.key)?, Vec::new());
        live.retain(|slice| slice.is_ours);
        // Those of a Service that has been made again are the garbage collector's.
        orphans.extend(live.extract_if(.., |slice| slice.owner_uid != service.target.uid));
        let current = live
            .iter()
            .filter_map(|slice| Some((slice.target.key.name.as_str(), slice.content.as_ref()?)));
        let changes = EndpointSlicePlan::new(current, &backends(subsets)).changes();

        for content in &changes.create {
            self.write(&imported.slices, Change::Create(new_slice(service, content))).await?;
        }
        for slice in &live {
            if let Some((_, content)) =
                changes.update.iter().find(|(name, _)| *name == slice.target.key.name)
            {
                let new = new_slice(service, content);
                self.write(
                    &imported.slices,
                    Change::Patch(
                        slice.target.clone(),
                        json!({"ports": new["ports"], "endpoints": new["endpoints"]}),
                    ),
                )
                .await?;
            }
        }
        for slice in live
            .iter()
            .filter(|slice| changes.delete.contains(&slice.target.key.name))
            .chain(&orphans)
        {
            self.write(&imported.slices, Change::Delete(slice.target.clone())).await?;
        }
        // Only now that ours are there may the mirrors of Antrea's Endpoints go. Its addresses go
        // too, so that any which it has later are Antrea's own, and current.
        let old = imported.endpoints.get(&self.key)?.filter(|old| old.is_mirrored || !old.is_empty);
        let Some(old) = old else { return Ok(()) };
        let patch = json!({"metadata": {"labels": {SKIP_MIRROR: "true"}}, "subsets": null});
        self.write(&imported.endpoints, Change::Patch(old.target.clone(), patch)).await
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

fn backends(subsets: &Subsets) -> Vec<(Backend, Port)> {
    let pairs = subsets.iter().flat_map(|(ports, ips)| {
        ips.iter().flat_map(move |ip| ports.iter().map(move |port| (ip, port)))
    });
    pairs
        .filter_map(|(ip, port)| Some((Backend::ready(ip.to_string().parse().ok()?), port.clone())))
        .collect()
}

fn new_slice(service: &Cached<Service>, content: &SliceContent) -> Value {
    let ObjectKey { namespace, name } = &service.target.key;
    let mut slice = json!(content.to_slice(Default::default(), None));
    slice["metadata"] = json!({
        "namespace": namespace,
        "generateName": format!("{name}-"),
        "labels": {labels::SERVICE_NAME: name, labels::MANAGED_BY: MANAGER},
        "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": service.target.uid, "controller": true}],
    });
    slice
}
