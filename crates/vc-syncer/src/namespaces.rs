//! Super Namespaces: one for each of a tenant's, and none once its VirtualCluster is gone.

use std::sync::Arc;

use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::{Meta, Projection};
use mc_runtime::queue::Next;
use mc_runtime::writer::Change;
use serde_json::Value;
use tracing::info;

use crate::conversion::{Refusal, keys};
use crate::held::{Fields, Held, Holder, Object};
use crate::isolation;
use crate::json::Json;
use crate::run::{Run, Side};
use crate::syncer::Syncer;
use crate::tenants::Tenant;

/// A super Namespace that belongs to a VirtualCluster. It is filed under its own key, and under
/// the cluster key with the tenant's name for it.
#[derive(Clone, PartialEq)]
pub(crate) struct Home {
    pub cluster: String,
    pub namespace: String,
    /// That of the tenant's Namespace.
    pub uid: String,
    pub owner: ObjectKey,
    pub owner_uid: String,
    pub is_terminating: bool,
    is_root: bool,
    held: Held,
}

impl Home {
    pub(crate) fn is_for(&self, tenant: &Tenant, namespace: &str) -> bool {
        self.belongs_to(tenant) && self.namespace == namespace
    }

    pub(crate) fn belongs_to(&self, tenant: &Tenant) -> bool {
        *self.cluster == *tenant.key && self.owner_uid == tenant.conversion.tenant.uid
    }
}

impl Projection for Home {
    type Body = Fields;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        let stamp = |key| meta.annotations.get(key);
        let own = stamp(keys::VC_UID).or(stamp(keys::CLUSTER)).map(|_| meta.key());
        let tenants = stamp(keys::CLUSTER)
            .zip(stamp(keys::NAMESPACE))
            .filter(|(cluster, _)| !cluster.is_empty());
        own.into_iter()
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
        (Some(original), Some(home)) if home.uid == original.uid() => {
            let mut copy = Object::of(&home);
            if let Some(gap) = syncer.policy.lacks_pod_security(&copy) {
                // Not for the tenant's eyes.
                syncer.tenants.warn(syncer, &tenant.virtual_cluster, &gap).await;
            }
            let mut wanted = copy.json.clone();
            conversion.copy_meta_down(&original, &mut wanted);
            run.converge(Side::Super, homes, &mut copy, wanted).await
        }
        (_, Some(home)) => run.delete_orphan(&tenant.namespaces, homes, &Object::of(&home)).await,
        (Some(original), None) if !original.is_terminating() => {
            let mut copy = conversion.super_namespace_object(&original);
            isolation::label_namespace(&syncer.policy, &mut copy);
            run.create(Side::Super, homes, Change::Create(copy)).await.map(drop)
        }
        (_, None) => Ok(()),
    }
}

pub(crate) fn taken() -> Refusal {
    let message = "somebody else has this namespace's name in the super cluster, so nothing in it is synced; choose another name";
    Refusal { reason: "NameTaken", message: message.to_owned() }
}

/// Sets up the deletion of Namespaces whose VirtualCluster is gone.
pub(crate) fn reap_abandoned(runtime: &mut Runtime, syncer: &Arc<Syncer>) {
    let (queue, homes) =
        (runtime.queue::<ObjectKey>("abandoned-namespaces"), syncer.host.namespaces.clone());
    let wake = queue.waker();
    homes.on_change(move |key| {
        if key.namespace.is_empty() {
            wake(key);
        }
    });
    let (wake, tenancies) = (queue.waker(), syncer.tenants.tenancies.clone());
    syncer.tenants.tenancies.on_change(move |key| {
        let uid = tenancies.get(key).ok().flatten().map(|tenancy| tenancy.target.uid.clone());
        let is_abandoned =
            |home: &Home| home.owner == *key && Some(&home.owner_uid) != uid.as_ref();
        for name in homes.keys_in("").iter().filter(|_| !key.namespace.is_empty()) {
            if homes.get(name).is_ok_and(|home| home.is_some_and(|home| is_abandoned(&home))) {
                wake(name);
            }
        }
    });
    runtime.work(&queue, 4, Arc::clone(syncer), reap);
}

async fn reap(syncer: Arc<Syncer>, key: ObjectKey) -> anyhow::Result<Next> {
    let (homes, tenancies) = (&syncer.host.namespaces, &syncer.tenants.tenancies);
    let Some(home) = homes.get(&key)? else { return Ok(Next::WhenWoken) };
    let is_whole = [&home.owner.namespace, &home.owner.name, &home.owner_uid]
        .iter()
        .all(|stamp| !stamp.is_empty());
    let is_known = tenancies
        .get(&home.owner)
        .is_ok_and(|owner| owner.is_some_and(|owner| owner.target.uid == home.owner_uid));
    if !is_whole || is_known || home.is_terminating || (home.cluster.is_empty() && !home.is_root) {
        return Ok(Next::WhenWoken);
    }
    if tenancies
        .fetch_as::<Value>(&home.owner)
        .await?
        .is_none_or(|live| live.uid() != home.owner_uid)
    {
        info!(namespace = key.name, virtual_cluster = %home.owner, "deleting, since its VirtualCluster is gone");
        syncer.writer.apply(homes, Change::Delete(home.target.clone())).await?;
    }
    Ok(Next::WhenWoken)
}
