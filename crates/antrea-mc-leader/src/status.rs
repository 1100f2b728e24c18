//! The `status` command.

use antrea_mc_api::cluster_info::{ClusterInfo, overlaps};
use antrea_mc_api::exchange::{ExchangeResource, Payload, ResourceKind};
use k8s_openapi::jiff::Timestamp;
use mc_runtime::output::{Format, table};
use mc_runtime::{Runtime, mcs};
use serde::Serialize;

use crate::watched::{Caches, Index};

/// Changes only when a field of the JSON is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    version: u32,
    cluster_set: Option<String>,
    members: Vec<Member>,
    exports: Vec<Row>,
    imports: Vec<Row>,
    label_identities: usize,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct Member {
    id: String,
    ready: bool,
    /// By the member's clock.
    #[serde(rename = "lastHeartbeat")]
    last_heartbeat: Option<Timestamp>,
    #[serde(rename = "clusterInfo")]
    info: Option<ClusterInfo>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    /// Who exports it.
    members: Vec<String>,
    problem: Option<String>,
}

pub(crate) async fn print(runtime: &mut Runtime, format: Format) -> anyhow::Result<()> {
    let caches = Caches::watch(runtime);
    runtime.sync().await?;
    let (set, mut infos) = (caches.sets.current()?, Vec::new());
    let mut report = Report {
        version: FORMAT_VERSION,
        cluster_set: set.as_ref().map(|set| set.target.key.name.clone()),
        ..Report::default()
    };
    let is_label =
        |resource: &ExchangeResource| resource.resource_kind() == Some(ResourceKind::LabelIdentity);
    for group in caches.exports.keys().iter().filter(|key| matches!(key, Index::Group(_))) {
        for export in caches
            .exports
            .list(group)?
            .iter()
            .filter(|export| !is_label(export) || export.failure().is_some())
        {
            let members =
                Vec::from_iter(Some(export.cluster.clone()).filter(|member| !member.is_empty()));
            report.exports.push(Row {
                name: export.name.clone(),
                members,
                problem: export.failure().map(str::to_owned),
            });
        }
    }
    for group in caches.imports.keys().iter().filter(|key| matches!(key, Index::Group(_))) {
        for import in caches.imports.list(group)? {
            match &import.payload {
                Ok(Payload::Label(..)) => report.label_identities += 1,
                Ok(Payload::ClusterInfo(info)) => infos.push(ClusterInfo::clone(info)),
                payload => {
                    let members =
                        import.sources.iter().map(|source| source.cluster.clone()).collect();
                    let silent = Vec::from_iter(import.silent_sources()).join(" and ");
                    let silent = (!silent.is_empty())
                        .then(|| format!("the heartbeat of {silent} has stopped"));
                    let problem = payload.as_ref().err().cloned().or(silent);
                    report.imports.push(Row { name: import.name.clone(), members, problem });
                }
            }
        }
    }
    for announce in caches.announces.all()? {
        let mut statuses = set.iter().flat_map(|set| &set.status.cluster_statuses);
        let ready = statuses.any(|status| {
            status.cluster == announce.cluster && status.conditions.iter().all(|it| it.is_true())
        });
        let info = infos.iter().find(|info| info.cluster == announce.cluster).cloned();
        report.members.push(Member {
            id: announce.cluster.clone(),
            ready,
            last_heartbeat: announce.touched,
            info,
        });
        report
            .problems
            .extend(caches.warnings(&announce).into_iter().map(|warning| warning.message));
        report.problems.extend(announce.is_held.then(|| announce.hold_note(&caches.namespace)));
    }
    report.problems.extend(overlaps(&infos));
    report.problems.extend(
        set.is_none().then(|| format!("the namespace {} has no ClusterSet", caches.namespace)),
    );
    format.print(report, text)
}

fn text(report: Report) -> String {
    let member = |Member { id, ready, last_heartbeat, info }: Member| {
        let info = info.unwrap_or_default();
        [
            id,
            if ready { "yes" } else { "no" }.to_owned(),
            mcs::ago(last_heartbeat),
            info.gateway().to_owned(),
            info.service_cidr,
            info.pod_cidrs.join(","),
        ]
    };
    let row = |row: Row| [row.name, row.members.join(","), row.problem.unwrap_or_default()];
    let warnings: String =
        report.problems.iter().map(|warning| format!("Warning: {warning}\n")).collect();
    [
        table(
            ["MEMBER", "READY", "LAST HEARTBEAT", "GATEWAY", "SERVICE CIDR", "POD CIDRS"],
            report.members.into_iter().map(member),
        ),
        table(["EXPORT", "FROM", "CONFLICT"], report.exports.into_iter().map(row)),
        table(["IMPORT", "FROM", "PROBLEM"], report.imports.into_iter().map(row)),
        format!("Label identities: {}\n{warnings}", report.label_identities),
    ]
    .join("\n")
}
