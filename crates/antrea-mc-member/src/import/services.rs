//! The reconcile of an imported Service: the Service, then its slices, then the ServiceImport.

use std::collections::BTreeSet;
use std::time::Instant;

use antrea_mc_api::exchange::{ExchangeResource, ResourceKind};
use antrea_mc_api::subsets::Subsets;
use anyhow::{Context, Result};
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_core::conditions::ConditionUpdate;
use mc_core::model::ClusterId;
use mc_runtime::cache::Cached;
use mc_runtime::queue::{Action, is_transient};
use mc_runtime::writer::{Change, Rejection};

use super::plan::endpoints::{Desired, Own};
use super::plan::service::{Current, Plan};
use super::plan::{Kind, Step, service, service_import, slices};
use super::reconciliation::Reconciliation;
use crate::member::{Member, OUTAGE};
use crate::watched::Service;

impl Reconciliation<'_> {
    pub(super) async fn service(&self, exported: &ObjectKey) -> Result<Action> {
        let Member { namespaces, imported, .. } = self.member;
        let namespace = namespaces.get(&ObjectKey::cluster_scoped(&exported.namespace))?;
        let has_namespace = namespace.is_some_and(|namespace| !namespace.is_deleting);
        let (import, current) = (self.import(ResourceKind::Service), self.current()?);
        let (change, spec) = match service::plan(exported, import, has_namespace, &current) {
            Plan::Done(steps) => {
                self.empty_imports.set(exported, false);
                return self.execute(steps).await.map(|()| Action::AwaitChange);
            }
            Plan::Import { steps, change, spec } => {
                self.execute(steps).await.map(|()| (change, spec))?
            }
        };
        let is_patch = matches!(change, Some(Change::Patch(..)));
        // A Service whose patch is refused still follows its endpoints.
        let (written, outcome) = match self.write_service(exported, change).await {
            Ok(written) => (written, Ok(())),
            Err(error) if is_transient(&error) || !is_patch => return Err(error),
            Err(error) => (None, Err(error)),
        };
        let Some(service) = written.as_ref().or(current.service.as_deref()) else {
            return Ok(Action::AwaitChange);
        };
        let (own, endpoints) =
            (self.own(exported, service).await?, self.import(ResourceKind::Endpoints));
        let (mut ready, mut action) = (None, Action::AwaitChange);
        if let Some(Err(why)) = endpoints.map(|import| &import.payload) {
            self.skip(ResourceKind::Endpoints, why).await;
        } else {
            let (none, now) = (Subsets::default(), Instant::now());
            let mut subsets = endpoints.and_then(ExchangeResource::subsets).unwrap_or(&none);
            let of_others = || {
                imported.subsets_of(&self.key).unwrap_or_default().only(|it, ip| !own.has(it, ip))
            };
            let with_awaited;
            if let Some((awaited, until)) =
                self.member.held_imports.recovery.awaited(&self.key, subsets, now, of_others)
            {
                with_awaited = Subsets::union([subsets.clone(), awaited]);
                (subsets, action) = (&with_awaited, Action::Requeue(until - now));
            }
            let desired =
                self.write_slices(exported, service, &own, (subsets, spec.distribution())).await?;
            let silent = endpoints.into_iter().flat_map(ExchangeResource::silent_sources);
            let silent = Vec::from_iter(silent.filter(|id| *id != own.cluster.as_str()));
            let doubt = self.member.has_outage().then_some(OUTAGE);
            ready = Some((service_import::ready(&desired, &spec.ports, &silent, doubt), desired));
        }
        outcome?;
        let current = imported.service_imports.get(&self.key)?;
        self.execute(service_import::plan(
            exported,
            (service, spec),
            &self.schema.get()?,
            current.as_deref(),
        ))
        .await?;
        if let Some((ready, desired)) = ready {
            // Antrea's leader lists no sources.
            let sources =
                endpoints.iter().flat_map(|it| &it.sources).map(|source| &*source.cluster);
            let named = desired
                .subsets
                .iter()
                .filter_map(|(it, _)| it.cluster.as_ref().map(ClusterId::as_str));
            self.report(service, Some(sources.chain(named).collect()), ready).await?;
        }
        Ok(action)
    }

    /// Updates only this cluster's own endpoints. With no import to go by, the others' stay as they
    /// are.
    pub(super) async fn follow_own_endpoints(&self, exported: &ObjectKey) -> Result<()> {
        let Current { service, endpoints, .. } = self.current()?;
        // The addresses of a Service that Antrea's controller has left are not in our slices yet.
        let has_old_addresses = endpoints.is_some_and(|old| !old.is_empty);
        let Some(service) = service.filter(|service| service.is_ours && !has_old_addresses) else {
            self.empty_imports.set(exported, false);
            return Ok(());
        };
        let distribution = service.distribution.as_deref();
        let (own, subsets) =
            (self.own(exported, &service).await?, self.member.imported.subsets_of(&self.key)?);
        let desired = self.write_slices(exported, &service, &own, (&subsets, distribution)).await?;
        let doubt = match service.is_held {
            true => {
                "the leader has lost the import, so other members' endpoints may be out of date"
            }
            false if self.member.has_outage() => OUTAGE,
            false => return Ok(()),
        };
        self.report(
            &service,
            None,
            service_import::ready(&desired, &service.ports, &[], Some(doubt)),
        )
        .await
    }

    /// A Service that is refused, as for a family that this cluster lacks, is reported on the leader.
    async fn write_service(
        &self,
        exported: &ObjectKey,
        change: Option<Change>,
    ) -> Result<Option<Cached<Service>>> {
        let Some(change) = change else { return Ok(None) };
        let written = self.member.writer.apply(&self.member.imported.services, change).await;
        if let Some(error) =
            written.as_ref().err().filter(|it| Rejection::of(it).is_some() && !is_transient(it))
        {
            self.empty_imports.set(exported, !self.member.imported.services.has(&self.key));
            self.skip(ResourceKind::Service, &error.to_string()).await;
        }
        written
    }

    /// Syncs the slices with an import that has `subsets` and `distribution`.
    async fn write_slices(
        &self,
        exported: &ObjectKey,
        service: &Cached<Service>,
        own: &Own,
        (subsets, distribution): (&Subsets, Option<&str>),
    ) -> Result<Desired> {
        let (desired, current) = (own.merge(subsets, service), self.current()?);
        self.empty_imports.set(exported, !desired.subsets.has_ready());
        let placed = own.place(&desired.subsets, service, distribution);
        let written = self.execute(slices::plan(exported, service, &current, placed)).await;
        if written.as_ref().is_err_and(|error| !is_transient(error)) {
            self.execute(slices::withdrawals(&self.current()?, &desired.subsets)).await?;
        }
        written.map(|()| desired)
    }

    /// Writes the ServiceImport's status. Without `clusters`, it keeps those that it has.
    async fn report(
        &self,
        service: &Service,
        clusters: Option<BTreeSet<&str>>,
        ready: ConditionUpdate,
    ) -> Result<()> {
        let import = self.member.imported.service_imports.get(&self.key)?;
        let Some(import) = import.filter(|import| import.is_ours(Some(service))) else {
            return Ok(());
        };
        let clusters = match clusters {
            Some(clusters) => Vec::from_iter(clusters),
            None => import.status.clusters.iter().map(String::as_str).collect(),
        };
        let patch =
            import.status.patch(&self.schema.get()?, &clusters, Some(ready), Timestamp::now());
        let change = patch.map(|patch| Change::PatchStatus(import.target.clone(), patch));
        self.execute(change.map(|change| Step::Write(Kind::ServiceImport, change))).await
    }

    async fn own(&self, exported: &ObjectKey, service: &Service) -> Result<Own> {
        let Member { local_exports, options, imported, gateways, sets, .. } = self.member;
        let cluster: ClusterId = match &self.leader {
            Some(leader) => leader.route.cluster.parse()?,
            None => sets.current()?.context("the ClusterSet is gone")?.spec.cluster.parse()?,
        };
        let slices = imported.slices.list(&self.key)?;
        let written = slices.iter().filter(|slice| slice.cluster.as_ref() == Some(&cluster));
        let written = Subsets::union(written.filter_map(|slice| slice.subsets()));
        let export = local_exports.selected(exported, options).unwrap_or_default();
        let current = match &export {
            None => Some(Subsets::default()),
            Some(export) => match local_exports.read(export, options).await {
                Ok(Ok(it)) if it.spec.has_ports(&service.ports) => {
                    Some(it.subsets).filter(|it| it.check_size().is_ok())
                }
                // The leader will either take the new ports, or leave this member out.
                Ok(Ok(_)) if !self.member.is_leader_away() => None,
                Ok(_) => Some(Subsets::default()),
                Err(error) if is_transient(&error) => return Err(error),
                // The exporter reports this error. It must not block the other members' endpoints.
                Err(_) => None,
            },
        };
        let exports =
            Vec::from_iter(self.leader.iter().flat_map(|it| it.exports_of(exported)).flatten());
        let known =
            exports.iter().filter_map(|export| export.subsets()).chain(&current).chain([&written]);
        Ok(Own {
            known: known.flat_map(Subsets::addresses).collect(),
            current,
            affinity: export.map(|export| export.affinity.clone()).unwrap_or_default(),
            service_cidr: gateways
                .all()?
                .first()
                .and_then(|gateway| gateway.service_cidr.parse().ok()),
            cluster,
        })
    }

    fn current(&self) -> Result<Current> {
        let imported = &self.member.imported;
        Ok(Current {
            service: imported.services.get(&self.key)?,
            service_import: imported.service_imports.get(&self.key)?,
            endpoints: imported.endpoints.get(&self.key)?,
            slices: imported.slices.list(&self.key)?,
        })
    }
}
