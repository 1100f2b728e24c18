//! Gathers what an import should contain. This cluster's part comes from its own objects, and the
//! other clusters' parts from Cloud Map. Whatever Cloud Map has lost or cannot return is taken from
//! the current import.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mc_core::ObjectKey;
use mc_core::model::{Backend, ClusterId, Identity, Service};
use tokio::time::Instant;

use super::last_known::Objects;
use crate::claim::ExportState;
use crate::format::{self, Audience, Instance, Instances, RECORDS_SERVICE, endpoints_digest};
use crate::import::sources::{SourceState, Sources};

/// The grace period, in polls, before an absence is reported. A withdrawal takes less time, and so
/// does an exporter's repair of a loss.
const POLLS_OF_GRACE: u32 = 10;
const SHORTEST_GRACE: Duration = Duration::from_secs(3);

/// After this many grace periods, a cluster with only endpoints is taken to run AWS's controller.
const GRACES_OF_A_ROLLBACK: u32 = 6;

/// All that is known of one service.
pub(in crate::import) struct Input<'a> {
    pub key: &'a ObjectKey,
    pub identity: &'a Identity,
    pub objects: Objects<'a>,
    /// What the last reconcile found missing, and what has been learnt of that since.
    pub absences: BTreeMap<ClusterId, Absence>,
    /// What a cluster's claim says of this service. `None` while the claims are unknown.
    pub export_state: &'a dyn Fn(&Identity) -> Option<ExportState>,
    /// The id of a Cloud Map service.
    pub service_id: &'a dyn Fn(&ObjectKey) -> Option<String>,
    /// Whether another cluster holds this cluster's id.
    pub is_newcomer: bool,
    pub is_handback: bool,
    pub poll_interval: Duration,
    pub now: Instant,
}

pub(in crate::import) struct Gathered {
    pub service: Service,
    pub review: Review,
    /// The owners of the instances that cannot be read.
    pub unreadable: Vec<Option<Identity>>,
    /// The clusters that disown their heartbeat.
    pub without_heartbeat: Vec<ClusterId>,
}

/// How Cloud Map compares with what the import has.
pub(in crate::import) struct Review {
    /// The desired sources annotation of the import.
    pub sources: Sources,
    pub absences: BTreeMap<ClusterId, Absence>,
    /// How long until a grace period ends and the review must be repeated.
    pub expires_in: Option<Duration>,
    /// The clusters whose part of the import stays as it is.
    kept: Vec<ClusterId>,
}

/// A cluster's export that Cloud Map has had, and lacks in whole or in part.
#[derive(Clone)]
pub(in crate::import) struct Absence {
    pub gap: Gap,
    pub since: Instant,
    pub is_withdrawn: bool,
    pub seen: SourceState,
    /// The Cloud Map service that had the export is gone. That is final, since ids are not reused.
    pub is_lost: bool,
}

/// What Cloud Map lacks of an export.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::import) enum Gap {
    Everything,
    /// The record is there, but none of the endpoints that it describes.
    Endpoints,
    /// The record and the claim are gone. The cluster may have gone back to AWS's controller.
    Claim,
}

