//! The `handback` command: removes what AWS's controller would not maintain, or would mishandle.
//! Endpoints, imports, IPs and the finalizer stay, since that controller goes on using them.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::bail;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use mc_core::conditions::Conditions;
use mc_core::derived::fallback_name;
use mc_core::export::{READY, VALID};
use mc_core::slices::{EndpointSlicePlan, SliceContent};
use mc_core::{ObjectKey, conflict};
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, Cached, Projection};
use mc_runtime::writer::{Change, Writer};
use serde_json::json;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::cloudmap::Access;
use crate::context::Context;
use crate::export::{DnsLabels, Export};
use crate::format::Audience;
use crate::import::{self, Caches, Purpose, Slice};
use crate::inventory::Inventory;
use crate::mirror::Pace;

pub(crate) async fn run(runtime: &mut Runtime, access: &Access, pace: Pace) -> anyhow::Result<()> {
    let (writer, began) = (runtime.writer().clone(), Instant::now());
    let context = Context::set_up(runtime, access, pace).await?;
    let (exports, caches) =
        (Export::watch(runtime), import::set_up(runtime, &context, Purpose::HandBack));
    let dns_labels = DnsLabels::watch(runtime);
    runtime.sync().await?;
    let identity = context.properties.identity()?;
    if let Some(twin) = context.id_ownership.other_holder(&context.directory, &identity).await? {
        bail!("AWS's controller would remove the other's endpoints: {}", twin.problem());
    }
    info!("listing the services of each namespace in Cloud Map");
    // One pass of the importer converts any layout to the one that AWS's controller uses.
    runtime.work_once().await?;

    for key in caches.services.keys() {
        simplify(&writer, &caches, &key).await?;
    }
    dns_labels.remove_all(&writer).await?;
    remove_export_conditions(&writer, &exports).await?;
    let imports = &caches.imports;
    remove_conditions(&writer, imports, &[READY], |import| {
        import.annotation.as_ref().map(|_| &import.status.conditions)
    })
    .await?;

    // AWS's controller would never withdraw what it cannot see: records, claims, the heartbeat, and
    // some endpoints.
    let hidden = |attributes: &_| Audience::of(attributes) == Audience::OnlyUs;
    let inventory = Inventory::take(&context.cloud_map, &identity, began, hidden).await?;
    inventory.withdraw(&context.cloud_map).await?;
    if !writer.is_dry_run() {
        info!("handed back: AWS's controller can start");
    }
    Ok(())
}

/// Removes our conditions from every export. With the operator gone they would go stale.
pub(crate) async fn remove_export_conditions(
    writer: &Writer,
    exports: &Cache<Export>,
) -> anyhow::Result<()> {
    let ours = [VALID, READY, conflict::CONDITION];
    remove_conditions(writer, exports, &ours, |export| Some(&export.conditions)).await
}

/// `of` gives an object's conditions, unless the object is somebody else's.
async fn remove_conditions<P: Projection>(
    writer: &Writer,
    cache: &Cache<P>,
    ours: &[&str],
    of: impl Fn(&P) -> Option<&Conditions>,
) -> anyhow::Result<()> {
    for key in cache.keys() {
        let Some(object) = cache.get(&key)? else { continue };
        let Some(Conditions(all)) = of(&object) else { continue };
        let theirs: Vec<_> = all.iter().filter(|one| !ours.contains(&&*one.type_)).collect();
        if theirs.len() < all.len() {
            let status = json!({"conditions": (!theirs.is_empty()).then_some(theirs)});
            writer.apply(cache, Change::PatchStatus(object.target.clone(), status)).await?;
        }
    }
    Ok(())
}

/// Undoes what the per-cluster layout allows and AWS's controller does not.
async fn simplify(writer: &Writer, caches: &Caches, import: &ObjectKey) -> anyhow::Result<()> {
    for service in caches.services.list(import)?.iter().filter(|s| s.belongs_to(import)) {
        let name = &service.target.key.name;
        let mut slices = caches.slices.list(import)?;
        slices.retain(|slice| slice.service == *name);

        let cluster = service.cluster_label.as_deref().unwrap_or_default();
        let is_fallback = *name == fallback_name(import, cluster);
        let changes = match is_fallback {
            true => slices.iter().map(|slice| Change::Delete(slice.target.clone())).collect(),
            false => join_slices(&slices),
        };
        for change in changes {
            writer.apply(&caches.slices, change).await?;
        }
        if is_fallback {
            warn!(%import, cluster, "AWS's controller cannot import this: its Service's name is taken");
            writer.apply(&caches.services, Change::Delete(service.target.clone())).await?;
        }
    }
    Ok(())
}

/// AWS's controller gives a Service one slice until that is full, and goes wrong with more.
fn join_slices(slices: &[Arc<Cached<Slice>>]) -> Vec<Change> {
    let contents: Vec<_> = slices.iter().filter_map(|slice| slice.content.as_ref()).collect();
    let backends: BTreeSet<_> = contents.iter().flat_map(|content| &content.backends).collect();
    let ([first, rest @ ..], [head, ..]) = (slices, contents.as_slice()) else { return Vec::new() };
    if rest.is_empty()
        || backends.len() > EndpointSlicePlan::DEFAULT_LIMIT
        || contents.iter().any(|content| content.family != head.family)
        || contents.iter().any(|content| content.ports != head.ports)
    {
        return Vec::new();
    }
    let joined =
        SliceContent { backends: backends.into_iter().cloned().collect(), ..(*head).clone() };
    let endpoints = joined.to_slice(ObjectMeta::default(), None).endpoints;
    let keep = Change::Patch(first.target.clone(), json!({"endpoints": endpoints}));
    [keep]
        .into_iter()
        .chain(rest.iter().map(|slice| Change::Delete(slice.target.clone())))
        .collect()
}
