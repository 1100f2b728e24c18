//! Super Namespaces: one for each of a tenant's.

use std::sync::Arc;

use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use mc_runtime::queue::NotYet;
use mc_runtime::writer::Change;
use tracing::info;

use crate::conversion::names::SYSTEM;
use crate::conversion::{Refusal, keys};
use crate::held::{Fields, Held, Holder, Object};
use crate::isolation;
use crate::json::{ANNOTATIONS, Json};
use crate::key::Kind;
use crate::run::{Run, Side};
use crate::tenants::Tenant;

/// A super Namespace that belongs to a VirtualCluster. It is filed under its own key, under the
/// cluster key with the tenant's name for it, and under [`owned_by`].
#[derive(Clone, PartialEq)]
pub(crate) struct Home {
    pub cluster: String,
    pub namespace: String,
    /// That of the tenant's Namespace.
    pub uid: String,
    pub owner: ObjectKey,
    pub owner_uid: String,
    pub is_terminating: bool,
    /// Whether it is the Namespace of a control plane.
    pub is_root: bool,
    held: Held,
}

impl Home {
    pub(crate) fn is_for(&self, tenant: &Tenant, namespace: &str) -> bool {
        self.belongs_to(tenant) && self.namespace == namespace
    }

    /// A VirtualCluster that is restored keeps its name and not its uid.
    pub(crate) fn belongs_to(&self, tenant: &Tenant) -> bool {
        let owner = &tenant.virtual_cluster;
        *self.cluster == *tenant.key && (self.owner == owner.key || self.owner_uid == owner.uid)
    }
}

/// The key that the Namespaces of a VirtualCluster are filed under. No real namespace has a slash.
pub(crate) fn owned_by(virtual_cluster: &ObjectKey) -> ObjectKey {
    ObjectKey::new(format!("{}/", virtual_cluster.namespace), &virtual_cluster.name)
}

/// The VirtualCluster of such a key.
pub(crate) fn owner_in(key: &ObjectKey) -> Option<ObjectKey> {
    key.namespace.strip_suffix('/').map(|namespace| ObjectKey::new(namespace, &key.name))
}

impl Projection for Home {
    type Body = Fields;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        let stamp = |key| meta.annotations.get(key);
        let own = stamp(keys::VC_UID).or(stamp(keys::CLUSTER)).map(|_| meta.key());
        let tenants = stamp(keys::CLUSTER)
            .zip(stamp(keys::NAMESPACE))
            .filter(|(cluster, _)| !cluster.is_empty());
        let owner = [keys::VC_NAMESPACE, keys::VC_NAME, keys::VC_UID]
            .map(|key| stamp(key).filter(|stamp| !stamp.is_empty()));
        let owner = match owner {
            [Some(namespace), Some(name), Some(_)] => Some(ObjectKey::new(namespace, name)),
            _ => None,
        };
        own.into_iter()
            .chain(owner.as_ref().map(owned_by))
            .chain(tenants.map(|(cluster, name)| ObjectKey::new(cluster, name)))
            .collect()
    }

    fn project(meta: Meta, _: Fields) -> anyhow::Result<Self> {
        let stamp = |key| meta.annotations.get(key).cloned().unwrap_or_default();
        Ok(Self {
            cluster: stamp(keys::CLUSTER),
            namespace: stamp(keys::NAMESPACE),
            uid: stamp(keys::UID),
            owner: ObjectKey::new(stamp(keys::VC_NAMESPACE), stamp(keys::VC_NAME)),
            owner_uid: stamp(keys::VC_UID),
            is_terminating: meta.deletion_timestamp.is_some(),
            is_root: stamp(keys::ROOT_NAMESPACE) == "true",
            held: Held::new(&meta, Fields::new())?,
        })
    }
}

impl Holder for Home {
    fn held(&self) -> &Held {
        &self.held
    }
}

pub(crate) async fn sync(run: &mut Run<'_>) -> anyhow::Result<()> {
    let (Run { syncer, tenant, .. }, name) = (&*run, &run.key.object.name);
    let (syncer, tenant) = (*syncer, *tenant);
    let (homes, conversion) = (&syncer.host.namespaces, &tenant.conversion);
    let (key, original) = (
        ObjectKey::cluster_scoped(conversion.super_namespace(name)),
        run.original(&tenant.namespaces)?,
    );
    let home = match homes.get(&key)? {
        None if original.is_some() && run.should_look_live() => {
            homes.fetch(&key).await?.map(Arc::new)
        }
        cached => cached,
    };
    match (original, home) {
        (original, Some(home)) if !home.is_for(tenant, name) => {
            original.map_or(Ok(()), |_| Err(taken().into()))
        }
        (_, Some(home)) if home.is_terminating => Ok(()),
        // That stamp is the record of the tenant's identity, which only an administrator changes.
        (Some(original), Some(home)) if name == SYSTEM && home.uid != original.uid() => Ok(()),
        (Some(original), Some(home)) => {
            let mut copy = Object::of(&home);
            if let Some(gap) = syncer.policy.lacks_pod_security(&copy) {
                // Not for the tenant's eyes.
                syncer.tenants.warn(syncer, &tenant.virtual_cluster, &gap).await;
            }
            let mut wanted = copy.json.clone();
            if home.uid != original.uid() {
                if !run.exists(&tenant.namespaces, original.uid()).await? {
                    return Err(NotYet("the tenant's Namespace is changing".to_owned()).into());
                }
                info!(namespace = key.name, "adopting, since its original has a new uid");
                wanted.put(ANNOTATIONS, keys::UID, original.uid());
            }
            conversion.copy_meta_down(&original, &mut wanted);
            run.converge(Side::Super, homes, &mut copy, wanted).await
        }
        (None, Some(home)) => delete_unless_it_has_claims(run, &Object::of(&home)).await,
        (Some(original), None) if !original.is_terminating() => {
            let mut copy = conversion.super_namespace_object(&original);
            isolation::label_namespace(&syncer.policy, &mut copy);
            run.create(Side::Super, homes, Change::Create(copy)).await.map(drop)
        }
        (_, None) => Ok(()),
    }
}

/// Each claim goes or is held by itself, and the end of one wakes its Namespace.
async fn delete_unless_it_has_claims(run: &mut Run<'_>, home: &Object) -> anyhow::Result<()> {
    let (host, name) = (&run.syncer.host, home.name());
    if !run.is_orphan(&run.tenant.namespaces, home).await? {
        return Ok(());
    }
    let claims = host.of(Kind::PersistentVolumeClaim).fetch_in(name).await?;
    let mut claims = Vec::from_iter(claims.iter().map(Object::of));
    claims.retain(|claim| !claim.is_terminating());
    if claims.is_empty() {
        return run.delete_orphan(&host.namespaces, home).await;
    }
    if claims.iter().any(|claim| claim.annotation(keys::DELETED).is_empty()) {
        let why = format!(
            "its tenant no longer has this namespace, and was not seen to delete the claims in it; have the tenant create them again, or run `kubectl delete namespace {name}` in the super cluster, which deletes their data"
        );
        run.hold_deletion(&host.namespaces, &home.target, &why).await;
    }
    Ok(())
}

pub(crate) fn taken() -> Refusal {
    let message = "somebody else has this namespace's name in the super cluster, so nothing in it is synced; choose another name";
    Refusal { reason: "NameTaken", message: message.to_owned() }
}
