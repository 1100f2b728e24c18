//! Joins the ClusterSet, keeps the heartbeat and the status, and leaves.

mod route;

use std::sync::Arc;
use std::time::{Duration, Instant};

use antrea_mc_api::cluster_set::ClusterSet;
use antrea_mc_api::condition::{ClusterStatus, Condition};
use antrea_mc_api::{TOUCHED, announce_name};
use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cached, Tracker, Watch};
use mc_runtime::queue::{Next, Queue, is_routine};
use mc_runtime::remote::Connector;
use mc_runtime::writer::Change;
use mc_runtime::{Kind, Runtime};
use serde_json::json;
use tracing::{info, warn};

use self::route::Token;
use crate::leader::{Leader, Route};
use crate::member::{Member, Standing};

/// Keeps the ClusterSet until what was imported is gone. The version is that of this format.
pub(crate) const FINALIZER: &str = "v1.antrea-mc-member/leave";

const HEARTBEAT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

/// How long leaving waits for the leader before it goes on without.
const FAREWELL_PATIENCE: Duration = Duration::from_secs(3);

struct Membership {
    member: Arc<Member>,
    connector: Connector,
    tokens: Tracker<Token, ObjectKey>,
    queue: Queue<ObjectKey>,
    /// There is one key, so nobody ever waits for this.
    state: tokio::sync::Mutex<State>,
}

#[derive(Default)]
struct State {
    leader: Option<Arc<Leader>>,
    /// When the last heartbeat got through, unless one has failed since.
    beaten: Option<Instant>,
    /// A leader that we have left, and that still has our announce.
    left: Option<Arc<Leader>>,
    /// So that each is logged once.
    trouble: Option<String>,
}

fn key() -> ObjectKey {
    ObjectKey::cluster_scoped("ClusterSet")
}

pub(crate) fn set_up(runtime: &mut Runtime, member: &Arc<Member>) {
    let queue = runtime.queue("membership");
    let secrets = Watch::all("token", Kind::built_in::<Secret>()).within(&member.namespace);
    let tokens = runtime.tracker(secrets, None, &queue);
    let waking = queue.clone();
    member.sets.on_change(move |_| waking.wake(key()));
    queue.wake(key());
    let membership = Membership {
        member: Arc::clone(member),
        connector: runtime.connector(),
        tokens,
        queue: queue.clone(),
        state: Default::default(),
    };
    runtime.work(&queue, 1, Arc::new(membership), Membership::reconcile);
}

impl Membership {
    async fn reconcile(self: Arc<Self>, _: ObjectKey) -> anyhow::Result<Next> {
        let (Member { sets, writer, namespace, .. }, state) =
            (&*self.member, &mut *self.state.lock().await);
        let Some(mut set) = sets.current()? else {
            self.disconnect(state, Standing::Waiting);
            // It may just be the wrong Namespace, and then leaving would be an outage.
            state.complain(Some(format!("the namespace {namespace} has no ClusterSet, so nothing is exported, imported or deleted")));
            self.say_farewell(state).await;
            return Ok(if state.left.is_some() { Next::After(RETRY) } else { Next::WhenWoken });
        };
        if set.is_deleting {
            return self.leave(state, set).await;
        }
        set = sets.identified(writer, set).await?;
        if !set.finalizers.iter().any(|finalizer| finalizer == FINALIZER) {
            let finalizers = [&set.finalizers[..], &[FINALIZER.to_owned()]].concat();
            set = sets.patch(writer, set, json!({"metadata": {"finalizers": finalizers}})).await?;
        }
        let joined = match self.join(state, &set).await {
            Err(error) if is_routine(&error) || writer.is_dry_run() => return Err(error),
            joined => joined.map_err(|error| format!("{error:#}")),
        };
        state.complain(
            joined.clone().err().map(|why| format!("not connected to the leader: {why}")),
        );
        self.report(&set, &joined).await?;
        self.say_farewell(state).await;
        Ok(Next::After(state.beaten.map_or(RETRY, |at| HEARTBEAT.saturating_sub(at.elapsed()))))
    }

    async fn join(&self, state: &mut State, set: &Cached<ClusterSet>) -> anyhow::Result<()> {
        let beaten = state.beaten.take();
        let leader = self.connect(state, set).await?;
        let is_same = matches!(self.member.standing(), Standing::Joined(joined) if Arc::ptr_eq(&joined, &leader));
        if !is_same {
            leader.remote.synced().await?;
        }
        let (announce, stamp) =
            (leader.announce()?, json!({TOUCHED: format!("{:.0}", Timestamp::now())}));
        let was_connected = is_same && beaten.is_some() && announce.is_some();
        let change = match announce {
            Some(announce) if announce.is_deleting => {
                bail!("the leader is removing this member, which joins again afterwards")
            }
            Some(_) if was_connected && beaten.is_some_and(|at| at.elapsed() < HEARTBEAT) => {
                state.beaten = beaten;
                return Ok(());
            }
            Some(announce) => Some(Change::Patch(
                announce.target.clone(),
                json!({"metadata": {"annotations": stamp}}),
            ))
            .filter(|_| !self.member.writer.is_dry_run()),
            None => {
                let Route { namespace, cluster, set, leader, .. } = &leader.route;
                let metadata = json!({"namespace": namespace, "name": announce_name(cluster), "annotations": stamp});
                Some(Change::Create(
                    json!({"kind": "MemberClusterAnnounce", "metadata": metadata, "clusterID": cluster, "clusterSetID": set, "leaderClusterID": leader}),
                ))
            }
        };
        if let Some(change) = change {
            self.member.writer.apply(&leader.announces, change).await?;
        }
        state.beaten = Some(Instant::now());
        // Not before: a leader that refuses us may be the wrong one, whose imports would replace ours.
        if !was_connected {
            self.member.stand(Standing::Joined(leader));
        }
        Ok(())
    }

