//! Tells the tenant, `status` and the metrics how a reconcile has gone.

use std::time::{Duration, Instant};

use anyhow::Result;
use mc_core::Warning;
use mc_runtime::Holds;
use mc_runtime::cache::ObjectVersion;
use mc_runtime::queue::{Action, is_transient};
use mc_runtime::writer::Rejection;
use tracing::warn;

use super::executor::Executor;
use crate::json::Json;
use crate::plan::{FailureReport, Side, SyncState, Waiting};
use crate::router::Key;

/// A rejected object is retried after the time since its first rejection, within these bounds.
const SHORTEST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// The first bound for an object that is [`Waiting`].
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

/// The tenant is told of a wait that has lasted this long.
const LONG_WAIT: Duration = Duration::from_secs(10);

impl Executor<'_> {
    /// Stores the sync state and chooses the next action. A rejection is for the tenant to fix, so
    /// it becomes an Event there and not an error here.
    pub(super) async fn finish(mut self, outcome: Result<()>) -> Result<Action> {
        let action = match outcome.map_err(|error| (self.warning(&error), error)) {
            Ok(()) => Ok(self.requeue_after.map_or(Action::AwaitChange, Action::Requeue)),
            Err((Some(warning), _)) => {
                self.warn(&warning).await;
                self.mark_blocked(&warning.message);
                Ok(Action::Requeue(self.blocked_for().clamp(SHORTEST_RETRY, LONGEST_RETRY)))
            }
            Err((None, error)) if error.is::<Waiting>() => {
                let message = error.to_string();
                self.mark_blocked(&message);
                if self.blocked_for() >= LONG_WAIT {
                    self.warn(&Warning { reason: "Waiting", message }).await;
                }
                Ok(Action::Requeue(self.blocked_for().clamp(SHORTEST_WAIT, LONGEST_RETRY)))
            }
            Err((None, error)) => {
                if !is_transient(&error) {
                    // Probe the tenant. If it hangs, its other keys should not each wait to find
                    // out.
                    self.tenants.probe(self.caches.tenant);
                }
                self.state.has_failed = true;
                Err(error)
            }
        };
        let state = std::mem::take(&mut self.state);
        self.caches.tenant.states.set(self.key.kind, &self.key.object, state);
        action
    }

    /// Tells the tenant that `error` has kept its object from getting a copy.
    pub(super) async fn report_failure(&mut self, report: FailureReport, error: &anyhow::Error) {
        let warning = self.warning(error);
        if warning.is_none() && is_transient(error) {
            return;
        }
        // The cause is in the syncer's log, and may not be for a tenant to read.
        let message = "the syncer could not make its copy, and keeps trying".to_owned();
        let failure = Warning { reason: "FailedCreate", message };
        match report {
            FailureReport::IfLasting if warning.is_some() => {}
            FailureReport::IfLasting => {
                self.mark_blocked(&failure.message);
                if self.blocked_for() >= SyncState::LASTING {
                    self.warn(&failure).await;
                }
            }
            FailureReport::AtOnce { owner } => {
                let told = warning.unwrap_or(failure);
                self.warn(&told).await;
                let Key { kind, object, .. } = self.key;
                let Some((owner, cache)) = owner.zip(self.caches.of(Side::Tenant, kind).ok())
                else {
                    return;
                };
                let target = ObjectVersion {
                    key: object.sibling(owner.text("name")),
                    uid: owner.text("uid").to_owned(),
                    resource_version: String::new(),
                };
                // Removing the name lets all objects of one owner share one Event.
                let note = told
                    .message
                    .replace(&object.name, &format!("(a {})", kind.name.to_lowercase()));
                let owner_kind = Some((owner.text("apiVersion"), owner.text("kind")));
                cache
                    .raise_event(
                        &self.tenants.writer,
                        owner_kind,
                        &target,
                        &Warning::new("FailedCreate", note),
                    )
                    .await;
            }
        }
    }

    pub(super) async fn warn(&self, warning: &Warning) {
        let writer = &self.tenants.writer;
        writer.print_note(&format!("{}: {}: {warning}", warning.reason, self.key));
        if let Some(subject) = &self.subject
            && let Ok(originals) = self.caches.of(Side::Tenant, self.key.kind)
        {
            originals.raise_event(writer, None, subject, warning).await;
        }
    }

    pub(super) async fn hold_deletion(
        &mut self,
        side: Side,
        target: &ObjectVersion,
        why: &str,
    ) -> Result<()> {
        let Key { tenant, kind, .. } = self.key;
        self.mark_blocked(why);
        self.state.is_deletion_held = true;
        if !self.earlier.is_deletion_held && !self.is_dry_run() {
            warn!(%tenant, %kind, object = %target.key, "not deleting: {why}");
        }
        self.caches
            .of(side, kind)?
            .raise_event(&self.tenants.writer, None, target, &Warning::new(Holds::REASON, why))
            .await;
        Ok(())
    }

    /// Notes why the object is not as it should be, for `status` and the metrics.
    pub(super) fn mark_blocked(&mut self, why: &str) {
        let since = self.earlier.blocked.as_ref().map_or_else(Instant::now, |(since, _)| *since);
        self.state.blocked = Some((since, why.to_owned()));
    }

    pub(super) fn blocked_for(&self) -> Duration {
        self.state.blocked.as_ref().map_or(Duration::ZERO, |(since, _)| since.elapsed())
    }

    /// What the tenant is told of `error`, if its object is the cause.
    pub(super) fn warning(&self, error: &anyhow::Error) -> Option<Warning> {
        let Some(rejection) = Rejection::of(error) else { return error.downcast_ref().cloned() };
        let conversion = &self.caches.tenant.config.conversion;
        Some(Warning {
            reason: if rejection.verb.starts_with("create") {
                "FailedCreate"
            } else {
                "FailedUpdate"
            },
            message: conversion.tenant_message(&format!("{error:#}"), &self.key.object.namespace),
        })
    }
}
