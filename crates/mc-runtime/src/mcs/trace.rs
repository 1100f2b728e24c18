//! The reads and the output of `status NAMESPACE/NAME`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use mc_core::api::{ServiceExport, ServiceExportStatus, ServiceImport, ServiceImportStatus};
use mc_core::conditions::Conditions;
use mc_core::locality::ClusterAffinity;
use mc_core::names::is_dns_label;
use mc_core::slices::{SliceContent, SliceFields};
use mc_core::trace::{Link, Local, Trace};
use mc_core::{ObjectKey, labels};
use serde::Deserialize;
use serde_json::Value;

use super::API_VERSIONS;
use super::peers::age;
use crate::cache::{Meta, Projection, Watch};
use crate::output::{Format, table};
use crate::{Kind, Runtime};

/// A Lease that is older has no holder, even if clocks disagree a little.
const STALE_LEASE: Duration = Duration::from_secs(60);

/// The argument of `status`.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Subject {
    /// Follow this Service from its pods to its import, and name the first broken link
    #[arg(value_name = "NAMESPACE/NAME", value_parser = service_key)]
    pub service: Option<ObjectKey>,
}

fn service_key(text: &str) -> Result<ObjectKey, &'static str> {
    let parts = text
        .split_once('/')
        .filter(|(namespace, name)| is_dns_label(namespace) && is_dns_label(name));
    parts
        .map(|(namespace, name)| ObjectKey::new(namespace, name))
        .ok_or("expected a Service's namespace and name, such as demo/web")
}

#[derive(Clone, PartialEq)]
struct Object {
    is_terminating: bool,
    annotations: BTreeMap<String, String>,
    json: Value,
}

impl Projection for Object {
    type Body = Value;
    type Index = ObjectKey;

    fn project(meta: Meta, json: Value) -> Result<Self> {
        Ok(Self {
            is_terminating: meta.deletion_timestamp.is_some(),
            annotations: meta.annotations,
            json,
        })
    }
}

/// Reads what this cluster has of the Service `key`. The operator holds `lease`, and puts the
/// annotation `mark` on its ServiceImports.
///
/// # Errors
///
/// If a read fails.
pub async fn read_local(
    runtime: &Runtime,
    key: &ObjectKey,
    lease: &str,
    mark: &str,
) -> Result<Local> {
    let list = async |kind, key: &ObjectKey, label| {
        runtime.reader::<Object>(Watch::of(kind)).fetch_by(key, label).await
    };
    let slices = async |label| -> Result<Vec<SliceContent>> {
        let slices = list(Kind::built_in::<EndpointSlice>(), key, Some(label)).await?;
        Ok(slices
            .iter()
            .filter_map(|it| SliceFields::deserialize(&it.json).ok()?.into_content())
            .collect())
    };
    let namespace =
        list(Kind::built_in::<Namespace>(), &ObjectKey::cluster_scoped(&key.namespace), None)
            .await?
            .pop();
    let service = list(Kind::built_in::<Service>(), key, None).await?.pop();
    let export = list(Kind::custom::<ServiceExport>(API_VERSIONS), key, None).await?.pop();
    let import = list(Kind::custom::<ServiceImport>(API_VERSIONS), key, None).await?.pop();
    Ok(Local {
        has_namespace: namespace.is_some_and(|it| !it.is_terminating),
        operator_problem: operator_problem(runtime, lease).await,
        service: service.map(|it| part(&it, "spec")),
        slices: slices(labels::SERVICE_NAME).await?,
        affinity: export
            .as_ref()
            .map(|it| ClusterAffinity::of(&it.annotations))
            .unwrap_or_default(),
        export: export.map(|it| Conditions(part::<ServiceExportStatus>(&it, "status").conditions)),
        is_import_foreign: import.as_ref().is_some_and(|it| !it.annotations.contains_key(mark)),
        import: import.map(|it| {
            (part(&it, "spec"), Conditions(part::<ServiceImportStatus>(&it, "status").conditions))
        }),
        hold: None,
        imported: slices(labels::IMPORT_NAME).await?,
    })
}

fn part<T: Default + serde::de::DeserializeOwned>(object: &Object, field: &str) -> T {
    T::deserialize(&object.json[field]).unwrap_or_default()
}

/// Why the operator that holds `lease` is not working. `None` also if there is no such Lease to be
/// seen, since it may run in another namespace, or without an election.
pub(super) async fn operator_problem(runtime: &Runtime, lease: &str) -> Option<String> {
    let (leases, namespace) =
        (runtime.reader::<Object>(Watch::of(Kind::built_in::<Lease>())), runtime.namespace());
    let spec = leases.fetch_as::<Lease>(&ObjectKey::new(namespace, lease)).await.ok()??.spec?;
    let is_held = spec.holder_identity.is_some_and(|holder| !holder.is_empty())
        && spec.renew_time.is_some_and(|renewed| age(renewed.0) < STALE_LEASE);
    (!is_held).then(|| format!("no operator holds the Lease, so nothing is kept up to date; see: kubectl -n {namespace} get pods"))
}

/// Prints `trace`.
///
/// # Errors
///
/// If it cannot be JSON.
pub fn print_trace(trace: Trace, format: Format) -> Result<()> {
    format.print(trace, |trace| {
        let row = |link: &Link| {
            [
                link.name.to_owned(),
                if link.ok { "yes" } else { "no" }.to_owned(),
                link.detail.clone(),
            ]
        };
        let verdict = trace
            .links
            .iter()
            .find(|link| !link.ok)
            .map_or("No link is broken.".to_owned(), |link| {
                format!("The first broken link is {}: {}", link.name, link.detail)
            });
        format!("{}\n{verdict}\n", table(["LINK", "OK", "DETAIL"], trace.links.iter().map(row)))
    })
}
