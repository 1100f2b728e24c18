//! Joins the ClusterSet, keeps the heartbeat and the status, and leaves.

mod heartbeat;
mod record;
pub(crate) mod route;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use antrea_mc_api::cluster_set::ClusterSet;
use antrea_mc_api::condition::{ClusterStatus, Condition};
use antrea_mc_api::{DUPLICATE_ID, is_twin_active};
use anyhow::Context;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use mc_core::Warning;
use mc_runtime::cache::{Cache, Cached, Watch};
use mc_runtime::queue::{Action, Queue, Singleton, is_transient};
use mc_runtime::remote::Connector;
use mc_runtime::{Kind, Runtime};
use tokio::time::timeout;
use tracing::{info, warn};

use self::heartbeat::Duplicate;
use self::record::Records;
use self::route::Token;
use crate::leader::Leader;
use crate::leader::claim::{Observation, Record};
use crate::member::{Member, MembershipState};

/// The condition that a member has, as False, while a second cluster is trying to use its ID.
pub(crate) const UNIQUE: &str = "Unique";

/// Keeps the ClusterSet until what was imported is gone. `v1` is the version of this format.
pub(crate) const FINALIZER: &str = "v1.antrea-mc-member/leave";

const HEARTBEAT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

/// A leader that takes longer over a heartbeat counts as away.
const LEADER_AWAY_AFTER: Duration = Duration::from_secs(5);

/// How long leaving waits for the leader before it goes on without.
const DEREGISTER_TIMEOUT: Duration = Duration::from_secs(3);

struct Membership {
    member: Arc<Member>,
    connector: Connector,
    /// Read at each reconcile. A watch would need the right to read every Secret of the namespace.
    tokens: Cache<Token>,
    records: Records,
    /// Tells our heartbeats from those of every other process.
    process: String,
    queue: Queue<Singleton>,
    /// The queue has one key, so this lock is never contended.
    state: tokio::sync::Mutex<State>,
}

#[derive(Default)]
struct State {
    leader: Option<Arc<Leader>>,
    /// When the last heartbeat got through, unless one has failed since.
    last_heartbeat_at: Option<Instant>,
    record: Option<Record>,
    /// Set while the announce may be another cluster's.
    observation: Option<Observation>,
    /// Whether the importer has been told what the leader has lost.
    is_holding: bool,
    left: Option<FormerLeader>,
    /// The last problem that was logged, so that each is logged once.
    problem: Option<String>,
}

/// A leader that we have left, and that still has our announce.
struct FormerLeader {
    leader: Arc<Leader>,
    was_connected: bool,
    observation: Option<Observation>,
}

/// Whether any controller in this cluster, ours or Antrea's, has reached the leader through `set`.
fn was_connected(set: &ClusterSet) -> bool {
    let statuses = set.status.cluster_statuses.iter();
    let of_leader = statuses.filter(|status| status.cluster == set.spec.leader_id());
    of_leader.flat_map(|status| &status.conditions).any(|it| it.kind == "IsLeader" && it.is_true())
}

pub(crate) fn set_up(runtime: &mut Runtime, member: &Arc<Member>) {
    let queue = runtime.queue("membership");
    let handle = queue.clone();
    member.sets.on_change(move |_| handle.enqueue(Singleton));
    queue.enqueue(Singleton);
    let membership = Membership {
        member: Arc::clone(member),
        connector: runtime.connector(),
        tokens: runtime.reader(Watch::of(Kind::built_in::<Secret>())),
        records: Records::watch(runtime),
        process: format!("{:016x}", fastrand::u64(..)),
        queue: queue.clone(),
        state: Default::default(),
    };
    runtime.work(&queue, 1, Arc::new(membership), Membership::reconcile);
}

