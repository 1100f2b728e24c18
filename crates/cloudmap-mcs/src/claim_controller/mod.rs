//! Keeps this process's claim in Cloud Map, and answers those of others.

mod memory;
mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use mc_core::Warning;
use mc_core::model::Identity;
use mc_runtime::cache::Cached;
use mc_runtime::queue::{Action, Pending, Queue};
use mc_runtime::writer::Writer;
use mc_runtime::{LeaderTerms, Runtime};
use prometheus::IntGaugeVec;
use tokio::time::Instant;
use tracing::{info, warn};

use self::memory::Memory;
use self::plan::{OtherClaim, Step, next_step};
use crate::claim::{Annotations, LIFETIME, OwnershipDecision, Role, Stored, Twin};
use crate::cloudmap::Error;
use crate::context::Context;
use crate::export::Local;
use crate::format::{Claim, ClaimState, ExportList, Heartbeat};
use crate::identity::LEASE;
use crate::import::Caches;
use crate::inventory::Inventory;
use crate::mirror::Pace;
use crate::rounds::Job;

/// Poll intervals allowed for an answer. It takes a poll, a Cloud Map operation and discovery's
/// lag, and any of them may need a retry.
const LOOKS_PER_ANSWER: u32 = 6;
const SHORTEST_ANSWER_TIME: Duration = Duration::from_secs(3);
const MOST_ANSWERS: usize = 16;

static TWINS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "1 while another cluster has this one's id, by what this one is.";
    mc_runtime::gauge("cloudmap_mcs_twins", help, "role")
});

struct ClaimController {
    context: Arc<Context>,
    writer: Writer,
    local: Arc<Local>,
    imports: Caches,
    terms: LeaderTerms,
    pace: Pace,
    queue: Queue<Job>,
    /// Only a round takes this lock, and rounds do not overlap.
    memory: tokio::sync::Mutex<Option<Memory>>,
}

pub(crate) fn set_up(
    runtime: &mut Runtime,
    context: &Arc<Context>,
    (local, imports): (&Arc<Local>, &Caches),
    pace: Pace,
) {
    let queue = runtime.queue("claim");
    queue.enqueue(Job::Tick);
    let enqueuer = || {
        let queue = queue.clone();
        move |_: &_| queue.enqueue(Job::Round)
    };
    context.id_ownership.annotations.on_change(enqueuer());
    local.on_exported_change(enqueuer());
    context.properties.on_change({
        let queue = queue.clone();
        move || queue.enqueue(Job::Round)
    });
    let controller = ClaimController {
        context: Arc::clone(context),
        writer: runtime.writer().clone(),
        local: Arc::clone(local),
        imports: imports.clone(),
        terms: LeaderTerms::watch(runtime, LEASE),
        pace,
        queue: queue.clone(),
        memory: Default::default(),
    };
    runtime.work(&queue, 2, Arc::new(controller), ClaimController::run);
}

impl ClaimController {
    async fn run(self: Arc<Self>, job: Job) -> anyhow::Result<Action> {
        if job == Job::Tick {
            self.queue.enqueue(Job::Round);
            return Ok(Action::Requeue(self.interval()));
        }
        let (identity, id_ownership) =
            (self.context.properties.identity()?, &self.context.id_ownership);
        let annotations = id_ownership.annotations.get(&Annotations::key())?;
        let annotations = annotations.ok_or_else(|| Pending("the cluster has no id".into()))?;
        let system_uid = id_ownership.system_uid()?;
        let mut memory = self.memory.lock().await;
        let renewed = self.renew(memory.take(), &identity, system_uid, &annotations);
        let memory = memory.insert(renewed);

        let outcome = self.round(memory, &annotations).await;
        if let Err(error) = &outcome {
            // The holder may have hit the same error, so its time to answer starts again.
            memory.shown_since.clear();
            error.downcast_ref().into_iter().for_each(|error| id_ownership.fail(error));
        }
        outcome?;
        id_ownership.succeed();
        Ok(Action::AwaitChange)
    }

    fn interval(&self) -> Duration {
        (self.pace.poll_interval * 2).min(LIFETIME / LOOKS_PER_ANSWER)
    }

