//! The `status` command. It reads only the cluster, so it needs no AWS credentials.

use std::collections::BTreeSet;

use mc_core::model::ServiceType;
use mc_core::{ObjectKey, conflict};
use mc_runtime::Runtime;
use mc_runtime::cache::{Cache, CacheError};
use mc_runtime::output::{self, Format};
use serde::Serialize;

use crate::claim::{Annotations, Twin};
use crate::export::{Export, READY};
use crate::identity::Properties;
use crate::import::{self, Caches};

/// Changes only when a field of the JSON goes or changes its meaning.
const FORMAT_VERSION: u32 = 1;

#[derive(Default, Serialize)]
struct Report {
    version: u32,
    cluster: Option<String>,
    #[serde(rename = "clusterSet")]
    clusterset: Option<String>,
    /// What is wrong with the cluster as a whole.
    problems: Vec<String>,
    exports: Vec<ExportRow>,
    imports: Vec<ImportRow>,
}

#[derive(Default, Serialize)]
struct Row {
    namespace: String,
    name: String,
    ready: bool,
    /// Why it is not ready.
    problem: Option<String>,
}

#[derive(Serialize)]
struct ExportRow {
    #[serde(flatten)]
    row: Row,
    /// What it disagrees with other clusters' exports about.
    conflicts: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct ImportRow {
    #[serde(flatten)]
    row: Row,
    r#type: ServiceType,
    ips: Vec<String>,
    clusters: Vec<String>,
    endpoints: usize,
    ready_endpoints: usize,
    /// What is kept although Cloud Map has lost it, and the command that releases it.
    held: Option<String>,
}

pub(crate) async fn print(runtime: &mut Runtime, format: Format) -> anyhow::Result<()> {
    let (properties, exports) = (Properties::watch(runtime), Export::watch(runtime));
    let (imports, annotations) = (Caches::watch(runtime), Annotations::watch(runtime));
    runtime.sync().await?;

    let mut report = Report { version: FORMAT_VERSION, ..Report::default() };
    match properties.identity() {
        Ok(identity) => {
            report.cluster = Some(identity.cluster.to_string());
            report.clusterset = Some(identity.clusterset.to_string());
            report.problems.extend(match annotations.get(&Annotations::key()) {
                Ok(found) => found.and_then(|found| found.twin(&identity).map(Twin::problem)),
                Err(error) => Some(error.to_string()),
            });
        }
        Err(error) => report.problems.push(format!("{error:#}")),
    }
    for key in exports.keys() {
        let problem =
            export_problem(&exports, &key).unwrap_or_else(|error| Some(error.to_string()));
        let export = exports.get(&key).ok().flatten();
        let conflict =
            export.as_ref().and_then(|e| e.conditions.with_status(conflict::CONDITION, true));
        let conflicts =
            conflict.iter().flat_map(|c| c.reason.split(',')).map(str::to_owned).collect();
        report.exports.push(ExportRow { row: Row::new(&key, problem), conflicts });
    }
    for key in imports.imports.keys() {
        report.imports.extend(import_row(&imports, &key).unwrap_or_else(|error| {
            Some(ImportRow { row: Row::new(&key, Some(error.to_string())), ..ImportRow::default() })
        }));
    }
    format.print(report, |report| report.text())
}

fn export_problem(exports: &Cache<Export>, key: &ObjectKey) -> Result<Option<String>, CacheError> {
    let Some(export) = exports.get(key)? else { return Ok(None) };
    Ok(match export.conditions.get(READY) {
        _ if export.deleting => Some(
            "waiting to be withdrawn from Cloud Map; if this lasts, see the operator's log".into(),
        ),
        Some(ready) if ready.status == "True" => None,
        Some(ready) => Some(ready.message.clone()),
        None => Some("not handled yet; if this lasts, see the operator's log".into()),
    })
}

fn import_row(caches: &Caches, key: &ObjectKey) -> Result<Option<ImportRow>, CacheError> {
    let Some(import) = caches.imports.get(key)? else { return Ok(None) };
    let (service_type, ips, clusters) =
        (import.spec.service_type, import.spec.ips.clone(), import.clusters.clone());
    let (services, slices) = (caches.services.list(key)?, caches.slices.list(key)?);
    let backends = slices.iter().flat_map(|slice| &slice.content).flat_map(|slice| &slice.backends);
    let backends: BTreeSet<_> = backends.collect();
    let ready_endpoints = backends.iter().filter(|backend| backend.ready).count();

    let exists = |name: &String| services.iter().any(|service| service.target.key.name == *name);
    let problem = if import.annotation.is_none() {
        Some("made by somebody else, and left alone".to_owned())
    } else if let Some(unready) = import.conditions.with_status(import::READY, false) {
        Some(unready.message.clone())
    } else if let Some(name) = import.service_names().iter().find(|name| !exists(name)) {
        Some(format!("its Service {name} is missing; the import's Events say why"))
    } else if service_type == ServiceType::ClusterSetIP && ips.is_empty() {
        Some("it has no IP; the import's Events say why".to_owned())
    } else {
        (ready_endpoints == 0).then(|| "no exporting cluster has a ready pod".to_owned())
    };
    let (row, endpoints) = (Row::new(key, problem), backends.len());
    let held = import.sources.hold_note(key);
    Ok(Some(ImportRow {
        row,
        r#type: service_type,
        ips,
        clusters,
        endpoints,
        ready_endpoints,
        held,
    }))
}

impl Row {
    fn new(key: &ObjectKey, problem: Option<String>) -> Self {
        let ObjectKey { namespace, name } = key.clone();
        Self { namespace, name, ready: problem.is_none(), problem }
    }

    fn cells(&self) -> [String; 3] {
        let ready = if self.ready { "yes" } else { "no" };
        let name = format!("{}/{}", self.namespace, self.name);
        [name, ready.to_owned(), self.problem.clone().unwrap_or_default()]
    }
}

impl Report {
    fn text(&self) -> String {
        let ids = self.cluster.as_ref().zip(self.clusterset.as_ref());
        let ids = ids
            .map(|(cluster, clusterset)| format!("Cluster {cluster} in clusterset {clusterset}"));
        let heading = Vec::from_iter(ids.into_iter().chain(self.problems.clone())).join("\n");
        let list =
            |items: &[String]| if items.is_empty() { "-".to_owned() } else { items.join(",") };
        let cells = |export: &ExportRow| {
            let [name, ready, problem] = export.row.cells();
            [name, ready, list(&export.conflicts), problem]
        };
        let exports = match self.exports.as_slice() {
            [] => "No exports.\n".to_owned(),
            rows => {
                output::table(["EXPORT", "READY", "CONFLICTS", "WHY NOT"], rows.iter().map(cells))
            }
        };
        let cells = |import: &ImportRow| {
            let [name, ready, problem] = import.row.cells();
            let endpoints = format!("{}/{}", import.ready_endpoints, import.endpoints);
            [
                name,
                ready,
                import.r#type.as_str().to_owned(),
                list(&import.ips),
                list(&import.clusters),
                endpoints,
                problem,
            ]
        };
        let headings = ["IMPORT", "READY", "TYPE", "IPS", "CLUSTERS", "ENDPOINTS", "WHY NOT"];
        let imports = match self.imports.as_slice() {
            [] => "No imports.\n".to_owned(),
            rows => output::table(headings, rows.iter().map(cells)),
        };
        let held = self.imports.iter().filter_map(|import| import.held.as_ref());
        let held = String::from_iter(held.map(|note| format!("\nHeld: {note}\n")));
        format!("{heading}\n\n{exports}\n{imports}{held}")
    }
}
