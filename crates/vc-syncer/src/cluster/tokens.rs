//! What the cache keeps of the Secret with a pod's tokens: none of the tokens.

use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::conversion::keys;
use crate::kinds::pod::tokens::{ACCOUNT_UID, IS_OWNED, RENEW_AT};
use crate::object::AsObject;

#[derive(Clone, PartialEq)]
pub(super) struct CachedTokens {
    pub renew_at: Timestamp,
    is_owned: bool,
    pub account_uid: Option<Box<str>>,
}

impl Projection for CachedTokens {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        Vec::from_iter(meta.annotations.get(keys::POD).map(|pod| meta.key().sibling(pod)))
    }

    fn project(meta: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        let renew_at = meta.annotations.get(keys::RENEW_AT).and_then(|time| time.parse().ok());
        Ok(Self {
            renew_at: renew_at.unwrap_or_default(),
            is_owned: !meta.owner_references.is_empty(),
            account_uid: meta.annotations.get(keys::ACCOUNT_UID).map(|uid| uid.as_str().into()),
        })
    }
}

impl AsObject for CachedTokens {
    fn to_json(&self) -> Value {
        json!({RENEW_AT: self.renew_at.as_second(), IS_OWNED: self.is_owned, ACCOUNT_UID: self.account_uid})
    }
}
