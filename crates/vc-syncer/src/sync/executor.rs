//! Executes the steps of a plan. All that a reconcile writes is written here.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::jiff::Timestamp;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::ObjectVersion;
use mc_runtime::writer::{Change, Rejection};
use serde_json::Value;
use tokio::sync::MutexGuard;
use tracing::info;

use crate::cluster::{Caches, Usage};
use crate::json::Json;
use crate::kinds::pod::tokens::{self, TOKENS};
use crate::kinds::service_account::SERVICE_ACCOUNT;
use crate::metrics;
use crate::plan::{Answer, Kind, LiveRead, Lookup, Plan, Side, Step, SyncState, TokenSecret};
use crate::router::Key;
use crate::tenants::Tenants;

/// One reconcile of one key.
pub(super) struct Executor<'a> {
    pub tenants: &'a Tenants,
    pub caches: Caches<'a>,
    pub key: &'a Key,
    /// The state that the last reconcile of the key left. `state` is what this one will leave.
    pub earlier: SyncState,
    pub state: SyncState,
    /// The tenant's object, on which Events are raised.
    pub subject: Option<ObjectVersion>,
    pub requeue_after: Option<Duration>,
    /// The versions that the writes of the present plan have left.
    written: BTreeMap<(Side, Kind, ObjectKey), ObjectVersion>,
    /// The replies to the present plan's requests for tokens, each after its key in the Secret.
    tokens: Vec<(String, Value)>,
    locked: Vec<ObjectKey>,
    /// Held from a quota check to the end of its sequence.
    usage: Option<MutexGuard<'a, Usage>>,
}

pub(super) enum Outcome {
    Done,
    /// An [attempt](Plan::attempt) has been rejected.
    Rejected(Rejection),
    Replan,
}

impl<'a> Executor<'a> {
    pub(super) fn new(tenants: &'a Tenants, caches: Caches<'a>, key: &'a Key) -> Self {
        let mut earlier = caches.tenant.states.get(key.kind, &key.object);
        earlier.paused_until.take_if(|until| *until <= Instant::now());
        let state = SyncState {
            paused_until: earlier.paused_until,
            idle_since: earlier.idle_since,
            ..SyncState::default()
        };
        let (subject, requeue_after, written, tokens, locked, usage) = Default::default();
        Self {
            tenants,
            caches,
            key,
            earlier,
            state,
            subject,
            requeue_after,
            written,
            tokens,
            locked,
            usage,
        }
    }

    pub(super) fn is_dry_run(&self) -> bool {
        self.tenants.writer.is_dry_run()
    }

    /// A dry run sends no create, so it looks whether one would fail because its name is taken. If
    /// so, the next plan starts from the state that such a failure leaves.
    pub(super) async fn finds_conflict_in_dry_run(&mut self, plan: &Plan) -> Result<bool> {
        if !self.is_dry_run() || self.earlier.may_have_conflict() {
            return Ok(false);
        }
        for step in plan.sequences.iter().flat_map(|sequence| &sequence.steps) {
            if let Step::Write { side, kind, change, .. } = step
                && let Change::Create(object) | Change::CreateStrict(object) = change
                && !object.name().is_empty()
            {
                let key = ObjectKey::new(object.namespace(), object.name());
                let read = LiveRead::Get(*side, kind, key);
                let answer = self.caches.of(*side, kind)?.read(&read).await?;
                self.earlier.has_failed |= matches!(answer, Answer::Objects(it) if !it.is_empty());
            }
        }
        Ok(self.earlier.has_failed)
    }

