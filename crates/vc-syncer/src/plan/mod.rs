//! What a reconcile decides. A kind's `plan` function reads an [`Input`] and adds [`Step`]s to a
//! [`Plan`]. It makes no call. Where it needs an API server's answer it ends with a [`LiveRead`]
//! as its error, and is run again with that answer.
//!
//! [`downward`] and [`upward`] have the plans that most kinds share.

pub(crate) mod downward;
mod input;
mod kind;
mod state;
pub(crate) mod upward;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use mc_core::{ObjectKey, Warning, patch};
use mc_runtime::cache::ObjectVersion;
use mc_runtime::writer::Change;
use serde_json::Value;

pub(crate) use self::input::{
    Answer, Input, LiveRead, LiveReads, Lookup, NamespaceState, TenantConfig, rejected,
};
pub(crate) use self::kind::{Kind, KindSpec, Scope, Side, has_owner_annotations, public};
pub(crate) use self::state::SyncState;
use crate::conversion::keys;
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::object::Object;
use crate::policy::quota::Limit;

/// The most warnings to report. Each is an Event, and one object can have a thousand bad addresses.
pub(crate) const MOST_REPORTS: usize = 10;

#[derive(Default)]
pub(crate) struct Plan {
    /// A failure ends its own sequence and no other, so that neither direction holds up the other.
    pub sequences: Vec<Sequence>,
    open: Sequence,
    pub requeue_after: Option<Duration>,
    /// The tenant's object on which Events are raised, if the cache does not have it.
    pub subject: Option<ObjectVersion>,
    /// Ingress hosts that no other tenant may gain while the steps run.
    pub reserved_hosts: BTreeSet<String>,
    /// Another key of this kind that the steps write to. It is reconciled only after them.
    pub locked: Option<ObjectKey>,
    /// For [`SyncState::idle_since`].
    pub idle_since: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Sequence {
    pub steps: Vec<Step>,
    /// The error that cut its planning short. The sequence fails with it after running its steps.
    pub error: Option<anyhow::Error>,
    /// Set if the sequence creates a copy, so that the tenant is told of a failure.
    pub failure_report: Option<FailureReport>,
    /// It runs only if the last sequence that is no fallback has been refused.
    pub is_fallback: bool,
}

pub(crate) enum FailureReport {
    /// Raises an Event once the failure has lasted a while.
    IfLasting,
    /// Raises an Event at once, on the tenant's object and on the owner that this reference names.
    AtOnce { owner: Option<Value> },
}

pub(crate) enum Step {
    /// A write. A later write to the same object uses the version that this one returns.
    Write {
        side: Side,
        kind: Kind,
        change: Change,
        is_attempt: bool,
    },
    /// Binds the tenant's pod.
    Bind {
        pod: ObjectVersion,
        binding: Value,
    },
    /// Asks the tenant for tokens of a ServiceAccount. Each TokenRequest comes after its key in the
    /// Secret. A write that follows is sent at the same time.
    RequestTokens {
        account: ObjectKey,
        requests: Vec<(String, Value)>,
    },
    StoreTokens(Box<TokenSecret>),
    /// Fails unless the tenant's quota has room for `copy` to use these amounts.
    CheckQuota {
        copy: ObjectKey,
        amounts: Vec<(Limit, u128)>,
    },
    /// Ends the sequence until a [dependency](KindSpec::is_dependency) has been reconciled. After
    /// `timeout` the tenant is told. A dry run goes on, since it has only printed the dependency.
    WaitFor {
        what: String,
        timeout: Option<Duration>,
    },
    /// Fails unless the tenant's object `key`, which has just been written, has kept `annotation`.
    Require {
        key: ObjectKey,
        annotation: &'static str,
        otherwise: Warning,
    },
    /// An Event on the tenant's object.
    Warn(Warning),
    /// An Event on the tenant's object, which is also marked as blocked for `status` to list.
    Report(Warning),
    /// An Event on the VirtualCluster, for the super cluster's administrator.
    WarnAdministrator(Warning),
    /// Reports that an object is kept although it looks unwanted. `why` says how to release it.
    HoldDeletion {
        side: Side,
        target: ObjectVersion,
        why: String,
    },
    LogAdoption(ObjectKey),
    CountOrphan(Side),
    /// Sets [`SyncState::paused_until`].
    Pause(Duration),
    /// Drops [`Input::last_seen`] if its uid is this one.
    ForgetLastSeen(String),
    Enqueue(Kind, ObjectKey),
    /// What a dry run prints in place of the rest of the sequence.
    Summary(Warning),
    /// Plans again at once, from what has been written so far.
    Replan,
}

/// Ends a plan whose object waits for one of Kubernetes' own controllers. That usually takes a
/// moment, and is no failure of the syncer's if it takes longer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Waiting(pub String);

/// A Secret to fill with the tokens that an earlier step has requested.
pub(crate) struct TokenSecret {
    /// The Secret, without its data and its time of renewal.
    pub secret: Value,
    pub existing: Option<ObjectVersion>,
}

impl Plan {
    /// Runs the plan of the input's kind.
    pub(crate) fn make(input: &Input<'_>) -> Result<Self, LiveRead> {
        let mut plan = Self::default();
        let outcome = (input.kind.plan)(input, &mut plan);
        plan.end_sequence(outcome).map(|()| plan)
    }

