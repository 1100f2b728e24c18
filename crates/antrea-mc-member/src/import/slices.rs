//! The EndpointSlices of an imported Service.

use std::net::IpAddr;
use std::time::Instant;

use antrea_mc_api::exchange::Payload;
use antrea_mc_api::subsets::Subsets;
use mc_core::model::Port;
use mc_core::slices::{Backend, EndpointSlicePlan, SliceContent};
use mc_core::{ObjectKey, labels};
use mc_runtime::cache::Cached;
use mc_runtime::queue::{Action, is_transient};
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::Reconciliation;
use crate::watched::SKIP_MIRROR;
use crate::watched::own_endpoints::{Addresses, CATCHING_UP, OWN_ADDRESSES, Own};
use crate::watched::{MANAGER, Service};

impl Reconciliation<'_> {
    /// Without an import to go by, the other members' endpoints stay as they are.
    pub(super) async fn follow_own_endpoints(&self, exported: &ObjectKey) -> anyhow::Result<()> {
        let imported = &self.member.imported;
        let Some(service) = imported.services.get(&self.key)?.filter(|service| service.is_ours)
        else {
            return Ok(());
        };
        // The addresses of one that Antrea's controller has left are not in our slices yet.
        if imported.endpoints.get(&self.key)?.is_some_and(|old| !old.is_empty) {
            return Ok(());
        }
        let subsets = imported.subsets_of(&self.key)?;
        let own = self.own(exported, &service, &subsets, true).await?;
        self.write_slices(&service, &subsets, &own).await
    }

    /// Makes the slices those of an import that has `subsets`.
    pub(super) async fn slices(
        &self,
        exported: &ObjectKey,
        service: &Cached<Service>,
        subsets: &Subsets,
    ) -> anyhow::Result<Action> {
        let (member, now) = (self.member, Instant::now());
        let own = self.own(exported, service, subsets, member.is_leader_away()).await?;
        let of_others = || {
            let all = member.imported.subsets_of(&self.key).unwrap_or_default();
            all.only(|ip| !own.marked.contains(ip))
        };
        if let Some((awaited, until)) =
            member.held_imports.recovery.awaited(&self.key, subsets, now, of_others)
        {
            self.write_slices(service, &subsets.with(&awaited), &own).await?;
            return Ok(Action::Requeue(until - now));
        }
        self.write_slices(service, subsets, &own).await?;
        let is_catching_up = !own.is_leader_away && !own.outdated.is_empty();
        Ok(if is_catching_up { Action::Requeue(CATCHING_UP) } else { Action::AwaitChange })
    }

    async fn own(
        &self,
        exported: &ObjectKey,
        service: &Service,
        imported: &Subsets,
        is_leader_away: bool,
    ) -> anyhow::Result<Own> {
        let offer = self.member.local_exports.of(exported, &self.member.options).await;
        let slices = self.member.imported.slices.list(&self.key)?;
        let marked = Addresses::from_iter(slices.iter().flat_map(|slice| slice.own.clone()));
        let current = match offer {
            // The leader would leave out a member whose ports differ.
            Ok(Some((ports, subsets))) if ports == service.ports => subsets,
            Ok(_) => Subsets::default(),
            Err(error) if is_transient(&error) => return Err(error),
            // The exporter reports it, and the other members' endpoints must not wait for that.
            Err(_) => imported.only(|ip| marked.contains(ip)),
        };
        let outdated = if is_leader_away {
            let exports = self.leader.iter().flat_map(|leader| leader.exports_of(exported));
            let mut known = marked.clone();
            for export in exports.flatten() {
                if let Ok(Payload::Endpoints(subsets)) = &export.payload {
                    known.extend(subsets.addresses());
                }
            }
            self.outdated.during_outage(&self.key, known)
        } else {
            self.outdated.afterwards(&self.key, imported)
        };
        Ok(Own { current, marked, outdated, is_leader_away })
    }

    async fn write_slices(
        &self,
        service: &Cached<Service>,
        subsets: &Subsets,
        own: &Own,
    ) -> anyhow::Result<()> {
        let ours = &Addresses::from_iter(own.current.addresses().chain(own.marked.iter().copied()));
        let imported = &self.member.imported;
        let mut live = imported.slices.list(&self.key)?;
        live.retain(|slice| slice.is_ours);
        // Those of a Service that has been made again are the garbage collector's. One with no
        // owner has been restored from a backup, and is adopted.
        let orphans = Vec::from_iter(live.extract_if(.., |slice| {
            !slice.owner_uid.is_empty() && slice.owner_uid != service.target.uid
        }));
        let current = live
            .iter()
            .filter_map(|slice| Some((slice.target.key.name.as_str(), slice.content.as_ref()?)));
        let changes = EndpointSlicePlan::new(current, &backends(&own.blend(subsets))).changes();

        for content in &changes.create {
            let mut slice = new_slice(service, content);
            if let Some(mark) = mark(&own_in(content, ours)) {
                slice["metadata"]["annotations"] = json!({OWN_ADDRESSES: mark});
            }
            self.write(&imported.slices, Change::Create(slice)).await?;
        }
        let is_unwanted = |name: &String| changes.delete.contains(name);
        for slice in live.iter().filter(|slice| !is_unwanted(&slice.target.key.name)) {
            let update = changes.update.iter().find(|(name, _)| *name == slice.target.key.name);
            let Some(content) = update.map(|(_, new)| new).or(slice.content.as_ref()) else {
                continue;
            };
            let own = own_in(content, ours);
            if update.is_none() && own == slice.own && !slice.owner_uid.is_empty() {
                continue;
            }
            let new = new_slice(service, content);
            let mut patch = json!({"ports": new["ports"], "endpoints": new["endpoints"]});
            if own != slice.own {
                patch["metadata"]["annotations"] = json!({OWN_ADDRESSES: mark(&own)});
            }
            if slice.owner_uid.is_empty() {
                patch["metadata"]["ownerReferences"] = new["metadata"]["ownerReferences"].clone();
            }
            self.write(&imported.slices, Change::Patch(slice.target.clone(), patch)).await?;
        }
        for slice in live.iter().filter(|slice| is_unwanted(&slice.target.key.name)).chain(&orphans)
        {
            self.write(&imported.slices, Change::Delete(slice.target.clone())).await?;
        }
        // Only now that ours are there may the mirrors of Antrea's Endpoints go. Its addresses go
        // too, so that any which it has later are Antrea's own, and current.
        let old = imported.endpoints.get(&self.key)?.filter(|old| old.is_mirrored || !old.is_empty);
        let Some(old) = old else { return Ok(()) };
        let patch = json!({"metadata": {"labels": {SKIP_MIRROR: "true"}}, "subsets": null});
        self.write(&imported.endpoints, Change::Patch(old.target.clone(), patch)).await
    }
}

