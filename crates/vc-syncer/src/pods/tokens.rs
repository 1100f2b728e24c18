//! The Secret with a pod's tokens. It is made before the copy, and then owned by that.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use data_encoding::BASE64;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cached, Meta, Projection};
use mc_runtime::queue::Next;
use mc_runtime::writer::Change;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::ending::has_ended;
use crate::conversion::keys;
use crate::conversion::names::TOKEN_SECRET;
use crate::conversion::pod::tokens::{requests, secret_name, time_to_keep};
use crate::held::{Object, Objects};
use crate::json::Json;
use crate::key::Kind;
use crate::run::{Run, Side};

/// That Secret, without the tokens. It is filed under its pod's name.
#[derive(Clone, PartialEq)]
pub(crate) struct Tokens {
    renew_at: Timestamp,
    is_owned: bool,
}

impl Projection for Tokens {
    type Body = IgnoredAny;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        Vec::from_iter(meta.annotations.get(keys::POD).map(|pod| meta.key().sibling(pod)))
    }

    fn project(meta: Meta, _: IgnoredAny) -> Result<Self> {
        let renew_at = meta.annotations.get(keys::RENEW_AT).and_then(|time| time.parse().ok());
        Ok(Self {
            renew_at: renew_at.unwrap_or_default(),
            is_owned: !meta.owner_references.is_empty(),
        })
    }
}

impl Tokens {
    fn time_left(&self) -> Option<Duration> {
        Timestamp::now().duration_until(self.renew_at).try_into().ok()
    }
}

/// Sees to it that `original`, which is whole, has fresh tokens.
pub(super) async fn provide(run: &mut Run<'_>, original: &Object) -> Result<()> {
    let held = held(run, original)?;
    if held.as_ref().is_some_and(|held| held.time_left().is_some()) {
        return Ok(());
    }
    let (syncer, mut data, mut keep) = (run.syncer, json!({}), Duration::MAX);
    let account = run.key.object.sibling(original.text("spec.serviceAccountName"));
    for (key, request) in requests(original) {
        let accounts = run.tenant.of(Kind::ServiceAccount);
        let Some(reply) = syncer.writer.post(accounts, &account, "token", request).await? else {
            continue;
        };
        // The token's own `exp` can be a year, as a courtesy to old clients.
        let expiry: Timestamp = reply
            .text("status.expirationTimestamp")
            .parse()
            .context("the tenant's token has no expiry")?;
        keep = keep.min(time_to_keep(
            Timestamp::now().duration_until(expiry).try_into().unwrap_or_default(),
        ));
        data.put("", &key, BASE64.encode(reply.text("status.token").as_bytes()));
    }
    if keep == Duration::MAX {
        return Ok(());
    }
    let renew_at = format!("{:.0}", Timestamp::now().checked_add(keep)?);
    let secret = json!({
        "metadata": {
            "namespace": run.copy_key().namespace,
            "name": secret_name(original.uid()),
            "labels": {keys::TOKENS_OF: original.uid()},
            "annotations": {keys::POD: original.name(), keys::RENEW_AT: renew_at},
        },
        "data": data,
    });
    let change = match held {
        Some(held) => Change::Patch(held.target.clone(), secret),
        None => Change::Create(secret),
    };
    run.write(Side::Super, &syncer.host.tokens, change).await.map(drop)
}

/// Renews the tokens of a pod that has a copy, also while that terminates.
pub(super) async fn maintain(run: &mut Run<'_>, original: &Object, copy: &Object) -> Result<Next> {
    if !has_ended(copy) && held(run, original)?.is_none_or(|held| held.time_left().is_none()) {
        provide(run, &run.tenant.pods.whole(original).await?).await?;
    }
    let Some(held) = held(run, original)? else { return Ok(Next::WhenWoken) };
    if !held.is_owned {
        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": copy.name(), "uid": copy.uid()});
        let patch = json!({"metadata": {"ownerReferences": [owner]}});
        run.write(Side::Super, &run.syncer.host.tokens, Change::Patch(held.target.clone(), patch))
            .await?;
    }
    // The periodic check comes sooner than most renewals, and a timer for every pod takes memory.
    let soon = held.time_left().filter(|left| *left < 2 * run.syncer.options.check_interval);
    Ok(soon.map_or(Next::WhenWoken, Next::After))
}

/// Deletes tokens that were made for a copy which never came to be. No garbage collector would.
pub(super) async fn sweep(run: &Run<'_>, original: Option<&Object>) -> Result<()> {
    let tokens = &run.syncer.host.tokens;
    for held in tokens.list(&run.copy_key())?.iter().filter(|held| !held.is_owned) {
        let uid = held.target.key.name.trim_start_matches(TOKEN_SECRET);
        if original.is_none_or(|original| original.uid() != uid)
            && !run.exists(&run.tenant.pods, uid).await?
        {
            run.write(Side::Super, tokens, Change::Delete(held.target.clone())).await?;
        }
    }
    Ok(())
}

fn held(run: &Run<'_>, original: &Value) -> Result<Option<Arc<Cached<Tokens>>>> {
    let name = secret_name(original.uid());
    Ok(run
        .syncer
        .host
        .tokens
        .list(&run.copy_key())?
        .into_iter()
        .find(|held| held.target.key.name == name))
}
