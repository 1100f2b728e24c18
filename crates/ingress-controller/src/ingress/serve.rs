//! One reconcile for a live Ingress: the finalizer, its children, the probes, and its status.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{CacheError, Cached, NameOr};
use mc_runtime::writer::{Change, WriteError};
use serde_json::json;

use super::status::{self, Fault, Outcome};
use super::turns::{LARGE, Ticket};
use super::{Controller, Stored};
use crate::api::{Class, Invalid, accessor_of};
use crate::children::{ChildKind, NotOwned};
use crate::config::{Assumed, Config};
use crate::translate::{Needs, References};

/// The most bytes of an error that are reported. A rejection may quote the whole rejected object.
const LONGEST_CAUSE: usize = 2048;

/// What a reconcile has asked the trackers for.
#[derive(Default)]
pub(super) struct Reads {
    pub secrets: BTreeSet<ObjectKey>,
    pub services: BTreeSet<ObjectKey>,
    pub slices: BTreeSet<ObjectKey>,
}

pub(super) struct Reconciliation<'a> {
    pub controller: &'a Controller,
    pub ticket: &'a Ticket<'a>,
    pub key: ObjectKey,
    /// The Ingress, updated after each of our writes.
    pub stored: Arc<Cached<Stored>>,
    pub reads: Reads,
    pub has_failed_in_routes: bool,
    /// Whether the VirtualServices have been rewritten, or will be at the Ingress's turn.
    is_istio_converged: bool,
    /// Whether a status that is not Ready has been written. In a dry run, `stored` does not show it.
    pub is_marked_unready: bool,
}

impl Controller {
    /// An Ingress of a class that another controller serves only has its earlier routes withdrawn.
    pub(super) async fn serve(
        &self,
        stored: Arc<Cached<Stored>>,
        ticket: &Ticket<'_>,
    ) -> anyhow::Result<()> {
        let is_served = self.outputs.serves(stored.class);
        let (key, reads) = (stored.target.key.clone(), Reads::default());
        let mut reconciliation = Reconciliation {
            controller: self,
            ticket,
            key,
            stored,
            reads,
            has_failed_in_routes: false,
            is_istio_converged: false,
            is_marked_unready: false,
        };
        let ended = reconciliation.run(is_served).await;
        self.keep_reading(&reconciliation.key, &reconciliation.reads);
        match ended {
            Err(error) if is_served => reconciliation.fail(error).await,
            ended => ended,
        }
    }
}