    /// Runs every sequence. It fails with the error of the last one that has failed.
    pub(super) async fn execute(&mut self, plan: Plan) -> Result<Outcome> {
        let (Key { kind, object, .. }, states) = (self.key, &self.caches.tenant.states);
        let originals = self.caches.of(Side::Tenant, kind).ok().filter(|_| kind.follows_tenant);
        self.subject = plan.subject.or_else(|| originals?.version(object));
        (self.requeue_after, self.state.idle_since) = (plan.requeue_after, plan.idle_since);
        if plan.idle_since != self.earlier.idle_since {
            // Store this now: the router reads it when a pod lands on the node, even while steps
            // run.
            states.set(
                kind,
                object,
                SyncState { idle_since: plan.idle_since, ..self.earlier.clone() },
            );
        }
        self.written.clear();
        self.tokens.clear();
        if let Some(other) = plan.locked {
            states.set_locked(kind, &other, true);
            self.locked.push(other);
        }
        // Register as waiting now, since the dependency may arrive while the earlier steps run.
        let mut steps = plan.sequences.iter().flat_map(|sequence| &sequence.steps);
        if steps.any(|step| matches!(step, Step::WaitFor { .. })) && !self.is_dry_run() {
            states.add_waiting(kind, object);
        }

        let (mut outcome, mut is_refused) = (Ok(Outcome::Done), false);
        for sequence in plan.sequences {
            if sequence.is_fallback && !is_refused {
                continue;
            }
            let ran = self.run_steps(sequence.steps).await;
            self.usage = None;
            let error = match ran {
                Ok(ControlFlow::Continue(())) => sequence.error,
                Ok(ControlFlow::Break(Outcome::Done)) => None,
                Ok(ControlFlow::Break(again)) => return Ok(again),
                Err(error) => Some(error),
            };
            let is_refusal = error.as_ref().is_some_and(|error| self.warning(error).is_some());
            if !sequence.is_fallback {
                is_refused = is_refusal;
            } else if is_refusal {
                // The tenant is told of the refusal that it can mend.
                continue;
            }
            if let Some(error) = error {
                if let Some(report) = sequence.failure_report {
                    self.report_failure(report, &error).await;
                }
                outcome = Err(error);
            }
        }
        outcome
    }

