//! Applies the plans for one import, kind by kind.

use std::sync::Arc;

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::jiff::Timestamp;
use mc_core::labels;
use mc_runtime::cache::{Cache, Cached, ObjectVersion, Projection};
use mc_runtime::queue::{Pending, is_transient};
use mc_runtime::writer::Change;
use mc_runtime::writer::Rejection;
use serde_json::{Value, json};

use super::plan::{Front, Wanted};
use super::watched::{Derived, Import};
use super::{Importer, Purpose, warnings};

impl Importer {
    /// `spared` are clusters whose Services stay although they are no source.
    pub(super) async fn show(
        &self,
        wanted: &Wanted<'_>,
        import: Option<Cached<Import>>,
        spared: &[&str],
    ) -> anyhow::Result<()> {
        let imports = &self.caches.imports;
        let listed = import.as_ref().map(|import| import.spec.ips.clone()).unwrap_or_default();
        let mut fronts = self.find_fronts(wanted, import.as_deref(), &listed).await?;
        let mut import = match import {
            Some(import) => import,
            None => {
                let create = wanted.create_import(&wanted.shown(&fronts, &listed));
                let created = self.writer.apply(imports, create).await?;
                self.announce(wanted.key, "importing");
                created.context("the new ServiceImport is gone")?
            }
        };

        // A Service that is refused does not hold up the others.
        let mut outcome = Ok(());
        for front in &mut fronts {
            outcome = outcome.and(self.show_front(wanted, front, &import.target).await);
        }
        let shown = wanted.shown(&fronts, &listed);
        outcome = outcome
            .and(self.apply(imports, wanted.update_import(&import, &shown), &mut import).await);
        if outcome.as_ref().is_err_and(is_transient) {
            return outcome;
        }
        let is_kept = wanted.update_import(&import, &shown).is_none();
        // A Service stays for as long as DNS names its IP.
        let is_spared = |service: &Derived| {
            service.ips.iter().any(|ip| import.spec.ips.contains(ip))
                || service.cluster_label.as_deref().is_some_and(|id| spared.contains(&id))
        };
        let kept: Vec<_> = fronts.iter().map(|front| front.name.as_str()).collect();
        outcome = outcome.and(self.remove_services(wanted.key, &kept, is_spared).await);

        let operating = matches!(self.purpose, Purpose::Operate(..));
        let ready = operating.then(|| wanted.verdict(&shown, outcome.as_ref().err()));
        let status = wanted.update_status(&import, &shown, ready, Timestamp::now());
        outcome = outcome.and(self.apply(imports, status, &mut import).await);
        for warning in warnings::about(wanted.key, &shown) {
            self.warn(wanted.key, warning).await;
        }
        outcome?;
        // For a moment after an upgrade the API server prunes by the old CRD, and then nothing
        // changes that would enqueue us.
        if !is_kept {
            bail!(Pending(format!(
                "the ServiceImport {} does not keep what is written",
                wanted.key
            )));
        }
        Ok(())
    }

    /// The cache goes by a label, so it lacks a Service that has lost it, and whatever else may
    /// have a name that we want.
    async fn find_fronts<'a>(
        &self,
        wanted: &'a Wanted<'a>,
        import: Option<&Import>,
        listed: &[String],
    ) -> anyhow::Result<Vec<Front<'a>>> {
        let (key, services) = (wanted.key, &self.caches.services);
        let mut owned: Vec<_> = services.list(key)?.into_iter().map(Arc::unwrap_or_clone).collect();
        for name in import.map(Import::service_names).unwrap_or_default() {
            if !owned.iter().any(|service| service.target.key.name == name) {
                owned.extend(services.fetch(&key.sibling(name)).await?);
            }
        }
        owned.retain(|service| service.belongs_to(key));

        let mut fronts = wanted.fronts(listed, owned);
        let needs_name = |front: &&mut Front| {
            let keeps_name = front.predecessor.iter().any(|old| old.target.key.name == front.name);
            front.current.is_none() && !keeps_name
        };
        'fronts: for front in fronts.iter_mut().filter(needs_name) {
            let names = wanted.names_for(front.role);
            for name in &names {
                let service = services.fetch(&key.sibling(name)).await?;
                if service.as_ref().is_none_or(|service| service.belongs_to(key)) {
                    (front.name, front.current) = (name.clone(), service);
                    continue 'fronts;
                }
            }
            let [usual, fallback] = names;
            bail!(
                "cannot import {key}: others own the Services {usual} and {fallback}; delete one"
            );
        }
        Ok(fronts)
    }

    /// Leaves the Service in `front`, as far as it exists.
    async fn show_front(
        &self,
        wanted: &Wanted<'_>,
        front: &mut Front<'_>,
        import: &ObjectVersion,
    ) -> anyhow::Result<()> {
        let (services, slices) = (&self.caches.services, &self.caches.slices);
        let foreign = self.foreign_metadata(wanted, front).await?;
        let mut written = self.write_service(wanted, front, import, &foreign).await;
        // Somebody else has been given the IP meanwhile, or the cluster's range has changed.
        if written
            .as_ref()
            .err()
            .and_then(Rejection::of)
            .and_then(|it| it.invalid_field("spec.clusterIP"))
            .is_some()
            && !std::mem::take(&mut front.inherited).is_empty()
        {
            written = self.write_service(wanted, front, import, &foreign).await;
        }
        written?;
        let distribution = wanted.distribution_change(front);
        let Some(service) = &mut front.current else { return Ok(()) };
        for change in wanted.slice_changes(front.role, &service.target, &slices.list(wanted.key)?) {
            self.writer.apply(slices, change).await?;
        }
        self.apply(services, distribution, service).await
    }

    /// The labels and annotations of others on the Service that is about to be replaced, if one is.
    async fn foreign_metadata(
        &self,
        wanted: &Wanted<'_>,
        front: &Front<'_>,
    ) -> anyhow::Result<Value> {
        let unfit =
            front.current.as_ref().filter(|it| it.service_type != wanted.service.service_type);
        let Some(old) = unfit.or(front.predecessor.as_ref()) else { return Ok(json!({})) };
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
        wanted: &Wanted<'_>,
        front: &mut Front<'_>,
        import: &ObjectVersion,
        foreign: &Value,
    ) -> anyhow::Result<()> {
        for mut change in wanted.service_changes(front, import) {
            if let Change::Create(service) = &mut change {
                json_patch::merge(&mut service["metadata"], foreign);
            }
            front.current = self.writer.apply(&self.caches.services, change).await?;
            front.predecessor = None;
        }
        Ok(())
    }

    async fn apply<P: Projection>(
        &self,
        cache: &Cache<P>,
        change: Option<Change>,
        object: &mut Cached<P>,
    ) -> anyhow::Result<()> {
        if let Some(change) = change
            && let Some(changed) = self.writer.apply(cache, change).await?
        {
            *object = changed;
        }
        Ok(())
    }
}