impl Input<'_> {
    /// `known` is what Cloud Map has of this clusterset, if we know. `own` is what this cluster
    /// exports, if its own objects can tell. Returns `None` if nothing should change.
    pub(in crate::import) fn gather(
        &self,
        known: Option<Instances>,
        own: Option<Instances>,
    ) -> Option<Gathered> {
        let Self { key, identity, ref objects, .. } = *self;
        let (import, is_cloud_map_unknown) = (objects.import, known.is_none());
        let mut instances = known.unwrap_or_default();
        let is_published = instances.values().any(|one| one.owner() == Some(identity));
        if is_cloud_map_unknown && own.as_ref().is_none_or(|own| shows_pods(objects, identity, own))
        {
            return None;
        }

        let shown = import.services().into_keys().filter_map(|id| id.parse().ok());
        let mut shown: BTreeSet<ClusterId> = shown.collect();
        let is_home_shown = own.is_some() && shown.remove(&identity.cluster);
        if own.is_some() {
            instances.retain(|_, one| one.owner() != Some(identity));
        }
        let mut review = if is_cloud_map_unknown {
            let (sources, absences) = (import.sources.clone(), self.absences.clone());
            Review { sources, absences, expires_in: None, kept: Vec::from_iter(shown) }
        } else {
            self.review(&instances, shown)
        };
        let mut kept = std::mem::take(&mut review.kept);
        // Delete an import only once Cloud Map confirms it: another cluster may have just begun to
        // export the service.
        let is_last = instances.is_empty() && kept.is_empty();
        if is_last
            && is_home_shown
            && (is_cloud_map_unknown || is_published)
            && own == Some(Instances::new())
        {
            kept.push(identity.cluster.clone());
        }

        for (id, instance) in own.into_iter().flatten() {
            instances.entry(id).or_insert(instance);
        }
        if self.is_handback {
            instances.retain(|_, one| !matches!(one, Instance::Endpoint(_, Audience::OnlyUs)));
        }
        let unreadable =
            instances.values().filter(|one| matches!(one, Instance::Unreadable { .. }));
        let unreadable = unreadable.map(|one| one.owner().cloned()).collect();
        let disowning = instances.values().filter(|one| one.has_no_heartbeat());
        let without_heartbeat =
            disowning.filter_map(|one| Some(one.owner()?.cluster.clone())).collect();
        let mut service = format::exported(key, &identity.clusterset, instances);
        for cluster in kept {
            objects.restore(&Identity { cluster, ..identity.clone() }, &mut service);
        }
        if self.is_newcomer {
            // The endpoints under this cluster's id are the twin's, so their node names are not
            // ours.
            service.endpoints.iter_mut().for_each(|endpoint| endpoint.backend.node_name = None);
        }
        Some(Gathered { service, review, unreadable, without_heartbeat })
    }

    /// Compares the clusters that the import has `shown` with Cloud Map's `instances`.
    fn review(&self, instances: &Instances, mut shown: BTreeSet<ClusterId>) -> Review {
        let (objects, clusterset) = (&self.objects, &self.identity.clusterset);
        let import = objects.import;
        let mut before = import.sources.clone();
        if !before.clusters.is_empty() && before.cluster_set != clusterset.as_str() {
            // This cluster has been moved to another clusterset on purpose, so nothing is kept.
            (before, shown) = Default::default();
        }
        let mut parts: BTreeMap<&Identity, Vec<&Instance>> = BTreeMap::new();
        for instance in instances.values() {
            instance.owner().into_iter().for_each(|id| parts.entry(id).or_default().push(instance));
        }

        let (mut clusters, mut gaps) = (BTreeMap::new(), Vec::new());
        let last_seen =
            |id: &ClusterId| before.clusters.get(id.as_str()).cloned().unwrap_or_default();
        for (owner, part) in parts {
            let last = last_seen(&owner.cluster);
            let (seen, mut gap) = self.see(owner, &part, &last);
            let was_shown = shown.remove(&owner.cluster);
            if was_shown
                && lacks_endpoints(&part)
                && objects.slices_of(owner.cluster.as_str()).next().is_some()
            {
                gap = Some(Gap::Endpoints);
            }
            gaps.extend(gap.map(|gap| (owner.cluster.clone(), gap, last)));
            clusters.insert(owner.cluster.to_string(), seen);
        }
        gaps.extend(shown.into_iter().map(|id| (id.clone(), Gap::Everything, last_seen(&id))));
        let released = import.release.as_deref().unwrap_or_default();
        gaps.retain(|(id, ..)| !released.split(',').any(|named| named.trim() == id.as_str()));

        let grace = (self.poll_interval * POLLS_OF_GRACE).max(SHORTEST_GRACE);
        let absence_of = |(cluster, gap, seen): (ClusterId, Gap, SourceState)| {
            let known = self.absences.get(&cluster).filter(|old| old.gap == gap).cloned();
            let new = Absence { gap, since: self.now, is_withdrawn: false, seen, is_lost: false };
            (cluster, known.unwrap_or(new))
        };
        let absences = BTreeMap::from_iter(gaps.into_iter().map(absence_of));
        let (mut kept, mut waits) = (Vec::new(), Vec::new());
        for (cluster, absence) in &absences {
            if absence.is_withdrawn {
                continue;
            }
            let last = last_seen(cluster);
            let seen = clusters.entry(cluster.to_string()).or_insert_with(|| last.clone());
            let graces = if absence.gap == Gap::Claim { GRACES_OF_A_ROLLBACK } else { 1 };
            let left = (grace * graces).checked_sub(self.now - absence.since);
            waits.extend(left);
            if absence.gap == Gap::Claim {
                seen.listed = left.is_some();
            } else {
                seen.held = last.held || left.is_none();
                kept.push(cluster.clone());
            }
        }
        let sources = Sources::new(clusterset.as_str(), clusters);
        Review { sources, absences, expires_in: waits.into_iter().min(), kept }
    }

    /// What to remember of `owner`, which has `part` in Cloud Map.
    fn see(
        &self,
        owner: &Identity,
        part: &[&Instance],
        last: &SourceState,
    ) -> (SourceState, Option<Gap>) {
        let has_record = part.iter().any(|one| matches!(one, Instance::Record(_)));
        let (listed, gap) = match (self.export_state)(owner) {
            Some(ExportState::Exported | ExportState::NotExported) if has_record => (true, None),
            Some(ExportState::NoList) => (false, None),
            Some(ExportState::NoClaim) if last.listed && !has_record => (false, Some(Gap::Claim)),
            _ => (last.listed, None),
        };
        let service = self.key.sibling(if has_record { RECORDS_SERVICE } else { &self.key.name });
        let id = (self.service_id)(&service);
        let service = id.or(last.service.clone()).filter(|_| !listed);
        (SourceState { listed, service, held: false }, gap)
    }
}

/// Whether a cluster's `part` has only records, although each says that there are endpoints.
fn lacks_endpoints(part: &[&Instance]) -> bool {
    part.iter()
        .all(|one| matches!(one, Instance::Record(it) if it.endpoints != endpoints_digest([])))
}

/// Whether the import's slices have just the pods that are in `own`.
fn shows_pods(objects: &Objects, identity: &Identity, own: &Instances) -> bool {
    let contents =
        objects.slices_of(identity.cluster.as_str()).filter_map(|it| it.content.as_ref());
    let backends = contents.flat_map(|content| &content.backends);
    let shown: BTreeSet<_> = backends.map(Backend::as_exported).collect();
    let pods = own.values().filter_map(|instance| match instance {
        Instance::Endpoint(endpoint, _) => Some(endpoint.backend.clone()),
        _ => None,
    });
    shown == pods.collect()
}
