//! A pod and its copy, from creation to the end of both.
//!
//! ```text
//! tenant:  created ───────────────────▶ bound ─▶ status … ─▶ deleted ───────────▶ gone
//!             │                           ▲        ▲            │                  ▲
//! super:   tokens, then the copy ─▶ scheduled ─▶ running … ─▶ deleted ─▶ ended ─▶ gone
//! ```

mod create;
mod ending;
mod held;
mod tokens;
mod update;

use anyhow::{Result, bail};
use mc_runtime::queue::{Next, NotYet};

pub(crate) use self::ending::note_ending;
pub(crate) use self::held::{Pod, PodCopy, placed_for, placement};
pub(crate) use self::tokens::Tokens;
use crate::conversion::{Gate, keys};
use crate::held::Object;
use crate::json::Json;
use crate::run::{Run, Standing};
use crate::{down, namespaces, nodes};

pub(crate) async fn sync(run: &mut Run<'_>) -> Result<Next> {
    let (tenant, copies) = (run.tenant, &run.syncer.host.pods);
    let (original, standing) = (run.original(&tenant.pods)?, run.standing().await?);
    let is_ignored = |pod: &Object| {
        tenant.conversion.has(Gate::TenantAllowResourceNoSync) && pod.label(keys::IGNORE) == "true"
    };
    if original.as_ref().is_some_and(is_ignored) {
        return Ok(Next::WhenWoken);
    }
    if standing == Standing::Foreign {
        return original.map_or(Ok(Next::WhenWoken), |_| Err(namespaces::taken().into()));
    }
    let mut found = copies.get(&run.copy_key())?;
    // Only the API server can say that a copy is gone, or what else has its name.
    if found.is_none()
        && original.as_ref().is_some_and(|pod| run.should_look_live() || ending::has_run(pod))
    {
        found = copies.fetch(&run.copy_key()).await?.map(Into::into);
        // The watch will bring this one, and its older versions first, which would undo our work.
        let is_watched = |copy: Object| !copy.label(keys::CLUSTER).is_empty();
        if found.as_deref().map(Object::of).is_some_and(is_watched) {
            bail!(NotYet("its copy has yet to show in the cache".to_owned()));
        }
    }
    let copy = found.as_deref().map(Object::of);
    let is_occupied = copy.as_ref().is_some_and(|copy| !down::is_a_copy(run, copy));
    let mut copy = copy.filter(|_| !is_occupied);
    let stale = copy.take_if(|copy| {
        original.as_ref().is_none_or(|original| copy.annotation(keys::UID) != original.uid())
    });
    if let Some(stale) = &stale
        && run.is_orphan(&tenant.pods, stale).await?
    {
        run.delete_orphan(copies, stale).await?;
    }
    tokens::sweep(run, original.as_ref()).await?;

    match (original, copy.zip(found)) {
        (Some(original), Some((copy, found))) => update::keep_up(run, original, copy, &found).await,
        (Some(original), None)
            if nodes::is_tenants_own(tenant, original.text("spec.nodeName"))? =>
        {
            Ok(Next::WhenWoken)
        }
        (Some(original), None) if ending::has_run(&original) => ending::remove(run, original).await,
        // The end of a stale copy wakes this key again.
        (Some(original), None) if stale.is_none() => {
            create::create(run, original, standing, is_occupied).await
        }
        _ => {
            tenant.notes.set_ending(&run.key.object, None);
            Ok(Next::WhenWoken)
        }
    }
}
