//! Carries out a [`Plan`].

use futures::future::{join, join_all};
use mc_core::ObjectKey;
use mc_core::model::Identity;

use super::expectations::Expectations;
use super::plan::{Plan, Step};
use crate::cloudmap::{CloudMap, Error, InstanceChange, ServiceRef};
use crate::format::{Audience, Instance, InstanceId, Instances, RECORDS_SERVICE};

/// How many operations one service has running at a time.
const OPERATIONS: usize = 50;

/// The writes of one reconcile.
pub(super) struct Writes<'a> {
    pub cloud_map: &'a CloudMap,
    /// `None` in a dry run.
    pub expectations: Option<&'a Expectations>,
    pub key: &'a ObjectKey,
    pub identity: &'a Identity,
    pub current: &'a Instances,
}

/// How long to wait for a write.
#[derive(Clone, Copy)]
enum Until {
    Done,
    /// Only for a deregistration. If it fails later, `Expectations` has it repeated.
    Accepted,
}

impl Writes<'_> {
    pub(super) async fn apply(&self, plan: &Plan) -> Result<(), Error> {
        let endpoints = async {
            // Run every step even after an error: the endpoints of deleted pods may fill a quota.
            let mut outcome = Ok(());
            for step in &plan.endpoints {
                outcome = outcome.and(self.step(step, Until::Done).await);
            }
            outcome
        };
        // The order does not matter: an importer that sees the record first rereads the service
        // until the endpoints match.
        let (endpoints, record) = join(endpoints, self.step(&plan.new_record, Until::Done)).await;
        match &record {
            // Not awaited, so that the next change is not delayed.
            Ok(()) => self.step(&plan.superseded, Until::Accepted).await?,
            // Left in place, the old record would tell importers that nothing has changed.
            // Without one they poll, so long as there are endpoints to keep the import alive.
            Err(Error::Quota(_)) if self.leaves_endpoints(plan, endpoints.is_ok()) => {
                self.step(&plan.superseded, Until::Done).await?;
            }
            Err(_) => {}
        }
        endpoints.and(record)?;
        self.step(&plan.withdrawn, Until::Done).await
    }

    /// Whether the service keeps any of our endpoints. The quota that refused the record may have
    /// refused the new endpoints too.
    fn leaves_endpoints(&self, plan: &Plan, all_written: bool) -> bool {
        let endpoints = self.current.iter().filter(|(id, _)| !id.is_record());
        let ours =
            endpoints.filter(|(_, instance)| instance.owner() == Some(self.identity)).count();
        let [before, register, after] = &plan.endpoints;
        ours > before.len() + after.len() || (all_written && !register.is_empty())
    }

    /// Returns the first error, once every write has been tried or a quota is reached.
    async fn step(&self, step: &Step, until: Until) -> Result<(), Error> {
        let Some((first, _)) = step.first() else { return Ok(()) };
        let service = if first.is_record() { RECORDS_SERVICE } else { &self.key.name };
        let (service, clusterset) = (self.key.sibling(service), &self.identity.clusterset);
        let service = self.cloud_map.ensure_service(&service, clusterset).await?;
        let mut outcome = Ok(());
        for batch in step.chunks(OPERATIONS) {
            let writes = batch.iter().map(|(id, new)| self.one(&service, id, new.as_ref(), until));
            let written = join_all(writes).await;
            let full = written.iter().any(|one| matches!(one, Err(Error::Quota(_))));
            outcome = outcome.and(written.into_iter().collect());
            if full {
                break;
            }
        }
        outcome
    }

    async fn one(
        &self,
        service: &ServiceRef,
        id: &InstanceId,
        new: Option<&Instance>,
        until: Until,
    ) -> Result<(), Error> {
        let old = self.current.get(id);
        let note = |outcome| {
            if let Some(expectations) = self.expectations {
                expectations.note(self.key, id, outcome);
            }
        };
        // Until we hear the outcome, the instance could be in any state.
        let audience = old.map_or(Audience::OnlyUs, Instance::audience);
        note(Some(Instance::InDoubt(self.identity.clone(), audience)));

        let change = InstanceChange { service, id: id.as_str(), old, new };
        let pending = match (until, old) {
            (Until::Accepted, Some(Instance::Record(_))) => {
                self.cloud_map.begin_change(&change).await
            }
            _ => self.cloud_map.change(&change).await.map(|()| None),
        };
        if matches!(pending, Err(Error::NoInstance))
            && self.cloud_map.is_listed(service, id.as_str()).await?
        {
            note(old.cloned());
            return Err(Error::not_found("the instance has not propagated yet"));
        }
        match (&pending, self.expectations) {
            // Its registration may not have propagated yet. If it shows up, it is deregistered again.
            (Ok(Some(_)) | Err(Error::NoInstance), Some(expectations)) => {
                expectations.note_unconfirmed(self.key, id, self.identity);
                return Ok(());
            }
            (Ok(_), _) => note(new.cloned()),
            (Err(Error::Quota(_)), _) => note(old.cloned()),
            (Err(_), _) => {}
        }
        pending.map(drop)
    }
}
