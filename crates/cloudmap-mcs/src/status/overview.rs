//! The tables of all exports, imports and peers.

use k8s_openapi::api::discovery::v1::EndpointSlice;
use mc_core::conflict;
use mc_core::export::READY;
use mc_core::import::NO_READY_POD;
use mc_core::model::ServiceType;
use mc_core::trace::count_addresses;
use mc_core::{ObjectKey, labels};
use mc_runtime::cache::{Cache, CacheError, Watch};
use mc_runtime::mcs::{Overview, Readiness};
use mc_runtime::output::{self, Format};
use mc_runtime::{Kind, Runtime};
use serde::Serialize;

use super::survey::Survey;
use crate::claim::{Annotations, Twin};
use crate::cloudmap::Access;
use crate::export::Export;
use crate::identity::{LEASE, Properties};
use crate::import::{Caches, Slice};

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
    #[serde(flatten)]
    overview: Overview,
    exports: Vec<ExportRow>,
    imports: Vec<ImportRow>,
}

#[derive(Default, Serialize)]
struct Row {
    namespace: String,
    name: String,
    #[serde(flatten)]
    readiness: Readiness,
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

pub(super) async fn print(
    runtime: &mut Runtime,
    access: &Access,
    format: Format,
) -> anyhow::Result<()> {
    let (properties, exports) = (Properties::watch(runtime), Export::watch(runtime));
    let (imports, annotations) = (Caches::watch(runtime), Annotations::watch(runtime));
    // A headless Service's own slices count too.
    let slices = Watch::of(Kind::built_in::<EndpointSlice>()).label_selector(labels::IMPORT_NAME);
    let slices = runtime.cache(slices);
    runtime.sync().await?;

    let peers = Survey::take(access, runtime.writer(), None).await.map(|survey| survey.peers());
    let own =
        properties.identity().map(|own| (own.cluster.to_string(), own.clusterset.to_string()));
    let overview = Overview::new(runtime, LEASE, own.unwrap_or_default(), peers).await;
    let mut report = Report { version: FORMAT_VERSION, overview, ..Report::default() };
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
        let readiness = report.overview.doubt(export_readiness(&exports, &key), &[]);
        let export = exports.get(&key).ok().flatten();
        let conflict =
            export.as_ref().and_then(|e| e.conditions.with_status(conflict::CONDITION, true));
        let conflicts =
            conflict.iter().flat_map(|c| c.reason.split(',')).map(str::to_owned).collect();
        report.exports.push(ExportRow { row: Row::new(&key, readiness), conflicts });
    }
    for key in imports.imports.keys() {
        report.imports.extend(
            import_row(&imports, &slices, &report.overview, &key).unwrap_or_else(|error| {
                Some(ImportRow {
                    row: Row::new(&key, Readiness::no(&error)),
                    ..ImportRow::default()
                })
            }),
        );
    }
    format.print(report, |report| report.text())
}

fn export_readiness(exports: &Cache<Export>, key: &ObjectKey) -> Readiness {
    match exports.get(key) {
        Err(error) => Readiness::no(&error),
        Ok(Some(export)) if export.deleting => Readiness::no(
            "waiting to be withdrawn from Cloud Map; if this lasts, see the operator's log",
        ),
        Ok(export) => match export.as_ref().and_then(|export| export.conditions.get(READY)) {
            Some(ready) => Readiness::of(ready),
            None => Readiness::no("not handled yet; if this lasts, see the operator's log"),
        },
    }
}

fn import_row(
    caches: &Caches,
    slices: &Cache<Slice>,
    overview: &Overview,
    key: &ObjectKey,
) -> Result<Option<ImportRow>, CacheError> {
    let Some(import) = caches.imports.get(key)? else { return Ok(None) };
    let (service_type, ips, clusters) =
        (import.spec.service_type, import.spec.ips.clone(), import.status.clusters.clone());
    let (services, slices) = (caches.services.list(key)?, slices.list(key)?);
    let (ready_endpoints, endpoints) =
        count_addresses(slices.iter().flat_map(|slice| &slice.content));
    let serving = slices.iter().filter(|slice| count_addresses(&slice.content).0 > 0);
    let serving = Vec::from_iter(serving.filter_map(|slice| slice.cluster.as_deref()));

    let exists = |name: &String| services.iter().any(|service| service.target.key.name == *name);
    let readiness = if import.annotation.is_none() {
        Readiness::no("made by somebody else, and left alone")
    } else if let Some(unready) =
        import.status.conditions.get(READY).filter(|it| it.status != "True")
    {
        Readiness::of(unready)
    } else if let Some(name) = import.service_names().iter().find(|name| !exists(name)) {
        Readiness::no(&format!("its Service {name} is missing; the import's Events say why"))
    } else if service_type == ServiceType::ClusterSetIP && ips.is_empty() {
        Readiness::no("it has no IP; the import's Events say why")
    } else if ready_endpoints == 0 {
        Readiness::no(NO_READY_POD)
    } else {
        Readiness::YES
    };
    let row = Row::new(key, overview.doubt(readiness, &serving));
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
    fn new(key: &ObjectKey, readiness: Readiness) -> Self {
        let ObjectKey { namespace, name } = key.clone();
        Self { namespace, name, readiness }
    }

    fn cells(&self) -> [String; 3] {
        let [ready, problem] = self.readiness.cells();
        [format!("{}/{}", self.namespace, self.name), ready, problem]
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
        let overview = self.overview.text("Cloud Map");
        format!("{heading}\n{overview}\n{exports}\n{imports}{held}")
    }
}