    /// Starts a new claim if the old one was for another id or cluster, or predates a takeover
    /// order. The answers to the old claim no longer apply.
    fn renew(
        &self,
        old: Option<Memory>,
        identity: &Identity,
        system_uid: String,
        annotations: &Annotations,
    ) -> Memory {
        let takes_over = annotations.orders_takeover(identity);
        let (mut former, mut has_history) = (BTreeSet::new(), None);
        if let Some(mut old) = old {
            let is_same_cluster = old.system_uid == system_uid;
            let is_new_order = takes_over && !old.takes_over && old.own.rank().is_none();
            if is_same_cluster && old.own.owner == *identity && !is_new_order {
                old.takes_over = takes_over;
                return old;
            }
            if is_same_cluster {
                old.former.insert(old.own.process);
                former = old.former;
            }
            // Imports and exports made under another id give no right to this id.
            has_history = Some(false);
        }
        let own = Claim {
            cluster_uid: annotations.stored.cluster_uid.clone().unwrap_or(system_uid.clone()),
            process: random_id(),
            term: self.terms.current(),
            state: ClaimState::Asking,
            answer_time: (self.interval() * LOOKS_PER_ANSWER).max(SHORTEST_ANSWER_TIME),
            exports: None,
            ..Claim::left(identity)
        };
        Memory {
            own,
            system_uid,
            takes_over,
            has_history: has_history.unwrap_or_else(|| self.has_history()),
            former,
            has_asked: false,
            unconfirmed: None,
            shown_since: BTreeMap::new(),
            is_settled: false,
            twin_seen_at: Instant::now(),
            refused_at: None,
            listing: None,
        }
    }

    fn has_history(&self) -> bool {
        let imports = &self.imports.imports;
        let is_ours =
            |key| imports.get(key).is_ok_and(|i| i.is_some_and(|i| i.annotation.is_some()));
        !self.local.exported().is_empty() || imports.keys().iter().any(is_ours)
    }

    async fn round(
        &self,
        memory: &mut Memory,
        annotations: &Cached<Annotations>,
    ) -> anyhow::Result<()> {
        let Context { id_ownership, directory, .. } = &*self.context;
        let identity = memory.own.owner.clone();
        let mut stored = memory.update_from(annotations);
        let system_uid = memory.system_uid.clone();
        let verdict = |role| OwnershipDecision {
            identity: identity.clone(),
            system_uid: system_uid.clone(),
            role,
        };
        let holder = |stored: &Stored| stored.twin.clone().filter(|twin| twin.is_holder);
        let is_barred = holder(&stored).is_some() && !memory.takes_over;
        if let Some(twin) = holder(&stored).filter(|_| is_barred) {
            memory.own.state = ClaimState::Asking;
            id_ownership.set(&verdict(Role::Newcomer(twin)), Instant::now());
        }

        let claims = match memory.is_settled {
            true => directory.poll(self.pace.resync_interval).await?,
            false => directory.read(Duration::ZERO).await?,
        };
        let read_at = Instant::now();
        let listing = claims.iter().filter(|claim| claim.exports.is_some());
        let listing = Some(listing.map(|claim| claim.owner.clone()).collect());
        if std::mem::replace(&mut memory.listing, listing) != memory.listing {
            self.context.mirror.enqueue_all();
        }
        let mut other_claims =
            memory.other_claims(&claims, &stored, |term| self.terms.has_ended(term));
        if self.writer.is_dry_run() {
            // A dry run registers no claim to be answered, and runs beside this cluster's operator.
            other_claims
                .retain(|other_claim| other_claim.claim.cluster_uid != memory.own.cluster_uid);
        }
        if !is_barred {
            self.decide(memory, &other_claims, &mut stored).await?;
        }

        let is_holder = memory.own.rank().is_some();
        let is_stale = |other_claim: &&OtherClaim| match is_holder {
            true => other_claim.is_stale(&memory.own),
            // A newcomer deregisters only the claims of its own earlier processes.
            false => {
                is_barred
                    && other_claim.claim.state == ClaimState::Asking
                    && other_claim.claim.cluster_uid == memory.own.cluster_uid
                    && other_claim.is_stale(&memory.own)
            }
        };
        let stale = Vec::from_iter(
            other_claims.iter().filter(is_stale).map(|other_claim| other_claim.claim),
        );
        let is_decided = is_holder || holder(&stored) != holder(&annotations.stored);
        // Store before registering, so that after a crash the claim never says more than the
        // cluster has stored.
        self.store(annotations, &stored, is_decided).await?;
        memory.own.cluster_uid = stored.cluster_uid.clone().unwrap_or(system_uid.clone());
        memory.own.exports = is_holder.then(|| ExportList::of(&self.local.exported())).flatten();
        let answered = other_claims
            .iter()
            .filter(|other_claim| is_holder && !stale.contains(&other_claim.claim));
        let answered = answered.map(|other_claim| other_claim.claim.process.clone());
        memory.own.answers =
            answered.filter(|id| id.len() <= ID_LENGTH).take(MOST_ANSWERS).collect();
        memory.is_settled = other_claims.is_empty() && claims.contains(&memory.own);

        let others = claims.iter().filter(|claim| claim.rank().is_some() && !stale.contains(claim));
        let others = others.map(|claim| claim.owner.clone()).filter(|other| *other != identity);
        let role = match holder(&stored) {
            Some(twin) => Role::Newcomer(twin),
            None if is_holder => Role::Holder(Arc::new(others.chain(stored.ceded()).collect())),
            None => Role::Waiting,
        };
        // Set the role before writing. A failed write does not affect a holder: either its claim is
        // already registered, or nobody's is.
        id_ownership.set(&verdict(role), read_at);
        // A dry run skips claims. Each start makes a new one, so `diff` would never be clean.
        if !self.writer.is_dry_run() {
            self.register(memory, &claims).await?;
            self.deregister(memory, &stale).await?;
        }
        Ok(())
    }

