//! The claims of all clusters, as Cloud Map last showed them.

use std::sync::Arc;
use std::time::Duration;

use mc_core::ObjectKey;
use mc_core::model::Identity;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cloudmap::{CloudMap, Discovered, Error, InstanceChange, Namespace, or_empty};
use crate::format::{Claim, ClaimState};

/// The maximum age of a namespace list that lacks the claims' namespace. The mirror lists anew.
const LIST_AGE: Duration = Duration::from_secs(10);

pub(crate) struct Directory {
    /// Has its own rate limits. An answer that waited behind a burst of endpoint writes would be so
    /// late that this process looked dead.
    cloud_map: CloudMap,
    latest: Mutex<Option<Read>>,
    /// Lets concurrent callers share one read.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct Read {
    began: Instant,
    source: Option<Arc<Namespace>>,
    revision: Option<i64>,
    claims: Arc<[Claim]>,
}

/// What a cluster's claim says about one service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExportState {
    Exported,
    NotExported,
    /// The cluster has too many exports to list in its claim.
    NoList,
    NoClaim,
}

impl ExportState {
    pub(crate) fn of(claims: &[Claim], cluster: &Identity, key: &ObjectKey) -> Self {
        let own = || claims.iter().filter(|claim| claim.owner == *cluster);
        let export_state = |claim: &Claim| match &claim.exports {
            Some(list) if list.contains(key) => Self::Exported,
            Some(_) => Self::NotExported,
            None => Self::NoList,
        };
        // A cluster has two holding claims while one process replaces another.
        let words = Vec::from_iter(own().filter(|claim| claim.rank().is_some()).map(export_state));
        let has_left = own().any(|claim| claim.state == ClaimState::Left);
        let mut cautious_first = [Self::Exported, Self::NoList, Self::NotExported].into_iter();
        let otherwise = if has_left { Self::NotExported } else { Self::NoClaim };
        cautious_first.find(|export_state| words.contains(export_state)).unwrap_or(otherwise)
    }
}

impl Directory {
    pub(crate) fn new(cloud_map: &CloudMap) -> Self {
        let (latest, turn) = Default::default();
        Self { cloud_map: cloud_map.with_own_limits(), latest, turn }
    }

    /// `None` until a read has succeeded.
    pub(crate) fn known(&self) -> Option<Arc<[Claim]>> {
        self.latest.lock().as_ref().map(|read| Arc::clone(&read.claims))
    }

    /// The claims, from a read that began no more than `age` ago.
    pub(crate) async fn read(&self, age: Duration) -> Result<Arc<[Claim]>, Error> {
        let asked = Instant::now();
        let _turn = self.turn.lock().await;
        let latest = self.latest.lock().clone();
        if let Some(read) = latest.filter(|read| read.began + age >= asked) {
            return Ok(read.claims);
        }
        let (began, source) = (Instant::now(), self.namespace().await?);
        let Discovered { instances, revision } = match &source {
            Some(source) => {
                or_empty(self.cloud_map.discover(source, &Claim::service().name, &[]).await)?
            }
            None => Discovered::default(),
        };
        let read = |(id, found): (String, _)| Claim::read(&found).ok().filter(|c| c.id() == id);
        let mut claims = Vec::from_iter(instances.into_iter().filter_map(read));
        claims.sort_by(|a, b| (&a.owner, &a.process).cmp(&(&b.owner, &b.process)));
        let claims = Arc::from(claims);
        *self.latest.lock() = Some(Read { began, source, revision, claims: Arc::clone(&claims) });
        Ok(claims)
    }

    /// Like `read`, but also reads again if the revision shows that a claim has come or gone.
    pub(crate) async fn poll(&self, age: Duration) -> Result<Arc<[Claim]>, Error> {
        let source = self.namespace().await?;
        let latest = self.latest.lock().clone();
        if let Some(read) =
            latest.filter(|read| read.began.elapsed() < age && read.source == source)
            && let Some(source) = source
            && or_empty(self.cloud_map.revision(&source, &Claim::service().name).await)?
                == read.revision
        {
            return Ok(read.claims);
        }
        self.read(Duration::ZERO).await
    }

    /// Creates the service of claims if need be.
    pub(crate) async fn prepare(&self, owner: &Identity) -> Result<(), Error> {
        self.cloud_map.ensure_service(&Claim::service(), &owner.clusterset).await.map(drop)
    }

    /// Starts to register or deregister `claim`, without waiting. A later read shows the outcome.
    pub(crate) async fn set(&self, claim: &Claim, is_wanted: bool) -> Result<(), Error> {
        let (key, clusterset) = (Claim::service(), &claim.owner.clusterset);
        let service = &self.cloud_map.ensure_service(&key, clusterset).await?;
        let (old, new) = if is_wanted { (None, Some(claim)) } else { (Some(claim), None) };
        let change = InstanceChange { service, id: &claim.id(), old, new };
        match self.cloud_map.begin_change(&change).await {
            Err(Error::NoInstance) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Registers a claim that says `owner` has left. Without it importers would keep its exports.
    pub(crate) async fn announce_leaving(&self, owner: &Identity) -> Result<(), Error> {
        let service = &self.cloud_map.ensure_service(&Claim::service(), &owner.clusterset).await?;
        let left = Claim::left(owner);
        let change = InstanceChange { service, id: &left.id(), old: None, new: Some(&left) };
        self.cloud_map.change(&change).await
    }

    async fn namespace(&self) -> Result<Option<Arc<Namespace>>, Error> {
        let since = Instant::now().checked_sub(LIST_AGE).unwrap_or_else(Instant::now);
        self.cloud_map.find_namespace(&Claim::service().namespace, since).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{claim, identity, key};
    use crate::format::ExportList;

    #[test]
    fn only_a_holder_or_a_cluster_that_has_left_has_a_say() {
        let holder =
            |exports| Claim { exports, ..claim("east", "u", "p", ClaimState::Holding { rank: 1 }) };
        let (with, without) = (holder(ExportList::of(&[key()])), holder(ExportList::of(&[])));
        let left = Claim::left(&identity("east"));
        for (claims, expected) in [
            (vec![], ExportState::NoClaim),
            (vec![claim("east", "u", "p", ClaimState::Asking)], ExportState::NoClaim),
            (vec![Claim::left(&identity("west"))], ExportState::NoClaim),
            (vec![left.clone()], ExportState::NotExported),
            (vec![without.clone()], ExportState::NotExported),
            (vec![holder(None), without.clone()], ExportState::NoList),
            (vec![left, without, with], ExportState::Exported),
        ] {
            assert_eq!(ExportState::of(&claims, &identity("east"), &key()), expected, "{claims:?}");
        }
    }
}
