//! The `status` command. It reads only this cluster, so it works while the leader is away.

use antrea_mc_api::cluster_info::{ClusterInfo, Gateway, overlaps};
use antrea_mc_api::cluster_set::ClusterSets;
use mc_runtime::Runtime;
use mc_runtime::cache::Cache;
use mc_runtime::output::{Format, table};
use serde::Serialize;

use crate::flags::Options;
use crate::local_exports::ServiceExport;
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
    problem: Option<String>,
}

#[derive(Serialize)]
struct Import {
    service: String,
    ip: String,
    endpoints: usize,
    problem: Option<&'static str>,
}

#[derive(Serialize)]
struct Held {
    kind: &'static str,
    name: String,
    release: String,
}

pub(crate) async fn print(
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

    let mut report = Report { version: FORMAT_VERSION, ..Report::default() };
    match sets.current()? {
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
                let problem = Some(error.to_string());
                report.exports.push(Export { service: key.to_string(), problem });
                continue;
            }
        };
        let problem = export
            .conditions
            .get("Valid")
            .map_or(Some("no controller has seen it yet".to_owned()), |valid| {
                (valid.status != "True").then(|| valid.message.clone())
            });
        report.exports.push(Export { service: export.target.key.to_string(), problem });
    }
    for import_key in imported.services.keys() {
        let Some(service) = imported.services.get(&import_key)?.filter(|service| service.is_ours)
        else {
            continue;
        };
        let endpoints = imported
            .slices
            .list(&import_key)?
            .iter()
            .flat_map(|slice| &slice.content)
            .map(|content| content.backends.len())
            .sum();
        let is_taken = imported
            .service_imports
            .get(&import_key)?
            .is_some_and(|import| import.ips != [&*service.ip]);
        let problem = is_taken.then_some("another controller has its ServiceImport");
        report.imports.push(Import {
            service: service.target.key.to_string(),
            ip: service.ip.clone(),
            endpoints,
            problem,
        });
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
        [it.service, it.ip, it.endpoints.to_string(), it.problem.unwrap_or_default().to_owned()]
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
        table(
            ["EXPORT", "PROBLEM"],
            report.exports.into_iter().map(|it| [it.service, it.problem.unwrap_or_default()]),
        ),
        table(["IMPORT", "IP", "ENDPOINTS", "PROBLEM"], report.imports.into_iter().map(import)),
        format!(
            "Policies: {}\nLabel identities: {}\n{warnings}",
            report.policies.len(),
            report.label_identities
        ),
    ]
    .join("\n")
}
