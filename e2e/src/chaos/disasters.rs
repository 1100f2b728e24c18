//! Disasters: faults that lose a server's data, or duplicate a cluster. Each is injected once a
//! step has settled, and lasts long enough for the operators to act on what they then see.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::facts::State;
use super::faults::{Fault, Stall};
use super::harness::Harness;
use super::script::{Act, Counterpart, Scenario, is_installed, is_system};
use crate::{Snapshot, kinds};

/// Longer than the backoff of a watch whose server has been away.
const DURATION: Duration = Duration::from_secs(10);

/// Enough revisions that a restored server does not soon reach the watches' version again.
const LOST_REVISIONS: u32 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Disaster {
    /// This cluster is restored to a snapshot from before the step, and the step is repeated.
    Restore(usize),
    /// The scenario's `Counterpart` loses its data.
    Empty,
    /// This cluster's objects are restored with new uids, and no owners or status.
    NewUids(usize),
    /// An early snapshot of this role's cluster runs beside it, with an operator of its own.
    Twin(usize),
}

impl Disaster {
    /// The disasters that apply to `scenario`.
    pub(super) fn all(scenario: &Scenario) -> Vec<Self> {
        let clusters = 0..scenario.clusters.len();
        (clusters.clone().map(Self::Restore))
            .chain(scenario.risks.counterpart.map(|_| Self::Empty))
            .chain(clusters.map(Self::NewUids))
            .chain(scenario.risks.twin.map(Self::Twin))
            .collect()
    }

    /// The disaster's name on the command line.
    pub(super) fn name(self, scenario: &Scenario) -> String {
        let name = |cluster: usize| &scenario.clusters[cluster].name;
        match self {
            Self::Restore(cluster) => format!("restore-{}", name(cluster)),
            Self::Empty => "empty".to_owned(),
            Self::NewUids(cluster) => format!("new-uids-{}", name(cluster)),
            Self::Twin(_) => "twin".to_owned(),
        }
    }

    /// The cluster to back up and the step after which to do so, for a disaster after `step`.
    pub(super) fn backup(self, scenario: &Scenario, step: usize) -> Option<(usize, usize)> {
        match (self, scenario.risks.counterpart) {
            (Self::Restore(cluster), _) => Some((cluster, step - 1)),
            (Self::Empty, Some(Counterpart::Registry(cluster))) => Some((cluster, 0)),
            (Self::Empty, Some(Counterpart::Tenant(cluster))) => Some((cluster, step)),
            (Self::Twin(role), _) => Some((scenario.roles[role].cluster, 1)),
            _ => None,
        }
    }

    /// Whether this disaster may cause the loss of `subject`. `lasting` has the facts that existed
    /// both before and after the step.
    pub(super) fn excuses(self, scenario: &Scenario, subject: &str, lasting: &State) -> bool {
        let is_in =
            |cluster: usize| subject.split(' ').next() == Some(&scenario.clusters[cluster].name);
        let counterpart = scenario.risks.counterpart.and_then(Counterpart::cluster);
        let must_outlive = scenario.risks.outlives.iter().any(|start| subject.starts_with(start));
        match self {
            Self::Restore(cluster) if must_outlive && Some(cluster) == counterpart => false,
            Self::Restore(_) => !lasting.contains_key(subject),
            Self::Empty => counterpart.map_or(subject.starts_with("cloud-map "), is_in),
            // A tenant's pod with a new uid is another pod.
            Self::NewUids(cluster) => {
                !must_outlive && scenario.risks.counterpart == Some(Counterpart::Tenant(cluster))
            }
            Self::Twin(_) => false,
        }
    }

