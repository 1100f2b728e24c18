//! Everything that one cluster has registered, found by listing all of Cloud Map.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use mc_core::model::Identity;
use tokio::time::Instant;

use crate::cloudmap::{CloudMap, Error, RawInstance, ServiceRef, or_empty};
use crate::format::{self, Attributes, Claim, Heartbeat, RECORDS_SERVICE};

/// How many calls or operations are under way at a time.
const AT_ONCE: usize = 50;

#[derive(Default)]
pub(crate) struct Inventory {
    /// Each service that has instances of the cluster, with those instances.
    pub holdings: Vec<(ServiceRef, Vec<RawInstance>)>,
    /// The other clusters that have instances.
    pub others: BTreeSet<Identity>,
}

impl Inventory {
    /// Lists the instances of `owner` that `select` accepts, in the services that a list made at
    /// `since` or later has.
    pub(crate) async fn take(
        cloud_map: &CloudMap,
        owner: &Identity,
        since: Instant,
        select: impl Fn(&Attributes) -> bool,
    ) -> Result<Self, Error> {
        let mut inventory = Self::default();
        for namespace in cloud_map.namespaces(since).await?.values() {
            let services = or_empty(cloud_map.services(namespace, since).await)?;
            let candidates = services.values().filter(|one| format::may_be_ours(&one.key.name));
            // Collected first: with a closure in the stream, the compiler cannot prove it `Send`.
            let lists = Vec::from_iter(candidates.map(|service| list(cloud_map, service)));
            let mut lists = stream::iter(lists).buffered(AT_ONCE);
            while let Some((service, mut instances)) = lists.try_next().await? {
                instances.retain(|(_, attributes)| match format::owner(attributes) {
                    Ok(found) if found == *owner => select(attributes),
                    other => {
                        // A claim alone may only say that its cluster has left.
                        inventory
                            .others
                            .extend(other.ok().filter(|_| service.key != Claim::service()));
                        false
                    }
                });
                if !instances.is_empty() {
                    inventory.holdings.push((service.clone(), instances));
                }
            }
        }
        Ok(inventory)
    }

    /// Deregisters every instance. Records go after their endpoints, since importers reread a
    /// service when its record goes. The heartbeat goes last, since importers ignore a dead
    /// cluster's endpoints only while its stopped heartbeat is there.
    pub(crate) async fn withdraw(&self, cloud_map: &CloudMap) -> Result<(), Error> {
        let turn = |service: &ServiceRef| match &service.key {
            key if *key == Heartbeat::service() => 2,
            key => u8::from(key.name == RECORDS_SERVICE),
        };
        for now in 0..=2 {
            let due = self.holdings.iter().filter(|(service, _)| turn(service) == now);
            let calls = due.flat_map(|(service, instances)| {
                instances.iter().map(|instance| cloud_map.deregister(service, instance))
            });
            stream::iter(calls).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        }
        Ok(())
    }
}

async fn list<'a>(
    cloud_map: &CloudMap,
    service: &'a ServiceRef,
) -> Result<(&'a ServiceRef, Vec<RawInstance>), Error> {
    Ok((service, or_empty(cloud_map.list_instances(service).await)?))
}
