//! Reads and writes a cluster's objects as JSON. The tests use none of the operators' types,
//! so that what they check is the wire format.
//!
//! An object is named `namespace/name`, or just `name` if it is cluster-scoped.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use axum::http::Method;
use futures::{Stream, StreamExt, TryStreamExt};
use kube::Client;
use kube::Resource;
use kube::api::{
    DeleteParams, EvictParams, GetParams, ListParams, Patch, PatchParams, PostParams, WatchEvent,
    WatchParams,
};
use kube::core::{ApiResource, DynamicObject, GroupVersionKind, Request};
use serde_json::{Value, json};

use crate::cluster::client_config;
use crate::{Cluster, eventually, until_eq};

/// An API version and a kind.
#[derive(Clone, Copy, Debug)]
pub struct Kind<'a>(pub &'a str, pub &'a str);

/// The kinds that tests read.
#[expect(missing_docs, reason = "each is the kind of its name")]
pub mod kinds {
    use super::Kind;

    pub const ARTIFACT_SET: Kind = Kind("kubean.io/v1alpha1", "LocalArtifactSet");
    pub const CLUSTER_PROPERTY: Kind = Kind("about.k8s.io/v1alpha1", "ClusterProperty");
    pub const CLUSTER_ROLE: Kind = Kind("rbac.authorization.k8s.io/v1", "ClusterRole");
    pub const CLUSTER_INGRESS: Kind =
        Kind("networking.internal.knative.dev/v1alpha1", "ClusterIngress");
    pub const CONFIG_MAP: Kind = Kind("v1", "ConfigMap");
    pub const CRD: Kind = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition");
    pub const DEPLOYMENT: Kind = Kind("apps/v1", "Deployment");
    pub const DESTINATION_RULE: Kind = Kind("networking.istio.io/v1beta1", "DestinationRule");
    pub const ENDPOINTS: Kind = Kind("v1", "Endpoints");
    pub const EVENT: Kind = Kind("events.k8s.io/v1", "Event");
    pub const EXPORT: Kind = Kind("multicluster.x-k8s.io/v1alpha1", "ServiceExport");
    pub const EXPORT_V1BETA1: Kind = Kind("multicluster.x-k8s.io/v1beta1", "ServiceExport");
    pub const GATEWAY: Kind = Kind("networking.istio.io/v1beta1", "Gateway");
    pub const IMPORT_V1BETA1: Kind = Kind("multicluster.x-k8s.io/v1beta1", "ServiceImport");
    pub const IMPORT: Kind = Kind("multicluster.x-k8s.io/v1alpha1", "ServiceImport");
    pub const INGRESS: Kind = Kind("networking.internal.knative.dev/v1alpha1", "Ingress");
    pub const LEASE: Kind = Kind("coordination.k8s.io/v1", "Lease");
    pub const LEGACY_MANIFEST: Kind = Kind("kubean.io/v1alpha1", "KubeanInfoManifest");
    pub const LEGACY_SET: Kind = Kind("kubean.io/v1alpha1", "KuBeanOfflineVersion");
    pub const MANIFEST: Kind = Kind("kubean.io/v1alpha1", "Manifest");
    pub const MUTATING_WEBHOOKS: Kind =
        Kind("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
    pub const NAMESPACE: Kind = Kind("v1", "Namespace");
    pub const NODE: Kind = Kind("v1", "Node");
    pub const POD: Kind = Kind("v1", "Pod");
    pub const SECRET: Kind = Kind("v1", "Secret");
    pub const SERVERLESS_SERVICE: Kind =
        Kind("networking.internal.knative.dev/v1alpha1", "ServerlessService");
    pub const SERVICE: Kind = Kind("v1", "Service");
    pub const SERVICE_ACCOUNT: Kind = Kind("v1", "ServiceAccount");
    pub const SLICE: Kind = Kind("discovery.k8s.io/v1", "EndpointSlice");
    pub const VALIDATING_WEBHOOKS: Kind =
        Kind("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration");
    pub const VIRTUAL_CLUSTER: Kind = Kind("tenancy.x-k8s.io/v1alpha1", "VirtualCluster");
    pub const VIRTUAL_SERVICE: Kind = Kind("networking.istio.io/v1beta1", "VirtualService");
}

impl Kind<'_> {
    /// An object of this kind named `key`, with the other top-level `fields`.
    pub fn object(self, key: &str, mut fields: Value) -> Value {
        let (namespace, name) = split(key);
        fields["apiVersion"] = self.0.into();
        fields["kind"] = self.1.into();
        fields["metadata"]["name"] = name.into();
        if let Some(namespace) = namespace {
            fields["metadata"]["namespace"] = namespace.into();
        }
        fields
    }

