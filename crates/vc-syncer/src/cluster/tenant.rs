//! The caches of one tenant.

use std::collections::BTreeMap;
use std::sync::Arc;

use mc_runtime::remote::Remote;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::event::CachedEvent;
use super::identity::Identity;
use super::node::CachedNode;
use super::pod::CachedPod;
use super::states::SyncStates;
use super::{ObjectCache, Usage};
use crate::flags::Options;
use crate::kinds::endpoints::SERVICE_RANGES;
use crate::kinds::event::EVENT;
use crate::kinds::node::NODE;
use crate::kinds::pod::POD;
use crate::kinds::service::admission::IP_ADDRESSES;
use crate::object::CachedObject;
use crate::plan::{Kind, Side, TenantConfig};

/// How many bytes of one tenant's ConfigMaps and Secrets are copied at a time. Copying needs
/// several times that much memory, and JSON escapes can turn one byte into six.
const IN_TRANSIT: u32 = 4 << 20;

/// Data below this size does not count against `IN_TRANSIT`, and never waits.
const SMALL: usize = 64 << 10;

pub(crate) struct Tenant {
    /// The cluster key.
    pub key: Arc<str>,
    pub config: TenantConfig,
    pub caches: BTreeMap<Kind, Box<dyn ObjectCache>>,
    pub states: SyncStates,
    /// Locked from a quota check until the write, so that two writes cannot both take the last room.
    pub usage: tokio::sync::Mutex<Usage>,
    pub identity: Arc<Identity>,
    pub remote: Remote,
    in_transit: Semaphore,
}

impl Tenant {
    /// The watches start when the caller next awaits, so subscribe to the caches before that.
    pub(crate) fn watch(
        mut remote: Remote,
        identity: Arc<Identity>,
        config: TenantConfig,
        options: &Options,
        has_webhook: bool,
    ) -> Self {
        let watch = |kind: Kind| kind.watch(Side::Tenant);
        let mut caches = BTreeMap::<Kind, Box<dyn ObjectCache>>::new();
        caches.insert(&POD, Box::new(remote.cache::<CachedPod>(watch(&POD))));
        caches.insert(&EVENT, Box::new(remote.cache::<CachedEvent>(watch(&EVENT))));
        caches.insert(&NODE, Box::new(remote.cache::<CachedNode>(watch(&NODE))));
        for kind in options
            .kinds()
            .filter(|kind| kind.sides.contains(&Side::Tenant))
            .chain([&SERVICE_RANGES])
            .chain(has_webhook.then_some(&IP_ADDRESSES))
        {
            caches
                .entry(kind)
                .or_insert_with(|| Box::new(remote.cache::<CachedObject>(watch(kind))));
        }
        Self {
            key: config.conversion.tenant.key.as_str().into(),
            states: SyncStates::default(),
            usage: Default::default(),
            in_transit: Semaphore::new(IN_TRANSIT as usize),
            config,
            caches,
            identity,
            remote,
        }
    }

    /// Waits until data of this many `bytes` may be read in full.
    pub(crate) async fn reserve_bytes(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        if bytes < SMALL {
            return None;
        }
        let share = u32::try_from(bytes).unwrap_or(u32::MAX).min(IN_TRANSIT);
        self.in_transit.acquire_many(share).await.ok()
    }

    /// About how many bytes its caches hold.
    pub(crate) fn weight(&self) -> usize {
        self.caches.values().map(|cache| cache.weight()).sum()
    }

    /// How many objects of `kind` it has.
    pub(crate) fn count(&self, kind: Kind) -> usize {
        self.caches.get(kind).map_or(0, |cache| cache.names(None).len())
    }
}
