//! Keeps the copy of one of a tenant's objects, by the [`Downward`] rule of its kind.

use mc_runtime::writer::Change;
use serde_json::Value;
use tokio::sync::MutexGuard;

use crate::conversion::keys;
use crate::held::{DATA, Object, Objects};
use crate::json::Json;
use crate::key::Kind;
use crate::rules::{Downward, Scene};
use crate::run::{Run, Side, Standing, name_taken};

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
        original.as_ref().is_some_and(|original| copy.annotation(keys::UID) == original.uid())
    });
    for copy in &stale {
        run.delete_orphan(originals, copies, copy).await?;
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
        create(run, rule, &mut scene, &original).await?;
    }
    for mut copy in current {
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
        if is_stamped && occupant.annotation(keys::UID) != original.uid() {
            return run.delete_orphan(run.tenant.of(kind), copies, &occupant).await;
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
    let _turn = turn_to_claim(run).await;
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
    let (mut wanted, _turn) = (copy.json.clone(), turn_to_claim(run).await);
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

/// All tenants wait for this, so no call to one is made while it is held.
async fn turn_to_claim<'a>(run: &Run<'a>) -> Option<MutexGuard<'a, ()>> {
    if run.key.kind == Kind::Ingress { Some(run.syncer.claiming.lock().await) } else { None }
}
