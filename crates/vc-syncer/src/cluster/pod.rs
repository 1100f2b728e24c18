//! What the caches keep of a pod. Most of a spec is of no use once the pod runs.

use k8s_openapi::api::core::v1::LocalObjectReference;
use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, NameOr, Projection};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::conversion::keys;
use crate::conversion::names::TOKEN_SECRET;
use crate::conversion::pod::hosts;
use crate::json::Json;
use crate::kinds::pod::{HAS_SUPER_TOKEN, HAS_TENANT_TOKENS};
use crate::object::{AsObject, CachedObject, Fields};

/// A tenant's pod. The full spec is cached until the pod is bound, since the copy is made from it.
#[derive(Clone, PartialEq)]
pub(crate) struct CachedPod(CachedObject);

/// A pod's copy. The full spec is cached while it has scheduling gates.
#[derive(Clone, PartialEq)]
pub(crate) struct CachedPodCopy {
    object: CachedObject,
    placement: Option<Box<Placement>>,
    is_daemon: bool,
    pub is_drain_overdue: bool,
    has_tenant_tokens: bool,
    has_super_token: bool,
    /// Whether its hosts file is for other IPs than it has.
    pub awaits_hosts: bool,
}

/// What copies are indexed by, besides their names.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Placement {
    pub cluster_key: String,
    pub node: String,
}

impl Placement {
    /// The index key of all copies on `node`, those of DaemonSets included.
    pub(crate) fn of_any_tenant(node: &str) -> Self {
        Self { cluster_key: String::new(), node: node.to_owned() }
    }
}

#[derive(Deserialize)]
pub(crate) struct Body {
    spec: Box<RawValue>,
    status: Option<Box<RawValue>>,
}

/// The fields of a pod spec that can change, and the few others that the syncer reads.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    node_name: Option<String>,
    #[serde(default, borrow)]
    containers: Vec<Container<'a>>,
    #[serde(default, borrow, skip_serializing_if = "Vec::is_empty")]
    init_containers: Vec<Container<'a>>,
    #[serde(default, borrow, skip_serializing_if = "Vec::is_empty")]
    ephemeral_containers: Vec<Container<'a>>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    tolerations: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    readiness_gates: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing)]
    scheduling_gates: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing)]
    volumes: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    active_deadline_seconds: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    termination_grace_period_seconds: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    priority_class_name: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    runtime_class_name: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    service_account_name: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    host_network: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    resources: Option<&'a RawValue>,
}

#[derive(Deserialize, Serialize)]
struct Container<'a> {
    #[serde(borrow)]
    name: &'a RawValue,
    #[serde(borrow)]
    image: Option<&'a RawValue>,
    #[serde(borrow)]
    resources: Option<&'a RawValue>,
    #[serde(borrow, rename = "restartPolicy", skip_serializing_if = "Option::is_none")]
    restart_policy: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Volume {
    projected: Option<Projected>,
}

#[derive(Deserialize)]
struct Projected {
    sources: Option<Vec<Source>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Source {
    secret: Option<LocalObjectReference>,
    service_account_token: Option<IgnoredAny>,
}

fn shrink(
    meta: &Meta,
    body: &Body,
    spec: &Spec<'_>,
    is_full: bool,
) -> anyhow::Result<CachedObject> {
    let spec = if is_full { body.spec.clone() } else { to_raw_value(spec)? };
    let mut fields = Fields::from([("spec".to_owned(), spec)]);
    fields.extend(body.status.clone().map(|status| ("status".to_owned(), status)));
    CachedObject::new(meta, fields)
}

impl Projection for CachedPod {
    type Body = Body;
    type Index = ObjectKey;

    fn project(meta: Meta, body: Body) -> anyhow::Result<Self> {
        let spec: Spec<'_> = serde_json::from_str(body.spec.get())?;
        shrink(&meta, &body, &spec, spec.node_name.is_none()).map(Self)
    }

    fn weight(&self) -> usize {
        self.0.weight()
    }
}

impl Projection for CachedPodCopy {
    type Body = Body;
    type Index = NameOr<Placement>;

    fn project(mut meta: Meta, body: Body) -> anyhow::Result<Self> {
        let spec: Spec<'_> = serde_json::from_str(body.spec.get())?;
        let placement = meta.labels.get(keys::CLUSTER).zip(spec.node_name.as_ref());
        let owners = meta.annotations.get(keys::OWNERS);
        let is_daemon = owners.is_some_and(|owners| owners.contains(r#""kind":"DaemonSet""#));
        let placement = placement.map(|(cluster, node)| {
            Box::new(Placement { cluster_key: cluster.clone(), node: node.clone() })
        });
        let volumes: Vec<Volume> = serde_json::from_str(spec.volumes.map_or("[]", RawValue::get))?;
        let projected = volumes.iter().flat_map(|volume| &volume.projected);
        let sources = projected.flat_map(|volume| volume.sources.iter().flatten());
        let mut secrets = sources.clone().flat_map(|source| &source.secret);
        // These annotations are written once, and never read from the cache.
        meta.annotations.retain(|key, _| {
            ![keys::OWNERS, keys::NAMESPACE, keys::VC_NAME, keys::VC_NAMESPACE]
                .contains(&key.as_str())
        });
        let awaits_hosts = meta
            .annotations
            .get(keys::HOSTS)
            .is_some_and(|file| hosts::is_outdated(file, &json!(body.status)));
        Ok(Self {
            awaits_hosts,
            is_daemon,
            is_drain_overdue: meta.labels.contains_key(keys::DRAIN_OVERDUE),
            object: shrink(&meta, &body, &spec, spec.scheduling_gates.is_some())?,
            has_tenant_tokens: secrets.any(|secret| secret.name.starts_with(TOKEN_SECRET)),
            has_super_token: sources.clone().any(|source| source.service_account_token.is_some()),
            placement,
        })
    }

    fn index_by_body(&self, index: &mut Vec<Self::Index>) {
        let Some(placement) = self.placement.as_deref() else { return };
        index.push(NameOr::Key(Placement::of_any_tenant(&placement.node)));
        // A DaemonSet's pod exists because of its virtual node, so it must not keep that node.
        if !self.is_daemon && !placement.cluster_key.is_empty() {
            index.push(NameOr::Key(placement.clone()));
        }
    }
}

impl AsObject for CachedPod {
    fn to_json(&self) -> Value {
        self.0.to_json()
    }
}

impl AsObject for CachedPodCopy {
    fn to_json(&self) -> Value {
        let mut json = self.object.to_json();
        json.set(HAS_TENANT_TOKENS, self.has_tenant_tokens);
        json.set(HAS_SUPER_TOKEN, self.has_super_token);
        json
    }

    fn is_terminating(&self) -> bool {
        self.object.is_terminating()
    }
}
