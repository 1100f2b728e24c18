//! The changes to the ServiceImport itself.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::Timestamp;
use mc_core::api::ServiceImportSpec;
use mc_core::conditions::ConditionUpdate;
use mc_core::export::READY;
use mc_core::locality::ClusterAffinity;
use mc_core::model::{ClusterId, Port, ServiceType, Source};
use mc_core::{derived, import, labels};
use mc_runtime::cache::Cached;
use mc_runtime::writer::{Change, Rejection};
use serde_json::{Value, json};

use super::{DesiredImport, Role, ServicePlan};
use crate::import::exported_keys::Exported;
use crate::import::watched::Import;
use crate::labels::{RELEASE, SOURCES};

/// What the import says about its derived Services.
pub(in crate::import) struct ImportStatus<'a> {
    /// The name of the Service that leads to each exporting cluster.
    names: BTreeMap<ClusterId, String>,
    ips: Vec<String>,
    /// How many more IPs there are than the CRD takes.
    pub unlisted_ips: usize,
    /// The clusters that have no family in common with their Service.
    pub unreachable: Vec<&'a Source<'a>>,
    /// The Service that routes to every exporting cluster, if one does.
    backend: Option<String>,
}

impl DesiredImport<'_> {
    /// `listed` are the IPs that the import has now.
    pub(in crate::import) fn import_status<'a>(
        &'a self,
        service_plans: &[ServicePlan<'a>],
        listed: &[String],
    ) -> ImportStatus<'a> {
        let mut service_plans: Vec<_> =
            service_plans.iter().filter(|f| !matches!(f.role, Role::Retired(_))).collect();
        let (mut names, mut unreachable) = (BTreeMap::new(), Vec::new());
        for service_plan in &service_plans {
            let families =
                service_plan.current.as_ref().map_or(&[][..], |service| &service.families);
            for source in self.sources_of(service_plan.role) {
                names.insert(source.cluster.clone(), service_plan.name.clone());
                if !families.is_empty() && !source.families.iter().any(|f| families.contains(f)) {
                    unreachable.push(source);
                }
            }
        }

        // DNS must not send clients to a cluster without pods while another has some.
        let has_pods = |service_plan: &&ServicePlan| {
            self.sources_of(service_plan.role).iter().any(|s| !s.endpoints.is_empty())
        };
        service_plans.retain(|service_plan| !service_plan.ips().is_empty());
        if service_plans.iter().any(has_pods) {
            service_plans.retain(has_pods);
        }
        let is_own =
            |service_plan: &&ServicePlan| service_plan.role.cluster() == Some(self.own_cluster);
        if self.affinity == ClusterAffinity::Local
            && self.has_own_ready()
            && service_plans.iter().any(is_own)
        {
            service_plans.retain(is_own);
        }
        let mut ips: Vec<_> =
            service_plans.iter().flat_map(|service_plan| service_plan.ips()).cloned().collect();
        if !self.single_ip {
            ips.sort_by_key(|ip| listed.iter().position(|old| old == ip).unwrap_or(usize::MAX));
        }
        let most = self.schema.most_ips.unwrap_or(usize::MAX).min(ips.len());
        let unlisted_ips = ips.split_off(most).len();
        let mut services = BTreeSet::from_iter(names.values().cloned());
        let has_one = services.len() == 1 && self.service.service_type == ServiceType::ClusterSetIP;
        let backend = services.pop_first().filter(|_| has_one && self.names_backend);
        ImportStatus { names, ips, unlisted_ips, unreachable, backend }
    }

    pub(in crate::import) fn create_import(&self, import_status: &ImportStatus) -> Change {
        let spec = derived::import_spec(&self.service, import_status.ips.clone());
        let mut import = json!(derived::service_import(self.key, spec, &import_status.names));
        json_patch::merge(
            &mut import["metadata"],
            &self.exported().patch_from(&Exported::default()),
        );
        if let Some(sources) = self.sources.annotation() {
            import["metadata"]["annotations"][SOURCES] = sources.into();
        }
        if let Some(backend) = &import_status.backend {
            import["metadata"]["annotations"][labels::DERIVED_SERVICE] = json!(backend);
        }
        if let Some(spec) = import["spec"].as_object_mut() {
            spec.retain(|field, _| self.schema.keeps(field));
        }
        Change::Create(import)
    }

    /// Brings the metadata and the spec up to date.
    pub(in crate::import) fn update_import(
        &self,
        import: &Cached<Import>,
        import_status: &ImportStatus,
    ) -> Option<Change> {
        let mut patch = Value::Null;
        if self.exported() != import.exported {
            patch["metadata"] = self.exported().patch_from(&import.exported);
        }
        let annotation = derived::derived_service_annotation(&import_status.names);
        if !import.annotation.as_deref().is_some_and(|old| same_entries(old, &annotation)) {
            patch["metadata"]["annotations"][labels::DERIVED_SERVICE_ANNOTATION] =
                annotation.into();
        }
        if import.backend != import_status.backend {
            patch["metadata"]["annotations"][labels::DERIVED_SERVICE] =
                json!(import_status.backend);
        }
        if self.sources != import.sources {
            patch["metadata"]["annotations"][SOURCES] = json!(self.sources.annotation());
        }
        // A release applies once. Left in place, it would also release exports that are lost later.
        if import.release.is_some() {
            patch["metadata"]["annotations"][RELEASE] = Value::Null;
        }
        let old = comparable(import.spec.clone());
        let new = comparable(derived::import_spec(&self.service, import_status.ips.clone()));
        for (field, _) in [&old, &new].into_iter().filter_map(Value::as_object).flatten() {
            if self.schema.keeps(field) && old[field] != new[field] {
                patch["spec"][field] = new[field].clone();
            }
        }
        (!patch.is_null()).then(|| Change::Patch(import.target.clone(), patch))
    }

    /// Brings the status up to date. If `ready` is `None`, the conditions are left alone.
    pub(in crate::import) fn update_status(
        &self,
        import: &Cached<Import>,
        import_status: &ImportStatus,
        ready: Option<ConditionUpdate>,
        now: Timestamp,
    ) -> Option<Change> {
        let clusters = Vec::from_iter(import_status.names.keys().map(ClusterId::as_str));
        let patch = import.status.patch(self.schema, &clusters, ready, now)?;
        Some(Change::PatchStatus(import.target.clone(), patch))
    }

    /// The Ready condition, given the first `failure` to write a derived object.
    pub(in crate::import) fn ready_condition(
        &self,
        import_status: &ImportStatus,
        failure: Option<&anyhow::Error>,
    ) -> ConditionUpdate {
        let has_ips = self.service.service_type == ServiceType::ClusterSetIP;
        let bad_family =
            failure.and_then(Rejection::of).and_then(|it| it.invalid_field("spec.ipFamilies"));
        let (reason, message) = match failure.map(|error| format!("{error:#}")) {
            Some(refusal) if bad_family.is_some() => ("IPFamilyNotSupported", refusal),
            Some(failure) => ("Pending", failure),
            None if has_ips && import_status.unreachable.len() == self.service.sources.len() => (
                "IPFamilyNotSupported",
                "this cluster lacks the IP family of every export; export one that it has"
                    .to_owned(),
            ),
            None => {
                let dropped = self.dropped.iter().map(|id| import::dropped(id.as_str()));
                let serves = |port: &Port| {
                    let mut all = self.service.sources.iter().flat_map(|source| &source.endpoints);
                    all.any(|it| it.backend.ready && it.service_port.same_number(port))
                };
                let unserved = import::unserved(&self.service.ports, serves);
                let remarks =
                    Vec::from_iter(dropped.chain(unserved).chain(self.sources.hold_note(self.key)));
                let silent = Vec::from_iter(self.silent.iter().map(|id| id.as_str()));
                let silent = (!silent.is_empty()).then(|| import::only_silent(&silent));
                return import::ready(self.has_ready(), self.outage.clone().or(silent), &remarks);
            }
        };
        ConditionUpdate::new(READY, false, reason, message)
    }

    fn exported(&self) -> Exported {
        Exported::desired(self.service.settings)
    }
}

/// The spec with its ports sorted, since AWS's controller writes them in any order.
fn comparable(mut spec: ServiceImportSpec) -> Value {
    spec.ports.sort_by(|a, b| a.name.cmp(&b.name));
    json!(spec)
}

/// Whether two derived-service annotations say the same. AWS's controller writes the
/// entries in any order.
pub(super) fn same_entries(left: &str, right: &str) -> bool {
    let entries = |text| serde_json::from_str::<BTreeSet<BTreeMap<String, String>>>(text).ok();
    entries(left) == entries(right)
}
