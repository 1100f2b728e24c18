//! What is particular to each kind. A rule reads caches and edits JSON; it makes no call.

mod claim;
mod class;
mod config_map;
pub(crate) mod endpoints;
mod ingress;
mod secret;
mod service;
mod service_account;
mod volume;

use anyhow::Result;
use mc_core::ObjectKey;
use serde_json::Value;

use crate::conversion::{Conversion, Refusal};
use crate::held::Object;
use crate::host::Host;
use crate::isolation::Policy;
use crate::key::Kind;
use crate::run::Run;
use crate::tenants::Tenant;

const DOWNWARD: [(Kind, &dyn Downward); 8] = [
    (Kind::Service, &service::Rule),
    (Kind::Endpoints, &endpoints::Rule::Endpoints),
    (Kind::EndpointSlice, &endpoints::Rule::Slice),
    (Kind::ConfigMap, &config_map::Rule),
    (Kind::Secret, &secret::Rule),
    (Kind::ServiceAccount, &service_account::Rule),
    (Kind::PersistentVolumeClaim, &claim::Rule),
    (Kind::Ingress, &ingress::Rule),
];

const UPWARD: [(Kind, &dyn Upward); 4] = [
    (Kind::PersistentVolume, &volume::Rule),
    (Kind::StorageClass, &class::Rule::Class),
    (Kind::PriorityClass, &class::Rule::Class),
    (Kind::CustomResourceDefinition, &class::Rule::Crd),
];

/// For a kind that tenants own, and the super cluster has copies of.
pub(crate) trait Downward: Sync {
    /// Whether `original` should have a copy.
    fn wants(&self, _: &Scene<'_>, _original: &Value) -> Result<bool> {
        Ok(true)
    }

    /// Whether a copy that is not wanted is deleted, and not just left alone.
    fn withdraws(&self) -> bool {
        false
    }

    /// Whether `copy`, which was made for an earlier object of its name, is kept for `original`.
    fn survives_new_uid(&self, _original: &Value, _copy: &Value) -> bool {
        false
    }

    /// Why a copy stays although its original is gone, and how to release it.
    fn reason_to_hold(&self, _copy: &Value) -> Option<String> {
        None
    }

    /// Finishes a new copy, which has the fields of `original` and our stamps.
    fn create(&self, _: &mut Scene<'_>, _original: &Value, _copy: &mut Value) -> Result<()> {
        Ok(())
    }

    /// Edits `copy` into what it should be.
    fn update(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()>;

    /// Edits `original` to show what the super cluster has made of it.
    fn reflect(&self, _: &Scene<'_>, _copy: &Value, _original: &mut Value) {}

    /// Makes the copy out of an unstamped object that has its name, and returns whether it may.
    fn adopt(&self, _: &Scene<'_>, _occupant: &mut Value) -> bool {
        false
    }

    /// Whether there usually is such an object.
    fn expects_occupant(&self, _original: &Value) -> bool {
        false
    }

    /// Whether the copy has the name that it is filed under.
    fn needs_its_name(&self, _original: &Value) -> bool {
        true
    }
}

/// For a kind that the super cluster owns, and tenants have a view of.
pub(crate) trait Upward: Sync {
    /// The tenant's view of `source`, if it gets one.
    fn show(&self, scene: &Scene<'_>, source: &Value) -> Result<Option<Value>>;

    /// Whether an object of the tenant's is such a view, and not its own.
    fn is_ours(&self, object: &Value) -> bool;

    /// Edits `view` to match what [`Upward::show`] has given, but for labels and annotations.
    fn update(&self, wanted: &Value, view: &mut Value);

    /// Edits `source` by what its tenant may choose in `view`. Returns what it chose in vain.
    fn send_down(&self, _view: &Value, _source: &mut Value) -> Option<Refusal> {
        None
    }

    /// Whether a view that cannot be updated may be deleted and made anew.
    fn is_replaceable(&self) -> bool {
        false
    }

    /// The last word before a view is deleted, from a live read of its source.
    fn is_still_wanted(
        &self,
        scene: &Scene<'_>,
        source: Option<&Value>,
        _view: &Value,
    ) -> Result<bool> {
        Ok(source.map(|source| self.show(scene, source)).transpose()?.flatten().is_some())
    }
}

/// What a rule may look at.
pub(crate) struct Scene<'a> {
    pub conversion: &'a Conversion,
    /// What was left out of the copy, or kept against the rules.
    pub refusals: Vec<Refusal>,
    policy: &'a Policy,
    host: &'a Host,
    tenant: &'a Tenant,
    /// The pods of the tenant's control plane, for the Endpoints of its API server.
    control_plane: Vec<Object>,
}

impl<'a> Scene<'a> {
    pub(crate) async fn of(run: &Run<'a>) -> Result<Self> {
        let (host, policy, tenant) = (&run.syncer.host, &run.syncer.policy, run.tenant);
        let is_api_server = matches!(run.key.kind, Kind::Endpoints | Kind::EndpointSlice)
            && run.key.object == endpoints::api_server();
        let control_plane = match is_api_server && !policy.allow_any_endpoints {
            true => host.pods.fetch_in(&tenant.key).await?.iter().map(Object::of).collect(),
            false => Vec::new(),
        };
        Ok(Self {
            conversion: &tenant.conversion,
            refusals: Vec::new(),
            policy,
            host,
            tenant,
            control_plane,
        })
    }

    /// The tenant's name for a super Namespace, if that is one of its own.
    fn own_namespace(&self, super_namespace: &str) -> Result<Option<String>> {
        let home = self.host.namespaces.get(&ObjectKey::cluster_scoped(super_namespace))?;
        Ok(home.filter(|home| home.belongs_to(self.tenant)).map(|home| home.namespace.clone()))
    }
}

pub(crate) fn kinds() -> impl Iterator<Item = Kind> {
    DOWNWARD.map(|(kind, _)| kind).into_iter().chain(UPWARD.map(|(kind, _)| kind))
}

pub(crate) fn downward(kind: Kind) -> Option<&'static dyn Downward> {
    DOWNWARD.into_iter().find_map(|(its, rule)| (its == kind).then_some(rule))
}

pub(crate) fn upward(kind: Kind) -> Option<&'static dyn Upward> {
    UPWARD.into_iter().find_map(|(its, rule)| (its == kind).then_some(rule))
}