fn own_in(content: &SliceContent, ours: &Addresses) -> Vec<IpAddr> {
    let all = content.backends.iter().map(|backend| backend.address.ip());
    all.filter(|ip| ours.contains(ip)).collect()
}

fn mark(own: &[IpAddr]) -> Option<String> {
    (!own.is_empty()).then(|| Vec::from_iter(own.iter().map(IpAddr::to_string)).join(","))
}

fn backends(subsets: &Subsets) -> Vec<(Backend, Port)> {
    let pairs = subsets.iter().flat_map(|(ports, ips)| {
        ips.iter().flat_map(move |ip| ports.iter().map(move |port| (ip, port)))
    });
    pairs
        .filter_map(|(ip, port)| Some((Backend::ready(ip.to_string().parse().ok()?), port.clone())))
        .collect()
}

fn new_slice(service: &Cached<Service>, content: &SliceContent) -> Value {
    let ObjectKey { namespace, name } = &service.target.key;
    let mut slice = json!(content.to_slice(Default::default(), None));
    slice["metadata"] = json!({
        "namespace": namespace,
        "generateName": format!("{name}-"),
        "labels": {labels::SERVICE_NAME: name, labels::MANAGED_BY: MANAGER},
        "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": service.target.uid, "controller": true}],
    });
    slice
}
