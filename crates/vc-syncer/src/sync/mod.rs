//! The reconcile loop: it plans a key, answers the plan's live reads, and has its steps executed.

mod executor;
mod report;
mod subscriptions;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::CacheError;
use mc_runtime::queue::{Action, Pending};

use self::executor::{Executor, Outcome};
use crate::cluster::Caches;
use crate::kinds::class::SHARED_CRD;
use crate::kinds::endpoints::api_server;
use crate::kinds::namespace::NAMESPACE;
use crate::kinds::service::SERVICE;
use crate::plan::{Answer, Input, LiveRead, LiveReads, NamespaceState, Plan, Scope, Side};
use crate::policy::reservations::Reservations;
use crate::router::Key;
use crate::tenants::Tenants;

/// No kind plans more often than this in one reconcile, unless somebody keeps undoing its writes.
const MOST_PLANS: usize = 8;

struct Syncer {
    tenants: Arc<Tenants>,
    reservations: Reservations,
}

pub(crate) fn set_up(runtime: &mut Runtime, tenants: &Arc<Tenants>) {
    subscriptions::subscribe(tenants);
    let syncer =
        Arc::new(Syncer { tenants: Arc::clone(tenants), reservations: Reservations::default() });
    for queue in tenants.router.queues.values() {
        runtime.work(queue, tenants.options.workers.into(), Arc::clone(&syncer), Syncer::reconcile);
    }
}

impl Syncer {
    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Action> {
        let tenants = &*self.tenants;
        // A skipped key is enqueued again when its tenant is back, or when it is unlocked.
        let Some(tenant) = tenants.live(&key.tenant) else { return Ok(Action::AwaitChange) };
        let is_left_out = tenants.writer.is_dry_run() && !key.kind.in_diff;
        if is_left_out || tenant.states.is_locked(key.kind, &key.object) {
            return Ok(Action::AwaitChange);
        }
        let caches = tenants.caches(&tenant);
        let _room = tenant.reserve_bytes(data_len(caches, &key)).await;

        let mut executor = Executor::new(tenants, caches, &key);
        let outcome = self.plan_and_execute(&mut executor).await;
        let action = executor.finish(outcome).await;
        // The conditions are made of these.
        if key.kind == &NAMESPACE || (key.kind == &SERVICE && key.object == api_server()) {
            tenants.update_conditions(&tenant);
        }
        if key.kind == &SHARED_CRD {
            tenants.check_sharing(&tenant);
        }
        if key.kind.is_dependency {
            tenants.router.enqueue_waiting(&tenant);
        }
        action
    }

    async fn plan_and_execute(&self, executor: &mut Executor<'_>) -> Result<()> {
        let mut rejections = Vec::new();
        for _ in 0..MOST_PLANS {
            let mut live = LiveReads::new();
            let mut plan = loop {
                let namespace = namespace_state(executor).await?;
                let Key { kind, object, .. } = executor.key;
                let (tenant, state) = (executor.caches.tenant, &executor.earlier);
                let last_seen = tenant.states.last_seen(kind, object);
                let planned = Plan::make(&Input {
                    kind,
                    key: object,
                    config: &tenant.config,
                    namespace,
                    now: Timestamp::now(),
                    instant: Instant::now(),
                    state,
                    last_seen: last_seen.as_ref(),
                    rejections: &rejections,
                    caches: &executor.caches,
                    live: &live,
                });
                match planned {
                    Ok(plan) => break plan,
                    Err(read) => {
                        let answer = answer(executor.caches, &read).await;
                        live.insert(read, answer);
                    }
                }
            };
            drop(live);
            if executor.finds_conflict_in_dry_run(&plan).await? {
                continue;
            }
            // Nothing has been awaited since the plan saw that nobody has these hosts.
            let hosts = std::mem::take(&mut plan.reserved_hosts);
            let reserve = || self.reservations.reserve(&executor.key.tenant, hosts.clone());
            let _reservation = (!hosts.is_empty()).then(reserve).transpose()?;
            match executor.execute(plan).await? {
                Outcome::Done => return Ok(()),
                Outcome::Rejected(rejection) => rejections.push(rejection),
                Outcome::Replan => rejections.clear(),
            }
        }
        bail!(Pending("it keeps changing".to_owned()))
    }
}

/// The size of the key's data. Every API response about the object carries all of it.
fn data_len(caches: Caches<'_>, Key { kind, object, .. }: &Key) -> usize {
    let len = |side, key: &ObjectKey| caches.of(side, kind).map_or(0, |cache| cache.data_len(key));
    len(Side::Tenant, object).max(len(Side::Super, &caches.tenant.config.copy_key(kind, object)))
}

/// Checks who owns the key's super Namespace. Nothing is written into one before this check.
async fn namespace_state(executor: &Executor<'_>) -> Result<NamespaceState> {
    let Key { kind, object, .. } = executor.key;
    if kind.scope != Scope::Namespaced {
        return Ok(NamespaceState::Active);
    }
    let Caches { super_cluster, tenant } = executor.caches;
    let name = tenant.config.conversion.super_namespace(&object.namespace);
    let originals = executor.caches.of(Side::Tenant, &NAMESPACE)?;
    let original = originals.version(&ObjectKey::cluster_scoped(&object.namespace));
    Ok(match super_cluster.namespace(&name)? {
        Some(found) if !found.belongs_to(&tenant.config) || found.namespace != object.namespace => {
            NamespaceState::NotOwned
        }
        Some(found) if !found.is_terminating && original.is_some_and(|it| it.uid == found.uid) => {
            NamespaceState::Active
        }
        // A dry run shows what would follow the Namespace's creation, which it has only printed.
        None if executor.is_dry_run() => {
            let live = super_cluster.namespaces.fetch(&ObjectKey::cluster_scoped(name)).await?;
            live.map_or(NamespaceState::Active, |_| NamespaceState::NotOwned)
        }
        _ => NamespaceState::NotReady,
    })
}

/// A read that fails is an answer too, so that it fails only the sequence which needs it.
async fn answer(caches: Caches<'_>, read: &LiveRead) -> Result<Answer, CacheError> {
    let whether = match read {
        LiveRead::Get(side, kind, _)
        | LiveRead::GetFull(side, kind, _)
        | LiveRead::IsServed(side, kind) => {
            return caches.of(*side, kind)?.read(read).await;
        }
        LiveRead::List(kind, _) | LiveRead::HasSubresource(kind, _) | LiveRead::HasStatus(kind) => {
            return caches.of(Side::Super, kind)?.read(read).await;
        }
        LiveRead::HasObjects { group, version, plural } => {
            caches.tenant.remote.has_objects(group, version, plural).await
        }
        LiveRead::Identity => caches.tenant.identity.confirm().await.map(|_| true),
    };
    let other = |error: anyhow::Error| CacheError::Api(format!("{error:#}"));
    whether.map(Answer::Whether).map_err(|error| error.downcast().unwrap_or_else(other))
}
