//! Applies the plans for one import, kind by kind.

use std::sync::Arc;

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::jiff::Timestamp;
use mc_core::labels;
use mc_runtime::cache::{Cached, ObjectVersion};
use mc_runtime::queue::{Pending, is_transient};
use mc_runtime::writer::{Change, Rejection};
use serde_json::{Value, json};

use super::plan::{DesiredImport, ServicePlan};
use super::watched::{Derived, Import};
use super::{Importer, Purpose, warnings};

impl Importer {
    /// Applies the plans. The Services of the `spared` clusters stay, though they are not sources.
    pub(super) async fn apply(
        &self,
        desired: &DesiredImport<'_>,
        import: Option<Cached<Import>>,
        spared: &[&str],
    ) -> anyhow::Result<()> {
        let imports = &self.caches.imports;
        let listed = import.as_ref().map(|import| import.spec.ips.clone()).unwrap_or_default();
        let mut service_plans = self.find_services(desired, import.as_deref(), &listed).await?;
        let mut import = match import {
            Some(import) => import,
            None => {
                let create = desired.create_import(&desired.import_status(&service_plans, &listed));
                let created = self.writer.apply(imports, create).await?;
                self.announce(desired.key, "importing");
                created.context("the new ServiceImport is gone")?
            }
        };

        // A Service that is refused does not hold up the others.
        let mut outcome = Ok(());
        for service_plan in &mut service_plans {
            let applied = self.apply_service(desired, service_plan, &import.target).await;
            if applied.as_ref().is_err_and(|error| !is_transient(error)) {
                let slices = &self.caches.slices;
                let deletes = desired.withdrawals(&service_plan.name, &slices.list(desired.key)?);
                outcome = outcome.and(self.writer.apply_each(slices, deletes).await);
            }
            outcome = outcome.and(applied);
        }
        let import_status = desired.import_status(&service_plans, &listed);
        let update = desired.update_import(&import, &import_status);
        outcome = outcome.and(self.writer.update(imports, &mut import, update).await);
        if outcome.as_ref().is_err_and(is_transient) {
            return outcome;
        }
        let is_kept = desired.update_import(&import, &import_status).is_none();
        // A Service stays for as long as DNS names its IP.
        let is_spared = |service: &Derived| {
            service.ips.iter().any(|ip| import.spec.ips.contains(ip))
                || service.cluster_label.as_deref().is_some_and(|id| spared.contains(&id))
        };
        let kept: Vec<_> =
            service_plans.iter().map(|service_plan| service_plan.name.as_str()).collect();
        outcome = outcome.and(self.remove_services(desired.key, &kept, is_spared).await);

        let operating = matches!(self.purpose, Purpose::Operate(..));
        let ready =
            operating.then(|| desired.ready_condition(&import_status, outcome.as_ref().err()));
        let status = desired.update_status(&import, &import_status, ready, Timestamp::now());
        outcome = outcome.and(self.writer.update(imports, &mut import, status).await);
        for warning in warnings::about(desired.key, &import_status) {
            self.warn(desired.key, warning).await;
        }
        outcome?;
        // Just after an upgrade the API server still prunes by the old CRD. No event would enqueue
        // the import afterwards, so fail in order to retry.
        if !is_kept {
            bail!(Pending(format!(
                "the ServiceImport {} does not keep what is written",
                desired.key
            )));
        }
        Ok(())
    }

