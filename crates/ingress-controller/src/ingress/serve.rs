//! One reconcile for a live Ingress: the finalizer, its children, the probes, and its status.

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{CacheError, Cached, NameOr};
use mc_runtime::queue::Pending;
use mc_runtime::writer::{Change, WriteError};
use serde_json::json;

use super::plan::{self, Current, Plan, Step};
use super::status::{self, Fault, Outcome};
use super::turns::{LARGE, LARGE_SECRET, Ticket};
use super::{Controller, Stored, children_of, defaults};
use crate::api::{Invalid, Visibility, accessor_of};
use crate::children::{Child, ChildKey, ChildKind, NotOwned, Pauses, Write, confirm};
use crate::config::{Assumed, Config};
use crate::names;
use crate::probe::{ProbeInput, ProbeStatus};
use crate::referents::SecretBody;
use crate::translate::{
    Children, Copy, GatewayRef, References, Translation, has_wildcard, secret_of,
};

/// The most bytes of an error that are reported. A rejection may quote the whole rejected object.
const LONGEST_CAUSE: usize = 2048;

/// What a reconcile has asked the trackers for.
#[derive(Default)]
pub(super) struct Reads {
    pub secrets: BTreeSet<ObjectKey>,
    pub services: BTreeSet<ObjectKey>,
    pub slices: BTreeSet<ObjectKey>,
}

struct Reconciliation<'a> {
    controller: &'a Controller,
    ticket: &'a Ticket<'a>,
    key: ObjectKey,
    /// The Ingress, updated after each of our writes.
    stored: Arc<Cached<Stored>>,
    reads: Reads,
    has_failed_in_routes: bool,
}

impl Controller {
    pub(super) async fn serve(
        &self,
        stored: Arc<Cached<Stored>>,
        ticket: &Ticket<'_>,
    ) -> anyhow::Result<()> {
        let Some(config) = self.config.current()? else { return Ok(()) };
        let (key, reads) = (stored.target.key.clone(), Reads::default());
        let mut reconciliation = Reconciliation {
            controller: self,
            ticket,
            key,
            stored,
            reads,
            has_failed_in_routes: false,
        };
        let ended = reconciliation.converge(&config, self.config.assumed()?).await;
        self.keep_reading(&reconciliation.key, &reconciliation.reads);
        match ended {
            Ok(()) => Ok(()),
            Err(error) => reconciliation.fail(error).await,
        }
    }
}