    pub(crate) fn resource(self) -> ApiResource {
        let (group, version) = self.0.rsplit_once('/').unwrap_or(("", self.0));
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, self.1))
    }

    pub(crate) fn requests(self, namespace: Option<&str>) -> Request {
        Request::new(DynamicObject::url_path(
            &self.resource(),
            namespace.filter(|name| !name.is_empty()),
        ))
    }
}

/// The objects in a YAML file.
pub fn documents(path: &Path) -> Result<Vec<Value>> {
    let yaml =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(serde_saphyr::from_multiple(&yaml)?)
}

fn split(key: &str) -> (Option<&str>, &str) {
    key.split_once('/').map_or((None, key), |(namespace, name)| (Some(namespace), name))
}

impl Cluster {
    /// Creates or updates `object`, by server-side apply.
    pub async fn apply(&self, object: &Value) -> Result<Value> {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
        let required =
            |pointer| text(pointer).with_context(|| format!("{object} has no {pointer}"));
        let kind = Kind(required("/apiVersion")?, required("/kind")?);
        let (params, patch) = (PatchParams::apply("testbed").force(), Patch::Apply(object));
        let requests = kind.requests(text("/metadata/namespace"));
        Ok(self
            .client
            .request(requests.patch(required("/metadata/name")?, &params, &patch)?)
            .await?)
    }

    /// Creates a namespace.
    pub async fn add_namespace(&self, name: &str) -> Result<()> {
        self.apply(&kinds::NAMESPACE.object(name, json!({}))).await.map(drop)
    }

