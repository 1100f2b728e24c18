//! The Secret with a pod's tokens. The tokens are requested while the pod's copy is created, and
//! stored right after it, so that one write gives the Secret both its data and its owner.

use std::time::Duration;

use anyhow::{Context, Result};
use data_encoding::BASE64;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use mc_runtime::cache::ObjectVersion;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::metadata::OWNERS;
use crate::conversion::keys;
use crate::conversion::names::TOKEN_SECRET;
use crate::conversion::pod::has_ended;
use crate::conversion::pod::tokens::{expiry, requests, secret_name, time_to_keep};
use crate::json::{ANNOTATIONS, Json};
use crate::kinds::service_account::SERVICE_ACCOUNT;
use crate::object::Object;
use crate::plan::{Input, KindSpec, Plan, Side, Step, TokenSecret};

/// These Secrets are indexed by the name of their pod, and cached with only the fields below.
pub(crate) static TOKENS: KindSpec = KindSpec {
    super_watch: |watch| watch.label_selector(keys::TOKENS_OF).metadata_only(),
    ..KindSpec::looked_up::<Secret>("tokens")
};

pub(crate) const RENEW_AT: &str = "renewAt";
pub(crate) const IS_OWNED: &str = "isOwned";
pub(crate) const ACCOUNT_UID: &str = "accountUid";

/// Plans the requests for new tokens of `original`, which must have its full spec. Returns the step
/// that stores them, which must come once the copy exists.
pub(super) fn request(
    input: &Input<'_>,
    plan: &mut Plan,
    original: &Value,
    copy: &Value,
) -> Result<Option<Step>> {
    let requests = requests(original);
    if requests.is_empty() {
        return Ok(None);
    }
    let account = input.key.sibling(original.text("spec.serviceAccountName"));
    plan.push(Step::RequestTokens { account, requests });
    let existing = find(input, original)?;
    let mut secret = json!({"metadata": {
        "namespace": input.copy_key().namespace,
        "name": secret_name(original.uid()),
        "labels": {keys::TOKENS_OF: original.uid()},
        "annotations": {keys::POD: original.name()},
    }});
    if let Some(uid) = account_uid(input, original) {
        secret.put(ANNOTATIONS, keys::ACCOUNT_UID, uid);
    }
    if existing.as_ref().is_none_or(|existing| existing[IS_OWNED] != true) {
        secret.set(OWNERS, owners(copy));
    }
    let existing = existing.map(|existing| existing.target);
    Ok(Some(Step::StoreTokens(Box::new(TokenSecret { secret, existing }))))
}

/// The write that stores the `replies` to the requests for tokens, each with its key. `new_copy` is
/// the pod's copy if this reconcile has created it, since the plan did not know its uid.
pub(crate) fn store(
    tokens: TokenSecret,
    replies: &[(String, Value)],
    new_copy: Option<&ObjectVersion>,
    now: Timestamp,
) -> Result<Change> {
    let (mut secret, mut keep) = (tokens.secret, Duration::MAX);
    for (owner, copy) in secret.items_mut(OWNERS).iter_mut().zip(new_copy) {
        owner.set("uid", &*copy.uid);
    }
    for (key, reply) in replies {
        let life = now.duration_until(expiry(reply).context("the tenant's token has no expiry")?);
        keep = keep.min(time_to_keep(life.try_into().unwrap_or_default(), fastrand::f64()));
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
    let secret = find(input, original)?;
    // A ServiceAccount that is created again accepts none of its predecessor's tokens.
    let is_revoked = |secret: &Object| {
        let issued_for = secret[ACCOUNT_UID].as_str();
        issued_for.zip(account_uid(input, original)).is_some_and(|(then, now)| then != now)
    };
    let is_due = |secret: &Object| time_left(input, secret).is_none() || is_revoked(secret);
    if !has_ended(copy) && secret.as_ref().is_none_or(is_due) {
        // The Secret's change enqueues this key again.
        let store = request(input, plan, input.in_full(Side::Tenant, original)?, copy)?;
        store.into_iter().for_each(|step| plan.push(step));
        return Ok(());
    }
    let Some(secret) = secret else { return Ok(()) };
    // A restored Secret has lost its owner.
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

/// Deletes token Secrets that have neither a pod nor an owner, since nothing else collects them.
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

fn account_uid(input: &Input<'_>, pod: &Value) -> Option<String> {
    let key = input.key.sibling(pod.text("spec.serviceAccountName"));
    Some(input.caches.get(Side::Tenant, &SERVICE_ACCOUNT, &key).ok()??.target.uid)
}

fn time_left(input: &Input<'_>, secret: &Value) -> Option<Duration> {
    let renew_at = Timestamp::from_second(secret[RENEW_AT].as_i64()?).ok()?;
    input.now.duration_until(renew_at).try_into().ok()
}

fn owners(copy: &Value) -> Value {
    json!([{"apiVersion": "v1", "kind": "Pod", "name": copy.name(), "uid": copy.uid()}])
}
