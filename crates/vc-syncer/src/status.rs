//! The `status` command. It is a dry run that prints what it has found, not what it would do.

use mc_runtime::Runtime;
use mc_runtime::output::{self, Format};
use serde::Serialize;

use crate::key::Kind;
use crate::syncer::Syncer;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    version: u32,
    tenants: Vec<Row>,
    /// The super Namespaces that are held although their VirtualCluster is gone.
    abandoned: Vec<Held>,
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
    /// The objects that are not as their tenant has asked.
    held: Vec<Held>,
}

#[derive(Serialize)]
struct Held {
    kind: String,
    object: String,
    problem: String,
}

pub(crate) async fn print(
    runtime: &mut Runtime,
    syncer: &Syncer,
    format: Format,
) -> anyhow::Result<()> {
    syncer.writer.hush();
    runtime.sync().await?;
    // A tenant's failure has been logged, and is in its row.
    let _ = runtime.work_once().await;

    let tenancies = &syncer.tenants.tenancies;
    let mut rows = Vec::new();
    for key in tenancies.keys().iter().filter(|key| !key.namespace.is_empty()) {
        let Some(tenancy) = tenancies.get(key)? else { continue };
        let tenant = syncer
            .tenants
            .live(&tenancy.tenant.key)
            .filter(|tenant| tenant.virtual_cluster.uid == tenancy.target.uid);
        let held = tenant.iter().flat_map(|tenant| tenant.notes.held());
        rows.push(Row {
            virtual_cluster: key.to_string(),
            key: tenancy.tenant.key.clone(),
            phase: tenancy.phase.clone(),
            problem: tenant.is_none().then(|| syncer.tenants.why_not(syncer, &tenancy)),
            namespaces: tenant.as_ref().map_or(0, |tenant| tenant.namespaces.keys().len()),
            pods: tenant.as_ref().map_or(0, |tenant| tenant.pods.keys().len()),
            held: held
                .map(|(kind, object, problem)| Held {
                    kind: kind.to_string(),
                    object: object.to_string(),
                    problem,
                })
                .collect(),
        });
    }
    let abandoned = syncer.tenants.abandoned.all().into_iter().map(|(key, problem)| Held {
        kind: Kind::Namespace.to_string(),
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
