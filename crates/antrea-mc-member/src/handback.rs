//! The `handback` command. Antrea's controller writes Endpoints and knows nothing of our slices,
//! which would go on routing to addresses that are gone.

use std::time::Duration;

use antrea_mc_api::cluster_set::ClusterSets;
use anyhow::{Context, ensure};
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::writer::{Change, Writer};
use serde_json::json;
use tracing::{error, info};

use crate::import::{IMPORTED_SERVICE, Imported, SKIP_MIRROR};
use crate::membership::FINALIZER;

/// How long Kubernetes may take to make slices of an Endpoints.
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) async fn run(runtime: &mut Runtime) -> anyhow::Result<()> {
    let (sets, imported) = (ClusterSets::watch(runtime), Imported::watch(runtime));
    runtime.sync().await?;
    let writer = runtime.writer();
    let mut outcomes = Vec::new();
    for topic in imported.services.keys() {
        outcomes.push(restore_endpoints(writer, &imported, &topic).await);
    }
    for (topic, anchor) in imported.held() {
        outcomes.push(imported.set_held(writer, &topic, &anchor, false).await);
    }
    // One import that fails holds up no other.
    let errors = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    errors.iter().for_each(|error| error!("{error:#}"));
    ensure!(errors.is_empty(), "the handback is incomplete: see the errors above");
    for set in sets.cache.all()? {
        if let Some(patch) = mc_core::patch::without_finalizer(&set.finalizers, FINALIZER) {
            sets.patch(writer, set, patch).await?;
        }
    }
    Ok(())
}

async fn restore_endpoints(
    writer: &Writer,
    imported: &Imported,
    topic: &ObjectKey,
) -> anyhow::Result<()> {
    let Some(service) = imported.services.get(topic)?.filter(|service| service.is_ours) else {
        return Ok(());
    };
    let (key, mut slices) = (&service.target.key, imported.slices.list(topic)?);
    slices.retain(|slice| slice.is_ours);
    let subsets = imported.subsets_of(topic)?;
    let change = match imported.endpoints.get(topic)? {
        Some(live) if !live.is_ours || (live.is_mirrored && slices.is_empty()) => return Ok(()),
        Some(live) => {
            let mut patch = json!({"metadata": {"labels": {SKIP_MIRROR: null}}});
            // If Antrea's controller has filled it already, it knows better than our slices.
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
            && imported.slices.list(topic)?.iter().all(|slice| slice.is_ours)
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        anyhow::Ok(())
    };
    tokio::time::timeout(PATIENCE, mirrored).await.with_context(|| {
        format!(
            "Kubernetes has made no slices of the Endpoints {key}, so ours stay; check that \
             kube-controller-manager runs, and try again"
        )
    })??;
    for slice in slices {
        writer.apply(&imported.slices, Change::Delete(slice.target.clone())).await?;
    }
    Ok(())
}