impl Membership {
    async fn reconcile(self: Arc<Self>, _: Singleton) -> anyhow::Result<Action> {
        let (Member { sets, writer, namespace, .. }, state) =
            (&*self.member, &mut *self.state.lock().await);
        let Some(mut set) = sets.current()? else {
            self.disconnect(state, MembershipState::Waiting);
            self.member.set_leader_away(false);
            // The operator may just be in the wrong Namespace, and then leaving would be an outage.
            state.log_problem(Some(format!("the namespace {namespace} has no ClusterSet, so nothing is exported, imported or deleted")));
            self.deregister(state).await;
            return Ok(if state.left.is_some() {
                Action::Requeue(RETRY)
            } else {
                Action::AwaitChange
            });
        };
        if set.is_deleting {
            return self.leave(state, set).await;
        }
        set = sets.identified(writer, set).await?;
        if let Some(patch) = mc_core::patch::finalizer(&set.finalizers, FINALIZER, true) {
            set = sets.patch(writer, set, patch).await?;
        }
        let joined = {
            let mut joining = pin!(self.join(state, &set));
            match timeout(LEADER_AWAY_AFTER, &mut joining).await {
                Ok(joined) => joined,
                Err(_) => {
                    self.member.set_leader_away(!writer.is_dry_run());
                    joining.await
                }
            }
        };
        self.member.resume_exports();
        let joined = match joined {
            Err(error) if is_transient(&error) || writer.is_dry_run() => return Err(error),
            joined => joined,
        };
        self.member.set_leader_away(joined.is_err());
        let twin = self.twin(state).filter(|_| joined.is_ok());
        let problem =
            joined.as_ref().err().map(|why| format!("not connected to the leader: {why:#}"));
        state.log_problem(problem.or(twin.clone()));
        // The heartbeat may have changed the ClusterSet.
        let set = sets.current()?.unwrap_or(set);
        self.report(&set, &joined, twin).await?;
        self.deregister(state).await;
        Ok(Action::Requeue(self.time_to_heartbeat(state).unwrap_or(RETRY)))
    }

    async fn join(&self, state: &mut State, set: &Cached<ClusterSet>) -> anyhow::Result<()> {
        let is_due = self.time_to_heartbeat(state).is_none_or(|left| left.is_zero());
        let (last_heartbeat_at, last) = (state.last_heartbeat_at.take(), state.leader.clone());
        let leader = self.connect(state, set).await?;
        let is_new = last.is_none_or(|last| !Arc::ptr_eq(&last, &leader));
        if !is_new && !is_due {
            state.last_heartbeat_at = last_heartbeat_at;
            return Ok(());
        }
        self.send_heartbeat(state, set, leader, is_new).await?;
        state.last_heartbeat_at = Some(Instant::now());
        Ok(())
    }

    /// The time until the next heartbeat, or `None` if the last one has failed.
    fn time_to_heartbeat(&self, state: &State) -> Option<Duration> {
        let interval = match state.leader.as_ref()? {
            leader if leader.heartbeats.has_request() => Duration::ZERO,
            _ if self.member.exporting_to().is_some() => HEARTBEAT,
            _ => RETRY,
        };
        Some(interval.saturating_sub(state.last_heartbeat_at?.elapsed()))
    }

    /// The warning to show if a second cluster is using our ID.
    fn twin(&self, state: &State) -> Option<String> {
        let leader = state.leader.as_ref()?;
        let announce = leader.heartbeats.announce()?;
        is_twin_active(announce.twin_saw.as_ref()?, &announce.touched).then(|| {
            let id = &leader.route.cluster;
            format!("a second cluster is using the ID {id}; give that one an ID of its own")
        })
    }

    /// The connection that `set` and its Secret describe now.
    async fn connect(
        &self,
        state: &mut State,
        set: &Cached<ClusterSet>,
    ) -> anyhow::Result<Arc<Leader>> {
        let route = route::read(set, &self.tokens).await?;
        if let Some(leader) = state.leader.as_ref().filter(|leader| leader.route == route) {
            return Ok(Arc::clone(leader));
        }
        if !set.is_deleting {
            state.left.take_if(|FormerLeader { leader: left, .. }| {
                (&left.route.namespace, &left.route.cluster, &left.route.leader)
                    == (&route.namespace, &route.cluster, &route.leader)
            });
            self.disconnect(state, MembershipState::Waiting);
        }
        let queue = self.queue.clone();
        let leader = Arc::new(Leader::connect(
            &self.connector,
            route,
            self.member.options.endpoint_ip_type,
            move || queue.enqueue(Singleton),
        )?);
        let queue = self.queue.clone();
        leader.heartbeats.announces.on_change(move |_| queue.enqueue(Singleton));
        self.member.subscribe_all(&leader);
        Ok(Arc::clone(state.leader.insert(leader)))
    }

