//! One connection to a tenant's control plane.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mc_runtime::cache::Cached;
use mc_runtime::remote::{Credentials, Remote};
use parking_lot::Mutex;

use super::Tenants;
use super::addons::Addons;
use super::lease::{self, Lease};
use super::periodic_check::PeriodicCheck;
use super::webhook::Registration;
use crate::api::{ClusterKey, VirtualClusterInfo};
use crate::cluster::Tenant;
use crate::cluster::identity::{Identity, Replaced};
use crate::conversion::Conversion;
use crate::kinds::node::LEASE;
use crate::plan::{Side, TenantConfig};
use crate::port_forward;

pub(crate) struct Connection {
    tenant: Tenant,
    pub(super) lease: Lease,
    pub(super) registration: Registration,
    pub(super) addons: Addons,
    pub(super) kubeconfig: String,
    /// The CAs of its kubeconfig, in PEM.
    pub(super) authorities: String,
    pub(super) checked: Mutex<PeriodicCheck>,
    is_live: AtomicBool,
}

impl Connection {
    pub(super) async fn open(
        tenants: &Arc<Tenants>,
        virtual_cluster: &Cached<VirtualClusterInfo>,
        kubeconfig: String,
    ) -> anyhow::Result<Self> {
        let (options, key) = (&tenants.options, ClusterKey(virtual_cluster.tenant.key.clone()));
        let policy = tenants.policies.of(&virtual_cluster.target.key);
        let mut credentials = Credentials::read(&kubeconfig, policy.trust_kubeconfigs).await?;
        let server = credentials.host().to_owned();
        if let Some(client) = tenants.outside.clone().filter(|_| virtual_cluster.is_hosted()) {
            credentials.forward_through(port_forward::listen(client, key.0.clone()).await?)?;
        }
        let mut remote = tenants.connector.connect_to(&key.0, &credentials)?;
        let identity = Arc::new(Identity::of(&remote));
        verify(&mut remote, tenants, &key, &identity);
        let sharing = options.sharing.of(&virtual_cluster.target.key);
        let config = TenantConfig {
            conversion: Conversion {
                tenant: virtual_cluster.tenant.clone(),
                settings: options.settings(),
            },
            virtual_cluster: virtual_cluster.target.clone(),
            server,
            policy,
            custom_kinds: options.custom_kinds().to_vec(),
            is_hosted: virtual_cluster.is_hosted(),
            mirrors_service_ips: options.mirror_service_ips,
            virtual_nodes: options.virtual_nodes(&sharing),
            sharing,
            virtual_node_linger: options.virtual_node_linger,
            check_interval: options.check_interval,
        };
        let (lease, registration) = (Lease::of(&remote), Registration::of(&remote));
        let tenant = Tenant::watch(remote, identity, config, options, tenants.webhook.is_some());
        subscribe(tenants, &tenant, &key);
        Ok(Self {
            authorities: credentials.authorities().map(|authority| authority.to_pem()).collect(),
            checked: Mutex::new(PeriodicCheck::new()),
            is_live: false.into(),
            addons: Addons::new(),
            tenant,
            lease,
            registration,
            kubeconfig,
        })
    }

    pub(super) fn is_live(&self) -> bool {
        self.is_live.load(Ordering::Relaxed)
    }

    /// Returns the previous value.
    pub(super) fn set_live(&self, is_live: bool) -> bool {
        self.is_live.swap(is_live, Ordering::Relaxed)
    }

    pub(super) fn is_too_large(&self, tenants: &Tenants) -> bool {
        self.weight() > usize::from(tenants.options.tenant_memory_limit) << 20
    }
}

impl Deref for Connection {
    type Target = Tenant;

    fn deref(&self) -> &Tenant {
        &self.tenant
    }
}

/// Each callback looks the tenant up by key, since holding it would keep it from being dropped.
fn subscribe(tenants: &Arc<Tenants>, tenant: &Tenant, key: &ClusterKey) {
    for (&kind, cache) in &tenant.caches {
        let (tenants, key) = (Arc::clone(tenants), key.clone());
        cache.on_change(Box::new(move |changed| {
            if kind == &LEASE && changed.name == lease::NAME {
                tenants.queue.enqueue(key.clone());
            }
            let Some(tenant) = tenants.get(&key.0) else { return };
            // An event from an offline tenant may mean that it has recovered: probe it.
            if !tenant.is_live() || tenant.is_too_large(&tenants) {
                tenants.probe(&tenant);
            } else if kind.follows_tenant {
                let caches = tenants.caches(&tenant);
                tenants.router.on_change(caches, (Side::Tenant, kind), changed, changed.clone());
            }
        }));
    }
}

/// Keeps the caches of `remote` from taking in what another control plane lists.
fn verify(remote: &mut Remote, tenants: &Tenants, key: &ClusterKey, identity: &Arc<Identity>) {
    let (queue, key, identity) = (tenants.queue.clone(), key.clone(), Arc::clone(identity));
    remote.verify_with(move || {
        let (queue, key, identity) = (queue.clone(), key.clone(), Arc::clone(&identity));
        Box::pin(async move {
            let Err(error) = identity.confirm().await else { return Ok(()) };
            if error.is::<Replaced>() {
                queue.enqueue(key);
            }
            Err(format!("{error:#}"))
        })
    });
}
