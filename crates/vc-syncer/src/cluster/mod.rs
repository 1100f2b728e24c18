//! The caches of the super cluster and of each tenant, and what they keep of each kind.

mod cache;
mod event;
pub(crate) mod identity;
mod lookup;
mod namespace;
mod node;
mod pod;
mod states;
mod super_cluster;
mod tenant;
mod tokens;
mod usage;

pub(crate) use self::cache::ObjectCache;
pub(crate) use self::lookup::Caches;
pub(crate) use self::namespace::{NamespaceKey, SuperNamespace};
pub(crate) use self::pod::{CachedPodCopy, Placement};
pub(crate) use self::super_cluster::SuperCluster;
pub(crate) use self::tenant::Tenant;
pub(crate) use self::usage::Usage;
