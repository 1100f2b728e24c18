//! All that a plan may read: the caches, the settings, and the live reads that it has asked for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{CacheError, ForeignKeys, ObjectVersion};
use mc_runtime::queue::Pending;
use mc_runtime::writer::{Rejection, WriteError};
use serde_json::Value;

use super::{Kind, Side, SyncState};
use crate::conversion::node::VirtualNodeConfig;
use crate::conversion::{Conversion, keys};
use crate::json::Json;
use crate::object::Object;
use crate::policy::{self, Policy};
use crate::sharing::Sharing;

pub(crate) struct Input<'a> {
    pub kind: Kind,
    /// The object, by the name that its tenant knows it under.
    pub key: &'a ObjectKey,
    pub config: &'a TenantConfig,
    /// The state of the super Namespace for the key's namespace.
    pub namespace: NamespaceState,
    pub now: Timestamp,
    pub instant: Instant,
    /// What the last reconcile of the key left.
    pub state: &'a SyncState,
    /// The last version of a terminating object, which may have gone before a reconcile saw it.
    pub last_seen: Option<&'a Object>,
    /// Why the [attempts](super::Plan::attempt) of this reconcile have been rejected so far.
    pub rejections: &'a [Rejection],
    pub caches: &'a dyn Lookup,
    pub live: &'a LiveReads,
}

pub(crate) struct TenantConfig {
    pub conversion: Conversion,
    pub virtual_cluster: ObjectVersion,
    /// The host of its API server.
    pub server: String,
    pub policy: Arc<Policy>,
    pub sharing: Arc<Sharing>,
    /// The custom resources that are shared with any tenant.
    pub custom_kinds: Vec<Kind>,
    /// Whether the syncer provides its control plane, and with that its CoreDNS.
    pub is_hosted: bool,
    pub mirrors_service_ips: bool,
    pub virtual_nodes: VirtualNodeConfig,
    pub virtual_node_linger: Duration,
    pub check_interval: Duration,
}

/// The state of the super Namespace for one of a tenant's namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NamespaceState {
    Active,
    /// It does not exist yet, is terminating, or does not match the tenant's current Namespace.
    NotReady,
    /// Somebody else has the name, and nothing in it may be touched.
    NotOwned,
}

/// The caches of the super cluster and of one tenant.
pub(crate) trait Lookup {
    /// The objects that are indexed by the name `key`. Mostly that is the object of this name.
    fn list(&self, side: Side, kind: Kind, key: &ObjectKey) -> Result<Vec<Object>, CacheError>;

    /// Whether any object is indexed by `key`. It parses nothing.
    fn has(&self, side: Side, kind: Kind, key: &ObjectKey) -> bool;

    /// The names that objects are indexed by, in one namespace or in all.
    fn names(&self, side: Side, kind: Kind, namespace: Option<&str>) -> Vec<ObjectKey>;

    /// The tenant's name for a super Namespace, if that is one of its own.
    fn tenant_namespace(&self, super_namespace: &str) -> Result<Option<String>, CacheError>;

    /// The tenant's names for the super Namespaces that have its cluster key.
    fn tenant_namespaces(&self) -> Vec<String>;

    /// Whether any copy of the tenant's pods is on `node`, those of DaemonSets aside.
    fn has_pods_on(&self, node: &str) -> Result<bool, CacheError>;

    /// Whether a super Namespace has [`keys::ISOLATED`].
    fn is_isolated(&self, super_namespace: &str) -> Result<bool, CacheError>;

    /// What the last reconcile of another key left.
    fn state(&self, kind: Kind, key: &ObjectKey) -> SyncState;

    /// The object named `key`.
    fn get(&self, side: Side, kind: Kind, key: &ObjectKey) -> Result<Option<Object>, CacheError> {
        Ok(self.list(side, kind, key)?.into_iter().find(|object| object.target.key == *key))
    }
}

impl<'a> dyn Lookup + 'a {
    /// The cached objects in one namespace or in all, each parsed when its turn comes.
    pub(crate) fn each(
        &self,
        side: Side,
        kind: Kind,
        namespace: Option<&str>,
    ) -> impl Iterator<Item = Result<Object, CacheError>> + use<'_, 'a> {
        let names = self.names(side, kind, namespace).into_iter();
        names.filter_map(move |key| self.get(side, kind, &key).transpose())
    }
}

/// A read from an API server. A plan returns it as an error, and is run again with the answer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("the plan needs a live read")]
pub(crate) enum LiveRead {
    /// An object, with the fields that its cache would keep.
    Get(Side, Kind, ObjectKey),
    /// An object with all of its fields.
    GetFull(Side, Kind, ObjectKey),
    /// Every object in a namespace of the super cluster.
    List(Kind, String),
    /// Whether the super cluster has this subresource.
    HasSubresource(Kind, &'static str),
    /// Whether the super cluster has a status subresource for a custom resource.
    HasStatus(Kind),
    /// Whether a cluster has the API of an optional kind.
    IsServed(Side, Kind),
    /// Whether the tenant has any object of a custom resource.
    HasObjects { group: String, version: String, plural: String },
    /// Confirms the tenant's identity. It fails if another control plane answers at that address.
    Identity,
}

pub(crate) enum Answer {
    Objects(Vec<Object>),
    Whether(bool),
}

pub(crate) type LiveReads = BTreeMap<LiveRead, Result<Answer, CacheError>>;

impl TenantConfig {
    /// Whether a super Namespace with these annotations is the tenant's. A VirtualCluster that is
    /// restored keeps its name and not its uid.
    pub(crate) fn owns(&self, cluster_key: &str, owner: &ObjectKey, owner_uid: &str) -> bool {
        let ObjectVersion { key, uid, .. } = &self.virtual_cluster;
        cluster_key == self.conversion.tenant.key && (owner == key || owner_uid == uid)
    }

