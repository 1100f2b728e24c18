//! What a webhook configuration needs from us.

use k8s_openapi::ByteString;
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

    fn project(_: Meta, registration: Self) -> anyhow::Result<Self> {
        Ok(registration)
    }
}

impl Registration {
    /// The patch that completes it, if it needs one. Rules that it has are its installer's, and
    /// stay. It gets ours only when the Service is `reachable`, or each call would fail.
    pub(super) fn patch(&self, hook: &Hook, bundle: &[u8], reachable: bool) -> Option<Value> {
        let mut webhooks = self.webhooks.clone();
        for webhook in webhooks.iter_mut().filter(|webhook| webhook["name"] == hook.configuration) {
            let mut patch = json!({"clientConfig": {"caBundle": ByteString(bundle.to_vec())}});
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

/// Whether an EndpointSlice has a ready endpoint.
#[derive(Clone, PartialEq)]
pub(super) struct Reachable(pub bool);

#[derive(Deserialize)]
pub(super) struct Slice {
    endpoints: Option<Vec<Value>>,
}

impl Projection for Reachable {
    type Body = Slice;

    fn index(meta: &Meta) -> Vec<mc_core::ObjectKey> {
        meta.named_by(mc_core::labels::SERVICE_NAME)
    }

    fn project(_: Meta, slice: Slice) -> anyhow::Result<Self> {
        let mut endpoints = slice.endpoints.into_iter().flatten();
        Ok(Self(endpoints.any(|endpoint| endpoint["conditions"]["ready"] != false)))
    }
}
