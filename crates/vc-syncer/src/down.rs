//! Keeps the copy of one of a tenant's objects, by the [`Downward`] rule of its kind.

use std::sync::Arc;

use mc_runtime::queue::{NotYet, is_routine};
use mc_runtime::writer::Change;
use serde_json::Value;
use tracing::info;

use crate::conversion::{Refusal, keys};
use crate::held::{DATA, Object, Objects};
use crate::isolation::hosts;
use crate::isolation::reservations::Reservation;
use crate::json::Json;
use crate::key::Kind;
use crate::rules::{Downward, Scene};
use crate::run::{Run, Side, Standing, name_taken};
use crate::tenants::Note;

pub(crate) async fn sync(run: &mut Run<'_>, rule: &dyn Downward) -> anyhow::Result<()> {
    let (syncer, kind) = (run.syncer, run.key.kind);
    let (originals, copies) = (run.tenant.of(kind), syncer.host.of(kind));
    let (original, standing) = (run.original(originals)?, run.standing().await?);
    if standing == Standing::Foreign {
        return Ok(());
    }
    let held = copies.list(&run.copy_key())?;
    let held = held.iter().map(|copy| Object::of(copy)).filter(|copy| is_a_copy(run, copy));
    let (current, stale): (Vec<_>, Vec<_>) = held.partition(|copy| {
        original.as_ref().is_some_and(|original| stands_for(rule, original, copy))
    });
    // Each call about an object is answered with all of its data.
    let sizes = original.iter().chain(&current).chain(&stale).map(Object::data_len);
    let largest = sizes.max().unwrap_or_default();
    let _room = run.tenant.room_for(largest).await;
    for copy in &stale {
        discard(run, rule, copy).await?;
    }
    // The end of a stale copy wakes this key again.
    let Some(mut original) = original.filter(|_| stale.is_empty()) else { return Ok(()) };

    let mut scene = Scene::of(run).await?;
    if !rule.wants(&scene, &original)? {
        for copy in current.iter().filter(|_| rule.withdraws()) {
            run.write(Side::Super, copies, Change::Delete(copy.target.clone())).await?;
        }
        return Ok(());
    }
    if current.is_empty() && standing == Standing::Open && !original.is_terminating() {
        let created = create(run, rule, &mut scene, &original).await;
        if created.as_ref().is_err_and(|error| !is_routine(error) && run.refusal(error).is_none()) {
            report_failure(run).await;
        }
        created?;
    }
    for mut copy in current {
        if copy.annotation(keys::UID) != original.uid() {
            adopt(run, &original, &mut copy).await?;
        }
        let mut reflected = original.json.clone();
        rule.reflect(&scene, &copy, &mut reflected);
        // Neither direction may hold up the other.
        let updated = update(run, rule, &mut scene, &original, &mut copy).await;
        run.converge(Side::Tenant, originals, &mut original, reflected).await.and(updated)?;
    }
    run.report(&scene.refusals).await;
    Ok(())
}

/// Whether `copy` is stamped as that of the key's object, or of an earlier one of its name.
pub(crate) fn is_a_copy(run: &Run<'_>, copy: &Value) -> bool {
    let name = match copy.annotation(keys::SECRET_NAME) {
        "" => run.key.kind.tenant_name(copy.name()),
        legacy => legacy,
    };
    name == run.key.object.name && *copy.annotation(keys::CLUSTER) == *run.key.tenant
}

/// Whether `copy` was made for `original`, or can be adopted for it.
fn stands_for(rule: &dyn Downward, original: &Value, copy: &Value) -> bool {
    copy.annotation(keys::UID) == original.uid()
        || (!copy.is_terminating() && rule.survives_new_uid(original, copy))
}

async fn adopt(run: &mut Run<'_>, original: &Object, copy: &mut Object) -> anyhow::Result<()> {
    let kind = run.key.kind;
    if !run.exists(run.tenant.of(kind), original.uid()).await? {
        return Err(NotYet("its original is changing".to_owned()).into());
    }
    info!(%kind, object = %copy.target.key, "adopting, since its original has a new uid");
    let mut stamped = copy.json.clone();
    run.tenant.conversion.stamp(original, &mut stamped);
    run.converge(Side::Super, run.syncer.host.of(kind), copy, stamped).await
}