    fn disconnect(&self, state: &mut State, membership_state: MembershipState) {
        state.leader.take().iter().for_each(|leader| leader.heartbeats.retire());
        state.last_heartbeat_at = None;
        if std::mem::discriminant(&self.member.membership_state())
            != std::mem::discriminant(&membership_state)
        {
            self.member.set_membership_state(membership_state);
        }
    }

    /// Leaves the ClusterSet. The cleanup in this cluster goes on even if the leader is
    /// unreachable.
    async fn leave(
        &self,
        state: &mut State,
        set: Arc<Cached<ClusterSet>>,
    ) -> anyhow::Result<Action> {
        let Member { sets, writer, .. } = &*self.member;
        if !matches!(self.member.membership_state(), MembershipState::Leaving) {
            if !self.member.is_told_to_leave(&set).await? {
                warn!(
                    "the CRD of ClusterSets is being deleted; exports and imports stay as they are"
                );
                self.disconnect(state, MembershipState::Waiting);
                if let Some(patch) = mc_core::patch::finalizer(&set.finalizers, FINALIZER, false) {
                    sets.patch(writer, set, patch).await?;
                }
                return Ok(Action::AwaitChange);
            }
            info!("leaving the ClusterSet");
            let last = state.leader.clone();
            let leader = self.connect(state, &set).await.ok().or(last);
            state.left = leader.map(|leader| FormerLeader {
                leader,
                was_connected: was_connected(&set),
                observation: None,
            });
            self.disconnect(state, MembershipState::Leaving);
        }
        self.deregister(state).await;
        if !writer.is_dry_run() && self.member.has_leftovers() {
            return Ok(Action::Requeue(Duration::from_millis(200)));
        }
        if let Some(patch) = mc_core::patch::finalizer(&set.finalizers, FINALIZER, false) {
            sets.patch(writer, set, patch).await?;
        }
        Ok(Action::Requeue(RETRY))
    }

    async fn deregister(&self, state: &mut State) {
        let Some(mut left) = state.left.take() else { return };
        let withdrawal = self.withdraw_announce(&mut left, state.record.as_ref());
        match timeout(DEREGISTER_TIMEOUT, withdrawal).await.context("no answer").flatten() {
            Ok(()) => info!("the leader has nothing more of this cluster"),
            Err(_) => state.left = Some(left),
        }
    }

    async fn report(
        &self,
        set: &Cached<ClusterSet>,
        joined: &anyhow::Result<()>,
        twin: Option<String>,
    ) -> anyhow::Result<()> {
        let Member { sets, writer, .. } = &*self.member;
        let duplicate = joined.as_ref().err().filter(|error| error.is::<Duplicate>());
        if let Some(note) = duplicate.map(ToString::to_string).or(twin.clone()) {
            writer.raise_event(&sets.cache, &set.target, &Warning::new(DUPLICATE_ID, &note)).await;
        }
        let (ready, overall) = match joined {
            Ok(()) => {
                (Condition::new("Ready", true, "", ""), Condition::new("Ready", true, "", ""))
            }
            Err(why) => {
                let reason = if duplicate.is_some() { DUPLICATE_ID } else { "Disconnected" };
                (
                    Condition::new("Ready", false, reason, &format!("{why:#}")),
                    Condition::new("Ready", false, "", "Disconnected from leader"),
                )
            }
        };
        let is_leader = Condition::new("IsLeader", joined.is_ok() || was_connected(set), "", "");
        let unique = twin.map(|why| Condition::new(UNIQUE, false, DUPLICATE_ID, &why));
        let conditions = [is_leader, ready].into_iter().chain(unique);
        let old = &set.status.cluster_statuses;
        let status = ClusterStatus::new(set.spec.leader_id(), conditions, old, Timestamp::now());
        sets.report(writer, set, vec![status], vec![overall]).await
    }
}

impl State {
    fn log_problem(&mut self, problem: Option<String>) {
        match &problem {
            _ if problem == self.problem => {}
            Some(problem) => warn!("{problem}"),
            None => info!("connected to the leader"),
        }
        self.problem = problem;
    }
}
