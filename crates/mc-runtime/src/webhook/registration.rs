//! Fills in the CA bundle, the paths and the rules of a webhook configuration.

use k8s_openapi::ByteString;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_core::certificate::Certificate;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Hook;
use crate::cache::{Meta, Projection};

/// A configuration's webhooks, whole, since a patch replaces the list.
#[derive(Clone, PartialEq, Deserialize)]
pub(super) struct Registration {
    #[serde(default)]
    webhooks: Vec<Value>,
}

impl Projection for Registration {
    type Body = Self;
    type Index = ObjectKey;

    fn project(_: Meta, registration: Self) -> anyhow::Result<Self> {
        Ok(registration)
    }
}

impl Registration {
    /// Whether all its webhooks call Services outside `namespace`. It is then another install's,
    /// whose calls would fail with our CA.
    pub(super) fn leads_outside(&self, namespace: &str) -> bool {
        let mut services = self.webhooks.iter().map(|webhook| &webhook["clientConfig"]["service"]);
        services.all(|service| service["namespace"].as_str().is_some_and(|its| its != namespace))
    }

    /// The patch that completes the configuration, if it needs one. Existing rules are kept. Ours
    /// are added only once the Service is `reachable`, since every call would fail before that.
    pub(super) fn patch(
        &self,
        hooks: &[&Hook],
        bundle: &[u8],
        keeps_other_cas: bool,
        reachable: bool,
    ) -> Option<Value> {
        let mut webhooks = self.webhooks.clone();
        for webhook in &mut webhooks {
            let Some(hook) = hooks.iter().find(|hook| webhook["name"] == hook.name) else {
                continue;
            };
            let bundle = match ByteString::deserialize(&webhook["clientConfig"]["caBundle"]) {
                Ok(live) if keeps_other_cas => union(live.0, bundle),
                _ => bundle.to_vec(),
            };
            let mut patch = json!({"clientConfig": {"caBundle": ByteString(bundle)}});
            if webhook["clientConfig"]["service"].is_object() {
                patch["clientConfig"]["service"] = json!({"path": hook.path});
            }
            if reachable && webhook["rules"].as_array().is_none_or(Vec::is_empty) {
                patch["rules"] = hook.rules.clone();
            }
            json_patch::merge(webhook, &patch);
        }
        (webhooks != self.webhooks).then(|| json!({"webhooks": webhooks}))
    }
}

/// `live` if it has all of `ours`; otherwise the two together, less what has expired.
fn union(live: Vec<u8>, ours: &[u8]) -> Vec<u8> {
    let mut all = Vec::from_iter(Certificate::all_in(&live));
    let missing = Vec::from_iter(Certificate::all_in(ours).filter(|ca| !all.contains(ca)));
    if missing.is_empty() {
        return live;
    }
    all.retain(|ca| ca.not_after > Timestamp::now());
    all.iter().chain(&missing).flat_map(|ca| ca.to_pem().into_bytes()).collect()
}

/// Whether an EndpointSlice has a ready endpoint.
#[derive(Clone, PartialEq)]
pub(super) struct Reachable(pub bool);

#[derive(Deserialize)]
pub(super) struct Slice {
    endpoints: Option<Vec<Value>>,
}

impl Projection for Reachable {
    type Body = Slice;
    type Index = ObjectKey;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        meta.named_by(mc_core::labels::SERVICE_NAME)
    }

    fn project(_: Meta, slice: Slice) -> anyhow::Result<Self> {
        let mut endpoints = slice.endpoints.into_iter().flatten();
        Ok(Self(endpoints.any(|endpoint| endpoint["conditions"]["ready"] != false)))
    }
}
