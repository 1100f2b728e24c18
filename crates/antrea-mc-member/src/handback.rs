//! The `handback` command. Antrea's controller writes Endpoints and knows nothing of our slices,
//! which would go on routing to addresses that are gone.

use std::time::Duration;

use antrea_mc_api::cluster_set::ClusterSets;
use anyhow::{Context, ensure};
use mc_core::ObjectKey;
use mc_core::export::VALID;
use mc_core::import::Status;
use mc_runtime::Runtime;
use mc_runtime::cache::Cache;
use mc_runtime::writer::{Change, Writer};
use serde_json::json;
use tracing::{error, info};

use crate::export::services::CONTROLLER;
use crate::local_exports::ServiceExport;
use crate::membership::FINALIZER;
use crate::watched::{IMPORTED_SERVICE, ImportKey, Imported, SKIP_MIRROR};

/// How long Kubernetes may take to make slices of an Endpoints.
const MIRRORING_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) async fn run(runtime: &mut Runtime) -> anyhow::Result<()> {
    let (sets, imported) = (ClusterSets::watch(runtime), Imported::watch(runtime));
    let exports = ServiceExport::watch(runtime);
    runtime.sync().await?;
    let writer = runtime.writer();
    let mut outcomes = Vec::new();
    for import_key in imported.services.keys() {
        outcomes.push(restore_endpoints(writer, &imported, &import_key).await);
    }
    for (import_key, primary) in imported.held() {
        outcomes.push(imported.set_held(writer, &import_key, &primary, false).await);
    }
    for key in exports.keys() {
        outcomes.push(remove_conditions(writer, &exports, &key).await);
    }
    for import in imported
        .service_imports
        .all()?
        .iter()
        .filter(|it| it.is_marked && it.status != Status::default())
    {
        let status = json!({"clusters": null, "conditions": null, "endpointSliceObjects": null});
        let change = Change::PatchStatus(import.target.clone(), status);
        outcomes.push(writer.apply(&imported.service_imports, change).await.map(drop));
    }
    // One import that fails holds up no other.
    let errors = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    errors.iter().for_each(|error| error!("{error:#}"));
    ensure!(errors.is_empty(), "the handback is incomplete: see the errors above");
    for set in sets.cache.all()? {
        if let Some(patch) = mc_core::patch::finalizer(&set.finalizers, FINALIZER, false) {
            sets.patch(writer, set, patch).await?;
        }
    }
    Ok(())
}

/// Antrea's controller keeps only Valid up to date.
async fn remove_conditions(
    writer: &Writer,
    exports: &Cache<ServiceExport>,
    key: &ObjectKey,
) -> anyhow::Result<()> {
    let Some(export) = exports.get(key)? else { return Ok(()) };
    let Some(mut kept) = CONTROLLER.without_ours(&export.conditions) else { return Ok(()) };
    kept.extend(export.conditions.get(VALID).cloned());
    let change =
        (kept.len() < export.conditions.0.len()).then(|| Change::conditions(&export.target, &kept));
    writer.apply_in_order(exports, Vec::from_iter(change)).await
}

async fn restore_endpoints(
    writer: &Writer,
    imported: &Imported,
    import_key: &ImportKey,
) -> anyhow::Result<()> {
    let Some(service) = imported.services.get(import_key)?.filter(|service| service.is_ours) else {
        return Ok(());
    };
    let (key, mut slices) = (&service.target.key, imported.slices.list(import_key)?);
    slices.retain(|slice| slice.is_ours);
    let subsets = imported.subsets_of(import_key)?.of_cluster(None);
    let change = match imported.endpoints.get(import_key)? {
        Some(live) if !live.is_ours || (live.is_mirrored && slices.is_empty()) => return Ok(()),
        Some(live) => {
            let mut patch = json!({"metadata": {"labels": {SKIP_MIRROR: null}}});
            // If Antrea's controller has filled in the addresses, they are newer than our slices.
            if live.is_empty {
                patch["subsets"] = subsets.to_json();
            }
            Change::Patch(live.target.clone(), patch)
        }
        None => {
            let metadata = json!({"namespace": key.namespace, "name": key.name, "annotations": {IMPORTED_SERVICE: "true"}});
            Change::Create(
                json!({"kind": "Endpoints", "metadata": metadata, "subsets": subsets.to_json()}),
            )
        }
    };
    writer.apply(&imported.endpoints, change).await?;

    if !writer.is_dry_run() {
        info!(endpoints = %key, "waiting for Kubernetes to mirror it into slices");
    }
    let mirrored = async {
        while !writer.is_dry_run()
            && !subsets.is_empty()
            && imported.slices.list(import_key)?.iter().all(|slice| slice.is_ours)
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        anyhow::Ok(())
    };
    tokio::time::timeout(MIRRORING_TIMEOUT, mirrored).await.with_context(|| {
        format!(
            "Kubernetes has made no slices of the Endpoints {key}, so ours stay; check that \
             kube-controller-manager runs, and try again"
        )
    })??;
    let deletes = slices.iter().map(|slice| Change::delete(slice)).collect();
    writer.apply_in_order(&imported.slices, deletes).await
}