    async fn run_steps(&mut self, steps: Vec<Step>) -> Result<ControlFlow<Outcome>> {
        let mut steps = steps.into_iter().peekable();
        while let Some(step) = steps.next() {
            let outcome = match step {
                Step::RequestTokens { account, requests }
                    if let Some(write) = steps.next_if(|it| matches!(it, Step::Write { .. })) =>
                {
                    let tokens = request_tokens(self.tenants, self.caches, account, requests);
                    let (tokens, outcome) = tokio::join!(tokens, self.run_step(write));
                    let outcome = outcome?;
                    self.tokens = tokens?;
                    outcome
                }
                step => self.run_step(step).await?,
            };
            if let Some(outcome) = outcome {
                return Ok(ControlFlow::Break(outcome));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Returns an outcome if the step ends its sequence.
    async fn run_step(&mut self, step: Step) -> Result<Option<Outcome>> {
        let (tenants, tenant) = (self.tenants, self.caches.tenant);
        let Key { kind, object, .. } = self.key;
        match step {
            Step::Write { side, kind, change, is_attempt } => {
                if let Err(error) = self.write(side, kind, change).await {
                    let rejection = Rejection::of(&error).filter(|_| is_attempt).cloned();
                    return rejection.map(|it| Some(Outcome::Rejected(it))).ok_or(error);
                }
            }
            Step::Bind { pod, binding } => {
                // The reply is not the pod, so the cache shows it unbound for a while.
                if self.earlier.bound.as_ref() != Some(&pod) {
                    let pods = self.caches.of(Side::Tenant, kind)?;
                    pods.post(&tenants.writer, &pod.key, "binding", binding).await?;
                }
                self.state.bound = Some(pod);
            }
            Step::RequestTokens { account, requests } => {
                self.tokens = request_tokens(tenants, self.caches, account, requests).await?;
            }
            Step::StoreTokens(secret) => self.store_tokens(*secret).await?,
            Step::CheckQuota { copy, amounts } => {
                let usage = match &mut self.usage {
                    Some(held) => held,
                    free => free.insert(tenant.usage.lock().await),
                };
                for (limit, amount) in amounts {
                    let others = usage.total(self.caches, (kind, &limit), &copy)?;
                    ensure!(others.saturating_add(amount) <= limit.amount, limit.exceeded());
                }
            }
            Step::WaitFor { what, timeout } if !self.is_dry_run() => {
                let message = format!("it waits for {what}");
                self.mark_blocked(&message);
                let is_in_time = timeout.is_none_or(|timeout| self.blocked_for() < timeout);
                ensure!(is_in_time, Warning { reason: "FailedCreate", message });
                self.requeue_after = self.requeue_after.into_iter().chain(timeout).min();
                return Ok(Some(Outcome::Done));
            }
            Step::Require { key, annotation, otherwise } => {
                let written = self.caches.get(Side::Tenant, kind, &key)?;
                ensure!(written.is_some_and(|it| !it.annotation(annotation).is_empty()), otherwise);
            }
            Step::Warn(warning) => self.warn(&warning).await,
            Step::Report(warning) => {
                self.warn(&warning).await;
                self.mark_blocked(&warning.message);
            }
            Step::WarnAdministrator(warning) => {
                tenants.warn(&tenant.config.virtual_cluster, &warning).await
            }
            Step::HoldDeletion { side, target, why } => {
                self.hold_deletion(side, &target, &why).await?
            }
            Step::LogAdoption(copy) => {
                info!(%kind, object = %copy, "adopting, since its original has a new uid");
            }
            Step::CountOrphan(side) => metrics::count_orphan(kind, side),
            Step::Pause(time) => self.state.paused_until = Some(Instant::now() + time),
            Step::ForgetLastSeen(uid) => tenant.states.forget_last_seen(kind, object, &uid),
            Step::Enqueue(kind, key) => tenants.router.enqueue(tenant, kind, key),
            Step::Summary(summary) if self.is_dry_run() => {
                self.warn(&summary).await;
                return Ok(Some(Outcome::Done));
            }
            // A dry run has written nothing, and would come to the same plan.
            Step::Replan => {
                return Ok(Some(if self.is_dry_run() { Outcome::Done } else { Outcome::Replan }));
            }
            Step::WaitFor { .. } | Step::Summary(_) => {}
        }
        Ok(None)
    }

    async fn write(&mut self, side: Side, kind: Kind, mut change: Change) -> Result<()> {
        let operation = match change {
            Change::Create(_) | Change::CreateStrict(_) => "pod_add",
            Change::Delete(_) | Change::DeleteWithGracePeriod(..) => "pod_delete",
            _ => "pod_update",
        };
        if let Some(target) = change.target_mut()
            && let Some(latest) = self.written.get(&(side, kind, target.key.clone()))
            // An object that an earlier step has created had no uid when it was planned.
            && (target.uid.is_empty() || target.uid == latest.uid)
        {
            target.clone_from(latest);
        }
        if (side, operation) == (Side::Super, "pod_add")
            && self.is_dry_run()
            && self.state.blocked.is_none()
        {
            self.mark_blocked(
                "it has no copy yet; if that lasts, its Events or its Namespace's say why",
            );
        }
        let began = Instant::now();
        let written = self.caches.of(side, kind)?.apply(&self.tenants.writer, change).await;
        let code = match &written {
            Ok(_) => "OK",
            Err(error) if Rejection::of(error).is_some() => "BadRequest",
            Err(_) => "Error",
        };
        metrics::count_write(
            &self.key.tenant,
            (side, self.key.kind),
            operation,
            code,
            began.elapsed(),
        );
        if let Some(version) = written.context(side.place())? {
            self.written.insert((side, kind, version.key.clone()), version);
        }
        Ok(())
    }

    async fn store_tokens(&mut self, secret: TokenSecret) -> Result<()> {
        // A dry run gets no tokens.
        if self.tokens.is_empty() {
            return Ok(());
        }
        let Key { kind, object, .. } = self.key;
        let copy = (Side::Super, *kind, self.caches.tenant.config.copy_key(kind, object));
        let change =
            tokens::store(secret, &self.tokens, self.written.get(&copy), Timestamp::now())?;
        self.write(Side::Super, &TOKENS, change).await
    }
}

/// The replies to `requests`, each after its key. A dry run gets none.
async fn request_tokens(
    tenants: &Tenants,
    caches: Caches<'_>,
    account: ObjectKey,
    requests: Vec<(String, Value)>,
) -> Result<Vec<(String, Value)>> {
    let (accounts, mut replies) = (caches.of(Side::Tenant, &SERVICE_ACCOUNT)?, Vec::new());
    for (key, request) in requests {
        let reply = accounts.post(&tenants.writer, &account, "token", request).await?;
        replies.extend(reply.map(|reply| (key, reply)));
    }
    Ok(replies)
}

/// Unlocks and enqueues each locked key, which may have something left to clean up.
impl Drop for Executor<'_> {
    fn drop(&mut self) {
        for other in self.locked.drain(..) {
            self.caches.tenant.states.set_locked(self.key.kind, &other, false);
            self.tenants.router.enqueue(self.caches.tenant, self.key.kind, other);
        }
    }
}