    /// The connection that `set` and its Secret describe now.
    async fn connect(
        &self,
        state: &mut State,
        set: &Cached<ClusterSet>,
    ) -> anyhow::Result<Arc<Leader>> {
        let route = route::of(set, &self.tokens, &key()).await?;
        if let Some(leader) = state.leader.as_ref().filter(|leader| leader.route == route) {
            return Ok(Arc::clone(leader));
        }
        if !set.is_deleting {
            state.left.take_if(|left| {
                (&left.route.namespace, &left.route.cluster, &left.route.leader)
                    == (&route.namespace, &route.cluster, &route.leader)
            });
            self.disconnect(state, Standing::Waiting);
        }
        let leader = Arc::new(Leader::connect(&self.connector, route)?);
        let queue = self.queue.clone();
        leader.announces.on_change(move |_| queue.wake(key()));
        self.member.introduce(&leader);
        Ok(Arc::clone(state.leader.insert(leader)))
    }

    fn disconnect(&self, state: &mut State, standing: Standing) {
        (state.leader, state.beaten) = (None, None);
        if std::mem::discriminant(&self.member.standing()) != std::mem::discriminant(&standing) {
            self.member.stand(standing);
        }
    }

    /// The cleaning up here does not wait for the leader.
    async fn leave(&self, state: &mut State, set: Arc<Cached<ClusterSet>>) -> anyhow::Result<Next> {
        let Member { sets, writer, .. } = &*self.member;
        if !matches!(self.member.standing(), Standing::Leaving) {
            info!("leaving the ClusterSet");
            let last = state.leader.clone();
            state.left = self.connect(state, &set).await.ok().or(last);
            self.disconnect(state, Standing::Leaving);
        }
        self.say_farewell(state).await;
        if !writer.is_dry_run() && self.member.has_leftovers() {
            return Ok(Next::After(Duration::from_millis(200)));
        }
        if let Some(patch) = mc_core::patch::without_finalizer(&set.finalizers, FINALIZER) {
            sets.patch(writer, set, patch).await?;
        }
        Ok(Next::After(RETRY))
    }

    /// Deletes the announce, upon which the leader deletes our exports.
    async fn say_farewell(&self, state: &mut State) {
        let Some(leader) = &state.left else { return };
        let farewell = async {
            leader.remote.synced().await?;
            if let Some(announce) = leader.announce()?.filter(|announce| !announce.is_deleting) {
                self.member
                    .writer
                    .apply(&leader.announces, Change::Delete(announce.target.clone()))
                    .await?;
            }
            anyhow::Ok(())
        };
        if tokio::time::timeout(FAREWELL_PATIENCE, farewell)
            .await
            .context("no answer")
            .flatten()
            .is_ok()
        {
            info!("the leader knows that this member has left");
            state.left = None;
        }
    }

    async fn report(
        &self,
        set: &Cached<ClusterSet>,
        joined: &Result<(), String>,
    ) -> anyhow::Result<()> {
        let (old, leader) = (&set.status.cluster_statuses, set.spec.leader_id());
        let (ready, overall) = match joined {
            Ok(()) => {
                (Condition::new("Ready", true, "", ""), Condition::new("Ready", true, "", ""))
            }
            Err(why) => (
                Condition::new("Ready", false, "Disconnected", why),
                Condition::new("Ready", false, "", "Disconnected from leader"),
            ),
        };
        let was_confirmed = old
            .iter()
            .filter(|old| old.cluster == leader)
            .flat_map(|old| &old.conditions)
            .any(|it| it.kind == "IsLeader" && it.holds());
        let is_leader = Condition::new("IsLeader", joined.is_ok() || was_confirmed, "", "");
        let status = ClusterStatus::new(leader, [is_leader, ready], old, Timestamp::now());
        self.member.sets.report(&self.member.writer, set, vec![status], overall).await
    }
}

impl State {
    fn complain(&mut self, trouble: Option<String>) {
        match &trouble {
            _ if trouble == self.trouble => {}
            Some(trouble) => warn!("{trouble}"),
            None => info!("connected to the leader"),
        }
        self.trouble = trouble;
    }
}
