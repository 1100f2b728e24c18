//! One reconcile of an import: it reads what the plan of its kind needs, and executes the steps.

use std::sync::Arc;

use antrea_mc_api::exchange::{ExchangeResource, ResourceKind};
use anyhow::Result;
use mc_core::{ObjectKey, Warning};
use mc_runtime::KeyGauge;
use mc_runtime::cache::Cached;
use mc_runtime::mcs::ImportSchema;
use mc_runtime::queue::is_transient;
use mc_runtime::writer::Change;

use super::plan::identity::SameId;
use super::plan::{Kind, Step, cluster, identity, policy};
use crate::leader::Leader;
use crate::member::Member;
use crate::watched::{Import, ImportKey};

/// One reconcile. While the member is leaving, `leader` is `None` and `imports` is empty.
pub(super) struct Reconciliation<'a> {
    pub member: &'a Member,
    pub schema: &'a ImportSchema,
    pub empty_imports: &'a KeyGauge,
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

    pub(super) fn import(&self, kind: ResourceKind) -> Option<&ExchangeResource> {
        self.imports.iter().map(|import| &import.0).find(|it| it.resource_kind() == Some(kind))
    }

    pub(super) async fn execute(&self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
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

    pub(super) async fn skip(&self, kind: ResourceKind, why: &str) {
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
