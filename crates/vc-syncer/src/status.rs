//! The `status` command. It is a dry run that prints what it has found, not what it would do.

use mc_runtime::Runtime;
use mc_runtime::cache::IndexKey;
use mc_runtime::output::{self, Format};
use serde::Serialize;

use crate::kinds::namespace::NAMESPACE;
use crate::kinds::pod::POD;
use crate::tenants::Tenants;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    version: u32,
    tenants: Vec<Row>,
    /// The super Namespaces that are held although their VirtualCluster is gone.
    abandoned: Vec<BlockedObject>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    virtual_cluster: String,
    key: String,
    phase: String,
    /// Why it is not synced.
    problem: Option<String>,
    namespaces: usize,
    pods: usize,
    /// The blocked objects, which are not synced as their tenant has asked.
    held: Vec<BlockedObject>,
}

#[derive(Serialize)]
struct BlockedObject {
    kind: String,
    object: String,
    problem: String,
}

pub(crate) async fn print(
    runtime: &mut Runtime,
    tenants: &Tenants,
    format: Format,
) -> anyhow::Result<()> {
    tenants.writer.quiet();
    runtime.sync().await?;
    // A tenant's failure has been logged, and is in its row.
    let _ = runtime.work_once().await;

    let virtual_clusters = &tenants.virtual_clusters;
    let mut rows = Vec::new();
    for key in virtual_clusters.keys().iter().filter_map(IndexKey::as_name) {
        let Some(virtual_cluster) = virtual_clusters.named(key)? else { continue };
        let tenant = tenants
            .live(&virtual_cluster.tenant.key)
            .filter(|tenant| tenant.config.virtual_cluster.uid == virtual_cluster.target.uid);
        let held = tenants.options.kinds().flat_map(|kind| {
            let blocked = tenant.iter().flat_map(move |tenant| tenant.states.blocked(kind));
            blocked.map(move |(object, problem)| (kind, object, problem))
        });
        rows.push(Row {
            virtual_cluster: key.to_string(),
            key: virtual_cluster.tenant.key.clone(),
            phase: virtual_cluster.phase.clone(),
            problem: tenant.is_none().then(|| tenants.why_not(&virtual_cluster)),
            namespaces: tenant.as_ref().map_or(0, |tenant| tenant.count(&NAMESPACE)),
            pods: tenant.as_ref().map_or(0, |tenant| tenant.count(&POD)),
            held: held
                .map(|(kind, object, problem)| BlockedObject {
                    kind: kind.to_string(),
                    object: object.to_string(),
                    problem,
                })
                .collect(),
        });
    }
    let abandoned = tenants.abandoned.all().into_iter().map(|(key, problem)| BlockedObject {
        kind: NAMESPACE.to_string(),
        object: key.name,
        problem,
    });
    format.print(Report { version: 1, tenants: rows, abandoned: abandoned.collect() }, tables)
}

fn tables(Report { tenants: rows, abandoned, .. }: Report) -> String {
    let line = |row: &Row| {
        let state = row.problem.clone().unwrap_or("syncing".to_owned());
        [
            row.virtual_cluster.clone(),
            row.key.clone(),
            row.phase.clone(),
            row.namespaces.to_string(),
            row.pods.to_string(),
            state,
        ]
    };
    let tenants = output::table(
        ["VIRTUALCLUSTER", "KEY", "PHASE", "NAMESPACES", "PODS", "STATE"],
        rows.iter().map(line),
    );
    let held = rows.iter().flat_map(|row| row.held.iter().map(|held| (&*row.key, held)));
    let held = held
        .chain(abandoned.iter().map(|held| ("<none>", held)))
        .map(|(key, held)| [key, &held.kind, &held.object, &held.problem].map(str::to_owned));
    match Vec::from_iter(held) {
        none if none.is_empty() => tenants,
        held => tenants + "\n" + &output::table(["KEY", "KIND", "OBJECT", "WHY"], held),
    }
}
