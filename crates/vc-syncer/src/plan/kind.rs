//! All that the generic code knows of a kind.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use anyhow::Result;
use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Watch};
use serde_json::Value;

use super::{Input, Lookup, Plan};
use crate::conversion::keys;

pub(crate) type Kind = &'static KindSpec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Side {
    Tenant,
    Super,
}

/// How a change in the super cluster finds the tenant that it concerns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The object is in one of a tenant's super Namespaces.
    Namespaced,
    /// It has one name in all clusters, and any tenant may see it.
    Shared,
    /// The router has a rule for this kind alone.
    Special,
}

pub(crate) type PlanFn = fn(&Input<'_>, &mut Plan) -> Result<()>;

/// Returns more keys to enqueue, given the side of a change, the changed object's key there, and
/// its key in the tenant.
pub(crate) type RelatedFn = fn(&dyn Lookup, Side, &ObjectKey, &ObjectKey) -> Vec<(Kind, ObjectKey)>;

pub(crate) struct KindSpec {
    /// As in a manifest's `kind`.
    pub name: &'static str,
    pub api: fn() -> mc_runtime::Kind,
    /// The name of its CRD, which then takes the place of `api`.
    pub crd: Option<&'static str>,
    /// The label of its cache in metrics. No two kinds share one.
    pub cache_name: &'static str,
    /// Its plural as upstream's metrics spell it, unless that is the name with an `s`.
    pub metric_name: Option<&'static str>,
    /// The value of `--extra-syncing-resources` without which it is not synced.
    pub flag: Option<&'static str>,
    /// The value of that flag with which it is not watched.
    pub unless_flag: Option<&'static str>,
    /// The clusters in which it is watched.
    pub sides: &'static [Side],
    /// The name of its work queue. Queues are separate so that a flood of a tenant's pods or Events
    /// cannot delay its Secrets, or let its leases lapse.
    pub queue: &'static str,
    pub scope: Scope,
    /// These narrow the watch in each cluster.
    pub super_watch: fn(Watch) -> Watch,
    pub tenant_watch: fn(Watch) -> Watch,
    /// The name of an object's copy, and the reverse.
    pub super_name: fn(&str) -> &str,
    pub tenant_name: fn(&str) -> &str,
    /// Whether a change to the tenant's object is a reason to reconcile it.
    pub follows_tenant: bool,
    /// Whether `diff` and `status` look at it.
    pub in_diff: bool,
    /// Whether others may be [waiting](super::Step::WaitFor) for it.
    pub is_dependency: bool,
    /// Which terminating objects are kept for [`Input::last_seen`].
    pub keeps_last_seen: fn(Side, &Value) -> bool,
    /// What else to enqueue when an object of this kind has changed.
    pub related: RelatedFn,
    pub plan: PlanFn,
}

impl KindSpec {
    /// A namespaced kind that tenants own, and of which the super cluster has copies.
    pub(crate) const fn downward<K>(cache_name: &'static str, plan: PlanFn) -> Self
    where
        K: k8s_openapi::Resource + kube::Resource<DynamicType = ()>,
    {
        Self {
            name: K::KIND,
            api: mc_runtime::Kind::built_in::<K>,
            crd: None,
            cache_name,
            metric_name: None,
            flag: None,
            unless_flag: None,
            sides: &[Side::Tenant, Side::Super],
            queue: "objects",
            scope: Scope::Namespaced,
            super_watch: |watch| watch.label_selector(keys::VC_NAME).filter(has_owner_annotations),
            tenant_watch: |watch| watch,
            super_name: |name| name,
            tenant_name: |name| name,
            follows_tenant: true,
            in_diff: true,
            is_dependency: false,
            keeps_last_seen: |_, _| false,
            related: |_, _, _, _| Vec::new(),
            plan,
        }
    }

    /// A cluster-scoped kind that the super cluster owns, and whose public objects tenants see.
    pub(crate) const fn upward<K>(cache_name: &'static str, plan: PlanFn) -> Self
    where
        K: k8s_openapi::Resource + kube::Resource<DynamicType = ()>,
    {
        Self { scope: Scope::Shared, super_watch: public, ..Self::downward::<K>(cache_name, plan) }
    }

    /// Objects of the super cluster that plans only look up.
    pub(crate) const fn looked_up<K>(cache_name: &'static str) -> Self
    where
        K: k8s_openapi::Resource + kube::Resource<DynamicType = ()>,
    {
        let plain = Self::downward::<K>(cache_name, |_, _| Ok(()));
        Self { scope: Scope::Special, super_watch: |watch| watch, ..plain }
    }

    pub(crate) fn watch(&self, side: Side) -> Watch {
        let api = self.crd.map_or_else(self.api, mc_runtime::Kind::of_crd);
        match side {
            Side::Super => (self.super_watch)(Watch::all(self.cache_name, api)),
            Side::Tenant => {
                (self.tenant_watch)(Watch::all(&format!("tenant-{}", self.cache_name), api))
            }
        }
    }

    pub(crate) fn plural(&self) -> String {
        self.metric_name.map_or_else(|| format!("{}s", self.name), str::to_owned)
    }
}

/// Only the objects that an administrator has published to tenants.
pub(crate) fn public(watch: Watch) -> Watch {
    watch.label_selector(format!("{}=true", keys::PUBLIC))
}

pub(crate) fn has_owner_annotations(meta: &Meta) -> bool {
    meta.annotations.contains_key(keys::CLUSTER)
}

impl Side {
    /// The context of an error.
    pub(crate) fn place(self) -> &'static str {
        match self {
            Self::Tenant => "in the tenant",
            Self::Super => "in the super cluster",
        }
    }
}

impl PartialEq for KindSpec {
    fn eq(&self, other: &Self) -> bool {
        self.cache_name == other.cache_name
    }
}

impl Eq for KindSpec {}

impl Ord for KindSpec {
    fn cmp(&self, other: &Self) -> Ordering {
        self.cache_name.cmp(other.cache_name)
    }
}

impl PartialOrd for KindSpec {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for KindSpec {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.cache_name.hash(state);
    }
}

impl fmt::Display for KindSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

impl fmt::Debug for KindSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}
