//! From the instances that a service has to those that we want it to have.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use mc_core::model::{Endpoint, Identity, Port};

use super::desired::DesiredExport;
use super::share;
use crate::format::{
    Audience, Instance, InstanceId, Instances, Record, SERVICE_LIMIT, additions_digest,
    endpoints_digest,
};

/// What this cluster wants in Cloud Map for one service.
pub(super) struct DesiredState<'a> {
    pub identity: &'a Identity,
    /// The uid of the ServiceExport, while there is one.
    pub export_uid: Option<&'a str>,
    /// `None` to withdraw the service.
    pub offer: Option<&'a DesiredExport>,
}

/// The writes for one service. Apply `endpoints` in order, so that a rollout never empties the
/// service. Old records go last, so that an export always has a record and no endpoint outlives the
/// record that names its owner.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Plan {
    pub endpoints: [Step; 3],
    pub new_record: Step,
    /// Records that the new one replaces.
    pub superseded: Step,
    /// Records of a withdrawn export, or from before a change of identity.
    pub withdrawn: Step,
    /// Ids that we want and somebody else has. They are left alone.
    pub taken: Vec<InstanceId>,
    /// How many endpoints the service has no room for.
    pub left_out: usize,
    /// What the record has no room for once it says that the cluster has no heartbeat.
    pub cut: Vec<&'static str>,
    /// An instance of another program, whose service this is. Nothing is registered there.
    pub occupied_by: Option<InstanceId>,
}

/// Writes that can run side by side; `None` deregisters.
pub(super) type Step = Vec<(InstanceId, Option<Instance>)>;

impl Plan {
    pub(super) fn writes(&self) -> impl Iterator<Item = &(InstanceId, Option<Instance>)> {
        let records = [&self.new_record, &self.superseded, &self.withdrawn];
        self.endpoints.iter().chain(records).flatten()
    }
}

/// This cluster's former ids: the other owners of records that have this export's uid.
pub(super) fn former_ids(desired: &DesiredState, current: &Instances) -> BTreeSet<Identity> {
    let owners = current.values().filter_map(|instance| match instance {
        Instance::Record(record) if Some(&*record.export_uid) == desired.export_uid => {
            instance.owner()
        }
        _ => None,
    });
    owners.filter(|&owner| owner != desired.identity).cloned().collect()
}

/// Instances of the `former` ids count as ours. If the namespace `has_dns`, each instance is a
/// DNS record.
pub(super) fn plan(
    desired: &DesiredState,
    former: &BTreeSet<Identity>,
    current: &Instances,
    has_dns: bool,
) -> Plan {
    let is_ours = |instance: &Instance| {
        instance.owner().is_some_and(|owner| owner == desired.identity || former.contains(owner))
    };
    let mut plan = Plan::default();
    // That program's clients would be sent to our pods.
    if desired.offer.is_some()
        && current.values().all(|one| one.clusterset().is_none() && !is_ours(one))
    {
        plan.occupied_by = current.keys().find(|id| !id.is_record()).cloned();
    }
    let offer = desired.offer.filter(|_| plan.occupied_by.is_none());
    let wanted =
        offer.map(|offer| fit(offer, (current, has_dns), is_ours, &mut plan)).unwrap_or_default();

    let mut surplus = Vec::new();
    for (id, existing) in
        current.iter().filter(|(id, one)| is_ours(one) && !wanted.contains_key(id))
    {
        let replaced = desired.offer.is_some() && existing.owner() == Some(desired.identity);
        let step = match id {
            InstanceId::Endpoint(_) => &mut surplus,
            InstanceId::Record(_) if replaced => &mut plan.superseded,
            InstanceId::Record(_) => &mut plan.withdrawn,
        };
        step.push((id.clone(), None));
    }
    let changed = wanted.into_iter().filter(|(id, wanted)| current.get(id) != Some(wanted));
    let (records, mut register): (Step, Step) =
        changed.map(|(id, wanted)| (id, Some(wanted))).partition(|(id, _)| id.is_record());
    // Updates go before additions. A quota refuses only new ids, and must not block the update that
    // marks a dead pod unready.
    register.sort_by_key(|(id, _)| !current.contains_key(id));

    // In a full service, some old endpoints have to go before the new can come.
    let registered = current.keys().filter(|id| !id.is_record()).count();
    let coming = register.iter().filter(|(id, _)| !current.contains_key(id)).count();
    let overflow = (registered + coming).saturating_sub(SERVICE_LIMIT).min(surplus.len());
    surplus
        .sort_by_key(|(id, _)| matches!(&current[id], Instance::Endpoint(e, _) if e.backend.ready));
    let deregister = surplus.split_off(overflow);
    Plan { endpoints: [surplus, register, deregister], new_record: records, ..plan }
}

/// The desired instances that the service has room for, and their record. Notes the rest in `plan`.
fn fit(
    offer: &DesiredExport,
    (current, has_dns): (&Instances, bool),
    is_ours: impl Fn(&Instance) -> bool,
    plan: &mut Plan,
) -> Instances {
    let is_taken = |id| current.get(id).is_some_and(|existing| !is_ours(existing));
    let offered = offer.endpoints.iter().filter(|(_, one)| one.backend.ready || !has_dns);
    let (taken, mut chosen): (Vec<_>, Vec<_>) = offered.partition(|(id, _)| is_taken(id));
    plan.taken = taken.into_iter().map(|(id, _)| id.clone()).collect();

    let is_first_family =
        |e: &Endpoint| offer.record.export.families.first() == Some(&e.backend.address.family());
    let (wanted, others) = (chosen.len(), current.iter().filter(|(_, one)| !is_ours(one)));
    let room = share::room(others);
    if chosen.len() > room {
        chosen.sort_by_key(|&(id, e)| {
            (
                !e.backend.ready,
                !is_first_family(e),
                !current.contains_key(id),
                e.backend.address.ip(),
            )
        });
        plan.left_out = chosen.split_off(room).len();
        chosen.sort_by_key(|&(id, _)| id);
    }

    let additions = additions_digest(chosen.iter().copied());
    let has_no_heartbeat = offer
        .has_no_heartbeat
        .unwrap_or_else(|| current.values().any(|one| is_ours(one) && one.has_no_heartbeat()));
    let wanted = (wanted > room).then_some(wanted);
    let endpoints = endpoints_digest(chosen.iter().copied());
    let mut plain = Record { endpoints, has_no_heartbeat, ..offer.record.clone() };
    // Without that mark, importers would drop this cluster as dead.
    plan.cut = plain.cut_to_fit();
    let record = Record { additions, wanted, ..plain.clone() };
    // The user's labels and annotations matter more than these two.
    let record = if record.fits() { record } else { plain };
    let instance = |(id, endpoint): (&InstanceId, &Endpoint)| {
        // AWS's controller puts both IP families in one slice, and keeps the readiness that it
        // first sees. So it is shown only the first family, and an endpoint only once that has been
        // ready, and if it has a port.
        let seen = current.get(id).is_some_and(|current| current.audience() == Audience::Everyone);
        let is_shared = is_first_family(endpoint)
            && (endpoint.backend.ready || seen)
            && endpoint.endpoint_port != Port::NONE;
        let audience = if is_shared { Audience::Everyone } else { Audience::OnlyUs };
        (id.clone(), Instance::Endpoint(endpoint.clone(), audience))
    };
    let record = (InstanceId::Record(record.id()), Instance::Record(record));
    chosen.into_iter().map(instance).chain([record]).collect()
}
