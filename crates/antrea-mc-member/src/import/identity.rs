//! A label's number, which the Antrea agent puts on its Pods' packets.

use antrea_mc_api::exchange::ResourceKind;
use mc_runtime::writer::Change;
use serde_json::json;

use super::Reconciliation;
use crate::watched::ImportKey;

impl Reconciliation<'_> {
    pub(super) async fn identity(&self, name: &str) -> anyhow::Result<()> {
        let identities = &self.member.imported.identities;
        let Some((import, leader)) =
            self.import(ResourceKind::LabelIdentity).zip(self.leader.as_ref())
        else {
            return self.remove(identities, |_| true).await;
        };
        let (label, id) = match import.identity() {
            Ok(identity) => identity,
            Err(why) => return self.skip(import, &why).await,
        };
        if identities
            .get(&self.key)?
            .is_some_and(|live| live.label == label && live.id == i64::from(id))
        {
            return Ok(());
        }
        // antrea-controller ignores an update.
        self.remove(identities, |_| true).await?;

        // Two labels with one number would get each other's policies.
        let number = ImportKey::LabelId(id.into());
        if let Some(other) = leader.imports_of(&number)?.iter().find(|other| other.name != name) {
            return self.skip(import, &format!("{} has the ID {id} too", other.name)).await;
        }
        // The other members tag packets by the leader's numbers, so a held label gives way.
        for held in identities.list(&number)?.iter().filter(|identity| identity.is_held) {
            self.write(identities, Change::Delete(held.target.clone())).await?;
        }
        if identities.has(&number) && !self.member.writer.is_dry_run() {
            // Its last holder is about to go, which enqueues this key.
            return Ok(());
        }
        self.write(identities, Change::Create(json!({"kind": "LabelIdentity", "metadata": {"name": name}, "spec": {"label": label, "id": id}}))).await
    }
}