    /// Creates or updates a CRD, and waits until its kind is served.
    pub async fn add_crd(&self, crd: &Value) -> Result<()> {
        let applied = self.apply(crd).await?;
        let text = |pointer| applied.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let path = format!("/apis/{}/{}", text("/spec/group"), text("/spec/versions/0/name"));
        let plural = text("/spec/names/plural");
        eventually(&format!("{path}/{plural}"), async || {
            // A kind's first list can hang until the server's own timeout, which is as long as ours.
            tokio::time::timeout(
                std::time::Duration::from_secs(10),
                self.text(&format!("{path}/{plural}")),
            )
            .await??;
            // Operators find a kind by discovery, which can lag behind.
            let is_listed = self.text(&path).await?.contains(&format!(r#""name":"{plural}""#));
            ensure!(is_listed, "discovery lacks it");
            Ok(())
        })
        .await
    }

    /// The object, which must exist.
    pub async fn get(&self, kind: Kind<'_>, key: &str) -> Result<Value> {
        self.find(kind, key).await?.with_context(|| format!("there is no {} {key}", kind.1))
    }

    /// Whether the object exists.
    pub async fn has(&self, kind: Kind<'_>, key: &str) -> Result<bool> {
        Ok(self.find(kind, key).await?.is_some())
    }

    /// The objects in `namespace` that match a label `selector`. Either may be empty, for all.
    pub async fn list(
        &self,
        kind: Kind<'_>,
        namespace: &str,
        selector: &str,
    ) -> Result<Vec<Value>> {
        let request =
            kind.requests(Some(namespace)).list(&ListParams::default().labels(selector))?;
        let mut list: Value = self.client.request(request).await?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    /// Streams the matching objects as they are now, and again whenever one is created or changed.
    pub async fn watch(
        &self,
        kind: Kind<'_>,
        namespace: &str,
        selector: &str,
    ) -> Result<impl Stream<Item = Result<Value>> + use<>> {
        let request =
            kind.requests(Some(namespace)).watch(&WatchParams::default().labels(selector), "0")?;
        let events = self.client.request_events::<Value>(request).await?;
        Ok(events.map(|event| anyhow::Ok(event?)).try_filter_map(async |event| match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => Ok(Some(object)),
            WatchEvent::Error(status) => bail!("the watch failed: {}", status.message),
            _ => Ok(None),
        }))
    }

    /// Applies a merge patch.
    pub async fn patch(&self, kind: Kind<'_>, key: &str, patch: Value) -> Result<Value> {
        let (namespace, name) = split(key);
        let request =
            kind.requests(namespace).patch(name, &PatchParams::default(), &Patch::Merge(patch))?;
        Ok(self.client.request(request).await?)
    }

    /// Applies a merge patch to the status subresource.
    pub async fn patch_status(&self, kind: Kind<'_>, key: &str, status: Value) -> Result<Value> {
        self.patch_through(kind, key, "status", json!({"status": status})).await
    }

    /// Applies a merge patch to any subresource.
    pub async fn patch_through(
        &self,
        kind: Kind<'_>,
        key: &str,
        subresource: &str,
        patch: Value,
    ) -> Result<Value> {
        let ((namespace, name), patch) = (split(key), Patch::Merge(patch));
        let request = kind.requests(namespace).patch_subresource(
            subresource,
            name,
            &PatchParams::default(),
            &patch,
        )?;
        Ok(self.client.request(request).await?)
    }

    /// Deletes the object, without waiting for its finalizers.
    pub async fn delete(&self, kind: Kind<'_>, key: &str) -> Result<()> {
        let (namespace, name) = split(key);
        let request = kind.requests(namespace).delete(name, &DeleteParams::default())?;
        Ok(self.client.request_text(request).await.map(drop)?)
    }

    /// Deletes the object with a grace period of `seconds`.
    pub async fn delete_within(&self, kind: Kind<'_>, key: &str, seconds: u32) -> Result<()> {
        let (namespace, name) = split(key);
        let request = kind
            .requests(namespace)
            .delete(name, &DeleteParams::default().grace_period(seconds))?;
        Ok(self.client.request_text(request).await.map(drop)?)
    }

    /// Sends `body` to the object's `subresource`, and returns the reply.
    pub async fn post(
        &self,
        kind: Kind<'_>,
        key: &str,
        subresource: &str,
        body: &Value,
    ) -> Result<Value> {
        let ((namespace, name), body) = (split(key), body.to_string().into_bytes());
        let request = kind.requests(namespace).create_subresource(
            subresource,
            name,
            &PostParams::default(),
            body,
        )?;
        Ok(self.client.request(request).await?)
    }

    /// Asks once for a pod's eviction.
    pub async fn evict(&self, key: &str) -> Result<()> {
        let (namespace, name) = split(key);
        let request = kinds::POD.requests(namespace).evict(name, &EvictParams::default())?;
        let mut config = client_config(self.kubeconfig()).await?;
        // A budget refuses with 429, which kube would retry for minutes.
        config.default_retry = false;
        Ok(Client::try_from(config)?.request_text(request).await.map(drop)?)
    }

    /// Waits until the object has `expected` at a JSON `pointer`; null for nothing.
    pub async fn await_field(
        &self,
        kind: Kind<'_>,
        key: &str,
        pointer: &str,
        expected: impl Into<Value>,
    ) -> Result<()> {
        let field = async || Ok(json!(self.get(kind, key).await?.pointer(pointer)));
        until_eq(&format!("{pointer} of {} {key} in {}", kind.1, self.name), expected.into(), field)
            .await
    }

    /// Waits until the object exists, and returns it.
    pub async fn await_object(&self, kind: Kind<'_>, key: &str) -> Result<Value> {
        eventually(&format!("{} {key} in {}", kind.1, self.name), async || {
            self.get(kind, key).await
        })
        .await
    }

    /// Waits until the object does not exist.
    pub async fn await_absence(&self, kind: Kind<'_>, key: &str) -> Result<()> {
        until_eq(&format!("the end of {} {key} in {}", kind.1, self.name), false, async || {
            self.has(kind, key).await
        })
        .await
    }

    /// Waits for a Warning Event in `namespace` whose note has `words`.
    pub async fn await_warning(&self, namespace: &str, words: &str) -> Result<()> {
        eventually(&format!("a Warning with {words:?}"), async || {
            let events = self.list(kinds::EVENT, namespace, "").await?;
            let warnings = events.iter().filter(|event| event["type"] == "Warning");
            let notes = Vec::from_iter(warnings.flat_map(|event| event["note"].as_str()));
            ensure!(notes.iter().any(|note| note.contains(words)), "there are {notes:?}");
            Ok(())
        })
        .await
    }

    pub(crate) async fn text(&self, path: &str) -> Result<String> {
        Ok(self.client.request_text(axum::http::Request::get(path).body(Vec::new())?).await?)
    }

    /// Sends JSON as it stands, and leaves the reply unparsed. A patch is a merge patch, unless
    /// its `uri` makes it an apply.
    pub(crate) async fn call(&self, method: Method, uri: &str, body: String) -> Result<String> {
        let format = match method {
            Method::PATCH if uri.contains("force=true") => "application/apply-patch+yaml",
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request =
            axum::http::Request::builder().method(method).uri(uri).header("content-type", format);
        Ok(self.client.request_text(request.body(body.into_bytes())?).await?)
    }

    pub(crate) async fn find(&self, kind: Kind<'_>, key: &str) -> Result<Option<Value>> {
        let (namespace, name) = split(key);
        match self.client.request(kind.requests(namespace).get(name, &GetParams::default())?).await
        {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            found => Ok(Some(found?)),
        }
    }
}
