//! One reconcile of an import: it reads what the plan of its kind needs, and executes the steps.

use std::sync::Arc;
use std::time::Instant;

use antrea_mc_api::exchange::{ExchangeResource, Payload, ResourceKind};
use antrea_mc_api::subsets::Subsets;
use anyhow::Result;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::Cached;
use mc_runtime::queue::{Action, is_transient};
use mc_runtime::writer::Change;

use super::plan::identity::SameId;
use super::plan::service::{Current, Plan};
use super::plan::{Kind, Step, cluster, identity, policy, service, slices};
use crate::leader::Leader;
use crate::member::Member;
use crate::watched::own_endpoints::{Addresses, CATCHING_UP, Outdated, Own};
use crate::watched::{Import, ImportKey, Service};

/// One reconcile. While the member is leaving, `leader` is `None` and `imports` is empty.
pub(super) struct Reconciliation<'a> {
    pub member: &'a Member,
    pub outdated: &'a Outdated,
    pub leader: Option<Arc<Leader>>,
    pub key: ImportKey,
    pub imports: Vec<Arc<Cached<Import>>>,
}

impl Reconciliation<'_> {
    pub(super) async fn cluster(&self, name: &str) -> Result<()> {
        let own =
            self.leader.as_ref().map(|leader| format!("{}-clusterinfo", leader.route.cluster));
        let import =
            self.import(ResourceKind::ClusterInfo).filter(|_| own.as_deref() != Some(name));
        let current = self.member.imported.clusters.get(&self.key)?;
        let key = ObjectKey::new(&self.member.namespace, name);
        self.execute(cluster::plan(&key, import, current.as_deref())).await
    }

    pub(super) async fn identity(&self) -> Result<()> {
        let identities = &self.member.imported.identities;
        let import = self.import(ResourceKind::LabelIdentity);
        let mut same_id = SameId::default();
        if let Some(((_, id), leader)) =
            import.and_then(|it| it.identity().ok()).zip(self.leader.as_ref())
        {
            let id = ImportKey::LabelId(id.into());
            same_id =
                SameId { imports: leader.imports_of(&id)?, identities: identities.list(&id)? };
        }
        let current = identities.get(&self.key)?;
        self.execute(identity::plan(import, current.as_deref(), &same_id)).await
    }

    pub(super) async fn policy(&self, name: &str, tiers: &[String]) -> Result<()> {
        let import = self.import(ResourceKind::Policy);
        let current = self.member.imported.policies.get(&self.key)?;
        self.execute(policy::plan(name, import, current.as_deref(), tiers)).await
    }

    pub(super) async fn service(&self, exported: &ObjectKey) -> Result<Action> {
        let Member { namespaces, imported, writer, .. } = self.member;
        let namespace = namespaces.get(&ObjectKey::cluster_scoped(&exported.namespace))?;
        let has_namespace = namespace.is_some_and(|namespace| !namespace.is_deleting);
        let (import, current) = (self.import(ResourceKind::Service), self.current()?);
        let (change, ports) = match service::plan(exported, import, has_namespace, &current) {
            Plan::Done(steps) => return self.execute(steps).await.map(|()| Action::AwaitChange),
            Plan::Import { steps, change, ports } => {
                self.execute(steps).await.map(|()| (change, ports))?
            }
        };
        let written = match change {
            Some(change) => writer.apply(&imported.services, change).await?,
            None => None,
        };
        let Some(service) = written.as_ref().or(current.service.as_deref()) else {
            return Ok(Action::AwaitChange);
        };
        let action = match self.import(ResourceKind::Endpoints).map(|import| &import.payload) {
            Some(Err(why)) => {
                self.skip(ResourceKind::Endpoints, why).await;
                Action::AwaitChange
            }
            Some(Ok(Payload::Endpoints(subsets))) => {
                self.slices(exported, service, subsets).await?
            }
            _ => self.slices(exported, service, &Subsets::default()).await?,
        };
        let current = imported.service_imports.get(&self.key)?;
        let step = service::plan_service_import(exported, service, ports, current.as_deref());
        self.execute(step).await.map(|()| action)
    }

    /// Updates only this cluster's own endpoints. With no import to go by, the others' stay as they
    /// are.
    pub(super) async fn follow_own_endpoints(&self, exported: &ObjectKey) -> Result<()> {
        let Current { service, endpoints, .. } = self.current()?;
        // The addresses of a Service that Antrea's controller has left are not in our slices yet.
        let has_old_addresses = endpoints.is_some_and(|old| !old.is_empty);
        let Some(service) = service.filter(|service| service.is_ours && !has_old_addresses) else {
            return Ok(());
        };
        let subsets = self.member.imported.subsets_of(&self.key)?;
        let own = self.own(exported, &service, &subsets, true).await?;
        self.execute(slices::plan(&service, &self.current()?, &subsets, &own)).await
    }

    /// Syncs the slices with an import that has `subsets`.
    async fn slices(
        &self,
        exported: &ObjectKey,
        service: &Cached<Service>,
        subsets: &Subsets,
    ) -> Result<Action> {
        let (member, now) = (self.member, Instant::now());
        let own = self.own(exported, service, subsets, member.is_leader_away()).await?;
        let of_others = || {
            let all = member.imported.subsets_of(&self.key).unwrap_or_default();
            all.only(|ip| !own.marked.contains(ip))
        };
        let awaited = member.held_imports.recovery.awaited(&self.key, subsets, now, of_others);
        let (subsets, action) = match awaited {
            Some((awaited, until)) => (&subsets.with(&awaited), Action::Requeue(until - now)),
            None if own.is_leader_away || own.outdated.is_empty() => (subsets, Action::AwaitChange),
            None => (subsets, Action::Requeue(CATCHING_UP)),
        };
        self.execute(slices::plan(service, &self.current()?, subsets, &own)).await.map(|()| action)
    }

    /// What is known of this cluster's own endpoints in the import.
    async fn own(
        &self,
        exported: &ObjectKey,
        service: &Service,
        imported: &Subsets,
        is_leader_away: bool,
    ) -> Result<Own> {
        let desired = self.member.local_exports.of(exported, &self.member.options).await;
        let slices = self.member.imported.slices.list(&self.key)?;
        let marked = Addresses::from_iter(slices.iter().flat_map(|slice| slice.own.clone()));
        let current = match desired {
            // The leader would leave out a member whose ports differ.
            Ok(Some((ports, subsets))) if ports == service.ports => subsets,
            Ok(_) => Subsets::default(),
            Err(error) if is_transient(&error) => return Err(error),
            // The exporter reports this error. It must not block the other members' endpoints.
            Err(_) => imported.only(|ip| marked.contains(ip)),
        };
        let outdated = if is_leader_away {
            let exports = self.leader.iter().flat_map(|leader| leader.exports_of(exported));
            let mut known = marked.clone();
            for export in exports.flatten() {
                if let Ok(Payload::Endpoints(subsets)) = &export.payload {
                    known.extend(subsets.addresses());
                }
            }
            self.outdated.during_outage(&self.key, known)
        } else {
            self.outdated.afterwards(&self.key, imported)
        };
        Ok(Own { current, marked, outdated, is_leader_away })
    }

    fn import(&self, kind: ResourceKind) -> Option<&ExchangeResource> {
        self.imports.iter().map(|import| &import.0).find(|it| it.resource_kind() == Some(kind))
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

    async fn execute(&self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        let member = self.member;
        for step in steps {
            match step {
                Step::AwaitHeartbeat => {
                    if let Some(leader) = self.leader.as_ref().filter(|_| !member.is_leader_away())
                    {
                        leader.heartbeats.await_one_after(&self.imports).await;
                    }
                }
                Step::Write(kind, change) => self.write(kind, change).await?,
                Step::Skip(kind, why) => self.skip(kind, &why).await,
                // A dry run has only printed the deletions that would have freed the number.
                Step::RequireFreeId(id) => {
                    let is_taken = member.imported.identities.has(&ImportKey::LabelId(id.into()));
                    if is_taken && !member.writer.is_dry_run() {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    async fn write(&self, kind: Kind, change: Change) -> Result<()> {
        let Member { writer, imported, .. } = self.member;
        let written = match kind {
            Kind::Service => writer.apply(&imported.services, change).await.map(drop),
            Kind::ServiceImport => writer.apply(&imported.service_imports, change).await.map(drop),
            Kind::Slice => writer.apply(&imported.slices, change).await.map(drop),
            Kind::Endpoints => writer.apply(&imported.endpoints, change).await.map(drop),
            Kind::ClusterInfoImport => writer.apply(&imported.clusters, change).await.map(drop),
            Kind::LabelIdentity => writer.apply(&imported.identities, change).await.map(drop),
            Kind::Policy => writer.apply(&imported.policies, change).await.map(drop),
        };
        // Antrea's webhook rejects a policy only in the member, so tell its author on the leader.
        if let Some(error) =
            written.as_ref().err().filter(|it| kind == Kind::Policy && !is_transient(it))
        {
            self.skip(ResourceKind::Policy, &error.to_string()).await;
        }
        written
    }

    async fn skip(&self, kind: ResourceKind, why: &str) {
        let import = self.imports.iter().find(|import| import.resource_kind() == Some(kind));
        let Some((import, leader)) = import.zip(self.leader.as_ref()) else { return };
        let reason = if kind == ResourceKind::Policy { "ACNPImportFailed" } else { "ImportFailed" };
        let message = format!("the member {} does not import it: {why}", leader.route.cluster);
        self.member
            .writer
            .warn(&leader.imports, &import.target, &Warning::new(reason, message))
            .await;
    }
}
