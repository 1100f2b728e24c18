//! Pods as the caches hold them. Most of a spec is of no use once the pod runs.

use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::conversion::keys;
use crate::conversion::names::TOKEN_SECRET;
use crate::held::{Fields, Held, Holder};

/// A tenant's pod. It is whole until it is bound, since its copy is yet to be made.
#[derive(Clone, PartialEq)]
pub(crate) struct Pod(Held);

/// A pod's copy. It is whole while it is gated. It is also filed under its [`placement`] and node.
#[derive(Clone, PartialEq)]
pub(crate) struct PodCopy {
    held: Held,
    place: Option<Box<ObjectKey>>,
    pub has_tenant_tokens: bool,
    pub has_super_token: bool,
    pub is_terminating: bool,
}

#[derive(Deserialize)]
pub(crate) struct Body {
    spec: Box<RawValue>,
    status: Option<Box<RawValue>>,
}

/// What can change in a spec, and what is read of it besides.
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
    host_network: Option<&'a RawValue>,
}

#[derive(Deserialize, Serialize)]
struct Container<'a> {
    #[serde(borrow)]
    name: &'a RawValue,
    #[serde(borrow)]
    image: Option<&'a RawValue>,
    #[serde(borrow)]
    resources: Option<&'a RawValue>,
}

/// The namespace of the keys under which a tenant's copies are filed by node. No real one has a slash.
pub(crate) fn placement(cluster_key: &str) -> String {
    format!("{cluster_key}/")
}

/// The cluster key of such a key.
pub(crate) fn placed_for(key: &ObjectKey) -> Option<&str> {
    key.namespace.strip_suffix('/')
}

fn hold(meta: &Meta, body: &Body, spec: &Spec<'_>, is_whole: bool) -> anyhow::Result<Held> {
    let spec = if is_whole { body.spec.clone() } else { to_raw_value(spec)? };
    let mut fields = Fields::from([("spec".to_owned(), spec)]);
    fields.extend(body.status.clone().map(|status| ("status".to_owned(), status)));
    Held::new(meta, fields)
}

impl Projection for Pod {
    type Body = Body;

    fn project(meta: Meta, body: Body) -> anyhow::Result<Self> {
        let spec: Spec<'_> = serde_json::from_str(body.spec.get())?;
        hold(&meta, &body, &spec, spec.node_name.is_none()).map(Self)
    }

    fn weight(&self) -> usize {
        self.0.weight()
    }
}

impl Projection for PodCopy {
    type Body = Body;

    fn project(mut meta: Meta, body: Body) -> anyhow::Result<Self> {
        let spec: Spec<'_> = serde_json::from_str(body.spec.get())?;
        let place = meta.labels.get(keys::CLUSTER).zip(spec.node_name.as_ref());
        let place = place.map(|(cluster, node)| Box::new(ObjectKey::new(placement(cluster), node)));
        let volumes = spec.volumes.map_or("", RawValue::get);
        // These are written once and never read.
        meta.annotations.retain(|key, _| {
            ![keys::OWNERS, keys::NAMESPACE, keys::VC_NAME, keys::VC_NAMESPACE]
                .contains(&key.as_str())
        });
        Ok(Self {
            held: hold(&meta, &body, &spec, spec.scheduling_gates.is_some())?,
            has_tenant_tokens: volumes.contains(TOKEN_SECRET),
            has_super_token: volumes.contains("\"serviceAccountToken\":"),
            is_terminating: meta.deletion_timestamp.is_some(),
            place,
        })
    }

    fn refile(&self, index: &mut Vec<ObjectKey>) {
        index.extend(self.place.as_deref().cloned());
    }
}

impl Holder for Pod {
    fn held(&self) -> &Held {
        &self.0
    }
}

impl Holder for PodCopy {
    fn held(&self) -> &Held {
        &self.held
    }
}