impl Reconciliation<'_> {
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
        let ingress = Stored::decode(&self.stored)?;
        let translation = Translation::new(&ingress, config);
        self.check_defaults(assumed, &translation)?;
        self.controller.check_hosts(&translation)?;

        let references = self.references(&translation).await?;
        self.replace_collected_gateways(&translation, &references).await?;
        let draft = translation.draft(&references)?;
        let has_large_secret = references.secrets.values().any(|secret| secret.size > LARGE_SECRET);
        if (draft.size() > LARGE || has_large_secret) && !self.ticket.take_turn() {
            return Ok(());
        }
        let mut children = draft.build();
        let served = status::served(&translation);

        let current = self.current(&children)?;
        let stays_ready = current.is_ready
            && served.matches(&self.stored.status)
            && !current.is_moved_by(&children);
        let strictness = self.controller.strictness;
        let to_probe =
            if stays_ready { Vec::new() } else { strictness.gateway_refs(&translation, &children) };
        let hash = take(&mut children.hash);
        let overlaps = !children.overlapping.is_empty();
        self.execute(plan::plan(&current, children, &to_probe)).await?;
        if overlaps && self.controller.claims.settle(&self.key) {
            self.controller.request_sweep();
        }
        if assumed.istio {
            self.controller.served_by_defaults.lock().insert(self.key.clone());
        }

        match self.probe(&translation, &hash, to_probe).await? {
            ProbeStatus::Waiting(why) => self.report(&Outcome::Probing(why)).await,
            ProbeStatus::Passed => self.report(&Outcome::Served(served)).await,
        }
    }

    fn check_defaults(
        &self,
        mut assumed: Assumed,
        translation: &Translation,
    ) -> anyhow::Result<()> {
        let Controller { gateways, virtual_services, served_by_defaults, .. } = self.controller;
        assumed.istio &= !served_by_defaults.lock().contains(&self.key);
        let owner = children_of(&self.key);
        let (routes, gateways) =
            (virtual_services.cache.list(&owner)?, gateways.cache.list(&owner)?);
        Ok(defaults::check(assumed, translation, &self.stored.status, &routes, &gateways)?)
    }

    async fn references(
        &mut self,
        translation: &Translation<'_>,
    ) -> Result<References, CacheError> {
        let (needs, mut references) = (translation.needs(), References::default());
        self.reads = Reads { secrets: needs.secrets, services: needs.services, ..Reads::default() };
        for key in &self.reads.secrets {
            let found = self.controller.secrets.get(&self.key, key).await?;
            references.secrets.extend(found.map(|found| (key.clone(), found.value.clone())));
        }
        for key in &self.reads.services {
            let found = self.controller.services.get(&self.key, key).await?;
            references.services.extend(found.map(|found| (key.clone(), found.value.clone())));
        }
        self.add_wildcard_gateways(translation, &mut references)?;
        for index in needs.copies {
            let copies = self.controller.copies.cache.list(&NameOr::Key(index.clone()))?;
            references
                .copies
                .insert(index, copies.iter().map(|it| it.target.key.name.clone()).collect());
        }
        Ok(references)
    }

    fn add_wildcard_gateways(
        &self,
        translation: &Translation,
        references: &mut References,
    ) -> Result<(), CacheError> {
        let Controller { gateways, ingresses, .. } = self.controller;
        for tls in &translation.ingress.spec.tls {
            let secret = secret_of(tls);
            let dns_names =
                references.secrets.get(&secret).and_then(|it| it.dns_names.as_ref().ok());
            let Some(dns_names) = dns_names.filter(|names| has_wildcard(names)) else { continue };
            let mut found = Vec::new();
            for configured in translation.selected(Visibility::Public) {
                let name = names::wildcard_gateway(&secret.name, &configured.service);
                found.extend(gateways.cache.named(&secret.sibling(name))?);
            }
            let hosts = found.iter().flat_map(|gateway| gateway.hosts());
            let used = hosts.filter(|host| ingresses.have_certificate(host, &secret));
            references.tls_hosts.extend(used.map(|host| (secret.clone(), host.clone())));
            for host in dns_names.iter().chain(&tls.hosts) {
                found.extend(gateways.cache.list(&NameOr::Key(ChildKey::Host(host.clone())))?);
            }
            references
                .wildcard_gateways
                .extend(found.into_iter().map(|it| (it.target.key.clone(), it)));
        }
        Ok(())
    }

    /// Recreates each wildcard Gateway that the routes use and that was deleted with its Secret.
    async fn replace_collected_gateways(
        &mut self,
        translation: &Translation<'_>,
        references: &References,
    ) -> anyhow::Result<()> {
        let Controller { writer, secrets, gateways, virtual_services, .. } = self.controller;
        for orphan in translation.orphans(references) {
            let routes = virtual_services.cache.list(&children_of(&self.key))?;
            let reference = orphan.gateway.to_string();
            if gateways.cache.has(&NameOr::Name(orphan.gateway.clone()))
                || !routes.iter().any(|routes| routes.gateways.contains(&reference))
            {
                continue;
            }
            self.reads.secrets.insert(orphan.copy.clone());
            let copy = secrets.get(&self.key, &orphan.copy).await?;
            if let Some(dns_names) = copy.as_ref().and_then(|copy| copy.dns_names.as_ref().ok()) {
                let gateway = orphan.child(dns_names).manifest();
                writer.apply(&gateways.cache, Change::Create(gateway)).await?;
            }
        }
        Ok(())
    }

    fn current(&self, children: &Children) -> Result<Current, CacheError> {
        let Controller { copies, gateways, virtual_services, claims, .. } = self.controller;
        let owner = children_of(&self.key);
        let mut current = Current {
            routes: virtual_services.cache.list(&owner)?,
            own_gateways: gateways.cache.list(&owner)?,
            is_ready: self.stored.status.is_ready_at(self.stored.generation),
            was_reconciled: claims.contains(&self.key),
            ..Current::default()
        };
        for Child { key, .. } in &children.gateways {
            current.gateways.extend(gateways.cache.named(key)?.map(|it| (key.clone(), it)));
        }
        for Copy { child: Child { key, .. }, .. } in &children.copies {
            current.copies.extend(copies.cache.named(key)?.map(|it| (key.clone(), it)));
        }
        Ok(current)
    }

    async fn execute(&mut self, plan: Plan) -> anyhow::Result<()> {
        let Controller { writer, ingresses, copies, gateways, virtual_services, .. } =
            self.controller;
        // Nothing was awaited since the plan read the shared objects, so no sweep has deleted one.
        self.claim(Some(plan.claims));
        let mut pauses = Pauses::default();
        for step in plan.steps {
            // After a paused write, the later steps can go ahead only if its object already exists.
            let (outcome, exists) = match step {
                Step::MarkUnready => (self.report(&Outcome::Probing(None)).await, false),
                Step::ConfirmIngress => {
                    (confirm(ingresses.of(&self.key), &self.stored.target).await, false)
                }
                Step::AdoptCopy(patch) => {
                    (writer.apply(&copies.cache, patch).await.map(drop), true)
                }
                Step::WriteCopy { copy, exists } => (self.write_copy(copy, exists).await, exists),
                Step::WriteGateway(write @ Write { exists, .. }) => {
                    (gateways.write(write).await, exists)
                }
                Step::WriteRoutes(routes) => {
                    let outcome = virtual_services.apply(routes).await;
                    self.has_failed_in_routes = outcome.is_err();
                    (outcome, false)
                }
                Step::DeleteGateways(deletes) => (gateways.delete(deletes).await, false),
            };
            if exists { pauses.pass_over(outcome) } else { outcome }?;
        }
        pauses.into_result()
    }

    async fn write_copy(
        &self,
        Copy { child, origin, digest }: Copy,
        exists: bool,
    ) -> anyhow::Result<()> {
        let copies = &self.controller.copies;
        // Only the version that was checked may reach the gateways.
        let secret = copies.cache.fetch_as::<SecretBody>(&origin).await?;
        let secret = secret.filter(|secret| secret.digest() == digest);
        let secret = secret.ok_or_else(|| Pending(format!("the Secret {origin} is changing")))?;
        let body = json!({"data": secret.data, "type": secret.type_});
        copies.write(Write { child: Child { body, ..child }, exists }).await
    }

    async fn probe(
        &mut self,
        translation: &Translation<'_>,
        hash: &str,
        gateway_refs: Vec<GatewayRef>,
    ) -> Result<ProbeStatus, CacheError> {
        let Controller { gateways, services, slices, prober, strictness, writer, .. } =
            self.controller;
        let mut probe_inputs = Vec::new();
        for gateway_ref in gateway_refs {
            self.reads.services.insert(gateway_ref.service.clone());
            self.reads.slices.insert(gateway_ref.service.clone());
            probe_inputs.push(ProbeInput {
                gateway: gateways.cache.named(&gateway_ref.gateway)?,
                service: services.get(&self.key, &gateway_ref.service).await?,
                slices: slices.list(&self.key, &gateway_ref.service).await?,
                gateway_ref,
            });
        }
        Ok(match strictness.targets(translation, hash, &probe_inputs) {
            Ok(targets) if writer.is_dry_run() && !targets.is_empty() => ProbeStatus::Waiting(None),
            Ok(targets) => prober.probe(&self.key, targets),
            Err(obstacle) => {
                prober.forget(&self.key);
                ProbeStatus::Waiting(Some(obstacle))
            }
        })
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

    fn claim(&self, wanted: Option<Vec<(ChildKind, ObjectKey)>>) {
        if self.controller.claims.set(&self.key, wanted) {
            self.controller.request_sweep();
        }
    }

    async fn report(&mut self, outcome: &Outcome) -> anyhow::Result<()> {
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
