//! One reconcile for a live Ingress: the finalizer, its children, the probes, and its status.

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::NameOr;
use mc_runtime::cache::{CacheError, Cached};
use mc_runtime::queue::Pending;
use mc_runtime::writer::{Change, WriteError};
use serde_json::json;

use super::status::{self, Fault, Outcome};
use super::turns::{LARGE, LARGE_SECRET, Ticket};
use super::{Controller, Stored, children_of, defaults};
use crate::api::{Invalid, accessor_of};
use crate::children::{
    CachedGateway, CachedSecretCopy, Child, ChildKind, NotOwned, Pauses, confirm,
};
use crate::config::{Assumed, Config};
use crate::probe::{ProbeInput, Verdict};
use crate::referents::SecretBody;
use crate::translate::{Children, Copy, GatewayRef, References, Translation};

/// The annotation of a restored copy that has had a user. It has the copy's uid.
const ADOPTED: &str = "v1.ingress-controller/adopted";

/// In bytes. A refusal may quote all of what it refuses.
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
    /// As our last write left it.
    stored: Arc<Cached<Stored>>,
    reads: Reads,
    /// Whether it has come as far as the VirtualServices, and no further.
    is_routing: bool,
}

impl Controller {
    pub(super) async fn serve(
        &self,
        stored: Arc<Cached<Stored>>,
        ticket: &Ticket<'_>,
    ) -> anyhow::Result<()> {
        let Some(config) = self.config.current()? else { return Ok(()) };
        let (key, reads) = (stored.target.key.clone(), Reads::default());
        let mut run =
            Reconciliation { controller: self, ticket, key, stored, reads, is_routing: false };
        let ended = run.converge(&config, self.config.assumed()?).await;
        self.keep_reading(&run.key, &run.reads);
        match ended {
            Ok(()) => Ok(()),
            Err(error) => run.fail(error).await,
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

        let references = self.references(&translation).await?;
        self.replace_collected_gateways(&translation, &references).await?;
        let draft = translation.draft(&references)?;
        let has_large_secret = references.secrets.values().any(|secret| secret.size > LARGE_SECRET);
        if (draft.size() > LARGE || has_large_secret) && !self.ticket.take_turn() {
            return Ok(());
        }
        let mut children = draft.build();
        let served = status::served(&translation);

        let was_ready = self.stored.status.is_ready_at(self.stored.generation);
        let stays_ready =
            was_ready && served.matches(&self.stored.status) && !self.moves(&children)?;
        let strictness = self.controller.strictness;
        let to_probe =
            if stays_ready { Vec::new() } else { strictness.gateway_refs(&translation, &children) };
        if was_ready && !to_probe.is_empty() {
            // First, or a crash would leave it Ready on gateways that nobody has probed.
            self.report(&Outcome::Probing(None)).await?;
        }

        if self.has_lost_a_child(&children)? {
            confirm(self.controller.ingresses.of(&self.key), &self.stored.target).await?;
        }
        let copies = children.copies.iter().map(|copy| &copy.child);
        let made = copies.chain(&children.gateways).map(|child| (child.kind, child.key.clone()));
        let probed =
            to_probe.iter().map(|gateway_ref| (ChildKind::Gateway, gateway_ref.gateway.clone()));
        self.claim(Some(made.chain(probed).collect()));
        self.write(&mut children).await?;
        if assumed.istio {
            self.controller.served_by_defaults.lock().insert(self.key.clone());
        }

        match self.probe(&translation, &children.hash, to_probe).await? {
            Verdict::Waiting(why) => self.report(&Outcome::Probing(why)).await,
            Verdict::Passed => self.report(&Outcome::Served(served)).await,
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
        for index in needs.copies {
            let copies = self.controller.copies.cache.list(&NameOr::Key(index.clone()))?;
            references
                .copies
                .insert(index, copies.iter().map(|it| it.target.key.name.clone()).collect());
        }
        Ok(references)
    }

    /// Makes again each wildcard Gateway that the routes use, and that has gone with its Secret.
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

    /// Whether `children` put the routes on a Gateway, or a Gateway on pods, that lacked them.
    fn moves(&self, children: &Children) -> Result<bool, CacheError> {
        let Controller { gateways, virtual_services, .. } = self.controller;
        let routes = virtual_services.cache.list(&children_of(&self.key))?;
        let routed: BTreeSet<_> = routes.iter().flat_map(|routes| &routes.gateways).collect();
        let is_new = |gateway_ref: &GatewayRef| !routed.contains(&gateway_ref.gateway.to_string());
        // Routes that someone has deleted come back where they were.
        let mut moves = !routed.is_empty() && children.gateway_refs.iter().any(is_new);
        for gateway in &children.gateways {
            let selector = CachedGateway::selector_in(&gateway.body["spec"]);
            moves |= gateways
                .cache
                .named(&gateway.key)?
                .is_some_and(|cached| cached.selector != selector);
        }
        Ok(moves)
    }

    fn has_lost_a_child(&self, children: &Children) -> Result<bool, CacheError> {
        let Controller { claims, gateways, virtual_services, .. } = self.controller;
        Ok(claims.has_filed(&self.key)
            && (children
                .gateways
                .iter()
                .any(|gateway| !gateways.cache.has(&NameOr::Name(gateway.key.clone())))
                || virtual_services.lacks(&children_of(&self.key), &children.virtual_services)?))
    }

    /// Nothing is named before it exists, nor deleted while it is named. It takes the Gateways and
    /// VirtualServices out of `children`.
    async fn write(&mut self, children: &mut Children) -> anyhow::Result<()> {
        let Controller { copies, gateways, virtual_services, .. } = self.controller;
        let mut pauses = Pauses::default();
        for copy in &children.copies {
            let exists = copies.cache.has(&NameOr::Name(copy.child.key.clone()));
            let written = self.write_copy(copy).await;
            if exists { pauses.pass_over(written) } else { written }?;
        }
        let wanted = Vec::from_iter(children.gateways.iter().map(|gateway| gateway.key.clone()));
        for gateway in take(&mut children.gateways) {
            match gateways.cache.named(&gateway.key)? {
                Some(cached) if cached.digest == gateway.digest() => {}
                Some(_) => pauses.pass_over(gateways.write(gateway, true).await)?,
                None => gateways.write(gateway, false).await?,
            }
        }
        let owner = children_of(&self.key);
        self.is_routing = true;
        virtual_services.keep_only(&owner, take(&mut children.virtual_services)).await?;
        self.is_routing = false;
        gateways.prune(&gateways.cache.list(&owner)?, &wanted).await?;
        pauses.into_result()
    }

    async fn write_copy(&self, Copy { child, origin, digest }: &Copy) -> anyhow::Result<()> {
        let Controller { copies, writer, .. } = self.controller;
        let cached = copies.cache.named(&child.key)?;
        if let Some(cached) = &cached {
            if cached.digest == CachedSecretCopy::digest_of(&child.labels, *digest) {
                // A write of ours shows a later process too that it no longer awaits a user.
                if cached.restored_at.is_some() {
                    let patch = json!({"metadata": {"annotations": {ADOPTED: cached.target.uid}}});
                    writer
                        .apply(&copies.cache, Change::Patch(cached.target.clone(), patch))
                        .await?;
                }
                return Ok(());
            }
        }
        // Only the version that was checked may reach the gateways.
        let secret = copies.cache.fetch_as::<SecretBody>(origin).await?;
        let secret = secret.filter(|secret| secret.digest() == *digest);
        let secret = secret.ok_or_else(|| Pending(format!("the Secret {origin} is changing")))?;
        let body = json!({"data": secret.data, "type": secret.sort});
        copies.write(Child { body, ..child.clone() }, cached.is_some()).await
    }

    async fn probe(
        &mut self,
        translation: &Translation<'_>,
        hash: &str,
        gateway_refs: Vec<GatewayRef>,
    ) -> Result<Verdict, CacheError> {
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
            Ok(targets) if writer.is_dry_run() && !targets.is_empty() => Verdict::Waiting(None),
            Ok(targets) => prober.judge(&self.key, targets),
            Err(obstacle) => {
                prober.forget(&self.key);
                Verdict::Waiting(Some(obstacle))
            }
        })
    }

    /// Trouble that says nothing about this Ingress leaves its status alone.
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
        writer.warn(ingresses.of(&self.key), &self.stored.target, "InternalError", &cause).await;
        self.report(&Outcome::Failed(Fault { cause, is_foreign, in_routes: self.is_routing }))
            .await?;
        // What would mend a mistake is watched. Anything else needs another try.
        if is_invalid { Ok(()) } else { Err(error) }
    }

    fn claim(&self, wanted: Option<Vec<(ChildKind, ObjectKey)>>) {
        if self.controller.claims.file(&self.key, wanted) {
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
