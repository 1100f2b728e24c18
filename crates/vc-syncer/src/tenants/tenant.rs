//! One tenant's connection and caches.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, Cached, Projection, Target};
use mc_runtime::remote::{Credentials, Remote};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::identity::{Identity, Replaced};
use super::lease::{self, Lease};
use super::notes::Notes;
use crate::api::Tenancy;
use crate::conversion::{Conversion, keys};
use crate::events::Occurrence;
use crate::held::Held;
use crate::key::Kind;
use crate::nodes::{LEASES, Node};
use crate::pods::Pod;
use crate::rules::{self, endpoints};
use crate::syncer::Syncer;

/// How many bytes of one tenant's ConfigMaps and Secrets are copied at a time. A copy takes several
/// times its size on the way, and JSON can make six bytes of one.
const IN_TRANSIT: u32 = 4 << 20;

/// Data below this size waits for no other.
const SMALL: usize = 64 << 10;

pub(crate) struct Tenant {
    /// The cluster key.
    pub key: Arc<str>,
    pub virtual_cluster: Target,
    pub conversion: Conversion,
    /// The host of its API server.
    pub server: String,
    pub namespaces: Cache<Held>,
    pub pods: Cache<Pod>,
    pub events: Cache<Occurrence>,
    pub nodes: Cache<Node>,
    pub leases: Cache<Held>,
    /// The kinds that have a rule.
    pub objects: BTreeMap<Kind, Cache<Held>>,
    pub notes: Notes,
    pub identity: Arc<Identity>,
    pub(super) lease: Lease,
    pub(super) kubeconfig: String,
    /// The CAs of its kubeconfig, in PEM.
    pub(super) authorities: String,
    pub remote: Remote,
    /// When all of its keys were last woken.
    pub(super) checked: Mutex<Instant>,
    is_live: AtomicBool,
    in_transit: Semaphore,
}

impl Tenant {
    pub(super) async fn connect(
        syncer: &Arc<Syncer>,
        tenancy: &Cached<Tenancy>,
        kubeconfig: String,
    ) -> anyhow::Result<Self> {
        let credentials = Credentials::read(&kubeconfig, syncer.policy.trust_kubeconfigs).await?;
        let key: Arc<str> = tenancy.tenant.key.as_str().into();
        let mut remote = syncer.tenants.connector.connect_to(&key, &credentials)?;
        let identity = Arc::new(Identity::of(&remote));
        verify(&mut remote, syncer, &key, &identity);
        let objects = rules::kinds()
            .filter(|&kind| syncer.options.syncs(kind))
            .map(|kind| {
                let watch = match kind {
                    // Each side makes its own for a Service with a selector.
                    Kind::EndpointSlice => kind.in_tenant().labelled(endpoints::MANUAL_SLICES),
                    Kind::CustomResourceDefinition => {
                        kind.in_tenant().labelled(format!("{}=true", keys::PUBLIC))
                    }
                    _ => kind.in_tenant(),
                };
                (kind, remote.cache(watch))
            })
            .collect();
        let tenant = Self {
            virtual_cluster: tenancy.target.clone(),
            conversion: Conversion {
                tenant: tenancy.tenant.clone(),
                settings: syncer.options.settings(),
            },
            server: credentials.host().to_owned(),
            namespaces: remote.cache(Kind::Namespace.in_tenant()),
            pods: remote.cache(Kind::Pod.in_tenant()),
            events: remote.cache(Kind::Event.in_tenant()),
            nodes: remote.cache(Kind::Node.in_tenant()),
            leases: remote.cache(Kind::Lease.in_tenant().within(LEASES)),
            authorities: credentials.authorities().map(|authority| authority.to_pem()).collect(),
            notes: Notes::default(),
            checked: Mutex::new(Instant::now()),
            is_live: false.into(),
            in_transit: Semaphore::new(IN_TRANSIT as usize),
            lease: Lease::of(&remote),
            identity,
            key,
            objects,
            kubeconfig,
            remote,
        };
        tenant.follow(syncer, &tenant.namespaces, Some(Kind::Namespace));
        tenant.follow(syncer, &tenant.pods, Some(Kind::Pod));
        tenant.follow(syncer, &tenant.nodes, Some(Kind::Node));
        // An Event that has expired is no news, and a lease is renewed by the clock.
        tenant.follow(syncer, &tenant.events, None);
        tenant.follow(syncer, &tenant.leases, None);
        let (queue, key) = (syncer.tenants.queue.clone(), ObjectKey::cluster_scoped(&*tenant.key));
        tenant.leases.on_change(move |changed| {
            if changed.name == lease::NAME {
                queue.wake(key.clone());
            }
        });
        tenant.objects.iter().for_each(|(&kind, cache)| tenant.follow(syncer, cache, Some(kind)));
        Ok(tenant)
    }

    /// The cache of a kind that has a rule, and is synced.
    pub(crate) fn of(&self, kind: Kind) -> &Cache<Held> {
        &self.objects[&kind]
    }

    /// Waits until data of this many `bytes` may be read whole.
    pub(crate) async fn room_for(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        if bytes < SMALL {
            return None;
        }
        let share = u32::try_from(bytes).unwrap_or(u32::MAX).min(IN_TRANSIT);
        self.in_transit.acquire_many(share).await.ok()
    }

    pub(super) fn is_live(&self) -> bool {
        self.is_live.load(Ordering::Relaxed)
    }

    /// Returns whether it was.
    pub(super) fn set_live(&self, is_live: bool) -> bool {
        self.is_live.swap(is_live, Ordering::Relaxed)
    }

    pub(super) fn is_too_large(&self, syncer: &Syncer) -> bool {
        let own = [
            self.namespaces.weight(),
            self.pods.weight(),
            self.events.weight(),
            self.nodes.weight(),
            self.leases.weight(),
        ];
        let bytes: usize = own.into_iter().chain(self.objects.values().map(Cache::weight)).sum();
        bytes > usize::from(syncer.options.tenant_memory_limit) << 20
    }

    /// It finds the tenant by its key each time: holding it would keep it from ever being dropped.
    fn follow<P: Projection>(&self, syncer: &Arc<Syncer>, cache: &Cache<P>, kind: Option<Kind>) {
        let (syncer, key) = (Arc::clone(syncer), Arc::clone(&self.key));
        cache.on_change(move |object| {
            let Some(tenant) = syncer.tenants.get(&key) else { return };
            // A word from one that was away may mean that it is back.
            if !tenant.is_live() || tenant.is_too_large(&syncer) {
                syncer.tenants.probe(&tenant);
            } else if let Some(kind) = kind {
                syncer.on_original(&tenant, kind, object);
            }
        });
    }
}

/// Keeps the caches of `remote` from taking in what another control plane lists.
fn verify(remote: &mut Remote, syncer: &Syncer, key: &str, identity: &Arc<Identity>) {
    let (queue, key) = (syncer.tenants.queue.clone(), ObjectKey::cluster_scoped(key));
    let identity = Arc::clone(identity);
    remote.verify_with(move || {
        let (queue, key, identity) = (queue.clone(), key.clone(), Arc::clone(&identity));
        Box::pin(async move {
            let Err(error) = identity.confirm().await else { return Ok(()) };
            if error.is::<Replaced>() {
                queue.wake(key);
            }
            Err(format!("{error:#}"))
        })
    });
}
