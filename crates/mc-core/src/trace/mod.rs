//! Follows one Service from its pods to its import, for `status NAMESPACE/NAME`.

mod exporting;
mod importing;

use serde::Serialize;

use crate::ObjectKey;
use crate::api::ServiceImportSpec;
use crate::conditions::Conditions;
use crate::locality::ClusterAffinity;
use crate::service_fields::ServiceFields;
use crate::slices::SliceContent;

/// Changes only when a field of the JSON goes or changes its meaning.
const FORMAT_VERSION: u32 = 1;

/// What this cluster has under a Service's name.
#[derive(Default)]
pub struct Local {
    /// Whether the namespace exists, and is not being deleted.
    pub has_namespace: bool,
    /// Why no operator is working here, if that is known.
    pub operator_problem: Option<String>,
    /// The Service.
    pub service: Option<ServiceFields>,
    /// The Service's slices.
    pub slices: Vec<SliceContent>,
    /// The conditions of the ServiceExport, if there is one.
    pub export: Option<Conditions>,
    /// What its annotation asks for.
    pub affinity: ClusterAffinity,
    /// The spec and the conditions of the ServiceImport, if there is one.
    pub import: Option<(ServiceImportSpec, Conditions)>,
    /// Whether another program has made that ServiceImport.
    pub is_import_foreign: bool,
    /// Why the import is held, and the command that releases it.
    pub hold: Option<String>,
    /// The import's slices.
    pub imported: Vec<SliceContent>,
}

/// What the registry, Cloud Map or Antrea's leader, says of a Service.
pub enum Registry {
    /// This command has no means to ask it, and says why.
    NotChecked(String),
    /// It does not answer, or refuses.
    Failing(String),
    /// It has these exports, of any clusterset.
    Exports(Vec<Exporter>),
}

/// One cluster's export in the registry.
pub struct Exporter {
    /// The cluster's id.
    pub cluster: String,
    /// Its clusterset, if that is not this cluster's.
    pub other_set: Option<String>,
    /// Whether it is this cluster.
    pub is_own: bool,
    /// Whether its heartbeat has stopped.
    pub is_silent: bool,
    /// How many of its addresses are ready.
    pub ready: usize,
    /// Why the registry leaves the export out of the import, if it does.
    pub refusal: Option<String>,
}

/// The links between a Service's pods and its clients, in order.
#[derive(Serialize)]
pub struct Trace {
    version: u32,
    service: String,
    /// The name of the first link that is broken.
    pub broken: Option<&'static str>,
    /// The links that were checked.
    pub links: Vec<Link>,
}

/// One step on the way.
#[derive(Serialize)]
pub struct Link {
    /// What was checked.
    pub name: &'static str,
    /// Whether it works.
    pub ok: bool,
    /// What was found, and if it does not work, the fix.
    pub detail: String,
}

/// What was found if it works, or else the cause and its fix.
type Finding = Result<String, String>;

impl Trace {
    /// Checks each link of the Service `key`.
    pub fn of(key: &ObjectKey, local: &Local, registry: &Registry) -> Self {
        let namespace = match local.has_namespace {
            true => Ok("it exists".to_owned()),
            false => Err(format!(
                "this cluster lacks it, and so imports nothing there; run: kubectl create namespace {}",
                key.namespace
            )),
        };
        let mut findings = vec![("Namespace", namespace)];
        findings.extend(local.operator_problem.clone().map(|problem| ("Operator", Err(problem))));
        findings.extend(exporting::links(key, local, registry));
        findings.extend(importing::links(key, local, registry));
        let link = |(name, finding): (_, Finding)| Link {
            name,
            ok: finding.is_ok(),
            detail: finding.unwrap_or_else(|problem| problem),
        };
        let links = Vec::from_iter(findings.into_iter().map(link));
        let broken = links.iter().find(|link| !link.ok).map(|link| link.name);
        Self { version: FORMAT_VERSION, service: key.to_string(), broken, links }
    }
}

/// How many addresses of `slices` are ready, or would be if no others were preferred, and how many
/// there are.
pub fn count_addresses<'a>(slices: impl IntoIterator<Item = &'a SliceContent>) -> (usize, usize) {
    let mut all = std::collections::BTreeMap::new();
    for backend in slices.into_iter().flat_map(|slice| &slice.backends) {
        *all.entry(backend.address.ip()).or_insert(false) |= backend.as_exported().ready;
    }
    (all.values().filter(|is_ready| **is_ready).count(), all.len())
}
