//! Brings the instances in Cloud Map to a [`DesiredState`].

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use mc_core::ObjectKey;
use mc_core::model::Identity;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::info;

use super::expectations::Expectations;
use super::plan::{DesiredState, Plan, former_ids, plan};
use super::writes::Writes;
use crate::claim::NotHolder;
use crate::cloudmap::{Error, or_empty};
use crate::context::Context;
use crate::format::{Instance, Instances, RECORD_SERVICE, RECORDS_SERVICE};

/// For how long a new process leaves the first reads to the mirror.
const FIRST_READS: Duration = Duration::from_secs(10);

/// The mirror is about to show whether there is anything to write. If each export found that out for
/// itself, those that have changed would wait behind all the others.
#[derive(Debug, thiserror::Error)]
#[error("its instances are being read")]
pub(super) struct Unread;

pub(super) struct Publisher {
    context: Arc<Context>,
    pub expectations: Expectations,
    dry_run: bool,
    /// When it was first asked to publish.
    began: OnceLock<Instant>,
    /// The former ids whose instances were removed from each service. If they come back, the id
    /// belongs to a live clone of this cluster, and removing them again would start a fight.
    cleared: Mutex<HashSet<(ObjectKey, Identity)>>,
}

/// Which read is trusted to show that there is nothing to write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadConsistency {
    /// The mirror, which costs no call.
    Mirror,
    /// Only a fresh list. It is required before a finalizer is removed.
    List,
}

impl Publisher {
    pub(super) fn new(context: Arc<Context>, dry_run: bool) -> Self {
        let (expectations, began, cleared) = Default::default();
        Self { context, expectations, dry_run, began, cleared }
    }

    pub(super) fn forget_former_ids(&self) {
        self.cleared.lock().clear();
    }

    /// Forgets the writes to `key` that the mirror shows.
    pub(super) fn settle(&self, key: &ObjectKey) {
        if self.expectations.next_expiry(key).is_some()
            && let Ok(Identity { clusterset, .. }) = self.context.properties.identity()
        {
            self.expectations.settle(key, self.context.mirror.instances(&clusterset, key).as_ref());
        }
    }

    /// Returns the plan that was carried out, which says what was left out.
    pub(super) async fn publish(
        &self,
        key: &ObjectKey,
        desired: &DesiredState<'_>,
        consistency: ReadConsistency,
    ) -> anyhow::Result<Plan> {
        let id_ownership = self.context.id_ownership.check(desired.identity);
        // The instances under this id belong to the twin, so there is nothing to withdraw.
        if desired.offer.is_none() && matches!(id_ownership, Err(NotHolder::Twin(_))) {
            return Ok(Plan::default());
        }
        let held_by_others = id_ownership.as_ref().ok().cloned().unwrap_or_default();
        let plan_on = |current: &Instances| {
            let mut former = former_ids(desired, current);
            // A clone has the original's export uids, but must not take its id for a former one.
            former.retain(|id| !held_by_others.contains(id));
            former.retain(|id| !self.cleared.lock().contains(&(key.clone(), id.clone())));
            (
                plan(desired, &former, current, self.context.cloud_map.has_dns(&key.namespace)),
                former,
            )
        };
        let mirrored = self.context.mirror.instances(&desired.identity.clusterset, key);
        self.expectations.settle(key, mirrored.as_ref());
        let is_starting = self.began.get_or_init(Instant::now).elapsed() < FIRST_READS;
        if is_starting && mirrored.is_none() && consistency == ReadConsistency::Mirror {
            ensure!(self.dry_run || !self.context.mirror.is_local(&key.namespace), Unread);
        }
        if let Some(mirrored) = mirrored.filter(|_| consistency == ReadConsistency::Mirror) {
            let (plan, _) = plan_on(&self.expectations.correct(key, mirrored));
            if plan.writes().next().is_none() && plan.taken.is_empty() {
                return Ok(plan);
            }
        }

        id_ownership?;
        if desired.export_uid.is_none() {
            self.context.id_ownership.confirm_cluster().await?;
        }
        if consistency == ReadConsistency::List {
            self.expectations.invalidate_unconfirmed(key);
        }
        // The mirror lags, so no write is based on it.
        let applied = async {
            let current = self.expectations.correct(key, self.read(key, desired).await?);
            let (plan, former) = plan_on(&current);
            let expectations = (!self.dry_run).then_some(&self.expectations);
            let (cloud_map, identity) = (&*self.context.cloud_map, desired.identity);
            Writes { cloud_map, expectations, key, identity, current: &current }
                .apply(&plan)
                .await?;
            self.cleared.lock().extend(former.into_iter().map(|id| (key.clone(), id)));
            Ok((plan, current))
        };
        let (plan, current) = match applied.await {
            // Only these errors name the service. The others affect all services, and are logged
            // once.
            Err(own @ (Error::Quota(_) | Error::NotFound(_) | Error::Busy { .. })) => {
                return Err(own).with_context(|| format!("cannot export all of {key}"));
            }
            applied => applied?,
        };
        let endpoints = plan.endpoints.iter().flatten();
        let registered = endpoints.clone().filter(|(_, new)| new.is_some()).count();
        if plan.writes().next().is_some() && !self.dry_run {
            let deregistered = endpoints.count() - registered;
            info!(service = %key, registered, deregistered, "updated Cloud Map");
        }
        refuse_taken(key, &plan, &current)?;
        Ok(plan)
    }

    async fn read(&self, key: &ObjectKey, desired: &DesiredState<'_>) -> Result<Instances, Error> {
        let (cloud_map, now) = (&self.context.cloud_map, Instant::now());
        // Making a service that is needed anyway is quicker than proving that there is none.
        let service = match desired.offer.filter(|offer| !offer.endpoints.is_empty()) {
            Some(_) => Some(cloud_map.ensure_service(key, &desired.identity.clusterset).await?),
            None => cloud_map.find_service(key, now).await?,
        };
        let mut instances = Instances::new();
        if let Some(namespace) = cloud_map.find_namespace(&key.namespace, now).await? {
            // A list would bring the records of every service in the namespace.
            let filter = [(RECORD_SERVICE, key.name.as_str())];
            let found = or_empty(cloud_map.discover(&namespace, RECORDS_SERVICE, &filter).await)?;
            let found = found.instances.into_iter();
            instances.extend(found.map(|(id, found)| Instance::read(RECORDS_SERVICE, id, &found)));
        }
        if let Some(service) = service {
            let found = or_empty(cloud_map.list_instances(&service).await)?.into_iter();
            instances.extend(found.map(|(id, found)| Instance::read(&key.name, id, &found)));
        }
        Ok(instances)
    }
}

fn refuse_taken(key: &ObjectKey, plan: &Plan, current: &Instances) -> anyhow::Result<()> {
    let Some(first) = plan.taken.first() else { return Ok(()) };
    let owner = current.get(first).and_then(Instance::owner);
    bail!(
        "{} endpoint(s) of {key} are not exported: the instance {} belongs to {}; give the \
         clusters pod ranges that do not overlap, or deregister it if it is stale",
        plan.taken.len(),
        first.as_str(),
        owner.map_or("no cluster".to_owned(), |Identity { cluster, clusterset }| {
            format!("the cluster {cluster} of {clusterset}")
        })
    )
}