    /// The key by which the copy of the tenant's object `key` is indexed.
    pub(crate) fn copy_key(&self, kind: Kind, key: &ObjectKey) -> ObjectKey {
        ObjectKey::new(
            self.conversion.super_namespace(&key.namespace),
            (kind.super_name)(&key.name),
        )
    }
}

impl<'a> Input<'a> {
    pub(crate) fn conversion(&self) -> &'a Conversion {
        &self.config.conversion
    }

    /// [`policy::metadata::apply`] for an object of the key's kind.
    pub(crate) fn apply_metadata_policy(
        &self,
        original: &Value,
        current: &Value,
        copy: &mut Value,
    ) -> Result<Vec<Warning>, Warning> {
        let rules = (&*self.config.policy, self.conversion());
        policy::metadata::apply(rules, self.kind.name, (original, current), copy)
    }

    pub(crate) fn copy_key(&self) -> ObjectKey {
        self.config.copy_key(self.kind, self.key)
    }

    /// The tenant's object of this key.
    pub(crate) fn original(&self) -> Result<Option<Object>, CacheError> {
        self.caches.get(Side::Tenant, self.kind, self.key)
    }

    /// Whether `copy` is annotated as a copy of the key's object, or of an earlier one of that
    /// name.
    pub(crate) fn is_a_copy(&self, copy: &Value) -> bool {
        let name = match copy.annotation(keys::SECRET_NAME) {
            "" => (self.kind.tenant_name)(copy.name()),
            legacy => legacy,
        };
        name == self.key.name && copy.annotation(keys::CLUSTER) == self.conversion().tenant.key
    }

    /// Whether to delete a copy whose original is not in the cache. A live read of the tenant must
    /// confirm that the original is gone.
    pub(crate) fn is_orphan(&self, copy: &Value) -> Result<bool> {
        Ok(!copy.is_terminating()
            && !self.conversion().settings.forbids_deleting(copy)
            && !self.original_exists(copy.annotation(keys::UID))?)
    }

    /// Whether the tenant's API server has the key's object, with this uid.
    pub(crate) fn original_exists(&self, uid: &str) -> Result<bool> {
        let live = self.get_live(Side::Tenant, self.kind, self.key)?;
        let exists = live.is_some_and(|live| live.uid() == uid);
        // Checking the identity afterwards proves that the right control plane answered the read.
        if !exists {
            self.ask(LiveRead::Identity)?;
        }
        Ok(exists)
    }

    pub(crate) fn get_live(
        &self,
        side: Side,
        kind: Kind,
        key: &ObjectKey,
    ) -> Result<Option<Object>> {
        Ok(self.read(LiveRead::Get(side, kind, key.clone()))?.first().cloned())
    }

    pub(crate) fn get_full(
        &self,
        side: Side,
        kind: Kind,
        key: &ObjectKey,
    ) -> Result<Option<&'a Object>> {
        Ok(self.read(LiveRead::GetFull(side, kind, key.clone()))?.first())
    }

    /// All the fields of `object`, which is of the key's kind.
    pub(crate) fn in_full(&self, side: Side, object: &Object) -> Result<&'a Object> {
        let ObjectVersion { key, uid, .. } = &object.target;
        let full = self.get_full(side, self.kind, key)?.filter(|full| full.uid() == uid);
        Ok(full.ok_or_else(|| Pending(format!("{key} has just been deleted")))?)
    }

    /// The labels and annotations that others have written on this very version of a tenant's object.
    pub(crate) fn foreign_keys(&self, kind: Kind, target: &ObjectVersion) -> Result<ForeignKeys> {
        let Some(live) = self.get_full(Side::Tenant, kind, &target.key)? else {
            return Ok(ForeignKeys::default());
        };
        // A key that only the newer version has would pass for ours, and be removed.
        ensure!(live.target == *target, Pending(format!("{} is changing", target.key)));
        Ok(live.foreign.clone())
    }

    /// The answer to a live read of objects.
    pub(crate) fn read(&self, read: LiveRead) -> Result<&'a [Object]> {
        Ok(match self.answer(read)? {
            Answer::Objects(objects) => objects,
            Answer::Whether(_) => &[],
        })
    }

    /// The answer to a yes-or-no live read.
    pub(crate) fn ask(&self, read: LiveRead) -> Result<bool> {
        Ok(matches!(self.answer(read)?, Answer::Whether(true)))
    }

    fn answer(&self, read: LiveRead) -> Result<&'a Answer> {
        match self.live.get(&read) {
            Some(answer) => answer.as_ref().map_err(|error| error.clone().into()),
            None => Err(read.into()),
        }
    }
}

/// Turns a rejected attempt into an ordinary write error, for a plan that has no fallback.
pub(crate) fn rejected(side: Side, rejection: &Rejection) -> anyhow::Error {
    anyhow::Error::from(WriteError::Rejected(rejection.clone())).context(side.place())
}
