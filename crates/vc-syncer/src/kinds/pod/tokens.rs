//! The Secret with a pod's tokens. It is created before the pod's copy, which then becomes its
//! owner.

use std::time::Duration;

use anyhow::{Context, Result};
use data_encoding::BASE64;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use crate::conversion::keys;
use crate::conversion::names::TOKEN_SECRET;
use crate::conversion::pod::has_ended;
use crate::conversion::pod::tokens::{requests, secret_name, time_to_keep};
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::plan::{Input, KindSpec, Plan, Side, Step, TokenSecret};

/// These Secrets are indexed by the name of their pod, and cached with only the two fields below.
pub(crate) static TOKENS: KindSpec = KindSpec {
    super_watch: |watch| watch.label_selector(keys::TOKENS_OF).metadata_only(),
    ..KindSpec::looked_up::<Secret>("tokens")
};

pub(crate) const RENEW_AT: &str = "renewAt";
pub(crate) const IS_OWNED: &str = "isOwned";

/// Whether the pod's tokens are missing, or must be renewed.
pub(super) fn are_due(input: &Input<'_>, original: &Value) -> Result<bool> {
    Ok(find(input, original)?.is_none_or(|secret| time_left(input, &secret).is_none()))
}

/// Plans new tokens for `original`, which must have its full spec.
pub(super) fn issue(
    input: &Input<'_>,
    plan: &mut Plan,
    original: &Value,
    copy: Option<&Value>,
) -> Result<()> {
    let requests = Vec::from_iter(requests(original));
    if requests.is_empty() {
        return Ok(());
    }
    let existing = find(input, original)?;
    let mut secret = json!({"metadata": {
        "namespace": input.copy_key().namespace,
        "name": secret_name(original.uid()),
        "labels": {keys::TOKENS_OF: original.uid()},
        "annotations": {keys::POD: original.name()},
    }});
    if existing.as_ref().is_none_or(|existing| existing[IS_OWNED] != true) {
        secret.set("metadata.ownerReferences", copy.map(owners));
    }
    plan.push(Step::IssueTokens(Box::new(TokenSecret {
        account: input.key.sibling(original.text("spec.serviceAccountName")),
        requests,
        secret,
        existing: existing.map(|existing| existing.target),
    })));
    Ok(())
}

/// The write that stores the `replies` to the requests of `tokens`, each with its key.
pub(crate) fn store(
    tokens: TokenSecret,
    replies: &[(String, Value)],
    now: Timestamp,
) -> Result<Change> {
    let (mut secret, mut keep) = (tokens.secret, Duration::MAX);
    for (key, reply) in replies {
        // The token's own `exp` can be a year, as a courtesy to old clients.
        let expiry = reply.text("status.expirationTimestamp").parse::<Timestamp>();
        let lifetime = now.duration_until(expiry.context("the tenant's token has no expiry")?);
        keep = keep.min(time_to_keep(lifetime.try_into().unwrap_or_default()));
        secret.put("data", key, BASE64.encode(reply.text("status.token").as_bytes()));
    }
    secret.put(ANNOTATIONS, keys::RENEW_AT, format!("{:.0}", now.checked_add(keep)?));
    Ok(match tokens.existing {
        Some(existing) => Change::Patch(existing, secret),
        None => Change::Create(secret),
    })
}

/// Renews the tokens of a pod that has a copy, even while the copy is terminating.
pub(super) fn maintain(
    input: &Input<'_>,
    plan: &mut Plan,
    original: &Object,
    copy: &Value,
) -> Result<()> {
    if !has_ended(copy) && are_due(input, original)? {
        // The Secret's change enqueues this key again.
        return issue(input, plan, input.in_full(Side::Tenant, original)?, Some(copy));
    }
    let Some(secret) = find(input, original)? else { return Ok(()) };
    if secret[IS_OWNED] != true {
        let patch = json!({"metadata": {"ownerReferences": owners(copy)}});
        plan.write(Side::Super, &TOKENS, Change::Patch(secret.target.clone(), patch));
    }
    // Requeue only for a renewal that is near. The periodic check covers the others, and a timer
    // for every pod would take memory.
    plan.requeue_after =
        time_left(input, &secret).filter(|left| *left < 2 * input.config.check_interval);
    Ok(())
}

/// Deletes token Secrets whose pod never got a copy. With no owner, they are not garbage-collected.
pub(super) fn sweep(input: &Input<'_>, plan: &mut Plan, original: Option<&Object>) -> Result<()> {
    for secret in input.caches.list(Side::Super, &TOKENS, &input.copy_key())? {
        let uid = secret.name().trim_start_matches(TOKEN_SECRET);
        if secret[IS_OWNED] != true
            && original.is_none_or(|original| original.uid() != uid)
            && !input.original_exists(uid)?
        {
            plan.write(Side::Super, &TOKENS, Change::Delete(secret.target));
        }
    }
    Ok(())
}

fn find(input: &Input<'_>, original: &Value) -> Result<Option<Object>> {
    let name = secret_name(original.uid());
    let secrets = input.caches.list(Side::Super, &TOKENS, &input.copy_key())?;
    Ok(secrets.into_iter().find(|secret| secret.name() == name))
}

fn time_left(input: &Input<'_>, secret: &Value) -> Option<Duration> {
    let renew_at = Timestamp::from_second(secret[RENEW_AT].as_i64()?).ok()?;
    input.now.duration_until(renew_at).try_into().ok()
}

fn owners(copy: &Value) -> Value {
    json!([{"apiVersion": "v1", "kind": "Pod", "name": copy.name(), "uid": copy.uid()}])
}
