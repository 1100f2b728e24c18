//! `status` without a Service: this member, its peers, and all of its exports and imports.

use antrea_mc_api::cluster_info::{ClusterInfo, Gateway, overlaps};
use antrea_mc_api::cluster_set::ClusterSets;
use mc_core::export::{READY, VALID};
use mc_core::import::NO_READY_POD;
use mc_core::trace::count_addresses;
use mc_runtime::Runtime;
use mc_runtime::cache::Cache;
use mc_runtime::mcs::{Overview, Readiness};
use mc_runtime::output::{Format, table};
use serde::Serialize;

use super::survey::Survey;
use crate::flags::Options;
use crate::local_exports::ServiceExport;
use crate::member::NAME;
use crate::membership::UNIQUE;
use crate::watched::{ImportKey, Imported};

/// Changes only when a field of the JSON goes or changes its meaning.
const FORMAT_VERSION: u32 = 1;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    version: u32,
    cluster_set: Option<String>,
    cluster: Option<String>,
    connected: bool,
    #[serde(flatten)]
    overview: Overview,
    gateway_node: Option<String>,
    /// The members that have a gateway, this one first.
    members: Vec<ClusterInfo>,
    exports: Vec<Export>,
    imports: Vec<Import>,
    policies: Vec<String>,
    label_identities: usize,
    /// What is kept although the leader has lost its import.
    held: Vec<Held>,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct Export {
    service: String,
    #[serde(flatten)]
    readiness: Readiness,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Import {
    service: String,
    ip: String,
    endpoints: usize,
    ready_endpoints: usize,
    #[serde(flatten)]
    readiness: Readiness,
}

#[derive(Serialize)]
struct Held {
    kind: &'static str,
    name: String,
    release: String,
}

pub(super) async fn print(
    runtime: &mut Runtime,
    options: &Options,
    format: Format,
) -> anyhow::Result<()> {
    let (sets, imported, exports) =
        (ClusterSets::watch(runtime), Imported::watch(runtime), ServiceExport::watch(runtime));
    let namespace = runtime.namespace().to_owned();
    let gateways: Cache<Gateway> =
        runtime.cache(antrea_mc_api::watch("Gateway").namespace(&namespace));
    runtime.sync().await?;

    let set = sets.current()?;
    let peers = Survey::take(runtime, set.as_deref(), None).await.map(|survey| survey.peers());
    let own = set.as_ref().map(|set| (set.spec.cluster.clone(), set.target.key.name.clone()));
    let overview = Overview::new(runtime, NAME, own.unwrap_or_default(), peers).await;
    let mut report = Report { version: FORMAT_VERSION, overview, ..Report::default() };
    match set {
        None => report.problems.push(format!("the namespace {namespace} has no ClusterSet")),
        Some(set) => {
            (report.cluster_set, report.cluster) =
                (Some(set.target.key.name.clone()), Some(set.spec.cluster.clone()));
            report.connected = set.status.ready_clusters > 0;
            let conditions =
                set.status.cluster_statuses.iter().flat_map(|leader| &leader.conditions);
            for condition in conditions.filter(|it| !it.is_true()) {
                report.problems.extend(match &*condition.kind {
                    "Ready" => Some(format!("not connected to the leader: {}", condition.message)),
                    UNIQUE => Some(condition.message.clone()),
                    _ => None,
                });
            }
        }
    }
    if let Some(gateway) = gateways.all()?.first() {
        report.gateway_node = Some(gateway.target.key.name.clone());
        let cluster = report.cluster.as_deref().unwrap_or_default();
        report.members.push(gateway.cluster_info(cluster, &options.pod_cidrs));
    }
    report.members.extend(imported.clusters.all()?.iter().map(|cluster| cluster.info.clone()));
    report.problems.extend(overlaps(&report.members));
    for key in exports.keys() {
        let export = match exports.get(&key) {
            Ok(Some(export)) if options.export_selector.matches(&export.labels) => export,
            Ok(_) => continue,
            Err(error) => {
                report
                    .exports
                    .push(Export { service: key.to_string(), readiness: Readiness::no(&error) });
                continue;
            }
        };
        let conditions = [VALID, READY].map(|kind| export.conditions.get(kind));
        let readiness = match conditions.into_iter().flatten().find(|it| it.status != "True") {
            Some(unready) => Readiness::of(unready),
            None if conditions[0].is_none() => Readiness::no("no controller has seen it yet"),
            None => report.overview.doubt(Readiness::YES, &[]),
        };
        report.exports.push(Export { service: key.to_string(), readiness });
    }
    for import_key in imported.services.keys() {
        report.imports.extend(import_row(&imported, &report.overview, &import_key)?);
    }
    report.policies = imported
        .policies
        .all()?
        .iter()
        .filter(|policy| policy.is_ours)
        .map(|policy| policy.target.key.name.clone())
        .collect();
    report.label_identities =
        imported.identities.keys().iter().filter(|key| matches!(key, ImportKey::Label(_))).count();
    for (_, primary) in imported.held() {
        let (name, release) = (primary.target.key.to_string(), primary.release());
        report.held.push(Held { kind: primary.kind, name, release });
    }
    format.print(report, text)
}

fn import_row(
    imported: &Imported,
    overview: &Overview,
    key: &ImportKey,
) -> anyhow::Result<Option<Import>> {
    let Some(service) = imported.services.get(key)?.filter(|service| service.is_ours) else {
        return Ok(None);
    };
    let (slices, import) = (imported.slices.list(key)?, imported.service_imports.get(key)?);
    let (ready_endpoints, endpoints) =
        count_addresses(slices.iter().flat_map(|slice| &slice.content));
    let serving = slices.iter().filter(|slice| count_addresses(&slice.content).0 > 0);
    let serving =
        Vec::from_iter(serving.map(|slice| slice.cluster.as_ref().map_or("", |id| id.as_str())));
    let readiness = match &import {
        Some(import) if !import.is_ours(Some(&service)) => {
            Readiness::no("another controller has its ServiceImport")
        }
        Some(import) if let Some(ready) = import.status.conditions.get(READY) => {
            Readiness::of(ready)
        }
        _ if ready_endpoints == 0 => Readiness::no(NO_READY_POD),
        _ => Readiness::YES,
    };
    Ok(Some(Import {
        service: service.target.key.to_string(),
        ip: service.ips.first().map_or("None", String::as_str).to_owned(),
        endpoints,
        ready_endpoints,
        readiness: overview.doubt(readiness, &serving),
    }))
}

fn text(report: Report) -> String {
    let [cluster, set, node] = [report.cluster, report.cluster_set, report.gateway_node]
        .map(|name| name.unwrap_or("none".to_owned()));
    let member = |info: ClusterInfo| {
        [
            info.cluster.clone(),
            info.gateway().to_owned(),
            info.service_cidr,
            info.pod_cidrs.join(","),
        ]
    };
    let import = |it: Import| {
        let [ready, problem] = it.readiness.cells();
        [it.service, ready, it.ip, format!("{}/{}", it.ready_endpoints, it.endpoints), problem]
    };
    let export = |it: Export| {
        let [ready, problem] = it.readiness.cells();
        [it.service, ready, problem]
    };
    let held = report.held.iter().map(|Held { kind, name, release }| {
        format!("the {kind} {name} is held, since the leader has lost its import; to release it: {release}")
    });
    let warnings = report.problems.into_iter().chain(held);
    let warnings: String = warnings.map(|warning| format!("Warning: {warning}\n")).collect();
    [
        format!(
            "Member: {cluster}\nClusterSet: {set}, {}connected\nGateway Node: {node}\n",
            if report.connected { "" } else { "not " }
        ),
        table(
            ["MEMBER", "GATEWAY", "SERVICE CIDR", "POD CIDRS"],
            report.members.into_iter().map(member),
        ),
        report.overview.text("Leader"),
        table(["EXPORT", "READY", "WHY NOT"], report.exports.into_iter().map(export)),
        table(
            ["IMPORT", "READY", "IP", "ENDPOINTS", "WHY NOT"],
            report.imports.into_iter().map(import),
        ),
        format!(
            "Policies: {}\nLabel identities: {}\n{warnings}",
            report.policies.len(),
            report.label_identities
        ),
    ]
    .join("\n")
}