    /// Injects the disaster after `step`, and then recovers as an administrator would: stops the
    /// twin, restores the tenant, or recreates the users' objects.
    pub(super) async fn strike(
        self,
        harness: &mut Harness,
        step: usize,
        backup: Option<&Snapshot>,
    ) -> Result<()> {
        let backup = || backup.context("no backup was made");
        match (self, harness.scenario.risks.counterpart) {
            (Self::Restore(cluster), _) => {
                restore(harness, cluster, backup()?).await?;
                harness.run_for(DURATION).await?;
                let step = &harness.scenario.steps[step];
                for repair in step.repairs.iter().filter(|act| act.cluster() == Some(cluster)) {
                    harness.scenario.perform(repair).await?;
                }
                harness.perform(step).await
            }
            (Self::Empty, Some(Counterpart::Registry(cluster))) => {
                restore(harness, cluster, backup()?).await?;
                harness.run_for(DURATION).await?;
                repeat(harness, step, |act| act.cluster() == Some(cluster)).await
            }
            (Self::Empty, Some(Counterpart::Tenant(cluster))) => {
                harness.scenario.clusters[cluster].wipe().await?;
                harness.run_for(DURATION).await?;
                // An operator that has not noticed by itself would act only at its next list.
                harness.network.begin(&[Fault::Watches(Stall::Expired)]);
                harness.tick().await?;
                harness.network.heal();
                harness.run_for(DURATION).await?;
                restore(harness, cluster, backup()?).await
            }
            (Self::Empty, _) => {
                harness.scenario.cloud_map.iter().for_each(|cloud_map| cloud_map.clear());
                harness.run_for(DURATION).await?;
                repeat(harness, step, |act| act.cluster().is_none()).await
            }
            (Self::NewUids(cluster), _) => recreate(harness, cluster, step).await,
            (Self::Twin(role), _) => run_twin(harness, role, backup()?).await,
        }
    }
}

/// Restores `cluster` from `backup`. Every other restore first adds revisions, so that the restored
/// server stays behind the watches' resourceVersion. Otherwise it soon passes that version.
async fn restore(harness: &mut Harness, cluster: usize, backup: &Snapshot) -> Result<()> {
    let cluster = &mut harness.scenario.clusters[cluster];
    for number in (0..LOST_REVISIONS).take_while(|_| harness.restores.is_multiple_of(2)) {
        let spec = json!({"spec": {"holderIdentity": number.to_string()}});
        cluster.apply(&kinds::LEASE.object("default/revisions", spec)).await?;
    }
    harness.restores += 1;
    cluster.restore(backup).await?;
    if let Some(restart) = harness.scenario.risks.after_restore {
        restart(&mut harness.scenario).await?;
    }
    harness.observer.list_again(&harness.scenario).await
}

async fn recreate(harness: &mut Harness, cluster: usize, step: usize) -> Result<()> {
    let lease = harness.network.replicas.lease();
    harness.network.replicas.stop().await?;
    let mut kinds = harness.scenario.observed[cluster].clone();
    // Namespaces and ServiceAccounts go first, since a pod is rejected without them.
    kinds.sort_by_key(|kind| (kind.1 != kinds::NAMESPACE.1, kind.1 != kinds::SERVICE_ACCOUNT.1));
    let installed = harness.scenario.operator_namespaces();
    let is_backed_up = |object: &Value| {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        match object["kind"].as_str() {
            Some("Node") => false,
            Some("Namespace") => name != "default" && !is_system(name, &installed),
            _ => !is_installed(object, &installed),
        }
    };
    harness.scenario.clusters[cluster]
        .without_controllers(async |cluster| cluster.recreate(&kinds, is_backed_up).await)
        .await?;
    repeat(harness, step, |act| matches!(act, Act::Status(..)) && act.cluster() == Some(cluster))
        .await?;
    // The losses so far were caused by the restore itself, so discard them.
    harness.observer.list_again(&harness.scenario).await?;
    harness.observer.take_losses();
    harness.network.replicas.start(lease);
    harness.run_for(DURATION).await
}

async fn run_twin(harness: &Harness, role: usize, backup: &Snapshot) -> Result<()> {
    let twin = harness.scenario.clusters[harness.scenario.roles[role].cluster]
        .twin("twin", backup)
        .await?;
    let (mut launcher, args) = harness.network.replicas.launcher(role);
    let kubeconfig = twin.kubeconfig_for("operator", &launcher.token)?;
    launcher.env("KUBECONFIG", kubeconfig);
    // Like a real clone, the twin first waits for the Lease in its snapshot to expire.
    let operator = launcher.start(&args).await?;
    harness
        .run_until(async || {
            operator
                .exceeds("mc_leader", 0.0)
                .await?
                .then_some(())
                .context("the twin does not lead")
        })
        .await?;
    harness.run_for(DURATION).await?;
    operator.stop().await
}

/// Repeats the `chosen` acts of all steps up to `last`. An act fails if its object has since been
/// deleted; the check that follows tells whether that matters.
async fn repeat(harness: &Harness, last: usize, chosen: impl Fn(&Act) -> bool) -> Result<()> {
    for act in
        harness.scenario.steps[..=last].iter().flat_map(|step| &step.acts).filter(|act| chosen(act))
    {
        let _ = harness.scenario.perform(act).await;
    }
    harness.tick().await
}
