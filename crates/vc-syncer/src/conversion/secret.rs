//! Legacy token Secrets. As they are, the super cluster would fill them with a token of its own.

use mc_core::names::{digest, shorten};
use serde_json::Value;

use super::keys;
use crate::json::{ANNOTATIONS, Json, LABELS};

/// Whether `original` holds the token of a ServiceAccount.
pub fn is_legacy_token(original: &Value) -> bool {
    original.text("type") == "kubernetes.io/service-account-token"
}

/// The name of a new copy of a legacy token Secret. It looks generated but comes from the uid, so
/// retrying a create whose reply was lost makes no duplicate.
pub fn legacy_name(original: &Value) -> String {
    prefix(original) + &digest(original.uid())[..5]
}

/// Turns the `copy` of a legacy token Secret into an `Opaque` Secret.
pub fn to_opaque(original: &Value, copy: &mut Value) {
    copy.set("type", "Opaque");
    copy.set("metadata.generateName", prefix(original));
    copy.set("metadata.name", legacy_name(original));
    copy.put(ANNOTATIONS, keys::SECRET_NAME, original.name());
    copy.put(LABELS, keys::SECRET_UID, original.uid());
}

fn prefix(original: &Value) -> String {
    format!("{}-token-", shorten(original.annotation("kubernetes.io/service-account.name"), 200))
}
