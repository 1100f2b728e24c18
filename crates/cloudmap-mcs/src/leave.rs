//! The `leave` command: withdraws everything that one cluster has registered.

use anyhow::ensure;
use clap::Args;
use mc_core::model::{ClusterId, ClusterSetId, Identity};
use mc_runtime::writer::Writer;
use mc_runtime::{Runtime, output};
use tokio::time::Instant;

use crate::claim::{Directory, IdOwnership};
use crate::cloudmap::{Access, CloudMap};
use crate::export::{DnsLabels, Export};
use crate::format::{Claim, ClaimState};
use crate::handback::remove_export_conditions;
use crate::identity::Properties;
use crate::inventory::Inventory;

#[derive(Args)]
#[command(about = None, long_about = None, next_help_heading = "Options")]
pub(crate) struct Leave {
    /// The cluster to withdraw; no kubeconfig is needed then [default: this one, which must
    /// have its operator stopped]
    #[arg(long, value_name = "ID", requires = "clusterset_id")]
    cluster_id: Option<ClusterId>,

    /// Its clusterset
    #[arg(long, value_name = "ID", requires = "cluster_id")]
    clusterset_id: Option<ClusterSetId>,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Leave {
    /// The cluster that the flags name.
    pub(crate) fn named(&self) -> Option<Identity> {
        Some(Identity {
            cluster: self.cluster_id.clone()?,
            clusterset: self.clusterset_id.clone()?,
        })
    }

    /// Withdraws the cluster of the kubeconfig. Its finalizers then have nothing to wait for.
    pub(crate) async fn run_here(
        &self,
        runtime: &mut Runtime,
        access: &Access,
    ) -> anyhow::Result<()> {
        let (properties, exports) = (Properties::watch(runtime), Export::watch(runtime));
        let id_ownership = IdOwnership::watch(runtime);
        let dns_labels = DnsLabels::watch(runtime);
        runtime.sync().await?;
        let identity = properties.identity()?;
        let cloud_map = CloudMap::connect(access, runtime.writer().clone()).await?;
        if id_ownership.other_holder(&Directory::new(&cloud_map), &identity).await?.is_some() {
            output::print(&format!(
                "Another cluster holds the id {}, so nothing in Cloud Map is this one's.\n",
                identity.cluster
            ));
        } else {
            self.run(runtime.writer(), access, &identity).await?;
        }
        dns_labels.remove_all(runtime.writer()).await?;
        remove_export_conditions(runtime.writer(), &exports).await?;
        for key in exports.keys() {
            let Some(export) = exports.get(&key)? else { continue };
            if let Some(change) = export.set_finalizer(&export.target, false) {
                runtime.writer().apply(&exports, change).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn run(
        &self,
        writer: &Writer,
        access: &Access,
        who: &Identity,
    ) -> anyhow::Result<()> {
        let cloud_map = CloudMap::connect(access, writer.clone()).await?;
        let says_left = |found: &_| Claim::read(found).is_ok_and(|c| c.state == ClaimState::Left);
        let inventory =
            Inventory::take(&cloud_map, who, Instant::now(), |found| !says_left(found)).await?;
        let total: usize = inventory.holdings.iter().map(|(_, instances)| instances.len()).sum();
        let Identity { cluster, clusterset } = who;
        if total == 0 {
            output::print(&format!(
                "The cluster {cluster} of {clusterset} has nothing in Cloud Map.\n"
            ));
            if !inventory.others.is_empty() {
                let row = |id: &Identity| [id.cluster.to_string(), id.clusterset.to_string()];
                let others =
                    output::table(["CLUSTER", "CLUSTERSET"], inventory.others.iter().map(row));
                output::print(&format!("These have:\n\n{others}"));
            }
            return Ok(());
        }

        let rows = (inventory.holdings.iter())
            .map(|(service, instances)| [service.key.to_string(), instances.len().to_string()]);
        let table = output::table(["CLOUD MAP SERVICE", "INSTANCES"], rows);
        output::print(&format!(
            "The cluster {cluster} of {clusterset} has registered:\n\n{table}\n"
        ));
        if !self.yes && !writer.is_dry_run() {
            let question = format!("To withdraw these {total} instances, type the cluster's id: ");
            ensure!(
                output::confirm(&question, cluster.as_str()).await?,
                "nothing was withdrawn: answer {cluster}, or pass --yes"
            );
        }
        if inventory.holdings.iter().any(|(service, _)| service.key == Claim::service()) {
            Directory::new(&cloud_map).announce_leaving(who).await?;
        }
        inventory.withdraw(&cloud_map).await?;
        if !writer.is_dry_run() {
            output::print(&format!(
                "Withdrew {total} instances. A controller that still runs in {cluster} will register them again.\n"
            ));
        }
        Ok(())
    }
}
