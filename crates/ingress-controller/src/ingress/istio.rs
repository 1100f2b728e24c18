//! Istio's part of a reconcile: Secret copies, Gateways, VirtualServices and their probes.

use std::mem::take;
use std::time::Duration;

use mc_runtime::cache::{CacheError, NameOr};
use mc_runtime::queue::Pending;
use serde_json::json;

use super::plan::{self, Current, Plan, Step};
use super::serve::Reconciliation;
use super::status::{self, Outcome};
use super::turns::{LARGE, LARGE_SECRET};
use super::{Controller, children_of, defaults};
use crate::api::{Ingress, Status, Visibility};
use crate::children::{Child, ChildKey, Pauses, Write, confirm};
use crate::config::{Assumed, Config};
use crate::names;
use crate::probe::{ProbeInput, ProbeStatus};
use crate::referents::SecretBody;
use crate::translate::{
    Children, Copy, GatewayRef, References, Translation, has_wildcard, secret_of,
};

/// The delay before the first probe. Istio applies routes no sooner.
const HEAD_START: Duration = Duration::from_millis(200);

impl Reconciliation<'_> {
    /// `None` if the Ingress must wait for its turn.
    pub(super) async fn converge_istio(
        &mut self,
        ingress: &Ingress,
        config: &Config,
        assumed: Assumed,
    ) -> anyhow::Result<Option<Outcome>> {
        let translation = Translation::new(ingress, config);
        self.check_defaults(assumed, &translation)?;

        let mut references = self.references(translation.needs()).await?;
        self.add_wildcard_gateways(&translation, &mut references)?;
        let draft = translation.draft(&references)?;
        let has_large_secret = references.secrets.values().any(|secret| secret.size > LARGE_SECRET);
        if (draft.size() > LARGE || has_large_secret) && !self.ticket.take_turn() {
            return Ok(None);
        }
        let mut children = draft.build();
        let served = status::served(&translation);

        let current = self.current(&children)?;
        let stays_ready = current.is_ready
            && served.matches(&self.stored.status)
            && !current.is_moved_by(&children)
            && !self.is_changing_class()?;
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

        Ok(Some(match self.probe(&translation, &hash, to_probe).await? {
            ProbeStatus::Waiting(why) => Outcome::Probing(why),
            ProbeStatus::Passed => Outcome::Served(served),
        }))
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
        // The gateways that the other class has reported say nothing of Istio's settings.
        let status =
            if self.is_changing_class()? { &Status::default() } else { &self.stored.status };
        Ok(defaults::check(assumed, translation, status, &routes, &gateways)?)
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
                Step::AdoptGateway(patch) => {
                    (writer.apply(&gateways.cache, patch).await.map(drop), true)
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
            Ok(targets) => prober.probe(&self.key, targets, HEAD_START),
            Err(obstacle) => {
                prober.forget(&self.key);
                ProbeStatus::Waiting(Some(obstacle))
            }
        })
    }
}
