//! What this cluster exports, worked out from its own objects without any call to Cloud Map.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use mc_core::locality::ClusterAffinity;
use mc_core::model::{Identity, ServiceType};
use mc_core::selector::Selector;
use mc_core::{ObjectKey, labels};
use mc_runtime::cache::{Cache, Cached, Meta, Watch};
use mc_runtime::{Kind, Runtime};
use parking_lot::Mutex;
use serde::Deserialize;

use super::Options;
use super::desired::DesiredExport;
use super::watched::{Export, Exportable, Service, Slice};
use crate::format::{Audience, Instance, InstanceId, Instances};
use crate::labels::MANAGER;

pub(crate) struct Local {
    pub(super) exports: Cache<Export>,
    services: Cache<Service>,
    slices: Cache<Slice>,
    options: Options,
}

#[derive(Deserialize)]
struct WithMeta {
    metadata: Meta,
}

impl Local {
    pub(super) fn watch(runtime: &mut Runtime, options: &Options) -> Self {
        let exports = Export::watch(runtime);
        let services = Watch::all("exported-services", Kind::built_in::<core::Service>());
        let services = runtime.dependent_cache(&exports, services);
        // What we import is never exported again.
        let slices = Watch::all("exported-slices", Kind::built_in::<EndpointSlice>())
            .label_selector(format!("{}!={MANAGER}", labels::MANAGED_BY));
        let slices = runtime.dependent_cache(&exports, slices);
        Self { exports, services, slices, options: options.clone() }
    }

    /// Calls `enqueue` with each export that changes, or whose Service or pods do.
    pub(crate) fn on_change(&self, enqueue: impl Fn(&ObjectKey) + Clone + Send + Sync + 'static) {
        self.exports.on_change(enqueue.clone());
        self.services.on_change(enqueue.clone());
        self.slices.on_change(enqueue);
    }

    /// Calls `enqueue` with each key that joins or leaves [`Local::exported`].
    pub(crate) fn on_exported_change(&self, enqueue: impl Fn(&ObjectKey) + Send + Sync + 'static) {
        let (exports, known) = (self.exports.clone(), Mutex::new(BTreeSet::new()));
        self.exports.on_change(move |key| {
            let is_news = match is_exported(&exports, key) {
                true => known.lock().insert(key.clone()),
                false => known.lock().remove(key),
            };
            if is_news {
                enqueue(key);
            }
        });
    }

    /// The exports that should be in Cloud Map.
    pub(crate) fn exported(&self) -> Vec<ObjectKey> {
        let mut keys = self.exports.keys();
        keys.retain(|key| is_exported(&self.exports, key));
        keys
    }

    /// The record and the endpoints of `key`; none if this cluster does not export it.
    pub(crate) async fn instances(
        &self,
        identity: &Identity,
        key: &ObjectKey,
    ) -> anyhow::Result<Instances> {
        let export = self.exports.get(key)?.filter(|export| !export.deleting);
        let Some(export) = export else { return Ok(Instances::new()) };
        let service = match self.is_selected(&export).await? {
            true => self.service(key).await?,
            false => None,
        };
        let Some(Service::Exportable(service)) = service else { return Ok(Instances::new()) };
        let DesiredExport { record, endpoints, .. } =
            self.desired_export(identity, &export, &service).await?;
        let record = (InstanceId::Record(record.id()), Instance::Record(record));
        let instance = |(id, endpoint)| (id, Instance::Endpoint(endpoint, Audience::Everyone));
        Ok(endpoints.into_iter().map(instance).chain([record]).collect())
    }

    /// The affinity that this cluster's export of `key` asks for.
    pub(crate) fn affinity(&self, key: &ObjectKey) -> ClusterAffinity {
        self.exports.get(key).ok().flatten().map(|it| it.affinity.clone()).unwrap_or_default()
    }

    /// Whether the Service's own slices stand for this cluster in the import of `key`; see
    /// [`DnsLabels`](super::DnsLabels).
    pub(crate) fn has_dns_labels(&self, key: &ObjectKey) -> bool {
        let slices = self.slices.list(key).unwrap_or_default();
        !slices.is_empty() && slices.iter().all(|slice| slice.has_dns_labels)
    }

    /// Whether the Service `key` has a ready endpoint that an export would carry.
    pub(super) fn has_ready(&self, key: &ObjectKey) -> bool {
        let is_portless = matches!(self.services.get(key), Ok(Some(it)) if matches!(&it.value, Service::Exportable(it) if it.ports.is_empty()));
        let slices = self.slices.list(key).unwrap_or_default();
        let contents = slices.iter().filter_map(|slice| slice.content.as_ref());
        contents
            .filter(|it| is_portless || !it.ports.is_empty())
            .flat_map(|it| &it.backends)
            .any(|it| it.ready)
    }

    /// The Service `key`, if it is exported and should have those labels.
    pub(super) async fn answering_for_itself(
        &self,
        key: &ObjectKey,
    ) -> anyhow::Result<Option<Arc<Cached<Service>>>> {
        let Some(export) = self.exports.get(key)?.filter(|export| !export.deleting) else {
            return Ok(None);
        };
        self.services.load(key, None).await?;
        let service = self.services.get(key)?.filter(|service| {
            matches!(&service.value, Service::Exportable(it) if it.takes_dns_labels && it.service_type == ServiceType::Headless)
        });
        Ok(if service.is_some() && self.is_selected(&export).await? { service } else { None })
    }

    pub(super) async fn is_selected(&self, export: &Cached<Export>) -> anyhow::Result<bool> {
        let selector = &self.options.export_selector;
        Ok(match &export.labels {
            Some(labels) => selector.matches(labels),
            None if *selector == Selector::default() => true,
            None => {
                let live: Option<WithMeta> = self.exports.fetch_as(&export.target.key).await?;
                live.is_some_and(|live| selector.matches(&live.metadata.labels))
            }
        })
    }

    pub(super) async fn service(&self, key: &ObjectKey) -> anyhow::Result<Option<Service>> {
        self.services.load(key, None).await?;
        Ok(self.services.get(key)?.map(|service| service.value.clone()))
    }

    pub(super) async fn desired_export(
        &self,
        identity: &Identity,
        export: &Cached<Export>,
        service: &Exportable,
    ) -> anyhow::Result<DesiredExport> {
        let key = &export.target.key;
        self.slices.load(key, Some(labels::SERVICE_NAME)).await?;
        let slices = self.slices.list(key)?;
        let slices = Vec::from_iter(slices.iter().filter_map(|slice| slice.content.as_ref()));
        Ok(DesiredExport::new(identity, export, service, &slices, self.options.publish_ready_only))
    }
}

/// Whether `key` may have instances in Cloud Map. The finalizer is added before the first instance,
/// and an export that cannot be decoded counts as exported.
fn is_exported(exports: &Cache<Export>, key: &ObjectKey) -> bool {
    let is_live = |export: &Export| export.has_finalizer() && !export.deleting;
    exports.get(key).map_or(true, |export| export.is_some_and(|export| is_live(&export)))
}
