//! The `status` command.

use std::collections::BTreeSet;

use mc_runtime::Runtime;
use mc_runtime::cache::Cached;
use mc_runtime::output::{self, Format};
use serde::Serialize;

use crate::api::{Status, accessor_of};
use crate::flags::Options;
use crate::ingress::{Ingresses, Stored};
use crate::twins::Twins;

/// Changes only when a field of the JSON goes or changes its meaning.
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
struct Report {
    version: u32,
    /// Mistakes in the ConfigMaps, and a second install.
    problems: Vec<String>,
    ingresses: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    kind: &'static str,
    namespace: String,
    name: String,
    hosts: BTreeSet<String>,
    ready: bool,
    /// Why it is not ready.
    problem: Option<String>,
}

pub(crate) async fn print(
    runtime: &mut Runtime,
    options: &Options,
    format: Format,
) -> anyhow::Result<()> {
    let (config, ingresses) =
        (options.watch_config(runtime), Ingresses::watch(runtime, &options.classes()));
    let twins = Twins::watch(runtime, &options.classes());
    runtime.sync().await?;
    let mut report =
        Report { version: FORMAT_VERSION, problems: config.mistakes()?, ingresses: Vec::new() };
    report.problems.extend(twins.problem()?);
    for key in ingresses.keys() {
        report.ingresses.extend(ingresses.of(&key).named(&key)?.as_deref().map(row));
    }
    format.print(report, table)
}

fn row(stored: &Cached<Stored>) -> Row {
    let (key, status) = (stored.target.key.clone(), &stored.status);
    let ready =
        status.condition(Status::READY).filter(|_| status.observed_generation == stored.generation);
    let problem = match ready {
        _ if stored.is_deleting => Some("it is being deleted".to_owned()),
        _ if status.is_ready_at(stored.generation) => None,
        Some(ready) => Some(ready.message.clone()),
        None => Some("no controller has seen this generation yet".to_owned()),
    };
    let rules = Stored::decode(stored).into_iter().flat_map(|ingress| ingress.spec.rules);
    Row {
        kind: accessor_of(&key).kind(),
        namespace: key.namespace,
        name: key.name,
        hosts: rules.flat_map(|rule| rule.hosts).collect(),
        ready: problem.is_none(),
        problem,
    }
}

fn table(report: Report) -> String {
    let problems: String = report.problems.iter().map(|problem| format!("{problem}\n\n")).collect();
    let rows = report.ingresses.into_iter().map(|row| {
        let ready = if row.ready { "yes" } else { "no" };
        [
            row.kind.to_owned(),
            row.namespace,
            row.name,
            ready.to_owned(),
            row.problem.unwrap_or_default(),
        ]
    });
    problems + &output::table(["KIND", "NAMESPACE", "NAME", "READY", "WHY NOT"], rows)
}