    /// Plans the import's Services, reading live where needed. The cache selects by label, so it
    /// lacks a Service that has lost the label, and any other Service with a name that we want.
    async fn find_services<'a>(
        &self,
        desired: &'a DesiredImport<'a>,
        import: Option<&Import>,
        listed: &[String],
    ) -> anyhow::Result<Vec<ServicePlan<'a>>> {
        let (key, services) = (desired.key, &self.caches.services);
        let mut owned: Vec<_> = services.list(key)?.into_iter().map(Arc::unwrap_or_clone).collect();
        for name in import.map(Import::service_names).unwrap_or_default() {
            if !owned.iter().any(|service| service.target.key.name == name) {
                owned.extend(services.fetch(&key.sibling(name)).await?);
            }
        }
        owned.retain(|service| service.belongs_to(key));

        let mut service_plans = desired.service_plans(listed, owned);
        let needs_name = |service_plan: &&mut ServicePlan| {
            let keeps_name =
                service_plan.predecessor.iter().any(|old| old.target.key.name == service_plan.name);
            service_plan.current.is_none() && !keeps_name
        };
        'service_plans: for service_plan in service_plans.iter_mut().filter(needs_name) {
            let names = desired.names_for(service_plan.role);
            for name in &names {
                let service = services.fetch(&key.sibling(name)).await?;
                if service.as_ref().is_none_or(|service| service.belongs_to(key)) {
                    (service_plan.name, service_plan.current) = (name.clone(), service);
                    continue 'service_plans;
                }
            }
            let [usual, fallback] = names;
            bail!(
                "cannot import {key}: others own the Services {usual} and {fallback}; delete one"
            );
        }
        Ok(service_plans)
    }

    /// Writes one Service and its slices. `service_plan.current` is then the Service, if it exists.
    async fn apply_service(
        &self,
        desired: &DesiredImport<'_>,
        service_plan: &mut ServicePlan<'_>,
        import: &ObjectVersion,
    ) -> anyhow::Result<()> {
        let (services, slices) = (&self.caches.services, &self.caches.slices);
        let foreign = self.foreign_metadata(desired, service_plan).await?;
        let mut written = self.write_service(desired, service_plan, import, &foreign).await;
        // Retry without the inherited IP: it has been taken, or the cluster's range has changed.
        if written
            .as_ref()
            .err()
            .and_then(Rejection::of)
            .and_then(|it| it.invalid_field("spec.clusterIP"))
            .is_some()
            && !std::mem::take(&mut service_plan.inherited).is_empty()
        {
            written = self.write_service(desired, service_plan, import, &foreign).await;
        }
        written?;
        let distribution = desired.distribution_change(service_plan);
        let Some(service) = &mut service_plan.current else { return Ok(()) };
        let changes =
            desired.slice_changes(service_plan.role, &service.target, &slices.list(desired.key)?);
        self.writer.apply_in_order(slices, changes).await?;
        self.writer.update(services, service, distribution).await
    }

    /// The labels and annotations that others put on the Service that is about to be replaced.
    async fn foreign_metadata(
        &self,
        desired: &DesiredImport<'_>,
        service_plan: &ServicePlan<'_>,
    ) -> anyhow::Result<Value> {
        let unfit = service_plan
            .current
            .as_ref()
            .filter(|it| it.service_type != desired.service.service_type);
        let Some(old) = unfit.or(service_plan.predecessor.as_ref()) else { return Ok(json!({})) };
        let live: Option<Service> = self.caches.services.fetch_as(&old.target.key).await?;
        let metadata = live.unwrap_or_default().metadata;
        let mut theirs = metadata.labels.unwrap_or_default();
        theirs.retain(|key, _| {
            ![labels::IMPORT_NAME, labels::SOURCE_CLUSTER].contains(&key.as_str())
        });
        Ok(json!({"labels": theirs, "annotations": metadata.annotations}))
    }

    async fn write_service(
        &self,
        desired: &DesiredImport<'_>,
        service_plan: &mut ServicePlan<'_>,
        import: &ObjectVersion,
        foreign: &Value,
    ) -> anyhow::Result<()> {
        for mut change in desired.service_changes(service_plan, import) {
            if let Change::Create(service) = &mut change {
                json_patch::merge(&mut service["metadata"], foreign);
            }
            service_plan.current = self.writer.apply(&self.caches.services, change).await?;
            service_plan.predecessor = None;
        }
        Ok(())
    }
}