/// Deletes a copy whose original is gone, unless its rule holds it.
async fn discard(run: &mut Run<'_>, rule: &dyn Downward, copy: &Object) -> anyhow::Result<()> {
    let (originals, copies) = (run.tenant.of(run.key.kind), run.syncer.host.of(run.key.kind));
    if run.is_orphan(originals, copy).await? {
        match rule.reason_to_hold(copy) {
            Some(why) => run.hold_deletion(copies, &copy.target, &why).await,
            None => run.delete_orphan(copies, copy).await?,
        }
    }
    Ok(())
}

/// The cause is in the syncer's log, and may not be for a tenant to read.
async fn report_failure(run: &mut Run<'_>) {
    let message = "the syncer could not make its copy, and keeps trying".to_owned();
    run.hold(&message);
    if run.held_for() >= Note::LASTING {
        run.warn(&Refusal { reason: "FailedCreate", message }).await;
    }
}

async fn create(
    run: &mut Run<'_>,
    rule: &dyn Downward,
    scene: &mut Scene<'_>,
    original: &Object,
) -> anyhow::Result<()> {
    let (conversion, kind) = (scene.conversion, run.key.kind);
    let copies = run.syncer.host.of(kind);
    if (run.should_look_live() || rule.expects_occupant(original))
        && let Some(mut occupant) = copies.find_live(&run.copy_key()).await?
        && rule.needs_its_name(original)
    {
        // A copy that has lost its labels is missing from the cache.
        let is_stamped = is_a_copy(run, &occupant);
        if is_stamped && !stands_for(rule, original, &occupant) {
            return discard(run, rule, &occupant).await;
        }
        let mut adopted = occupant.json.clone();
        if !is_stamped && !rule.adopt(scene, &mut adopted) {
            return Err(name_taken().into());
        }
        conversion.stamp(original, &mut adopted);
        return run.converge(Side::Super, copies, &mut occupant, adopted).await;
    }
    let whole = match original.is_abridged() {
        true => &run.tenant.of(kind).whole(original).await?,
        false => original,
    };
    let mut copy = conversion.super_object(whole);
    copy.set("metadata.name", kind.super_name(whole.name()));
    let _hosts = reserve_hosts(run, original, &Value::Null)?;
    rule.create(scene, whole, &mut copy)?;
    run.create(Side::Super, copies, Change::Create(copy)).await.map(drop)
}

async fn update(
    run: &mut Run<'_>,
    rule: &dyn Downward,
    scene: &mut Scene<'_>,
    original: &Object,
    copy: &mut Object,
) -> anyhow::Result<()> {
    let kind = run.key.kind;
    let copies = run.syncer.host.of(kind);
    let (mut wanted, _hosts) = (copy.json.clone(), reserve_hosts(run, original, copy)?);
    rule.update(scene, original, &mut wanted)?;
    // Equal hashes need nothing more. Unequal ones need the data itself.
    if DATA.iter().any(|field| wanted[field] != copy[field]) {
        let original = run.tenant.of(kind).whole(original).await?;
        *copy = copies.whole(copy).await?;
        wanted = copy.json.clone();
        rule.update(scene, &original, &mut wanted)?;
    }
    run.converge(Side::Super, copies, copy, wanted).await
}

/// Keeps the hosts that an Ingress is about to gain from other tenants, until the cache shows them.
fn reserve_hosts(
    run: &Run<'_>,
    original: &Value,
    copy: &Value,
) -> Result<Option<Arc<Reservation>>, NotYet> {
    if run.key.kind != Kind::Ingress || run.syncer.policy.allow_shared_ingress_hosts {
        return Ok(None);
    }
    let new = &hosts::of(original) - &hosts::of(copy);
    run.syncer.reservations.reserve(&run.key.tenant, new).map(Some)
}
