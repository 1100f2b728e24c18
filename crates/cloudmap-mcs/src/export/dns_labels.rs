//! Lets the slices of an exported headless Service answer for `clusterset.local` themselves.
//!
//! CoreDNS gives a pod a PTR name for each slice that lists it, so a copy of this cluster's own
//! slices would change what a reverse lookup returns. Kubernetes copies a Service's labels to its
//! slices, and with the two labels of the MCS API those need no copy.

use k8s_openapi::api::core::v1::Service;
use mc_core::model::ClusterId;
use mc_core::{ObjectKey, labels};
use mc_runtime::cache::{Cache, Meta, ObjectVersion, Projection, Watch};
use mc_runtime::writer::{Change, Writer};
use mc_runtime::{Kind, Runtime};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::labels::DNS_LABELS;

/// The Services that have the labels from us.
pub(crate) struct DnsLabels(Cache<Labelled>);

/// The cluster that a Service's labels name, if both labels are whole.
#[derive(Clone, PartialEq)]
struct Labelled(Option<String>);

impl DnsLabels {
    pub(crate) fn watch(runtime: &mut Runtime) -> Self {
        let services = Watch::all("labelled-services", Kind::built_in::<Service>());
        Self(runtime.cache(services.label_selector(DNS_LABELS).metadata_only()))
    }

    pub(super) fn on_change(&self, enqueue: impl Fn(&ObjectKey) + Send + Sync + 'static) {
        self.0.on_change(enqueue);
    }

    /// Labels the `wanted` Service for its cluster, or without one takes the labels off `key`.
    pub(super) async fn set(
        &self,
        writer: &Writer,
        key: &ObjectKey,
        wanted: Option<(&ObjectVersion, &ClusterId)>,
    ) -> anyhow::Result<()> {
        let (current, cluster) = (self.0.get(key)?, wanted.map(|(_, cluster)| cluster.as_str()));
        let target = match (&current, wanted) {
            (Some(current), _) if cluster.is_none() || current.0.as_deref() != cluster => {
                &current.target
            }
            (None, Some((service, _))) => service,
            _ => return Ok(()),
        };
        let labels = json!({
            DNS_LABELS: cluster.and(Some("true")),
            labels::IMPORT_NAME: cluster.and(Some(&key.name)),
            labels::SOURCE_CLUSTER: cluster,
        });
        let patch = json!({"metadata": {"labels": labels}});
        writer.apply(&self.0, Change::Patch(target.clone(), patch)).await.map(drop)
    }

    pub(crate) async fn remove_all(&self, writer: &Writer) -> anyhow::Result<()> {
        for key in self.0.keys() {
            self.set(writer, &key, None).await?;
        }
        Ok(())
    }
}

impl Projection for Labelled {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        Vec::from_iter(meta.labels.contains_key(DNS_LABELS).then(|| meta.key()))
    }

    fn project(mut meta: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        let is_named = meta.labels.get(labels::IMPORT_NAME) == Some(&meta.name);
        Ok(Self(meta.labels.remove(labels::SOURCE_CLUSTER).filter(|_| is_named)))
    }
}