    /// Takes the next step in `memory`, and notes in `stored` what must outlast this process.
    async fn decide(
        &self,
        memory: &mut Memory,
        other_claims: &[OtherClaim<'_>],
        stored: &mut Stored,
    ) -> Result<(), Error> {
        let (identity, was_holder) = (memory.own.owner.clone(), memory.own.rank().is_some());
        let rank = match next_step(&memory.own, other_claims, memory.takes_over) {
            Step::Wait => {
                if !std::mem::replace(&mut memory.has_asked, true) {
                    info!(
                        "asking whether the last holder of the cluster's id still runs; exports wait for that"
                    );
                }
                return Ok(());
            }
            Step::Yield(holder) => {
                if memory.takes_over && !self.writer.is_dry_run() {
                    warn!("not taking the id over, since the cluster that holds it is alive");
                }
                let mut twin = Twin::new(&identity, true, &holder.cluster_uid);
                twin.processes = [holder.process.clone(), memory.own.process.clone()];
                if holder.cluster_uid == memory.own.cluster_uid {
                    stored.cluster_uid = Some(random_id());
                }
                (stored.twin, memory.own.state) = (Some(twin), ClaimState::Asking);
                return Ok(());
            }
            Step::Begin if self.is_used_without_claim(memory).await? => {
                stored.twin = Some(Twin::new(&identity, true, ""));
                return Ok(());
            }
            Step::Begin => Timestamp::now().as_millisecond(),
            Step::Hold { rank } => rank,
        };
        memory.own.state = ClaimState::Holding { rank };
        if !was_holder && !self.writer.is_dry_run() {
            info!(cluster = %identity.cluster, "holding the cluster's id");
        }

        let own = &memory.own;
        let is_clone = |other_claim: &OtherClaim| {
            other_claim.claim.owner != identity
                && other_claim.claim.rank().is_some()
                && other_claim.answers(own)
        };
        if other_claims.iter().any(is_clone) {
            stored.cluster_uid = Some(random_id());
        }
        stored.twin.take_if(|twin| twin.is_holder);
        if let Some(other_claim) = other_claims.iter().find(|other_claim| other_claim.is_twin(own))
        {
            stored.twin = Some(Twin::new(&identity, false, &other_claim.claim.cluster_uid));
            memory.twin_seen_at = Instant::now();
        } else if memory.twin_seen_at.elapsed() >= own.answer_time {
            stored.twin = None;
        }
        Ok(())
    }

    /// Whether a cluster without a claim, such as one that runs AWS's controller, has instances
    /// under this id. They cannot be ours if no controller has run in this cluster yet.
    async fn is_used_without_claim(&self, memory: &Memory) -> Result<bool, Error> {
        if memory.has_history || memory.takes_over {
            return Ok(false);
        }
        let inventory =
            Inventory::take(&self.context.cloud_map, &memory.own.owner, Instant::now(), |_| true)
                .await?;
        // Claims and heartbeats do not count: they may be ours though the cluster has no history,
        // and nothing is lost with them.
        let harmless = [Claim::service(), Heartbeat::service()];
        Ok(inventory.holdings.iter().any(|(service, _)| !harmless.contains(&service.key)))
    }

    /// Stores what is known of a twin, and reports the twin in a metric and an Event.
    async fn store(
        &self,
        annotations: &Cached<Annotations>,
        stored: &Stored,
        is_decided: bool,
    ) -> anyhow::Result<()> {
        let (cache, target) = (&self.context.id_ownership.annotations, &annotations.target);
        let twin = stored.twin.as_ref();
        for (role, is_holder) in [("newcomer", true), ("holder", false)] {
            let is_so = twin.is_some_and(|twin| twin.is_holder == is_holder);
            TWINS.with_label_values(&[role]).set(is_so.into());
        }
        if let Some(problem) = twin.map(Twin::problem) {
            self.writer.print_note(&problem);
            self.writer.warn(cache, target, &Warning::new("DuplicateClusterId", problem)).await;
        }
        if let Some(change) = annotations.change(target, stored, is_decided)
            && !self.writer.is_dry_run()
        {
            self.writer.apply(cache, change).await?;
        }
        Ok(())
    }

    async fn register(&self, memory: &mut Memory, claims: &[Claim]) -> Result<(), Error> {
        let (own, directory) = (&memory.own, &self.context.directory);
        // While a write of another version is pending, the claim that was read will be overwritten.
        let is_overtaken = memory.unconfirmed.as_ref().is_some_and(|(sent, _)| sent != own);
        if claims.contains(own) && !is_overtaken {
            memory.unconfirmed = None;
            return Ok(());
        }
        memory.is_settled = false;
        let is_on_its_way =
            |(sent, at): &(Claim, Instant)| sent == own && at.elapsed() < own.answer_time / 2;
        if memory.unconfirmed.as_ref().is_some_and(is_on_its_way)
            || memory.refused_at.is_some_and(|at| at.elapsed() < self.pace.resync_interval)
        {
            return Ok(());
        }
        match directory.prepare(&own.owner).await {
            // Exports must not stop for want of a namespace that they do not need.
            Err(refusal @ (Error::Denied(_) | Error::Quota(_) | Error::NotShared { .. })) => {
                if memory.refused_at.replace(Instant::now()).is_none() {
                    warn!(
                        "cannot create the Cloud Map service {}, without which a clone of this \
                         cluster goes unnoticed: {refusal}",
                        Claim::service()
                    );
                }
                return Ok(());
            }
            prepared => prepared?,
        }
        directory.set(own, true).await?;
        memory.unconfirmed = Some((own.clone(), Instant::now()));
        Ok(())
    }

    async fn deregister(&self, memory: &mut Memory, stale: &[&Claim]) -> Result<(), Error> {
        for claim in stale {
            if claim.owner != memory.own.owner && claim.rank().is_some() {
                self.context.directory.announce_leaving(&claim.owner).await?;
            }
            self.context.directory.set(claim, false).await?;
            memory.shown_since.remove(&claim.id());
        }
        Ok(())
    }
}

const ID_LENGTH: usize = 12;

fn random_id() -> String {
    std::iter::repeat_with(|| fastrand::digit(36)).take(ID_LENGTH).collect()
}