    pub(crate) fn push(&mut self, step: Step) {
        self.open.steps.push(step);
    }

    pub(crate) fn write(&mut self, side: Side, kind: Kind, change: Change) {
        self.push(Step::Write { side, kind, change, is_attempt: false });
    }

    /// Ends the sequence with `outcome`. What is planned next runs even if it has failed.
    pub(crate) fn end_sequence(&mut self, outcome: Result<()>) -> Result<(), LiveRead> {
        self.open.error = match outcome.map_err(anyhow::Error::downcast) {
            Ok(()) => None,
            Err(Ok(read)) => return Err(read),
            Err(Err(error)) => Some(error),
        };
        self.sequences.push(std::mem::take(&mut self.open));
        Ok(())
    }

    /// Adds a sequence for the case that the one which has just ended is refused, by the syncer's
    /// rules or by an API server.
    pub(crate) fn fall_back(
        &mut self,
        plan: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<(), LiveRead> {
        self.open.is_fallback = true;
        let outcome = plan(self);
        self.end_sequence(outcome)
    }

    pub(crate) fn report_failure(&mut self, report: FailureReport) {
        self.open.failure_report = Some(report);
    }

    /// Marks the writes that `plan` adds as attempts. If one is rejected, the kind plans again,
    /// with the rejection in [`Input::rejections`].
    pub(crate) fn attempt(&mut self, plan: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let first = self.open.steps.len();
        plan(self)?;
        for step in self.open.steps.iter_mut().skip(first) {
            if let Step::Write { is_attempt, .. } = step {
                *is_attempt = true;
            }
        }
        Ok(())
    }

    pub(crate) fn attempt_if(
        &mut self,
        has_fallback: bool,
        plan: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if has_fallback { self.attempt(plan) } else { plan(self) }
    }

    /// Reports what was left out of a copy, or kept in one against the policy.
    pub(crate) fn report(&mut self, warnings: Vec<Warning>) {
        self.open.steps.extend(warnings.into_iter().take(MOST_REPORTS).map(Step::Report));
    }

    /// Plans a quota check if a copy would use more as `desired` than as `current`, which is `Null`
    /// for a new one.
    pub(crate) fn check_quota(&mut self, input: &Input<'_>, current: &Value, desired: &Value) {
        let limits = input.config.policy.quota.iter().filter(|limit| limit.kind == input.kind.name);
        let amounts = limits.map(|limit| (limit.clone(), limit.usage(desired)));
        let amounts = Vec::from_iter(amounts.filter(|(limit, new)| *new > limit.usage(current)));
        if !amounts.is_empty() {
            let copy = ObjectKey::new(desired.namespace(), desired.name());
            self.push(Step::CheckQuota { copy, amounts });
        }
    }

    /// Deletes a copy whose original is gone, or a view whose source is.
    pub(crate) fn delete_orphan(&mut self, side: Side, kind: Kind, deletion: Change) {
        self.write(side, kind, deletion);
        self.push(Step::CountOrphan(side));
    }

    /// Plans the patches that turn `object` into `desired`: one for all but the status, then one
    /// for the status, unless that is `Null`. Labels and annotations that others have written are
    /// not removed. `object` is updated to the expected result.
    pub(crate) fn converge(
        &mut self,
        input: &Input<'_>,
        (side, kind): (Side, Kind),
        object: &mut Object,
        mut desired: Value,
    ) -> Result<()> {
        match side {
            Side::Super => object.foreign.add_to(&mut desired),
            // In a tenant most keys are foreign and few are ever dropped, so they are read live.
            Side::Tenant if drops_keys(object, &desired) => {
                input.foreign_keys(kind, &object.target)?.add_to(&mut desired);
            }
            Side::Tenant => {}
        }
        let desired_status = desired.at_mut("status").map(Value::take).unwrap_or_default();
        let mut status = object.json.at_mut("status").map(Value::take).unwrap_or_default();
        if let Some(patch) = patch::difference(&object.json, &desired) {
            self.write(side, kind, Change::Patch(object.target.clone(), patch));
        }
        if !desired_status.is_null() {
            if let Some(patch) = patch::difference(&status, &desired_status) {
                self.write(side, kind, Change::PatchStatus(object.target.clone(), patch));
            }
            status = desired_status;
        }
        desired.set("status", status);
        object.json = desired;
        Ok(())
    }
}

/// The warning for a copy whose name is taken by another object.
pub(crate) fn name_taken() -> Warning {
    let message = "the super cluster has something else of this name, which is left alone; choose another name";
    Warning { reason: "NameTaken", message: message.to_owned() }
}

/// Whether `desired` lacks a label or annotation of `object` that somebody else may have written.
fn drops_keys(object: &Value, desired: &Value) -> bool {
    [LABELS, ANNOTATIONS].iter().any(|map| {
        object.entries(map).any(|(key, _)| desired.at(map)[key].is_null() && !keys::is_ours(key))
    })
}
