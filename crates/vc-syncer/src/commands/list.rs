//! `tenant list`.

use anyhow::Result;
use mc_runtime::Runtime;
use mc_runtime::output::{self, Format};
use serde::Serialize;

use super::tenant::{pending, problem, virtual_clusters};
use crate::api::condition;

#[derive(Serialize)]
struct Report {
    version: u32,
    tenants: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    namespace: String,
    name: String,
    phase: String,
    ready: bool,
    /// Its version, if the syncer runs its control plane.
    kubernetes: Option<String>,
    problem: Option<String>,
}

pub(super) async fn run(runtime: &Runtime, format: Format) -> Result<()> {
    let all = virtual_clusters(runtime).fetch_in("").await?;
    let rows = all.iter().map(|found| {
        let unmet = [condition::ACCEPTED, condition::SHARING]
            .into_iter()
            .find_map(|kind| problem(found, kind));
        Row {
            namespace: found.tenant.namespace.clone(),
            name: found.tenant.name.clone(),
            phase: found.phase.clone(),
            ready: pending(found).is_none(),
            kubernetes: found.version.clone(),
            problem: pending(found).or(unmet.map(str::to_owned)),
        }
    });
    format.print(Report { version: 1, tenants: rows.collect() }, |report| {
        let line = |it: Row| {
            [
                it.namespace,
                it.name,
                it.phase,
                it.ready.to_string(),
                it.kubernetes.unwrap_or_default(),
                it.problem.unwrap_or_default(),
            ]
        };
        output::table(
            ["NAMESPACE", "NAME", "PHASE", "READY", "VERSION", "MESSAGE"],
            report.tenants.into_iter().map(line),
        )
    })
}