impl Reconciliation<'_> {
    /// What takes access away depends on nothing else that may fail. A VirtualService has all hosts
    /// and both sides, so it is cut down only if it could not be rewritten.
    async fn run(&mut self, is_served: bool) -> anyhow::Result<()> {
        let config = &self.controller.config;
        let converged = async {
            let withdrawn = self.withdraw_from_gateway_api().await;
            self.check_private_routes().await.and(withdrawn)?;
            match config.current()?.filter(|_| is_served) {
                Some(current) => self.converge(&current, config.assumed()?).await,
                None => Ok(()),
            }
        };
        let converged = converged.await;
        if !self.is_istio_converged {
            self.withdraw_from_istio().await?;
        }
        converged
    }

    async fn add_finalizer(&mut self) -> anyhow::Result<()> {
        let (stored, ours) = (&self.stored, accessor_of(&self.key).finalizer());
        let Some(change) = Change::finalizer(&stored.target, &stored.finalizers, ours, true) else {
            return Ok(());
        };
        self.change(change).await.context("cannot add the finalizer")
    }

    async fn converge(&mut self, config: &Config, assumed: Assumed) -> anyhow::Result<()> {
        self.add_finalizer().await?;
        if self.stored.size() > LARGE && !self.ticket.take_turn() {
            return Ok(());
        }
        let (ingress, class) = (Stored::decode(&self.stored)?, self.stored.class);
        self.controller.check_hosts(&ingress, class, config)?;
        let outcome = match class {
            Class::Istio => self.converge_istio(&ingress, config, assumed).await?,
            Class::GatewayApi => self.converge_gateway_api(&ingress, config, assumed).await?,
        };
        self.is_istio_converged = class == Class::Istio;
        let Some(outcome) = outcome else { return Ok(()) };
        let was_ready = self.stored.status.is_ready_at(self.stored.generation);
        self.report(&outcome).await?;
        if matches!(outcome, Outcome::Served(_)) {
            // The next reconcile lets go of what probing has needed.
            if !was_ready && !self.controller.writer.is_dry_run() {
                self.controller.queue.enqueue_first(self.key.clone());
            }
            self.controller.remove_children(&self.key, self.stored.class.other()).await?;
        }
        Ok(())
    }

    /// Whether the Ingress still has the routes of the other class. They stay until it is Ready.
    pub(super) fn is_changing_class(&self) -> Result<bool, CacheError> {
        self.controller.has_routes(&self.key, self.stored.class.other())
    }

    pub(super) async fn references(&mut self, needs: Needs) -> Result<References, CacheError> {
        let mut references = References::default();
        self.reads.secrets.extend(needs.secrets.iter().cloned());
        self.reads.services.extend(needs.services.iter().cloned());
        for key in &needs.secrets {
            let found = self.controller.secrets.get(&self.key, key).await?;
            references.secrets.extend(found.map(|found| (key.clone(), found.value.clone())));
        }
        for key in &needs.services {
            let found = self.controller.services.get(&self.key, key).await?;
            references.services.extend(found.map(|found| (key.clone(), found.value.clone())));
        }
        for index in needs.copies {
            let copies = self.controller.copies.cache.list(&NameOr::Key(index.clone()))?;
            references
                .copies
                .insert(index, copies.iter().map(|it| it.target.key.name.clone()).collect());
        }
        Ok(references)
    }

    /// Reports `error` in an Event and the status, unless it is not specific to this Ingress.
    async fn fail(&mut self, error: anyhow::Error) -> anyhow::Result<()> {
        self.claim(None);
        let (is_invalid, is_foreign) = (error.is::<Invalid>(), error.is::<NotOwned>());
        let is_unwritten = matches!(
            error.downcast_ref(),
            Some(WriteError::Failed(_) | WriteError::Rejected(_) | WriteError::Damped(_))
        );
        if !is_invalid && !is_foreign && !is_unwritten {
            return Err(error);
        }
        let Controller { writer, ingresses, prober, .. } = self.controller;
        prober.forget(&self.key);
        let mut cause = format!("{error:#}");
        cause.truncate(cause.floor_char_boundary(LONGEST_CAUSE));
        writer
            .raise_event(
                ingresses.of(&self.key),
                &self.stored.target,
                &Warning::new("InternalError", &cause),
            )
            .await;
        self.report(&Outcome::Failed(Fault {
            cause,
            is_foreign,
            in_routes: self.has_failed_in_routes,
        }))
        .await?;
        // Whatever could fix an invalid Ingress is watched, so only other errors need a retry.
        if is_invalid { Ok(()) } else { Err(error) }
    }

    pub(super) fn claim(&self, wanted: Option<Vec<(ChildKind, ObjectKey)>>) {
        if self.controller.claims.set(&self.key, wanted) {
            self.controller.request_sweep();
        }
    }

    pub(super) async fn report(&mut self, outcome: &Outcome) -> anyhow::Result<()> {
        let Stored { status: old, generation, .. } = &self.stored.value;
        let new = status::after(old, *generation, outcome, Timestamp::now());
        if new == *old {
            return Ok(());
        }
        self.change(Change::PatchStatus(self.stored.target.clone(), json!(new))).await
    }

    async fn change(&mut self, change: Change) -> anyhow::Result<()> {
        let Controller { writer, ingresses, .. } = self.controller;
        if let Some(stored) = writer.apply(ingresses.of(&self.key), change).await? {
            self.stored = Arc::new(stored);
        }
        Ok(())
    }
}
